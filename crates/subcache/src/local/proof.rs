//! Why a copy is valid: every key that its read checked still shows what it did.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use crate::fences::{Observation, Watch, Watches};
use crate::transport::Session;

pub(super) struct Proof {
    /// The watches' version when it last held, which spares most hits a look at each.
    held_at: AtomicU64,
    /// Each needs a barrier. Empty if some key is not tracked.
    sessions: SmallVec<[Session; 2]>,
    keys: Box<[(Arc<Watch>, u64)]>,
}

impl Proof {
    pub(super) fn new(keys: impl IntoIterator<Item = (Arc<Watch>, Observation)>) -> Self {
        let (mut sessions, mut is_tracked) = (SmallVec::new(), true);
        let keys = keys.into_iter().map(|(watch, found)| {
            is_tracked &= found.session.is_some();
            sessions.extend(found.session.filter(|session| !sessions.contains(session)));
            (watch, found.digest())
        });
        let keys = keys.collect();
        sessions.retain(|_| is_tracked);
        Self { held_at: u64::MAX.into(), sessions, keys }
    }

    #[inline]
    pub(super) fn sessions(&self) -> &[Session] {
        &self.sessions
    }

    /// Makes it one that no barrier can confirm.
    pub(super) fn forget_sessions(&mut self) {
        self.sessions.clear();
    }

    /// A fence that is reported because its life was extended, and is read again, mends it.
    #[inline]
    pub(super) fn holds(&self, watches: &Watches) -> bool {
        let version = watches.version();
        self.held_at.load(Relaxed) == version || {
            let holds = self.keys.iter().all(|(watch, digest)| watch.shows(*digest));
            if holds {
                self.held_at.store(version, Relaxed);
            }
            holds
        }
    }

    /// The first copy to rest on a watch pays for it.
    pub(super) fn bytes(&self) -> usize {
        let own = self.keys.iter().filter(|(watch, _)| Arc::strong_count(watch) <= 2);
        size_of_val(&*self.keys) + own.count() * Watch::BYTES
    }
}
