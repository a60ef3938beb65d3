//! One plane's copies, and what each needs before it is served.
//!
//! A copy that no report has withdrawn is as good as the server's entry when the last barrier was
//! sent. A strict read needs that to be after it began, a leased one within its term, and one
//! from a near cache within its bound.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::collector::{Collector, kind_of_reads};
use super::copy::{Listed, LocalCopy};
use super::memory::LocalMemory;
use super::proof::Proof;
use super::shelf::Shelf;
use crate::clock::Timestamp;
use crate::entries::{Entries, Lookup, Target};
use crate::error::Result;
use crate::fences::{FenceId, Fences, WatchId};
use crate::store::Shard;
use crate::transport::{Answer, Call, Session};

pub(crate) struct NearOptions<V> {
    pub(crate) bound: Duration,
    pub(crate) bytes: u64,
    pub(crate) clone: fn(&V) -> V,
}

/// With each value beside its copy, both come from main memory at once.
type NearShelf<V> = Shelf<(LocalCopy, V)>;

pub(crate) struct Copies<V> {
    /// `None` if nothing is tracked.
    pub(crate) memory: Option<Arc<LocalMemory>>,
    near: Option<(NearShelf<V>, NearOptions<V>)>,
}

/// A copy that may serve a read.
pub(crate) struct Candidate<V> {
    pub(crate) copy: LocalCopy,
    /// A near cache's.
    pub(crate) value: Option<V>,
}

/// A read that waits for a barrier.
pub(crate) enum Unconfirmed<V> {
    Found(Candidate<V>),
    /// Its copy has not been looked at yet.
    Expected {
        key: SmallVec<[u8; 96]>,
        id: WatchId,
        shard: Shard,
        now: Timestamp,
    },
}

/// What vouches for a copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tier {
    /// A barrier that is still to be sent.
    Strict,
    Leased,
    Near,
}

impl<V> Unconfirmed<V> {
    /// One barrier for them all.
    #[inline]
    pub(crate) fn barrier<'a>(fences: &Fences, all: impl IntoIterator<Item = &'a Self>) -> Call
    where
        V: 'a,
    {
        let mut shards = SmallVec::<[Shard; 16]>::new();
        let mut add = |shard| {
            if !shards.contains(&shard) {
                shards.push(shard);
            }
        };
        for read in all {
            match read {
                Self::Expected { shard, .. } => add(*shard),
                Self::Found(Candidate { copy, .. }) => {
                    copy.facts().proof.sessions().iter().for_each(|session| add(session.shard()));
                }
            }
        }
        fences.transport.barrier(Call::default(), shards.iter().copied())
    }
}

