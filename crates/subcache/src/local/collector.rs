//! A validated read that takes the fences it can from memory, and gathers the proof for a copy.

use std::sync::Arc;

use smallvec::SmallVec;

use super::memory::LocalMemory;
use super::proof::Proof;
use crate::clock::Timestamp;
use crate::entries::{Found, Reader, fetched};
use crate::fences::{Fences, Observation, Ticket, Watch};
use crate::transport::{Answer, Call, Kind, Read, Session};

/// A fence is read again after this many milliseconds, so that the server keeps it.
const FENCE_AGE: u64 = 10_000;
/// The same for a read that leaves a copy, whose hits will not read it.
const FENCE_AGE_IN_COPY: u64 = 1000;

enum Step {
    Fetch,
    Track(Arc<Watch>, Ticket),
    Reuse(Arc<Watch>, Observation, Session),
}

/// Barriers go on even where they are not tracked, to find out when they are again.
#[inline]
pub(super) fn kind_of_reads(memory: Option<&LocalMemory>) -> Kind {
    if memory.is_some() { Kind::Tracked } else { Kind::Read }
}

pub(super) struct Collector<'a> {
    fences: &'a Fences,
    kind: Kind,
    /// `None` if the server does not track.
    memory: Option<&'a LocalMemory>,
    now: Timestamp,
    pub(super) wants_copy: bool,
    may_reuse: bool,
    /// One for each key of the last request.
    steps: SmallVec<[Step; 5]>,
    /// Those that this read has had a barrier for.
    confirmed: SmallVec<[Session; 2]>,
    /// `None` once a key has been checked that is not watched.
    watched: Option<Vec<(Arc<Watch>, Observation)>>,
}

impl<'a> Collector<'a> {
    #[inline]
    pub(super) fn new(
        fences: &'a Fences,
        memory: Option<&'a LocalMemory>,
        entry: &str,
        is_near: bool,
    ) -> Self {
        let kind = kind_of_reads(memory);
        let memory = memory.filter(|_| !fences.transport.is_untracked(entry));
        let now = if is_near || memory.is_some() { fences.now() } else { Timestamp::default() };
        let wants_copy = is_near
            || memory.is_some_and(|memory| {
                let id = fences.watches.id(entry);
                memory.entries.get(id, |_| ()).is_some() || memory.admits(&memory.entries, id, now)
            });
        let (steps, confirmed, watched) = Default::default();
        Self {
            fences,
            kind,
            memory,
            now,
            wants_copy,
            may_reuse: memory.is_some(),
            steps,
            confirmed,
            watched,
        }
    }

    pub(super) fn into_proof(self) -> Option<Proof> {
        self.watched.map(Proof::new)
    }

    #[inline]
    fn step(&self, key: &str, is_entry: bool) -> Step {
        let memory = self.memory.filter(|_| !is_entry);
        if memory.is_none() && !self.wants_copy {
            return Step::Fetch;
        }
        let (watches, id) = (&self.fences.watches, self.fences.watches.id(key));
        let shared = memory.and_then(|memory| {
            memory.fences.get(id, Arc::clone).filter(|watch| watch.id == id).or_else(|| {
                let watch = memory.admits(&memory.fences, id, self.now).then(|| watches.watch(id));
                watch.inspect(|watch| memory.fences.insert(id, watch.clone(), Watch::BYTES))
            })
        });
        let Some(watch) = shared.or_else(|| self.wants_copy.then(|| watches.watch(id))) else {
            return Step::Fetch;
        };
        let oldest = if self.wants_copy { FENCE_AGE_IN_COPY } else { FENCE_AGE };
        match watch.state() {
            (_, Some(found @ Observation { session: Some(session), time, .. }))
                if !is_entry && self.may_reuse && self.now.0.abs_diff(time.0) < oldest =>
            {
                Step::Reuse(watch, found, session)
            }
            (ticket, _) => Step::Track(watch, ticket),
        }
    }
}

impl Reader for Collector<'_> {
    #[inline]
    fn request<'k>(&mut self, keys: impl Iterator<Item = &'k str>, is_first: bool) -> Call {
        if is_first {
            self.confirmed.clear();
            self.watched = self.wants_copy.then(|| Vec::with_capacity(6));
        }
        let (mut reads, mut sessions) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 2]>::new());
        for key in keys {
            let step = self.step(key, is_first && self.steps.is_empty());
            match step {
                Step::Reuse(.., session) if self.confirmed.contains(&session) => {}
                Step::Reuse(.., session) if sessions.contains(&session) => {}
                Step::Reuse(.., session) => sessions.push(session),
                _ => reads.push(Read { key, is_tracked: matches!(step, Step::Track(..)) }),
            }
            self.steps.push(step);
        }
        let transport = &self.fences.transport;
        let call = match reads.is_empty() {
            true => Call::default(),
            false => transport.route(self.kind, reads, Vec::new()),
        };
        transport.barrier(call, sessions.iter().map(|session| session.shard()))
    }

    #[inline]
    fn found(&mut self, answer: &Answer) -> Option<Found> {
        let (mut all, mut read) = (Found::new(), 0);
        for step in self.steps.drain(..) {
            let (found, watched) =
                match step {
                    Step::Reuse(watch, found, session) => {
                        let is_known = self.confirmed.contains(&session);
                        match if is_known { Ok(true) } else { answer.confirms(session) } {
                            Ok(true) if watch.shows(found.digest()) => {
                                self.confirmed.extend((!is_known).then_some(session));
                                (Ok(Some(found.stamp)), Some((watch, found)))
                            }
                            Ok(_) => {
                                self.may_reuse = false;
                                return None;
                            }
                            Err(error) => (Err(error), None),
                        }
                    }
                    Step::Track(watch, ticket) => {
                        let (found, origin, time) =
                            (fetched(answer, read), answer.origin(read), self.now);
                        read += 1;
                        // A key that is absent may move to another server without a report.
                        let stamp = found.as_ref().ok().copied().flatten();
                        let observed = stamp.zip(origin).map(|(stamp, (era, session))| {
                            Observation { stamp, session, era: era.salt, time }
                        });
                        let observed = observed
                            .filter(|found| self.fences.watches.observe(&watch, ticket, *found));
                        (found, observed.map(|observed| (watch, observed)))
                    }
                    Step::Fetch => {
                        read += 1;
                        (fetched(answer, read - 1), None)
                    }
                };
            all.push(found);
            match (&mut self.watched, watched) {
                (Some(keys), Some(key)) => keys.push(key),
                (keys, _) => *keys = None,
            }
        }
        Some(all)
    }
}
