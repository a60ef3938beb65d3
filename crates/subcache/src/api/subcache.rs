use std::marker::PhantomData;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use keyspace_core::{Family, Scope, Tenant};
use tracing::Instrument;

use super::families::Choice;
use super::hold::Keyed;
use super::plane::{First, Plane, one};
use super::{
    AnyKey, Client, Explanation, Generation, Group, Key, Loaded, Options, Subject, ToKey, amend,
    batch,
};
use crate::entries::Entries;
use crate::error::{Error, LoadError};
use crate::fences::{Epoch, FenceId, FenceTtl, Fences, Invalidation, invalidate};
use crate::format::Stamp;
use crate::load::{Caller, Tracker};
use crate::stats::{Meter, NotStored, Stats};
use crate::store::Bytes;

/// One plane: a family of entries with values of type `V`, perhaps narrowed to a tenant.
///
/// Made by [`Client::plane`], or by a [`PerTenant`](crate::PerTenant). Clones are cheap.
///
/// ```
/// # use subcache::*;
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// let prices: SubCache<u32> = client.plane(Family::new("price")?, Options::new())?;
///
/// let look_up = async || -> Result<_, Error> { Ok(40) };
/// assert_eq!(prices.fetch(("gold", 12), look_up).await?, 40);
/// assert_eq!(prices.get(("gold", 12)).await?, Some(40));
/// # Ok(()) }
/// ```
#[derive(derive_more::Debug)]
#[debug("SubCache {{ keyspace: {:?}, scope: {:?}, .. }}", self.fences().keyspace, self.scope())]
pub struct SubCache<V, K = AnyKey> {
    plane: Arc<Plane<V>>,
    tenant: Option<Tenant>,
    keys: PhantomData<fn() -> K>,
}

impl<V> SubCache<V> {
    pub(super) fn new(client: &Client, family: Family, options: Options<V>) -> Result<Self, Error>
    where
        V: 'static,
    {
        let Client { fences, flights, memory, families } = client.clone();
        let plane = Plane::new((fences, flights, memory), (families, family), options)?;
        Ok(Self { plane: Arc::new(plane), tenant: None, keys: PhantomData })
    }

    /// This plane, taking only keys of type `K`, by value or by reference.
    ///
    /// It is refused if an earlier plane of the family takes another type.
    pub fn keyed<K: ToKey>(self) -> Result<SubCache<V, K>, Error> {
        let family = &self.plane.loader.entries.family;
        self.plane.families.agree(family, Choice::KeyType, std::any::type_name::<K>())?;
        Ok(SubCache { plane: self.plane, tenant: self.tenant, keys: PhantomData })
    }
}

