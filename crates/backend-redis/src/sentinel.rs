//! Following the primary that most sentinels name.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use backend_connect::Address;
use futures_util::StreamExt;
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::{FromRedisValue, Value};
use subcache::store::{Request, Response};
use subcache::{Error, ErrorKind};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use crate::connection::Role;
use crate::endpoint::Endpoint;
use crate::error::{parse, unavailable, unexpected_reply};
use crate::node::Node;
use crate::replicas::{Replication, doubt};
use crate::task::detached;

/// A deposed primary keeps answering, so only asking again reveals a failover. Surveys ask more
/// often than this, but a store that is trusted has none.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// After this long without a check, calls wait for the next.
const LONGEST_GAP: Duration = Duration::from_secs(2);
/// Calls wait no longer for silent sentinels, whose loss should not take the primary with it.
const PATIENCE: Duration = Duration::from_millis(300);
/// How long a majority is waited for, before calls go where a minority points.
const GRACE: Duration = Duration::from_millis(200);

pub(crate) struct Sentinels {
    listed: Vec<Arc<Node>>,
    /// The others that monitor the service, as the last poll heard.
    discovered: Mutex<Vec<Arc<Node>>>,
    service: String,
    template: Endpoint,
    /// `None` until a sentinel has answered.
    target: watch::Sender<Option<Target>>,
}

/// Where calls go. Whether their answers count is a survey's to say.
#[derive(Clone)]
struct Target {
    primary: Arc<Node>,
    /// The configuration epoch in which it was named.
    epoch: u64,
    /// When the poll that named it began.
    named: Instant,
    check: Check,
}

#[derive(Clone, Copy)]
enum Check {
    Done,
    /// A call has started a poll, which calls wait for until then.
    Pending {
        began: Instant,
        until: Instant,
    },
}

/// What one sentinel says.
struct Vote {
    sentinel: Arc<Node>,
    primary: Address,
    epoch: u64,
    /// How many sentinels it knows, itself included.
    electorate: usize,
    /// The others' ids. They tell one sentinel under two names from two sentinels.
    peer_ids: BTreeSet<String>,
    peers: Vec<Address>,
}

impl Sentinels {
    pub(crate) fn new(sentinels: &[Endpoint], service: &str, primary: &Endpoint) -> Arc<Self> {
        let node = |at: &Endpoint| Node::new(at.found_through(sentinels), Role::Sentinel);
        let mut listed: Vec<_> = sentinels.iter().map(node).collect();
        listed.sort_by(|a, b| a.address.cmp(&b.address));
        listed.dedup_by(|a, b| a.address == b.address);
        Arc::new(Self {
            listed,
            discovered: Mutex::default(),
            service: service.into(),
            template: primary.found_through(sentinels),
            target: watch::Sender::new(None),
        })
    }

    pub(crate) async fn execute(
        self: &Arc<Self>,
        request: &Request,
        replication: Replication,
    ) -> Result<Response, Error> {
        let primary = self.primary().await?;
        if request.tracked.is_some() {
            return primary
                .barrier(request, replication)
                .await
                .inspect_err(|_| self.check(PATIENCE));
        }
        let (mut response, is_replicated) =
            primary.execute(request, replication).await.inspect_err(|_| self.check(PATIENCE))?;
        // Having no replica is also what a deposed primary looks like.
        if replication.of(request).is_on() && is_replicated == Some(false) {
            let named = timeout(replication.timeout, self.confirmed()).await;
            match named.unwrap_or_else(|_| Err(unavailable("most sentinels are silent"))) {
                Ok(named) if named.address == primary.address => {}
                Ok(_) => {
                    return Err(unavailable(format!("{} is no longer primary", primary.address)));
                }
                Err(cause) => {
                    let context = "the primary could not be confirmed";
                    let error = Error::caused_by(ErrorKind::Unconfirmed, context, cause);
                    let writes = request.writes.iter().zip(&mut response.outcomes);
                    writes.for_each(|(write, outcome)| doubt(write, outcome, &error));
                }
            }
        }
        Ok(response)
    }

