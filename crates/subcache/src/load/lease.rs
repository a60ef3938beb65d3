//! A lease holds an entry's slot during a load, and the fences that were read before it.
//!
//! `invalidate` and `set` remove the lease, so the load's write fails. A clear or a bump changes
//! a fence, so the entry is born dead.

use std::sync::Arc;
use std::time::Duration;

use keyspace_core::Tenant;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::snapshot::Snapshot;
use super::tenants::TenantMemo;
use crate::clock::Timestamp;
use crate::entries::{Entries, Target, shorter, sorted_tags};
use crate::error::{Error, Result};
use crate::fences::{FenceId, FenceKind, FenceTtl, Fences};
use crate::format::record::Entry;
use crate::format::{Stamp, Stamps, Tag, record};
use crate::stats::NotStored;
use crate::store::{Action, Bytes, Outcome, Write, head};
use crate::transport::{Answer, Era, Kind, Receipt};

/// A load that outlasts churn leaves a hint, as if something had been bumped.
const CHURN_RETENTION: Duration = Duration::from_secs(600);

/// A loaded value that is ready to be stamped and stored.
pub(crate) struct Draft {
    pub(crate) payload: Result<Bytes>,
    /// The source has no value, so the payload is nobody's.
    pub(crate) is_absent: bool,
    /// The subjects that the loader named, and then the fences of its tenants.
    pub(crate) learned: Vec<FenceId<'static>>,
    pub(crate) tenants: Vec<Tenant>,
    pub(crate) ttl: Option<Duration>,
    /// That of the entries which the loader read.
    pub(crate) deadline: Timestamp,
    /// It was made from the entry that it replaces.
    pub(crate) is_revalidated: bool,
}

impl Draft {
    pub(super) fn len(&self) -> usize {
        self.payload.as_ref().map_or(0, Bytes::len)
    }
}

/// Dropping it gives the slot back.
pub(super) struct Lease {
    fences: Arc<Fences>,
    key: String,
    record: Bytes,
    ttl: Duration,
    carried: Bytes,
    carried_until: Timestamp,
    is_in_slot: bool,
    /// The request that takes it, which a release must not overtake.
    taking: Option<Box<Answer>>,
    scopes: Stamps,
    /// The subjects and groups that were known before the load, sorted.
    tags: Vec<(FenceId<'static>, Stamp)>,
    churn: Option<Stamp>,
    era: Era,
    taken: Instant,
    /// A writer holds its key or one of those fences.
    is_held: bool,
    /// No fence has changed between the read of the old entry and the stamps for the new one.
    pub(super) carries_valid_entry: bool,
    fence_ttl: FenceTtl,
}

impl Lease {
    /// Takes the slot if it is still as it was seen, and reads the fences and their holds.
    pub(super) async fn take(
        entries: &Entries,
        target: &Target,
        seen: &Snapshot,
        (token, ttl): (u64, Duration),
    ) -> Result<Option<Box<Self>>> {
        let fences = &entries.fences;
        // Where no TTL is known yet, the commit extends the fences to the one that the loader gives.
        let (now, fence_ttl) = (fences.now(), entries.fence_ttl(target.ttl.or(Some(ttl)), ttl));
        let hinted = seen
            .tags
            .iter()
            .map(FenceId::borrowed)
            .filter(|id| target.tags().all(|tag| tag != *id));
        let ids: SmallVec<[_; 6]> = target.fences().chain(hinted).collect();
        // A fence that the miss has just read, and that will live long enough, needs no write.
        let known: SmallVec<[Option<Stamp>; 6]> = (ids.iter().enumerate())
            .map(|(index, id)| {
                let read = (*seen.stamps.get(index)?)?;
                fences.recall(id, fence_ttl, (seen.era, now)).filter(|recalled| *recalled == read)
            })
            .collect();
        let unknown = ids.iter().zip(&known).filter(|(_, stamp)| stamp.is_none());
        let unknown: Vec<_> = unknown.map(|(id, _)| id.borrowed()).collect();

        let mut lease = Box::new(Self {
            fences: fences.clone(),
            key: target.entry().into(),
            record: record::lease(target.hash, token, &seen.carried),
            ttl,
            carried: seen.carried.clone(),
            carried_until: seen.carried_until,
            taking: None,
            is_in_slot: true,
            scopes: Stamps::new(),
            tags: Vec::new(),
            churn: None,
            era: seen.era,
            taken: Instant::now(),
            is_held: false,
            carries_valid_entry: false,
            fence_ttl,
        });
        let (expected, value) = (seen.head.clone(), Some(lease.record.clone()));
        let swap = Action::Swap { expected, value, ttl: Some(ttl) }.on(target.entry());
        let churn_ttl = FenceTtl::outlasting(Some(CHURN_RETENTION), Duration::ZERO);
        let mut writes = Vec::with_capacity(unknown.len() + 2);
        writes.extend(unknown.iter().map(|id| fences.keep(id, fence_ttl, now)));
        writes.extend([fences.keep(&fences.churn, churn_ttl, now), swap]);
        let holds =
            fences.holds.of([target.entry()].into_iter().chain(ids.iter().map(FenceId::key)));
        let (transport, mut receipt) = (&fences.transport, Receipt::new(&fences.transport));
        let call = match transport.can_read_last() {
            true => transport.submit(Kind::Lease, holds.iter(), writes),
            false => transport.write(Kind::Write, writes),
        };
        lease.taking = Some(Box::new(call.watch()));
        let mut answer = receipt.noted(call.answer().await);
        lease.taking = None;
        lease.is_in_slot = *answer.outcome(unknown.len() + 1)? == Outcome::Applied;
        if !lease.is_in_slot {
            return Ok(None);
        }

        // Without churn, only a load that learns of new subjects goes uncached.
        if let Ok(outcome) = answer.outcome(unknown.len()) {
            let kept = fences.kept(&fences.churn, outcome, churn_ttl, &mut receipt).await;
            lease.churn = kept.ok().map(|(_, stamp)| stamp);
        }
        let mut kept = fences
            .kept_stamps(&answer, &unknown, (fence_ttl, now), &mut receipt)
            .await?
            .into_iter();
        // Holds are looked for last: one that is placed later invalidates what was read before.
        if !transport.can_read_last() || receipt.answers > 1 {
            let call = transport.read(holds.iter());
            answer = receipt.noted(call.answer().await);
        }
        lease.is_held =
            fences.holds.time_left((&holds, &answer), None, &mut receipt).await?.is_some();
        if receipt.era() != Some(seen.era) {
            return Box::pin(lease.release()).await.map(|()| None);
        }
        let mut stamps = known.into_iter().filter_map(|stamp| stamp.or_else(|| kept.next()));
        lease.scopes = stamps.by_ref().take(target.scopes).collect();
        lease.tags =
            ids[target.scopes..].iter().map(|id| id.clone().into_owned()).zip(stamps).collect();
        lease.tags.sort_by(|a, b| a.0.cmp(&b.0));
        let carried =
            seen.valid().and_then(|(record, _)| Entry::parse_unchecked(record, target.scopes));
        lease.carries_valid_entry = carried.is_some_and(|mut entry| {
            let is_read = |(name, stamp): Tag<'_>| {
                lease.tags.iter().any(|tag| (tag.0.name(&fences.keyspace), tag.1) == (name, stamp))
            };
            lease.scopes.iter().enumerate().all(|(scope, stamp)| entry.scope_stamp(scope) == *stamp)
                && entry.tags.all(is_read)
        });
        Ok(Some(lease))
    }

