//! One client's way to the simulated servers, which delays, drops and duplicates commands.

use std::fmt;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use subcache::store::{
    Action, BoxStream, History, Layout, Listener, Outcome, Page, Primary, Request, Response, Shard,
    Stripes, Survey, Write, async_trait,
};
use subcache::{Error, ErrorKind, Store};
use tokio::time::{Instant, sleep};

use super::fleet::{Fleet, Scenario};
use super::streams::Stream;

pub(super) const TIMEOUT: Duration = Duration::from_millis(60);
const LATEST_ARRIVAL_MILLIS: u64 = 200;

#[derive(Clone)]
pub(super) struct FaultyStore {
    fleet: Arc<Mutex<Fleet>>,
    client: usize,
    shards: usize,
    can_read_last: bool,
    /// The node that it is connected to for each shard.
    route: Arc<Mutex<Vec<usize>>>,
    /// Its barriers are plain reads.
    is_denied_tracking: bool,
    listener: OnceLock<Weak<dyn Listener>>,
    /// For each shard.
    streams: Arc<Mutex<[Option<Arc<Stream>>; 3]>>,
}

#[derive(Clone)]
enum Command {
    /// With the stream that is to track it.
    Read(String, Option<Arc<Stream>>),
    Write(Write),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Dropped,
    Late,
    ReplyLost,
    Duplicated,
}

fn lost() -> Error {
    Error::new(ErrorKind::Unavailable, "the connection was lost")
}

impl FaultyStore {
    pub(super) fn connect(shared: &Arc<Mutex<Fleet>>, has_short_list: bool) -> Self {
        let mut fleet = shared.lock();
        fleet.cut_off.push([Instant::now(); 2]);
        Self {
            fleet: shared.clone(),
            client: fleet.cut_off.len() - 1,
            shards: fleet.shards.len() - usize::from(has_short_list),
            can_read_last: fleet.random.bool(),
            route: Arc::new(fleet.shards.iter().map(|(node, _)| *node).collect::<Vec<_>>().into()),
            is_denied_tracking: fleet.random.u8(..16) == 0,
            listener: OnceLock::new(),
            streams: Arc::default(),
        }
    }

    /// The stream that a barrier goes on.
    fn stream(&self, fleet: &mut Fleet, shard: Shard, node: usize) -> Option<Arc<Stream>> {
        let listener = self.listener.get().filter(|_| !self.is_denied_tracking)?;
        let current = &mut self.streams.lock()[usize::from(shard.0)];
        if let Some(old) = current.take_if(|stream| stream.node != node || !stream.is_open()) {
            old.close();
        }
        let streams = fleet.streams.as_mut()?;
        Some(current.get_or_insert_with(|| streams.open(node, listener.clone())).clone())
    }

    /// Only the pushes that were sent before the barrier need come before its reply.
    async fn confirm(
        &self,
        (stream, sent): (Arc<Stream>, usize),
        mut response: Response,
    ) -> Result<Response, Error> {
        // A slow reply is overtaken by the pushes that concern it.
        if self.fleet.lock().random.bool() {
            self.pause(0).await;
        }
        if !stream.is_open() {
            return Err(lost());
        }
        stream.catch_up(sent);
        response.tracked_by(stream.tracking);
        Ok(response)
    }

    fn list(&self) -> History {
        History::named(&format!("{} servers", self.shards))
    }

    async fn pause(&self, extra_millis: u64) {
        let millis = self.fleet.lock().lag() + extra_millis;
        if millis > 0 {
            sleep(Duration::from_millis(millis)).await;
        }
    }

    /// Applies commands one by one, so that others can come between them.
    async fn deliver(
        self,
        (node, is_durable): (usize, bool),
        commands: Vec<(usize, Command)>,
        delay_millis: u64,
        mut response: Response,
    ) -> Result<Response, Error> {
        self.pause(delay_millis).await;
        if self.fleet.lock().nodes[node].is_dead {
            return Err(lost());
        }
        let is_slow = self.fleet.lock().random.u8(..3) == 0 && commands.len() < 16;
        for (index, command) in commands {
            if is_slow {
                self.pause(0).await;
            }
            let mut fleet = self.fleet.lock();
            match command {
                _ if fleet.nodes[node].is_dead => return Err(lost()),
                Command::Read(key, stream) => {
                    response.values[index] = fleet.read(node, &key);
                    if let Some((streams, stream)) = fleet.streams.as_mut().zip(stream) {
                        streams.track(&stream, &key, response.values[index].clone());
                    }
                }
                Command::Write(write) => {
                    response.outcomes[index] = fleet.serve(node, write, is_durable)
                }
            }
        }
        self.pause(0).await;
        let fleet = self.fleet.lock();
        match fleet.scenario {
            Scenario::Failovers => response.answered_by(fleet.nodes[node].history),
            Scenario::TwoLists => response.answered_by(self.list()),
            _ => {}
        }
        Ok(response)
    }
}

#[async_trait]
impl Store for FaultyStore {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn layout(&self) -> Layout {
        if self.shards == 1 { Layout::Single } else { Layout::Sharded(Stripes::Few) }
    }

    fn shard(&self, key: &str) -> Shard {
        Shard((Stripes::Few.of(key) % self.shards) as u8)
    }

    fn can_read_last(&self) -> bool {
        self.can_read_last
    }