    pub(crate) fn reset(self: &Arc<Self>) {
        self.target.borrow().iter().for_each(|target| target.primary.disconnect());
        // The time may have gone in waiting for a check, so the next call must not start over.
        self.check(Duration::ZERO);
    }

    /// Where calls go.
    pub(crate) async fn primary(self: &Arc<Self>) -> Result<Arc<Node>, Error> {
        let Some(target) = self.target.borrow().clone() else {
            return Box::pin(self.first_primary()).await;
        };
        let age = match target.check {
            Check::Done => target.named.elapsed(),
            Check::Pending { began, .. } => began.elapsed(),
        };
        if age >= CHECK_INTERVAL {
            self.check(if age < LONGEST_GAP { Duration::ZERO } else { PATIENCE });
        } else if matches!(target.check, Check::Done) {
            return Ok(target.primary);
        }
        let mut targets = self.target.subscribe();
        let check = targets.borrow_and_update().as_ref().map(|target| target.check);
        if let Some(Check::Pending { until, .. }) = check
            && Instant::now() < until
        {
            _ = timeout_at(until, targets.changed()).await;
        }
        Ok(targets.borrow().as_ref().unwrap_or(&target).primary.clone())
    }

    async fn first_primary(self: &Arc<Self>) -> Result<Arc<Node>, Error> {
        let mut targets = self.target.subscribe();
        let named = Box::pin(async { targets.wait_for(Option::is_some).await.is_ok() });
        let cause = match select(named, Box::pin(self.confirmed())).await {
            Either::Right((Err(cause), _)) => cause,
            _ => unavailable("no sentinel names a primary"),
        };
        self.target.borrow().as_ref().map(|target| target.primary.clone()).ok_or(cause)
    }

    /// Starts a poll that calls will wait this long for, unless one has just begun.
    fn check(self: &Arc<Self>, patience: Duration) {
        let (now, mut is_due) = (Instant::now(), false);
        self.target.send_if_modified(|target| {
            if let Some(Target { check, .. }) = target
                && !matches!(check, Check::Pending { began, .. } if now < *began + CHECK_INTERVAL)
            {
                (*check, is_due) = (Check::Pending { began: now, until: now + patience }, true);
            }
            false
        });
        if is_due {
            tokio::spawn(self.clone().poll());
        }
    }

    /// The primary that most sentinels name now.
    pub(crate) async fn confirmed(self: &Arc<Self>) -> Result<Arc<Node>, Error> {
        detached(self.clone().poll()).await
    }

    /// Ends as soon as a majority agrees, so a dead sentinel costs no time.
    async fn poll(self: Arc<Self>) -> Result<Arc<Node>, Error> {
        let began = Instant::now();
        let ask = |sentinel: &Arc<Node>| Vote::of(sentinel.clone(), &self.service);
        let mut asked = [&self.listed[..], &self.discovered.lock()].concat();
        let mut asks: FuturesUnordered<_> = asked.iter().map(ask).collect();
        let (mut votes, mut cause) = (Vec::<Vote>::new(), unavailable("none is configured"));
        // A sentinel that has just started knows of no others.
        let mut electorate = self.listed.len();
        let mut grace = None;
        loop {
            let next = match grace {
                Some(deadline) => timeout_at(deadline, asks.next()).await,
                None => Ok(asks.next().await),
            };
            let vote = match next {
                Ok(Some(Ok(vote))) => vote,
                Ok(Some(Err(error))) => {
                    cause = error;
                    continue;
                }
                Ok(None) => break,
                Err(_) => {
                    grace = None;
                    self.guess(&votes, began);
                    continue;
                }
            };
            for peer in &vote.peers {
                if !asked.iter().any(|sentinel| sentinel.endpoint().address == *peer) {
                    let peer = Node::new(vote.sentinel.endpoint().at(peer.clone()), Role::Sentinel);
                    asks.push(ask(&peer));
                    asked.push(peer);
                }
            }
            electorate = electorate.max(vote.electorate);
            grace = grace.or(Some(Instant::now() + GRACE));
            if !vote.peer_ids.is_empty() {
                votes.retain(|earlier| earlier.peer_ids != vote.peer_ids);
            }
            let agreeing = 1 + votes.iter().filter(|other| other.primary == vote.primary).count();
            let winner = (agreeing > electorate / 2).then(|| self.follow(&vote, began, true));
            votes.push(vote);
            self.remember(&asked, &votes);
            if let Some(primary) = winner {
                return Ok(primary);
            }
        }
        self.guess(&votes, began);
        Err(match votes.len() {
            0 => Error::caused_by(ErrorKind::Unavailable, "no sentinel names a primary", cause),
            answered if answered > electorate / 2 => {
                unavailable("the sentinels disagree about the primary")
            }
            answered => {
                let context = format!("only {answered} of {electorate} sentinels name a primary");
                Error::caused_by(ErrorKind::Unavailable, context, cause)
            }
        })
    }

