//! One call's way from misses to values: wait for others, take leases, load, store.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, join_all, select};
use tokio::time::{Instant, sleep, timeout};

use super::Loaded;
use super::flights::{Claim, Refresh, Seat};
use super::lease::{Lease, Sighting};
use crate::dispatch::WINDOW;
use crate::plane::{Plane, Typed};
use crate::read::{Reading, Verdict};
use crate::stats::Event;
use crate::store::Bytes;
use crate::target::Target;
use crate::{Error, LoadError, Miss};

/// After waiting out this many loads that gave it nothing, a caller loads for itself.
const FRUITLESS_LOADS: usize = 2;
const FIRST_POLL: Duration = Duration::from_millis(2);
const LAST_POLL: Duration = Duration::from_millis(100);

/// A key that was not a plain hit.
pub(super) struct Want<V> {
    pub(super) target: Target,
    pub(super) began: u64,
    pub(super) value: Option<V>,
    need: Need,
    /// `None` if the store could not be read, so that nothing will be stored.
    seen: Option<Sighting>,
    lease: Option<Lease>,
    _refresh: Option<Refresh>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Value,
    /// It hit, but is close to expiry. Worth a load only to whoever gets the lease.
    Refresh,
    Nothing,
}

impl<V> Want<V> {
    pub(super) fn new(
        target: Target,
        began: u64,
        found: Option<(Option<V>, Reading)>,
        _refresh: Option<Refresh>,
    ) -> Self {
        let seen = found.as_ref().map(|(_, reading)| Sighting::new(&target, reading));
        let value = found.and_then(|(value, _)| value);
        let need = if value.is_some() { Need::Refresh } else { Need::Value };
        Self { target, began, value, need, seen, lease: None, _refresh }
    }

    pub(super) fn into_value(self) -> V {
        self.value.expect("a fill that succeeds leaves a value for every key")
    }

    fn satisfy(&mut self, value: V) {
        (self.value, self.need) = (Some(value), Need::Nothing);
    }

    fn is_missing(&self) -> bool {
        self.need == Need::Value
    }

    /// Someone else has the lease, or took the slot since it was read.
    fn is_blocked(&self) -> bool {
        self.is_missing() && self.lease.is_none() && self.seen.is_some()
    }

    async fn try_lease(&mut self, plane: &Plane) {
        if let Some(seen) = &self.seen
            && self.need != Need::Nothing
            && !seen.is_leased
        {
            match plane.counted(Lease::take(plane, &self.target, seen).await) {
                Ok(lease) => self.lease = lease,
                Err(_) => self.seen = None,
            }
        }
    }

    async fn release(&mut self, plane: &Plane) {
        if let Some(lease) = self.lease.take()
            && let Err(error) = lease.release().await
        {
            plane.count_error(&error);
        }
    }
}

impl Plane {
    #[inline]
    pub(super) fn is_due(&self, verdict: &Verdict) -> bool {
        !self.settings.refresh_ahead.is_zero()
            && !verdict.is_leased
            && self.time_to_refresh(verdict) == Some(Duration::ZERO)
    }
}

/// Runs a step for every item, a window at a time.
macro_rules! for_each {
    ($items:expr, |$item:pat_param| $step:expr) => {
        if let [only] = &mut $items[..] {
            let $item = only;
            $step.await;
        } else {
            for window in $items.chunks_mut(WINDOW) {
                let steps = join_all(window.iter_mut().map(|$item| $step));
                steps.await;
            }
        }
    };
}

