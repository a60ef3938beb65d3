//! A request that is still open to more calls, and the reply that they will share.

use std::future::poll_fn;
use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::endpoint::Delivery;
use crate::error::{Error, ErrorKind, Result};
use crate::store::{Action, Keys, Request, Write};

const MAX_BYTES: usize = 1 << 20;

/// A key to read, and whether the server should report its next change.
#[derive(Clone, Copy)]
pub(crate) struct Read<'k> {
    pub(crate) key: &'k str,
    pub(crate) is_tracked: bool,
}

impl<'k> Read<'k> {
    #[inline]
    pub(crate) fn plain(key: &'k str) -> Self {
        Self { key, is_tracked: false }
    }
}

pub(super) struct Batch {
    pub(super) request: Request,
    pub(super) deadline: Instant,
    pub(super) reply: Arc<Reply>,
    pub(super) calls: usize,
    /// How many requests of its queue were on the wire once it was.
    pub(super) in_flight: usize,
    /// Every caller that was ready to run has had its chance to join.
    pub(super) is_gathered: bool,
    value_bytes: usize,
    /// `None` for a single call, which has nothing to share.
    index: Option<Index>,
}

/// Finds the reads and keeps that another call has already asked for.
struct Index {
    hasher: RandomState,
    reads: HashTable<u32>,
    keeps: HashTable<u32>,
}

impl Batch {
    pub(super) fn solo(request: Request, deadline: Instant) -> Self {
        Self::new(Request { reads: Keys::with_capacity(8, 384), ..request }, None, deadline)
    }

    /// A batch with room for as many keys as the last one had.
    pub(super) fn shared(keys: usize, request: Request, deadline: Instant) -> Self {
        let reads = HashTable::with_capacity(keys);
        let index = Index { hasher: RandomState::default(), reads, keeps: HashTable::new() };
        let reads = Keys::with_capacity(keys, keys * 96);
        Self::new(Request { reads, ..request }, Some(index), deadline)
    }

    fn new(request: Request, index: Option<Index>, deadline: Instant) -> Self {
        Self {
            request,
            deadline,
            reply: Arc::default(),
            calls: 0,
            in_flight: 1,
            is_gathered: false,
            value_bytes: 0,
            index,
        }
    }

    /// Makes `key` the first read.
    pub(super) fn with_witness(mut self, key: Option<&str>) -> Self {
        if let Some(key) = key {
            self.add_read(key);
        }
        self
    }

    /// Puts the tracked positions in order, without the repeats of merged calls.
    pub(super) fn close(&mut self) {
        if let Some(tracked) = &mut self.request.tracked {
            tracked.sort_unstable();
            tracked.dedup();
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.request.reads.bytes() + self.value_bytes
    }

    pub(super) fn is_full(&self, most_calls: usize) -> bool {
        self.calls >= most_calls || self.bytes() >= MAX_BYTES
    }

    /// Adds one call, telling `place` where each read and then each write stands.
    #[inline]
    pub(super) fn add<'k>(
        &mut self,
        reads: impl IntoIterator<Item = Read<'k>>,
        writes: Vec<Write>,
        mut place: impl FnMut(u32),
    ) {
        self.calls += 1;
        for Read { key, is_tracked } in reads {
            let position = self.add_read(key);
            if is_tracked && let Some(tracked) = &mut self.request.tracked {
                tracked.push(position);
            }
            place(position);
        }
        writes.into_iter().for_each(|write| place(self.add_write(write)));
    }

    #[inline]
    fn add_read(&mut self, key: &str) -> u32 {
        let keys = &mut self.request.reads;
        let next = keys.len() as u32;
        if let Some(Index { hasher, reads, .. }) = &mut self.index
            && let Some(earlier) = find_or_add(reads, hasher, key, next, |i| &keys[i])
        {
            return earlier;
        }
        keys.push(key);
        next
    }

    fn add_write(&mut self, write: Write) -> u32 {
        let writes = &mut self.request.writes;
        let next = writes.len() as u32;
        if let (Action::Keep { ttl, .. }, Some(Index { hasher, keeps, .. })) =
            (&write.action, &mut self.index)
            && let Some(earlier) = find_or_add(keeps, hasher, &write.key, next, |i| &writes[i].key)
            && let Action::Keep { ttl: longest, .. } = &mut writes[earlier as usize].action
        {
            *longest = longest.zip(*ttl).map(|(a, b)| a.max(b));
            return earlier;
        }
        self.value_bytes += size_of::<Write>() + write.key.len();
        if let Action::Set { value, .. } | Action::Swap { value: Some(value), .. } = &write.action {
            self.value_bytes += value.len();
        }
        writes.push(write);
        next
    }
}

#[inline]
fn find_or_add<'a>(
    table: &mut HashTable<u32>,
    hasher: &RandomState,
    key: &str,
    next: u32,
    key_at: impl Fn(usize) -> &'a str,
) -> Option<u32> {
    let is_same = |index: &u32| key_at(*index as usize) == key;
    let rehash = |index: &u32| hasher.hash_one(key_at(*index as usize));
    match table.entry(hasher.hash_one(key), is_same, rehash) {
        Entry::Occupied(earlier) => Some(*earlier.get()),
        Entry::Vacant(vacant) => {
            vacant.insert(next);
            None
        }
    }
}

// The callers must hear something even if the task that held their batch is gone.
impl Drop for Batch {
    fn drop(&mut self) {
        if self.reply.result.get().is_none() {
            let message = "the task that was sending this request ended";
            self.reply.complete(Err(Error::new(ErrorKind::Unavailable, message)));
        }
    }
}

#[derive(Default)]
pub(super) struct Reply {
    result: OnceLock<Result<Delivery>>,
    waiters: Mutex<Vec<Waker>>,
}

impl Reply {
    pub(super) fn failed(error: Error) -> Arc<Self> {
        Arc::new(Self { result: Err(error).into(), waiters: Mutex::default() })
    }

    pub(super) fn complete(&self, result: Result<Delivery>) {
        self.result.get_or_init(|| result);
        let waiters = std::mem::take(&mut *self.waiters.lock());
        waiters.into_iter().for_each(Waker::wake);
    }

    #[inline]
    pub(super) fn ready(&self) -> impl Future<Output = ()> {
        let mut position = None;
        poll_fn(move |context| {
            if self.result.get().is_some() {
                return Poll::Ready(());
            }
            let mut waiters = self.waiters.lock();
            // `complete` may have emptied the list since the check above.
            if self.result.get().is_some() {
                return Poll::Ready(());
            }
            match position {
                Some(position) => Waker::clone_from(&mut waiters[position], context.waker()),
                None => {
                    position = Some(waiters.len());
                    waiters.push(context.waker().clone());
                }
            }
            Poll::Pending
        })
    }

    #[inline]
    pub(super) fn delivery(&self) -> Result<&Delivery> {
        self.result.get().expect("answers exist only once ready").as_ref().map_err(Error::clone)
    }
}
