//! Taking and touching: a validated read, and then a swap that needs the slot to be as it was read.
//!
//! Neither writes a stamp that the entry did not have, so neither can revive it.

use std::time::Duration;

use super::family::Entries;
use super::lookup::Lookup;
use super::target::Target;
use crate::clock::Timestamp;
use crate::error::{Error, ErrorKind, Result};
use crate::fences::FenceId;
use crate::format::{Stamps, record};
use crate::store::{Action, Bytes, Outcome, Write, head};
use crate::transport::{Kind, Receipt};

/// Each further try needs someone else to have written the key in between.
const TRIES: usize = 32;
/// A touch that would add less than this share of the TTL writes nothing.
const LEAST_GAIN: u32 = 100;

fn swap(target: &Target, seen: &Lookup, value: Option<Bytes>, ttl: Option<Duration>) -> Write {
    let expected = Bytes::copy_from_slice(head(Some(seen.bytes())));
    Action::Swap { expected, value, ttl }.on(target.entry())
}

fn contended() -> Error {
    Error::new(ErrorKind::Overloaded, "others keep rewriting the entry")
}

/// Removes an entry that `decode` accepts, and gives its value to this caller alone.
pub(crate) async fn take<T>(
    entries: &Entries,
    target: &Target,
    decode: impl Fn(&mut Lookup) -> Option<T>,
) -> Result<(Option<T>, Lookup)> {
    let fences = &entries.fences;
    for _ in 0..TRIES {
        let mut lookup = entries.read(target).await?;
        let Some(value) = decode(&mut lookup) else {
            // Whoever has just taken it may not have waited yet.
            fences.read_leases.outwait().await;
            return Ok((None, lookup));
        };
        let change = fences.watches.change(target.entry());
        let mut receipt = Receipt::new(&fences.transport);
        let removal = receipt.write_one(Kind::Invalidation, swap(target, &lookup, None, None));
        // A server of a later era may have missed another's take, and have the entry once more.
        if removal.await? == Outcome::Applied
            && fences.history.acknowledge(&mut receipt).await? == Some(lookup.status.era)
        {
            drop(change);
            fences.read_leases.outwait().await;
            return Ok((Some(value), lookup));
        }
    }
    Err(contended())
}

/// Restarts the TTL of an entry that `is_readable`. Returns the record that it leaves, if any.
pub(crate) async fn touch(
    entries: &Entries,
    target: &Target,
    is_readable: impl Fn(&mut Lookup) -> bool,
) -> Result<Option<Bytes>> {
    let (fences, began) = (&entries.fences, entries.fences.now());
    for _ in 0..TRIES {
        let mut lookup = entries.read(target).await?;
        let (true, Some(header)) = (is_readable(&mut lookup), lookup.status.header) else {
            return Ok(None);
        };
        let content = lookup.slot(target).content;
        let Some(entry) = record::Entry::parse_unchecked(content, target.scopes) else {
            return Ok(None);
        };
        // A loader may have had a reason for a short TTL, so the entry's own is the limit.
        let ttl = target.ttl.map_or(header.ttl, |ttl| ttl.min(header.ttl));
        let latest = entry.dependencies.map_or(Timestamp::NEVER, |inner| inner.deadline);
        // A deadline from a clock that is ahead says nothing of when the store will drop the entry.
        let is_recent = header.deadline >= began.after(Some(ttl - ttl / LEAST_GAIN)).min(latest);
        if ttl.is_zero() || is_recent && !lookup.status.is_skewed {
            return Ok(Some(Bytes::copy_from_slice(content)));
        }

        let now = fences.now();
        let deadline = now.after(Some(ttl)).min(latest);
        let (ttl, mut receipt) = (now.until(deadline), Receipt::new(&fences.transport));
        if ttl == Some(Duration::ZERO) {
            return Ok(None);
        }
        let tags = entry.tags.map(|(name, _)| FenceId::named(&fences.keyspace, name));
        let ids: Vec<_> = target.fences().take(target.scopes).chain(tags).collect();
        let scopes = (0..target.scopes).map(|scope| entry.scope_stamp(scope));
        let stamps: Stamps = scopes.chain(entry.tags.map(|(_, stamp)| stamp)).collect();
        let fence_ttl = entries.fence_ttl(ttl, Duration::ZERO);
        let recall = |id| fences.recall(id, fence_ttl, (lookup.status.era?, now));
        let will_last = ids.iter().zip(&stamps).all(|(id, stamp)| recall(id) == Some(*stamp));
        if !will_last && fences.stamps(&ids, fence_ttl, &mut receipt).await? != stamps {
            continue;
        }

        let record = record::with_deadline(target.hash, content, deadline);
        let write = swap(target, &lookup, Some(record.clone()), entries.retention(ttl));
        let _change = fences.watches.change(target.entry());
        if receipt.write_one(Kind::Write, write).await? == Outcome::Applied {
            return Ok(Some(record));
        }
    }
    Err(contended())
}
