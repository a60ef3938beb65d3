use std::fmt;
use std::time::Duration;

use backend_connect::ConnectOptions;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use sha2::{Digest, Sha256};
use subcache::store::{
    BoxStream, Finding, History, Layout, Page, Request, Response, Shard, Stripes, Survey,
    async_trait,
};
use subcache::{Error, ErrorKind, Store};

use crate::server::Server;
use crate::{dump, url};

const STRIPES: Stripes = Stripes::Many;

/// One or more memcached servers. A key stays with its server even while that is down.
pub struct MemcachedStore {
    servers: Vec<Server>,
    /// The server of each stripe.
    owners: Vec<Shard>,
    /// Names the way in which keys are dealt. `None` if it is not tracked.
    history: Option<History>,
}

impl MemcachedStore {
    /// The store that a URL names. It connects when it is first used.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Self::from_url_with(url, &ConnectOptions::new())
    }

    /// The same, with certificates from memory or credentials that rotate.
    pub fn from_url_with(url: &str, options: &ConnectOptions) -> Result<Self, Error> {
        let url::Config { endpoints, is_trusted } = url::parse(url, options)?;
        let mut servers: Vec<_> = endpoints.into_iter().map(Server::new).collect();
        servers.sort_by(|a, b| a.name.cmp(&b.name));
        servers.dedup_by(|a, b| a.name == b.name);
        if servers.len() > STRIPES.count() {
            let message = format!("the URL names more than {} servers", STRIPES.count());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        // Rendezvous hashing: adding a server moves only the stripes that it wins.
        let owner = |stripe: usize| {
            let score =
                |index: &usize| Sha256::digest(format!("{stripe} {}", servers[*index].name));
            Shard((0..servers.len()).max_by_key(score).unwrap_or_default() as u8)
        };
        let owners: Vec<_> = (0..STRIPES.count()).map(owner).collect();
        // A lone server gets every key, whatever it is called.
        let names = owners.iter().filter(|_| servers.len() > 1);
        let names: Vec<_> =
            names.map(|owner| servers[usize::from(owner.0)].name.as_str()).collect();
        let history = (!is_trusted).then(|| History::named(&names.join(",")));
        Ok(Self { servers, owners, history })
    }
}

#[async_trait]
impl Store for MemcachedStore {
    fn name(&self) -> &'static str {
        "memcached"
    }

    fn layout(&self) -> Layout {
        if self.servers.len() == 1 { Layout::Single } else { Layout::Sharded(STRIPES) }
    }

    fn shard(&self, key: &str) -> Shard {
        self.owners[STRIPES.of(key)]
    }

    async fn execute(&self, shard: Shard, request: &Request) -> Result<Response, Error> {
        let mut response = self.servers[usize::from(shard.0)].execute(request).await?;
        self.history.into_iter().for_each(|history| response.answered_by(history));
        Ok(response)
    }

    fn can_read_last(&self) -> bool {
        self.servers.len() == 1
    }

    /// A peek leaves out the second that is under way.
    fn ttl_precision(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn may_have_read_leases(&self) -> bool {
        false
    }

    async fn survey(&self) -> Result<Survey, Error> {
        let servers = self.servers.len();
        Ok(self.history.map_or(Survey::Unchanging, |history| Survey::List { history, servers }))
    }

    fn reset(&self, shard: Shard) {
        self.servers[usize::from(shard.0)].disconnect();
    }

    fn scan<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<Page, Error>> {
        let pages = stream::iter(&self.servers).enumerate().flat_map(move |(index, server)| {
            dump::keys(server, prefix).map_ok(move |keys| Page::new(Shard(index as u8), keys))
        });
        pages.boxed()
    }

    async fn describe(&self) -> Vec<Finding> {
        let mut findings = join_all(self.servers.iter().map(Server::describe)).await.concat();
        findings.extend(self.servers[0].endpoint.dialer.describe());
        findings
    }
}

impl fmt::Debug for MemcachedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.servers.iter().map(|server| &server.name).collect();
        f.debug_tuple("MemcachedStore").field(&names).finish()
    }
}
