//! A map that is bounded in bytes, and evicts by the CLOCK rule.
//!
//! A hit's time goes on memory latency. Cache crates put a list node between the table and the
//! item, which this does without.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};

use hashbrown::HashTable;
use parking_lot::RwLock;

use crate::fences::WatchId;

const SHARDS: usize = 32;
/// How many passes of the hand an item outlasts that has been used often.
const MOST_USES: u32 = 3;
const MOST_BYTES: u64 = 1 << 29;

struct Slot<T> {
    /// Part of the id, so two ids may share a slot. Whoever takes an item checks whose it is.
    tag: u32,
    /// Four times its weight, plus its uses.
    state: AtomicU32,
    item: T,
}

#[inline]
fn hash(tag: u32) -> u64 {
    // The table uses the lowest and the highest bits.
    u64::from(tag) * 0x1_0000_0001
}

struct Shard<T> {
    table: HashTable<Slot<T>>,
    hand: usize,
}

/// A cache line to each lock.
#[repr(align(64))]
struct Padded<T>(RwLock<Shard<T>>);

pub(super) struct Shelf<T> {
    capacity: u64,
    shards: OnceLock<Box<[Padded<T>]>>,
    bytes: AtomicU64,
    /// The shard that loses an item next.
    turn: AtomicUsize,
}

impl<T> Shelf<T> {
    pub(super) fn new(capacity: u64) -> Self {
        Self { capacity, shards: OnceLock::new(), bytes: 0.into(), turn: 0.into() }
    }

    /// Whether a new item would soon cost another its place.
    pub(super) fn is_full(&self) -> bool {
        self.bytes.load(Relaxed) >= self.capacity - self.capacity / 32
    }

    /// Whether it takes an item of this size, which must not push out all the others.
    pub(super) fn takes(&self, bytes: usize) -> bool {
        bytes as u64 <= MOST_BYTES.min(self.capacity / 4)
    }

    #[inline]
    fn shard(&self, id: WatchId) -> Option<&RwLock<Shard<T>>> {
        Some(&self.shards.get()?[(id.0 >> 40) as usize % SHARDS].0)
    }

    #[inline]
    pub(super) fn get<U>(&self, id: WatchId, take: impl FnOnce(&T) -> U) -> Option<U> {
        let shard = self.shard(id)?.read();
        let slot = shard.table.find(hash(id.0 as u32), |slot| slot.tag == id.0 as u32)?;
        let state = slot.state.load(Relaxed);
        if state % 4 < MOST_USES {
            slot.state.store(state + 1, Relaxed);
        }
        Some(take(&slot.item))
    }

    pub(super) fn insert(&self, id: WatchId, item: T, bytes: usize) {
        // Tables are on average about half empty.
        let bytes = bytes + 2 * size_of::<Slot<T>>();
        if !self.takes(bytes) {
            return self.remove(id);
        }
        let empty = |_| Padded(RwLock::new(Shard { table: HashTable::new(), hand: 0 }));
        let shards = self.shards.get_or_init(|| (0..SHARDS).map(empty).collect());
        self.bytes.fetch_add(bytes as u64, Relaxed);
        let replaced = self.shard(id).and_then(|shard| {
            let table = &mut shard.write().table;
            let old = take(table, id);
            let uses = old.as_ref().map_or(0, |old| old.state.load(Relaxed) % 4);
            let slot = Slot { tag: id.0 as u32, state: (bytes as u32 * 4 + uses).into(), item };
            table.insert_unique(hash(slot.tag), slot, |slot| hash(slot.tag));
            old
        });
        self.release(replaced);
        // Bounded, since other threads' bytes are counted before their items can be found.
        for _ in 0..bytes.max(SHARDS * (MOST_USES as usize + 1)) {
            if self.bytes.load(Relaxed) <= self.capacity {
                break;
            }
            let evicted = shards[self.turn.fetch_add(1, Relaxed) % SHARDS].0.write().advance();
            self.release(evicted);
        }
    }

    /// Inserts an item with its size, or else removes what is there.
    pub(super) fn put(&self, id: WatchId, item: Option<(T, usize)>) {
        match item {
            Some((item, bytes)) => self.insert(id, item, bytes),
            None => self.remove(id),
        }
    }

    pub(super) fn remove(&self, id: WatchId) {
        let removed = self.shard(id).and_then(|shard| take(&mut shard.write().table, id));
        self.release(removed);
    }

    /// Outside any lock, since dropping an item runs the user's code.
    fn release(&self, slot: Option<Slot<T>>) {
        if let Some(slot) = slot {
            self.bytes.fetch_sub((slot.state.into_inner() / 4).into(), Relaxed);
        }
    }
}

fn take<T>(table: &mut HashTable<Slot<T>>, id: WatchId) -> Option<Slot<T>> {
    Some(table.find_entry(hash(id.0 as u32), |slot| slot.tag == id.0 as u32).ok()?.remove().0)
}

impl<T> Shard<T> {
    /// Moves the hand to the next item, and takes that out unless it has been used.
    fn advance(&mut self) -> Option<Slot<T>> {
        let buckets = self.table.num_buckets();
        let mut ahead = (self.hand + 1..=self.hand + buckets).map(|bucket| bucket % buckets);
        self.hand = ahead.find(|bucket| self.table.get_bucket(*bucket).is_some())?;
        let mut entry = self.table.get_bucket_entry(self.hand).ok()?;
        let state = entry.get_mut().state.get_mut();
        match *state % 4 {
            0 => return Some(entry.remove().0),
            _ => *state -= 1,
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;

    fn id(n: u64) -> WatchId {
        WatchId(xxh3_64(&n.to_le_bytes()))
    }

    #[test]
    fn items_in_use_outlast_a_scan_and_the_bound_holds() {
        let shelf = Shelf::new(1 << 20);
        for n in 0..50_000 {
            shelf.insert(id(n), n, if n % 1000 == 999 { 100_000 } else { 500 });
            assert!(shelf.bytes.load(Relaxed) <= 1 << 20);
            for hot in (0..=n.min(50)).filter(|_| n < 100 || n % 20 == 0) {
                assert_eq!(shelf.get(id(hot), |item| *item), Some(hot), "after {n}");
            }
        }
        (0..50_000).for_each(|n| shelf.remove(id(n)));
        assert_eq!(shelf.bytes.load(Relaxed), 0);
    }
}
