//! `take` and `touch`, of typed values.

use keyspace_core::Tenant;

use super::Key;
use super::plane::Plane;
use crate::entries::amend;
use crate::error::Result;
use crate::load::Tracker;
use crate::stats::{Event, Miss, NotStored};

pub(super) async fn take<V: 'static>(
    plane: &Plane<V>,
    tenant: Option<&Tenant>,
    key: Key<'_>,
) -> Result<Option<V>> {
    // Nothing that is left in the store could vouch for what a loader makes of the value.
    Tracker::current().inspect(|tracker| tracker.spoil(NotStored::InnerNotStored));
    let target = plane.target(plane.entry_key(tenant, &key)?, tenant, &key)?;
    let take = amend::take(&plane.loader.entries, &target, |found| plane.decode(&target, found));
    let (value, lookup) = take.await?;
    plane.loader.meter.count(match value {
        Some(_) => Event::Hit,
        None => Event::Miss(lookup.status.miss.unwrap_or(Miss::Absent)),
    });
    Ok(value)
}

pub(super) async fn touch<V: 'static>(
    plane: &Plane<V>,
    tenant: Option<&Tenant>,
    key: Key<'_>,
) -> Result<bool> {
    let entries = &plane.loader.entries;
    let target = plane.target(plane.entry_key(tenant, &key)?, tenant, &key)?;
    let record =
        amend::touch(entries, &target, |found| plane.decode(&target, found).is_some()).await;
    match (Tracker::current(), &record) {
        (Some(tracker), Ok(Some(record))) => tracker.hit(&entries.fences, &target, record),
        (Some(tracker), _) => tracker.spoil(NotStored::InnerNotStored),
        (None, _) => {}
    }
    Ok(record?.is_some())
}