    fn swap(&self, value: Option<Bytes>, ttl: Option<Duration>) -> Write {
        let expected = self.record.slice_ref(head(Some(&self.record)));
        Action::Swap { expected, value, ttl }.on(&self.key)
    }

    fn restore(&self) -> Write {
        let ttl = self.fences.now().until(self.carried_until);
        let is_kept = !self.carried.is_empty() && ttl != Some(Duration::ZERO);
        self.swap(is_kept.then(|| self.carried.clone()), ttl)
    }

    /// Extends the lease, if it is still in the slot, and the fences with it.
    pub(super) async fn renew(&self, target: &Target) {
        let (fences, now) = (&self.fences, self.fences.now());
        let ids =
            target.fences().take(target.scopes).chain(self.tags.iter().map(|t| t.0.borrowed()));
        let mut writes: Vec<_> = ids.map(|id| fences.keep(&id, self.fence_ttl, now)).collect();
        writes.push(self.swap(Some(self.record.clone()), Some(self.ttl)));
        // If this fails, so does the commit, or the entry expires early.
        fences.transport.write(Kind::Write, writes).answer().await;
    }

    /// Gives the slot back with what it held.
    pub(super) async fn release(mut self: Box<Self>) -> Result<()> {
        self.fences.transport.write_one(Kind::Write, self.restore()).await?;
        self.is_in_slot = false;
        Ok(())
    }

    /// Stores a loaded value if the lease is still in the slot, and returns its record. One that
    /// cannot be stored leaves the slot empty: the source has something newer than what it held.
    pub(super) async fn commit(
        mut self: Box<Self>,
        (entries, tenants): (&Entries, &TenantMemo),
        target: &Target,
        draft: &Draft,
        dependencies: Result<&[u8], NotStored>,
    ) -> Result<Result<Bytes, NotStored>> {
        let _change = entries.fences.watches.change(target.entry());
        self.carried.clear();
        let result = self.replace((entries, tenants), target, draft, dependencies).await;
        if self.is_in_slot && !result.as_ref().is_err_and(Error::is_outage) {
            Box::pin(self.release()).await?;
        }
        result
    }

