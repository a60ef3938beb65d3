//! Loading on a miss: the safe way to fill the cache.

mod flights;
mod lease;
mod run;

use std::collections::HashMap;
use std::fmt;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use tracing::Instrument;

pub(crate) use self::flights::Flights;
use self::run::Want;
use crate::dispatch::WINDOW;
use crate::read::Start;
use crate::{Error, Key, LoadError, SubCache, Subject};

/// A loader's value, with what the loader learned about caching it.
///
/// A loader with nothing to add returns the bare value.
pub struct Loaded<V> {
    value: V,
    subjects: Vec<Subject>,
    ttl: Option<Duration>,
}

impl<V> Loaded<V> {
    /// A value to cache as its key and plane say.
    pub fn new(value: V) -> Self {
        Self { value, subjects: Vec::new(), ttl: None }
    }

    /// Ties the entry to a subject. A bump of it during the load is not missed.
    pub fn subject(mut self, subject: Subject) -> Self {
        self.subjects.push(subject);
        self
    }

    /// A TTL for this entry, cut to that of its key and plane.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Returns the value without storing it.
    pub fn uncached(self) -> Self {
        self.ttl(Duration::ZERO)
    }
}

impl<V> From<V> for Loaded<V> {
    fn from(value: V) -> Self {
        Self::new(value)
    }
}

impl<V> fmt::Debug for Loaded<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loaded").field("ttl", &self.ttl).finish_non_exhaustive()
    }
}

/// How far one key gets before a loader could be needed.
enum First<V> {
    Hit(V),
    Wanted(Box<Want<V>>),
}

impl<V: 'static> SubCache<V> {
    /// The cached value, or else the loader's.
    ///
    /// One caller loads, across all processes, while the others wait. A value that was
    /// invalidated while it was loading goes to its own caller but is never served to a later
    /// one. If the store is down or the value cannot be stored, the caller still gets it; that
    /// is logged and counted as an error. The loader must not block its thread, or its lease
    /// cannot be renewed.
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
        let _timer = self.plane().time("get_or_load");
        match self.first(key.into()).await.map_err(LoadError::Invalid)? {
            First::Hit(value) => Ok(value),
            First::Wanted(want) => Box::pin(self.load_one(*want, loader)).await,
        }
    }

    /// [`get_or_load`](Self::get_or_load) for a loader that borrows nothing, so that a
    /// [refresh ahead of expiry](crate::Options::refresh_ahead) can run in the background.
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
        let _timer = self.plane().time("get_or_load");
        let mut want = match self.first(key.into()).await.map_err(LoadError::Invalid)? {
            First::Hit(value) => return Ok(value),
            First::Wanted(want) => want,
        };
        let Some(current) = want.value.take() else {
            return Box::pin(self.load_one(*want, loader)).await;
        };
        let (plane, span) = (self.clone(), self.plane().span("refresh"));
        let refresh = async move {
            // Nobody waits for the result, and a failure leaves the entry as it was.
            let _ = plane.typed.fill(&mut [*want], u64::MAX, |_| one(loader)).await;
        };
        tokio::spawn(refresh.instrument(span));
        Ok(current)
    }

    async fn first(&self, key: Key<'_>) -> Result<First<V>, Error> {
        let target = match self.start(&key)? {
            Start::Near(value) => return Ok(First::Hit(value)),
            Start::Remote(target) => target,
        };
        let plane = self.plane();
        let began = plane.client.flights.now();
        let found = self.typed.look_up(&target).instrument(plane.span("get")).await;
        let (found, refresh) = match found {
            Ok((Some(value), reading)) => {
                let is_due = plane.is_due(&reading.verdict);
                match is_due.then(|| plane.client.flights.begin_refresh(target.seal)).flatten() {
                    None => return Ok(First::Hit(value)),
                    refresh => (Some((Some(value), reading)), refresh),
                }
            }
            found => (found.ok(), None),
        };
        Ok(First::Wanted(Box::new(Want::new(target, began, found, refresh))))
    }

    async fn load_one<L: Into<Loaded<V>>, E, F: Future<Output = Result<L, E>>>(
        &self,
        want: Want<V>,
        loader: impl FnOnce() -> F,
    ) -> Result<V, LoadError<E>> {
        let (began, mut wants) = (want.began, [want]);
        pin!(self.typed.fill(&mut wants, began, |_| one(loader)))
            .instrument(self.plane().span("load"))
            .await?;
        let [want] = wants;
        Ok(want.into_value())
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
        self.load_many(keys.into_iter().collect(), loader)
    }

    async fn load_many<'k, K, L, E, F>(
        &self,
        keys: Vec<K>,
        loader: impl FnOnce(Vec<K>) -> F,
    ) -> Result<Vec<V>, LoadError<E>>
    where
        K: Into<Key<'k>> + Clone,
        F: Future<Output = Result<Vec<L>, E>>,
        L: Into<Loaded<V>>,
        V: Clone,
    {
        let _timer = self.plane().time("get_many_or_load");
        let began = self.plane().client.flights.now();
        // For each key, its value or its place in `wants`.
        let mut sources = Vec::with_capacity(keys.len());
        let (mut wants, mut wanted_keys, mut places) =
            (Vec::<Want<V>>::new(), Vec::new(), HashMap::new());
        for window in keys.chunks(WINDOW) {
            let firsts = join_all(window.iter().map(|key| self.first(key.clone().into())));
            for (first, key) in firsts.await.into_iter().zip(window) {
                sources.push(match first.map_err(LoadError::Invalid)? {
                    First::Hit(value) => Ok(value),
                    First::Wanted(want) => {
                        let place =
                            *places.entry(want.target.entry().to_owned()).or_insert(wants.len());
                        match wants.get(place) {
                            None => {
                                wants.push(*want);
                                wanted_keys.push(key);
                            }
                            Some(earlier) if earlier.target.ties().eq(want.target.ties()) => {}
                            Some(_) => {
                                let message =
                                    "the batch has one key twice, with different subjects";
                                return Err(LoadError::Invalid(Error::invalid(message)));
                            }
                        }
                        Err(place)
                    }
                });
            }
        }
        if !wants.is_empty() {
            let fill = self.typed.fill(&mut wants, began, |missing| async move {
                let keys = missing.into_iter().map(|want| wanted_keys[want].clone()).collect();
                Ok(loader(keys).await?.into_iter().map(Into::into).collect())
            });
            fill.instrument(self.plane().span("load")).await?;
        }
        let loaded: Vec<V> = wants.into_iter().map(Want::into_value).collect();
        Ok(sources.into_iter().map(|s| s.unwrap_or_else(|want| loaded[want].clone())).collect())
    }
}

async fn one<V, L: Into<Loaded<V>>, E, F: Future<Output = Result<L, E>>>(
    loader: impl FnOnce() -> F,
) -> Result<Vec<Loaded<V>>, E> {
    Ok(vec![loader().await?.into()])
}
