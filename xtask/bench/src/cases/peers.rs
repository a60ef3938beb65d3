//! The Redis peers, with their best settings: no timeouts, deep queues.
//!
//! Each has a database of its own, so that the server looks among its keys alone.

use std::sync::Arc;

use amalgam::EntryOptions;
use amalgam::provider::{JsonSerializer, RedisDistributedCache};
use anyhow::Result;
use bench::{Data, Profile, TTL, for_every_key};
use fred::prelude::{Builder, ClientLike, Config};
use redis::IntoConnectionInfo;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::io::tcp::TcpSettings;

/// Whether Nagle's algorithm is on. Under load it merges a peer's commands, and often wins, so
/// peers run both ways.
#[derive(Clone, Copy)]
pub struct Nagle(bool);

impl Nagle {
    pub const OFF: Self = Self(false);
    pub const BOTH: [Self; 2] = [Self::OFF, Self(true)];

    pub fn label(self, peer: &str) -> String {
        format!("{peer}{}", if self.0 { " (Nagle)" } else { "" })
    }

    pub fn tcp(self) -> TcpSettings {
        TcpSettings::default().set_nodelay(!self.0)
    }
}

pub fn redis_client(url: &str, nagle: Nagle) -> Result<redis::Client> {
    Ok(redis::Client::open(url.into_connection_info()?.set_tcp_settings(nagle.tcp()))?)
}

pub async fn redis(url: &str, nagle: Nagle) -> Result<MultiplexedConnection> {
    let config = redis::AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_pipeline_buffer_size(1024);
    Ok(redis_client(&format!("{url}/1"), nagle)?
        .get_multiplexed_async_connection_with_config(&config)
        .await?)
}

/// With a client-side cache that holds every key. It serves copies until a push arrives.
pub async fn caching_redis(url: &str) -> Result<MultiplexedConnection> {
    let cache = redis::caching::CacheConfig::new().set_size(100_000.try_into()?);
    let config =
        redis::AsyncConnectionConfig::new().set_response_timeout(None).set_cache_config(cache);
    let client = redis_client(&format!("{url}/1?protocol=resp3"), Nagle::OFF)?;
    Ok(client.get_multiplexed_async_connection_with_config(&config).await?)
}

pub async fn get(connection: &mut impl ConnectionLike, key: &str) -> Result<Option<Vec<u8>>> {
    Ok(redis::Cmd::get(key).query_async(connection).await?)
}

pub async fn set(connection: &mut impl ConnectionLike, key: &str, value: &[u8]) -> Result<()> {
    let mut command = redis::Cmd::with_capacity(5, key.len() + value.len() + 32);
    command.arg("SET").arg(key).arg(value).arg("PX").arg(TTL.as_millis() as u64);
    Ok(command.exec_async(connection).await?)
}

/// Stores every value as plain JSON.
pub async fn populate(connection: &(impl ConnectionLike + Clone), data: &Data) -> Result<()> {
    let store = async |n: usize| {
        set(&mut connection.clone(), &data.flat_keys[n], &data.values[n].encode()).await
    };
    for_every_key(data, store).await
}

pub async fn fred(url: &str, nagle: Nagle) -> Result<fred::clients::Client> {
    let mut builder = Builder::from_config(Config::from_url(url)?);
    let client =
        builder.with_connection_config(|config| config.tcp.nodelay = Some(!nagle.0)).build()?;
    client.init().await?;
    Ok(client)
}

pub async fn cached<K: std::fmt::Display + Send + Sync>(
    url: &str,
) -> Result<Arc<cached::AsyncRedisCache<K, Profile>>> {
    Ok(cached::AsyncRedisCache::builder("cached")
        .ttl(TTL)
        .connection_string(&format!("{url}/2"))
        .build()
        .await?
        .into())
}

/// Without its memory tier.
pub async fn amalgam(url: &str) -> Result<amalgam::Cache<Profile>> {
    Ok(amalgam::Cache::builder()
        .distributed(Arc::new(RedisDistributedCache::connect(format!("{url}/3")).await?))
        .serializer(Arc::new(JsonSerializer))
        .default_options(EntryOptions::new(TTL).with_skip_memory(true, true))
        .try_build()?)
}

/// The usual revocation by hand: a value begins with its user's generation.
pub mod counted {
    use super::*;

    fn counter(user: usize) -> String {
        format!("gen:user-{user}")
    }

    pub async fn write(
        connection: &mut MultiplexedConnection,
        key: &str,
        value: &Profile,
    ) -> Result<()> {
        let generation: Option<u64> =
            redis::Cmd::get(counter(value.id)).query_async(connection).await?;
        set(
            connection,
            key,
            &[&generation.unwrap_or(0).to_le_bytes()[..], &value.encode()].concat(),
        )
        .await
    }

    pub async fn read(
        connection: &mut MultiplexedConnection,
        key: &str,
    ) -> Result<Option<Profile>> {
        let bytes = get(connection, key).await?.unwrap_or_default();
        let Some((stamp, json)) = bytes.split_first_chunk() else { return Ok(None) };
        let Some(value) = Profile::decode(json) else { return Ok(None) };
        let generation: Option<u64> =
            redis::Cmd::get(counter(value.id)).query_async(connection).await?;
        Ok((generation.unwrap_or(0) == u64::from_le_bytes(*stamp)).then_some(value))
    }

    pub async fn bump(connection: &mut MultiplexedConnection, user: usize) -> Result<()> {
        Ok(redis::cmd("INCR").arg(counter(user)).exec_async(connection).await?)
    }

    pub async fn populate(connection: &MultiplexedConnection, data: &Data) -> Result<()> {
        for_every_key(data, async |n| {
            bump(&mut connection.clone(), n).await?;
            write(&mut connection.clone(), &data.flat_keys[n], &data.values[n]).await
        })
        .await
    }
}
