//! Counters, metrics and spans. Their labels hold no key, token or tenant.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use keyspace_core::Family;
use tracing::Span;

use crate::error::{Error, ErrorKind};

/// Why a read was not a hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Miss {
    /// Nothing is stored under the key.
    Absent,
    /// A load is under way.
    Loading,
    /// The stored bytes are corrupt, or were written by other software or for another app.
    Unreadable,
    /// The fence of an enclosing scope is gone or has changed.
    Cleared,
    /// The fence of a subject or group is gone or has changed.
    Revoked,
    /// A cached value that the entry was loaded from has been replaced or invalidated.
    Dependency,
    /// The entry lacks a subject or group that the read named.
    Untied,
    /// The entry's deadline has passed.
    Expired,
    /// The value has another codec or schema version, or does not decode.
    Schema,
    /// A server has been restored or replaced, and the keyspace has not been cleared yet.
    Settling,
    /// This client is still retrying an invalidation that may cover the entry.
    Invalidating,
}

impl Miss {
    /// The reason as a lower-case label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Absent => "absent",
            Self::Loading => "loading",
            Self::Unreadable => "unreadable",
            Self::Cleared => "cleared",
            Self::Revoked => "revoked",
            Self::Dependency => "dependency",
            Self::Untied => "untied",
            Self::Expired => "expired",
            Self::Schema => "schema",
            Self::Settling => "settling",
            Self::Invalidating => "invalidating",
        }
    }
}

/// Why a loaded value was returned but not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NotStored {
    /// The loader or the key gave it no time to live.
    Declined,
    /// Its key or something that it depends on was invalidated during the load, or may have been.
    Invalidated,
    /// A writer had a hold on it.
    Held,
    /// The store was down, full or settling, or the caller stopped waiting for another's load.
    NoLease,
    /// The load outlasted the plane's `load_timeout`.
    TimedOut,
    /// It could not be encoded, was too large, or the store declined it.
    Refused,
    /// The loader read more than [`MAX_DEPENDENCIES`](crate::MAX_DEPENDENCIES) keys.
    TooManyDependencies,
    /// The loader used a value that was itself not stored, or one of its reads failed.
    InnerNotStored,
    /// The loader used a value that has expired.
    InnerStale,
    /// The loader used a foreign entry or an epoch.
    InnerForeign,
    /// The loader read through another client.
    OtherClient,
}

const REASONS: [&str; 11] = [
    "declined",
    "invalidated",
    "held",
    "no_lease",
    "timed_out",
    "refused",
    "too_many_dependencies",
    "inner_not_stored",
    "inner_stale",
    "inner_foreign",
    "other_client",
];

impl NotStored {
    /// The reason as a lower-case label.
    pub fn as_str(self) -> &'static str {
        REASONS[self as usize]
    }
}

/// What a plane, with its clones and tenants, has done in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The store's name.
    pub backend: &'static str,
    /// Reads that found a valid entry, the next four kinds included.
    pub hits: u64,
    /// Hits on a local copy that a barrier confirmed.
    pub local_hits: u64,
    /// Hits on a local copy under a read lease, with no round trip.
    pub leased_hits: u64,
    /// Reads that the near cache answered.
    pub near_hits: u64,
    /// Hits on an expired value that was being reloaded.
    pub stale_hits: u64,
    /// Reads that found no valid entry.
    pub misses: u64,
    /// Failures, including those that a load hid from its caller.
    pub errors: u64,
    /// Calls of a loader.
    pub loads: u64,
    /// Those that returned an error.
    pub load_failures: u64,
    /// Those that outlasted the `load_timeout`.
    pub load_timeouts: u64,
    /// Values served from the cache because the loader failed.
    pub fallbacks: u64,
    /// Invalidations that are being retried, by this plane's whole client.
    pub backlog: u64,
    /// Invalidations that failed while that backlog was full, and so were not retried.
    pub dropped_invalidations: u64,
    not_stored: [u64; REASONS.len()],
}

