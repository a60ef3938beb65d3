//! Sends each key of a call to its server's queue, and finds the results again.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::{TryStreamExt, stream};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::batch::{Read, Reply};
use super::endpoint::Endpoint;
use super::queue::{Kind, Queue, Solo};
use super::session::Session;
use super::trust::{Era, Trust};
use crate::error::{Error, ErrorKind, Result};
use crate::store::{
    BoxStream, Bytes, History, Layout, Outcome, Page, Shard, Store, Stripes, Write,
};

/// How many keys of a `_many` call are in flight together.
pub(crate) const WINDOW: usize = 512;

const WINDOW_BYTES: usize = 4 << 20;

/// The next items that may be in flight together, by their number and their size.
pub(crate) fn take_window<T, W: Default + Extend<T>>(
    items: &mut impl Iterator<Item = T>,
    bytes: impl Fn(&T) -> usize,
) -> W {
    let (mut window, mut total) = (W::default(), 0);
    for item in items.take(WINDOW) {
        total += bytes(&item);
        window.extend([item]);
        if total >= WINDOW_BYTES {
            break;
        }
    }
    window
}

pub(crate) struct Transport {
    store: Arc<dyn Store>,
    layout: Layout,
    timeout: Duration,
    max_queued_bytes: usize,
    witness: Option<String>,
    shards: Box<[OnceLock<[Arc<Queue>; 5]>]>,
    pub(crate) trust: Arc<Trust>,
}

impl Transport {
    /// Barriers on a single server read `witness`, which holds a random value while any copy counts.
    pub(crate) fn new(
        store: Arc<dyn Store>,
        timeout: Duration,
        max_queued_bytes: usize,
        witness: &str,
    ) -> Self {
        let layout = store.layout();
        let shards = if matches!(layout, Layout::Sharded(_)) { 256 } else { 1 };
        Self {
            store,
            layout,
            timeout,
            max_queued_bytes,
            witness: (layout == Layout::Single).then(|| witness.into()),
            shards: (0..shards).map(|_| OnceLock::new()).collect(),
            trust: Arc::default(),
        }
    }

    pub(crate) fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// `None` unless the store is sharded.
    #[inline]
    pub(crate) fn stripes(&self) -> Option<Stripes> {
        if let Layout::Sharded(stripes) = self.layout { Some(stripes) } else { None }
    }

    /// The store's keys, a page at a time, each within the timeout.
    pub(crate) fn scan<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<Page>> {
        let timeout = self.timeout;
        Box::pin(stream::try_unfold(self.store.scan(prefix), move |mut pages| async move {
            let page = tokio::time::timeout(timeout, pages.try_next()).await.map_err(|_| {
                let message = format!("the store listed no keys within {timeout:?}");
                Error::new(ErrorKind::Timeout, message)
            })?;
            Ok(page?.map(|page| (page, pages)))
        }))
    }

    pub(crate) fn shard(&self, key: &str) -> Shard {
        self.stripes().map_or(Shard(0), |_| self.store.shard(key))
    }

    /// Whether the server that holds `key` is known to be down.
    pub(crate) fn is_down(&self, key: &str) -> bool {
        self.queue(self.shard(key), Kind::Read).is_down()
    }

    /// Fails if a call for `key` is sure to be refused.
    #[inline]
    pub(crate) fn check_room(&self, kind: Kind, key: &str) -> Result<()> {
        self.queue(self.shard(key), kind).check_room()
    }

    /// Whether one call of [`Kind::Lease`] does its reads after its writes.
    pub(crate) fn can_read_last(&self) -> bool {
        self.stripes().is_none() && self.store.can_read_last()
    }

    /// Whether the server that holds `key` has been found not to track.
    #[inline]
    pub(crate) fn is_untracked(&self, key: &str) -> bool {
        self.queue(self.shard(key), Kind::Tracked).endpoint.is_untracked.load(Relaxed)
    }

    /// When the last barrier of `session` was sent, if that was less than `life` ago. Another is
    /// sent ahead of need.
    #[inline]
    pub(crate) fn recent_barrier(
        &self,
        session: Session,
        life: Duration,
        now: Instant,
    ) -> Option<Instant> {
        let endpoint = &self.queue(session.shard(), Kind::Tracked).endpoint;
        let (sent, should_renew) = endpoint.last_barrier.within(session, life, now)?;
        if should_renew && tokio::runtime::Handle::try_current().is_ok() {
            drop(self.barrier(Call::default(), [session.shard()].into_iter()));
        }
        Some(sent)
    }