impl<V: 'static> Typed<V> {
    /// Leaves a value in every want. The loader is told which of them to load.
    pub(super) async fn fill<E, F: Future<Output = Result<Vec<Loaded<V>>, E>>>(
        &self,
        wants: &mut [Want<V>],
        began: u64,
        loader: impl FnOnce(Vec<usize>) -> F,
    ) -> Result<(), LoadError<E>> {
        let plane = &self.plane;
        let patience = wants.iter().map(|want| want.target.load_wait).min().unwrap_or_default();
        let deadline = Instant::now() + patience;
        let (claim, waits) = self.claim(wants, began, patience).await;
        self.lease(wants, deadline, waits).await;
        for want in wants.iter_mut().filter(|want| want.lease.is_some()) {
            want.need = Need::Value;
        }
        let missing: Vec<usize> = (0..wants.len()).filter(|i| wants[*i].is_missing()).collect();
        if missing.is_empty() {
            return Ok(());
        }

        plane.count(Event::Load);
        let (expected, load_began) = (missing.len(), plane.client.flights.begin_load());
        let result = {
            let _timer = plane.time("load");
            let leases: Vec<_> = wants
                .iter()
                .filter_map(|want| Some((want.lease.as_ref()?, &want.target)))
                .collect();
            match select(pin!(loader(missing)), pin!(renew(plane, leases))).await {
                Either::Left((result, _)) => result,
                Either::Right((never, _)) => match never {},
            }
        };
        let error = match result {
            Ok(loaded) if loaded.len() == expected => {
                claim.land(load_began, plane.shape, self.store(wants, loaded).await);
                return Ok(());
            }
            Ok(loaded) => LoadError::Invalid(Error::invalid(format!(
                "the loader returned {} values for {expected} keys",
                loaded.len()
            ))),
            Err(error) => LoadError::Loader(error),
        };
        for_each!(wants, |want| want.release(plane));
        if matches!(error, LoadError::Loader(_)) {
            // Those who wait can use what is validated from here on, and spare the source.
            let validation_began = plane.client.flights.begin_load();
            let mut jobs: Vec<_> = wants.iter_mut().map(|want| (want, None)).collect();
            for_each!(jobs, |(want, shared)| self.fall_back(want, shared));
            claim.land(validation_began, plane.shape, jobs.into_iter().map(|job| job.1).collect());
        }
        if wants.iter().any(Want::is_missing) { Err(error) } else { Ok(()) }
    }

    /// Waits for loads of the same keys in this process, then becomes the one to load the rest.
    /// Also returns how many loads it waited for.
    async fn claim(
        &self,
        wants: &mut [Want<V>],
        began: u64,
        patience: Duration,
    ) -> (Claim<'_>, usize) {
        let mut awaited: Vec<Option<Seat>> = Vec::new();
        for waits in 0.. {
            let keys: Vec<_> =
                wants.iter().map(|w| w.is_missing().then(|| w.target.entry())).collect();
            let is_impatient = waits == FRUITLESS_LOADS || patience.is_zero();
            awaited = match self.plane.client.flights.claim(&keys, &awaited, is_impatient) {
                Ok(claim) => return (claim, waits),
                Err(blockers) => blockers,
            };
            let landed = join_all(awaited.iter().flatten().map(Seat::landed));
            // Flights that are still out afterwards get overtaken.
            let _ = timeout(patience, landed).await;
            for (want, seat) in wants.iter_mut().zip(&awaited) {
                let payload = seat.as_ref().and_then(|seat| seat.payload(began, self.plane.shape));
                if let Some(value) = payload.and_then(|payload| self.codec.decode(payload)) {
                    want.satisfy(value);
                }
            }
            for_each!(wants, |want| self.read_again(want));
        }
        unreachable!("an impatient claim succeeds")
    }

    /// Takes the leases, waiting for other processes until `deadline`.
    async fn lease(&self, wants: &mut [Want<V>], deadline: Instant, waits: usize) {
        let (plane, client) = (&self.plane, &self.plane.client);
        let (mut pause, mut holder, mut holders) = (FIRST_POLL, None, waits);
        loop {
            let mut leased =
                wants.iter().filter_map(|w| w.seen.as_ref().filter(|_| w.is_missing()));
            let current = leased.find(|seen| seen.is_leased).map(|seen| seen.head.clone());
            holders += usize::from(current.is_some() && current != holder);
            holder = current;
            let is_impatient = holders > FRUITLESS_LOADS || Instant::now() >= deadline;
            if holder.is_none() || is_impatient {
                for_each!(wants, |want| want.try_lease(plane));
                if is_impatient || !wants.iter().any(Want::is_blocked) {
                    return;
                }
                // Nobody waits while holding a lease, so batches cannot deadlock.
                for_each!(wants, |want| want.release(plane));
            }
            sleep(pause.mul_f64(0.5 + client.random.fraction(client.now()))).await;
            pause = (pause * 3 / 2).min(LAST_POLL);
            for_each!(wants, |want| self.read_again(want));
        }
    }

    async fn read_again(&self, want: &mut Want<V>) {
        // After an outage has cost this call one timeout, it does not risk another.
        if !want.is_missing() || want.seen.take().is_none() {
            return;
        }
        if let Ok(mut reading) = self.plane.counted(self.plane.read(&want.target).await) {
            match self.decode(&mut reading) {
                Some(value) => want.satisfy(value),
                None => want.seen = Some(Sighting::new(&want.target, &reading)),
            }
        }
    }

    /// Hands out the loaded values and stores those that have a lease. Returns their bytes.
    async fn store(&self, wants: &mut [Want<V>], loaded: Vec<Loaded<V>>) -> Vec<Option<Bytes>> {
        let mut loaded = loaded.into_iter();
        let mut jobs: Vec<_> = (wants.iter_mut())
            .map(|want| (if want.is_missing() { loaded.next() } else { None }, want, None))
            .collect();
        for_each!(jobs, |job| self.store_one(job));
        jobs.into_iter().map(|(_, _, payload)| payload).collect()
    }

    async fn store_one(&self, job: &mut (Option<Loaded<V>>, &mut Want<V>, Option<Bytes>)) {
        let (plane, (loaded, want, shared)) = (&self.plane, job);
        let Some(Loaded { value, subjects, ttl }) = loaded.take() else { return };
        let encoded = self.encode(&value);
        want.satisfy(value);
        let result = match (&encoded, want.lease.take()) {
            (Ok(payload), Some(lease)) => {
                lease.commit(plane, &want.target, payload, &subjects, ttl).await
            }
            (Ok(_), None) => Ok(()),
            (Err(error), Some(lease)) => Box::pin(lease.vacate()).await.and(Err(error.clone())),
            (Err(error), None) => Err(error.clone()),
        };
        if let Err(error) = plane.counted(result)
            && !error.is_outage()
        {
            tracing::warn!(family = plane.family.as_str(), %error, "a loaded value was not cached");
        }
        *shared = encoded.ok().map(Bytes::from);
    }

    /// After a failed load, serves what the store still vouches for.
    async fn fall_back(&self, want: &mut Want<V>, shared: &mut Option<Bytes>) {
        let (plane, grace) = (&self.plane, self.plane.settings.stale_if_error);
        let was_refreshing = want.value.is_some();
        if !want.is_missing() || want.seen.is_none() || (grace.is_zero() && !was_refreshing) {
            return;
        }
        let Ok(mut reading) = plane.counted(plane.read(&want.target).await) else { return };
        let verdict = &mut reading.verdict;
        if let (Some(Miss::Expired), Some(header)) = (verdict.miss, verdict.header)
            && header.shape == plane.shape
            && verdict.now < header.deadline.after(Some(grace))
        {
            verdict.miss = None;
        }
        if let Some(value) = self.decode(&mut reading) {
            plane.count(Event::Fallback);
            *shared = Some(Bytes::copy_from_slice(reading.payload()));
            want.satisfy(value);
        }
    }
}

async fn renew(plane: &Plane, mut leases: Vec<(&Lease, &Target)>) -> std::convert::Infallible {
    loop {
        sleep(plane.settings.lease / 3).await;
        for_each!(leases, |(lease, target)| lease.renew(plane, target));
    }
}
