//! The queue of one kind of call for one server.
//!
//! A caller that finds the lane idle sends for itself. Others join the last batch in the queue,
//! which is sent when it is full or when no other caller is ready to run. A batch leaves the
//! queue before it is sent, so every part of a reply was read after each of its calls began.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::Kind;
use super::batch::{Batch, Reply};
use super::link::Link;
use crate::store::{Layout, Write};
use crate::{Error, ErrorKind};

const MAX_IN_FLIGHT: usize = 4;
const MAX_BATCH_CALLS: usize = 128;
/// Larger replies fall out of the processor's cache, and keep their first caller waiting.
const REPLY_BYTES: usize = 256 << 10;

pub(super) struct Lane {
    link: Arc<Link>,
    kind: Kind,
    merges: bool,
    max_queued_bytes: usize,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    batches: VecDeque<Batch>,
    bytes: usize,
    /// Requests on the wire.
    in_flight: usize,
    /// Calls that are queued or on the wire.
    calls: usize,
    /// The recent peak of `calls`.
    demand: usize,
    last_batch_keys: usize,
    /// How many calls too many a full batch would have had, going by recent replies' sizes.
    excess_calls: usize,
}

impl Lane {
    pub(super) fn new(link: Arc<Link>, kind: Kind, max_queued_bytes: usize) -> Arc<Self> {
        let merges = link.store.layout() != Layout::Embedded;
        Arc::new(Self { link, kind, merges, max_queued_bytes, queue: Mutex::default() })
    }

    /// Adds a call. If a future comes back, the call is sent by awaiting it.
    #[inline]
    pub(super) fn join<'k>(
        self: &Arc<Self>,
        reads: impl IntoIterator<Item = &'k str>,
        writes: Vec<Write>,
        may_go_solo: bool,
        place: impl FnMut(u32),
    ) -> (Arc<Reply>, Option<Solo>) {
        let durable = self.kind == Kind::Invalidation;
        // An invalidation is always worth a try.
        let mut refusal = if durable { None } else { self.link.outage() };
        if self.merges && refusal.is_none() {
            let mut queue = self.queue.lock();
            if may_go_solo && queue.calls == 0 && queue.demand <= 1 {
                (queue.in_flight, queue.calls) = (1, 1);
            } else if queue.bytes > self.max_queued_bytes {
                let message = "too many calls are waiting for the store";
                refusal = Some(Error::new(ErrorKind::Overloaded, message));
            } else {
                let open = |keys| Batch::shared(keys, durable, self.deadline());
                let (reply, is_first) = queue.add(reads, writes, place, open);
                let ready = queue.take_ready();
                drop(queue);
                if is_first {
                    tokio::spawn(Gatherer(Some((self.clone(), reply.clone()))).run());
                }
                self.spawn(ready);
                return (reply, None);
            }
        }
        let mut batch = Batch::solo(durable, self.deadline());
        batch.add(reads, writes, place);
        let reply = batch.reply.clone();
        if let Some(error) = refusal {
            reply.complete(Err(error));
            return (reply, None);
        }
        (reply, Some(Solo(Some(Box::pin(self.flight(batch).send())))))
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.link.timeout
    }

    fn flight(self: &Arc<Self>, batch: Batch) -> Flight {
        Flight { lane: self.clone(), batch, is_counted: self.merges }
    }

    #[inline]
    fn spawn(self: &Arc<Self>, batch: Option<Batch>) {
        if let Some(batch) = batch {
            tokio::spawn(self.flight(batch).send());
        }
    }

    /// Fails what is queued, if no request is on the wire to pick it up afterwards.
    fn abandon(&self) {
        let mut queue = self.queue.lock();
        if queue.in_flight == 0 {
            let stranded = std::mem::take(&mut *queue);
            drop(queue);
            drop(stranded);
        }
    }
}

impl Queue {
    #[inline]
    fn most_calls(&self) -> usize {
        MAX_BATCH_CALLS - self.excess_calls
    }

