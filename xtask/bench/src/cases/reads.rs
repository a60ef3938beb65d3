//! Hits on Redis.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bench::{Data, Planes, Profile, check, for_every_key, populate, warm};
use cached::{ConcurrentCachedAsync, SerializeCachedAsync};
use fred::prelude::KeysInterface;
use redis::aio::ConnectionLike;
use subcache::{ClientOptions, Options};

use super::peers::{self, Nagle, counted};
use crate::measure::{Contender, contender};

pub async fn subcache(url: &str, data: &Arc<Data>, is_tied: bool) -> Result<Contender> {
    populate(url, data, is_tied).await?;
    let planes = Planes::<Profile>::new(url, data, Options::new())?;
    warm(data, async |n| check(planes.of(n).get(&data.keys[n]).await?, n)).await?;
    Ok(contender!("subcache", [data, planes], |n| check(planes.of(n).get(&data.keys[n]).await?, n)))
}

async fn plain(
    connection: impl ConnectionLike + Clone + Send + 'static,
    fred: fred::clients::Client,
    nagle: Nagle,
    data: &Arc<Data>,
) -> Result<[Contender; 2]> {
    peers::populate(&connection, data).await?;
    Ok([
        contender!(nagle.label("redis GET"), [data, mut connection], |n| {
            let bytes = peers::get(&mut connection, &data.flat_keys[n]).await?;
            check(bytes.as_deref().and_then(Profile::decode), n)
        }),
        contender!(nagle.label("fred GET"), [data, fred], |n| {
            let value: fred::types::Value =
                fred.get(fred::types::Key::from_static_str(&data.flat_keys[n])).await?;
            check(value.as_bytes().and_then(Profile::decode), n)
        }),
    ])
}

async fn amalgam(url: &str, data: &Arc<Data>, is_tagged: bool) -> Result<Contender> {
    let cache = peers::amalgam(url).await?;
    for_every_key(data, async |n| {
        let tags = is_tagged.then_some(&data.keys[n]);
        cache.set(&data.flat_keys[n], data.values[n].clone()).tags(tags).await?;
        check(cache.try_get(&data.flat_keys[n]).await?, n)
    })
    .await?;
    Ok(contender!("amalgam-cache", [data, cache], |n| check(
        cache.try_get(&data.flat_keys[n]).await?,
        n
    )))
}

pub async fn hit(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let mut contenders = vec![subcache(url, &data, false).await?];
    for nagle in Nagle::BOTH {
        contenders.extend(
            plain(
                peers::redis(url, nagle).await?,
                peers::fred(&format!("{url}/1"), nagle).await?,
                nagle,
                &data,
            )
            .await?,
        );
    }
    let cache = peers::cached(url).await?;
    let store = async |n: usize| {
        Ok(cache.async_cache_set_ref(&&data.flat_keys[n], &data.values[n]).await?)
    };
    for_every_key(&data, store).await?;
    contenders.extend([
        contender!("cached", [data, cache], |n| check(
            cache.async_cache_get(&&data.flat_keys[n]).await?,
            n
        )),
        amalgam(url, &data, false).await?,
    ]);
    Ok(contenders)
}

pub async fn subject_hit(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    counted::populate(&peers::redis(url, Nagle::OFF).await?, &data).await?;
    let mut contenders = vec![subcache(url, &data, true).await?, amalgam(url, &data, true).await?];
    for nagle in Nagle::BOTH {
        let connection = peers::redis(url, nagle).await?;
        contenders.push(contender!(nagle.label("redis GET, GET"), [data, mut connection], |n| {
            check(counted::read(&mut connection, &data.flat_keys[n]).await?, n)
        }));
    }
    Ok(contenders)
}

