//! Calls of many keys, which go a window at a time.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures_util::future::join_all;
use keyspace_core::Tenant;
use tokio::time::Instant;
use tracing::Instrument;

use super::plane::{First, Misses, Plane};
use super::{Key, Loaded};
use crate::error::{Error, LoadError, Result};
use crate::load::{Caller, Fill, Terms};
use crate::transport::{WINDOW, take_window};

pub(super) async fn get<V: 'static>(
    plane: &Plane<V>,
    tenant: Option<&Tenant>,
    keys: Vec<Key<'_>>,
) -> Result<Vec<Option<V>>> {
    let _timer = plane.loader.meter.time("get_many");
    let mut values = Vec::with_capacity(keys.len());
    for window in keys.chunks(WINDOW) {
        plane.get_all(tenant, window, &mut values).await?;
    }
    Ok(values)
}

/// Returns the first error, but gives up early only on an outage.
pub(super) async fn set<V: 'static>(
    plane: &Plane<V>,
    tenant: Option<&Tenant>,
    mut entries: Vec<(Key<'_>, &V)>,
) -> Result<()> {
    let mut seen = HashSet::new();
    entries.reverse();
    entries.retain(|(key, _)| {
        plane.entry_key(tenant, key).map_or(true, |keys| seen.insert(keys[0].to_owned()))
    });
    let encode = |(key, value)| {
        let payload = plane.entry_key(tenant, &key).and_then(|keys| plane.encode(&keys[0], value));
        (key, payload)
    };
    let (mut first_error, mut next) = (None, || entries.pop().map(encode));
    loop {
        let window: Vec<_> = take_window(&mut std::iter::from_fn(&mut next), |(_, payload)| {
            payload.as_ref().map_or(0, Vec::len)
        });
        if window.is_empty() {
            return first_error.map_or(Ok(()), Err);
        }
        let sets = join_all(window.into_iter().map(|(key, payload)| {
            plane.loader.meter.observe("set", plane.set(tenant, key, |_| payload))
        }));
        for error in sets.await.into_iter().filter_map(Result::err) {
            if error.is_outage() {
                return Err(error);
            }
            first_error.get_or_insert(error);
        }
    }
}

/// Gives each value to the key that it comes with.
pub(super) async fn fetch<'k, 'r, K, Q, R, V, L, E, M, F>(
    plane: &Plane<V>,
    tenant: Option<&Tenant>,
    keys: Vec<Q>,
    loader: impl FnOnce(Vec<Q>) -> F,
) -> Result<Vec<Option<V>>, E>
where
    Q: Into<Key<'k, K>> + Clone,
    R: Into<Key<'r, K>>,
    V: Clone + 'static,
    F: Future<Output = Result<M, E>>,
    M: IntoIterator<Item = (R, L)>,
    L: Into<Loaded<V>>,
    E: From<Error>,
{
    let stored = |key: Key<'_>| plane.entry_key(tenant, &key).map(|keys| keys[0].to_owned());
    let load = |missing: Vec<Q>| async {
        let mut places = HashMap::with_capacity(missing.len());
        for (place, key) in missing.iter().enumerate() {
            places.insert(stored(Key::checked(key.clone()))?, place);
        }
        let rows = loader(missing).await?;
        let mut found: Vec<Option<Loaded<V>>> = places.iter().map(|_| None).collect();
        for (key, value) in rows {
            let place = stored(Key::checked(key)).ok().and_then(|key| places.get(&key));
            if place.is_some_and(|place| found[*place].replace(value.into()).is_some()) {
                return Err(E::from(Error::invalid("the loader returned two values for one key")));
            }
        }
        Ok(found.into_iter().map(|found| found.unwrap_or_else(Loaded::absent)).collect::<Vec<_>>())
    };
    get_or_load(plane, tenant, keys, load).await.map_err(LoadError::flatten)
}

/// Gives each value to the key in its position.
pub(super) async fn get_or_load<'k, K, Q, V, L, E, F>(
    plane: &Plane<V>,
    tenant: Option<&Tenant>,
    keys: Vec<Q>,
    loader: impl FnOnce(Vec<Q>) -> F,
) -> Result<Vec<Option<V>>, LoadError<E>>
where
    Q: Into<Key<'k, K>> + Clone,
    V: Clone + 'static,
    F: Future<Output = Result<Vec<L>, E>>,
    L: Into<Loaded<V>>,
{
    let _timer = plane.loader.meter.time("get_many_or_load");
    let (began, lease, reading) =
        (plane.loader.flights.now(), plane.loader.timing.lease, Instant::now());
    let terms = Terms { began, wait: Duration::MAX, lease };
    let mut misses = Misses { keys: Vec::new(), values: Default::default(), terms };
    // For each key, its value or its place among the misses.
    let mut sources = Vec::with_capacity(keys.len());
    let (mut missed_keys, mut places) = (Vec::new(), HashMap::new());
    for window in keys.chunks(WINDOW) {
        let firsts = join_all(
            window.iter().map(|key| plane.first(tenant, Key::checked(key.clone()), |_| true)),
        );
        for (first, key) in firsts.await.into_iter().zip(window) {
            let mut miss = match first.map_err(LoadError::Invalid)? {
                First::Pending(miss) => miss,
                First::Hit(value) => {
                    sources.push(Ok(value));
                    continue;
                }
            };
            let target = &miss.keys[0].target;
            let place = *places.entry(target.entry().to_owned()).or_insert(misses.keys.len());
            sources.push(Err(place));
            if place == misses.keys.len() {
                miss.keys[0].target.shrink();
                misses.keys.append(&mut miss.keys);
                misses.values.append(&mut miss.values);
                misses.terms.wait = misses.terms.wait.min(miss.terms.wait);
                missed_keys.push(key);
            } else if misses.keys[place].target.tags().ne(target.tags()) {
                let message = "the batch has one key twice, with different subjects";
                return Err(LoadError::Invalid(Error::invalid(message)));
            }
        }
    }
    drop(places);
    if missed_keys.len() > WINDOW {
        // The first lease must outlast the taking of all, and the last the storing of all. Each
        // costs up to ten times what reading the keys did, and the machine may get busier.
        misses.terms.lease += reading.elapsed() * 48;
    }
    let mut loaded = smallvec::SmallVec::new();
    if !missed_keys.is_empty() {
        let load = |_: &Fill<'_>, missing: Vec<usize>| {
            let keys = missing.iter().map(|index| missed_keys[*index].clone()).collect();
            async { Ok(loader(keys).await?.into_iter().map(Into::into).collect()) }
        };
        loaded = plane
            .fill((misses, Caller::Sharing), |_| true, load)
            .instrument(plane.loader.meter.span("load"))
            .await?;
    }
    Ok(sources
        .into_iter()
        .map(|source| source.map_or_else(|at| loaded[at].clone(), Some))
        .collect())
}
