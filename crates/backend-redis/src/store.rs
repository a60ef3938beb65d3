use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use backend_connect::ConnectOptions;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use subcache::store::{
    BoxStream, Finding, Layout, Listener, Page, Request, Response, Shard, Survey, async_trait,
};
use subcache::{Error, Store};

#[cfg(feature = "cluster")]
use crate::cluster::{self, Cluster};
use crate::connection::Role;
use crate::describe::describe;
use crate::endpoint::Endpoint;
use crate::identity::Succession;
use crate::listeners::Listeners;
use crate::node::Node;
use crate::replicas::{ReplicaAck, Replication};
#[cfg(feature = "sentinel")]
use crate::sentinel::Sentinels;
use crate::task::detached;
use crate::url::{self, Config, Servers};

/// A Redis server, a primary behind Sentinel, or a Redis Cluster.
pub struct RedisStore {
    servers: Servers,
    topology: Topology,
    listeners: Arc<Listeners>,
    replication: Replication,
    is_trusted: bool,
    is_warm: bool,
}

enum Topology {
    Single(Arc<Node>),
    #[cfg(feature = "sentinel")]
    Sentinel(Arc<Sentinels>),
    #[cfg(feature = "cluster")]
    Cluster(Cluster),
}

impl Topology {
    fn of(servers: &Servers) -> Self {
        match servers {
            Servers::Single(endpoint) => Self::Single(Node::new(endpoint.clone(), Role::Primary)),
            #[cfg(feature = "sentinel")]
            Servers::Sentinel { sentinels, service, primary } => {
                Self::Sentinel(Sentinels::new(sentinels, service, primary))
            }
            #[cfg(feature = "cluster")]
            Servers::Cluster(seeds) => Self::Cluster(Cluster::new(seeds)),
        }
    }
}

impl RedisStore {
    fn new(mut servers: Servers) -> Self {
        let listeners = Arc::<Listeners>::default();
        servers.endpoints().iter_mut().for_each(|endpoint| endpoint.listeners = listeners.clone());
        let replication = Replication { ack: ReplicaAck::Off, timeout: Duration::from_millis(500) };
        let topology = Topology::of(&servers);
        Self { servers, topology, listeners, replication, is_trusted: false, is_warm: false }
    }

    /// The store that a URL names. See the [crate's front page](crate) for the forms.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Self::from_url_with(url, &ConnectOptions::new())
    }

    /// The same, with certificates from memory or credentials that rotate.
    pub fn from_url_with(url: &str, options: &ConnectOptions) -> Result<Self, Error> {
        let Config { servers, replicas, is_trusted, is_warm } = url::parse(url, options)?;
        let store = Self::new(servers).replica_ack(replicas);
        let store = if is_trusted { store.trust_history() } else { store };
        Ok(if is_warm { store.warm_failover() } else { store })
    }

    /// One server, reached with the settings of a client that the application has configured.
    pub fn single(client: redis::Client) -> Self {
        Self::new(Servers::Single(Endpoint::of(&client)))
    }

    /// The primary that `sentinels` name for `service`. It is reached with the credentials,
    /// database and TLS settings of `primary`, whose own address is not used.
    #[cfg(feature = "sentinel")]
    pub fn sentinel(sentinels: Vec<redis::Client>, service: &str, primary: redis::Client) -> Self {
        Self::new(Servers::Sentinel {
            sentinels: sentinels.iter().map(Endpoint::of).collect(),
            service: service.into(),
            primary: Endpoint::of(&primary),
        })
    }

    /// The cluster that `seeds` belong to. Other nodes are reached with the same settings.
    #[cfg(feature = "cluster")]
    pub fn cluster(seeds: Vec<redis::Client>) -> Self {
        Self::new(Servers::Cluster(seeds.iter().map(Endpoint::of).collect()))
    }

    /// Assumes that the servers never go back in time, as `history=trust` does, for those that
    /// cannot be identified. A restart from disk or a failover can then undo invalidations.
    pub fn trust_history(mut self) -> Self {
        self.servers.endpoints().iter_mut().for_each(|endpoint| endpoint.is_trusted = true);
        Self { topology: Topology::of(&self.servers), is_trusted: true, ..self }
    }

    /// Keeps the cache when a replica is promoted, as `failover=warm` does, and has invalidations
    /// wait for replicas. One that the promoted replica had not received is then undone.
    pub fn warm_failover(mut self) -> Self {
        if !self.replication.is_on() {
            self.replication.ack = ReplicaAck::IfConnected;
        }
        Self { is_warm: true, ..self }
    }

    /// Whether invalidations wait for replicas. Default: [`ReplicaAck::Off`].
    pub fn replica_ack(mut self, ack: ReplicaAck) -> Self {
        self.replication.ack = ack;
        self
    }

    /// How long they wait. Keep it below the client's timeout. Default: 500 ms.
    pub fn replica_timeout(mut self, timeout: Duration) -> Self {
        self.replication.timeout = timeout;
        self
    }

    async fn primaries(&self) -> Result<Vec<Arc<Node>>, Error> {
        match &self.topology {
            Topology::Single(node) => Ok(vec![node.clone()]),
            #[cfg(feature = "sentinel")]
            Topology::Sentinel(sentinels) => Ok(vec![sentinels.primary().await?]),
            #[cfg(feature = "cluster")]
            Topology::Cluster(cluster) => cluster.primaries().await,
        }
    }
}

