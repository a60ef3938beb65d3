//! Reads that arrive at a fixed rate, past capacity, over a long round trip.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bench::{Data, Planes, Profile, check, populate};
use futures_util::future::BoxFuture;
use subcache::Options;
use tokio::sync::{Semaphore, mpsc};

use super::peers::{self, Nagle};
use crate::delay::delayed;
use crate::measure::{Contender, Tally};

const ROUND_TRIP: Duration = Duration::from_millis(20);
/// About twice what the fastest peer can serve here.
const CALLS_PER_SECOND: f64 = 400_000.0;
/// Longer than the timeout, so that a queue has time to go stale.
const ROUND: Duration = Duration::from_millis(1500);
/// The peer refuses calls past this, which keeps its queue short.
const PEER_IN_FLIGHT: usize = 16_384;

/// Each call says whether it succeeded. An `Err` is a wrong value.
fn at_fixed_rate<F>(
    name: String,
    keys: usize,
    call: impl Fn(usize) -> F + Clone + Send + 'static,
) -> Contender
where
    F: Future<Output = Result<bool>> + Send + 'static,
{
    // In turn, so that no key is read again soon.
    let next = Arc::new(AtomicUsize::new(0));
    let task = move |_, _| -> BoxFuture<'static, Result<Tally>> {
        let (call, next) = (call.clone(), next.clone());
        Box::pin(async move {
            let (began, mut offered, mut tally) = (Instant::now(), 0, Tally::default());
            let (sender, mut ended) = mpsc::unbounded_channel();
            while began.elapsed() < ROUND {
                let due = (began.elapsed().as_secs_f64() * CALLS_PER_SECOND) as usize;
                // Those that there is no time even to start have failed.
                for _ in 0..(due - std::mem::replace(&mut offered, due)).min(4096) {
                    let (read, sender) = (call(next.fetch_add(1, Relaxed) % keys), sender.clone());
                    let asked = Instant::now();
                    tokio::spawn(async move {
                        if let Some(result) =
                            read.await.map(|is_ok| is_ok.then(Instant::now)).transpose()
                        {
                            _ = sender.send(result.map(|answered| (asked, answered)));
                        }
                    });
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            drop(sender);
            let end = Instant::now();
            while let Some(result) = ended.recv().await {
                let (asked, answered) = result?;
                tally.latencies.extend((answered <= end).then(|| answered - asked));
            }
            ensure!(!tally.latencies.is_empty(), "no call succeeded");
            Ok(Tally { operations: tally.latencies.len() as u64, untimed: end.elapsed(), ..tally })
        })
    };
    Contender { name, task: Box::new(task) }
}

pub async fn hit(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    populate(url, &data, false).await?;
    peers::populate(&peers::redis(url, Nagle::OFF).await?, &data).await?;
    let (url, keys) = (delayed(url, ROUND_TRIP)?, data.keys.len());
    let (planes, list) = (Planes::<Profile>::new(&url, &data, Options::new())?, data.keys);
    check(planes.of(0).get(&list[0]).await?, 0)?;
    let mut contenders = vec![at_fixed_rate("subcache".into(), keys, move |n| {
        let planes = planes.clone();
        async move {
            planes
                .of(n)
                .get(&list[n])
                .await
                .map_or(Ok(false), |found| check(found, n).map(|()| true))
        }
    })];
    for nagle in Nagle::BOTH {
        let (connection, list) = (peers::redis(&url, nagle).await?, data.flat_keys);
        let room = Arc::new(Semaphore::new(PEER_IN_FLIGHT));
        contenders.push(at_fixed_rate(nagle.label("redis GET"), keys, move |n| {
            let (mut connection, room) = (connection.clone(), room.clone());
            async move {
                let Ok(_place) = room.try_acquire() else { return Ok(false) };
                let bytes = peers::get(&mut connection, &list[n]).await?;
                check(bytes.as_deref().and_then(Profile::decode), n).map(|()| true)
            }
        }));
    }
    Ok(contenders)
}