    /// Writes the entry, or a hint if something that the load learned of may have been invalidated.
    async fn replace(
        &mut self,
        (entries, tenants): (&Entries, &TenantMemo),
        target: &Target,
        draft: &Draft,
        dependencies: Result<&[u8], NotStored>,
    ) -> Result<Result<Bytes, NotStored>> {
        let (fences, own_ttl) = (&*entries.fences, shorter(target.ttl, draft.ttl));
        let payload = draft.payload.as_ref().map_err(Error::clone)?;
        let dependencies = match dependencies {
            _ if own_ttl == Some(Duration::ZERO) => return Ok(Err(NotStored::Declined)),
            _ if self.is_held => return Ok(Err(NotStored::Held)),
            Err(reason) => return Ok(Err(reason)),
            Ok(dependencies) => dependencies,
        };
        let ids = target.tags().chain(draft.learned.iter().map(FenceId::borrowed));
        let ids = sorted_tags(&fences.keyspace, ids)?;
        let read_before = |id: &FenceId<'_>| {
            let index = self.tags.binary_search_by(|(known, _)| known.key().cmp(id.key())).ok()?;
            Some(self.tags[index].1)
        };
        let new: Vec<_> = ids.iter().filter(|id| read_before(id).is_none()).cloned().collect();
        let (late_stamps, is_sound) = match new.is_empty() {
            true => (Stamps::new(), true),
            false => Box::pin(self.stamp_late(&new, tenants)).await?,
        };
        let mut late_stamps = late_stamps.into_iter();
        let stamps = ids.iter().filter_map(|id| read_before(id).or_else(|| late_stamps.next()));
        let tags: Vec<Tag<'_>> =
            ids.iter().map(|id| id.name(&fences.keyspace)).zip(stamps).collect();
        if !draft.learned.is_empty() {
            entries.tag_memo.remember(target.hash, &ids);
        }
        let now = fences.now();
        let ttl = shorter(own_ttl, now.until(draft.deadline));
        let (record, retention) = match is_sound {
            _ if ttl == Some(Duration::ZERO) => return Ok(Err(NotStored::InnerStale)),
            true => entries.record(target, (&self.scopes, &tags, dependencies), payload, ttl, now),
            false => (record::hint(target.hash, &tags), entries.retention(ttl)),
        };

        let (fence_ttl, mut short) = (entries.fence_ttl(ttl, Duration::ZERO), Vec::new());
        if target.ttl.is_none() {
            short.extend(
                target.fences().take(target.scopes).chain(ids.iter().map(FenceId::borrowed)),
            );
            let stamps = self.scopes.iter().chain(tags.iter().map(|(_, stamp)| stamp));
            let mut stamps = stamps.copied();
            short.retain(|id| fences.recall(id, fence_ttl, (self.era, now)) != stamps.next());
        }
        let keeps = short.iter().map(|id| fences.keep(id, fence_ttl, now));
        let writes = keeps.chain([self.swap(Some(record.clone()), retention)]).collect();
        let mut receipt = Receipt::new(&fences.transport);
        let answer = receipt.write(Kind::Write, writes).await;
        let is_stored = *answer.outcome(short.len())? == Outcome::Applied && is_sound;
        self.is_in_slot = false;
        if !short.is_empty() {
            Box::pin(fences.kept_stamps(&answer, &short, (fence_ttl, now), &mut receipt)).await?;
        }
        Ok(if is_stored { Ok(record) } else { Err(NotStored::Invalidated) })
    }

    /// Reads fences after the load. Also says whether none was invalidated or held during it.
    async fn stamp_late(
        &self,
        ids: &[FenceId<'_>],
        tenants: &TenantMemo,
    ) -> Result<(Stamps, bool)> {
        let (fences, mut receipt) = (&*self.fences, Receipt::new(&self.fences.transport));
        let holds = fences.holds.of(ids.iter().map(FenceId::key));
        loop {
            let stamps = fences.stamps(ids, self.fence_ttl, &mut receipt).await?;
            // Read only now: a bump that those stamps already show deleted churn before that.
            let call = fences.transport.read(holds.iter().chain([fences.churn.key()]));
            let answer = receipt.noted(call.answer().await);
            let churn = answer.value(holds.len())?.map(|value| Stamp::of(value));
            let held =
                fences.holds.time_left((&holds, &answer), Some(self.taken), &mut receipt).await?;
            if let Some(era) = receipt.era() {
                let mut is_sound = held.is_none();
                for (id, stamp) in ids.iter().zip(&stamps) {
                    is_sound &= match id.kind() {
                        FenceKind::Subject => churn.is_some() && churn == self.churn,
                        FenceKind::Scope => tenants.confirms((id, *stamp), era, self.taken),
                        // Invalidating a group does not delete churn.
                        _ => false,
                    };
                }
                return Ok((stamps, is_sound));
            } else if !fences.history.retry_read(&mut receipt).await? {
                return Ok((stamps, false));
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Without a runtime, or if this fails, the lease expires by itself.
        if self.is_in_slot
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (fences, restore, taking) =
                (self.fences.clone(), self.restore(), self.taking.take());
            runtime.spawn(async move {
                if let Some(taking) = taking {
                    taking.ready().await;
                }
                fences.transport.write_one(Kind::Write, restore).await
            });
        }
    }
}
