//! How a server tells a client that keys which it has read have changed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Hears of changes to [tracked](super::Request::tracked) keys. Its methods do not block.
///
/// A store calls it before it completes any later request of the same [`Tracking`]. It may also
/// be told of keys that have not changed, or that are another client's.
pub trait Listener: Send + Sync + 'static {
    /// The key has changed, or is no longer tracked.
    fn changed(&self, key: &[u8]);

    /// Any key may have changed.
    fn flushed(&self);
}

/// One unbroken stream of a server's reports, such as a connection's. A stream that may have
/// missed a change must be replaced with a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracking(pub(crate) u64);

impl Tracking {
    /// One that differs from every other in this process.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}
