//! Hits and fills on memcached, against pools of plain connections.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use async_memcached::AsciiProtocol;
use bench::{Data, Profile, TTL, check};
use memcache_async::ascii::Protocol;
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use super::writes::{cold, subcache_fill};
use crate::delay::delayed;
use crate::measure::{Contender, contender};

const POOL: usize = 16;

type Pools = (Vec<Mutex<Protocol<TcpStream>>>, Vec<Mutex<async_memcached::Client>>);

async fn pools(url: &str) -> Result<Pools> {
    let address = url.trim_start_matches("memcached://");
    let (mut thin, mut full) = (Vec::new(), Vec::new());
    for _ in 0..POOL {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        thin.push(Mutex::new(Protocol::new(stream)));
        full.push(Mutex::new(async_memcached::Client::new(format!("tcp://{address}")).await?));
    }
    Ok((thin, full))
}

/// Over a round trip of 1 ms. The `set` of `memcache-async` waits for no reply.
pub async fn fill(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let url = delayed(url, Duration::from_millis(1))?;
    let (thin, full) = pools(&url).await?;
    let (thin, full) = (Arc::new(thin), Arc::new(full));
    Ok(vec![
        subcache_fill(&url, &data)?,
        contender!("memcache-async", 16, [data, thin], |n, task| {
            let (key, mut connection) = (cold(&data.flat_keys[n]), thin[task % POOL].lock().await);
            ensure!(connection.get(&key).await.is_err(), "a cold key hit");
            Ok(connection.set(&key, &data.values[n].encode(), TTL.as_secs() as u32).await?)
        }),
        contender!("async-memcached", 16, [data, full], |n, task| {
            let (key, mut connection) = (cold(&data.flat_keys[n]), full[task % POOL].lock().await);
            ensure!(connection.get(&key).await?.is_none(), "a cold key hit");
            let ttl = Some(TTL.as_secs() as i64);
            Ok(connection.set(&key, &data.values[n].encode()[..], ttl, None).await?)
        }),
    ])
}

pub async fn hit(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let (mut thin, full) = pools(url).await?;
    for (key, value) in data.flat_keys.iter().zip(&data.values) {
        thin[0].get_mut().set(key, &value.encode(), TTL.as_secs() as u32).await?;
    }
    thin[0].get_mut().version().await?;
    let (thin, full) = (Arc::new(thin), Arc::new(full));
    Ok(vec![
        super::reads::subcache(url, &data, false).await?,
        contender!("memcache-async", 16, [data, thin], |n, task| {
            let bytes = thin[task % POOL].lock().await.get(&data.flat_keys[n]).await?;
            check(Profile::decode(&bytes), n)
        }),
        contender!("async-memcached", 16, [data, full], |n, task| {
            let value = full[task % POOL].lock().await.get(&data.flat_keys[n]).await?;
            check(value.and_then(|value| Profile::decode(&value.data?)), n)
        }),
    ])
}
