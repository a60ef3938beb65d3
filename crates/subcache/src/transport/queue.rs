//! The queue of one kind of call for one server.
//!
//! A caller that finds the queue idle sends for itself. Others join the last batch in the queue,
//! which is sent when it is full or when no other caller is ready to run. A batch leaves the
//! queue before it is sent, so every part of a reply was read after each of its calls began.
//!
//! Past the server's capacity, calls are refused before they are sent, so that those which are sent
//! still have time to succeed.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::batch::{Batch, Read, Reply};
use super::endpoint::{Delivery, Endpoint};
use super::window::Window;
use crate::error::{Error, ErrorKind};
use crate::store::{Layout, Request, Write};

const MAX_BATCH_CALLS: usize = 128;
/// Larger replies fall out of the processor's cache, and keep their first caller waiting.
const REPLY_BYTES: usize = 256 << 10;

/// Each kind has its own queue, so that no flood of reads or writes holds up a revocation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    /// Reads that are also a barrier.
    Tracked,
    Write,
    /// Writes whose reads come after them.
    Lease,
    Invalidation,
}

pub(super) struct Queue {
    pub(super) endpoint: Arc<Endpoint>,
    kind: Kind,
    /// The key that every request reads first.
    witness: Option<String>,
    merges: bool,
    max_queued_bytes: usize,
    state: Mutex<State>,
    /// It has refused a call, and no request has left or ended since.
    is_full: AtomicBool,
}

#[derive(Default)]
struct State {
    batches: VecDeque<Batch>,
    bytes: usize,
    /// Requests on the wire.
    in_flight: usize,
    window: Window,
    /// Calls that are queued or on the wire.
    calls: usize,
    /// The recent peak of `calls`.
    demand: usize,
    last_batch_keys: usize,
    /// How many calls too many a full batch would have had, going by recent replies' sizes.
    excess_calls: usize,
}

impl Queue {
    pub(super) fn new(
        endpoint: Arc<Endpoint>,
        kind: Kind,
        witness: Option<String>,
        max_queued_bytes: usize,
    ) -> Arc<Self> {
        let merges = endpoint.store.layout() != Layout::Embedded;
        Arc::new(Self {
            endpoint,
            kind,
            witness,
            merges,
            max_queued_bytes,
            state: Mutex::default(),
            is_full: false.into(),
        })
    }

    /// Adds a call. If a future comes back, the call is sent by awaiting it.
    #[inline]
    pub(super) fn join<'k>(
        self: &Arc<Self>,
        reads: impl IntoIterator<Item = Read<'k>>,
        writes: Vec<Write>,
        may_go_solo: bool,
        mut place: impl FnMut(u32),
    ) -> (Arc<Reply>, Option<Solo>) {
        let durable = self.kind == Kind::Invalidation;
        let (reads_last, witness) = (self.kind == Kind::Lease, self.witness.as_deref());
        let tracked = || (self.kind == Kind::Tracked).then(Vec::new);
        let blank = || Request { durable, reads_last, tracked: tracked(), ..Request::default() };
        // An invalidation is always worth a try.
        let mut refusal = if durable { None } else { self.endpoint.outage() };
        if self.merges && refusal.is_none() {
            let mut state = self.state.lock();
            if may_go_solo && state.calls == 0 && state.demand <= 1 {
                (state.in_flight, state.calls) = (1, 1);
            } else if state.bytes > self.max_queued_bytes
                || state.batches.len() > state.window.most_waiting && self.is_standing(&state)
            {
                self.is_full.store(true, Relaxed);
                refusal = Some(overloaded());
            } else {
                let open =
                    |keys| Batch::shared(keys, blank(), self.deadline()).with_witness(witness);
                let (reply, is_first) = state.add(reads, writes, place, open);
                let ready = state.take_ready();
                drop(state);
                if is_first {
                    tokio::spawn(Gatherer(Some((self.clone(), reply.clone()))).run());
                }
                self.spawn(ready);
                return (reply, None);
            }
        }
        if let Some(error) = refusal {
            (0..reads.into_iter().count() + writes.len()).for_each(|_| place(0));
            return (Reply::failed(error), None);
        }
        let mut batch = Batch::solo(blank(), self.deadline()).with_witness(witness);
        batch.add(reads, writes, place);
        let reply = batch.reply.clone();
        (reply, Some(Solo(Some(Box::pin(self.in_flight(batch).send())))))
    }

    /// A burst is given its chance, and so is every invalidation.
    #[cold]
    fn is_standing(&self, state: &State) -> bool {
        let is_old = |first: &Batch| first.deadline + self.endpoint.timeout / 8 < self.deadline();
        self.kind != Kind::Invalidation && state.batches.front().is_some_and(is_old)
    }

    /// Spares a caller the work of preparing a call that would be refused.
    #[inline]
    pub(super) fn check_room(&self) -> Result<(), Error> {
        if self.is_full.load(Relaxed) { Err(overloaded()) } else { Ok(()) }
    }

    pub(super) fn is_down(&self) -> bool {
        self.endpoint.outage().is_some()
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.endpoint.timeout
    }

    fn in_flight(self: &Arc<Self>, batch: Batch) -> InFlight {
        self.is_full.store(false, Relaxed);
        InFlight { queue: self.clone(), batch, is_counted: self.merges }
    }

    #[inline]
    fn spawn(self: &Arc<Self>, batch: Option<Batch>) {
        if let Some(batch) = batch {
            tokio::spawn(self.in_flight(batch).send());
        }
    }

    /// Fails what is queued, if no request is on the wire to pick it up afterwards.
    fn abandon(&self) {
        let mut state = self.state.lock();
        if state.in_flight == 0 {
            self.is_full.store(false, Relaxed);
            let stranded = std::mem::take(&mut *state);
            drop(state);
            drop(stranded);
        }
    }
}

