//! Read leases: a reader serves its copies for a short term after each barrier, and a writer
//! waits that long before it returns.
//!
//! They agree through one key, the notice. A writer goes by what it read there up to a period of
//! trust ago, so a reader uses a notice only once it has stood for longer. A reader rereads it
//! within the longest term, so a writer that finds it gone waits that out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::history::HistoryWatch;
use crate::clock::{Clock, Timestamp};
use crate::error::Result;
use crate::format::Notice;
use crate::random::Random;
use crate::store::{Action, Bytes, Outcome, head};
use crate::transport::{Era, Kind, Receipt, Transport};

/// A term that no reader renews lapses after this many periods of trust.
const LAPSE: u32 = 30;
/// Each further step needs the notice to be new, or another client to have changed it.
const STEPS: usize = 5;

/// The longest term, for a period of trust.
pub(super) fn longest_term(trust: Duration) -> Duration {
    (trust / 10).min(Duration::from_millis(100))
}

/// The notice as this client last found it.
#[derive(Clone)]
struct Seen {
    bytes: Option<Bytes>,
    notice: Option<Notice>,
    era: Era,
    /// It has stood since before this.
    since: Instant,
    /// It still stood after this.
    asked: Instant,
    renewed: Instant,
}

pub(crate) struct ReadLeases {
    transport: Arc<Transport>,
    history: Arc<HistoryWatch>,
    clock: Arc<dyn Clock>,
    random: Arc<Random>,
    key: String,
    trust: Duration,
    /// Zero on a store where nobody can have a lease.
    longest: Duration,
    /// The term that this client's reads ask for.
    pub(crate) wanted: Duration,
    seen: RwLock<Option<Seen>>,
    is_checking: AtomicBool,
    checked: Notify,
}

impl ReadLeases {
    pub(super) fn new(
        (transport, history, key): (Arc<Transport>, Arc<HistoryWatch>, String),
        (clock, random): (Arc<dyn Clock>, Arc<Random>),
        [trust, longest, wanted]: [Duration; 3],
    ) -> Arc<Self> {
        let ((seen, is_checking, checked), wanted) = (Default::default(), wanted.min(longest));
        Arc::new(Self {
            transport,
            history,
            clock,
            random,
            key,
            trust,
            longest,
            wanted,
            seen,
            is_checking,
            checked,
        })
    }

    /// After a write has been acknowledged, waits until no lease can hide it.
    #[inline]
    pub(crate) async fn outwait(self: &Arc<Self>) {
        if self.longest.is_zero() {
            return;
        }
        let written = Instant::now();
        if self.end_of_leases(written) != Some(written) {
            Box::pin(self.wait_from(written)).await;
        }
    }

    async fn wait_from(self: &Arc<Self>, written: Instant) {
        if self.end_of_leases(written).is_none() {
            let checked = self.checked.notified();
            self.check_soon(Duration::ZERO);
            // Long enough to end a missing notice, which spares the next short-lived writer.
            let _ = timeout_at(written + self.longest * 2, checked).await;
        }
        let end = self.end_of_leases(written).unwrap_or(written + self.longest);
        if Instant::now() < end {
            sleep_until(end).await;
        }
    }

    /// When the leases end that began before `written`, if the notice is known well enough.
    fn end_of_leases(self: &Arc<Self>, written: Instant) -> Option<Instant> {
        let (notice, since, asked) =
            self.seen.read().as_ref().map(|seen| (seen.notice, seen.since, seen.asked))?;
        if written >= asked + self.trust / 2 {
            self.check_soon(Duration::ZERO);
        }
        (written < asked + self.trust).then(|| match notice {
            Some(Notice::Term(term)) => written + term.min(self.longest),
            _ => written.max(since.min(written) + self.longest),
        })
    }

    /// The earliest time of a barrier that has a lease at present, if any may.
    #[inline]
    pub(crate) fn in_force_since(self: &Arc<Self>, now: Instant) -> Option<Instant> {
        let (since, age) = self.seen.read().as_ref().map_or((None, Duration::MAX), |seen| {
            let covers = matches!(seen.notice, Some(Notice::Term(term)) if term >= self.wanted);
            (covers.then_some(seen.since), now.saturating_duration_since(seen.asked))
        });
        if age >= self.longest / 2 {
            self.check_soon(self.wanted);
        }
        Some(since.filter(|_| age < self.longest)? + self.trust * 5 / 4)
    }

