use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use keyspace_core::{Family, Scope, Tenant};
use tracing::Instrument;

use super::hold::Keyed;
use super::plane::{First, Plane, one};
use super::{Client, Explanation, Generation, Group, Key, Loaded, Options, Subject, batch};
use crate::entries::Entries;
use crate::error::{Error, LoadError};
use crate::fences::{Epoch, FenceId, FenceTtl, Fences, Invalidation, invalidate};
use crate::format::Stamp;
use crate::load::{Caller, Tracker};
use crate::stats::{Meter, NotStored, Stats};
use crate::store::Bytes;

/// One plane: a family of entries with values of type `V`, perhaps narrowed to a tenant.
///
/// Made by [`Client::plane`]. Clones are cheap.
///
/// ```
/// # use subcache::*;
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// let plans: SubCache<String> = client.plane(Family::new("plan")?, Options::new())?;
///
/// plans.tenant("acme")?.set("current", &"gold".into()).await?;
/// assert_eq!(plans.tenant("acme")?.get("current").await?.as_deref(), Some("gold"));
/// assert_eq!(plans.tenant("globex")?.get("current").await?, None);
/// # Ok(()) }
/// ```
#[derive(derive_more::Debug)]
#[debug("SubCache {{ keyspace: {:?}, scope: {:?}, .. }}", self.fences().keyspace, self.scope())]
pub struct SubCache<V> {
    plane: Arc<Plane<V>>,
    tenant: Option<Tenant>,
}