    /// Also says whether the call opened its batch.
    #[inline]
    fn add<'k>(
        &mut self,
        reads: impl IntoIterator<Item = &'k str>,
        writes: Vec<Write>,
        place: impl FnMut(u32),
        open: impl FnOnce(usize) -> Batch,
    ) -> (Arc<Reply>, bool) {
        if self.batches.back().is_none_or(|last| last.is_full(self.most_calls())) {
            self.batches.push_back(open(self.last_batch_keys));
        }
        let batch = self.batches.back_mut().expect("a batch is open");
        let before = batch.bytes();
        batch.add(reads, writes, place);
        self.bytes += batch.bytes() - before;
        self.calls += 1;
        self.demand = self.demand.max(self.calls);
        (batch.reply.clone(), batch.calls == 1)
    }

    /// The first batch, if it should go now.
    #[inline]
    fn take_ready(&mut self) -> Option<Batch> {
        // A share of the demand is enough: the server then works on one batch while the callers
        // of another run.
        let shares = if self.demand <= 64 { 4 } else { 2 };
        let enough = self.demand.div_ceil(shares).max(4).min(self.most_calls());
        let first = self.batches.front()?;
        let is_ready = first.is_gathered || first.is_full(enough) || self.batches.len() > 1;
        if self.in_flight >= MAX_IN_FLIGHT || !is_ready {
            return None;
        }
        self.in_flight += 1;
        self.bytes -= first.bytes();
        self.last_batch_keys = first.request.reads.len().min(1024);
        self.demand = self.calls.max(self.demand * 7 / 8);
        self.batches.pop_front()
    }
}

/// Lets the callers that are ready to run join a batch, and then sees that it is sent.
struct Gatherer(Option<(Arc<Lane>, Arc<Reply>)>);

impl Gatherer {
    async fn run(mut self) {
        tokio::task::yield_now().await;
        let Some((lane, reply)) = self.0.take() else { return };
        let ready = {
            let mut queue = lane.queue.lock();
            // Any batch but the last is ready anyway.
            if let Some(last) = queue.batches.back_mut() {
                last.is_gathered |= Arc::ptr_eq(&last.reply, &reply);
            }
            queue.take_ready()
        };
        drop(reply);
        if let Some(batch) = ready {
            lane.flight(batch).send().await;
        }
    }
}

// Its runtime has shut down.
impl Drop for Gatherer {
    fn drop(&mut self) {
        if let Some((lane, _)) = &self.0 {
            lane.queue.lock().batches.iter_mut().for_each(|batch| batch.is_gathered = true);
            lane.abandon();
        }
    }
}

/// A batch that has one of the lane's few places on the wire.
struct Flight {
    lane: Arc<Lane>,
    batch: Batch,
    is_counted: bool,
}

impl Flight {
    async fn send(mut self) {
        if !self.lane.merges {
            // An embedded store never waits, so a loop of calls would hold its thread.
            tokio::task::coop::consume_budget().await;
        }
        let result = self.lane.link.send(&self.batch.request, self.batch.deadline).await;
        // A request that failed may have been too large to finish in time.
        let fitting_calls = result.as_ref().map_or(1, |response| {
            let bytes: usize = response.values.iter().flatten().map(|value| value.len()).sum();
            REPLY_BYTES * self.batch.calls / bytes.max(1)
        });
        // Before anyone wakes, so that a lone caller's next call finds the lane idle.
        let next = self.land().and_then(|mut queue| {
            // One large value should not break up the batches that follow it.
            let least = queue.most_calls().div_ceil(2);
            queue.excess_calls = MAX_BATCH_CALLS - fitting_calls.clamp(least, MAX_BATCH_CALLS);
            queue.take_ready()
        });
        self.batch.reply.complete(result);
        self.lane.spawn(next);
    }

    fn land(&mut self) -> Option<parking_lot::MutexGuard<'_, Queue>> {
        let mut queue = std::mem::take(&mut self.is_counted).then(|| self.lane.queue.lock())?;
        queue.in_flight -= 1;
        queue.calls -= self.batch.calls;
        Some(queue)
    }
}

// The store has panicked, or the runtime has shut down.
impl Drop for Flight {
    fn drop(&mut self) {
        if self.land().is_some() {
            self.lane.abandon();
        }
    }
}

/// A request that its only caller drives. If that caller is cancelled, it goes on as a task, so
/// that a server which never answers is still noticed.
pub(super) struct Solo(Option<BoxFuture<'static, ()>>);

impl Future for Solo {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        // Taken out, so that a future that panics is not polled again.
        let Some(mut sending) = self.0.take() else { return Poll::Ready(()) };
        let polled = sending.as_mut().poll(context);
        self.0 = polled.is_pending().then_some(sending);
        polled
    }
}

impl Drop for Solo {
    fn drop(&mut self) {
        if let Some(sending) = self.0.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(sending);
        }
    }
}
