//! One call's way from misses to values: wait for others, take leases, load, store.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::time::{Instant, sleep, timeout};

use super::flights::{Claim, Flight, Results, Waiting};
use super::lease::Draft;
use super::loader::Loader;
use super::pending::{BATCH_TOKEN, Need, Pending, each};
use super::snapshot::Snapshot;
use super::storing::Storing;
use super::tracker::{Reads, Tracker};
use crate::stats::{Event, NotStored};
use crate::store::Bytes;

const FIRST_POLL: Duration = Duration::from_millis(2);
const LAST_POLL: Duration = Duration::from_millis(100);
/// Loaders in two processes may be waiting for each other, which neither can see.
const LONGEST_NESTED_POLLING: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// Shares the source's failures with other callers of the same keys.
    Sharing,
    /// Neither shares them nor hears of them.
    Private,
    /// Nobody waits for it, so it ends at its timeout.
    Background,
}

#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// The flights' clock when the call began.
    pub(crate) began: u64,
    pub(crate) wait: Duration,
    pub(crate) lease: Duration,
}

/// The keys of one call. Wherever a value turns up, `accept` is given its key's index, the
/// full key and its bytes, and says whether it could use them.
pub(crate) struct Fill<'a> {
    loader: &'a Loader,
    keys: Vec<Pending>,
    terms: Terms,
    caller: Caller,
    id: u64,
    /// The loader that made this call, which waits for it.
    parent: Option<(Arc<Tracker>, Waiting<'a>)>,
    claim: Option<Claim<'a>>,
    /// The load's tick and time, and what it read.
    load: Option<(u64, Instant, Reads)>,
    no_lease: NotStored,
}

impl<'a> Fill<'a> {
    pub(crate) fn new(
        loader: &'a Loader,
        keys: Vec<Pending>,
        terms: Terms,
        caller: Caller,
    ) -> Self {
        let id = loader.flights.tick();
        let parent = Tracker::current().map(|parent| {
            let waiting = loader.flights.nest(parent.fill, id);
            (parent, waiting)
        });
        Self {
            loader,
            keys,
            terms,
            caller,
            id,
            parent,
            claim: None,
            load: None,
            no_lease: NotStored::NoLease,
        }
    }

    fn parent(&self) -> Option<&Tracker> {
        self.parent.as_ref().map(|(parent, _)| &**parent)
    }

    fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.keys.len()).filter(|index| self.keys[*index].is_missing())
    }

    /// Names the keys that are still wanted, so that a batch's failure is not held against each.
    fn identity(&self) -> u64 {
        let wanted = self.keys.iter().filter(|key| key.need != Need::Nothing);
        wanted.fold(0, |sum, key| sum.wrapping_add(key.target.hash.0))
    }

    /// Whether to do without the source because it is failing. A caller with old values does not
    /// wait for another's try either.
    fn is_spared(&self, would_wait: bool) -> bool {
        let failure = self.loader.failures.get(|| self.identity());
        failure.filter(|_| self.caller != Caller::Private).is_some_and(|failure| {
            let has_old = |key: usize| self.keys[key].seen.as_ref().is_some_and(|s| s.has_fallback);
            let has_old_values = self.missing().all(has_old);
            (would_wait && has_old_values) || failure.spares(self.terms.began, has_old_values)
        })
    }

    /// Waits for others' loads, and takes leases on the rest. Returns the keys to load, or `None`
    /// if their source is failing.
    pub(crate) async fn acquire(
        &mut self,
        mut accept: impl FnMut(usize, &str, &[u8]) -> bool,
    ) -> Option<Vec<usize>> {
        if let Some((parent, _)) = &self.parent {
            let own = self.keys.iter_mut().filter(|key| parent.is_within_load_of(key.target.hash));
            own.for_each(Pending::stop_waiting);
        }
        let is_free = self.take_leases(&mut accept).await;
        for key in &mut self.keys {
            match (&self.parent, key.need) {
                _ if key.lease.is_some() => key.need = Need::Value,
                // Someone else is refreshing it, so the caller keeps what it read.
                (Some((parent, _)), Need::Refresh) => {
                    match key.seen.as_ref().and_then(Snapshot::valid) {
                        Some((record, _)) => {
                            parent.hit(&self.loader.entries.fences, &key.target, record)
                        }
                        None => parent.spoil(NotStored::InnerStale),
                    }
                }
                _ => {}
            }
        }
        is_free.then(|| self.missing().collect())
    }

    /// Nobody waits for one key while holding another, so batches neither deadlock nor hold up
    /// those who want only their other keys.
    async fn take_leases(&mut self, accept: &mut impl FnMut(usize, &str, &[u8]) -> bool) -> bool {
        let (loader, fences, wait) = (self.loader, &self.loader.entries.fences, self.terms.wait);
        let fraction = || fences.random.fraction(fences.now());
        let (began, mut pause) = (Instant::now(), FIRST_POLL);
        let polling = match self.parent {
            // One of the two then gives up first, and the other's value is stored.
            Some(_) => wait.min(LONGEST_NESTED_POLLING.mul_f64(0.5 + fraction() / 2.0)),
            None => wait,
        };
        let mut polling_ends = None;
        while !self.is_spared(false) {
            let now = Instant::now();
            if let Err(awaited) = self.claim(now < began + 2 * wait) {
                if self.is_spared(true) {
                    break;
                }
                self.wait_for(awaited, wait.min(began + 2 * wait - now), accept).await;
                continue;
            } else if self.is_spared(false) {
                // The last to have the claim has failed since the check above.
                break;
            }
            let is_batch = self.keys.iter().filter(|key| key.need != Need::Nothing).count() > 1;
            let is_patient = now < *polling_ends.get_or_insert((now + polling).min(began + wait));
            let is_blocked = |keys: &mut [Pending]| {
                keys.iter_mut().fold(false, |any, key| any | key.is_blocked(now)) && is_patient
            };
            if !is_blocked(&mut self.keys) {
                let token = fences.random.next(fences.now()) & !BATCH_TOKEN | u64::from(is_batch);
                let terms = (token, self.terms.lease);
                each(&mut self.keys, |key| loader.lease(key, terms)).await;
                if !is_blocked(&mut self.keys) {
                    return true;
                }
                self.release().await;
                // Batches that collide must draw apart by more than an attempt takes.
                pause = pause.max(now.elapsed()) * 2;
            }
            if self.is_spared(true) {
                break;
            } else if is_batch {
                self.claim = None;
            }
            sleep(pause.min(wait).mul_f64(0.25 + fraction())).await;
            pause = (pause * 3 / 2).min(LAST_POLL);
            self.read_again(accept).await;
        }
        false
    }

    fn claim(&mut self, may_wait: bool) -> Result<(), Vec<(usize, Flight)>> {
        if self.claim.is_none() {
            let keys =
                self.keys.iter().map(|key| key.is_missing().then(|| key.target.entry().into()));
            let waits_for =
                |index: usize, flight: &_| may_wait && self.keys[index].waits_for(flight);
            self.claim = Some(self.loader.flights.claim(self.id, keys.collect(), waits_for)?);
        }
        Ok(())
    }

    async fn wait_for(
        &mut self,
        awaited: Vec<(usize, Flight)>,
        wait: Duration,
        accept: &mut impl FnMut(usize, &str, &[u8]) -> bool,
    ) {
        let flights = awaited.iter().map(|(_, flight)| flight);
        // Only a call inside a loader can be what another load is waiting for.
        let waiting =
            self.parent.as_ref().map(|_| self.loader.flights.wait(self.id, flights.clone()));
        if matches!(waiting, Some(None)) {
            return awaited.iter().for_each(|(index, _)| self.keys[*index].stop_waiting());
        }
        let all = async {
            for (_, flight) in &awaited {
                flight.ended().await;
            }
        };
        let overtaken = self.keys[awaited[0].0].overtaken().filter(|_| awaited.len() == 1);
        let overtaken = async {
            if let Some(flight) = overtaken { flight.ended().await } else { pending().await }
        };
        // Loads that are still running afterwards get overtaken.
        let _ = timeout(wait, select(pin!(all), pin!(overtaken))).await;
        drop(waiting);
        for (index, flight) in &awaited {
            self.keys[*index].waited_for(flight.clone());
        }
        // A loader's own value can be stored only if it reads the entry.
        if self.parent.is_some() {
            self.read_again(accept).await;
        }
        for (index, flight) in awaited {
            let payload = flight.payload(self.terms.began, self.loader.entries.encoding);
            let key = &self.keys[index];
            if key.is_missing() && payload.is_some_and(|it| accept(index, key.target.entry(), it)) {
                self.keys[index].need = Need::Nothing;
                self.parent().inspect(|parent| parent.spoil(NotStored::InnerNotStored));
            }
        }
        self.read_again(accept).await;
    }

    async fn read_again(&mut self, accept: &mut impl FnMut(usize, &str, &[u8]) -> bool) {
        let (loader, entries) = (self.loader, &self.loader.entries);
        let lookups = each(&mut self.keys, |key| loader.read_again(key)).await;
        for (index, (key, lookup)) in self.keys.iter_mut().zip(lookups).enumerate() {
            let Some(lookup) = lookup else { continue };
            if lookup.status.miss.is_some() || !accept(index, key.target.entry(), lookup.payload())
            {
                key.seen = Snapshot::new(entries, &key.target, &lookup);
                continue;
            }
            key.need = Need::Nothing;
            if let Some((parent, _)) = &self.parent {
                parent.read(&entries.fences, &key.target, &lookup);
            }
        }
    }

    pub(crate) async fn release(&mut self) {
        each(&mut self.keys, |key| self.loader.release(key)).await;
    }

    /// A full key and what it held when it was last read, if that was valid but not accepted.
    pub(crate) fn previous(&self, index: usize) -> Option<(&str, &[u8])> {
        let key = &self.keys[index];
        let seen = key
            .seen
            .as_ref()
            .filter(|_| key.lease.as_ref().is_none_or(|lease| lease.carries_valid_entry));
        Some((key.target.entry(), seen?.valid()?.1))
    }

    /// Runs the load, and keeps its keys until it ends or times out. Only a background load is
    /// then given up.
    pub(crate) async fn run<F: Future>(
        &mut self,
        load: impl FnOnce(&Self) -> F,
    ) -> Option<F::Output> {
        let Loader { entries, flights, meter, .. } = self.loader;
        meter.count(Event::Load);
        let (_timer, tick, began) = (meter.time("load"), flights.tick(), Instant::now());
        let own = self.missing().map(|index| self.keys[index].target.hash);
        let parent = self.parent.as_ref().map(|(parent, _)| parent.clone());
        let tracker = Tracker::new(entries.fences.clone(), (parent, self.id), own);
        let mut load = pin!(tracker.clone().scope(tracker.call(|| load(self))));
        // Each level of nesting polls the next, on the same stack.
        let mut load = poll_fn(|context| match tracker.depth {
            0 | 1 => load.as_mut().poll(context),
            _ => stacker::maybe_grow(256 << 10, 2 << 20, || load.as_mut().poll(context)),
        });
        let output = match select(&mut load, pin!(self.keep_keys(began))).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        };
        let output = match output {
            None if self.caller == Caller::Background => return None,
            None => load.await,
            Some(output) => output,
        };
        self.load = Some((tick, began, tracker.finish()));
        Some(output)
    }

    async fn keep_keys(&mut self, began: Instant) {
        let (ends, interval) = (began + self.loader.timing.timeout, self.terms.lease / 3);
        while Instant::now() + interval < ends {
            sleep(interval).await;
            each(&mut self.keys, |key| key.renew()).await;
        }
        tokio::time::sleep_until(ends).await;
        self.loader.meter.count(Event::LoadTimeout);
        self.no_lease = NotStored::TimedOut;
        self.release().await;
        self.claim = None;
    }

    /// Stores the loaded values that have a lease, and shares them with those who wait.
    pub(crate) async fn store(mut self, draft: impl FnMut(usize, &str) -> Draft) {
        let Some((tick, _, reads)) = self.load.take() else { return };
        self.loader.failures.clear(|| self.identity());
        let parent = self.parent.as_ref().map(|(parent, _)| &**parent);
        let storing = Storing {
            loader: self.loader,
            parent,
            reads,
            no_lease: self.no_lease,
            lease: self.terms.lease,
        };
        let payloads = storing.run(&mut self.keys, draft).await;
        self.share(tick, payloads);
    }

    /// After a failed load, or in place of one, serves what the store still vouches for. Says
    /// whether every key has a value.
    pub(crate) async fn fall_back(
        mut self,
        mut accept: impl FnMut(usize, &str, &[u8]) -> bool,
    ) -> bool {
        let (loader, has_loaded) = (self.loader, self.load.is_some());
        if let Some((_, began, reads)) = self.load.take() {
            loader.meter.count(Event::LoadFailure);
            if self.caller != Caller::Private {
                loader.failures.record(self.identity(), began, loader.flights.tick());
            }
            // The error may have been made from what was read, and the outer value from the error.
            self.parent().inspect(|parent| parent.absorb(&loader.entries.fences, reads));
        }
        self.release().await;
        // Those who wait can use what is validated from here on, and spare the source.
        let began = loader.flights.tick();
        let lookups = each(&mut self.keys, |key| loader.fall_back(key)).await;
        let found = lookups.into_iter().enumerate().map(|(index, lookup)| {
            let key = self.keys[index].target.entry();
            let copy =
                |bytes: &[u8]| accept(index, key, bytes).then(|| Bytes::copy_from_slice(bytes));
            lookup?.decode(copy).inspect(|_| loader.meter.count(Event::Fallback))
        });
        let payloads: Vec<_> = found.collect();
        let is_complete = self.missing().all(|index| payloads[index].is_some());
        match self.parent() {
            Some(parent) if is_complete => parent.spoil(NotStored::InnerStale),
            Some(parent) if !has_loaded => parent.spoil(NotStored::InnerNotStored),
            _ => {}
        }
        self.share(began, payloads);
        is_complete
    }

    fn share(&mut self, began: u64, payloads: Vec<Option<Bytes>>) {
        if let Some(mut claim) = self.claim.take() {
            claim.results =
                Some(Results { began, encoding: self.loader.entries.encoding, payloads });
        }
    }
}
