//! The simulated servers, and what is done to them.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keyspace_core::ParsedKey;
use subcache::store::{Action, Bytes, Outcome, Past, Write};
use subcache::{Error, ErrorKind, Keyspace, Scope};
use tokio::time::Instant;

use super::node::{Node, Snapshot};
use super::streams::Streams;
use crate::checker::Checker;

pub(super) const TRUST: Duration = Duration::from_millis(40);

/// What can happen to a run's servers, beyond losing and damaging keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scenario {
    /// They restart empty, and name no history.
    Restarts,
    /// They spare holds, and writers are cut off for good.
    DyingWriters,
    /// They are restored from snapshots, and replaced by replicas that lag.
    Failovers,
    /// One client deals keys to two of them, and the others to three.
    TwoLists,
}

pub(super) struct Fleet {
    pub(super) scenario: Scenario,
    pub(super) nodes: Vec<Node>,
    /// For each shard, the node in charge, and what it last saved or replicated.
    pub(super) shards: Vec<(usize, Snapshot)>,
    /// For each client, until when it reaches no server, and until when no sentinel.
    pub(super) cut_off: Vec<[Instant; 2]>,
    /// `None` if the servers track no keys.
    pub(super) streams: Option<Streams>,
    last_failover: Option<Instant>,
    prefix: String,
    pub(super) random: Rng,
    pub(super) checker: Arc<Checker>,
    /// Requests in a thousand that meet each kind of network fault.
    pub(super) fault_rate: u32,
    is_full: bool,
    is_healed: bool,
}

impl Fleet {
    pub(super) fn new(
        scenario: Scenario,
        keyspace: &Keyspace,
        checker: Arc<Checker>,
        mut random: Rng,
    ) -> Self {
        let shards =
            if scenario == Scenario::TwoLists { 3 } else { 1 + usize::from(random.u8(..4) == 0) };
        Self {
            scenario,
            nodes: (0..shards).map(|number| Node::new(number, Past::Empty, &[])).collect(),
            shards: (0..shards).map(|node| (node, Vec::new())).collect(),
            cut_off: Vec::new(),
            streams: (random.u8(..8) > 0).then(|| Streams::new(random.fork())),
            last_failover: None,
            prefix: keyspace.prefix(Scope::All),
            fault_rate: [0, 4, 20][random.usize(..3)],
            random,
            checker,
            is_full: false,
            is_healed: false,
        }
    }

    pub(super) fn read(&mut self, node: usize, key: &str) -> Option<Bytes> {
        let value = self.nodes[node].read(key);
        self.streams.iter_mut().for_each(|all| all.touched(node, key, value.as_ref(), false));
        value
    }

    fn write(&mut self, node: usize, write: Write) -> Result<Outcome, Error> {
        let (key, is_keep) = (write.key.clone(), matches!(write.action, Action::Keep { .. }));
        let outcome = self.nodes[node].write(write);
        if let Some(streams) = &mut self.streams {
            // A longer life is reported too.
            let is_written =
                matches!(outcome, Ok(Outcome::Applied)) || is_keep && self.random.u8(..8) == 0;
            streams.touched(node, &key, self.nodes[node].read(&key).as_ref(), is_written);
        }
        outcome
    }

    pub(super) fn serve(
        &mut self,
        node: usize,
        write: Write,
        is_durable: bool,
    ) -> Result<Outcome, Error> {
        if !write.key.starts_with(&self.prefix) {
            self.checker.fail(format!("a write left the keyspace: {}", write.key));
        }
        let needs_room = || match write.action {
            Action::Swap { value: Some(_), .. } => !is_durable,
            Action::Set { .. } | Action::Increment => true,
            Action::Keep { .. } => self.nodes[node].read(&write.key).is_none(),
            _ => false,
        };
        if self.is_full && needs_room() {
            return Err(Error::new(ErrorKind::Refused, "the store is full"));
        }
        let name = &write.key[self.prefix.len()..];
        self.checker.trace(format_args!("node {node}: {write:?} {name}"));
        self.write(node, write)
    }

    /// Mostly none, so that most commands of a request land together.
    pub(super) fn lag(&mut self) -> u64 {
        match self.random.u8(..16) {
            _ if self.is_healed => 0,
            0 => self.random.u64(..16),
            1..6 => 1,
            _ => 0,
        }
    }

    pub(super) fn heal(&mut self) {
        (self.fault_rate, self.is_full, self.is_healed) = (0, false, true);
        self.cut_off.fill([Instant::now(); 2]);
    }

