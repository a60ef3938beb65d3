use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use subcache::store::{Action, Bytes, Outcome, Request};
use subcache::{Client, ClientOptions, Clock, Keyspace, ManualClock, MemoryStore, Store};
use xtask::{Deployment, Server, Topology};

/// A topology, or the in-memory store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backend(pub Option<Topology>);

impl Backend {
    pub fn memory() -> Self {
        Self(None)
    }

    pub fn redis() -> Self {
        Self(Some(Topology::Redis))
    }

    pub fn cluster() -> Self {
        Self(Some(Topology::Cluster))
    }

    pub fn memcached() -> Self {
        Self(Some(Topology::Memcached(1)))
    }

    pub fn memcached3() -> Self {
        Self(Some(Topology::Memcached(3)))
    }
}

/// A store of a test's own, and a way to reach behind the library's back.
pub struct World {
    pub backend: Backend,
    pub deployment: Option<Deployment>,
    pub keyspace: Keyspace,
    /// Only the in-memory store runs on it.
    clock: ManualClock,
    raw: Arc<dyn Store>,
}

impl World {
    pub fn start(backend: Backend) -> Self {
        Self::with_settings(backend, &[])
    }

    pub fn with_settings(backend: Backend, settings: &[&str]) -> Self {
        let deployment = backend.0.map(|topology| Deployment::start(topology, settings).unwrap());
        let clock = ManualClock::default();
        let raw = match &deployment {
            Some(deployment) => backend_any::connect(&deployment.url).unwrap(),
            None => Arc::new(MemoryStore::with_capacity(16 << 20).with_clock(clock.clone())),
        };
        Self { backend, deployment, keyspace: Keyspace::new("app", "").unwrap(), clock, raw }
    }

    pub fn is_memcached(&self) -> bool {
        matches!(self.backend.0, Some(Topology::Memcached(_)))
    }

    pub fn url(&self) -> &str {
        &self.deployment.as_ref().unwrap().url
    }

    pub fn servers(&self) -> &[Server] {
        self.deployment.as_ref().map_or(&[], |deployment| &deployment.servers)
    }

    pub fn servers_mut(&mut self) -> &mut [Server] {
        &mut self.deployment.as_mut().unwrap().servers
    }

    /// With connections of its own, as another process would have.
    pub fn store(&self) -> Arc<dyn Store> {
        self.deployment.as_ref().map_or(self.raw.clone(), |d| backend_any::connect(&d.url).unwrap())
    }

    /// Patient, because the machine may be busy with other tests.
    pub fn options(&self) -> ClientOptions {
        let options = ClientOptions::new().timeout(Duration::from_secs(20));
        if self.deployment.is_none() { options.clock(self.clock.clone()) } else { options }
    }

    /// For tests that count commands: it keeps no copies, and checks the servers only once.
    pub fn quiet_client(&self, url: &str) -> Client {
        let options = self.options().trust_period(Duration::from_secs(3600)).local_memory(0);
        Client::with_options(backend_any::connect(url).unwrap(), self.keyspace.clone(), options)
    }

    pub fn client(&self) -> Client {
        self.client_of(self.keyspace.clone())
    }

    pub fn client_of(&self, keyspace: Keyspace) -> Client {
        Client::with_options(self.store(), keyspace, self.options())
    }

    pub fn client_with_timeout(&self, timeout: Duration) -> Client {
        Client::with_options(self.store(), self.keyspace.clone(), self.options().timeout(timeout))
    }

    pub fn now(&self) -> SystemTime {
        if self.deployment.is_none() { self.clock.now() } else { SystemTime::now() }
    }

    pub async fn pass(&self, time: Duration) {
        match self.deployment {
            Some(_) => tokio::time::sleep(time).await,
            None => self.clock.advance(time),
        }
    }

    pub async fn apply(&self, key: &str, action: Action) -> Outcome {
        let request = Request::writing([action.on(key)]);
        self.raw.execute(self.raw.shard(key), &request).await.unwrap().outcomes.remove(0).unwrap()
    }

    pub async fn write(&self, key: &str, value: impl Into<Bytes>) {
        self.apply(key, Action::Set { value: value.into(), ttl: None }).await;
    }

    pub async fn delete(&self, key: &str) {
        assert_eq!(self.apply(key, Action::Delete).await, Outcome::Applied, "{key} was there");
    }

    pub async fn read(&self, key: &str) -> Option<Bytes> {
        let request = Request::reading([key]);
        self.raw.execute(self.raw.shard(key), &request).await.unwrap().values.remove(0)
    }

    /// All but the marker and the notice of read leases, which a keyspace has for ever.
    pub async fn keys(&self) -> Vec<String> {
        let pages: Vec<_> = self.raw.scan("").try_collect().await.unwrap();
        let keys = pages.into_iter().flat_map(|page| page.keys);
        keys.filter(|key| !key.contains(":meta:history") && !key.ends_with(":meta:lease")).collect()
    }

    /// A key in this world's keyspace.
    pub fn key(&self, rest: &str) -> String {
        format!("{}:{rest}", self.keyspace)
    }
}