/// Reading and writing.
impl<V: 'static> SubCache<V> {
    pub(super) fn new(client: &Client, family: Family, options: Options<V>) -> Result<Self, Error> {
        let plane = Plane::new(
            (client.fences.clone(), client.flights.clone(), client.memory.clone()),
            family,
            options,
        )?;
        Ok(Self { plane: Arc::new(plane), tenant: None })
    }

    /// The value, if its entry is still valid.
    ///
    /// Anything doubtful is `Ok(None)`. A store that cannot be reached is an error.
    pub async fn get<'k>(&self, key: impl Into<Key<'k>>) -> Result<Option<V>, Error> {
        let _timer = self.meter().time("get");
        self.plane.get(self.tenant.as_ref(), &key.into()).await
    }

    /// The values of several keys, in their order.
    pub fn get_many<'k, K: Into<Key<'k>>>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> impl Future<Output = Result<Vec<Option<V>>, Error>> {
        // A future that held the caller's iterator could seldom be spawned.
        let keys: Vec<Key<'k>> = keys.into_iter().map(Into::into).collect();
        batch::get(&self.plane, self.tenant.as_ref(), keys)
    }

    /// The cached value, or else the loader's.
    ///
    /// One caller loads, across all processes, while the others wait. A value that was
    /// invalidated while it was loading goes to its own caller but is never served to a later
    /// one. If the store is down or the value cannot be stored, the caller still gets it; that
    /// is counted. The value dies with any cached value that the loader reads through the same
    /// client. The loader must not block its thread, or its lease cannot be renewed.
    ///
    /// ```
    /// # use subcache::*;
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
    /// let quotas: SubCache<u32> = client.plane(Family::new("quota")?, Options::new())?;
    /// assert_eq!(quotas.get_or_load("u1", || async { "40".parse::<u32>() }).await?, 40);
    /// assert_eq!(quotas.get("u1").await?, Some(40));
    /// # Ok(()) }
    /// ```
    pub async fn get_or_load<'k, L, E, F>(
        &self,
        key: impl Into<Key<'k>>,
        loader: impl FnOnce() -> F,
    ) -> Result<V, LoadError<E>>
    where
        F: Future<Output = Result<L, E>>,
        L: Into<Loaded<V>>,
    {
        let _timer = self.meter().time("get_or_load");
        let first = self.plane.first(self.tenant.as_ref(), key.into(), |_| true);
        match first.await.map_err(LoadError::Invalid)? {
            First::Hit(value) => Ok(value),
            First::Pending(miss) => {
                Box::pin(self.plane.fill_one((*miss, Caller::Sharing), |_| true, |_| loader()))
                    .await
            }
        }
    }

    /// [`get_or_load`](Self::get_or_load) for a loader that borrows nothing, so that a
    /// [refresh](crate::Options::refresh_ahead), or the reload of a
    /// [stale value](crate::Options::stale_while_revalidate), can run in the background.
    pub async fn get_or_load_owned<'k, L, E, F>(
        &self,
        key: impl Into<Key<'k>>,
        loader: impl FnOnce() -> F + Send + 'static,
    ) -> Result<V, LoadError<E>>
    where
        F: Future<Output = Result<L, E>> + Send + 'static,
        L: Into<Loaded<V>> + 'static,
        E: Send + 'static,
        V: Send + Sync,
    {
        let _timer = self.meter().time("get_or_load");
        let first = self.plane.first(self.tenant.as_ref(), key.into(), |_| true);
        let mut miss = match first.await.map_err(LoadError::Invalid)? {
            First::Hit(value) => return Ok(value),
            First::Pending(miss) => miss,
        };
        let Some(current) = miss.values[0].take() else {
            return Box::pin(self.plane.fill_one((*miss, Caller::Sharing), |_| true, |_| loader()))
                .await;
        };
        // The entry is about to be replaced.
        Tracker::current().inspect(|outer| outer.spoil(NotStored::InnerStale));
        let plane = self.plane.clone();
        // Nobody waits for the result, and a failure leaves the entry as it was.
        let refresh = async move {
            drop(plane.fill((*miss, Caller::Background), |_| true, |_, _| one(loader())).await)
        };
        tokio::spawn(refresh.instrument(self.meter().span("refresh").or_current()));
        Ok(current)
    }

    /// [`get_or_load`](Self::get_or_load) for values that know their own freshness, such as HTTP
    /// responses.
    ///
    /// A cached value that `is_fresh` turns down is passed to the loader, which may
    /// [revalidate](Loaded::revalidated) it. Plain reads go on hitting it meanwhile, and it stays
    /// if the loader fails. A failure is its caller's alone: the next waiter takes over.
    pub async fn get_or_reload<'k, L, E, F>(
        &self,
        key: impl Into<Key<'k>>,
        is_fresh: impl Fn(&V) -> bool,
        loader: impl FnOnce(Option<V>) -> F,
    ) -> Result<V, LoadError<E>>
    where
        F: Future<Output = Result<L, E>>,
        L: Into<Loaded<V>>,
    {
        let _timer = self.meter().time("get_or_load");
        let first = self.plane.first(self.tenant.as_ref(), key.into(), &is_fresh);
        let miss = match first.await.map_err(LoadError::Invalid)? {
            First::Hit(value) => return Ok(value),
            First::Pending(miss) => miss,
        };
        let load = |old: Option<&[u8]>| loader(old.and_then(|old| self.plane.codec.decode(old)));
        Box::pin(self.plane.fill_one((*miss, Caller::Private), is_fresh, load)).await
    }

    /// The values of several keys, in their order.
    ///
    /// The loader is called at most once, with the keys that are missing or due for a refresh,
    /// and returns one value for each in the same order. To cache "not found", make `V` an
    /// `Option`.
    pub fn get_many_or_load<'k, K, L, E, F>(
        &self,
        keys: impl IntoIterator<Item = K>,
        loader: impl FnOnce(Vec<K>) -> F,
    ) -> impl Future<Output = Result<Vec<V>, LoadError<E>>>
    where
        K: Into<Key<'k>> + Clone,
        F: Future<Output = Result<Vec<L>, E>>,
        L: Into<Loaded<V>>,
        V: Clone,
    {
        batch::get_or_load(&self.plane, self.tenant.as_ref(), keys.into_iter().collect(), loader)
    }

    /// Stores a value. If it is refused, the key's old value is removed.
    ///
    /// A value that was read before an invalidation can be stored after it. To fill the cache
    /// from a database, use [`get_or_load`](Self::get_or_load).
    pub async fn set<'k>(&self, key: impl Into<Key<'k>>, value: &V) -> Result<(), Error> {
        let set = pin!(self.plane.set(self.tenant.as_ref(), key.into(), self.plane.encode(value)));
        self.meter().observe("set", set).await
    }

    /// Stores several values; of those with the same key, the last.
    ///
    /// A refused value does not stop the others. The first error is returned.
    pub fn set_many<'k, 'v, K: Into<Key<'k>>>(
        &self,
        entries: impl IntoIterator<Item = (K, &'v V)>,
    ) -> impl Future<Output = Result<(), Error>> {
        let entries = entries.into_iter().map(|(key, value)| (key.into(), value)).collect();
        batch::set(&self.plane, self.tenant.as_ref(), entries)
    }

    /// Removes an entry, and keeps any load of it that is under way from being stored.
    pub async fn invalidate<'k>(&self, key: impl Into<Key<'k>>) -> Result<(), Error> {
        let keys = self.meter().counted(self.plane.entry_key(self.tenant.as_ref(), &key.into()))?;
        self.plane.loader.forget_failures(&keys[0]);
        self.meter().observe("invalidate", self.entries().remove(&keys[0])).await
    }

    /// Removes several entries. A key that is refused does not stop the others.
    pub fn invalidate_many<'k, K: Into<Key<'k>>>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> impl Future<Output = Result<(), Error>> {
        let (mut items, mut refusal) = (Vec::new(), Ok(()));
        for key in keys {
            match self.stored_key(&key.into()) {
                Ok(key) => items.push(Invalidation::key(&key)),
                Err(error) => refusal = refusal.and(Err(error)),
            }
        }
        let remove = async move { invalidate::all(self.fences(), items).await.and(refusal) };
        self.meter().observe("invalidate", remove)
    }

    /// Reads a key from the store, past any local copy, and says what decided the result.
    pub async fn explain<'k>(&self, key: impl Into<Key<'k>>) -> Result<Explanation<V>, Error> {
        let (tenant, key) = (self.tenant.as_ref(), key.into());
        let target = self.plane.target(self.plane.entry_key(tenant, &key)?, tenant, &key)?;
        let mut lookup = self.entries().read(&target).await?;
        let value = self.plane.decode(&mut lookup);
        Explanation::new(self.fences(), &target, lookup, value).await
    }
}

