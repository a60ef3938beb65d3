//! Connections that were dropped while idle, without a word to either end.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::time::{Instant, timeout};

/// After this long without a reply, a connection may be gone.
const QUIET: Duration = Duration::from_secs(1);
const LEAST_PATIENCE: Duration = Duration::from_millis(100);

/// When a connection last proved to be alive.
#[derive(Debug)]
pub struct Activity {
    opened: Instant,
    /// Milliseconds after `opened`.
    last_reply: AtomicU64,
    patience: Duration,
}

impl Activity {
    /// For a connection that has just opened, and whose opening `began` then.
    pub fn new(began: Instant) -> Self {
        // Opening took at least a round trip, so a distant server is given longer.
        let patience = LEAST_PATIENCE + began.elapsed().min(2 * LEAST_PATIENCE);
        Self { opened: Instant::now(), last_reply: 0.into(), patience }
    }

    /// Notes a reply.
    pub fn record(&self) {
        self.last_reply.store(self.opened.elapsed().as_millis() as u64, Relaxed);
    }

    /// If the connection has been quiet for long enough to be doubted, what to do about it.
    pub fn doubt(&self) -> Option<Doubt> {
        (self.silence() >= QUIET).then_some(Doubt(self.patience))
    }

    /// Whether it will soon be doubted, unless it gets a reply.
    pub fn is_cooling(&self) -> bool {
        self.silence() >= QUIET / 2
    }

    fn silence(&self) -> Duration {
        self.opened.elapsed().saturating_sub(Duration::from_millis(self.last_reply.load(Relaxed)))
    }
}

/// A connection may be gone, and its silence is given only so long.
#[derive(Clone, Copy, Debug)]
pub struct Doubt(Duration);

impl Doubt {
    /// Runs `old`, which uses the doubted connection. If that fails or is late, `new` runs too,
    /// and the first to succeed counts. So both must be safe to run.
    pub async fn hedge<T, E>(
        self,
        old: impl Future<Output = Result<T, E>>,
        new: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let (mut old, new) = (pin!(old), pin!(new));
        match timeout(self.0, &mut old).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(_)) => new.await,
            Err(_) => match select(old, new).await {
                Either::Left((Ok(answer), _)) | Either::Right((Ok(answer), _)) => Ok(answer),
                Either::Left((Err(_), new)) => new.await,
                // The server may be only slow, and at its limit of clients.
                Either::Right((Err(cause), old)) => old.await.map_err(|_| cause),
            },
        }
    }
}
