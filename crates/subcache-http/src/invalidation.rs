//! Invalidating a path after a write, however the write ends.

use std::sync::Arc;
use std::time::Duration;

use subcache::{Error, Group};
use tokio::time::sleep;

use crate::layer::Shared;

const RETRY_PAUSES: [Duration; 5] = [
    Duration::from_millis(100),
    Duration::from_millis(400),
    Duration::from_secs(2),
    Duration::from_secs(8),
    Duration::from_secs(20),
];
/// How long a dropped write is given to take effect before its path is invalidated again.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// A write's path could not be invalidated, so its old responses may still be served.
#[derive(Debug)]
#[non_exhaustive]
pub struct InvalidationFailure<'a> {
    /// Why.
    pub error: &'a Error,
    /// Whether it will be tried again. If not, the responses live until they expire.
    pub will_retry: bool,
}

/// A write under way. If it is dropped, its path is invalidated in the background.
pub(crate) struct PendingWrite {
    shared: Arc<Shared>,
    path: Option<Group>,
}

impl PendingWrite {
    pub(crate) fn new(shared: Arc<Shared>, path: Option<Group>) -> Self {
        Self { shared, path }
    }

    pub(crate) fn changed_nothing(mut self) {
        self.path = None;
    }

    /// Returns whether the path was invalidated. If not, retries go on in the background.
    pub(crate) async fn invalidate(mut self) -> bool {
        let Some(path) = self.path.clone() else { return true };
        let is_invalidated = self.shared.invalidate_or_retry(path).await;
        self.path = None;
        is_invalidated
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        if let (Some(path), Ok(runtime)) = (self.path.take(), tokio::runtime::Handle::try_current())
        {
            let shared = self.shared.clone();
            runtime.spawn(async move {
                for pause in [Duration::ZERO, SETTLING_TIME] {
                    sleep(pause).await;
                    shared.invalidate_or_retry(path.clone()).await;
                }
            });
        }
    }
}

impl Shared {
    async fn invalidate_or_retry(self: &Arc<Self>, path: Group) -> bool {
        let Err(error) = self.plane.invalidate_group(&path).await else { return true };
        let permit = self.retries.clone().try_acquire_owned();
        self.report(&error, permit.is_ok());
        if let Ok(permit) = permit {
            let shared = self.clone();
            tokio::spawn(async move {
                let _permit = permit;
                for (pause, tries) in RETRY_PAUSES.into_iter().zip(1..) {
                    sleep(pause).await;
                    match shared.plane.invalidate_group(&path).await {
                        Ok(()) => return,
                        Err(error) => shared.report(&error, tries < RETRY_PAUSES.len()),
                    }
                }
            });
        }
        false
    }

    fn report(&self, error: &Error, will_retry: bool) {
        tracing::error!(%error, will_retry, "a written path was not invalidated");
        if let Some(report) = &self.on_invalidation_failure {
            report(InvalidationFailure { error, will_retry });
        }
    }
}