#[async_trait]
impl Store for RedisStore {
    fn name(&self) -> &'static str {
        "redis"
    }

    fn layout(&self) -> Layout {
        match self.topology {
            #[cfg(feature = "cluster")]
            Topology::Cluster(_) => Layout::Sharded(subcache::store::Stripes::Few),
            _ => Layout::Single,
        }
    }

    #[cfg(feature = "cluster")]
    fn shard(&self, key: &str) -> Shard {
        match &self.topology {
            Topology::Cluster(cluster) => cluster.shard(key),
            _ => Shard(0),
        }
    }

    async fn execute(&self, _shard: Shard, request: &Request) -> Result<Response, Error> {
        match &self.topology {
            Topology::Single(node) if request.tracked.is_some() => {
                node.barrier(request, self.replication).await
            }
            Topology::Single(node) => Ok(node.execute(request, self.replication).await?.0),
            #[cfg(feature = "sentinel")]
            Topology::Sentinel(sentinels) => {
                Box::pin(sentinels.execute(request, self.replication)).await
            }
            #[cfg(feature = "cluster")]
            Topology::Cluster(cluster) => {
                Box::pin(cluster.execute(_shard, request, self.replication)).await
            }
        }
    }

    fn can_read_last(&self) -> bool {
        self.layout() == Layout::Single
    }

    async fn survey(&self) -> Result<Survey, Error> {
        if self.is_trusted {
            return Ok(Survey::Unchanging);
        }
        let is_alone = matches!(self.topology, Topology::Single(_));
        let succession = Succession { is_alone, is_warm: self.is_warm };
        match &self.topology {
            Topology::Single(node) => survey_one(node.clone(), succession).await,
            #[cfg(feature = "sentinel")]
            Topology::Sentinel(sentinels) => {
                survey_one(sentinels.confirmed().await?, succession).await
            }
            #[cfg(feature = "cluster")]
            Topology::Cluster(cluster) => cluster::survey(cluster, succession).await,
        }
    }

    fn listen(&self, listener: Weak<dyn Listener>) -> bool {
        self.listeners.add(listener);
        true
    }

    fn reset(&self, _shard: Shard) {
        match &self.topology {
            Topology::Single(node) => node.disconnect(),
            #[cfg(feature = "sentinel")]
            Topology::Sentinel(sentinels) => sentinels.reset(),
            #[cfg(feature = "cluster")]
            Topology::Cluster(cluster) => cluster.reset(_shard),
        }
    }

    fn scan<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<Page, Error>> {
        let scan_all = move |nodes: Vec<Arc<Node>>| {
            stream::iter(nodes).enumerate().flat_map(move |(index, node)| {
                node.scan(prefix).map_ok(move |keys| Page::new(Shard(index as u8), keys))
            })
        };
        stream::once(self.primaries()).map_ok(scan_all).try_flatten().boxed()
    }

    async fn describe(&self) -> Vec<Finding> {
        match self.primaries().await {
            Ok(nodes) => {
                let mut findings = join_all(nodes.iter().map(|node| describe(node))).await.concat();
                findings.extend(nodes.first().and_then(|node| node.endpoint().describe()));
                findings
            }
            Err(error) => vec![Finding::new(None, "topology", Err(error))],
        }
    }
}

async fn survey_one(node: Arc<Node>, succession: Succession) -> Result<Survey, Error> {
    let life = detached(async move { node.identify(None).await?.0.into_life(&node.address) });
    Ok(Survey::Primaries { confirmed: vec![life.await?.as_primary(succession)], is_complete: true })
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let topology = match &self.topology {
            Topology::Single(node) => &node.address,
            #[cfg(feature = "sentinel")]
            Topology::Sentinel(_) => "sentinel",
            #[cfg(feature = "cluster")]
            Topology::Cluster(_) => "cluster",
        };
        f.debug_tuple("RedisStore").field(&topology).finish()
    }
}
