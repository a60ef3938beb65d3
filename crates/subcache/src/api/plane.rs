//! What the handles of one plane share: the step between typed values and bytes.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{join, join_all};
use keyspace_core::{Family, Tenant};
use smallvec::SmallVec;
use tracing::Instrument;

use super::codec::Codec;
use super::families::{Choice, Families};
use super::options::LONGEST_WAIT;
use super::{Key, Loaded, Options};
use crate::entries::{Entries, Lookup, Target};
use crate::error::{Error, ErrorKind, LoadError, Result};
use crate::fences::Fences;
use crate::format::Encoding;
use crate::load::{Caller, Fill, Flights, Loader, Pending, Terms, Timing, Tracker};
use crate::local::{Candidate, Copies, LocalMemory, Tier, Unconfirmed};
use crate::stats::{Event, Meter, Miss, NotStored};
use crate::store::Keys;
use crate::transport::Answer;

pub(super) struct Plane<V> {
    pub(super) loader: Loader,
    pub(super) codec: Box<dyn Codec<V>>,
    pub(super) copies: Copies<V>,
    pub(super) families: Arc<Families>,
    digests_keys: bool,
    max_value_bytes: usize,
    /// How many more writes to decode again. A type that cannot read what it writes shows at once,
    /// or else in a read, so the rest need not pay for it.
    unproven_writes: AtomicU32,
}

const PROVING_WRITES: u32 = 64;

/// How far a key gets without I/O.
enum Local<V> {
    Hit(V),
    Unconfirmed(Unconfirmed<V>),
    Miss(Target),
}

/// How far a key gets before a loader could be needed.
pub(super) enum First<V> {
    Hit(V),
    Pending(Box<Misses<V>>),
}

/// The keys of one call that may need its loader.
pub(super) struct Misses<V> {
    pub(super) keys: Vec<Pending>,
    /// A key that is only due for a refresh has a value already.
    pub(super) values: SmallVec<[Option<V>; 1]>,
    pub(super) terms: Terms,
}

