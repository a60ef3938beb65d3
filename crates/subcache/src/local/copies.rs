//! One plane's copies, and what each needs before it is served.
//!
//! A copy that no report has withdrawn is as good as the server's entry when the last barrier was
//! sent. A strict read needs that to be after it began, a leased one within its term, and one
//! from a near cache within its bound.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::collector::Collector;
use super::copy::{Kept, LocalCopy, fetch, keep};
use super::memory::LocalMemory;
use super::proof::Proof;
use super::shelf::Shelf;
use crate::entries::{Entries, Lookup, Target};
use crate::error::Result;
use crate::fences::{FenceId, Fences};
use crate::transport::{Answer, Call, Session};

pub(crate) struct NearOptions<V> {
    pub(crate) bound: Duration,
    pub(crate) bytes: u64,
    pub(crate) clone: fn(&V) -> V,
}

pub(crate) struct Copies<V> {
    /// `None` if nothing is tracked.
    pub(crate) memory: Option<Arc<LocalMemory>>,
    near: Option<(NearOptions<V>, Shelf<Kept<V>>)>,
}

/// A copy that may serve a read.
pub(crate) enum Candidate<V> {
    Encoded(Kept<()>),
    Decoded(Kept<V>, fn(&V) -> V),
}

/// What vouches for a copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tier {
    /// A barrier that is still to be sent.
    Strict,
    Leased,
    Near,
}

impl<V> Candidate<V> {
    #[inline]
    pub(crate) fn copy(&self) -> LocalCopy<'_> {
        match self {
            Self::Encoded(kept) => LocalCopy::of(kept),
            Self::Decoded(kept, _) => LocalCopy::of(kept),
        }
    }

    #[inline]
    pub(crate) fn value(&self, decode: impl FnOnce(&[u8]) -> Option<V>) -> Option<V> {
        match self {
            Self::Encoded(kept) => decode(LocalCopy::of(kept).payload()),
            Self::Decoded(kept, clone) => Some(clone(&kept.header.1)),
        }
    }

    #[inline]
    pub(crate) fn barrier(&self, fences: &Fences) -> Call {
        fences.transport.barrier(Call::default(), self.copy().facts.proof.sessions())
    }

    /// One barrier for them all.
    pub(crate) fn shared_barrier<'a>(fences: &Fences, all: impl Iterator<Item = &'a Self>) -> Call
    where
        V: 'a,
    {
        let mut sessions = SmallVec::<[Session; 4]>::new();
        for session in all.flat_map(|candidate| candidate.copy().facts.proof.sessions()) {
            sessions.extend((!sessions.contains(session)).then_some(*session));
        }
        fences.transport.barrier(Call::default(), &sessions)
    }

    #[inline]
    pub(crate) fn is_confirmed(&self, fences: &Fences, barrier: &Answer) -> Result<bool> {
        let proof = &self.copy().facts.proof;
        for session in proof.sessions() {
            if !barrier.confirms(*session)? {
                return Ok(false);
            }
        }
        Ok(proof.holds(&fences.watches))
    }
}

impl<V> Copies<V> {
    pub(crate) fn new(memory: Option<Arc<LocalMemory>>, near: Option<NearOptions<V>>) -> Self {
        let near = near.map(|options| (Shelf::new(options.bytes), options));
        Self { memory, near: near.map(|(shelf, options)| (options, shelf)) }
    }

