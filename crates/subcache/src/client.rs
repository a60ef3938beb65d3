use std::fmt;
use std::sync::Arc;

use tracing::Instrument;
use xxhash_rust::xxh3::xxh3_64;

use crate::clock::Moment;
use crate::dispatch::{Dispatcher, Kind};
use crate::fence::FenceMemo;
use crate::fill::Flights;
use crate::near::{Changes, Dependency};
use crate::random::Random;
use crate::store::{Action, IntoStore, Layout};
use crate::{ClientOptions, Clock, Error, Family, Keyspace, Options, Scope, SubCache};

/// One keyspace on one store. Clones are cheap, and their calls are merged.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Shared>);

/// What every plane of a client has in common.
pub(crate) struct Shared {
    pub(crate) keyspace: Keyspace,
    pub(crate) app_seed: u64,
    pub(crate) churn_key: String,
    pub(crate) dispatcher: Dispatcher,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) random: Random,
    pub(crate) fences: FenceMemo,
    pub(crate) flights: Flights,
    pub(crate) changes: Changes,
}

impl Client {
    /// A client with default options. It connects when it is first used.
    pub fn new(store: impl IntoStore, keyspace: Keyspace) -> Self {
        Self::with_options(store, keyspace, ClientOptions::new())
    }

    /// A client with the given options.
    pub fn with_options(store: impl IntoStore, keyspace: Keyspace, options: ClientOptions) -> Self {
        Self(Arc::new(Shared {
            app_seed: xxh3_64(keyspace.app_digest().as_bytes()),
            churn_key: keyspace.churn_key(),
            keyspace,
            dispatcher: Dispatcher::new(store.into_store(), &options),
            clock: options.clock,
            random: Random::new(options.random_seed),
            fences: FenceMemo::default(),
            flights: Flights::default(),
            changes: Changes::default(),
        }))
    }

    /// The plane of one family. Make it once and clone it: clones share statistics and memory.
    pub fn plane<V: 'static>(
        &self,
        family: Family,
        options: Options<V>,
    ) -> Result<SubCache<V>, Error> {
        SubCache::new(self.0.clone(), family, options)
    }

    /// The keyspace that all of this client's keys lie in.
    pub fn keyspace(&self) -> &Keyspace {
        &self.0.keyspace
    }

    /// Invalidates every entry in a scope, in time that does not depend on their number.
    ///
    /// ```
    /// # use subcache::*;
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
    /// let roles = client.plane(Family::ROLE, Options::new())?.tenant("acme")?;
    /// roles.set("u1", &["admin".to_owned()]).await?;
    ///
    /// client.clear(Scope::Tenant(&Tenant::new("acme")?)).await?;
    /// assert_eq!(roles.get("u1").await?, None);
    /// # Ok(()) }
    /// ```
    pub async fn clear(&self, scope: Scope<'_>) -> Result<(), Error> {
        self.0.clear(scope).instrument(tracing::debug_span!("subcache", operation = "clear")).await
    }

    /// Whether every server answers a read.
    pub async fn available(&self) -> bool {
        self.0.ping().await.is_ok()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared { keyspace, dispatcher, .. } = &*self.0;
        f.debug_struct("Client")
            .field("keyspace", keyspace)
            .field("store", &dispatcher.store)
            .finish()
    }
}

impl Shared {
    #[inline]
    pub(crate) fn now(&self) -> Moment {
        Moment::now(&*self.clock)
    }

    /// What ends the keys of the scope fences that guard `entry`.
    #[inline]
    pub(crate) fn stripe_suffix(&self, entry: &str) -> &'static str {
        match self.dispatcher.layout {
            Layout::Sharded(stripes) => stripes.suffix(stripes.of(entry)),
            Layout::Embedded | Layout::Single => "",
        }
    }

    fn fence_key(&self, scope: Scope<'_>) -> String {
        let mut key = String::new();
        self.keyspace.push_fence_key(&mut key, scope);
        key
    }

    fn every_stripe(&self, fence: String) -> Vec<String> {
        match self.dispatcher.layout {
            Layout::Sharded(stripes) => {
                (0..stripes.count()).map(|stripe| fence.clone() + stripes.suffix(stripe)).collect()
            }
            Layout::Embedded | Layout::Single => vec![fence],
        }
    }

    pub(crate) async fn clear(&self, scope: Scope<'_>) -> Result<(), Error> {
        let fence = self.fence_key(scope);
        let _change = self.changes.begin(Dependency::scope(&fence));
        let deletes = self.every_stripe(fence).into_iter().map(|key| Action::Delete.on(key));
        let call = self.dispatcher.write(Kind::Invalidation, deletes.collect());
        call.answer().await.outcomes().try_for_each(|outcome| outcome.map(drop))
    }

    /// Invalidates an entry or a group.
    pub(crate) async fn remove(&self, key: &str) -> Result<(), Error> {
        let _change = self.changes.begin(Dependency::key(key));
        self.dispatcher.write_one(Kind::Invalidation, Action::Delete.on(key)).await.map(drop)
    }

    pub(crate) async fn ping(&self) -> Result<(), Error> {
        let fences = self.every_stripe(self.fence_key(Scope::All));
        let call = self.dispatcher.read(fences.iter().map(String::as_str));
        let answer = call.answer().await;
        (0..fences.len()).try_for_each(|fence| answer.value(fence).map(drop))
    }
}
