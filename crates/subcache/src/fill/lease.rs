//! A lease holds an entry's slot during a load, and the fences that were read before it.
//!
//! `invalidate` and `set` remove the lease, so the load's write fails. A clear or a bump changes
//! a fence, so the entry is born dead.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::client::Shared;
use crate::dispatch::Kind;
use crate::fence::{Life, Stamp, Stamps, kept_counter};
use crate::near::Dependency;
use crate::plane::Plane;
use crate::read::{Reading, Slot};
use crate::record::{self, Tie};
use crate::store::{Action, Bytes, Outcome, Write, head};
use crate::target::{Target, shorter};
use crate::write::Draft;
use crate::{Error, Subject};

/// A load that outlasts churn leaves a hint, as if something had been bumped.
const CHURN_RETENTION: Duration = Duration::from_secs(600);

/// What a read left for the lease to start from. Unlike the reading, it pins no shared reply.
pub(super) struct Sighting {
    pub(super) is_leased: bool,
    pub(super) head: Bytes,
    /// What readers may still use, or the next load should know, while the lease is in the slot.
    carried: Bytes,
    /// The target's fences, as they were read.
    fences: SmallVec<[Option<Stamp>; 6]>,
    /// Subjects that the last load named.
    hinted: Vec<String>,
}

impl Sighting {
    pub(super) fn new(target: &Target, reading: &Reading) -> Self {
        use crate::Miss::{Absent, Expired};
        let slot = Slot::parse(reading.slot(), target);
        let is_worth_carrying = matches!(reading.verdict.miss, None | Some(Expired | Absent));
        let fence = |read| Some(Stamp::of(reading.answer.value(read).ok()??));
        Self {
            is_leased: slot.is_leased,
            head: Bytes::copy_from_slice(head(reading.slot().map(|slot| &**slot))),
            carried: Bytes::copy_from_slice(if is_worth_carrying { slot.content } else { &[] }),
            fences: (1..target.keys.len()).map(fence).collect(),
            hinted: slot.ties().map(|(name, _)| name.to_owned()).collect(),
        }
    }
}

pub(super) struct Lease {
    hold: Hold,
    scopes: Stamps,
    /// Keys and stamps of the subjects and groups that were known before the load, sorted.
    ties: Vec<(String, Stamp)>,
    churn: Option<Stamp>,
    life: Life,
}

/// The lease in the slot. Dropping it gives the slot back.
struct Hold {
    client: Arc<Shared>,
    key: String,
    record: Bytes,
    carried: Bytes,
    carried_ttl: Option<Duration>,
    is_settled: bool,
}

impl Hold {
    fn swap(&self, value: Option<Bytes>, ttl: Option<Duration>) -> Write {
        let expected = self.record.slice_ref(head(Some(&self.record)));
        Action::Swap { expected, value, ttl }.on(&self.key)
    }

    fn release(&self) -> Write {
        self.swap(
            Some(self.carried.clone()).filter(|carried| !carried.is_empty()),
            self.carried_ttl,
        )
    }

    async fn settle(&mut self, write: Write) -> Result<Outcome, Error> {
        let outcome = self.client.dispatcher.write_one(Kind::Write, write).await?;
        self.is_settled = true;
        Ok(outcome)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Without a runtime, or if this fails, the lease expires by itself.
        if !self.is_settled
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (client, release) = (self.client.clone(), self.release());
            runtime.spawn(async move { client.dispatcher.write_one(Kind::Write, release).await });
        }
    }
}

impl Lease {
    /// Takes the slot if it is still as it was seen, and reads the fences.
    pub(super) async fn take(
        plane: &Plane,
        target: &Target,
        seen: &Sighting,
    ) -> Result<Option<Self>, Error> {
        let client = &plane.client;
        let (now, ttl) = (client.now(), Some(plane.settings.lease));
        let life = plane.fence_life(target, plane.settings.lease);
        let hinted: Vec<_> = seen.hinted.iter().map(|name| client.tie_key(name)).collect();
        let fences: SmallVec<[&str; 6]> =
            target.fences().chain(hinted.iter().map(String::as_str)).collect();
        // A fence that the miss has just read, and that will live long enough, needs no write.
        let known: SmallVec<[Option<Stamp>; 6]> = (fences.iter().enumerate())
            .map(|(index, fence)| {
                let read = (*seen.fences.get(index)?)?;
                client.fences.recall(fence, life, now).filter(|recalled| *recalled == read)
            })
            .collect();
        let unknown: Vec<&str> = fences
            .iter()
            .zip(&known)
            .filter(|(_, stamp)| stamp.is_none())
            .map(|(f, _)| *f)
            .collect();

        let record = record::lease(target.seal, client.random.next(now), &seen.carried);
        let swap = Action::Swap { expected: seen.head.clone(), value: Some(record.clone()), ttl };
        let churn_life = Life::outlasting(Some(CHURN_RETENTION), Duration::ZERO);
        let mut writes = Vec::with_capacity(unknown.len() + 2);
        writes.extend(unknown.iter().map(|fence| client.keep(fence, life, now)));
        writes.extend([client.keep(&client.churn_key, churn_life, now), swap.on(target.entry())]);
        let mut hold = Hold {
            client: client.clone(),
            key: target.entry().into(),
            record,
            carried: seen.carried.clone(),
            carried_ttl: plane.retention(target.ttl),
            is_settled: false,
        };
        let answer = client.dispatcher.write(Kind::Write, writes).answer().await;
        if *answer.outcome(unknown.len() + 1)? != Outcome::Applied {
            hold.is_settled = true;
            return Ok(None);
        }

        // Without churn, only a load that learns of new subjects goes uncached.
        let churn = match answer.outcome(unknown.len()).map(kept_counter) {
            Ok(None) => Box::pin(client.repair(&client.churn_key, churn_life)).await.ok(),
            kept => kept.ok().flatten(),
        };
        let mut kept = client.kept_stamps(&answer, &unknown, life, now).await?.into_iter();
        let mut stamps = known.into_iter().filter_map(|stamp| stamp.or_else(|| kept.next()));
        let scopes = stamps.by_ref().take(target.scopes).collect();
        let keys = fences[target.scopes..].iter().map(|key| (*key).to_owned());
        let mut ties: Vec<_> = keys.zip(stamps).collect();
        ties.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(Some(Self { hold, scopes, ties, churn: churn.map(|(_, stamp)| stamp), life }))
    }

