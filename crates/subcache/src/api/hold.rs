//! Holds: the safe way to write to the database behind the cache.

use std::sync::Arc;
use std::time::Duration;

use keyspace_core::Scope;

use super::{Group, Key, Subject};
use crate::error::{CommitError, Error};
use crate::fences::{FenceId, Fences, Invalidation, PlacedHold};

const LONGEST_HOLD: Duration = Duration::from_secs(24 * 3600);

/// Something whose keys a [`Hold`] can name: a [`SubCache`](crate::SubCache).
pub trait Keyed {
    /// Its type of key.
    type Key;

    /// The key in the store.
    #[doc(hidden)]
    fn stored_key(&self, key: &Key<'_>) -> Result<String, Error>;
}

/// What a commit will change. Made by [`Client::hold`](crate::Client::hold).
///
/// A name that is refused is reported by [`commit`](Self::commit) or [`place`](Self::place).
#[must_use = "nothing is held until `commit` or `place` is awaited"]
#[derive(derive_more::Debug)]
#[debug("Hold {{ deadline: {deadline:?}, .. }}")]
pub struct Hold {
    fences: Arc<Fences>,
    targets: Result<Vec<Invalidation>, Error>,
    deadline: Duration,
    hold_off: Duration,
}

impl Hold {
    pub(super) fn new(fences: Arc<Fences>, deadline: Duration) -> Self {
        Self { fences, targets: Ok(Vec::new()), deadline, hold_off: Duration::ZERO }
    }

    fn with(mut self, target: Result<Invalidation, Error>) -> Self {
        self.targets = self.targets.and_then(|mut targets| {
            targets.push(target?);
            Ok(targets)
        });
        self
    }

    fn with_fence(self, fence: &FenceId<'_>) -> Self {
        let checked = fence.check(&self.fences.keyspace);
        self.with(checked.map(|()| Invalidation::fence(fence)))
    }

    /// Adds one entry of a plane in this keyspace.
    pub fn key<'k, P: Keyed>(self, plane: &P, key: impl Into<Key<'k, P::Key>>) -> Self {
        let prefix = self.fences.keyspace.prefix(Scope::All);
        self.with(plane.stored_key(&Key::checked(key)).and_then(
            |key| match key.starts_with(&prefix) {
                true => Ok(Invalidation::key(&key)),
                false => Err(Error::invalid("the plane belongs to another keyspace")),
            },
        ))
    }

    /// Adds every entry that is tagged with a subject.
    pub fn subject(self, subject: &Subject) -> Self {
        self.with_fence(&subject.fence)
    }

    /// Adds every entry that is tagged with a group.
    pub fn group(self, group: &Group) -> Self {
        self.with_fence(&group.fence)
    }

    /// Adds every entry in a scope.
    pub fn scope(self, scope: Scope<'_>) -> Self {
        let fence = FenceId::scope(&self.fences.keyspace, scope);
        self.with_fence(&fence)
    }

    /// Stores no load that begins within `lag` after the commit, for loaders that read a replica.
    pub fn hold_off(self, lag: Duration) -> Self {
        Self { hold_off: lag, ..self }
    }

    /// Places the hold, runs the commit, and invalidates.
    ///
    /// From the moment that the commit takes effect, no read returns what it replaced, even if
    /// this call is cancelled or its process dies. If the hold cannot be placed, `commit` is
    /// handed back without having been polled. If only the last invalidation fails, the commit's
    /// result is still returned: the hold stays, and the invalidation is retried.
    pub async fn commit<T, E, F>(self, commit: F) -> Result<T, CommitError<F, E>>
    where
        F: IntoFuture<Output = Result<T, E>>,
    {
        let guard = match self.place().await {
            Ok(guard) => guard,
            Err(error) => return Err(CommitError::NotHeld { error, commit }),
        };
        let result = commit.await;
        // A commit that reports an error may still go through, as after a lost connection.
        if let Err(error) = guard.0.end(result.is_ok()).await {
            tracing::warn!(%error, "a commit's invalidation failed, so its hold stays");
        }
        result.map_err(CommitError::Failed)
    }

    /// Places the hold and invalidates, for a commit that is not one future.
    pub async fn place(self) -> Result<HoldGuard, Error> {
        if self.deadline.is_zero() || self.deadline.max(self.hold_off) > LONGEST_HOLD {
            let message =
                "a hold's deadline must be above zero, and it and its hold-off at most a day";
            return Err(Error::invalid(message));
        }
        PlacedHold::place(self.fences, self.targets?, (self.deadline, self.hold_off))
            .await
            .map(HoldGuard)
    }
}

/// A hold that is in place, and is renewed for as long as this lives.
///
/// Dropping it invalidates again in the background, and leaves the hold to its deadline.
#[must_use = "call `release` once the commit has finished"]
#[derive(derive_more::Debug)]
#[debug("HoldGuard {{ .. }}")]
pub struct HoldGuard(PlacedHold);

impl HoldGuard {
    /// Invalidates again and lifts the hold. Call it only once the commit is known to be over.
    ///
    /// After an error the hold stays until its deadline, and the invalidation is retried.
    pub async fn release(self) -> Result<(), Error> {
        self.0.end(true).await
    }
}
