use std::time::Duration;

use keyspace_core::Tenant;

use super::Subject;
use crate::clock::Timestamp;
use crate::error::Result;
use crate::fences::FenceId;
use crate::load::Draft;

/// A loader's value, with what the loader learned about caching it.
///
/// A loader with nothing to add returns the bare value.
#[derive(derive_more::Debug)]
#[debug("Loaded {{ ttl: {ttl:?}, .. }}")]
pub struct Loaded<V> {
    /// `None` for a key that a batch's loader left out.
    value: Option<V>,
    subjects: Vec<FenceId<'static>>,
    tenants: Vec<Tenant>,
    ttl: Option<Duration>,
    is_revalidated: bool,
}

impl<V> Loaded<V> {
    /// A value to cache as its key and plane say.
    pub fn new(value: V) -> Self {
        Self { value: Some(value), ttl: None, ..Self::absent() }
    }

    pub(super) fn absent() -> Self {
        let (subjects, tenants) = Default::default();
        Self { value: None, subjects, tenants, ttl: Some(Duration::ZERO), is_revalidated: false }
    }

    /// Tags the entry with a subject. A bump of it during the load is not missed.
    pub fn subject(mut self, subject: Subject) -> Self {
        self.subjects.push(subject.fence);
        self
    }

    /// Makes a clear of the tenant reach an entry whose key has none, even during this load.
    ///
    /// ```
    /// # use subcache::*;
    /// # #[tokio::main] async fn main() -> Result<(), Error> {
    /// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
    /// let (logins, acme) = (client.plane(Family::IDN, Options::new())?, Tenant::new("acme")?);
    /// let look_up = async || -> Result<_, Error> { Ok(Loaded::new(7).tenant(&acme)) };
    /// # let _: u8 = logins.fetch("token", look_up).await?;
    /// assert_eq!(logins.fetch("token", look_up).await?, 7);
    /// # assert_eq!(logins.get("token").await?, Some(7));
    ///
    /// client.clear(Scope::Tenant(&acme)).await?;
    /// assert_eq!(logins.get("token").await?, None);
    /// # Ok(()) }
    /// ```
    pub fn tenant(mut self, tenant: &Tenant) -> Self {
        self.tenants.push(tenant.clone());
        self
    }

    /// A TTL for this entry, cut to that of its key and plane.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Returns the value without storing it.
    pub fn uncached(self) -> Self {
        self.ttl(Duration::ZERO)
    }

    /// Says that the value was made from the one that
    /// [`get_or_reload`](crate::SubCache::get_or_reload) passed in, and so dies with whatever that
    /// one would have died with.
    pub fn revalidated(self) -> Self {
        Self { is_revalidated: true, ..self }
    }

    pub(super) fn split(self, encode: impl FnOnce(&V) -> Result<Vec<u8>>) -> (Option<V>, Draft) {
        let payload = self.value.as_ref().map_or(Ok(Vec::new()), encode).map(Into::into);
        let is_absent = self.value.is_none();
        (
            self.value,
            Draft {
                payload,
                is_absent,
                learned: self.subjects,
                tenants: self.tenants,
                ttl: self.ttl,
                deadline: Timestamp::NEVER,
                is_revalidated: self.is_revalidated,
            },
        )
    }
}

impl<V> From<V> for Loaded<V> {
    fn from(value: V) -> Self {
        Self::new(value)
    }
}
