use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keyspace_core::{Family, Keyspace, Scope};
use tracing::Instrument;

use super::diagnose::{diagnose, exists, ping};
use super::families::{Choice, Families};
use super::{ClientOptions, Hold, Key, Options, PerTenant, SubCache, Subject};
use crate::entries::{Purge, inventory};
use crate::error::Error;
use crate::fences::{FenceId, Fences, invalidate};
use crate::load::Flights;
use crate::local::LocalMemory;
use crate::store::{Finding, IntoStore};
use crate::transport::Transport;

/// One keyspace on one store. Clones are cheap, and their calls are merged.
#[derive(Clone, derive_more::Debug)]
#[debug("Client {{ keyspace: {:?}, store: {:?} }}", fences.keyspace, fences.transport.store())]
pub struct Client {
    pub(super) fences: Arc<Fences>,
    pub(super) flights: Arc<Flights>,
    pub(super) memory: Option<Arc<LocalMemory>>,
    pub(super) families: Arc<Families>,
}

impl Client {
    /// A client with default options. It connects when it is first used.
    pub fn new(store: impl IntoStore, keyspace: Keyspace) -> Self {
        Self::with_options(store, keyspace, ClientOptions::new())
    }

    /// A client with the given options.
    pub fn with_options(store: impl IntoStore, keyspace: Keyspace, options: ClientOptions) -> Self {
        let ClientOptions { timeout, max_queued_bytes, local_memory, fences } = options;
        // Its value is random, and no entry is valid without it.
        let witness = FenceId::scope(&keyspace, Scope::All);
        let transport =
            Transport::new(store.into_store(), timeout, max_queued_bytes, witness.key());
        let fences = Arc::new(Fences::new(transport, keyspace, fences));
        let memory = (fences.can_track && local_memory > 0)
            .then(|| LocalMemory::new(local_memory, &fences.watches));
        Self { fences, flights: Arc::default(), memory, families: Arc::default() }
    }

