//! A listener that keeps what a store tells it.

use parking_lot::Mutex;

use crate::store::Listener;

/// The keys that were reported, with `None` for a flush.
#[derive(Debug, Default)]
pub struct Reports(Mutex<Vec<Option<Vec<u8>>>>);

impl Reports {
    /// Whether a change of `key` has been reported since the last call.
    pub fn take(&self, key: &str) -> bool {
        let reports = std::mem::take(&mut *self.0.lock());
        reports.iter().any(|report| report.as_deref().is_none_or(|named| named == key.as_bytes()))
    }
}

impl Listener for Reports {
    fn changed(&self, key: &[u8]) {
        self.0.lock().push(Some(key.into()));
    }

    fn flushed(&self) {
        self.0.lock().push(None);
    }
}