    /// Adds a barrier for each of these servers that `call` does not go to.
    #[inline]
    pub(crate) fn barrier(
        &self,
        mut call: Call,
        shards: impl ExactSizeIterator<Item = Shard>,
    ) -> Call {
        let (parts, is_one) = (&mut call.answer.parts, shards.len() == 1);
        for shard in shards {
            if parts.iter().all(|(other, _)| *other != shard) {
                let (queue, is_alone) =
                    (self.queue(shard, Kind::Tracked), parts.is_empty() && is_one);
                let (reply, solo) = queue.join([], Vec::new(), is_alone, drop);
                parts.push((shard, reply));
                call.solo = call.solo.or(solo);
            }
        }
        call
    }

    #[inline]
    fn queue(&self, shard: Shard, kind: Kind) -> &Arc<Queue> {
        let queues = self.shards[usize::from(shard.0) % self.shards.len()].get_or_init(|| {
            let endpoint =
                Endpoint::new(self.store.clone(), self.trust.clone(), shard, self.timeout);
            [Kind::Read, Kind::Tracked, Kind::Write, Kind::Lease, Kind::Invalidation].map(|kind| {
                let witness = self.witness.clone().filter(|_| kind == Kind::Tracked);
                Queue::new(endpoint.clone(), kind, witness, self.max_queued_bytes)
            })
        });
        &queues[kind as usize]
    }

    pub(crate) fn read<'k>(&self, keys: impl IntoIterator<Item = &'k str>) -> Call {
        self.submit(Kind::Read, keys, Vec::new())
    }

    pub(crate) fn write(&self, kind: Kind, writes: Vec<Write>) -> Call {
        self.submit(kind, [], writes)
    }

    pub(crate) async fn write_one(&self, kind: Kind, write: Write) -> Result<Outcome> {
        self.write(kind, vec![write]).answer().await.outcome(0).cloned()
    }

    /// Queues reads and writes, each for the server that holds its key.
    pub(crate) fn submit<'k>(
        &self,
        kind: Kind,
        reads: impl IntoIterator<Item = &'k str>,
        writes: Vec<Write>,
    ) -> Call {
        self.route(kind, reads.into_iter().map(Read::plain), writes)
    }

    /// The same, for reads that may be tracked.
    pub(crate) fn route<'k>(
        &self,
        kind: Kind,
        reads: impl IntoIterator<Item = Read<'k>>,
        writes: Vec<Write>,
    ) -> Call {
        if self.stripes().is_none() {
            return self.route_to(Shard(0), kind, reads, writes);
        }
        let reads: SmallVec<[_; 8]> = reads.into_iter().collect();
        let keys =
            reads.iter().map(|read| read.key).chain(writes.iter().map(|write| write.key.as_str()));
        let homes: SmallVec<[Shard; 8]> = keys.map(|key| self.store.shard(key)).collect();
        match homes.first() {
            Some(home) if homes.iter().all(|other| other == home) => {
                self.route_to(*home, kind, reads, writes)
            }
            _ => self.scatter(kind, &reads, writes, &homes),
        }
    }

    /// Queues everything for one server.
    pub(crate) fn submit_to<'k>(
        &self,
        shard: Shard,
        kind: Kind,
        reads: impl IntoIterator<Item = &'k str>,
        writes: Vec<Write>,
    ) -> Call {
        self.route_to(shard, kind, reads.into_iter().map(Read::plain), writes)
    }

    fn route_to<'k>(
        &self,
        shard: Shard,
        kind: Kind,
        reads: impl IntoIterator<Item = Read<'k>>,
        writes: Vec<Write>,
    ) -> Call {
        let mut answer = Answer { writes: writes.len(), ..Answer::default() };
        let places = &mut answer.places;
        let (reply, solo) = self.queue(shard, kind).join(reads, writes, true, |index| {
            places.push(Place { part: 0, index });
        });
        answer.parts.push((shard, reply));
        Call { answer, solo }
    }

    fn scatter(&self, kind: Kind, reads: &[Read<'_>], writes: Vec<Write>, homes: &[Shard]) -> Call {
        let places = SmallVec::from_elem(Place::default(), homes.len());
        let mut answer = Answer { parts: SmallVec::new(), places, writes: writes.len() };
        let mut writes: Vec<_> = writes.into_iter().map(Some).collect();
        let mut order: SmallVec<[usize; 8]> = (0..homes.len()).collect();
        order.sort_by_key(|item| homes[*item].0);
        for (part, items) in order.chunk_by(|a, b| homes[*a] == homes[*b]).enumerate() {
            let (read, written) = items.split_at(items.partition_point(|i| *i < reads.len()));
            let writes = written.iter().filter_map(|i| writes[i - reads.len()].take()).collect();
            let mut unplaced = items.iter();
            let place = |index| {
                if let Some(item) = unplaced.next() {
                    answer.places[*item] = Place { part: part as u32, index };
                }
            };
            let queue = self.queue(homes[items[0]], kind);
            let (reply, _) = queue.join(read.iter().map(|i| reads[*i]), writes, false, place);
            answer.parts.push((homes[items[0]], reply));
        }
        Call { answer, solo: None }
    }
}

