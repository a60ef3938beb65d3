//! Invalidations that finish: one that fails or is dropped is retried until it lands.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use super::backlog::{Covered, Invalidation};
use super::counters::{FenceTtl, Fences};
use super::epoch::Epoch;
use super::id::{FenceId, FenceKind};
use crate::error::{Error, ErrorKind, Result};
use crate::format::salted;
use crate::store::Action;
use crate::transport::{Kind, Receipt, WINDOW};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Whatever is left in it when it is dropped goes to the backlog.
struct Unfinished<'a>(&'a Arc<Fences>, Vec<Invalidation>);

impl<'a> Unfinished<'a> {
    fn new(fences: &'a Arc<Fences>, items: Vec<Invalidation>) -> Self {
        resume(fences);
        Self(fences, items)
    }

    fn end<T>(mut self, result: Result<T>) -> Result<T> {
        let items = std::mem::take(&mut self.1);
        result.map_err(|error| error.with_retry(defer(self.0, &items)))
    }
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if !self.1.is_empty() {
            defer(self.0, &self.1);
        }
    }
}

/// Invalidates keys and fences. Returns the worst error.
pub(crate) async fn all(fences: &Arc<Fences>, items: Vec<Invalidation>) -> Result<()> {
    let (mut unfinished, mut worst) = (Unfinished::new(fences, items), None::<Error>);
    let mut end = unfinished.1.len();
    // After an outage has cost the caller one timeout, the backlog takes the rest.
    while end > 0 && !worst.as_ref().is_some_and(Error::is_outage) {
        let start = end.saturating_sub(WINDOW);
        let results = attempt(fences, &unfinished.1[start..end]).await;
        for (index, result) in (start..end).zip(results).rev() {
            match result {
                Ok(()) => drop(unfinished.1.swap_remove(index)),
                Err(error) => worst = worst.into_iter().chain([error]).reduce(Error::worse),
            }
        }
        end = start;
    }
    unfinished.end(worst.map_or(Ok(()), Err))?;
    fences.read_leases.outwait().await;
    Ok(())
}

/// Invalidates a scope, subject or group.
pub(crate) async fn fence(fences: &Arc<Fences>, fence: &FenceId<'_>) -> Result<()> {
    fence.check(&fences.keyspace)?;
    all(fences, vec![Invalidation::fence(fence)]).await
}

/// Invalidates a subject. Returns its new generation, if it has one that can be current.
pub(crate) async fn bump(
    fences: &Arc<Fences>,
    id: &FenceId<'_>,
    ttl: FenceTtl,
) -> Result<Option<u64>> {
    id.check(&fences.keyspace)?;
    let unfinished = Unfinished::new(fences, vec![Invalidation::fence(id)]);
    let bump = async {
        let _change = fences.watches.change(id.key());
        let mut receipt = Receipt::new(&fences.transport);
        loop {
            let churned = delete_churn(fences, &mut receipt).await;
            let advanced = match fences.advance(id, ttl, &mut receipt).await {
                Err(error) if error.kind() != ErrorKind::Refused => Err(error),
                Ok(Some(counter)) => Ok(Some(counter)),
                // Deleting has the same effect, and works on a full server.
                _ => receipt
                    .write_one(Kind::Invalidation, Action::Delete.on(id.key()))
                    .await
                    .map(|_| None),
            };
            let counter = both(advanced, churned)?;
            if let Some(era) = fences.history.acknowledge(&mut receipt).await? {
                return Ok(counter.zip(era).map(|(counter, era)| salted(counter, era.salt)));
            }
        }
    };
    let generation = unfinished.end(bump.await)?;
    fences.read_leases.outwait().await;
    Ok(generation)
}

/// Moves an epoch forward to at least `time`, and returns it.
pub(crate) async fn touch(fences: &Arc<Fences>, key: &str, time: SystemTime) -> Result<SystemTime> {
    crate::format::format_epoch(time)?;
    let item = Invalidation { key: key.into(), of: Covered::Epoch(time) };
    let unfinished = Unfinished::new(fences, vec![item]);
    unfinished.end(Epoch::new(fences, key.into()).raise(time).await)
}

/// Churn goes before any subject. A load that learns of a subject reads the subject and then
/// churn, so if it sees the new generation, it also sees that something was bumped.
///
/// If this fails the subject is still revoked, which leaves only the loads under way in doubt.
async fn delete_churn(fences: &Fences, receipt: &mut Receipt<'_>) -> Result<()> {
    receipt.write_one(Kind::Invalidation, Action::Delete.on(fences.churn.key())).await.map(drop)
}

