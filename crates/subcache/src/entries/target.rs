//! A logical key resolved to the physical keys that a call needs.

use std::time::Duration;

use keyspace_core::Keyspace;

use crate::error::{Error, Result};
use crate::fences::FenceId;
use crate::format::{KeyHash, Slot};
use crate::store::Keys;

/// The most subjects and groups that one entry can depend on.
pub const MAX_SUBJECTS: usize = 256;

pub(crate) struct Target {
    /// The entry's key, then the fences of its scopes, then those of the tags the caller named.
    pub(super) keys: Keys,
    pub(crate) scopes: usize,
    pub(crate) hash: KeyHash,
    pub(crate) ttl: Option<Duration>,
}

impl Target {
    #[inline]
    pub(crate) fn entry(&self) -> &str {
        &self.keys[0]
    }

    /// For a target that is kept among many.
    pub(crate) fn shrink(&mut self) {
        self.keys.shrink_to_fit();
    }

    pub(crate) fn fences(&self) -> impl ExactSizeIterator<Item = FenceId<'_>> {
        self.keys.iter().skip(1).map(FenceId::from_key)
    }

    /// The keys whose invalidation kills the entry in `slot`.
    pub(crate) fn covering(&self, keyspace: &Keyspace, slot: &Slot<'_>) -> Vec<String> {
        let tags = slot.tags().map(|(name, _)| FenceId::named(keyspace, name));
        let inherited = slot.dependencies(keyspace.root_prefix());
        let inherited = inherited.map(|(key, _)| FenceId::from_key(&key).base_key().to_owned());
        let fences = self.fences().chain(tags).map(|fence| fence.base_key().to_owned());
        fences.chain(inherited).chain([self.entry().into()]).collect()
    }

    /// Sorted, and without repeats.
    #[inline]
    pub(crate) fn tags(&self) -> impl ExactSizeIterator<Item = FenceId<'_>> {
        (1 + self.scopes..self.keys.len()).map(|index| FenceId::from_key(&self.keys[index]))
    }
}

/// Sorts tags, drops repeats, and refuses too many or another keyspace's.
pub(crate) fn sorted_tags<'t>(
    keyspace: &Keyspace,
    tags: impl Iterator<Item = FenceId<'t>>,
) -> Result<Vec<FenceId<'t>>> {
    let mut tags: Vec<_> = tags.collect();
    tags.sort_unstable();
    tags.dedup();
    if tags.len() > MAX_SUBJECTS {
        let message = format!("the entry has {} subjects; the limit is {MAX_SUBJECTS}", tags.len());
        return Err(Error::invalid(message));
    }
    tags.iter().try_for_each(|tag| tag.check(keyspace))?;
    Ok(tags)
}

/// The shorter of two TTLs, where `None` is for ever.
pub(crate) fn shorter(a: Option<Duration>, b: Option<Duration>) -> Option<Duration> {
    a.zip(b).map(|(a, b)| a.min(b)).or(a).or(b)
}
