//! One server and its connections.

use std::sync::Arc;

use futures_util::{Stream, stream};
use redis::{Cmd, FromRedisValue, Value};
use subcache::store::{Request, Response};
use subcache::{Error, ErrorKind};
use tokio::time::timeout;

use crate::barriers::Barriers;
use crate::commands::{Step, blank_response, plan, plan_barrier};
use crate::connection::{Connection, Role};
use crate::endpoint::Endpoint;
use crate::error::{parse, unavailable, unexpected_reply};
use crate::exchange::{Exchange, Sent};
use crate::identity::Identity;
use crate::line::{ANSWER_TIMEOUT, Line};
use crate::replicas::{Replication, Waiting, unconfirmed};
use crate::reports::may_be_a_proxy;
use crate::routing::Routing;

pub(crate) struct Node {
    pub(crate) address: String,
    role: Role,
    shared: Line,
    /// For invalidations and surveys, which must not wait behind large values.
    urgent: Line,
    pub(crate) barriers: Arc<Barriers>,
    waiting: Arc<Waiting>,
}

impl Node {
    pub(crate) fn new(endpoint: Endpoint, role: Role) -> Arc<Self> {
        Arc::new(Self {
            address: endpoint.address.to_string(),
            role,
            barriers: Barriers::new(&endpoint, role),
            urgent: Line::new(endpoint.clone(), role),
            shared: Line::new(endpoint, role),
            waiting: Waiting::new(),
        })
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        self.shared.endpoint()
    }

    fn lines(&self) -> [&Line; 3] {
        [&self.shared, &self.urgent, &self.barriers.line]
    }

    pub(crate) fn disconnect(&self) {
        self.lines().into_iter().for_each(Line::disconnect);
        self.waiting.retain(|_| false);
    }

    /// Runs a command that changes nothing.
    pub(crate) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Error> {
        let ask = |connection: Arc<Connection>| async move {
            match connection.takes_only_keys() {
                true => Ok(None),
                false => connection.send(command).await.map(Some),
            }
        };
        let reply = self.shared.once(ask).await?;
        parse(reply.ok_or_else(|| self.is_a_proxy("takes only commands on keys"))?)
    }

    /// Runs commands that change nothing, with no caller's deadline.
    #[cfg(feature = "sentinel")]
    pub(crate) async fn ask(&self, questions: &redis::Pipeline) -> Result<Vec<Value>, Error> {
        self.inquire(|connection| async move { connection.send_all(questions).await }).await
    }