    fn listen(&self, listener: Weak<dyn Listener>) -> bool {
        assert!(self.listener.set(listener).is_ok(), "each client has a store of its own");
        self.fleet.lock().streams.is_some()
    }

    fn reset(&self, shard: Shard) {
        self.streams.lock()[usize::from(shard.0)].take().inspect(|stream| stream.close());
    }

    async fn survey(&self) -> Result<Survey, Error> {
        match self.fleet.lock().scenario {
            Scenario::Failovers => {}
            Scenario::TwoLists => {
                return Ok(Survey::List { history: self.list(), servers: self.shards });
            }
            _ => return Ok(Survey::Unchanging),
        }
        self.pause(0).await;
        let confirmed = {
            let Fleet { nodes, shards, cut_off, random, .. } = &mut *self.fleet.lock();
            if Instant::now() < cut_off[self.client][1] {
                return Err(Error::new(ErrorKind::Unavailable, "no sentinel answers"));
            }
            // Now and then a connection to the old primary stays in use.
            for (route, (node, _)) in self.route.lock().iter_mut().zip(&*shards) {
                *route = if random.u8(..4) == 0 { *route } else { *node };
            }
            shards
                .iter()
                .map(|(node, _)| Primary::new(nodes[*node].history, nodes[*node].past))
                .collect()
        };
        self.pause(0).await;
        Ok(Survey::Primaries { confirmed, is_complete: true })
    }

    async fn execute(&self, shard: Shard, request: &Request) -> Result<Response, Error> {
        let blank = || {
            let outcomes = vec![Ok(Outcome::Skipped); request.writes.len()];
            Response::new(vec![None; request.reads.len()], outcomes)
        };
        let mut commands: Vec<_> =
            (request.reads.iter().map(|key| Command::Read(key.into(), None)).enumerate())
                .chain(request.writes.iter().cloned().map(Command::Write).enumerate())
                .collect();
        let (node, fault, late_millis, hangs) = {
            let Fleet { scenario, nodes, shards, cut_off, random, fault_rate, checker, .. } =
                &mut *self.fleet.lock();
            if Instant::now() < cut_off[self.client][0] {
                return Err(lost());
            }
            let route = &mut self.route.lock()[usize::from(shard.0)];
            if nodes[*route].is_dead {
                *route = shards[usize::from(shard.0)].0;
            }
            // Every order that the `Store` contract allows.
            let (reads, writes) =
                commands.split_at_mut(if self.shards == 1 { request.reads.len() } else { 0 });
            let first = usize::from(request.tracked.is_some()).min(reads.len());
            random.shuffle(&mut reads[first..]);
            random.shuffle(writes);
            commands.rotate_left(if request.reads_last { request.reads.len() } else { 0 });
            // Two lists are told apart only by clients that reach a server which both have.
            let is_spared = *scenario == Scenario::TwoLists && request.durable;
            let faults = [Fault::Dropped, Fault::Late, Fault::ReplyLost, Fault::Duplicated];
            let fault = faults.into_iter().find(|_| random.u32(..1000) < *fault_rate && !is_spared);
            fault.inspect(|fault| checker.fault(format_args!("{fault:?}: {request:?}")));
            ((*route, request.durable), fault, random.u64(..LATEST_ARRIVAL_MILLIS), random.bool())
        };
        let stream = request.tracked.as_ref().and_then(|tracked| {
            let stream = self.stream(&mut self.fleet.lock(), shard, node.0)?;
            for (index, command) in &mut commands {
                if let Command::Read(_, tracker) = command {
                    *tracker = tracked.contains(&(*index as u32)).then(|| stream.clone());
                }
            }
            Some((stream.clone(), stream.sent()))
        });
        if fault == Some(Fault::Duplicated) {
            let may_repeat = |(_, command): &(usize, Command)| {
                matches!(
                    command,
                    Command::Write(Write { action: Action::Delete | Action::Increment, .. })
                )
            };
            let copies = commands.iter().filter(|command| may_repeat(command)).cloned().collect();
            tokio::spawn(self.clone().deliver(node, copies, late_millis, blank()));
        }
        if fault != Some(Fault::Dropped) {
            // A task of its own, because a command on the wire outlives its caller.
            let delay = if fault == Some(Fault::Late) { late_millis } else { 0 };
            let delivery = tokio::spawn(self.clone().deliver(node, commands, delay, blank()));
            if matches!(fault, None | Some(Fault::Duplicated)) {
                let response = delivery.await.expect("delivery does not panic")?;
                return match stream {
                    Some(stream) => self.confirm(stream, response).await,
                    None => Ok(response),
                };
            }
        }
        if hangs {
            std::future::pending::<()>().await;
        }
        stream.inspect(|(stream, _)| stream.close());
        Err(lost())
    }

    fn scan<'a>(&'a self, _prefix: &'a str) -> BoxStream<'a, Result<Page, Error>> {
        let foreign = ["parse-stack:foc:v1:lock", "parse-stack:v1:000000000000:_:role:k"];
        let fleet = self.fleet.lock();
        let pages = (0..self.shards).map(|shard| {
            let mut keys = fleet.nodes[fleet.shards[shard].0].keys();
            keys.extend(foreign.map(String::from));
            Ok(Page::new(Shard(shard as u8), keys))
        });
        stream::iter(pages.collect::<Vec<_>>()).boxed()
    }
}

impl fmt::Debug for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FaultyStore").field(&self.layout()).finish()
    }
}