impl<V: 'static> Plane<V> {
    pub(super) fn new(
        (fences, flights, memory): (Arc<Fences>, Arc<Flights>, Option<Arc<LocalMemory>>),
        (families, family): (Arc<Families>, Family),
        Options { settings, codec, near }: Options<V>,
    ) -> Result<Self> {
        settings.validate()?;
        if settings.expiry.ttl == Some(Duration::ZERO) {
            tracing::warn!(
                family = family.as_str(),
                "the plane's TTL is zero, so it will never hit"
            );
        }
        let digests_keys = settings.digest_keys.unwrap_or(family == Family::IDN);
        families.agree(&family, Choice::Digests, if digests_keys { "true" } else { "false" })?;
        let meter = Meter::new(fences.transport.store().name(), family.clone());
        let encoding = Encoding::new(codec.name(), settings.schema);
        let entries = Entries::new(fences, family, settings.expiry, encoding);
        let loader = Loader::new(entries, flights, meter, settings.timing);
        let (max_value_bytes, unproven_writes) = (settings.max_value_bytes, PROVING_WRITES.into());
        let copies = Copies::new(memory, near);
        Ok(Self { loader, codec, copies, families, digests_keys, max_value_bytes, unproven_writes })
    }

    #[inline]
    pub(super) fn entry_key(&self, tenant: Option<&Tenant>, key: &Key<'_>) -> Result<Keys> {
        let entries = &self.loader.entries;
        key.with_rest(self.digests_keys, |rest| entries.key(tenant, rest, key.tags().len()))
    }

    #[inline]
    pub(super) fn target(
        &self,
        keys: Keys,
        tenant: Option<&Tenant>,
        key: &Key<'_>,
    ) -> Result<Target> {
        self.loader.entries.target(keys, (tenant, key.resource()), key.tags(), key.own_ttl())
    }

    #[inline]
    pub(super) fn decode(&self, target: &Target, lookup: &mut Lookup) -> Option<V> {
        lookup.decode(|payload| {
            let value = self.codec.decode_for(target.entry().as_bytes(), payload);
            if value.is_none() {
                self.unproven_writes.store(PROVING_WRITES, Relaxed);
            }
            value
        })
    }

    pub(super) fn encode(&self, entry: &str, value: &V) -> Result<Vec<u8>> {
        let mut payload = Vec::with_capacity(512);
        self.codec.encode_for(entry.as_bytes(), value, &mut payload).map_err(|source| {
            Error::caused_by(ErrorKind::InvalidInput, "the value cannot be encoded", source)
        })?;
        let (len, limit) = (payload.len(), self.max_value_bytes);
        if len > limit {
            return Err(Error::invalid(format!("the value has {len} bytes; the limit is {limit}")));
        }
        let unproven = self.unproven_writes.load(Relaxed);
        if unproven > 0 {
            self.codec.decode_for(entry.as_bytes(), &payload).ok_or_else(|| {
                Error::invalid("the value cannot be decoded from its own encoding")
            })?;
            self.unproven_writes.store(unproven - 1, Relaxed);
        }
        Ok(payload)
    }

    #[inline]
    fn resolve(&self, tenant: Option<&Tenant>, key: &Key<'_>) -> Result<Target> {
        self.loader
            .meter
            .counted(self.entry_key(tenant, key).and_then(|keys| self.target(keys, tenant, key)))
    }

    /// Tries the local copies. A value counts only if `is_fresh`.
    #[inline]
    fn read_local(
        &self,
        tenant: Option<&Tenant>,
        key: &Key<'_>,
        is_fresh: impl Fn(&V) -> bool,
    ) -> Result<Local<V>> {
        let Loader { entries, meter, .. } = &self.loader;
        let (keys, mark) =
            (meter.counted(self.entry_key(tenant, key))?, entries.fences.backlog.mark());
        let (fences, id) = (&entries.fences, entries.fences.watches.id(&keys[0]));
        if mark.is_none()
            && let Some(read) = self.copies.expect(fences, id, &keys[0])
        {
            return Ok(Local::Unconfirmed(read));
        } else if let Some((candidate, tier)) =
            self.copies.find(entries, (id, &keys[0]), key.tags())
        {
            let is_hidden = match mark {
                None => false,
                Some(mark) => {
                    let covering = self
                        .resolve(tenant, key)?
                        .covering(&fences.keyspace, &candidate.copy.slot());
                    fences.backlog.hides(mark, covering)
                }
            };
            if !is_hidden && tier == Tier::Strict {
                return Ok(Local::Unconfirmed(Unconfirmed::Found(candidate)));
            } else if !is_hidden
                && let Some(value) = self.serve((candidate, tier), tenant, key, is_fresh)?
            {
                return Ok(Local::Hit(value));
            }
        }
        meter.counted(self.target(keys, tenant, key)).map(Local::Miss)
    }

    #[inline]
    fn serve(
        &self,
        (Candidate { copy, value }, tier): (Candidate<V>, Tier),
        tenant: Option<&Tenant>,
        key: &Key<'_>,
        is_fresh: impl Fn(&V) -> bool,
    ) -> Result<Option<V>> {
        let tier = if value.is_some() { Tier::Near } else { tier };
        let value = value.or_else(|| self.codec.decode_for(copy.key(), copy.payload()));
        let Some(value) = value.filter(is_fresh) else {
            return Ok(None);
        };
        if let Some(tracker) = Tracker::current() {
            let (record, len) = copy.record();
            tracker.hit_copy(&self.loader.entries.fences, &self.resolve(tenant, key)?, record, len);
        }
        self.loader.meter.count(match tier {
            Tier::Near => Event::NearHit,
            Tier::Leased => Event::LeasedHit,
            Tier::Strict => Event::LocalHit,
        });
        Ok(Some(value))
    }

    /// Serves a copy if its barrier has confirmed it.
    #[inline]
    fn confirm(
        &self,
        read: (Unconfirmed<V>, &Answer),
        tenant: Option<&Tenant>,
        key: &Key<'_>,
        is_fresh: impl Fn(&V) -> bool,
    ) -> Result<Option<V>> {
        let Loader { entries, meter, .. } = &self.loader;
        match meter.counted(self.copies.confirm(entries, read, key.tags()))? {
            Some(candidate) => self.serve((candidate, Tier::Strict), tenant, key, is_fresh),
            None => Ok(None),
        }
    }

    /// A caller's first read of a key in the store, which feeds the local copies.
    /// It also gives a value that expired less than `staleness` ago, with the miss.
    #[inline]
    async fn read(&self, target: &Target, staleness: Duration) -> Result<(Option<V>, Lookup)> {
        let Loader { entries, meter, .. } = &self.loader;
        meter.counted(self.copies.check_room(&entries.fences, target))?;
        // Callers move and spawn this future, and most never get here.
        let read =
            Box::pin(self.copies.read(entries, target, |lookup| self.decode(target, lookup)));
        let (mut value, lookup) = meter.counted(read.instrument(meter.span("get")).await)?;
        if value.is_none() && !staleness.is_zero() && entries.is_usable(&lookup, staleness) {
            value = self.codec.decode_for(target.entry().as_bytes(), lookup.payload());
        }
        Ok((value, lookup))
    }

    #[inline]
    fn count(&self, lookup: &Lookup, is_served: bool) {
        self.loader.meter.count(match (lookup.status.miss, is_served) {
            (None, true) => Event::Hit,
            (Some(_), true) => Event::StaleHit,
            // With no other reason, the caller has judged it stale.
            (miss, false) => Event::Miss(miss.unwrap_or(Miss::Expired)),
        });
    }

    /// Tells the loader in which this runs, if any, what it is being given.
    #[inline]
    fn track(&self, target: &Target, is_served: bool, lookup: &Lookup) {
        match Tracker::current() {
            None => {}
            Some(tracker) if is_served && lookup.status.miss.is_some() => {
                tracker.spoil(NotStored::InnerStale)
            }
            Some(tracker) => tracker.read(&self.loader.entries.fences, target, lookup),
        }
    }

    /// A loader whose read has failed cannot vouch for what it makes of that.
    fn failed(&self, error: Error) -> Error {
        Tracker::current().inspect(|tracker| tracker.spoil(NotStored::InnerNotStored));
        error
    }

    #[inline]
    pub(super) async fn get(&self, tenant: Option<&Tenant>, key: &Key<'_>) -> Result<Option<V>> {
        let target = match self.read_local(tenant, key, |_| true)? {
            Local::Hit(value) => return Ok(Some(value)),
            Local::Miss(target) => target,
            Local::Unconfirmed(read) => {
                let mut barrier = Unconfirmed::barrier(&self.loader.entries.fences, [&read]);
                let barrier = barrier.wait().await;
                match self.confirm((read, barrier), tenant, key, |_| true) {
                    Ok(None) => self.resolve(tenant, key)?,
                    served => return served.map_err(|error| self.failed(error)),
                }
            }
        };
        self.fetch(&target).await
    }

    /// Appends the values of a window of keys. Their copies share one barrier.
    pub(super) async fn get_all(
        &self,
        tenant: Option<&Tenant>,
        keys: &[Key<'_>],
        values: &mut Vec<Option<V>>,
    ) -> Result<()> {
        let (start, mut waiting, mut targets) =
            (values.len(), Vec::with_capacity(keys.len()), Vec::new());
        values.resize_with(start + keys.len(), || None);
        let values = &mut values[start..];
        for (index, key) in keys.iter().enumerate() {
            match self.read_local(tenant, key, |_| true)? {
                Local::Hit(value) => values[index] = Some(value),
                Local::Unconfirmed(read) => waiting.push((index, read)),
                Local::Miss(target) => targets.push((index, target)),
            }
        }
        let barrier =
            Unconfirmed::barrier(&self.loader.entries.fences, waiting.iter().map(|(_, read)| read));
        let (barrier, fetched) = join(barrier.answer(), self.fetch_all(targets, values)).await;
        fetched?;
        let mut targets = Vec::new();
        for (index, read) in waiting {
            let served = self.confirm((read, &barrier), tenant, &keys[index], |_| true);
            values[index] = served.map_err(|error| self.failed(error))?;
            if values[index].is_none() {
                targets.push((index, self.resolve(tenant, &keys[index])?));
            }
        }
        self.fetch_all(targets, values).await
    }

    async fn fetch_all(
        &self,
        targets: Vec<(usize, Target)>,
        values: &mut [Option<V>],
    ) -> Result<()> {
        let mut fetches = Vec::with_capacity(targets.len());
        for (_, target) in &targets {
            fetches.push(self.fetch(target));
        }
        for ((index, _), value) in targets.iter().zip(join_all(fetches).await) {
            values[*index] = value?;
        }
        Ok(())
    }

    #[inline]
    async fn fetch(&self, target: &Target) -> Result<Option<V>> {
        let (value, lookup) =
            self.read(target, Duration::ZERO).await.map_err(|error| self.failed(error))?;
        self.track(target, value.is_some(), &lookup);
        self.count(&lookup, value.is_some());
        Ok(value)
    }

    pub(super) async fn set(
        &self,
        tenant: Option<&Tenant>,
        key: Key<'_>,
        encode: impl FnOnce(&str) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let Loader { entries, meter, .. } = &self.loader;
        let error = match self.target(self.entry_key(tenant, &key)?, tenant, &key) {
            Ok(target) => {
                let stored = match encode(target.entry()) {
                    _ if target.ttl == Some(Duration::ZERO) => {
                        Box::pin(entries.remove(target.entry())).await.map(|()| None)
                    }
                    Ok(payload) => entries.set(&target, &payload).await,
                    Err(error) => Err(error)
                        .inspect_err(|cause| meter.log_not_stored(NotStored::Refused, Some(cause))),
                };
                if let Some(tracker) = Tracker::current() {
                    tracker.wrote(
                        &entries.fences,
                        &target,
                        stored.as_ref().ok().and_then(Option::as_deref),
                    );
                }
                let Err(error) = stored else { return Ok(()) };
                error
            }
            Err(error) => error,
        };
        Err(Box::pin(entries.after_failed_set(&self.entry_key(tenant, &key)?[0], error)).await)
    }

    pub(super) async fn first(
        &self,
        tenant: Option<&Tenant>,
        key: Key<'_>,
        is_fresh: impl Fn(&V) -> bool,
    ) -> Result<First<V>> {
        let loader = &self.loader;
        let (target, failure) = match self.read_local(tenant, &key, &is_fresh)? {
            Local::Hit(value) => return Ok(First::Hit(value)),
            Local::Miss(target) => (target, None),
            Local::Unconfirmed(read) => {
                let mut barrier = Unconfirmed::barrier(&loader.entries.fences, [&read]);
                let barrier = barrier.wait().await;
                match self.confirm((read, barrier), tenant, &key, &is_fresh) {
                    Ok(Some(value)) => return Ok(First::Hit(value)),
                    unserved => (self.resolve(tenant, &key)?, unserved.err()),
                }
            }
        };
        let (began, staleness) =
            (loader.flights.now(), loader.entries.expiry.stale_while_revalidate);
        let found = match failure {
            None => self.read(&target, staleness).await,
            Some(error) => Err(error),
        };
        let (pending, value) = match found {
            Ok((Some(value), served)) if is_fresh(&value) => {
                self.count(&served, true);
                if !loader.is_due(&served) {
                    self.track(&target, true, &served);
                    return Ok(First::Hit(value));
                }
                match loader.refresh(target, &served) {
                    Ok(pending) => (pending, Some(value)),
                    Err(target) => {
                        self.track(&target, true, &served);
                        return Ok(First::Hit(value));
                    }
                }
            }
            Ok((rejected, lookup)) => {
                self.count(&lookup, false);
                if rejected.is_none() {
                    self.track(&target, false, &lookup);
                }
                (loader.miss(target, Some(&lookup)), None)
            }
            Err(_) => (loader.miss(target, None), None),
        };
        let Timing { lease, timeout, wait } = loader.timing;
        let wait = key.own_load_wait().or(wait).unwrap_or(timeout + lease).min(LONGEST_WAIT);
        let terms = Terms { began, wait, lease };
        Ok(First::Pending(Box::new(Misses { keys: vec![pending], values: [value].into(), terms })))
    }

    pub(super) async fn fill_one<L: Into<Loaded<V>>, E, F: Future<Output = Result<L, E>>>(
        &self,
        (misses, caller): (Misses<V>, Caller),
        is_fresh: impl Fn(&V) -> bool,
        loader: impl FnOnce(Option<(&str, &[u8])>) -> F,
    ) -> Result<V, LoadError<E>> {
        let span = self.loader.meter.span("load");
        let load = |fill: &Fill<'_>, _| one(loader(fill.previous(0)));
        let mut values = pin!(self.fill((misses, caller), is_fresh, load)).instrument(span).await?;
        Ok(values.remove(0).expect("the key was found or loaded"))
    }

    /// Finds or loads a value for each key that lacks one. The loader is told which to load.
    pub(super) async fn fill<E, F: Future<Output = Result<Vec<Loaded<V>>, E>>>(
        &self,
        (Misses { keys, mut values, terms }, caller): (Misses<V>, Caller),
        is_fresh: impl Fn(&V) -> bool,
        loader: impl FnOnce(&Fill<'_>, Vec<usize>) -> F,
    ) -> Result<SmallVec<[Option<V>; 1]>, LoadError<E>> {
        let mut fill = Fill::new(&self.loader, keys, terms, caller);
        let mut accept = |index: usize, entry: &str, payload: &[u8]| {
            let value = self.codec.decode_for(entry.as_bytes(), payload).filter(&is_fresh);
            value.map(|value| values[index] = Some(value)).is_some()
        };
        let error = match fill.acquire(&mut accept).await {
            None => {
                let message = "the source is failing: other loads of this key have just failed";
                LoadError::Shared(Error::new(ErrorKind::SourceFailing, message))
            }
            Some(missing) if missing.is_empty() => return Ok(values),
            Some(missing) => match (missing.len(), fill.run(|fill| loader(fill, missing)).await) {
                (_, None) => return Ok(values),
                (expected, Some(Ok(loaded))) if loaded.len() == expected => {
                    let mut loaded = loaded.into_iter();
                    let draft = |index: usize, entry: &str| {
                        let loaded = loaded.next().expect("there is one for each missing key");
                        let (value, draft) = loaded.split(|value| self.encode(entry, value));
                        values[index] = value;
                        draft
                    };
                    fill.store(draft).await;
                    return Ok(values);
                }
                (expected, Some(Ok(loaded))) => {
                    fill.release().await;
                    let count = loaded.len();
                    let message = format!("the loader returned {count} values for {expected} keys");
                    return Err(LoadError::Invalid(Error::invalid(message)));
                }
                (_, Some(Err(error))) => LoadError::Loader(error),
            },
        };
        if Box::pin(fill.fall_back(accept)).await { Ok(values) } else { Err(error) }
    }
}

/// A single key's load, as a batch's.
pub(super) async fn one<V, L: Into<Loaded<V>>, E, F: Future<Output = Result<L, E>>>(
    load: F,
) -> Result<Vec<Loaded<V>>, E> {
    Ok(vec![load.await?.into()])
}
