//! One entry, as it was when a read found it valid.

use std::time::Duration;

use keyspace_core::Keyspace;
use tokio::time::Instant;
use triomphe::ThinArc;

use super::proof::Proof;
use crate::clock::Timestamp;
use crate::entries::{Lookup, Target};
use crate::fences::{FenceId, WatchId};
use crate::format::{Header, Slot};
use crate::store::Shard;

/// The server sees no hits on copies, so it would evict the hottest keys first. A copy is read
/// again at this age at the latest.
const OLDEST: Duration = Duration::from_secs(30);
/// From this age, so is about one hit in [`REREAD_ODDS`].
const YOUNGEST: Duration = Duration::from_secs(1);
const REREAD_ODDS: u64 = 512;
/// Beyond these, the processor sees for itself what comes next.
const MOST_PREFETCHED_BYTES: usize = 3 << 10;

/// In one allocation: its facts, its key, and its record.
#[derive(Clone)]
pub(crate) struct LocalCopy(ThinArc<Facts, u8>);

pub(super) struct Facts {
    pub(super) proof: Proof,
    pub(super) header: Header,
    read_at: Timestamp,
    /// Until then a near cache serves it without a barrier.
    pub(super) near_until: Option<Instant>,
    key_len: u32,
    payload_start: u32,
    record_len: u32,
    scopes: u8,
}

impl LocalCopy {
    /// Also gives its weight. A copy with a time for the near cache has no payload.
    pub(super) fn new(
        target: &Target,
        hit: &Lookup,
        proof: Proof,
        near_until: Option<Instant>,
    ) -> Option<(Self, usize)> {
        let (key, record) = (target.entry().as_bytes(), hit.slot(target).content);
        let head = &record[..record.len() - hit.payload().len()];
        // With the allocator's share.
        let weight = key.len() + record.len() + proof.bytes() + size_of::<Facts>() + 48;
        let facts = Facts {
            proof,
            header: hit.status.header?,
            read_at: hit.status.now,
            near_until,
            key_len: key.len().try_into().ok()?,
            payload_start: (key.len() + head.len()).try_into().ok()?,
            record_len: record.len().try_into().ok()?,
            scopes: target.scopes as u8,
        };
        let bytes = [key, if near_until.is_some() { head } else { record }].concat();
        Some((Self(ThinArc::from_header_and_slice(facts, &bytes)), weight))
    }

    /// Starts to bring its facts and some bytes into the processor's cache, and does not wait.
    #[inline]
    pub(super) fn prefetch(&self, bytes: usize) {
        let start = self.0.heap_ptr().cast::<u8>();
        for line in 0..(size_of::<Facts>() + bytes).div_ceil(64) + 1 {
            branches::prefetch_read_data::<_, 0>(start.wrapping_add(64 * line));
        }
    }

    #[inline]
    pub(super) fn facts(&self) -> &Facts {
        &self.0.header.header
    }

    #[inline]
    pub(crate) fn key(&self) -> &[u8] {
        &self.0.slice[..self.facts().key_len as usize]
    }

    /// The record, which has the stamps that it was validated with and may lack its payload, and
    /// its whole length.
    pub(crate) fn record(&self) -> (&[u8], usize) {
        (&self.0.slice[self.facts().key_len as usize..], self.facts().record_len as usize)
    }

    pub(crate) fn slot(&self) -> Slot<'_> {
        Slot::of_entry(self.record().0, self.facts().scopes.into())
    }

    #[inline]
    pub(crate) fn payload(&self) -> &[u8] {
        &self.0.slice[self.facts().payload_start as usize..]
    }

    pub(super) fn has_tag(&self, keyspace: &Keyspace, tag: &FenceId<'_>) -> bool {
        let wanted = tag.key().strip_prefix(keyspace.root_prefix());
        self.slot().tags().any(|(name, _)| Some(name) == wanted)
    }

    #[inline]
    pub(super) fn should_be_read_again(&self, id: WatchId, now: Timestamp) -> bool {
        let age = now.0.abs_diff(self.facts().read_at.0);
        age >= OLDEST.as_millis() as u64 || age >= YOUNGEST.as_millis() as u64 && is_drawn(id, now)
    }
}

#[inline]
fn is_drawn(id: WatchId, now: Timestamp) -> bool {
    (id.0 ^ now.0).is_multiple_of(REREAD_ODDS)
}

/// A copy, and enough about it to send its barrier while it is still on its way from main memory.
pub(super) struct Listed {
    pub(super) copy: LocalCopy,
    /// When it must be read again, in the low bits of a timestamp.
    due: u32,
    /// `None` if it needs barriers from several servers.
    shard: Option<Shard>,
    prefetched_bytes: u16,
}

impl Listed {
    pub(super) fn new(copy: LocalCopy, refresh_time: Timestamp) -> Self {
        let facts = copy.facts();
        let due = refresh_time.min(facts.read_at.after(Some(OLDEST))).0 as u32;
        let shard = if let [only] = facts.proof.sessions() { Some(only.shard()) } else { None };
        let prefetched_bytes = copy.0.slice.len().min(MOST_PREFETCHED_BYTES) as u16;
        Self { copy, due, shard, prefetched_bytes }
    }

    #[inline]
    pub(super) fn prefetch(&self) -> &Self {
        self.copy.prefetch(self.prefetched_bytes.into());
        self
    }

    /// The server whose barrier will most likely confirm it. This is only a guess.
    #[inline]
    pub(super) fn shard(&self, id: WatchId, now: Timestamp) -> Option<Shard> {
        let is_due = self.due.wrapping_sub(now.0 as u32).cast_signed() <= 0;
        self.shard.filter(|_| !is_due && !is_drawn(id, now))
    }
}
