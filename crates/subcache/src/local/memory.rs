//! The bounded memory that copies are kept in, and which keys are worth a place.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use foldhash::fast::FixedState;
use quick_cache::Weighter;
use quick_cache::sync::{Cache, DefaultLifecycle};

use super::copy::LocalCopy;
use crate::clock::Timestamp;
use crate::fences::{Watch, WatchId};

/// About what a small entry's copy weighs.
const USUAL_BYTES: u64 = 512;
const FENCE_BYTES: u64 = Watch::BYTES as u64 + 64;
/// Past this, more memory does not lengthen the doorkeeper's.
const MOST_SLOTS: u64 = 1 << 24;
const WAYS: usize = 4;

/// A copy, and its value if it is kept decoded.
pub(super) type Kept<T> = Arc<(LocalCopy, T)>;

#[derive(Clone)]
pub(super) struct Weight;

impl<T> Weighter<WatchId, Kept<T>> for Weight {
    fn weight(&self, _: &WatchId, kept: &Kept<T>) -> u64 {
        kept.0.weight + size_of::<T>() as u64
    }
}

impl Weighter<WatchId, Arc<Watch>> for Weight {
    fn weight(&self, _: &WatchId, _: &Arc<Watch>) -> u64 {
        FENCE_BYTES
    }
}

/// A cache that resists scans, and costs nothing until it is first filled.
pub(super) struct Shelf<T> {
    bytes: u64,
    items: usize,
    cache: OnceLock<Cache<WatchId, T, Weight, FixedState>>,
}

impl<T: Clone> Shelf<T>
where
    Weight: Weighter<WatchId, T>,
{
    fn new(bytes: u64, usual_bytes: u64) -> Self {
        Self {
            bytes,
            items: (bytes / usual_bytes).clamp(1, MOST_SLOTS) as usize,
            cache: OnceLock::new(),
        }
    }

    #[inline]
    pub(super) fn get(&self, id: WatchId) -> Option<T> {
        self.cache.get()?.get(&id)
    }

    pub(super) fn insert(&self, id: WatchId, item: T) {
        let new = || {
            Cache::with(
                self.items,
                self.bytes,
                Weight,
                FixedState::default(),
                DefaultLifecycle::default(),
            )
        };
        self.cache.get_or_init(new).insert(id, item);
    }

    pub(super) fn remove(&self, id: WatchId) {
        self.cache.get().map(|cache| cache.remove(&id));
    }
}

impl<T> Shelf<Kept<T>> {
    pub(super) fn of_copies(bytes: u64) -> Self {
        Self::new(bytes, USUAL_BYTES)
    }
}

/// What one client keeps for its strict and leased reads.
pub(crate) struct LocalMemory {
    pub(super) entries: Shelf<Kept<()>>,
    /// Keys that entries rest on, which are worth keeping even when those entries are not.
    pub(super) fences: Shelf<Arc<Watch>>,
    /// Parts of the hashes of recent keys, so that one which is read only once is never tracked.
    doorkeeper: OnceLock<Box<[[AtomicU16; WAYS]]>>,
}

impl LocalMemory {
    pub(crate) fn new(bytes: u64) -> Arc<Self> {
        let (entries, fences) =
            (Shelf::of_copies(bytes - bytes / 8), Shelf::new(bytes / 9, FENCE_BYTES));
        Arc::new(Self { entries, fences, doorkeeper: OnceLock::new() })
    }

    /// Notes a read, and says whether the key has had another lately.
    #[inline]
    pub(super) fn is_read_again(&self, id: WatchId, now: Timestamp) -> bool {
        let count = self.entries.items.next_power_of_two().max(64) / WAYS;
        let buckets =
            self.doorkeeper.get_or_init(|| (0..count).map(|_| Default::default()).collect());
        let (bucket, mark) = (&buckets[(id.0 >> 16) as usize & (count - 1)], id.0 as u16 | 1);
        let find = |wanted| bucket.iter().position(|way| way.load(Relaxed) == wanted);
        find(mark).is_some() || {
            // In any fixed order, keys that are read in turn could push each other out for ever.
            let way = find(0).unwrap_or((now.0 ^ id.0 >> 48) as usize % WAYS);
            bucket[way].store(mark, Relaxed);
            false
        }
    }
}