fn both<T>(first: Result<T>, second: Result<()>) -> Result<T> {
    match (first, second) {
        (Err(first), Err(second)) => Err(first.worse(second)),
        (first, second) => second.and(first),
    }
}

/// One try, with a result for each item.
async fn attempt(fences: &Fences, items: &[Invalidation]) -> Vec<Result<()>> {
    let _changes: Vec<_> = items.iter().flat_map(|item| fences.changes(item)).collect();
    let is_subject =
        |item: &Invalidation| item.as_fence().is_some_and(|id| id.kind() == FenceKind::Subject);
    let mut receipt = Receipt::new(&fences.transport);
    loop {
        let churned = match items.iter().any(is_subject) {
            true => delete_churn(fences, &mut receipt).await,
            false => Ok(()),
        };
        let (mut deletes, mut counts) = (Vec::new(), Vec::new());
        for item in items {
            let keys = fences.keys_of(item);
            counts.push(keys.len());
            deletes.extend(keys.into_iter().map(|key| Action::Delete.on(key)));
        }
        let answer = receipt.write(Kind::Invalidation, deletes).await;
        let (mut next, mut results) = (0, Vec::with_capacity(items.len()));
        for (item, count) in items.iter().zip(counts) {
            let first = match item.of {
                Covered::Epoch(time) => {
                    Box::pin(Epoch::new(fences, item.key.to_string()).raise(time)).await.map(drop)
                }
                _ if is_subject(item) => churned.clone(),
                _ => Ok(()),
            };
            results
                .push((next..next + count).map(|n| answer.outcome(n).map(drop)).fold(first, both));
            next += count;
        }
        if results.iter().all(Result::is_err) {
            return results;
        }
        match fences.history.acknowledge(&mut receipt).await {
            Ok(None) => {}
            Ok(Some(_)) => return results,
            Err(error) => return results.into_iter().map(|r| r.and(Err(error.clone()))).collect(),
        }
    }
}

/// Leaves invalidations to the backlog. Says whether it had room.
pub(crate) fn defer(fences: &Arc<Fences>, items: &[Invalidation]) -> bool {
    let has_room = fences.backlog.push(items);
    // For those that found it full, and so are not hidden.
    items.iter().for_each(|item| drop(fences.changes(item)));
    resume(fences);
    has_room
}

/// Sees that a task is working on the backlog. The last one may have ended with its runtime.
#[inline]
pub(crate) fn resume(fences: &Arc<Fences>) {
    if fences.backlog.len() > 0
        && let Ok(runtime) = Handle::try_current()
        && !fences.backlog.is_draining.swap(true, SeqCst)
    {
        let (drainer, fences) = (Drainer(fences.clone()), fences.clone());
        runtime.spawn(async move {
            drainer.run().await;
            // Something may have come while it was leaving.
            resume(&fences);
        });
    }
}

/// Waits up to `limit` for the backlog to empty, and returns what is left in it.
pub(crate) async fn drain(fences: &Arc<Fences>, limit: Duration) -> usize {
    let began = Instant::now();
    while fences.backlog.len() > 0 && began.elapsed() < limit {
        resume(fences);
        sleep(RETRY_PAUSE / 10).await;
    }
    let left = fences.backlog.len();
    if left == 0 && fences.backlog.has_been_used() {
        fences.read_leases.outwait().await;
    }
    left
}

/// Keeps its client alive, so that dropping the client loses nothing.
struct Drainer(Arc<Fences>);

impl Drainer {
    async fn run(self) {
        let (fences, backlog) = (&*self.0, &self.0.backlog);
        while backlog.len() > 0 {
            // A server that is down is being probed, and would only hold up the others' items.
            let (items, pushes) = backlog.next(4 * WINDOW, |key| !fences.transport.is_down(key));
            let results = if items.is_empty() { Vec::new() } else { attempt(fences, &items).await };
            let landed =
                items.iter().zip(pushes).zip(&results).filter(|(_, result)| result.is_ok());
            backlog.remove(landed.map(|(item, _)| item));
            if results.iter().all(Result::is_err) {
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

impl Drop for Drainer {
    fn drop(&mut self) {
        self.0.backlog.is_draining.store(false, SeqCst);
    }
}