/// Reading and writing.
impl<V: 'static, K> SubCache<V, K> {
    /// The value, if its entry is still valid.
    ///
    /// Anything doubtful is `Ok(None)`. A store that cannot be reached is an error.
    pub async fn get<'k>(&self, key: impl Into<Key<'k, K>>) -> Result<Option<V>, Error> {
        let _timer = self.meter().time("get");
        self.plane.get(self.tenant.as_ref(), &Key::checked(key)).await
    }

    /// The values of several keys, in their order.
    pub fn get_many<'k, Q: Into<Key<'k, K>>>(
        &self,
        keys: impl IntoIterator<Item = Q>,
    ) -> impl Future<Output = Result<Vec<Option<V>>, Error>> {
        // A future that held the caller's iterator could seldom be spawned.
        let keys: Vec<Key<'k>> = keys.into_iter().map(Key::checked).collect();
        batch::get(&self.plane, self.tenant.as_ref(), keys)
    }

    /// The cached value, or else the loader's. Its error is the loader's own, so `?` works on it.
    ///
    /// One caller loads, across all processes, while the others wait. A value that was
    /// invalidated while it was loading goes to its own caller but is never served to a later
    /// one. If the store is down or the value cannot be stored, the caller still gets it; that
    /// is counted. The value dies with any cached value that the loader reads through the same
    /// client. The loader must not block its thread, or its lease cannot be renewed.
    pub async fn fetch<'k, L, E, F>(
        &self,
        key: impl Into<Key<'k, K>>,
        loader: impl FnOnce() -> F,
    ) -> Result<V, E>
    where
        F: Future<Output = Result<L, E>>,
        L: Into<Loaded<V>>,
        E: From<Error>,
    {
        self.get_or_load(key, loader).await.map_err(LoadError::flatten)
    }

    /// The values of several keys, in their order, and `None` for each that the source lacks.
    ///
    /// The loader is called at most once, with the keys that are missing or due for a refresh. It
    /// returns a map, or any pairs of a key and its value. What it leaves out is not cached.
    pub fn fetch_many<'k, 'r, Q, R, L, E, M, F>(
        &self,
        keys: impl IntoIterator<Item = Q>,
        loader: impl FnOnce(Vec<Q>) -> F,
    ) -> impl Future<Output = Result<Vec<Option<V>>, E>>
    where
        Q: Into<Key<'k, K>> + Clone,
        R: Into<Key<'r, K>>,
        F: Future<Output = Result<M, E>>,
        M: IntoIterator<Item = (R, L)>,
        L: Into<Loaded<V>>,
        E: From<Error>,
        V: Clone,
    {
        batch::fetch(&self.plane, self.tenant.as_ref(), keys.into_iter().collect(), loader)
    }

    /// [`fetch`](Self::fetch) for a loader whose error has no room for the cache's.
    pub async fn get_or_load<'k, L, E, F>(
        &self,
        key: impl Into<Key<'k, K>>,
        loader: impl FnOnce() -> F,
    ) -> Result<V, LoadError<E>>
    where
        F: Future<Output = Result<L, E>>,
        L: Into<Loaded<V>>,
    {
        let _timer = self.meter().time("get_or_load");
        let first = self.plane.first(self.tenant.as_ref(), Key::checked(key), |_| true);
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
        key: impl Into<Key<'k, K>>,
        loader: impl FnOnce() -> F + Send + 'static,
    ) -> Result<V, LoadError<E>>
    where
        F: Future<Output = Result<L, E>> + Send + 'static,
        L: Into<Loaded<V>> + 'static,
        E: Send + 'static,
        V: Send + Sync,
    {
        let _timer = self.meter().time("get_or_load");
        let first = self.plane.first(self.tenant.as_ref(), Key::checked(key), |_| true);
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
        key: impl Into<Key<'k, K>>,
        is_fresh: impl Fn(&V) -> bool,
        loader: impl FnOnce(Option<V>) -> F,
    ) -> Result<V, LoadError<E>>
    where
        F: Future<Output = Result<L, E>>,
        L: Into<Loaded<V>>,
    {
        let _timer = self.meter().time("get_or_load");
        let first = self.plane.first(self.tenant.as_ref(), Key::checked(key), &is_fresh);
        let miss = match first.await.map_err(LoadError::Invalid)? {
            First::Hit(value) => return Ok(value),
            First::Pending(miss) => miss,
        };
        let load = |old: Option<(&str, &[u8])>| {
            loader(old.and_then(|(entry, old)| self.plane.codec.decode_for(entry.as_bytes(), old)))
        };
        Box::pin(self.plane.fill_one((*miss, Caller::Private), is_fresh, load)).await
    }

    /// [`fetch_many`](Self::fetch_many) for a loader that returns one value for each key, in the
    /// order of the keys. A database seldom does.
    pub fn get_many_or_load<'k, Q, L, E, F>(
        &self,
        keys: impl IntoIterator<Item = Q>,
        loader: impl FnOnce(Vec<Q>) -> F,
    ) -> impl Future<Output = Result<Vec<V>, LoadError<E>>>
    where
        Q: Into<Key<'k, K>> + Clone,
        F: Future<Output = Result<Vec<L>, E>>,
        L: Into<Loaded<V>>,
        V: Clone,
    {
        let keys = keys.into_iter().collect();
        let values = batch::get_or_load(&self.plane, self.tenant.as_ref(), keys, loader);
        async { Ok(values.await?.into_iter().flatten().collect()) }
    }

    /// Stores a value. If it is refused, the key's old value is removed.
    ///
    /// A value that was read before an invalidation can be stored after it. To fill the cache
    /// from a database, use [`fetch`](Self::fetch).
    pub async fn set<'k>(&self, key: impl Into<Key<'k, K>>, value: &V) -> Result<(), Error> {
        let encode = |entry: &str| self.plane.encode(entry, value);
        let set = pin!(self.plane.set(self.tenant.as_ref(), Key::checked(key), encode));
        self.meter().observe("set", set).await
    }

    /// Stores several values; of those with the same key, the last.
    ///
    /// A refused value does not stop the others. The first error is returned.
    pub fn set_many<'k, 'v, Q: Into<Key<'k, K>>>(
        &self,
        entries: impl IntoIterator<Item = (Q, &'v V)>,
    ) -> impl Future<Output = Result<(), Error>> {
        let entries = entries.into_iter().map(|(key, value)| (Key::checked(key), value)).collect();
        batch::set(&self.plane, self.tenant.as_ref(), entries)
    }

    /// Removes a valid entry and returns its value. Of all who take it, in any process, at most one
    /// gets it. After an error it may be gone, with nobody having got it.
    pub async fn take<'k>(&self, key: impl Into<Key<'k, K>>) -> Result<Option<V>, Error> {
        let take = pin!(amend::take(&self.plane, self.tenant.as_ref(), Key::checked(key)));
        self.meter().observe("take", take).await
    }

    /// Restarts the TTL that a valid entry was stored with, and says whether there was one.
    ///
    /// The entry still expires with what its loader read. What was loaded from it is loaded again.
    pub async fn touch<'k>(&self, key: impl Into<Key<'k, K>>) -> Result<bool, Error> {
        let touch = pin!(amend::touch(&self.plane, self.tenant.as_ref(), Key::checked(key)));
        self.meter().observe("touch", touch).await
    }

    /// Removes an entry, and keeps any load of it that is under way from being stored.
    pub async fn invalidate<'k>(&self, key: impl Into<Key<'k, K>>) -> Result<(), Error> {
        let keys =
            self.meter().counted(self.plane.entry_key(self.tenant.as_ref(), &Key::checked(key)))?;
        self.plane.loader.forget_failures(&keys[0]);
        self.meter().observe("invalidate", self.entries().remove(&keys[0])).await
    }

    /// Removes several entries. A key that is refused does not stop the others.
    pub fn invalidate_many<'k, Q: Into<Key<'k, K>>>(
        &self,
        keys: impl IntoIterator<Item = Q>,
    ) -> impl Future<Output = Result<(), Error>> {
        let (mut items, mut refusal) = (Vec::new(), Ok(()));
        for key in keys {
            match self.stored_key(&Key::checked(key)) {
                Ok(key) => items.push(Invalidation::key(&key)),
                Err(error) => refusal = refusal.and(Err(error)),
            }
        }
        let remove = async move { invalidate::all(self.fences(), items).await.and(refusal) };
        self.meter().observe("invalidate", remove)
    }

    /// Reads a key from the store, past any local copy, and says what decided the result.
    pub async fn explain<'k>(&self, key: impl Into<Key<'k, K>>) -> Result<Explanation<V>, Error> {
        let (tenant, key) = (self.tenant.as_ref(), Key::checked(key));
        let target = self.plane.target(self.plane.entry_key(tenant, &key)?, tenant, &key)?;
        let mut lookup = self.entries().read(&target).await?;
        let value = self.plane.decode(&target, &mut lookup);
        Explanation::new(self.fences(), &target, lookup, value).await
    }
}

