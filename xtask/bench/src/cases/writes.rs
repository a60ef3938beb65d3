//! Writes, fills and invalidations on Redis.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bench::{Data, Planes, Profile, check, populate_through};
use cached::{ConcurrentCachedAsync, SerializeCachedAsync};
use futures_util::future::{BoxFuture, try_join_all};
use subcache::{Key, Loaded, Options};

use super::peers::{self, Nagle, counted};
use crate::measure::{Contender, Tally, contender};

pub async fn set(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let planes = Planes::new(url, &data, Options::new())?;
    let cache = peers::cached(url).await?;
    let mut contenders = vec![
        contender!("subcache", [data, planes], |n| {
            Ok(planes.of(n).set(&data.keys[n], &data.values[n]).await?)
        }),
        contender!("cached", [data, cache], |n| {
            Ok(cache.async_cache_set_ref(&&data.flat_keys[n], &data.values[n]).await?)
        }),
    ];
    for nagle in Nagle::BOTH {
        let connection = peers::redis(url, nagle).await?;
        contenders.push(contender!(nagle.label("redis SET PX"), [data, mut connection], |n| {
            peers::set(&mut connection, &data.flat_keys[n], &data.values[n].encode()).await
        }));
    }
    Ok(contenders)
}

pub fn cold(key: &str) -> String {
    format!("{key}-{}", fastrand::u64(..))
}

pub fn subcache_fill(url: &str, data: &Arc<Data>) -> Result<Contender> {
    let planes = Planes::<Profile>::new(url, data, Options::new())?;
    Ok(contender!("subcache", [data, planes], |n| {
        let loader = || async { Ok::<_, Infallible>(data.values[n].clone()) };
        let value = planes.of(n).get_or_load(cold(&data.keys[n]), loader).await?;
        // A fill that could not store would be quick, and would not fail.
        ensure!(
            !n.is_multiple_of(256) || planes.of(n).stats().errors == 0,
            "a fill did not reach the store"
        );
        check(Some(value), n)
    }))
}

pub async fn fill(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let (cache, amalgam) = (peers::cached(url).await?, peers::amalgam(url).await?);
    Ok(vec![
        subcache_fill(url, &data)?,
        contender!("cached", [data, cache], |n| {
            let key = cold(&data.flat_keys[n]);
            ensure!(cache.async_cache_get(&key).await?.is_none(), "a cold key hit");
            let value = data.values[n].clone();
            cache.async_cache_set_ref(&key, &value).await?;
            check(Some(value), n)
        }),
        contender!("amalgam-cache", [data, amalgam], |n| {
            let value = data.values[n].clone();
            let loader = move |_| async move { Ok::<_, Infallible>(value) };
            check(Some(amalgam.get_or_set(cold(&data.flat_keys[n]), loader).await?), n)
        }),
    ])
}

/// A hold around a commit that takes no time, beside the bare `DEL` that it stands in for.
pub async fn hold(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let (planes, connection) =
        (Planes::<Profile>::new(url, &data, Options::new())?, peers::redis(url, Nagle::OFF).await?);
    Ok(vec![
        contender!("subcache", [data, planes], |n| {
            let hold = planes
                .of(n)
                .client()
                .hold(Duration::from_secs(10))
                .key(planes.of(n), &data.keys[n]);
            Ok(hold
                .commit(async { Ok::<_, subcache::Error>(()) })
                .await
                .map_err(subcache::CommitError::flatten)?)
        }),
        contender!("redis DEL", [data, mut connection], |n| {
            Ok(redis::Cmd::del(&data.flat_keys[n]).exec_async(&mut connection).await?)
        }),
    ])
}