/// Scopes, subjects, groups and epochs.
impl<V> SubCache<V> {
    #[inline]
    fn meter(&self) -> &Meter {
        &self.plane.loader.meter
    }

    fn entries(&self) -> &Entries {
        &self.plane.loader.entries
    }

    fn fences(&self) -> &Arc<Fences> {
        &self.entries().fences
    }

    /// This plane, narrowed to a tenant in place of any that it had. It does no I/O.
    pub fn tenant(&self, tenant: &str) -> Result<Self, Error> {
        Ok(Self { plane: self.plane.clone(), tenant: Some(Tenant::new(tenant)?) })
    }

    /// The client that made this plane, which clears, purges and counts any scope.
    pub fn client(&self) -> Client {
        let (flights, memory) =
            (self.plane.loader.flights.clone(), self.plane.copies.memory.clone());
        Client { fences: self.fences().clone(), flights, memory }
    }

    /// This plane's family, or its tenant in that family.
    pub fn scope(&self) -> Scope<'_> {
        Scope::of(Some(&self.entries().family), self.tenant.as_ref())
    }

    /// Invalidates every entry in this plane's [`scope`](Self::scope), in O(1).
    pub async fn clear(&self) -> Result<(), Error> {
        let fence = FenceId::scope(&self.fences().keyspace, self.scope());
        self.meter().observe("clear", invalidate::fence(self.fences(), &fence)).await
    }

    /// [`Client::purge`] of this plane's scope.
    pub async fn purge(&self) -> Result<u64, Error> {
        self.client().purge(self.scope()).await
    }

    /// [`Client::size`] of this plane's scope.
    pub async fn size(&self) -> Result<u64, Error> {
        self.client().size(self.scope()).await
    }

    /// Whether every server answers a read.
    pub async fn available(&self) -> bool {
        self.client().available().await
    }

    /// Hits, misses and errors so far.
    pub fn stats(&self) -> Stats {
        let backlog = &self.fences().backlog;
        self.meter().stats(backlog.len() as u64, backlog.dropped())
    }

    /// A subject of this plane's family, such as a user id. The id is stored as it is, so it
    /// must not be a secret.
    pub fn subject(&self, id: &str) -> Result<Subject, Error> {
        let fence = FenceId::subject(&self.fences().keyspace, &self.entries().family, id)?;
        Ok(Subject { fence, ttl: FenceTtl::outlasting(self.entries().expiry.ttl, Duration::ZERO) })
    }

    /// The least life of a counter that [`generation`](Self::generation) reads or a bump
    /// creates: twice the plane's TTL, rounded up to a second.
    pub fn generation_ttl(&self) -> Option<Duration> {
        FenceTtl::outlasting(self.entries().expiry.ttl, Duration::ZERO).granted
    }

    /// The subject's present generation. Its counter is created if it is missing.
    pub async fn generation(&self, subject: &Subject) -> Result<Generation, Error> {
        let read = self.fences().generation(&subject.fence, subject.ttl);
        let found = self.meter().observe("generation", read).await;
        self.track(subject, found.as_ref().map(|(_, stamp)| *stamp)).await;
        Ok(found?.0.into())
    }

    /// Whether the subject is known not to have been bumped since it had `generation`.
    pub async fn generation_current(
        &self,
        subject: &Subject,
        generation: Generation,
    ) -> Result<bool, Error> {
        let read = self.fences().current(&subject.fence, generation.into());
        let found = self.meter().observe("generation", read).await;
        if let Some(found) = found.as_ref().copied().transpose() {
            self.track(subject, found).await;
        }
        Ok(found?.is_some())
    }

    /// A loader that reads a generation depends on its subject.
    async fn track(&self, subject: &Subject, found: Result<Stamp, &Error>) {
        if let Some(tracker) = Tracker::current() {
            Box::pin(tracker.subject(self.fences(), &subject.fence, found.ok())).await;
        }
    }

    /// Invalidates every entry that is tagged with the subject, in every family and tenant.
    ///
    /// Returns the new generation. On a full server, that is one which is never current.
    pub async fn bump_generation(&self, subject: &Subject) -> Result<Generation, Error> {
        let bump = self
            .meter()
            .observe("bump", invalidate::bump(self.fences(), &subject.fence, subject.ttl));
        Ok(bump.await?.map_or(Generation::NEVER_CURRENT, Generation::from))
    }

    /// A group in this plane's family and tenant. Only a digest of the name is stored.
    pub fn group(&self, name: &str) -> Result<Group, Error> {
        let (keyspace, family) = (&self.fences().keyspace, &self.entries().family);
        Ok(Group { fence: FenceId::group(keyspace, family, self.tenant.as_ref(), name)? })
    }

    /// Invalidates every entry that is tagged with the group.
    pub async fn invalidate_group(&self, group: &Group) -> Result<(), Error> {
        self.meter().observe("invalidate", invalidate::fence(self.fences(), &group.fence)).await
    }

    /// What is judged by wall clocks leaves no stamp for a loader's value to inherit.
    fn family_epoch(&self) -> Epoch<'_> {
        Tracker::current().inspect(|tracker| tracker.spoil(NotStored::InnerForeign));
        Epoch::new(self.fences(), self.fences().keyspace.epoch_key(&self.entries().family))
    }

    /// The family's mark, if it has one.
    pub async fn epoch(&self) -> Result<Option<SystemTime>, Error> {
        self.meter().observe("epoch", self.family_epoch().read()).await
    }

    /// Moves the family's mark forward to `time`, or to the present for `None`, and returns it.
    ///
    /// The mark never moves back, and a missing one starts no earlier than the present.
    pub async fn touch_epoch(
        &self,
        time: impl Into<Option<SystemTime>>,
    ) -> Result<SystemTime, Error> {
        let time = time.into().unwrap_or_else(|| self.fences().clock.now());
        let key = self.fences().keyspace.epoch_key(&self.entries().family);
        self.meter().observe("touch_epoch", invalidate::touch(self.fences(), &key, time)).await
    }

    /// Whether something was written at or after the mark. An unknown time is not fresh.
    pub async fn fresh_since_epoch(
        &self,
        written: impl Into<Option<SystemTime>>,
    ) -> Result<bool, Error> {
        let Some(written) = written.into() else { return Ok(false) };
        Ok(written >= self.meter().observe("epoch", self.family_epoch().raise(UNIX_EPOCH)).await?)
    }

    /// Reads an entry that other software wrote under the whole key `key` with `given_ttl`.
    ///
    /// Its write time is derived from the TTL that it has left, and must be
    /// [fresh](Self::fresh_since_epoch). No expiry, or more left than was given, is a miss.
    pub async fn get_foreign(
        &self,
        key: &str,
        given_ttl: Duration,
    ) -> Result<Option<Bytes>, Error> {
        self.meter().observe("get_foreign", self.family_epoch().read_foreign(key, given_ttl)).await
    }
}

impl<V: 'static> Keyed for SubCache<V> {
    fn stored_key(&self, key: &Key<'_>) -> Result<String, Error> {
        Ok(self.plane.entry_key(self.tenant.as_ref(), key)?[0].into())
    }
}

impl<V> Clone for SubCache<V> {
    fn clone(&self) -> Self {
        Self { plane: self.plane.clone(), tenant: self.tenant.clone() }
    }
}
