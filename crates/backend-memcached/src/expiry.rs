//! TTLs as memcached's expiry times.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// memcached takes anything greater for a Unix time.
const LONGEST_RELATIVE: u64 = 30 * 86_400;
pub(crate) const NEVER: u32 = 0;

/// Whole seconds, and one more because items expire up to a second early.
pub(crate) fn seconds(ttl: Duration) -> u64 {
    ttl.as_secs().saturating_add(1 + u64::from(ttl.subsec_nanos() > 0))
}

/// An expiry that is not before `ttl` from now. Past 2038 that is never: an entry carries its
/// own deadline.
pub(crate) fn expiry(ttl: Option<Duration>) -> u32 {
    let Some(seconds) = ttl.map(seconds) else { return NEVER };
    let start = match seconds {
        ..=LONGEST_RELATIVE => 0,
        _ => SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() + 1,
    };
    i32::try_from(start.saturating_add(seconds)).map_or(NEVER, i32::unsigned_abs)
}