/// Nine reads to one write, of entries that are tied to subjects. The writes, and 100 bumps a
/// second, come from other clients.
pub async fn mixed(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let writers = Planes::<Profile>::new(url, &data, Options::new())?;
    populate_through(&writers, &data, true).await?;
    let mut connection = peers::redis(url, Nagle::OFF).await?;
    counted::populate(&connection, &data).await?;
    let (bumper, users) = (Planes::<Profile>::new(url, &data, Options::new())?, data.clone());
    tokio::spawn(async move {
        let mut ticks = tokio::time::interval(Duration::from_millis(10));
        for n in (0..users.keys.len()).cycle().step_by(7).take(360_000) {
            ticks.tick().await;
            bumper.of(n).bump_generation(&bumper.of(n).subject(&users.keys[n])?).await?;
            counted::bump(&mut connection, n).await?;
        }
        anyhow::Ok(())
    });
    let planes = Planes::<Profile>::new(url, &data, Options::new())?;
    bench::warm(&data, async |n| Ok(planes.of(n).get(&data.keys[n]).await.map(drop)?)).await?;
    let mut contenders = vec![contender!("subcache", [data, planes, writers], |n| {
        let (plane, key, value) = (planes.of(n), &data.keys[n], &data.values[n]);
        if fastrand::u8(..10) == 0 {
            Ok(writers.of(n).set(Key::from(key).subject(plane.subject(key)?), value).await?)
        } else {
            let loader = || async {
                plane.subject(key).map(|user| Loaded::new(value.clone()).subject(user))
            };
            check(Some(plane.get_or_load(key, loader).await?), n)
        }
    })];
    for nagle in Nagle::BOTH {
        let connection = peers::redis(url, nagle).await?;
        contenders.push(contender!(nagle.label("redis GET, GET"), [data, mut connection], |n| {
            let (key, writes) = (&data.flat_keys[n], fastrand::u8(..10) == 0);
            match if writes { None } else { counted::read(&mut connection, key).await? } {
                None => counted::write(&mut connection, key, &data.values[n]).await,
                found => check(found, n),
            }
        }));
    }
    Ok(contenders)
}

type Step = Arc<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// Times only `clear`, between storing 1,000 entries and checking that they are gone.
fn clearing(name: &'static str, [store, clear, check_gone]: [Step; 3]) -> Contender {
    let task = move |_, until| -> BoxFuture<'static, Result<Tally>> {
        let (store, clear, check_gone) = (store.clone(), clear.clone(), check_gone.clone());
        Box::pin(async move {
            let (mut latencies, round_began) = (Vec::new(), Instant::now());
            while latencies.is_empty() || Instant::now() < until {
                store().await?;
                let began = Instant::now();
                clear().await?;
                latencies.push(began.elapsed());
                check_gone().await?;
            }
            let untimed = round_began.elapsed() - latencies.iter().sum();
            Ok(Tally { operations: latencies.len() as u64, latencies, untimed })
        })
    };
    Contender { name: name.into(), task: Box::new(task) }
}

macro_rules! step {
    ([$($state:ident),*] $body:expr) => {{
        $(let $state = $state.clone();)*
        Arc::new(move || -> BoxFuture<'static, Result<()>> {
            $(let $state = $state.clone();)*
            Box::pin(async move { Ok($body) })
        }) as Step
    }};
}

pub async fn clear(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    // Into Subcache's database and into that of `cached`.
    for database in [0, 2] {
        let client = peers::redis_client(&format!("{url}/{database}"), Nagle::OFF)?;
        for start in (0..1_000_000).step_by(10_000) {
            let pairs: Vec<_> =
                (start..start + 10_000).map(|n| (format!("foreign:{n}"), n)).collect();
            redis::Cmd::mset(&pairs).exec(&mut client.get_connection()?)?;
        }
    }
    let (plane, cache) =
        (Planes::new(url, &data, Options::new())?.of(0).clone(), peers::cached(url).await?);
    let ours = [
        step!([plane, data] {
            let entries: Vec<_> = data.keys.iter().zip(&data.values).take(1000).collect();
            plane.set_many(entries).await?
        }),
        step!([plane] plane.clear().await?),
        step!([plane, data] ensure!(plane.get(&data.keys[999]).await?.is_none(), "an entry survived")),
    ];
    let theirs = [
        step!([cache, data] {
            let keys: Vec<_> = data.keys.iter().take(1000).collect();
            let sets = try_join_all(keys.iter().zip(&data.values).map(|(k, v)| cache.async_cache_set_ref(k, v)));
            drop(sets.await?)
        }),
        step!([cache] cache.async_cache_clear().await?),
        step!([cache, data] ensure!(cache.async_cache_get(&&data.keys[999]).await?.is_none(), "an entry survived")),
    ];
    Ok(vec![clearing("subcache", ours), clearing("cached", theirs)])
}
