//! Fences: the counters in the store that entries are stamped with.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use quick_cache::sync::Cache;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use crate::client::Shared;
use crate::clock::Moment;
use crate::dispatch::{Answer, Kind};
use crate::store::{Action, Outcome, Write};
use crate::{Error, ErrorKind};

/// Counters have 19 digits, so that nothing else passes for one, and stay far below 2^63.
const SEEDS: Range<u64> = 1_000_000_000_000_000_000..9_000_000_000_000_000_000;
const MOST_BUMPS: u64 = 100_000_000_000_000_000;
const REMEMBERED_FENCES: usize = 50_000;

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

/// How long a fence must live to outlast an entry. `None` is for ever.
#[derive(Clone, Copy)]
pub(crate) struct Life {
    needed: Option<Duration>,
    /// More than is needed, so that few writes have to extend it.
    pub(crate) granted: Option<Duration>,
}

impl Life {
    /// For an entry that is written up to `delay` from now and then kept for `retention`.
    pub(crate) fn outlasting(retention: Option<Duration>, delay: Duration) -> Self {
        let needed = retention.map(|retention| retention.saturating_add(delay));
        let granted = needed.map(|needed| {
            let twice = needed.saturating_mul(2);
            let rounded = twice.as_secs().saturating_add(u64::from(twice.subsec_nanos() > 0));
            Duration::from_secs(rounded.max(1))
        });
        Self { needed, granted }
    }
}

/// The value that each fence had when this client last extended it, and until when.
/// It only saves requests: the store confirms every stamp.
#[derive(Default)]
pub(crate) struct FenceMemo(OnceLock<Cache<u64, (Stamp, Moment)>>);

impl FenceMemo {
    /// The fence's last value, if with that value it is sure to live long enough.
    pub(crate) fn recall(&self, fence: &str, life: Life, now: Moment) -> Option<Stamp> {
        let (stamp, until) = self.0.get()?.get(&xxh3_64(fence.as_bytes()))?;
        (until >= now.after(life.needed)).then_some(stamp)
    }

    fn remember(&self, fence: &str, stamp: Stamp, until: Moment) {
        let memo = self.0.get_or_init(|| Cache::new(REMEMBERED_FENCES));
        memo.insert(xxh3_64(fence.as_bytes()), (stamp, until));
    }
}

impl Shared {
    pub(crate) fn seed(&self, now: Moment) -> u64 {
        SEEDS.start + self.random.next(now) % (SEEDS.end - SEEDS.start)
    }

    /// The write that creates a missing fence with a fresh seed, and extends an existing one.
    pub(crate) fn keep(&self, fence: &str, life: Life, now: Moment) -> Write {
        Action::Keep { initial: self.seed(now).to_string().into(), ttl: life.granted }.on(fence)
    }

    /// Reads or creates each fence, and makes it outlast `life`.
    pub(crate) async fn stamps(&self, fences: &[&str], life: Life) -> Result<Stamps, Error> {
        let now = self.now();
        let keeps = fences.iter().map(|fence| self.keep(fence, life, now)).collect();
        let answer = self.dispatcher.write(Kind::Write, keeps).answer().await;
        self.kept_stamps(&answer, fences, life, now).await
    }

    /// The stamps in an answer whose first writes kept `fences`, at `now`.
    pub(crate) async fn kept_stamps(
        &self,
        answer: &Answer,
        fences: &[&str],
        life: Life,
        now: Moment,
    ) -> Result<Stamps, Error> {
        let mut stamps = Stamps::new();
        for (index, fence) in fences.iter().enumerate() {
            let stamp = match kept_counter(answer.outcome(index)?) {
                Some((_, stamp)) => stamp,
                None => Box::pin(self.repair(fence, life)).await?.1,
            };
            self.fences.remember(fence, stamp, now.after(life.granted));
            stamps.push(stamp);
        }
        Ok(stamps)
    }

    /// Replaces a fence that holds junk. Deleting a fence is always safe.
    pub(crate) async fn repair(&self, fence: &str, life: Life) -> Result<(u64, Stamp), Error> {
        self.dispatcher.write_one(Kind::Write, Action::Delete.on(fence)).await?;
        let kept =
            self.dispatcher.write_one(Kind::Write, self.keep(fence, life, self.now())).await?;
        kept_counter(&kept).ok_or_else(|| {
            Error::new(ErrorKind::Refused, "something else keeps overwriting one of the fences")
        })
    }
}

pub(crate) fn kept_counter(outcome: &Outcome) -> Option<(u64, Stamp)> {
    match outcome {
        Outcome::Value(value) => Some((parse_counter(value)?, Stamp::of(value))),
        _ => None,
    }
}
