//! One entry, as it was when a read found it valid.

use std::time::Duration;

use keyspace_core::Keyspace;
use tokio::time::Instant;

use super::proof::Proof;
use crate::clock::Timestamp;
use crate::entries::{Lookup, Target};
use crate::fences::{FenceId, WatchId};
use crate::format::{Header, Slot};

/// The server sees no hits on copies, so it would evict the hottest keys first. A copy is read
/// again at this age at the latest.
const OLDEST: Duration = Duration::from_secs(30);
/// From this age, so is about one hit in [`REREAD_ODDS`].
const YOUNGEST: Duration = Duration::from_secs(1);
const REREAD_ODDS: u64 = 64;

pub(crate) struct LocalCopy {
    pub(super) proof: Proof,
    /// The key, and the record. A copy that is kept decoded has no payload.
    bytes: Box<[u8]>,
    key_len: u32,
    payload_start: u32,
    record_len: u32,
    scopes: u8,
    pub(super) header: Header,
    read_at: Timestamp,
    /// Until then a near cache serves it without a barrier.
    pub(super) near_until: Option<Instant>,
    pub(super) weight: u64,
}

impl LocalCopy {
    pub(super) fn new(
        target: &Target,
        hit: &Lookup,
        proof: Proof,
        near_until: Option<Instant>,
    ) -> Option<Self> {
        let (key, record) = (target.entry().as_bytes(), hit.slot(target).content);
        let head = &record[..record.len() - hit.payload().len()];
        Some(Self {
            bytes: [key, if near_until.is_some() { head } else { record }].concat().into(),
            key_len: key.len().try_into().ok()?,
            payload_start: (key.len() + head.len()).try_into().ok()?,
            record_len: record.len().try_into().ok()?,
            scopes: target.scopes as u8,
            header: hit.status.header?,
            read_at: hit.status.now,
            near_until,
            // With its place in the cache, and the allocator's share.
            weight: (key.len() + record.len() + proof.bytes() + size_of::<Self>() + 128) as u64,
            proof,
        })
    }

    #[inline]
    pub(crate) fn key(&self) -> &[u8] {
        &self.bytes[..self.key_len as usize]
    }

    #[inline]
    pub(super) fn is_of(&self, key: &str) -> bool {
        self.key() == key.as_bytes()
    }

    /// The record, which has the stamps that it was validated with and may lack its payload, and
    /// its whole length.
    pub(crate) fn record(&self) -> (&[u8], usize) {
        (&self.bytes[self.key_len as usize..], self.record_len as usize)
    }

    pub(crate) fn slot(&self) -> Slot<'_> {
        Slot::of_entry(self.record().0, self.scopes.into())
    }

    #[inline]
    pub(super) fn payload(&self) -> &[u8] {
        &self.bytes[self.payload_start as usize..]
    }

    pub(super) fn has_tag(&self, keyspace: &Keyspace, tag: &FenceId<'_>) -> bool {
        let wanted = tag.key().strip_prefix(keyspace.root_prefix());
        self.slot().tags().any(|(name, _)| Some(name) == wanted)
    }

    #[inline]
    pub(super) fn should_be_read_again(&self, id: WatchId, now: Timestamp) -> bool {
        let age = now.0.abs_diff(self.read_at.0);
        age >= OLDEST.as_millis() as u64
            || age >= YOUNGEST.as_millis() as u64 && (id.0 ^ now.0).is_multiple_of(REREAD_ODDS)
    }
}
