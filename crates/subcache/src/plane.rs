use std::fmt;
use std::sync::Arc;

use crate::client::Shared;
use crate::codec::Codec;
use crate::near::Near;
use crate::options::Settings;
use crate::read::TieMemo;
use crate::record::Shape;
use crate::stats::Counters;
use crate::{Client, Error, Family, Options, Scope, Stats, Tenant};

/// One plane: a family of entries with values of type `V`, perhaps narrowed to a tenant.
///
/// Made by [`Client::plane`]. Clones are cheap.
///
/// ```
/// # use subcache::*;
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// let plans: SubCache<String> = client.plane(Family::new("plan")?, Options::new())?;
///
/// plans.tenant("acme")?.set("current", &"gold".into()).await?;
/// assert_eq!(plans.tenant("acme")?.get("current").await?.as_deref(), Some("gold"));
/// assert_eq!(plans.tenant("globex")?.get("current").await?, None);
/// # Ok(()) }
/// ```
pub struct SubCache<V> {
    pub(crate) typed: Arc<Typed<V>>,
    pub(crate) tenant: Option<Tenant>,
}

pub(crate) struct Typed<V> {
    pub(crate) plane: Plane,
    pub(crate) codec: Box<dyn Codec<V>>,
    pub(crate) near: Option<Near<V>>,
}

/// The part of a plane that deals only in bytes, so that it is compiled once.
pub(crate) struct Plane {
    pub(crate) client: Arc<Shared>,
    pub(crate) family: Family,
    pub(crate) settings: Settings,
    pub(crate) digests_keys: bool,
    pub(crate) shape: Shape,
    pub(crate) ties: TieMemo,
    pub(crate) counters: Counters,
    #[cfg(feature = "metrics")]
    pub(crate) labels: crate::stats::facade::Labels,
}

impl<V> SubCache<V> {
    pub(crate) fn new(
        client: Arc<Shared>,
        family: Family,
        Options { settings, codec, near }: Options<V>,
    ) -> Result<Self, Error>
    where
        V: 'static,
    {
        settings.validate()?;
        if near.is_some() {
            client.changes.start_tracking();
        }
        let plane = Plane {
            #[cfg(feature = "metrics")]
            labels: crate::stats::facade::Labels::new(
                client.dispatcher.store.name(),
                family.as_str(),
            ),
            digests_keys: settings.digest_keys.unwrap_or(family == Family::IDN),
            shape: Shape::new(codec.name(), settings.schema),
            ties: TieMemo::default(),
            counters: Counters::default(),
            client,
            family,
            settings,
        };
        Ok(Self { typed: Arc::new(Typed { plane, codec, near }), tenant: None })
    }

    #[inline]
    pub(crate) fn plane(&self) -> &Plane {
        &self.typed.plane
    }

    /// This plane, narrowed to a tenant in place of any that it had. It does no I/O.
    pub fn tenant(&self, tenant: &str) -> Result<Self, Error> {
        Ok(Self { typed: self.typed.clone(), tenant: Some(Tenant::new(tenant)?) })
    }

    /// The client that made this plane, which clears, purges and counts any scope.
    pub fn client(&self) -> Client {
        Client(self.plane().client.clone())
    }

    /// This plane's family, or its tenant in that family.
    pub fn scope(&self) -> Scope<'_> {
        Scope::of(Some(&self.plane().family), self.tenant.as_ref())
    }

    /// Invalidates every entry in this plane's [`scope`](Self::scope), in O(1).
    pub async fn clear(&self) -> Result<(), Error> {
        self.plane().observe("clear", self.plane().client.clear(self.scope())).await
    }

    /// [`Client::purge`] of this plane's scope.
    pub async fn purge(&self) -> Result<u64, Error> {
        self.client().purge(self.scope()).await
    }

    /// [`Client::size`] of this plane's scope.
    pub async fn size(&self) -> Result<u64, Error> {
        self.client().size(self.scope()).await
    }

    /// Whether every server answers a read.
    pub async fn available(&self) -> bool {
        self.client().available().await
    }

    /// Hits, misses and errors so far.
    pub fn stats(&self) -> Stats {
        self.plane().stats()
    }
}

impl<V> Clone for SubCache<V> {
    fn clone(&self) -> Self {
        Self { typed: self.typed.clone(), tenant: self.tenant.clone() }
    }
}

impl<V> fmt::Debug for SubCache<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubCache")
            .field("keyspace", &self.plane().client.keyspace)
            .field("scope", &self.scope())
            .finish_non_exhaustive()
    }
}