    /// The copy of an entry that has these tags, if it can be served without reading the entry.
    #[inline]
    pub(crate) fn find(
        &self,
        entries: &Entries,
        key: &str,
        tags: &[FenceId<'_>],
    ) -> Option<(Candidate<V>, Tier)> {
        let fences = &*entries.fences;
        let (id, candidate) = match (&self.near, &self.memory) {
            (Some((options, shelf)), _) => {
                let id = fences.watches.id(key);
                (id, Candidate::Decoded(shelf.get(id, fetch)?, options.clone))
            }
            (None, memory) => {
                let (memory, id) = (memory.as_ref()?, fences.watches.id(key));
                (id, Candidate::Encoded(memory.entries.get(id, fetch)?))
            }
        };
        let copy = candidate.copy();
        let is_wanted = copy.is_of(key)
            && copy.facts.header.encoding == entries.encoding
            && tags.iter().all(|tag| copy.has_tag(&fences.keyspace, tag));
        let tier = match copy.facts.near_until {
            _ if !is_wanted => None,
            Some(until) if Instant::now() < until => Some(Tier::Near),
            _ if copy.facts.proof.sessions().is_empty() => None,
            _ => {
                let now = fences.now();
                let is_due = now >= entries.refresh_time(&copy.facts.header)
                    || copy.should_be_read_again(id, now);
                (!is_due).then(|| self.tier(fences, copy.facts.proof.sessions()))
            }
        };
        // Last, so that it follows the barrier that was chosen.
        let tier = tier.filter(|_| copy.facts.proof.holds(&fences.watches))?;
        Some((candidate, tier))
    }

    #[inline]
    fn tier(&self, fences: &Fences, sessions: &[Session]) -> Tier {
        let (leases, bound) = (&fences.read_leases, self.near.as_ref().map(|near| near.0.bound));
        if leases.wanted.is_zero() && bound.is_none_or(|bound| bound.is_zero()) {
            return Tier::Strict;
        }
        let now = Instant::now();
        let have_barriers = |life, since: Option<Instant>| {
            sessions.iter().all(|session| {
                let sent = fences.transport.recent_barrier(*session, life, now);
                sent.is_some() && sent >= since
            })
        };
        if bound.is_some_and(|bound| have_barriers(bound, None)) {
            Tier::Near
        } else if !leases.wanted.is_zero()
            && leases
                .in_force_since(now)
                .is_some_and(|since| have_barriers(leases.wanted, Some(since)))
        {
            Tier::Leased
        } else {
            Tier::Strict
        }
    }

    /// A validated read, which leaves a copy if the key is worth one.
    #[inline]
    pub(crate) async fn read(
        &self,
        entries: &Entries,
        target: &Target,
        decode: impl FnOnce(&mut Lookup) -> Option<V>,
    ) -> Result<(Option<V>, Lookup)> {
        let began = self.near.as_ref().map(|_| Instant::now());
        let mut collector = Collector::new(
            &entries.fences,
            self.memory.as_deref(),
            target.entry(),
            began.is_some(),
        );
        let mut lookup = entries.read_with(target, &mut collector).await?;
        let value = decode(&mut lookup);
        if collector.wants_copy {
            let proof = value.as_ref().and_then(|_| collector.into_proof());
            self.replace(entries, target, &lookup, proof.zip(value.as_ref()), began);
        }
        Ok((value, lookup))
    }

    /// Puts a hit, or else nothing, in place of any copy that the key had.
    fn replace(
        &self,
        entries: &Entries,
        target: &Target,
        lookup: &Lookup,
        mut hit: Option<(Proof, &V)>,
        began: Option<Instant>,
    ) {
        let (id, status) = (entries.fences.watches.id(target.entry()), &lookup.status);
        if let Some((proof, _)) = hit.as_mut().filter(|_| status.is_skewed) {
            // Only the server knows when it ends.
            proof.forget_sessions();
        }
        if let (Some((options, shelf)), Some(began)) = (&self.near, began) {
            let left =
                status.header.and_then(|header| status.now.until(entries.refresh_time(&header)));
            let until = began + left.map_or(options.bound, |left| left.min(options.bound));
            let hit = hit.filter(|_| shelf.takes(lookup.bytes().len()));
            shelf.put(
                id,
                hit.and_then(|(proof, value)| {
                    keep(target, lookup, (proof, Some(until)), (options.clone)(value))
                }),
            );
        } else if let Some(LocalMemory { entries: shelf, .. }) = self.memory.as_deref() {
            let hit = hit.filter(|(proof, _)| {
                !proof.sessions().is_empty() && shelf.takes(lookup.bytes().len())
            });
            shelf.put(id, hit.and_then(|(proof, _)| keep(target, lookup, (proof, None), ())));
        }
    }
}