    fn remember(&self, asked: &[Arc<Node>], votes: &[Vote]) {
        let is_known = |sentinel: &&Arc<Node>| {
            let address = &sentinel.endpoint().address;
            votes.iter().any(|v| Arc::ptr_eq(&v.sentinel, sentinel) || v.peers.contains(address))
        };
        *self.discovered.lock() =
            asked[self.listed.len()..].iter().filter(is_known).cloned().collect();
    }

    /// Sentinels learn of a failover one by one, so the newest configuration is the likeliest.
    fn guess(&self, votes: &[Vote], began: Instant) {
        if let Some(vote) = votes.iter().max_by_key(|vote| vote.epoch) {
            self.follow(vote, began, false);
        }
    }

    /// Sends calls to the vote's primary, unless better is known. Only a majority can go back to
    /// an earlier epoch, as it does when sentinels are set up anew.
    fn follow(&self, vote: &Vote, named: Instant, is_majority: bool) -> Arc<Node> {
        let mut primary = Node::new(self.template.at(vote.primary.clone()), Role::Primary);
        self.target.send_if_modified(|target| {
            if let Some(old) = target.as_ref().filter(|old| old.primary.address == primary.address)
            {
                primary = old.primary.clone();
            }
            let is_news = target
                .as_ref()
                .is_none_or(|old| named >= old.named && (is_majority || vote.epoch >= old.epoch));
            if is_news {
                let (primary, epoch) = (primary.clone(), vote.epoch);
                *target = Some(Target { primary, epoch, named, check: Check::Done });
            }
            is_news
        });
        primary
    }
}

impl Vote {
    fn of(sentinel: Arc<Node>, service: &str) -> impl Future<Output = Result<Self, Error>> + use<> {
        type Fields = HashMap<String, String>;
        let mut questions = redis::pipe();
        // Unlike `MASTER`, the second names the promoted replica before the failover has ended.
        for question in ["MASTER", "GET-MASTER-ADDR-BY-NAME", "SENTINELS"] {
            questions.cmd("SENTINEL").arg(question).arg(service);
        }
        detached(async move {
            let [state, primary, peers] = <[Value; 3]>::try_from(sentinel.ask(&questions).await?)
                .map_err(|_| unexpected_reply())?;
            let (state, (host, port)) = (parse::<Fields>(state)?, parse(primary)?);
            let number = |name| state.get(name).and_then(|text| text.parse::<u64>().ok());
            // If this is denied, the listed sentinels must make the majority.
            let peers = Vec::<Fields>::from_redis_value(peers).unwrap_or_default();
            let address = |peer: &Fields| {
                Some(Address::Tcp(peer.get("ip")?.clone(), peer.get("port")?.parse().ok()?))
            };
            Ok(Self {
                sentinel,
                primary: Address::Tcp(host, port),
                epoch: number("config-epoch").unwrap_or_default(),
                electorate: 1 + number("num-other-sentinels").unwrap_or_default() as usize,
                peer_ids: peers.iter().filter_map(|peer| peer.get("runid").cloned()).collect(),
                peers: peers.iter().filter_map(address).collect(),
            })
        })
    }
}
