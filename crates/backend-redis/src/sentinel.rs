//! Following the primary that Sentinel names.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::Client;
use subcache::store::{Request, Response};
use subcache::{Error, ErrorKind};
use tokio::time::{Instant, timeout};

use crate::error::unavailable;
use crate::node::{Node, Role};
use crate::replicas::Replication;

/// A deposed primary keeps answering, so only asking again reveals a failover.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// After this long without calls, the next one waits for the check.
const LONGEST_TRUST: Duration = Duration::from_secs(2);
/// Short enough that one frozen sentinel does not use up a call's deadline.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(300);

pub(crate) struct Sentinels {
    sentinels: Vec<Arc<Node>>,
    service: String,
    template: Client,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    primary: Option<Arc<Node>>,
    /// When the last finished check began; `None` once the primary has failed.
    checked: Option<Instant>,
    /// When the last check in the background began.
    checking: Option<Instant>,
}

impl Sentinels {
    pub(crate) fn new(sentinels: Vec<Client>, service: &str, template: Client) -> Arc<Self> {
        let sentinels = sentinels.into_iter().map(|client| Node::new(client, Role::Any)).collect();
        Arc::new(Self { sentinels, service: service.into(), template, known: Mutex::default() })
    }

    pub(crate) async fn execute(
        self: &Arc<Self>,
        request: &Request,
        replication: Replication,
    ) -> Result<Response, Error> {
        let primary = self.primary().await?;
        let (response, is_replicated) = primary
            .execute(request, replication)
            .await
            .inspect_err(|_| self.known.lock().checked = None)?;
        // Having no replica is also what a deposed primary looks like.
        if replication.of(request).is_on() && !is_replicated {
            let named = self.resolve().await.map_err(|cause| {
                Error::caused_by(
                    ErrorKind::Unconfirmed,
                    "the primary could not be confirmed",
                    cause,
                )
            })?;
            if named.address != primary.address {
                return Err(unavailable(format!("{} is no longer the primary", primary.address)));
            }
        }
        Ok(response)
    }

    pub(crate) fn reset(&self) {
        let mut known = self.known.lock();
        known.checked = None;
        known.primary.iter().for_each(|primary| primary.disconnect());
    }

    pub(crate) async fn primary(self: &Arc<Self>) -> Result<Arc<Node>, Error> {
        let last = {
            let mut known = self.known.lock();
            let is_within =
                |since: Option<Instant>, limit| since.is_some_and(|at| at.elapsed() < limit);
            if let Some(primary) = known.primary.clone()
                && is_within(known.checked, LONGEST_TRUST)
            {
                if !is_within(known.checked.max(known.checking), CHECK_INTERVAL) {
                    known.checking = Some(Instant::now());
                    drop(known);
                    let sentinels = self.clone();
                    tokio::spawn(async move { sentinels.resolve().await.is_ok() });
                }
                return Ok(primary);
            }
            known.primary.clone()
        };
        // With no sentinel to ask, nobody can have deposed it either, as far as we can tell.
        self.resolve().await.or_else(|error| last.ok_or(error))
    }

    /// Sentinels learn of a failover one by one, so believe the newest configuration.
    async fn resolve(&self) -> Result<Arc<Node>, Error> {
        let began = Instant::now();
        let answers = join_all(self.sentinels.iter().map(|sentinel| self.ask(sentinel))).await;
        let mut known = self.known.lock();
        let is_newest = known.checked.is_none_or(|checked| checked <= began);
        known.checked = known.checked.max(Some(began));
        let Some((_, host, port)) = answers.iter().flatten().max() else {
            let cause = answers.into_iter().find_map(Result::err);
            let cause = cause.unwrap_or_else(|| unavailable("there are none"));
            return Err(Error::caused_by(
                ErrorKind::Unavailable,
                "no sentinel names a primary",
                cause,
            ));
        };
        Ok(match &known.primary {
            Some(primary) if !is_newest || primary.address == format!("{host}:{port}") => {
                primary.clone()
            }
            _ => {
                known.primary.insert(Node::like(&self.template, host, *port, Role::Primary)).clone()
            }
        })
    }

    async fn ask(&self, sentinel: &Node) -> Result<(u64, String, u16), Error> {
        let command = |name| redis::cmd("SENTINEL").arg(name).arg(&self.service).take();
        let asking = async {
            let state: HashMap<String, String> = sentinel.query(&command("MASTER")).await?;
            // Unlike `MASTER`, this names the promoted replica before the failover has ended.
            let (host, port) = sentinel.query(&command("GET-MASTER-ADDR-BY-NAME")).await?;
            let epoch = state.get("config-epoch").and_then(|epoch| epoch.parse().ok());
            Ok((epoch.unwrap_or_default(), host, port))
        };
        timeout(ANSWER_TIMEOUT, asking).await.unwrap_or_else(|_| {
            sentinel.disconnect();
            Err(unavailable(format!("{} did not answer in time", sentinel.address)))
        })
    }
}
