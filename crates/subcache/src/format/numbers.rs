//! Counters, their stamps, and epochs.

use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};

/// Counters have 19 digits, so that nothing else passes for one, and stay far below 2^63.
const SEEDS: Range<u64> = 1_000_000_000_000_000_000..9_000_000_000_000_000_000;
const MOST_BUMPS: u64 = 100_000_000_000_000_000;

pub(crate) fn counter_seed(random: u64) -> u64 {
    SEEDS.start + random % (SEEDS.end - SEEDS.start)
}

/// The generation that a counter stands for in an era with this salt. It stays below 2^63.
pub(crate) fn salted(counter: u64, salt: u64) -> u64 {
    let span = SEEDS.end + MOST_BUMPS - SEEDS.start;
    SEEDS.start + (counter - SEEDS.start + salt % span) % span
}

/// The number in a fence, or `None` if it holds junk.
pub(crate) fn parse_counter(value: &[u8]) -> Option<u64> {
    let number = std::str::from_utf8(value).ok()?.parse().ok()?;
    (value.len() == 19 && (SEEDS.start..SEEDS.end + MOST_BUMPS).contains(&number)).then_some(number)
}

/// A hash of a fence's value, which is quicker to get than its number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp(pub(crate) u64);

pub(crate) type Stamps = SmallVec<[Stamp; 6]>;

impl Stamp {
    /// Only the stamps of well-formed counters are ever stored, so junk matches none.
    #[inline]
    pub(crate) fn of(value: &[u8]) -> Self {
        Self(xxh3_64(value))
    }
}

/// An epoch is 20 digits of nanoseconds since 1970, so that a stray number is not taken for one.
pub(crate) fn parse_epoch(value: &[u8]) -> Option<SystemTime> {
    let digits = std::str::from_utf8(value).ok().filter(|digits| digits.len() == 20)?;
    Some(UNIX_EPOCH + Duration::from_nanos(digits.parse().ok()?))
}

pub(crate) fn format_epoch(time: SystemTime) -> Result<Bytes> {
    let nanos = u64::try_from(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos())
        .map_err(|_| Error::invalid("an epoch cannot be later than the year 2554"))?;
    Ok(format!("{nanos:020}").into())
}

#[inline]
pub(super) fn take(bytes: &mut &[u8], len: usize) -> Option<u64> {
    let mut number = [0; 8];
    number[..len].copy_from_slice(bytes.split_off(..len)?);
    Some(u64::from_le_bytes(number))
}