    fn check_soon(self: &Arc<Self>, term: Duration) {
        if !self.is_checking.load(SeqCst)
            && let Ok(runtime) = Handle::try_current()
            && !self.is_checking.swap(true, SeqCst)
        {
            let checking = Checking(self.clone());
            runtime.spawn(async move {
                let (leases, began) = (&checking.0, Instant::now());
                if let Err(error) = leases.check(term).await {
                    tracing::debug!(%error, "the notice of read leases cannot be checked");
                    sleep_until(began + leases.longest).await;
                }
            });
        }
    }

    /// Reads the notice, and makes it announce at least `term`.
    async fn check(&self, term: Duration) -> Result<()> {
        let mut seen = None;
        for _ in 0..STEPS {
            let Some(found) = &seen else {
                seen = self.read().await?;
                continue;
            };
            let fresh =
                |notice: Notice| notice.to_bytes(self.random.next(Timestamp::now(&*self.clock)));
            let next = match (found.notice, &found.bytes) {
                (Some(Notice::Ending), _) => {
                    sleep_until(found.since + self.longest).await;
                    fresh(Notice::Term(term))
                }
                (Some(Notice::Term(standing)), _) if standing < term => fresh(Notice::Term(term)),
                // A longer term is left to those who want it.
                (Some(Notice::Term(standing)), Some(same))
                    if !term.is_zero()
                        && standing - term < Duration::from_micros(1)
                        && found.renewed.elapsed() >= self.trust =>
                {
                    same.clone()
                }
                (Some(_), _) => break,
                (None, _) => fresh(Notice::Ending),
            };
            seen = self.swap(found, next).await?;
        }
        Ok(())
    }

    /// `None` if its server was not trusted.
    async fn read(&self) -> Result<Option<Seen>> {
        let (asked, mut receipt) = (Instant::now(), Receipt::new(&self.transport));
        // This queue is short.
        let call = self.transport.submit(Kind::Invalidation, [self.key.as_str()], Vec::new());
        let bytes = receipt.noted(call.answer().await).value(0)?.cloned();
        let Some(era) = receipt.era() else {
            return self.history.is_ready().await.map(|_| None);
        };
        Ok(Some(self.note(bytes, (era, asked), false)))
    }

    /// `None` if the notice has changed since it was `seen`.
    async fn swap(&self, seen: &Seen, next: Bytes) -> Result<Option<Seen>> {
        let (asked, mut receipt) = (Instant::now(), Receipt::new(&self.transport));
        let is_off = Notice::parse(&next) == Some(Notice::Term(Duration::ZERO));
        let ttl = (!is_off).then_some(self.trust * LAPSE);
        let expected = Bytes::copy_from_slice(head(seen.bytes.as_deref()));
        let swap = Action::Swap { expected, value: Some(next.clone()), ttl }.on(&self.key);
        let is_applied = receipt.write_one(Kind::Write, swap).await? == Outcome::Applied;
        let era = receipt.era().filter(|era| is_applied && *era == seen.era);
        Ok(era.map(|era| self.note(Some(next), (era, asked), true)))
    }

    fn note(&self, bytes: Option<Bytes>, (era, asked): (Era, Instant), is_own: bool) -> Seen {
        let (notice, now) = (bytes.as_deref().and_then(Notice::parse), Instant::now());
        let mut seen = self.seen.write();
        // Only a notice has a nonce, so anything else may have come back in between.
        let same = seen
            .as_ref()
            .filter(|seen| notice.is_some() && (&seen.bytes, seen.era) == (&bytes, era));
        let (since, renewed) = same.map_or((now, now), |same| (same.since, same.renewed));
        let renewed = if is_own { now } else { renewed };
        seen.insert(Seen { bytes, notice, era, since, asked, renewed }).clone()
    }
}

/// Ends a check, even if its runtime shuts down.
struct Checking(Arc<ReadLeases>);

impl Drop for Checking {
    fn drop(&mut self) {
        self.0.is_checking.store(false, SeqCst);
        self.0.checked.notify_waiters();
    }
}