    pub(super) fn strike(&mut self) {
        self.is_full = false;
        let (shard, client) =
            (self.random.usize(..self.shards.len()), self.random.usize(..self.cut_off.len()));
        match (self.scenario, self.random.u8(..if self.streams.is_some() { 22 } else { 16 })) {
            (_, 16) => self.flush(self.shards[shard].0, true),
            (_, 17) => self.flush(self.shards[shard].0, false),
            (_, 18..) => self.disconnect(self.shards[shard].0),
            (Scenario::Restarts | Scenario::Failovers, 0) => self.replace(shard, Past::Empty),
            (Scenario::Failovers, 1) => self.replace(shard, Past::Restored),
            (Scenario::Failovers, 2 | 3) => {
                self.replace(shard, Past::Promoted);
                // It goes on using the old primary, which has not heard either.
                self.cut_off[client][1] = Instant::now() + TRUST * self.random.u32(..5);
            }
            (Scenario::Failovers, 4..9) => {
                self.shards[shard].1 = self.nodes[self.shards[shard].0].snapshot();
            }
            (Scenario::DyingWriters, 0..3) if client == 0 => {
                self.checker.fault(format_args!("client {client} is cut off"));
                self.cut_off[client][0] = Instant::now() + Duration::from_secs(3600);
            }
            (_, 9 | 10) => {
                self.is_full = true;
                self.checker.fault(format_args!("the store is full"));
            }
            _ => self.damage(self.shards[shard].0),
        }
    }

    /// A fault that only copies can suffer from.
    pub(super) fn strike_unreported(&mut self) {
        let node = self.shards[self.random.usize(..self.shards.len())].0;
        if self.random.u8(..3) > 0 { self.flush(node, false) } else { self.disconnect(node) }
    }

    fn replace(&mut self, shard: usize, cause: Past) {
        let (now, (old, snapshot)) = (Instant::now(), &self.shards[shard]);
        // A server that was a replica a moment ago does not pass for one that never was.
        let is_recent = self.last_failover.is_some_and(|failover| now < failover + TRUST * 2);
        let is_sharded_restore = cause == Past::Restored && self.shards.len() > 1;
        let past = if is_recent || is_sharded_restore { Past::Promoted } else { cause };
        let node =
            Node::new(self.nodes.len(), past, if cause == Past::Empty { &[] } else { snapshot });
        self.nodes[*old].is_dead = cause != Past::Promoted;
        self.last_failover = if cause == Past::Promoted { Some(now) } else { self.last_failover };
        self.checker
            .fault(format_args!("node {} replaces node {old}: {cause:?}", self.nodes.len()));
        self.shards[shard].0 = self.nodes.len();
        self.nodes.push(node);
    }

    fn disconnect(&mut self, node: usize) {
        let streams = self.streams.iter().flat_map(|streams| streams.of(node));
        if let Some(stream) = self.random.choice(streams.collect::<Vec<_>>()) {
            self.checker.fault(format_args!("a connection to node {node} is lost"));
            stream.close();
        }
    }

    /// Unless it `is_reported`, this is a swap with an empty database.
    fn flush(&mut self, node: usize, is_reported: bool) {
        self.checker.fault(format_args!("node {node} is emptied; reported: {is_reported}"));
        let keys = self.losable_keys(node);
        let Some(streams) = &mut self.streams else { return };
        for key in keys {
            streams.vanished(node, &key);
            self.nodes[node].write(Action::Delete.on(key)).expect("there is room");
        }
        if is_reported {
            streams.flushed(node);
        } else if self.shards.len() > 1 {
            // A cluster has no swap. Its keys go unreported when their slots do, which ends streams.
            streams.of(node).iter().for_each(|stream| stream.close());
        }
    }

    fn losable_keys(&self, node: usize) -> Vec<String> {
        let mut keys = self.nodes[node].keys();
        keys.sort_unstable();
        // What each of these scenarios rests on.
        keys.retain(|key| match self.scenario {
            Scenario::DyingWriters => !key.contains(":meta:hold:"),
            Scenario::TwoLists => !key.contains(":meta:history"),
            _ => true,
        });
        keys
    }

    fn damage(&mut self, number: usize) {
        let (node, keys) = (&self.nodes[number], self.losable_keys(number));
        let (Some(key), Some(other)) = (self.random.choice(&keys), self.random.choice(&keys))
        else {
            return;
        };
        let is_entry = |key| ParsedKey::new(key).is_some_and(|key| key.is_entry());
        let overwrite = |value: Bytes| Action::Set { value, ttl: None };
        let (what, action) = match self.random.u8(..12) {
            0 => ("overwrites", overwrite(["", "0", "1", "junk"][self.random.usize(..4)].into())),
            1 if is_entry(key) => {
                let mut bytes = node.read(key).unwrap_or_default().to_vec();
                // Appending cannot undo earlier damage, as flipping a bit twice would.
                bytes.push(b'0' + self.random.u8(..10));
                ("garbles", overwrite(bytes.into()))
            }
            // One way only: copying back would be a journey back in time.
            2 if is_entry(other) && other < key => {
                ("copies another entry to", overwrite(node.read(other).unwrap_or_default()))
            }
            _ => ("evicts", Action::Delete),
        };
        self.checker.fault(format_args!("the store {what} {key}"));
        self.write(number, action.on(key)).expect("there is room");
    }
}
