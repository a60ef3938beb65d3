//! Deadlines and health for one server.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use super::session::{LastBarrier, Session};
use super::trust::{Era, Trust};
use crate::error::{Error, ErrorKind, Result};
use crate::store::{Layout, Request, Response, Shard, Store};

/// Failures in a row after which calls stop waiting for the server.
const FAILURES_TO_OPEN: u32 = 3;
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// A response, and what it can vouch for.
pub(super) struct Delivery {
    pub(super) response: Response,
    /// `None` if its servers were not trusted.
    pub(super) era: Option<Era>,
    pub(super) session: Option<Session>,
}

pub(super) struct Endpoint {
    pub(super) store: Arc<dyn Store>,
    pub(super) timeout: Duration,
    pub(super) last_barrier: LastBarrier,
    /// The last barrier was answered without tracking.
    pub(super) is_untracked: AtomicBool,
    trust: Arc<Trust>,
    shard: Shard,
    /// Since the last success.
    failures: AtomicU32,
    /// It wraps around.
    successes: AtomicU32,
    cause: Mutex<Option<Error>>,
}

impl Endpoint {
    pub(super) fn new(
        store: Arc<dyn Store>,
        trust: Arc<Trust>,
        shard: Shard,
        timeout: Duration,
    ) -> Arc<Self> {
        let (last_barrier, is_untracked, failures, successes, cause) = Default::default();
        Arc::new(Self {
            store,
            timeout,
            last_barrier,
            is_untracked,
            trust,
            shard,
            failures,
            successes,
            cause,
        })
    }

    /// The error to give at once, while the server is known to be down.
    #[inline]
    pub(super) fn outage(&self) -> Option<Error> {
        if self.failures.load(Relaxed) < FAILURES_TO_OPEN {
            None
        } else {
            self.cause.lock().clone()
        }
    }

    pub(super) async fn send(
        self: &Arc<Self>,
        request: &Request,
        sent: Instant,
        deadline: Instant,
    ) -> Result<Delivery> {
        let left = deadline.saturating_duration_since(sent);
        if left.is_zero() {
            return Err(self.timed_out());
        }
        let (successes, failures) = (self.successes.load(Relaxed), self.failures.load(Relaxed));
        let sent_in = self.trust.era(&[]);
        let result = match timeout_at(deadline, self.execute(request)).await {
            Ok(result) => result,
            // Most of the time went in the queue, which says nothing about the server.
            Err(_) if left < self.timeout / 2 => return Err(self.timed_out()),
            Err(_) => {
                self.store.reset(self.shard);
                Err(self.timed_out())
            }
        };
        match &result {
            Err(error) if error.is_outage() => {
                // One connection fails all of its requests at once, while others go on.
                let is_alone = self.failures.load(Relaxed) == failures;
                if self.successes.load(Relaxed) == successes
                    && (is_alone || error.kind() == ErrorKind::Timeout)
                {
                    self.record_failure(request, error);
                }
            }
            _ => self.record_success(),
        }
        let response = result?;
        let era = self.trust.judge(sent_in, response.histories());
        let mut session = None;
        if request.tracked.is_some() {
            let has_witness = self.store.layout() == Layout::Single;
            session = era.and_then(|era| Session::of(self.shard, &response, era, has_witness));
            session.inspect(|session| self.last_barrier.record(*session, sent));
            self.is_untracked.store(response.tracking().is_none(), Relaxed);
        }
        Ok(Delivery { response, era, session })
    }

    async fn execute(&self, request: &Request) -> Result<Response> {
        let response = match self.store.execute(self.shard, request).await {
            // Most often the server closed an idle connection, and a new one will do.
            Err(error) if error.kind() == ErrorKind::Unavailable && request.is_repeatable() => {
                self.store.execute(self.shard, request).await?
            }
            result => result?,
        };
        if response.values.len() != request.reads.len()
            || response.outcomes.len() != request.writes.len()
        {
            let message = "the store's response does not match the request";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(response)
    }

    fn timed_out(&self) -> Error {
        let (name, timeout) = (self.store.name(), self.timeout);
        Error::new(ErrorKind::Timeout, format!("{name} did not answer within {timeout:?}"))
    }

    fn record_success(&self) {
        self.successes.fetch_add(1, Relaxed);
        if self.failures.load(Relaxed) > 0 && self.failures.swap(0, Relaxed) >= FAILURES_TO_OPEN {
            tracing::info!(backend = self.store.name(), shard = self.shard.0, "the store is back");
        }
    }

    fn record_failure(self: &Arc<Self>, request: &Request, error: &Error) {
        let cause = Error::caused_by(ErrorKind::Unavailable, "the store is down", error.clone());
        *self.cause.lock() = Some(cause);
        if self.failures.fetch_add(1, Relaxed) + 1 == FAILURES_TO_OPEN {
            let (backend, shard) = (self.store.name(), self.shard.0);
            tracing::warn!(backend, shard, %error, "the store is down; calls no longer wait for it");
            let written = request.writes.iter().map(|write| write.key.as_str());
            let mut probe = Request::reading(request.reads.iter().chain(written).take(1));
            // Without a key, only a barrier goes to the server.
            probe.tracked = probe.reads.is_empty().then(Vec::new);
            tokio::spawn(Probe(Arc::downgrade(self)).run(probe));
        }
    }
}

/// Repeats a small request until the server answers or the client is dropped.
struct Probe(Weak<Endpoint>);

impl Probe {
    async fn run(self, request: Request) {
        loop {
            sleep(PROBE_INTERVAL).await;
            let Some(endpoint) = self.0.upgrade().filter(|endpoint| endpoint.outage().is_some())
            else {
                return;
            };
            // Only the effect on the endpoint's health matters.
            let now = Instant::now();
            let _ = endpoint.send(&request, now, now + endpoint.timeout).await;
        }
    }
}

// If the probe's runtime ends, callers must find out for themselves again.
impl Drop for Probe {
    fn drop(&mut self) {
        if let Some(endpoint) = self.0.upgrade().filter(|endpoint| endpoint.outage().is_some()) {
            endpoint.failures.store(0, Relaxed);
        }
    }
}