impl Stats {
    /// How many loaded values were not stored for this reason.
    pub fn not_stored(&self, reason: NotStored) -> u64 {
        self.not_stored[reason as usize]
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Hit,
    LocalHit,
    LeasedHit,
    NearHit,
    Miss(Miss),
    Error(ErrorKind),
    Load,
    Fallback,
    StaleHit,
    LoadFailure,
    LoadTimeout,
    NotStored(NotStored),
}

/// The counters, metrics and spans of one plane.
pub(crate) struct Meter {
    backend: &'static str,
    family: Family,
    /// Threads count on separate cache lines.
    lines: [Line; 8],
    /// A bit for each reason that has been logged.
    logged: AtomicU64,
    #[cfg(feature = "metrics")]
    labels: facade::Labels,
}

#[derive(Default)]
#[repr(align(128))]
struct Line([AtomicU64; 11 + REASONS.len()]);

impl Meter {
    pub(crate) fn new(backend: &'static str, family: Family) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            labels: facade::Labels::new(backend, family.as_str()),
            backend,
            family,
            lines: Default::default(),
            logged: 0.into(),
        }
    }

    #[inline]
    fn line(&self) -> &Line {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));
        &self.lines[THREAD.with(|thread| *thread) % self.lines.len()]
    }

    #[inline]
    pub(crate) fn count(&self, event: Event) {
        let counter = match event {
            Event::Hit => 0,
            Event::NearHit => 1,
            Event::Miss(miss) => {
                tracing::trace!(reason = miss.as_str(), "miss");
                2
            }
            Event::Error(kind) => {
                tracing::trace!(?kind, "error");
                3
            }
            Event::Load => 4,
            Event::Fallback => 5,
            Event::StaleHit => 6,
            Event::LoadFailure => 7,
            Event::LoadTimeout => 8,
            Event::LocalHit => 9,
            Event::LeasedHit => 10,
            Event::NotStored(reason) => 11 + reason as usize,
        };
        self.line().0[counter].fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        self.labels.count(event);
    }

    pub(crate) fn not_stored(&self, reason: NotStored, cause: Option<&Error>) {
        self.count(Event::NotStored(reason));
        self.log_not_stored(reason, cause);
    }

    /// Warns once of a reason that will come up again and again.
    pub(crate) fn log_not_stored(&self, reason: NotStored, cause: Option<&Error>) {
        use NotStored::{InnerForeign, OtherClient, Refused, TimedOut, TooManyDependencies};
        let is_lasting =
            matches!(reason, Refused | TimedOut | TooManyDependencies | InnerForeign | OtherClient);
        let is_first =
            is_lasting && self.logged.fetch_or(1 << reason as u8, Relaxed) >> reason as u8 & 1 == 0;
        let (family, reason, cause) =
            (self.family.as_str(), reason.as_str(), cause.map(tracing::field::display));
        match is_first {
            true => tracing::warn!(
                family,
                reason,
                cause,
                "a value was not cached, and those like it will never hit"
            ),
            false => tracing::debug!(family, reason, cause, "a value was not cached"),
        }
    }

    /// Counts the failure, if `result` is one.
    #[inline]
    pub(crate) fn counted<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        result.inspect_err(|error| {
            tracing::debug!(%error, "a cache operation failed");
            self.count(Event::Error(error.kind()));
        })
    }

    pub(crate) fn stats(&self, backlog: u64, dropped_invalidations: u64) -> Stats {
        let total = |counter: usize| self.lines.iter().map(|l| l.0[counter].load(Relaxed)).sum();
        let [
            hits,
            near_hits,
            misses,
            errors,
            loads,
            fallbacks,
            stale_hits,
            load_failures,
            load_timeouts,
            local_hits,
            leased_hits,
            not_stored @ ..,
        ]: [u64; 11 + REASONS.len()] = std::array::from_fn(total);
        let backend = self.backend;
        Stats {
            backend,
            hits: hits + local_hits + leased_hits + near_hits + stale_hits,
            local_hits,
            leased_hits,
            stale_hits,
            load_failures,
            load_timeouts,
            not_stored,
            near_hits,
            misses,
            errors,
            loads,
            fallbacks,
            backlog,
            dropped_invalidations,
        }
    }

    #[inline]
    pub(crate) fn span(&self, operation: &'static str) -> Span {
        tracing::debug_span!("subcache", operation, family = self.family.as_str())
    }

    /// Records the operation's latency when dropped.
    #[inline]
    pub(crate) fn time(&self, operation: &'static str) -> impl Sized + use<'_> {
        #[cfg(feature = "metrics")]
        return facade::Timer::start(&self.labels, operation);
        #[cfg(not(feature = "metrics"))]
        operation
    }

    /// Runs an operation in its span, timing it and counting its failure.
    pub(crate) async fn observe<T>(
        &self,
        operation: &'static str,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let _timer = self.time(operation);
        self.counted(tracing::Instrument::instrument(work, self.span(operation)).await)
    }
}