/// Scopes, subjects, groups and epochs.
impl<V, K> SubCache<V, K> {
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

    fn with_tenant(&self, tenant: Option<Tenant>) -> Self {
        Self { plane: self.plane.clone(), tenant, keys: PhantomData }
    }

    /// This plane, narrowed to a tenant in place of any that it had. It does no I/O.
    pub fn tenant(&self, tenant: &str) -> Result<Self, Error> {
        Ok(self.with_tenant(Some(Tenant::new(tenant)?)))
    }

    /// The client that made this plane, which clears, purges and counts any scope.
    pub fn client(&self) -> Client {
        let (flights, memory) =
            (self.plane.loader.flights.clone(), self.plane.copies.memory.clone());
        Client {
            fences: self.fences().clone(),
            flights,
            memory,
            families: self.plane.families.clone(),
        }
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

    /// A subject of this plane's family. Another family's of the same id is another subject, so
    /// name a user with [`Client::subject`]. The id is stored as it is, and must not be a secret.
    pub fn subject(&self, id: &str) -> Result<Subject, Error> {
        let fence = FenceId::subject(&self.fences().keyspace, &self.entries().family, id)?;
        Ok(Subject { fence, ttl: Some(self.counter_ttl()) })
    }

    fn counter_ttl(&self) -> FenceTtl {
        FenceTtl::outlasting(self.entries().expiry.ttl, Duration::ZERO)
    }

    fn ttl_of(&self, subject: &Subject) -> FenceTtl {
        subject.ttl.unwrap_or_else(|| self.counter_ttl())
    }

    /// The least life of a counter that [`generation`](Self::generation) reads or a bump
    /// creates: twice the plane's TTL, rounded up to a second.
    pub fn generation_ttl(&self) -> Option<Duration> {
        self.counter_ttl().granted
    }

    /// The subject's present generation. Its counter is created if it is missing.
    pub async fn generation(&self, subject: &Subject) -> Result<Generation, Error> {
        let read = self.fences().generation(&subject.fence, self.ttl_of(subject));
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

    /// [Bumps](Client::bump) the subject.
    ///
    /// Returns the new generation. On a full server, that is one which is never current.
    pub async fn bump_generation(&self, subject: &Subject) -> Result<Generation, Error> {
        let bump = self
            .meter()
            .observe("bump", invalidate::bump(self.fences(), &subject.fence, self.ttl_of(subject)));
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

impl<V: 'static, K> Keyed for SubCache<V, K> {
    type Key = K;

    fn stored_key(&self, key: &Key<'_>) -> Result<String, Error> {
        Ok(self.plane.entry_key(self.tenant.as_ref(), key)?[0].into())
    }
}

impl<V, K> Clone for SubCache<V, K> {
    fn clone(&self) -> Self {
        self.with_tenant(self.tenant.clone())
    }
}
