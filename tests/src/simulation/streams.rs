//! The servers' reports of changed keys, which are as late as the `Store` contract allows.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use subcache::store::{Bytes, Listener, Tracking};
use tokio::time::sleep;

/// One client's connection to one node.
pub(super) struct Stream {
    pub(super) node: usize,
    pub(super) tracking: Tracking,
    listener: Weak<dyn Listener>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The tracked keys, and what each held.
    table: BTreeMap<String, Option<Bytes>>,
    /// On their way, with `None` for a flush.
    pushes: VecDeque<Option<String>>,
    delivered: usize,
    is_closed: bool,
}

impl Stream {
    pub(super) fn is_open(&self) -> bool {
        !self.state.lock().is_closed
    }

    /// What was on its way is lost.
    pub(super) fn close(&self) {
        *self.state.lock() = State { is_closed: true, ..State::default() };
    }

    /// How many pushes the node has sent so far.
    pub(super) fn sent(&self) -> usize {
        let state = self.state.lock();
        state.delivered + state.pushes.len()
    }

    /// Delivers the first `count` of them.
    pub(super) fn catch_up(&self, count: usize) {
        let mut state = self.state.lock();
        while state.delivered < count
            && let Some(push) = state.pushes.pop_front()
        {
            state.delivered += 1;
            match (self.listener.upgrade(), push) {
                (Some(listener), Some(key)) => listener.changed(key.as_bytes()),
                (Some(listener), None) => listener.flushed(),
                (None, _) => {}
            }
        }
    }
}

/// Every open stream.
pub(super) struct Streams {
    open: Vec<Arc<Stream>>,
    /// How many keys a stream's table holds.
    capacity: usize,
    latest_push_millis: u64,
    random: Rng,
}

impl Streams {
    pub(super) fn new(mut random: Rng) -> Self {
        let capacity = [5, 12, usize::MAX, usize::MAX][random.usize(..4)];
        let latest_push_millis = [0, 3, 40, 40][random.usize(..4)];
        Self { open: Vec::new(), capacity, latest_push_millis, random }
    }

    pub(super) fn open(&mut self, node: usize, listener: Weak<dyn Listener>) -> Arc<Stream> {
        let (tracking, state) = (Tracking::unique(), Mutex::default());
        let stream = Arc::new(Stream { node, tracking, listener, state });
        self.open.retain(|stream| stream.is_open());
        self.open.push(stream.clone());
        stream
    }

    pub(super) fn of(&self, node: usize) -> Vec<Arc<Stream>> {
        self.open.iter().filter(|stream| stream.node == node && stream.is_open()).cloned().collect()
    }

    pub(super) fn track(&mut self, stream: &Arc<Stream>, key: &str, value: Option<Bytes>) {
        let mut state = stream.state.lock();
        state.table.insert(key.into(), value);
        let excess =
            (state.table.len() > self.capacity).then(|| self.random.choice(state.table.keys()));
        let excess = excess.flatten().cloned();
        drop(state);
        excess.into_iter().for_each(|key| self.push(stream, Some(key)));
    }

    /// A command has used a key, which then held `value`. Only now is an expiry noticed.
    pub(super) fn touched(
        &mut self,
        node: usize,
        key: &str,
        value: Option<&Bytes>,
        is_written: bool,
    ) {
        let is_due = |stream: &&Arc<Stream>| {
            let has_changed = |old: &Option<Bytes>| is_written || old.as_ref() != value;
            stream.node == node && stream.state.lock().table.get(key).is_some_and(has_changed)
        };
        let due: Vec<_> = self.open.iter().filter(is_due).cloned().collect();
        due.iter().for_each(|stream| self.push(stream, Some(key.into())));
    }

    pub(super) fn flushed(&mut self, node: usize) {
        self.of(node).iter().for_each(|stream| self.push(stream, None));
    }

    /// A key has gone without a word, and deleting it will not cause one either.
    pub(super) fn vanished(&self, node: usize, key: &str) {
        for stream in self.of(node) {
            stream.state.lock().table.entry(key.into()).and_modify(|value| *value = None);
        }
    }

    fn push(&mut self, stream: &Arc<Stream>, key: Option<String>) {
        let mut state = stream.state.lock();
        match &key {
            Some(key) => drop(state.table.remove(key)),
            None => state.table.clear(),
        }
        state.pushes.push_back(key);
        drop(state);
        let (stream, count) = (stream.clone(), stream.sent());
        match self.random.u64(..=self.latest_push_millis) {
            0 => stream.catch_up(count),
            millis => drop(tokio::spawn(async move {
                sleep(Duration::from_millis(millis)).await;
                stream.catch_up(count);
            })),
        }
    }
}
