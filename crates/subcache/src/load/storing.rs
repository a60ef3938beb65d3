//! Storing what one load returned, with what it read, a window at a time.

use std::time::Duration;

use futures_util::future::join_all;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::lease::Draft;
use super::loader::Loader;
use super::pending::{Pending, each};
use super::snapshot::Snapshot;
use super::tenants;
use super::tracker::{Reads, Tracker};
use crate::entries::shorter;
use crate::fences::FenceId;
use crate::format::record::Entry;
use crate::stats::NotStored;
use crate::store::Bytes;
use crate::transport::{WINDOW, take_window};

/// Every key of a batch inherits all that its loader read.
const MOST_BATCH_DEPENDENCY_BYTES: usize = 256 << 20;

pub(super) struct Storing<'a> {
    pub(super) loader: &'a Loader,
    pub(super) parent: Option<&'a Tracker>,
    pub(super) reads: Reads,
    /// Why a key has no lease.
    pub(super) no_lease: NotStored,
    pub(super) lease: Duration,
}

impl Storing<'_> {
    /// Stores a draft of each missing key. Returns the payloads that waiters may share.
    pub(super) async fn run(
        mut self,
        keys: &mut [Pending],
        mut draft: impl FnMut(usize, &str) -> Draft,
    ) -> Vec<Option<Bytes>> {
        let (loader, fences) = (self.loader, &*self.loader.entries.fences);
        let missing: SmallVec<[usize; 2]> =
            (0..keys.len()).filter(|i| keys[*i].is_missing()).collect();
        // The lease covers a key's own slot. In a batch, its old value may have gone into others.
        for key in missing.iter().map(|index| &keys[*index]) {
            if let Some(seen) =
                key.seen.as_ref().filter(|s| missing.len() == 1 || s.carried.is_empty())
            {
                self.reads.forget(key.target.entry(), &seen.carried);
            }
        }
        let mut list = self.reads.encode(fences);
        if list.len() * missing.len() > MOST_BATCH_DEPENDENCY_BYTES {
            self.reads.fault = Some(NotStored::TooManyDependencies);
        }
        let mut payloads = vec![None; if keys.len() <= WINDOW { keys.len() } else { 0 }];
        let (mut missing, mut renewed) = (missing.into_iter(), Instant::now());
        loop {
            let mut drafts =
                missing.by_ref().map(|index| (index, draft(index, keys[index].target.entry())));
            let mut window: SmallVec<[_; 1]> =
                take_window(&mut drafts, |(_, d)| d.len() + list.len());
            let (Some(&(first, _)), Some(&(last, _))) = (window.first(), window.last()) else {
                return payloads;
            };
            for (index, draft) in &mut window {
                if draft.is_revalidated {
                    self.inherit_previous(&keys[*index], draft);
                    list = self.reads.encode(fences);
                }
                for tenant in &draft.tenants {
                    let target = &keys[*index].target;
                    draft.learned.extend(tenants::fences_of(&loader.entries, target, tenant));
                }
                draft.learned.extend_from_slice(&self.reads.tags);
                draft.deadline = self.reads.deadline;
            }
            let terms = (self.reads.fault.map_or(Ok(&list[..]), Err), self.no_lease);
            let stored: SmallVec<[_; 1]> = match &window[..] {
                [(_, draft)] => [loader.commit(&mut keys[first], draft, terms).await].into(),
                drafts => {
                    let keys = keys[first..=last].iter_mut().filter(|key| key.is_missing());
                    let commits = join_all(
                        keys.zip(drafts).map(|(key, (_, draft))| loader.commit(key, draft, terms)),
                    );
                    commits.await.into()
                }
            };
            for ((index, draft), stored) in window.into_iter().zip(stored) {
                self.report(&keys[index], &draft, stored.ok());
                // An old value was validated before some of the waiters began.
                if let Some(shared) = payloads.get_mut(index).filter(|_| !draft.is_revalidated) {
                    *shared = draft.payload.ok().filter(|_| !draft.is_absent);
                }
            }
            if last + 1 < keys.len() && renewed.elapsed() > self.lease / 4 {
                renewed = Instant::now();
                each(&mut keys[last + 1..], |key| key.renew()).await;
            }
        }
    }

    fn inherit_previous(&mut self, key: &Pending, draft: &mut Draft) {
        let Some((record, _)) = key.seen.as_ref().and_then(Snapshot::valid) else { return };
        let Some(entry) = Entry::parse_unchecked(record, key.target.scopes) else { return };
        let fences = &self.loader.entries.fences;
        draft.learned.extend(entry.tags.map(|(name, _)| FenceId::named(&fences.keyspace, name)));
        entry.dependencies.inspect(|old| self.reads.inherit(fences, *old));
    }

    /// Tells the loader that made this call what its value now depends on.
    fn report(&self, key: &Pending, draft: &Draft, record: Option<Bytes>) {
        let (Some(parent), fences) = (self.parent, &self.loader.entries.fences) else { return };
        match record {
            Some(record) => parent.hit(fences, &key.target, &record),
            // The outer load has this key's lease, and stands in for this one.
            None if parent.owns_only(key.target.hash) => {
                let mut reads = self.reads.clone();
                reads.deadline =
                    reads.deadline.min(fences.now().after(shorter(key.target.ttl, draft.ttl)));
                let named = key.target.tags().map(FenceId::into_owned);
                reads.tags = named.chain(draft.learned.iter().cloned()).collect();
                parent.absorb(fences, reads);
            }
            None => parent.spoil(NotStored::InnerNotStored),
        }
    }
}