    /// The plane of one family. Make it once and clone it: clones share statistics and memory.
    ///
    /// It is refused if an earlier plane of the family makes its keys in another way.
    ///
    /// ```
    /// # use subcache::*;
    /// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
    /// client.plane::<u8>(Family::ROLE, Options::new())?;
    /// assert!(client.plane::<u8>(Family::ROLE, Options::new().digest_keys(true)).is_err());
    /// assert!(client.per_tenant::<u8>(Family::ROLE, Options::new()).is_err());
    /// # Ok::<_, Error>(())
    /// ```
    pub fn plane<V: 'static>(
        &self,
        family: Family,
        options: Options<V>,
    ) -> Result<SubCache<V>, Error> {
        let plane = SubCache::new(self, family.clone(), options)?;
        self.families.agree(&family, Choice::Tenancy, "plane").map(|()| plane)
    }

    /// A [plane](Self::plane) that can be used only once it is given a tenant.
    pub fn per_tenant<V: 'static>(
        &self,
        family: Family,
        options: Options<V>,
    ) -> Result<PerTenant<V>, Error> {
        let plane = SubCache::new(self, family.clone(), options)?;
        self.families.agree(&family, Choice::Tenancy, "per_tenant").map(|()| PerTenant(plane))
    }

    /// A subject that is the same in every family and tenant, such as a user. Its id is made as a
    /// key is, so use `(tenant, user)` where ids repeat between tenants.
    ///
    /// ```
    /// # use subcache::*;
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
    /// # let logins = client.plane(Family::IDN, Options::new())?;
    /// # let roles = client.plane(Family::ROLE, Options::new())?;
    /// logins.set(Key::from("token").subject(client.subject("ada")?), &1).await?;
    /// roles.set(Key::from("ada").subject(client.subject("ada")?), &2).await?;
    ///
    /// client.bump(&client.subject("ada")?).await?;
    /// assert_eq!((logins.get("token").await?, roles.get("ada").await?), (None, None));
    /// # Ok(()) }
    /// ```
    pub fn subject<'k>(&self, id: impl Into<Key<'k>>) -> Result<Subject, Error> {
        let key = id.into().with_rest(false, |id| self.keyspace().subject_key(id))?;
        Ok(Subject { fence: FenceId::from_key(&key).into_owned(), ttl: None })
    }

    /// Invalidates every entry that is tagged with the subject, and ends its generation.
    pub async fn bump(&self, subject: &Subject) -> Result<(), Error> {
        let span = tracing::debug_span!("subcache", operation = "bump");
        invalidate::fence(&self.fences, &subject.fence).instrument(span).await
    }

    /// The keyspace that all of this client's keys lie in.
    pub fn keyspace(&self) -> &Keyspace {
        &self.fences.keyspace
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
        let (fence, span) = (
            FenceId::scope(self.keyspace(), scope),
            tracing::debug_span!("subcache", operation = "clear"),
        );
        invalidate::fence(&self.fences, &fence).instrument(span).await
    }

    /// Begins a [`Hold`] for a database commit that ends within `deadline`, one way or the other.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use subcache::*;
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
    /// # let roles = client.plane(Family::ROLE, Options::new())?;
    /// roles.set("ada", &["admin".to_owned()]).await?;
    ///
    /// let demote = async { Ok::<_, Error>(()) }; // Your transaction's commit.
    /// let hold = client.hold(Duration::from_secs(10)).key(&roles, "ada");
    /// hold.commit(demote).await.map_err(CommitError::flatten)?;
    /// assert_eq!(roles.get("ada").await?, None);
    /// # Ok(()) }
    /// ```
    pub fn hold(&self, deadline: Duration) -> Hold {
        Hold::new(self.fences.clone(), deadline)
    }

    /// Waits up to `limit` for failed and dropped invalidations to land, and returns how many
    /// have not. Call it last before the process exits, which would lose them.
    pub async fn shutdown(&self, limit: Duration) -> usize {
        invalidate::drain(&self.fences, limit).await
    }

    /// [Clears](Self::clear) a scope, then deletes its entries and returns their number.
    ///
    /// Counters and epochs stay. If the clear succeeded, it holds even when deleting fails.
    pub async fn purge(&self, scope: Scope<'_>) -> Result<u64, Error> {
        self.purge_with(scope, Purge::default()).await
    }

    /// [`purge`](Self::purge), as a dry run or with progress.
    pub async fn purge_with(&self, scope: Scope<'_>, purge: Purge<'_>) -> Result<u64, Error> {
        if purge.dry_run {
            return inventory::sweep(&self.fences, scope, purge).await;
        }
        self.clear(scope).await?;
        inventory::sweep(&self.fences, scope, purge).await.map_err(|cause| {
            Error::caused_by(cause.kind(), "the scope is cleared, but not fully deleted", cause)
        })
    }

    /// The number of entries stored in a scope, including invalidated ones that have not yet
    /// expired or been purged.
    pub async fn size(&self, scope: Scope<'_>) -> Result<u64, Error> {
        self.purge_with(scope, Purge { dry_run: true, progress: None }).await
    }

    /// The [`size`](Self::size) of the keyspace, by family and tenant.
    ///
    /// A name that the store had to digest appears as `{<digest>}`.
    pub async fn census(&self) -> Result<BTreeMap<(String, Option<String>), u64>, Error> {
        inventory::census(&self.fences).await
    }

    /// Whether a scope has been written to since it was last cleared, and recently enough that it
    /// may have a valid entry. It takes one read, and lets a tool notice a mistyped name.
    pub async fn is_in_use(&self, scope: Scope<'_>) -> Result<bool, Error> {
        exists(&self.fences, &FenceId::scope(self.keyspace(), scope)).await
    }

    /// The same for a subject: whether it has a counter.
    pub async fn is_subject_in_use(&self, subject: &Subject) -> Result<bool, Error> {
        subject.fence.check(self.keyspace())?;
        exists(&self.fences, &subject.fence).await
    }

    /// Whether every server answers a read.
    pub async fn available(&self) -> bool {
        ping(&self.fences).await.is_ok()
    }

    /// Reports on each server, tries every command that the cache needs on a scratch key, and
    /// names the other keyspaces that it finds.
    pub async fn diagnose(&self) -> Vec<Finding> {
        diagnose(&self.fences).await
    }
}
