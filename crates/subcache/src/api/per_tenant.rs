use super::{AnyKey, SubCache, ToKey};
use crate::error::Error;

/// A plane whose every entry belongs to a tenant. Made by
/// [`Client::per_tenant`](crate::Client::per_tenant). Clones are cheap.
///
/// ```
/// # use subcache::*;
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// let plans: PerTenant<u8> = client.per_tenant(Family::new("plan")?, Options::new())?;
/// plans.tenant("acme")?.set("seats", &5).await?;
/// assert_eq!(plans.tenant(&Tenant::new("globex")?)?.get("seats").await?, None);
/// # Ok(()) }
/// ```
///
/// It has no operations of its own, so no call can forget the tenant:
///
/// ```compile_fail,E0599
/// # use subcache::*;
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// let plans: PerTenant<u8> = client.per_tenant(Family::new("plan")?, Options::new())?;
/// plans.set("seats", &5).await?;
/// # Ok(()) }
/// ```
#[derive(derive_more::Debug)]
#[debug("PerTenant({_0:?})")]
pub struct PerTenant<V, K = AnyKey>(pub(super) SubCache<V, K>);

impl<V, K> PerTenant<V, K> {
    /// The plane of one tenant, given as text or as a [`&Tenant`](crate::Tenant). It does no I/O.
    pub fn tenant(&self, tenant: &str) -> Result<SubCache<V, K>, Error> {
        self.0.tenant(tenant)
    }
}

impl<V> PerTenant<V> {
    /// This plane, [taking only keys of one type](SubCache::keyed).
    pub fn keyed<K: ToKey>(self) -> Result<PerTenant<V, K>, Error> {
        self.0.keyed().map(PerTenant)
    }
}

impl<V, K> Clone for PerTenant<V, K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