    /// A connection that has gone silent is replaced by the next inquiry, which doubts it.
    async fn inquire<T, F: Future<Output = Result<T, Error>>>(
        &self,
        exchange: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T, Error> {
        let inquiry = async {
            match self.urgent.repeatable(&exchange).await {
                // Most often the server has closed the connection, and a new one will do.
                Err(_) => self.urgent.repeatable(&exchange).await,
                answer => answer,
            }
        };
        timeout(ANSWER_TIMEOUT, inquiry).await.unwrap_or_else(|_| {
            Err(unavailable(format!("{} did not answer within {ANSWER_TIMEOUT:?}", self.address)))
        })
    }

    /// Asks who the server is now, and perhaps `also` something else. Connections that were
    /// opened to another life of the server are dropped.
    pub(crate) async fn identify(
        &self,
        also: Option<&Cmd>,
    ) -> Result<(Identity, Option<Value>), Error> {
        let proxy = || (Identity::Unknown("it is a proxy".into()), None);
        // Any connection that has had a key to ask with may have found that out.
        if self.lines().iter().filter_map(|line| line.current()).any(|found| found.is_proxied()) {
            return Ok(proxy());
        }
        let mut questions = redis::pipe();
        questions.cmd("INFO");
        also.into_iter().for_each(|command| _ = questions.add_command(command.clone()));
        let questions = &questions;
        let exchange = |connection: Arc<Connection>| async move {
            if connection.is_proxied() {
                return Ok(proxy());
            }
            let mut replies = connection.send_all(questions).await?.into_iter();
            let info = replies.next().ok_or_else(unexpected_reply)?;
            Ok((Identity::of(&self.address, info)?, replies.next()))
        };
        let (identity, reply) = self.inquire(exchange).await?;
        // If they lead to two servers, either may be the one that the address has left.
        if !self.lines().iter().all(|line| line.names(identity.history())) {
            self.lines().into_iter().for_each(Line::disconnect);
        }
        self.shared.keep_warm();
        self.barriers.line.keep_warm();
        self.waiting.retain(|line| line.names(identity.history()));
        Ok((identity, reply))
    }

    fn is_a_proxy(&self, lack: &str) -> Error {
        Error::new(ErrorKind::Unsupported, format!("{} is a proxy, which {lack}", self.address))
    }

    /// Runs an exchange for `request`, never twice unless that is harmless, and waits for replicas.
    async fn run<T, F: Future<Output = Result<(Exchange, T), Error>>>(
        &self,
        request: &Request,
        replication: Replication,
        exchange: impl Fn(Arc<Connection>) -> F,
    ) -> Result<(Sent, T), Error> {
        let own =
            replication.is_on().then(|| Box::new(self.waiting.take(self.endpoint(), self.role)));
        let line =
            own.as_deref().unwrap_or(if request.durable { &self.urgent } else { &self.shared });
        let exchanged = match request.is_repeatable() {
            true => line.repeatable(exchange).await,
            false => line.once(exchange).await,
        };
        let (Exchange { connection, replies, needed }, extra) =
            exchanged.inspect_err(|_| self.barriers.excuse())?;
        let history = connection.history();
        let is_replicated = match own {
            None => Ok(false),
            Some(line) if needed > 0 && !connection.is_proxied() => {
                let waiting = self.waiting.clone();
                let confirm = waiting.confirm((*line, connection), needed, replication.timeout);
                Box::pin(confirm).await.map(|()| true)
            }
            Some(line) => {
                self.waiting.give_back(*line);
                if needed > 0 {
                    Err(unconfirmed("a proxy cannot wait for them"))
                } else {
                    Ok(false)
                }
            }
        };
        Ok((Sent { replies, history, is_replicated }, extra))
    }

    /// Sends a cluster node its share of a request.
    #[cfg(feature = "cluster")]
    pub(crate) async fn send(
        &self,
        request: &Request,
        steps: &[Step],
        replication: Replication,
    ) -> Result<Sent, Error> {
        let exchange = |connection| async move {
            Ok((Exchange::together(connection, request, steps, replication).await?, ()))
        };
        Ok(self.run(request, replication, exchange).await?.0)
    }

    /// Answers a barrier that has no keys, where nothing is tracked.
    pub(crate) async fn ping(&self) -> Result<Response, Error> {
        let ping = |connection: Arc<Connection>| async move {
            parse::<()>(connection.send(&redis::cmd("PING")).await?).map(|()| connection.history())
        };
        let history = self.shared.repeatable(ping).await.inspect_err(|_| self.barriers.excuse())?;
        let mut response = Response::default();
        history.into_iter().for_each(|history| response.answered_by(history));
        Ok(response)
    }

    /// Runs a whole barrier here.
    pub(crate) async fn barrier(
        &self,
        request: &Request,
        replication: Replication,
    ) -> Result<Response, Error> {
        let steps = plan_barrier(request, |_| 0);
        let Some(tracked) = self.barriers.send(request, &steps).await else {
            return match request.reads.is_empty() {
                true => Box::pin(self.ping()).await,
                false => Ok(Box::pin(self.execute(request, replication)).await?.0),
            };
        };
        let mut response = blank_response(request);
        tracked.history.into_iter().for_each(|history| response.answered_by(history));
        for (step, reply) in steps.iter().zip(tracked.replies) {
            step.absorb(reply, &Ok(false), request, &mut response).inspect_err(|e| self.heed(e))?;
        }
        response.tracked_by(tracked.tracking);
        Ok(response)
    }

    /// After some errors in a reply, the address may lead to a new primary.
    fn heed(&self, error: &Error) {
        if error.kind() == ErrorKind::Unavailable {
            self.disconnect();
        }
    }

    /// Runs a whole request here. Also says whether replicas acknowledged it, unless they failed to.
    pub(crate) async fn execute(
        &self,
        request: &Request,
        replication: Replication,
    ) -> Result<(Response, Option<bool>), Error> {
        let replication = replication.of(request);
        let written = request.writes.iter().map(|write| write.key.as_str());
        let mut response = blank_response(request);
        let Some(sample) = request.reads.iter().chain(written).next() else {
            return Ok((response, None));
        };
        let exchange = |connection: Arc<Connection>| async move {
            let steps = plan(request, replication.is_on(), |_| 0);
            // One key goes the same way through a proxy, but its history and replicas do not.
            let is_plain = request.reads.len() + request.writes.len() == 1
                && connection.history().is_none()
                && !replication.is_on();
            if is_plain || connection.routing(sample).await? == Routing::Direct {
                let exchange = Exchange::together(connection, request, &steps, replication).await?;
                return Ok((exchange, steps));
            }
            let steps: Vec<Step> = steps.into_iter().flat_map(|step| step.split(false)).collect();
            Ok((Box::pin(Exchange::apart(connection, request, &steps, replication)).await?, steps))
        };
        let (sent, steps) = self.run(request, replication, exchange).await?;
        sent.history.into_iter().for_each(|history| response.answered_by(history));
        for (step, reply) in steps.iter().zip(sent.replies) {
            step.absorb(reply, &sent.is_replicated, request, &mut response)
                .inspect_err(|error| self.heed(error))?;
        }
        Ok((response, sent.is_replicated.ok()))
    }

    /// Each page is held until the next has come. Kvrocks resumes from a page's last key, and
    /// skips another if that has been deleted.
    pub(crate) fn scan(
        self: Arc<Self>,
        prefix: &str,
    ) -> impl Stream<Item = Result<Vec<String>, Error>> {
        stream::try_unfold(
            (self, Some(0), Vec::new()),
            move |(node, cursor, mut held)| async move {
                let Some(cursor) = cursor else { return Ok(None) };
                let (next, mut keys) = node.page(prefix, cursor).await?;
                if next == 0 {
                    held.append(&mut keys);
                }
                Ok(Some((held, (node, Some(next).filter(|next| *next != 0), keys))))
            },
        )
    }

    async fn page(&self, prefix: &str, cursor: u64) -> Result<(u64, Vec<String>), Error> {
        let routing = |connection: Arc<Connection>| async move { connection.routing(prefix).await };
        if cursor == 0 && self.shared.once(routing).await? == Routing::Proxied {
            return Err(self.is_a_proxy("cannot list the keys of all its servers"));
        }
        let mut scan = redis::cmd("SCAN");
        scan.arg(cursor).arg("MATCH").arg(format!("{prefix}*")).arg("COUNT").arg(1000);
        let (next, keys): (u64, Vec<Vec<u8>>) = self.query(&scan).await?;
        Ok((next, keys.into_iter().filter_map(|key| String::from_utf8(key).ok()).collect()))
    }

    /// Why barriers are plain reads here, if they are.
    pub(crate) async fn check_tracking(&self) -> Result<(), Error> {
        // Only a call's key can pass the user's key patterns, so a call must have found the routing.
        let known = |line: &Line| line.current()?.known_routing();
        match self.lines().into_iter().find_map(known) {
            Some(Routing::Direct) | None => self.barriers.check(None).await,
            Some(_) => Err(may_be_a_proxy()),
        }
    }
}
