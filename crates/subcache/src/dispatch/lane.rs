//! The queue of one kind of call for one server.
//!
//! A caller that finds the lane idle sends for itself. Others join the last batch in the queue,
//! which short-lived tasks drain. A batch leaves the queue before it is sent, so every part of a
//! reply was read after each of its calls began.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Kind;
use super::batch::{Batch, Reply};
use super::link::Link;
use crate::store::{Layout, Write};
use crate::{Error, ErrorKind};

const MAX_SENDERS: usize = 4;

pub(super) type Solo = BoxFuture<'static, ()>;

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
    /// Tasks, and at most one caller, that are sending or about to.
    senders: usize,
    /// Of those, the tasks that will next look for a batch.
    free_senders: usize,
    last_batch_keys: usize,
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
        let alone = if !durable && let Some(outage) = self.link.outage() {
            Err(outage)
        } else if self.merges {
            let mut queue = self.queue.lock();
            if may_go_solo && queue.senders == 0 {
                queue.senders = 1;
                Ok(Some(Sender { lane: self.clone(), is_free: false, has_left: false }))
            } else if queue.bytes > self.max_queued_bytes {
                Err(Error::new(ErrorKind::Overloaded, "too many calls are waiting for the store"))
            } else {
                let reply = queue.add(reads, writes, place, |keys| {
                    Batch::shared(keys, durable, self.deadline())
                });
                let needs_sender = queue.reserve_sender();
                drop(queue);
                if needs_sender {
                    self.spawn_sender();
                }
                return (reply, None);
            }
        } else {
            Ok(None)
        };
        let mut batch = Batch::solo(durable, self.deadline());
        batch.add(reads, writes, place);
        (batch.reply.clone(), self.send_alone(batch, alone))
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.link.timeout
    }

    fn send_alone(&self, batch: Batch, sender: Result<Option<Sender>, Error>) -> Option<Solo> {
        let sender = sender.map_err(|error| batch.reply.complete(Err(error))).ok()?;
        let link = self.link.clone();
        Some(Box::pin(async move {
            if sender.is_none() {
                // An embedded store never waits, so a loop of calls would hold its thread.
                tokio::task::coop::consume_budget().await;
            }
            batch.reply.complete(link.send(&batch.request, batch.deadline).await);
            drop(sender);
        }))
    }

    fn spawn_sender(self: &Arc<Self>) {
        tokio::spawn(Sender { lane: self.clone(), is_free: true, has_left: false }.drain());
    }
}

impl Queue {
    #[inline]
    fn add<'k>(
        &mut self,
        reads: impl IntoIterator<Item = &'k str>,
        writes: Vec<Write>,
        place: impl FnMut(u32),
        open: impl FnOnce(usize) -> Batch,
    ) -> Arc<Reply> {
        if self.batches.back().is_none_or(Batch::is_full) {
            self.batches.push_back(open(self.last_batch_keys));
        }
        let batch = self.batches.back_mut().expect("a batch is open");
        let before = batch.bytes();
        batch.add(reads, writes, place);
        self.bytes += batch.bytes() - before;
        batch.reply.clone()
    }

    #[inline]
    fn reserve_sender(&mut self) -> bool {
        let is_needed = self.batches.len() > self.free_senders && self.senders < MAX_SENDERS;
        self.senders += usize::from(is_needed);
        self.free_senders += usize::from(is_needed);
        is_needed
    }

    fn take(&mut self) -> Option<Batch> {
        let batch = self.batches.pop_front()?;
        self.bytes -= batch.bytes();
        self.last_batch_keys = batch.request.reads.len().min(1024);
        Some(batch)
    }
}

/// One of a lane's few places on the wire.
struct Sender {
    lane: Arc<Lane>,
    is_free: bool,
    has_left: bool,
}

impl Sender {
    async fn drain(mut self) {
        loop {
            // Callers that are ready to run get to join first.
            tokio::task::yield_now().await;
            let Some(batch) = self.take() else { return };
            let result = self.lane.link.send(&batch.request, batch.deadline).await;
            // Settled before anyone wakes, so that the callers' next calls count on it.
            let stays = self.stay(batch.calls);
            batch.reply.complete(result);
            if !stays {
                return;
            }
        }
    }

    fn take(&mut self) -> Option<Batch> {
        let mut queue = self.lane.queue.lock();
        queue.free_senders -= 1;
        self.is_free = false;
        let batch = queue.take();
        self.has_left = batch.is_none();
        queue.senders -= usize::from(self.has_left);
        batch
    }

    /// Leaves after serving a lone caller, who is faster sending for itself.
    fn stay(&mut self, served: usize) -> bool {
        let mut queue = self.lane.queue.lock();
        self.is_free = served > 1 || !queue.batches.is_empty();
        self.has_left = !self.is_free;
        queue.free_senders += usize::from(self.is_free);
        queue.senders -= usize::from(self.has_left);
        self.is_free
    }
}

// Reached by a solo caller, and by a task that panicked or whose runtime shut down.
impl Drop for Sender {
    fn drop(&mut self) {
        if self.has_left {
            return;
        }
        let mut queue = self.lane.queue.lock();
        queue.senders -= 1;
        queue.free_senders -= usize::from(self.is_free);
        if queue.senders == 0 {
            queue.bytes = 0;
            let stranded = std::mem::take(&mut queue.batches);
            drop(queue);
            drop(stranded);
        }
    }
}
