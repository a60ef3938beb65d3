//! The opt-in near cache, and the log of local changes that keeps it honest.
//!
//! A value notes the log's position from before the read that validated it, and is served only
//! while nothing that it depends on has changed since. So a read that was in flight during an
//! invalidation may still insert its value, but that value is never served.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use smallvec::SmallVec;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use crate::plane::Plane;
use crate::read::{Reading, Slot};
use crate::target::Target;

/// Scopes have cells of their own, so that no plain write can drop a whole scope's values.
const SCOPE_CELLS: usize = 1 << 10;
const KEY_CELLS: usize = 1 << 14;

/// The hash of an entry's or a fence's key, with the lowest bit set for a scope.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Dependency(u64);

impl Dependency {
    #[inline]
    pub(crate) fn key(key: &str) -> Self {
        Self(xxh3_64(key.as_bytes()) & !1)
    }

    /// Takes the fence's key without a stripe.
    pub(crate) fn scope(fence: &str) -> Self {
        Self(xxh3_64(fence.as_bytes()) | 1)
    }

    /// Sharing a cell costs near hits, nothing more.
    fn cell(self) -> usize {
        let hash = (self.0 >> 1) as usize;
        if self.0 & 1 == 1 { hash % SCOPE_CELLS } else { SCOPE_CELLS + hash % KEY_CELLS }
    }
}

/// When each key last changed through this client.
#[derive(Default)]
pub(crate) struct Changes {
    position: AtomicU64,
    cells: OnceLock<Box<[AtomicU64]>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Snapshot {
    position: u64,
    time: Instant,
}

/// Logs a change when dropped, which covers failure and cancellation too.
pub(crate) struct Change<'a>(&'a Changes, Dependency);

impl Drop for Change<'_> {
    fn drop(&mut self) {
        if let Some(cells) = self.0.cells.get() {
            cells[self.1.cell()].fetch_max(self.0.position.fetch_add(1, SeqCst) + 1, SeqCst);
        }
    }
}

impl Changes {
    pub(crate) fn start_tracking(&self) {
        self.cells.get_or_init(|| (0..SCOPE_CELLS + KEY_CELLS).map(|_| 0.into()).collect());
    }

    pub(crate) fn begin(&self, of: Dependency) -> Change<'_> {
        Change(self, of)
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        Snapshot { position: self.position.load(SeqCst), time: Instant::now() }
    }

    #[inline]
    fn none_since(&self, position: u64, dependencies: &[Dependency]) -> bool {
        self.position.load(SeqCst) == position
            || self.cells.get().is_some_and(|cells| {
                dependencies.iter().all(|of| cells[of.cell()].load(SeqCst) <= position)
            })
    }
}

pub(crate) struct Near<V> {
    /// By the hash of the entry's key, which saves a hit one pointer to follow.
    values: Cache<u64, Arc<Held<V>>, HeldBytes>,
    max_staleness: Duration,
    clone: fn(&V) -> V,
}

struct Held<V> {
    entry: SmallVec<[u8; 96]>,
    value: V,
    until: Instant,
    position: u64,
    dependencies: SmallVec<[Dependency; 6]>,
    encoded_len: usize,
}

#[derive(Clone)]
struct HeldBytes;

impl<V> Weighter<u64, Arc<Held<V>>> for HeldBytes {
    fn weight(&self, _: &u64, held: &Arc<Held<V>>) -> u64 {
        (held.entry.len() + held.encoded_len + size_of::<Held<V>>() + 64) as u64
    }
}

impl<V> Near<V> {
    pub(crate) fn new(max_staleness: Duration, max_bytes: u64) -> Self
    where
        V: Clone,
    {
        let expected_items = usize::try_from(max_bytes / 512).unwrap_or(usize::MAX);
        let values = Cache::with_weighter(expected_items, max_bytes, HeldBytes);
        Self { values, max_staleness, clone: V::clone }
    }

    #[inline]
    pub(crate) fn get(&self, changes: &Changes, entry: &str, ties: &[String]) -> Option<V> {
        let hash = xxh3_64(entry.as_bytes());
        let held = self.values.get(&hash).filter(|held| *held.entry == *entry.as_bytes())?;
        if Instant::now() >= held.until || !changes.none_since(held.position, &held.dependencies) {
            self.values.remove(&hash);
            return None;
        }
        let is_tied = |tie: &String| held.dependencies.contains(&Dependency::key(tie));
        ties.iter().all(is_tied).then(|| (self.clone)(&held.value))
    }

    pub(crate) fn insert(
        &self,
        plane: &Plane,
        target: &Target,
        reading: &Reading,
        began: Snapshot,
        value: &V,
    ) {
        let stripe = plane.client.stripe_suffix(target.entry()).len();
        let scopes = target.fences().take(target.scopes);
        let ties = Slot::parse(reading.slot(), target).ties();
        let dependencies = scopes
            .map(|fence| Dependency::scope(&fence[..fence.len() - stripe]))
            .chain(ties.map(|(name, _)| Dependency::key(&plane.client.tie_key(name))))
            .chain([Dependency::key(target.entry())])
            .collect();
        let left = plane.time_to_refresh(&reading.verdict).unwrap_or(Duration::MAX);
        let held = Held {
            entry: SmallVec::from_slice(target.entry().as_bytes()),
            value: (self.clone)(value),
            until: began.time + left.min(self.max_staleness),
            position: began.position,
            dependencies,
            encoded_len: reading.slot().map_or(0, |slot| slot.len()),
        };
        self.values.insert(xxh3_64(target.entry().as_bytes()), Arc::new(held));
    }
}
