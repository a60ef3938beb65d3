use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::clock::Moment;
use crate::read::Slot;
use crate::{Error, Key, Miss, SubCache};

/// What a read of one key finds in the store, and why.
#[non_exhaustive]
pub struct Explanation<V> {
    /// The entry's physical key.
    pub key: String,
    /// The value, or why there is none.
    pub outcome: Result<V, Miss>,
    /// The key of the fence that made the entry a miss.
    pub failed_fence: Option<String>,
    /// Whether that fence is gone, rather than changed.
    pub fence_is_missing: bool,
    /// The stored entry's deadline, if it has one.
    pub deadline: Option<SystemTime>,
    /// The stored entry's schema version.
    pub schema: Option<u16>,
    /// The keys of the subjects and groups that the stored entry is tied to.
    pub ties: Vec<String>,
}

impl<V> fmt::Debug for Explanation<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Explanation")
            .field("miss", &self.outcome.as_ref().err())
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}

impl<V: 'static> SubCache<V> {
    /// Reads a key from the store, past any near cache, and says what decided the result.
    pub async fn explain<'k>(&self, key: impl Into<Key<'k>>) -> Result<Explanation<V>, Error> {
        let plane = self.plane();
        let target = plane.target(self.tenant.as_ref(), &key.into())?;
        let mut reading = plane.read(&target).await?;
        let value = self.typed.decode(&mut reading);
        let ties = Slot::parse(reading.slot(), &target).ties();
        let ties = ties.map(|(name, _)| plane.client.tie_key(name)).collect();
        let verdict = reading.verdict;
        let deadline = verdict.header.map(|header| header.deadline).filter(|d| *d != Moment::NEVER);
        Ok(Explanation {
            key: target.entry().into(),
            outcome: value.ok_or(verdict.miss.unwrap_or(Miss::Absent)),
            fence_is_missing: verdict.failed_fence.as_ref().is_some_and(|fence| fence.is_missing),
            failed_fence: verdict.failed_fence.map(|fence| fence.key),
            deadline: deadline.map(|deadline| UNIX_EPOCH + Duration::from_millis(deadline.0)),
            schema: verdict.header.map(|header| header.shape.schema),
            ties,
        })
    }
}