#[inline]
fn is_wanted(copy: &LocalCopy, entries: &Entries, key: &[u8], tags: &[FenceId<'_>]) -> bool {
    copy.key() == key
        && copy.facts().header.encoding == entries.encoding
        && tags.iter().all(|tag| copy.has_tag(&entries.fences.keyspace, tag))
}

/// Whether a barrier can stand in for a read of the entry.
#[inline]
fn takes_barriers(copy: &LocalCopy, entries: &Entries, id: WatchId, now: Timestamp) -> bool {
    !copy.facts().proof.sessions().is_empty()
        && now < entries.refresh_time(&copy.facts().header)
        && !copy.should_be_read_again(id, now)
}

impl<V> Copies<V> {
    pub(crate) fn new(memory: Option<Arc<LocalMemory>>, near: Option<NearOptions<V>>) -> Self {
        Self { memory, near: near.map(|options| (Shelf::new(options.bytes), options)) }
    }

    /// A strict read that will most likely find a copy. The wait for its barrier then hides the
    /// wait for main memory.
    #[inline]
    pub(crate) fn expect(&self, fences: &Fences, id: WatchId, key: &str) -> Option<Unconfirmed<V>> {
        let is_strict = self.near.is_none() && fences.read_leases.wanted.is_zero();
        let (memory, now) = (self.memory.as_ref().filter(|_| is_strict)?, fences.now());
        let shard = memory.entries.get(id, |listed| listed.prefetch().shard(id, now))??;
        Some(Unconfirmed::Expected { key: SmallVec::from_slice(key.as_bytes()), id, shard, now })
    }

    /// The copy of an entry that has these tags, if it can be served without reading the entry.
    #[inline]
    pub(crate) fn find(
        &self,
        entries: &Entries,
        (id, key): (WatchId, &str),
        tags: &[FenceId<'_>],
    ) -> Option<(Candidate<V>, Tier)> {
        let fences = &*entries.fences;
        let (copy, value) = match &self.near {
            Some((shelf, options)) => shelf.get(id, |(copy, value)| {
                copy.prefetch(key.len());
                let value = (options.clone)(value);
                (copy.clone(), Some(value))
            })?,
            None => (self.memory.as_ref()?.entries.get(id, |it| it.prefetch().copy.clone())?, None),
        };
        if !is_wanted(&copy, entries, key.as_bytes(), tags) {
            return None;
        }
        let facts = copy.facts();
        let tier = if facts.near_until.is_some_and(|until| Instant::now() < until) {
            Tier::Near
        } else if takes_barriers(&copy, entries, id, fences.now()) {
            self.tier(fences, facts.proof.sessions())
        } else {
            return None;
        };
        // Last, so that it follows the barrier that was chosen.
        facts.proof.holds(&fences.watches).then_some((Candidate { copy, value }, tier))
    }

    /// The read's copy, if its barrier confirms it.
    #[inline]
    pub(crate) fn confirm(
        &self,
        entries: &Entries,
        (read, barrier): (Unconfirmed<V>, &Answer),
        tags: &[FenceId<'_>],
    ) -> Result<Option<Candidate<V>>> {
        let candidate = match read {
            Unconfirmed::Found(candidate) => candidate,
            Unconfirmed::Expected { key, id, now, .. } => {
                let find = |memory: &LocalMemory| memory.entries.get(id, |it| it.copy.clone());
                let copy = self.memory.as_deref().and_then(find).filter(|copy| {
                    is_wanted(copy, entries, &key, tags) && takes_barriers(copy, entries, id, now)
                });
                let Some(copy) = copy else { return Ok(None) };
                Candidate { copy, value: None }
            }
        };
        let proof = &candidate.copy.facts().proof;
        for session in proof.sessions() {
            if !barrier.confirms(*session)? {
                return Ok(None);
            }
        }
        Ok(proof.holds(&entries.fences.watches).then_some(candidate))
    }

    #[inline]
    fn tier(&self, fences: &Fences, sessions: &[Session]) -> Tier {
        let (leases, bound) = (&fences.read_leases, self.near.as_ref().map(|near| near.1.bound));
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

    /// Fails if a [`read`](Self::read) is sure to be refused.
    #[inline]
    pub(crate) fn check_room(&self, fences: &Fences, target: &Target) -> Result<()> {
        fences.transport.check_room(kind_of_reads(self.memory.as_deref()), target.entry())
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
        if let (Some((shelf, options)), Some(began)) = (&self.near, began) {
            let left =
                status.header.and_then(|header| status.now.until(entries.refresh_time(&header)));
            let until = began + left.map_or(options.bound, |left| left.min(options.bound));
            let hit = hit.filter(|_| shelf.takes(lookup.bytes().len()));
            let kept = hit.and_then(|(proof, value)| {
                let (copy, bytes) = LocalCopy::new(target, lookup, proof, Some(until))?;
                Some(((copy, (options.clone)(value)), bytes))
            });
            shelf.put(id, kept);
        } else if let Some(LocalMemory { entries: shelf, .. }) = self.memory.as_deref() {
            let hit = hit.filter(|(proof, _)| {
                !proof.sessions().is_empty() && shelf.takes(lookup.bytes().len())
            });
            let listed = hit.and_then(|(proof, _)| {
                let (copy, bytes) = LocalCopy::new(target, lookup, proof, None)?;
                Some((Listed::new(copy, entries.refresh_time(&status.header?)), bytes))
            });
            shelf.put(id, listed);
        }
    }
}