pub async fn leased_hit(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    populate(url, &data, false).await?;
    let client =
        bench::client_with(url, ClientOptions::new().read_lease(Duration::from_millis(5)))?;
    let planes = Planes::<Profile>::of_client(&client, &data, Options::new())?;
    while planes.of(0).stats().leased_hits == 0 {
        warm(&data, async |n| check(planes.of(n).get(&data.keys[n]).await?, n)).await?;
    }
    let (plain, caching) = (peers::redis(url, Nagle::OFF).await?, peers::caching_redis(url).await?);
    peers::populate(&plain, &data).await?;
    warm(&data, async |n| peers::get(&mut caching.clone(), &data.flat_keys[n]).await.map(drop))
        .await?;
    let get = |name: &str, connection: redis::aio::MultiplexedConnection| {
        contender!(name, [data, mut connection], |n| {
            let bytes = peers::get(&mut connection, &data.flat_keys[n]).await?;
            check(bytes.as_deref().and_then(Profile::decode), n)
        })
    };
    let ours = contender!("subcache", [data, planes], |n| check(
        planes.of(n).get(&data.keys[n]).await?,
        n
    ));
    Ok(vec![ours, get("redis, client-side cache", caching), get("redis GET", plain)])
}

/// Each entry was loaded from so many others. The peer reads one key, and checks nothing.
pub async fn derived_hit(
    url: &str,
    data: Arc<Data>,
    dependencies: usize,
) -> Result<Vec<Contender>> {
    let client = bench::client(url)?;
    let planes = Planes::<Profile>::of_client(&client, &data, Options::new())?;
    let inner = client.plane(subcache::Family::new("inner")?, Options::new().ttl(bench::TTL))?;
    inner.set_many(data.keys.iter().map(|key| (key, &0u8)).collect::<Vec<_>>()).await?;
    for n in 0..data.keys.len() {
        let keys = (n..n + dependencies).map(|other| &data.keys[other % data.keys.len()]);
        let load = || async { inner.get_many(keys).await.map(|_| data.values[n].clone()) };
        planes.of(n).get_or_load(&data.keys[n], load).await?;
    }
    warm(&data, async |n| check(planes.of(n).get(&data.keys[n]).await?, n)).await?;
    let nagle = Nagle::BOTH[1];
    let fred = peers::fred(&format!("{url}/1"), nagle).await?;
    let [redis, fred] = plain(peers::redis(url, nagle).await?, fred, nagle, &data).await?;
    let ours = contender!("subcache", [data, planes], |n| check(
        planes.of(n).get(&data.keys[n]).await?,
        n
    ));
    Ok(vec![ours, redis, fred])
}

pub async fn cluster_hit(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let seed = url.trim_start_matches("redis+cluster://").split(',').next().unwrap_or_default();
    let mut contenders = vec![subcache(url, &data, false).await?];
    for nagle in Nagle::BOTH {
        let cluster = redis::cluster::ClusterClient::builder([format!("redis://{seed}")]);
        let connection = cluster.tcp_settings(nagle.tcp()).build()?.get_async_connection().await?;
        let fred = peers::fred(&format!("redis-cluster://{seed}"), nagle).await?;
        contenders.extend(plain(connection, fred, nagle, &data).await?);
    }
    Ok(contenders)
}

/// One operation is 100 keys of one tenant.
pub async fn batch(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    fn members(data: &Data, first: usize) -> Vec<usize> {
        (0..100).map(|step| (first + step * 31 * data.tenants.len()) % data.keys.len()).collect()
    }
    populate(url, &data, false).await?;
    let (planes, connection) =
        (Planes::<Profile>::new(url, &data, Options::new())?, peers::redis(url, Nagle::OFF).await?);
    peers::populate(&connection, &data).await?;
    warm(&data, async |n| check(planes.of(n).get(&data.keys[n]).await?, n)).await?;
    Ok(vec![
        contender!("subcache", [data, planes], |n| {
            let members = members(&data, n);
            let keys: Vec<_> = members.iter().map(|n| &data.keys[*n]).collect();
            planes
                .of(n)
                .get_many(keys)
                .await?
                .into_iter()
                .zip(members)
                .try_for_each(|(found, n)| check(found, n))
        }),
        contender!("redis MGET", [data, mut connection], |n| {
            let members = members(&data, n);
            let keys: Vec<_> = members.iter().map(|n| &data.flat_keys[*n]).collect();
            let found: Vec<Vec<u8>> = redis::Cmd::mget(keys).query_async(&mut connection).await?;
            let found: Vec<_> = found.iter().map(|bytes| Profile::decode(bytes)).collect();
            found.into_iter().zip(members).try_for_each(|(found, n)| check(found, n))
        }),
    ])
}
