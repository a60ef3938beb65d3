//! What the fills of one plane have in common, and their steps for one key.

use std::sync::Arc;
use std::time::Duration;

use super::failures::Failures;
use super::flights::Flights;
use super::lease::{Draft, Lease};
use super::pending::{Need, Pending};
use super::snapshot::Snapshot;
use super::tenants::TenantMemo;
use crate::entries::{Entries, Lookup, Target};
use crate::stats::{Meter, Miss, NotStored};
use crate::store::Bytes;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub(crate) lease: Duration,
    pub(crate) timeout: Duration,
    /// `None` is for as long as a load can keep its key.
    pub(crate) wait: Option<Duration>,
}

pub(crate) struct Loader {
    pub(crate) entries: Entries,
    pub(crate) flights: Arc<Flights>,
    pub(crate) meter: Meter,
    pub(crate) timing: Timing,
    pub(super) failures: Failures,
    tenants: TenantMemo,
}

impl Loader {
    pub(crate) fn new(
        entries: Entries,
        flights: Arc<Flights>,
        meter: Meter,
        timing: Timing,
    ) -> Self {
        Self {
            entries,
            flights,
            meter,
            timing,
            failures: Failures::default(),
            tenants: TenantMemo::default(),
        }
    }

    /// A key that missed, or whose read failed.
    pub(crate) fn miss(&self, target: Target, lookup: Option<&Lookup>) -> Pending {
        let seen = lookup.and_then(|lookup| Snapshot::new(&self.entries, &target, lookup));
        Pending::new(target, seen, None)
    }

    /// Whether a value that is being served is close to its deadline, or past it.
    #[inline]
    pub(crate) fn is_due(&self, served: &Lookup) -> bool {
        !served.status.is_leased
            && (served.status.miss.is_some()
                || !self.entries.expiry.refresh_ahead.is_zero()
                    && served.status.header.is_some_and(|header| {
                        served.status.now >= self.entries.refresh_time(&header)
                    }))
    }

    /// A key that is due, unless someone else is refreshing it or that has just failed.
    pub(crate) fn refresh(&self, target: Target, served: &Lookup) -> Result<Pending, Box<Target>> {
        let is_failing =
            self.failures.get(|| target.hash.0).is_some_and(|f| f.spares(u64::MAX, true));
        let Some(refresh) = self.flights.begin_refresh(target.hash).filter(|_| !is_failing) else {
            return Err(Box::new(target));
        };
        let seen = Snapshot::new(&self.entries, &target, served);
        Ok(Pending::new(target, seen, Some(refresh)))
    }

    /// The source has changed, so its next load is worth a try.
    pub(crate) fn forget_failures(&self, entry: &str) {
        self.failures.clear(|| self.entries.hash(entry).0);
    }

    pub(super) async fn lease(&self, key: &mut Pending, terms: (u64, Duration)) {
        if let Some(seen) = key.seen.as_ref().filter(|seen| seen.lease.is_none())
            && key.need != Need::Nothing
        {
            // A lease that is taken while trust has lapsed must be given back, with its whole batch.
            let _ = self.entries.fences.history.is_ready().await;
            match self.meter.counted(Lease::take(&self.entries, &key.target, seen, terms).await) {
                Ok(lease) => (key.is_outdated, key.lease) = (lease.is_none(), lease),
                Err(error) if error.is_outage() => key.seen = None,
                // A server that is full can still vouch for an old value.
                Err(_) => key.is_outdated = false,
            }
        }
    }

    pub(super) async fn release(&self, key: &mut Pending) {
        if let Some(lease) = key.lease.take() {
            // It expires by itself.
            let _ = self.meter.counted(lease.release().await);
        }
    }

    pub(super) async fn read_again(&self, key: &mut Pending) -> Option<Lookup> {
        // After an outage has cost this call one timeout, it does not risk another.
        if !key.is_missing() || !std::mem::take(&mut key.is_outdated) || key.seen.take().is_none() {
            return None;
        }
        self.meter.counted(self.entries.read(&key.target).await).ok()
    }

    /// After a failed load, what the store still vouches for.
    pub(super) async fn fall_back(&self, key: &mut Pending) -> Option<Lookup> {
        let expiry = &self.entries.expiry;
        key.is_outdated = !expiry.grace().is_zero() || !expiry.refresh_ahead.is_zero();
        let mut lookup = self.read_again(key).await?;
        let is_usable = self.entries.is_usable(&lookup, expiry.grace());
        lookup.status.miss = (!is_usable).then_some(Miss::Absent);
        Some(lookup)
    }

    /// The record that was stored, or else why none was.
    pub(super) async fn commit(
        &self,
        key: &mut Pending,
        draft: &Draft,
        (dependencies, no_lease): (Result<&[u8], NotStored>, NotStored),
    ) -> Result<Bytes, NotStored> {
        let result = match key.lease.take() {
            Some(lease) => {
                lease.commit((&self.entries, &self.tenants), &key.target, draft, dependencies).await
            }
            None => draft.payload.clone().map(|_| Err(no_lease)),
        };
        let (stored, cause) = match self.meter.counted(result) {
            Ok(stored) => (stored, None),
            Err(error) if error.is_outage() => (Err(NotStored::NoLease), None),
            Err(error) => (Err(NotStored::Refused), Some(error)),
        };
        stored.inspect_err(|reason| self.meter.not_stored(*reason, cause.as_ref()))
    }
}
