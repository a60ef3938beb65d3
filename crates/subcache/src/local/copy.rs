//! One entry, as it was when a read found it valid.

use std::hint::black_box;
use std::time::Duration;

use keyspace_core::Keyspace;
use tokio::time::Instant;
use triomphe::{Arc, HeaderSlice};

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

/// A copy in one allocation: its facts, its value if it is kept decoded, its key, and its record.
pub(super) type Kept<T> = Arc<HeaderSlice<(Facts, T), [u8]>>;

pub(crate) struct Facts {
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

/// Also gives its weight. A copy with a time for the near cache has no payload.
pub(super) fn keep<T>(
    target: &Target,
    hit: &Lookup,
    (proof, near_until): (Proof, Option<Instant>),
    value: T,
) -> Option<(Kept<T>, usize)> {
    let (key, record) = (target.entry().as_bytes(), hit.slot(target).content);
    let head = &record[..record.len() - hit.payload().len()];
    // With the allocator's share.
    let weight = key.len() + record.len() + proof.bytes() + size_of::<(Facts, T)>() + 48;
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
    Some((Arc::from_header_and_slice((facts, value), &bytes), weight))
}

/// Asks for a copy's first cache lines together, which would otherwise be waited for in turn.
#[inline]
pub(super) fn fetch<T>(kept: &Kept<T>) -> Kept<T> {
    let lines = kept.slice.iter().step_by(64).take(8).chain(kept.slice.last());
    black_box(
        lines.fold(kept.header.0.scopes, |sum, byte| sum ^ byte)
            ^ kept.header.0.header.deadline.0 as u8,
    );
    kept.clone()
}

#[derive(Clone, Copy)]
pub(crate) struct LocalCopy<'a> {
    pub(super) facts: &'a Facts,
    bytes: &'a [u8],
}

impl<'a> LocalCopy<'a> {
    #[inline]
    pub(super) fn of<T>(kept: &'a Kept<T>) -> Self {
        Self { facts: &kept.header.0, bytes: &kept.slice }
    }

    #[inline]
    pub(crate) fn key(&self) -> &'a [u8] {
        &self.bytes[..self.facts.key_len as usize]
    }

    #[inline]
    pub(super) fn is_of(&self, key: &str) -> bool {
        self.key() == key.as_bytes()
    }

    /// The record, which has the stamps that it was validated with and may lack its payload, and
    /// its whole length.
    pub(crate) fn record(&self) -> (&'a [u8], usize) {
        (&self.bytes[self.facts.key_len as usize..], self.facts.record_len as usize)
    }

    pub(crate) fn slot(&self) -> Slot<'a> {
        Slot::of_entry(self.record().0, self.facts.scopes.into())
    }

    #[inline]
    pub(super) fn payload(&self) -> &'a [u8] {
        &self.bytes[self.facts.payload_start as usize..]
    }

    pub(super) fn has_tag(&self, keyspace: &Keyspace, tag: &FenceId<'_>) -> bool {
        let wanted = tag.key().strip_prefix(keyspace.root_prefix());
        self.slot().tags().any(|(name, _)| Some(name) == wanted)
    }

    #[inline]
    pub(super) fn should_be_read_again(&self, id: WatchId, now: Timestamp) -> bool {
        let age = now.0.abs_diff(self.facts.read_at.0);
        age >= OLDEST.as_millis() as u64
            || age >= YOUNGEST.as_millis() as u64 && (id.0 ^ now.0).is_multiple_of(REREAD_ODDS)
    }
}