/// Reports a change in a backlog's length. The gauge is the sum over a process's clients.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn record_backlog(change: f64, dropped: u64) {
    #[cfg(feature = "metrics")]
    {
        metrics::gauge!("subcache_invalidation_backlog").increment(change);
        metrics::counter!("subcache_invalidations_dropped_total").increment(dropped);
    }
}

#[cfg(feature = "metrics")]
mod facade {
    use std::sync::Arc;
    use std::time::Instant;

    use metrics::{Label, counter, histogram};

    use super::Event;

    pub(crate) struct Labels([Label; 2]);

    impl Labels {
        pub(crate) fn new(backend: &'static str, family: &str) -> Self {
            Self([Label::new("backend", backend), Label::new("family", Arc::<str>::from(family))])
        }

        fn with(&self, extra: Option<Label>) -> Vec<Label> {
            self.0.iter().cloned().chain(extra).collect()
        }

        pub(super) fn count(&self, event: Event) {
            let (name, extra) = match event {
                Event::Hit => ("subcache_hits_total", Some(Label::new("tier", "store"))),
                Event::LocalHit => ("subcache_hits_total", Some(Label::new("tier", "local"))),
                Event::LeasedHit => ("subcache_hits_total", Some(Label::new("tier", "leased"))),
                Event::NearHit => ("subcache_hits_total", Some(Label::new("tier", "near"))),
                Event::Miss(miss) => {
                    ("subcache_misses_total", Some(Label::new("reason", miss.as_str())))
                }
                Event::Error(kind) => {
                    let kind = format!("{kind:?}").to_lowercase();
                    ("subcache_errors_total", Some(Label::new("kind", kind)))
                }
                Event::StaleHit => ("subcache_hits_total", Some(Label::new("tier", "stale"))),
                Event::NotStored(reason) => {
                    ("subcache_not_stored_total", Some(Label::new("reason", reason.as_str())))
                }
                Event::LoadFailure => ("subcache_load_failures_total", None),
                Event::LoadTimeout => ("subcache_load_timeouts_total", None),
                Event::Load => ("subcache_loads_total", None),
                Event::Fallback => ("subcache_fallbacks_total", None),
            };
            counter!(name, self.with(extra)).increment(1);
        }
    }

    pub(super) struct Timer<'a> {
        labels: &'a Labels,
        operation: &'static str,
        started: Instant,
    }

    impl<'a> Timer<'a> {
        pub(super) fn start(labels: &'a Labels, operation: &'static str) -> Self {
            Self { labels, operation, started: Instant::now() }
        }
    }

    impl Drop for Timer<'_> {
        fn drop(&mut self) {
            let labels = self.labels.with(Some(Label::new("operation", self.operation)));
            histogram!("subcache_operation_seconds", labels).record(self.started.elapsed());
        }
    }
}