fn overloaded() -> Error {
    Error::new(ErrorKind::Overloaded, "too many calls are waiting for the store")
}

impl State {
    #[inline]
    fn most_calls(&self) -> usize {
        MAX_BATCH_CALLS - self.excess_calls
    }

    /// Also says whether the call opened its batch.
    #[inline]
    fn add<'k>(
        &mut self,
        reads: impl IntoIterator<Item = Read<'k>>,
        writes: Vec<Write>,
        place: impl FnMut(u32),
        open: impl FnOnce(usize) -> Batch,
    ) -> (Arc<Reply>, bool) {
        if self.batches.back().is_none_or(|last| last.is_full(self.most_calls())) {
            let batch = open(self.last_batch_keys);
            self.bytes += batch.bytes();
            self.batches.push_back(batch);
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
        // Half of the demand is enough: the server then works on one batch while the callers
        // of another run.
        let enough = self.demand.div_ceil(2).max(4).min(self.most_calls());
        let first = self.batches.front()?;
        let is_ready = first.is_gathered || first.is_full(enough) || self.batches.len() > 1;
        if self.in_flight >= self.window.size || !is_ready {
            return None;
        }
        self.in_flight += 1;
        self.bytes -= first.bytes();
        self.last_batch_keys = first.request.reads.len().min(1024);
        self.demand = self.calls.max(self.demand * 7 / 8);
        let mut batch = self.batches.pop_front()?;
        debug_assert!(self.bytes == 0 || !self.batches.is_empty());
        batch.in_flight = self.in_flight;
        Some(batch)
    }
}

/// Lets the callers that are ready to run join a batch, and then sees that it is sent.
struct Gatherer(Option<(Arc<Queue>, Arc<Reply>)>);

impl Gatherer {
    async fn run(mut self) {
        tokio::task::yield_now().await;
        let Some((queue, reply)) = self.0.take() else { return };
        let ready = {
            let mut state = queue.state.lock();
            // Any batch but the last is ready anyway.
            if let Some(last) = state.batches.back_mut() {
                last.is_gathered |= Arc::ptr_eq(&last.reply, &reply);
            }
            state.take_ready()
        };
        drop(reply);
        if let Some(batch) = ready {
            queue.in_flight(batch).send().await;
        }
    }
}

// Its runtime has shut down.
impl Drop for Gatherer {
    fn drop(&mut self) {
        if let Some((queue, _)) = &self.0 {
            queue.state.lock().batches.iter_mut().for_each(|batch| batch.is_gathered = true);
            queue.abandon();
        }
    }
}

/// A batch that has one of the queue's few places on the wire.
struct InFlight {
    queue: Arc<Queue>,
    batch: Batch,
    is_counted: bool,
}

impl InFlight {
    async fn send(mut self) {
        if !self.queue.merges {
            // An embedded store never waits, so a loop of calls would hold its thread.
            tokio::task::coop::consume_budget().await;
        }
        self.batch.close();
        let (sent, timeout) = (Instant::now(), self.queue.endpoint.timeout);
        if self.is_too_late(sent) {
            let next = self.finish().and_then(|mut state| state.take_ready());
            self.batch.reply.complete(Err(overloaded()));
            return self.queue.spawn(next);
        }
        let result = self.queue.endpoint.send(&self.batch.request, sent, self.batch.deadline).await;
        // A request that failed may have been too large to finish in time.
        let fitting_calls = result.as_ref().map_or(1, |Delivery { response, .. }| {
            let bytes: usize = response.values.iter().flatten().map(|value| value.len()).sum();
            REPLY_BYTES * self.batch.calls / bytes.max(1)
        });
        let in_flight = self.batch.in_flight;
        // Before anyone wakes, so that a lone caller's next call finds the queue idle.
        let next = self.finish().map(|mut state| {
            // One large value should not break up the batches that follow it.
            let least = state.most_calls().div_ceil(2);
            state.excess_calls = MAX_BATCH_CALLS - fitting_calls.clamp(least, MAX_BATCH_CALLS);
            match &result {
                Ok(_) => state.window.answered(sent.elapsed(), in_flight, timeout),
                Err(_) => state.window.failed(),
            }
            // The window may have grown by one.
            [state.take_ready(), state.take_ready()]
        });
        self.batch.reply.complete(result);
        next.into_iter().flatten().for_each(|next| self.queue.spawn(next));
    }

    fn is_too_late(&self, now: Instant) -> bool {
        let (queue, left) = (&self.queue, self.batch.deadline.saturating_duration_since(now));
        let timeout = queue.endpoint.timeout;
        left < timeout / 2
            && queue.kind != Kind::Invalidation
            && queue.state.lock().window.least_time(timeout).is_some_and(|least| left < least)
    }

    fn finish(&mut self) -> Option<parking_lot::MutexGuard<'_, State>> {
        let mut state = std::mem::take(&mut self.is_counted).then(|| self.queue.state.lock())?;
        self.queue.is_full.store(false, Relaxed);
        state.in_flight -= 1;
        state.calls -= self.batch.calls;
        Some(state)
    }
}

// The store has panicked, or the runtime has shut down.
impl Drop for InFlight {
    fn drop(&mut self) {
        if self.finish().is_some() {
            self.queue.abandon();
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
