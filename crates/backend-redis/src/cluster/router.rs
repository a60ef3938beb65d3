//! Routing by slot. Only redirects are followed, because they prove that a command did not run.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use redis::Value;
use subcache::Error;
use subcache::store::{Request, Response, Shard, slot};
use tokio::time::sleep;

use super::map::{Atlas, Map};
use super::view::{UNKNOWN_HOST, address_from, unowned};
use crate::commands::{Step, blank_response, plan, plan_barrier};
use crate::endpoint::Endpoint;
use crate::error::unavailable;
use crate::node::Node;
use crate::replicas::Replication;

const MOST_REDIRECTS: u32 = 8;

pub(crate) struct Cluster {
    pub(super) atlas: Arc<Atlas>,
}

/// Steps, by the node that they go to next.
#[derive(Default)]
struct Routes(Vec<(Arc<Node>, Vec<Step>)>);

impl Routes {
    fn add(&mut self, node: &Arc<Node>, steps: impl IntoIterator<Item = Step>) {
        match self
            .0
            .iter_mut()
            .find(|(other, _)| Arc::ptr_eq(other, node) || other.address == node.address)
        {
            Some((_, earlier)) => earlier.extend(steps),
            None => self.0.push((node.clone(), steps.into_iter().collect())),
        }
    }
}

impl Cluster {
    pub(crate) fn new(seeds: &[Endpoint]) -> Self {
        Self { atlas: Atlas::new(seeds) }
    }

    pub(crate) fn shard(&self, key: &str) -> Shard {
        self.atlas.shard(key)
    }

    pub(crate) fn reset(&self, shard: Shard) {
        let map = self.atlas.map();
        map.primaries.iter().skip(shard.0.into()).step_by(256).for_each(|node| node.disconnect());
        self.atlas.refresh_soon();
    }

    /// Every primary, or an error if some slot has none.
    pub(crate) async fn primaries(&self) -> Result<Vec<Arc<Node>>, Error> {
        self.atlas.primaries().await
    }

    pub(crate) async fn execute(
        &self,
        shard: Shard,
        request: &Request,
        replication: Replication,
    ) -> Result<Response, Error> {
        let map = self.atlas.first_map().await?;
        let routed = async {
            if request.tracked.is_some()
                && let Some(node) = map.primaries.get(usize::from(shard.0))
                && let Some(response) = barrier(&map, node, request).await?
            {
                return Ok(response);
            }
            self.route(&map, request, replication.of(request)).await
        };
        routed.await.inspect_err(|_| self.atlas.refresh_soon())
    }

    async fn route(
        &self,
        map: &Map,
        request: &Request,
        replication: Replication,
    ) -> Result<Response, Error> {
        let mut routes = Routes::default();
        for step in plan(request, replication.is_on(), |key| slot(key) as u16) {
            routes.add(map.owner(step.slot).ok_or_else(|| unowned(step.slot.into()))?, [step]);
        }
        let mut response = blank_response(request);
        for redirects in 0..MOST_REDIRECTS {
            let sends = routes.0.iter().map(|(node, steps)| node.send(request, steps, replication));
            let results = join_all(sends).await;
            for ((node, steps), sent) in std::mem::take(&mut routes).0.into_iter().zip(results) {
                let sent = sent?;
                for (step, reply) in steps.into_iter().zip(sent.replies) {
                    // `ASK` says that the key is not here, but `MOVED` says nothing of the data.
                    if !matches!(&reply, Value::ServerError(error) if error.code() == "MOVED") {
                        sent.history.into_iter().for_each(|history| response.answered_by(history));
                    }
                    match self.redirect(&node, &step, &reply) {
                        Some((next, is_asking)) => routes.add(&next, step.split(is_asking)),
                        None => step.absorb(reply, &sent.is_replicated, request, &mut response)?,
                    }
                }
            }
            if routes.0.is_empty() {
                return Ok(response);
            }
            // Two nodes can point at each other while a slot changes hands.
            if redirects > 1 {
                sleep(Duration::from_millis(1 << redirects)).await;
            }
        }
        Err(unavailable("the cluster keeps redirecting the request"))
    }

    /// Where a step that did not run goes next, and whether it must be `ASKING` there.
    fn redirect(&self, node: &Arc<Node>, step: &Step, reply: &Value) -> Option<(Arc<Node>, bool)> {
        let Value::ServerError(error) = reply else { return None };
        let named = || {
            let (host, port) = error.details()?.split_once(' ')?.1.rsplit_once(':')?;
            let (peer, port) = (&node.endpoint().address, port.parse().ok()?);
            Some(match host {
                UNKNOWN_HOST => self.atlas.unnamed_node(node, step.slot, port),
                _ => self.atlas.node_at(node, &address_from(peer, host, port)),
            })
        };
        match error.code() {
            "MOVED" => {
                self.atlas.refresh_soon();
                Some((named()?, false))
            }
            "ASK" if step.has_one_key() => Some((named()?, true)),
            "ASK" | "TRYAGAIN" => Some((node.clone(), false)),
            _ => None,
        }
    }
}

/// `None` unless `node` answers the whole request, which must then be sent as plain reads.
async fn barrier(
    map: &Map,
    node: &Arc<Node>,
    request: &Request,
) -> Result<Option<Response>, Error> {
    let steps = plan_barrier(request, |key| slot(key) as u16);
    if !steps.iter().all(|step| map.owner(step.slot).is_some_and(|at| Arc::ptr_eq(at, node))) {
        return Ok(None);
    }
    let Some(tracked) = node.barriers.send(request, &steps).await else {
        return if steps.is_empty() { Box::pin(node.ping()).await.map(Some) } else { Ok(None) };
    };
    let mut response = blank_response(request);
    for (step, reply) in steps.iter().zip(tracked.replies) {
        // Redirects are errors too.
        if step.absorb(reply, &Ok(false), request, &mut response).is_err() {
            return Ok(None);
        }
    }
    // While its slot migrates, an absent key is created on the other node, unseen by this one.
    for read in request.tracked.iter().flatten().map(|read| *read as usize) {
        if response.values[read].is_none() {
            let key = request.reads[read].as_bytes();
            node.endpoint().listeners.tell(|listener| listener.changed(key));
        }
    }
    tracked.history.into_iter().for_each(|history| response.answered_by(history));
    response.tracked_by(tracked.tracking);
    Ok(Some(response))
}
