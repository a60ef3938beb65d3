//! Hits on memcached, against pools of plain connections.

use std::sync::Arc;

use anyhow::Result;
use async_memcached::AsciiProtocol;
use bench::{Data, Profile, TTL, check};
use memcache_async::ascii::Protocol;
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::measure::{Contender, contender};

const POOL: usize = 16;

pub async fn hit(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let address = url.trim_start_matches("memcached://");
    let (mut thin, mut full) = (Vec::new(), Vec::new());
    for _ in 0..POOL {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        thin.push(Mutex::new(Protocol::new(stream)));
        full.push(Mutex::new(async_memcached::Client::new(format!("tcp://{address}")).await?));
    }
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