    /// Extends the lease, if it is still in the slot, and the fences with it.
    pub(super) async fn renew(&self, plane: &Plane, target: &Target) {
        let (client, now) = (&plane.client, plane.client.now());
        let scopes = target.fences().take(target.scopes);
        let fences = scopes.chain(self.ties.iter().map(|(key, _)| key.as_str()));
        let mut writes: Vec<_> = fences.map(|fence| client.keep(fence, self.life, now)).collect();
        writes.push(self.hold.swap(Some(self.hold.record.clone()), Some(plane.settings.lease)));
        // If this fails, so does the commit, or the entry expires early.
        client.dispatcher.write(Kind::Write, writes).answer().await;
    }

    /// Gives the slot back with what it held.
    pub(super) async fn release(mut self) -> Result<(), Error> {
        self.hold.settle(self.hold.release()).await.map(drop)
    }

    /// Gives the slot back empty: the source has something newer than what it held.
    pub(super) async fn vacate(mut self) -> Result<(), Error> {
        self.hold.carried.clear();
        let client = self.hold.client.clone();
        let _change = client.changes.begin(Dependency::key(&self.hold.key));
        self.release().await
    }

    /// Stores a loaded value, if the lease is still in the slot.
    pub(super) async fn commit(
        mut self,
        plane: &Plane,
        target: &Target,
        payload: &[u8],
        learned: &[Subject],
        ttl: Option<Duration>,
    ) -> Result<(), Error> {
        let ttl = shorter(target.ttl, ttl);
        if ttl == Some(Duration::ZERO) {
            return Box::pin(self.vacate()).await;
        }
        let _change = plane.client.changes.begin(Dependency::key(target.entry()));
        self.hold.carried.clear();
        let result = match self.record(plane, target, payload, learned, ttl).await {
            Ok((record, ttl)) => {
                self.hold.settle(self.hold.swap(Some(record), ttl)).await.map(drop)
            }
            Err(error) => Err(error),
        };
        if result.as_ref().is_err_and(|error| !error.is_outage()) {
            Box::pin(self.release()).await?;
        }
        result
    }

    /// The entry, or a hint if a subject that the load learned of may have been bumped.
    async fn record(
        &self,
        plane: &Plane,
        target: &Target,
        payload: &[u8],
        learned: &[Subject],
        ttl: Option<Duration>,
    ) -> Result<(Bytes, Option<Duration>), Error> {
        let client = &*plane.client;
        let keys = client.checked_ties(target.ties().chain(learned.iter().map(|s| &*s.key)))?;
        let read_before = |key: &str| {
            let index = self.ties.binary_search_by(|(known, _)| known.as_str().cmp(key)).ok()?;
            Some(self.ties[index].1)
        };
        let new: Vec<&str> =
            keys.iter().copied().filter(|key| read_before(key).is_none()).collect();
        let (mut late_stamps, mut is_sound) = (Stamps::new().into_iter(), true);
        if !new.is_empty() {
            late_stamps = Box::pin(client.stamps(&new, self.life)).await?.into_iter();
            // Read only now: a bump that those stamps already show deleted churn before that.
            let churn = Box::pin(client.dispatcher.read_one(&client.churn_key)).await?;
            is_sound = self.churn.is_some() && self.churn == churn.as_deref().map(Stamp::of);
        }
        let stamps = keys.iter().filter_map(|key| read_before(key).or_else(|| late_stamps.next()));
        let ties: Vec<Tie<'_>> = keys.iter().map(|key| client.tie_name(key)).zip(stamps).collect();
        if !learned.is_empty() {
            plane.ties.remember(target.seal, keys.iter().copied());
        }
        Ok(match is_sound {
            true => {
                plane.seal(target, &Draft { payload, ttl, now: client.now() }, &self.scopes, &ties)
            }
            false => (record::hint(target.seal, &ties), plane.retention(ttl)),
        })
    }
}
