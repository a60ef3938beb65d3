//! Tenants that a loader learns of.
//!
//! A clear does not delete churn, so such a tenant's fence counts only with a value that it is
//! known to have had before the load. No fence returns to a value, so it was not cleared meanwhile.

use std::sync::OnceLock;

use keyspace_core::{Scope, Tenant};
use quick_cache::sync::Cache;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::entries::{Entries, Target};
use crate::fences::FenceId;
use crate::format::Stamp;
use crate::transport::Era;

const REMEMBERED_FENCES: usize = 200_000;

/// The fences that an entry would have under the tenant's key, less those that it has anyway.
pub(super) fn fences_of(
    entries: &Entries,
    target: &Target,
    tenant: &Tenant,
) -> impl Iterator<Item = FenceId<'static>> {
    let stripes = entries.fences.transport.stripes();
    let stripe = stripes.map_or("", |stripes| stripes.suffix(stripes.of(target.entry())));
    let fences =
        [Scope::Tenant(tenant), Scope::FamilyTenant(&entries.family, tenant)].map(|scope| {
            let key = [FenceId::scope(&entries.fences.keyspace, scope).key(), stripe].concat();
            FenceId::from_key(&key).into_owned()
        });
    fences.into_iter().filter(|fence| target.fences().all(|own| own != *fence))
}

/// The last stamp that each fence was found with, and a time by which it had it.
#[derive(Default)]
pub(super) struct TenantMemo(OnceLock<Cache<u64, (Stamp, Instant)>>);

impl TenantMemo {
    /// Notes a stamp that has just been read. Says whether it was also read before `began`.
    pub(super) fn confirms(
        &self,
        (fence, stamp): (&FenceId<'_>, Stamp),
        era: Era,
        began: Instant,
    ) -> bool {
        let memo = self.0.get_or_init(|| Cache::new(REMEMBERED_FENCES));
        let key = xxh3_64_with_seed(fence.key().as_bytes(), era.salt);
        let since = memo.get(&key).filter(|(known, _)| *known == stamp).map(|(_, since)| since);
        if since.is_none() {
            memo.insert(key, (stamp, Instant::now()));
        }
        since.is_some_and(|since| since < began)
    }
}
