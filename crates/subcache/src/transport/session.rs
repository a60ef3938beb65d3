//! What a barrier confirms: the copies that were read in its session, and not withdrawn since.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::RwLock;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::trust::Era;
use crate::store::{Response, Shard};

/// One server's stream of reports, in one era, about one set of data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Session(pub(crate) NonZeroU64);

impl Session {
    /// That of a barrier's response. Its first read may be a witness: a key with a random value,
    /// which tells when the server has swapped its data without a report.
    pub(super) fn of(
        shard: Shard,
        response: &Response,
        era: Era,
        has_witness: bool,
    ) -> Option<Self> {
        let stream = xxh3_64_with_seed(&response.tracking()?.0.to_le_bytes(), era.salt);
        // Any two empty databases look alike.
        let witness = if has_witness { response.values.first()?.as_deref()? } else { &[] };
        NonZeroU64::new(xxh3_64_with_seed(witness, stream) << 8 | u64::from(shard.0)).map(Self)
    }

    #[inline]
    pub(crate) fn shard(self) -> Shard {
        Shard(self.0.get() as u8)
    }
}

/// The latest barrier that one server has answered.
#[derive(Default)]
pub(super) struct LastBarrier {
    /// With the time at which it was sent.
    answered: RwLock<Option<(Session, Instant)>>,
    is_renewing: AtomicBool,
}

impl LastBarrier {
    pub(super) fn record(&self, session: Session, sent: Instant) {
        let mut answered = self.answered.write();
        if answered.is_none_or(|(_, last)| last <= sent) {
            *answered = Some((session, sent));
        }
        self.is_renewing.store(false, Relaxed);
    }

    /// When it was sent, if that was in `session` and less than `life` ago, and whether the caller
    /// should send the next.
    #[inline]
    pub(super) fn within(
        &self,
        session: Session,
        life: Duration,
        now: Instant,
    ) -> Option<(Instant, bool)> {
        let (_, sent) = self.answered.read().filter(|(last, _)| *last == session)?;
        let age = now.saturating_duration_since(sent);
        let should_renew = || {
            age >= life / 2
                && !self.is_renewing.load(Relaxed)
                && !self.is_renewing.swap(true, Relaxed)
        };
        (age < life).then(|| (sent, should_renew()))
    }
}
