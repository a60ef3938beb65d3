//! What a store is asked, and what it answers.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::{History, Keys, Tracking};
use crate::error::{Error, ErrorKind};

/// The merged work of concurrent calls.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// Keys to read.
    pub reads: Keys,
    /// Everything else.
    pub writes: Vec<Write>,
    /// The writes are invalidations, or the small records that protect them. A replicated store
    /// should make them hard to lose, and a full one should run them if it can.
    pub durable: bool,
    /// Every write must run before any read. Only for a store that
    /// [says that it can](super::Store::can_read_last).
    pub reads_last: bool,
    /// The positions of the reads whose next change the store should report. Only for a store
    /// that has [listeners](super::Store::listen), and never with writes.
    ///
    /// If it is `Some`, the request is a barrier: it goes to its shard even if it has no keys, and
    /// its response [names the stream](Response::tracked_by) of reports that it has caught up with.
    /// Its first read runs no later than any that is tracked.
    pub tracked: Option<Vec<u32>>,
}

impl Request {
    /// A request that only reads.
    pub fn reading(keys: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self { reads: keys.into_iter().collect(), ..Self::default() }
    }

    /// A request that only writes.
    pub fn writing(writes: impl IntoIterator<Item = Write>) -> Self {
        Self { writes: writes.into_iter().collect(), ..Self::default() }
    }

    /// Whether running the request twice is harmless.
    pub fn is_repeatable(&self) -> bool {
        self.writes.iter().all(|write| matches!(write.action, Action::Delete | Action::Peek))
    }
}

/// The results of a [`Request`], in its order.
#[derive(Default, derive_more::Debug)]
#[non_exhaustive]
#[debug("Response {{ .. }}")]
pub struct Response {
    /// One for each read. A key that holds something other than bytes is absent.
    pub values: Vec<Option<Bytes>>,
    /// One for each write. A write that certainly did not run is [`Refused`](crate::ErrorKind).
    pub outcomes: Vec<Result<Outcome, Error>>,
    histories: SmallVec<[History; 2]>,
    tracking: Option<Tracking>,
}

impl Response {
    /// The results of a request's reads and of its writes.
    pub fn new(values: Vec<Option<Bytes>>, outcomes: Vec<Result<Outcome, Error>>) -> Self {
        Self { values, outcomes, histories: SmallVec::new(), tracking: None }
    }

    /// Notes the history of a server that gave any of the results.
    pub fn answered_by(&mut self, history: History) {
        if !self.histories.contains(&history) {
            self.histories.push(history);
        }
    }

    /// Who answered. Empty for a store that cannot go back in time.
    pub fn histories(&self) -> &[History] {
        &self.histories
    }

    /// Notes that one stream answered the whole of a [barrier](Request::tracked). It has reported
    /// every change made before the request, and will report the next to each tracked key.
    pub fn tracked_by(&mut self, tracking: Tracking) {
        self.tracking = Some(tracking);
    }

    /// That stream, or `None` if nothing may be kept.
    pub fn tracking(&self) -> Option<Tracking> {
        self.tracking
    }
}

/// An atomic action on one key.
#[derive(Clone, derive_more::Debug)]
#[non_exhaustive]
#[debug("{}", action.name())]
pub struct Write {
    /// The key.
    pub key: String,
    /// What to do with it.
    pub action: Action,
}

/// What a [`Write`] does. A TTL is the least time that the key must live; `None` is for ever.
///
/// A store answers an action that it does not know with [`unsupported`](Self::unsupported).
#[derive(Clone)]
#[non_exhaustive]
pub enum Action {
    /// Stores a value. Answers `Applied`.
    Set {
        /// The value.
        value: Bytes,
        /// Its life.
        ttl: Option<Duration>,
    },
    /// Stores or removes a value if the key is as expected. Answers `Applied` or `Skipped`.
    Swap {
        /// The [`head`] of what the key must hold.
        expected: Bytes,
        /// The new value, or `None` to remove the key.
        value: Option<Bytes>,
        /// Its life.
        ttl: Option<Duration>,
    },
    /// Removes a key, even on a full server. Answers `Applied`, or `Skipped` if it was absent.
    Delete,
    /// Creates a key if it is absent, and lengthens but never shortens its life.
    /// Answers with the key's `Value`.
    Keep {
        /// The value of a key that is created.
        initial: Bytes,
        /// The least life that the key is left with.
        ttl: Option<Duration>,
    },
    /// Adds 1 to a decimal number below 2^63, keeping its TTL. Answers with the new `Value`, or
    /// `Skipped` if the key is absent or holds anything else.
    Increment,
    /// Reads a key and its life. Answers `Expiring`, or `Skipped` if it is absent or permanent.
    Peek,
}

impl Action {
    /// The action's name.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Set { .. } => "set",
            Self::Swap { .. } => "swap",
            Self::Delete => "delete",
            Self::Keep { .. } => "keep",
            Self::Increment => "increment",
            Self::Peek => "peek",
        }
    }

    /// The outcome of this action on a store that lacks it.
    pub fn unsupported(&self) -> Error {
        Error::new(ErrorKind::Unsupported, format!("the store cannot {}", self.name()))
    }

    /// This action, applied to `key`.
    pub fn on(self, key: impl Into<String>) -> Write {
        Write { key: key.into(), action: self }
    }
}

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How many leading bytes a [`Action::Swap`] compares.
pub const HEAD_BYTES: usize = 32;

/// The part of a value that a swap compares. That of an absent key is empty.
pub fn head(value: Option<&[u8]>) -> &[u8] {
    value.map_or(&[], |value| &value[..value.len().min(HEAD_BYTES)])
}

/// What a [`Write`] did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The key was changed.
    Applied,
    /// The key did not meet the action's condition.
    Skipped,
    /// The key holds this now.
    Value(Bytes),
    /// The key holds this, and has at least that long left.
    Expiring(Bytes, Duration),
}