/// Work that is queued, or that its caller is about to send itself.
#[derive(Default)]
#[must_use]
pub(crate) struct Call {
    answer: Answer,
    solo: Option<Solo>,
}

impl Call {
    /// A way to wait for this call even after it has been dropped.
    pub(crate) fn watch(&self) -> Answer {
        Answer { parts: self.answer.parts.clone(), ..Answer::default() }
    }

    /// Ends within the timeout, whatever the store does.
    #[inline]
    pub(crate) async fn wait(&mut self) -> &Answer {
        if let Some(solo) = &mut self.solo {
            solo.await;
        }
        self.answer.ready().await;
        &self.answer
    }

    #[inline]
    #[expect(clippy::manual_async_fn, reason = "an `async fn` would hold two copies of the call")]
    pub(crate) fn answer(mut self) -> impl Future<Output = Answer> {
        async move {
            self.wait().await;
            self.answer
        }
    }
}

/// One caller's view of the replies that it shares with others.
#[derive(Default)]
pub(crate) struct Answer {
    parts: SmallVec<[(Shard, Arc<Reply>); 1]>,
    /// Where to find each read, and then each write.
    places: SmallVec<[Place; 8]>,
    writes: usize,
}

#[derive(Clone, Copy, Default)]
struct Place {
    part: u32,
    index: u32,
}

impl Answer {
    #[inline]
    pub(crate) async fn ready(&self) {
        for (_, part) in &self.parts {
            part.ready().await;
        }
    }

    #[inline]
    pub(crate) fn value(&self, read: usize) -> Result<Option<&Bytes>> {
        let Place { part, index } = self.places[read];
        Ok(self.parts[part as usize].1.delivery()?.response.values[index as usize].as_ref())
    }

    #[inline]
    pub(crate) fn reads(&self) -> usize {
        self.places.len() - self.writes
    }

    /// The era and session in which a read was answered, if that was by a trusted server.
    #[inline]
    pub(crate) fn origin(&self, read: usize) -> Option<(Era, Option<Session>)> {
        let delivery = self.parts[self.places[read].part as usize].1.delivery().ok()?;
        Some((delivery.era?, delivery.session))
    }

    /// Whether this was a barrier for `session`.
    #[inline]
    pub(crate) fn confirms(&self, session: Session) -> Result<bool> {
        match self.parts.iter().find(|(shard, _)| *shard == session.shard()) {
            Some((_, reply)) => Ok(reply.delivery()?.session == Some(session)),
            None => Ok(false),
        }
    }

    pub(crate) fn outcome(&self, write: usize) -> Result<&Outcome> {
        let Place { part, index } = self.places[self.places.len() - self.writes + write];
        self.parts[part as usize].1.delivery()?.response.outcomes[index as usize]
            .as_ref()
            .map_err(Error::clone)
    }

    /// For each server that answered, its era if it was trusted, and its histories.
    #[inline]
    pub(crate) fn origins(&self) -> impl Iterator<Item = (Option<Era>, &[History])> {
        let deliveries = self.parts.iter().filter_map(|(_, part)| part.delivery().ok());
        deliveries.map(|delivery| (delivery.era, delivery.response.histories()))
    }

    pub(crate) fn outcomes(&self) -> impl Iterator<Item = Result<&Outcome>> {
        (0..self.writes).map(|write| self.outcome(write))
    }
}
