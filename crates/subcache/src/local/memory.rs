//! The bounded memory that copies are kept in, and which keys are worth a place.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::copy::Listed;
use super::shelf::Shelf;
use crate::clock::Timestamp;
use crate::fences::{Watch, WatchId, Watches};

/// The doorkeeper remembers about as many keys as there is room for small entries.
const BYTES_PER_MARK: u64 = 512;
const MOST_MARKS: u64 = 1 << 24;
const WAYS: usize = 4;
/// Once memory is full, one repeat in so many wins a place. Busy keys still get one soon, while a
/// working set that cannot fit is spared most of the churn.
const ODDS_WHEN_FULL: u64 = 32;

/// What one client keeps for its strict and leased reads.
pub(crate) struct LocalMemory {
    pub(super) entries: Shelf<Listed>,
    /// Keys that entries rest on, which are worth keeping even when those entries are not.
    pub(super) fences: Shelf<Arc<Watch>>,
    /// Parts of the hashes of recent keys, so that one which is read only once is never tracked.
    doorkeeper: OnceLock<Box<[[AtomicU16; WAYS]]>>,
    buckets: usize,
}

impl LocalMemory {
    pub(crate) fn new(bytes: u64, watches: &Watches) -> Arc<Self> {
        let marks = (bytes / BYTES_PER_MARK).clamp(64, MOST_MARKS).next_power_of_two();
        let memory = Arc::new(Self {
            entries: Shelf::new(bytes - bytes / 8),
            fences: Shelf::new(bytes / 9),
            doorkeeper: OnceLock::new(),
            buckets: marks as usize / WAYS,
        });
        // Otherwise the entry's next read would wait for a barrier before it fetched.
        let weak = Arc::downgrade(&memory);
        watches.on_withdrawal(move |id| _ = weak.upgrade().map(|memory| memory.entries.remove(id)));
        memory
    }

    /// Notes a read of a key that is not on `shelf`, and says whether it should be.
    #[inline]
    pub(super) fn admits<T>(&self, shelf: &Shelf<T>, id: WatchId, now: Timestamp) -> bool {
        let new = || (0..self.buckets).map(|_| Default::default()).collect();
        let bucket = &self.doorkeeper.get_or_init(new)[(id.0 >> 16) as usize & (self.buckets - 1)];
        let (mark, chance) = (id.0 as u16 | 1, now.0 ^ id.0 >> 48);
        let find = |wanted| bucket.iter().position(|way| way.load(Relaxed) == wanted);
        if find(mark).is_some() {
            return chance.is_multiple_of(ODDS_WHEN_FULL) || !shelf.is_full();
        }
        // In any fixed order, keys that are read in turn could push each other out for ever.
        bucket[find(0).unwrap_or(chance as usize % WAYS)].store(mark, Relaxed);
        false
    }
}
