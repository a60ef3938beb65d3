//! A server's connection for reads that are tracked.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{Pipeline, Value};
use smallvec::SmallVec;
use subcache::store::{History, Request, Tracking};
use subcache::{Error, ErrorKind};
use tokio::time::{Instant, timeout};

use crate::commands::Step;
use crate::connection::{Connection, Role};
use crate::endpoint::Endpoint;
use crate::error::unexpected_reply;
use crate::line::Line;
use crate::reports::{accepted, may_be_a_proxy, track_next};
use crate::routing::Routing;

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct Barriers {
    pub(crate) line: Line,
    pause: Mutex<Option<Pause>>,
}

/// A time in which barriers are plain reads, because the connection could not be set up.
struct Pause {
    cause: Error,
    length: Duration,
    until: Instant,
}

/// What one tracking connection answered.
pub(crate) struct Tracked {
    /// One for each step.
    pub(crate) replies: SmallVec<[Value; 2]>,
    pub(crate) history: Option<History>,
    pub(crate) tracking: Tracking,
}

impl Barriers {
    pub(crate) fn new(endpoint: &Endpoint, role: Role) -> Arc<Self> {
        Arc::new(Self { line: Line::new(endpoint.tracking(), role), pause: Mutex::default() })
    }

    /// `None` if the request is to be sent as plain reads.
    pub(crate) async fn send(
        self: &Arc<Self>,
        request: &Request,
        steps: &[Step],
    ) -> Option<Tracked> {
        let sample = request.reads.iter().next();
        if self.is_paused(sample) {
            return None;
        }
        let was_open = self.line.is_connected();
        let sent = self.line.repeatable(|connection| exchange(connection, request, steps, sample));
        match sent.await {
            Ok(tracked) => return Some(tracked),
            // The next barrier opens another.
            Err(error) if was_open && error.kind() != ErrorKind::Unsupported => {}
            Err(error) => _ = self.pause.lock().get_or_insert(Pause::new(error, Duration::ZERO)),
        }
        None
    }

    /// Plain reads fail too, so the server was down, and may track once it is back.
    pub(crate) fn excuse(&self) {
        self.pause.lock().take_if(|pause| pause.cause.kind() != ErrorKind::Unsupported);
    }

    /// When a pause has run out, tries again off the caller's path.
    fn is_paused(self: &Arc<Self>, sample: Option<&str>) -> bool {
        let mut pause = self.pause.lock();
        let Some(pause) = &mut *pause else { return false };
        if pause.until <= Instant::now() {
            *pause = Pause::new(pause.cause.clone(), pause.length * 2);
            let (barriers, sample, patience) =
                (self.clone(), sample.map(String::from), pause.length);
            tokio::spawn(async move { timeout(patience, barriers.check(sample.as_deref())).await });
        }
        true
    }

    /// Finds out afresh whether the server tracks.
    pub(crate) async fn check(&self, sample: Option<&str>) -> Result<(), Error> {
        let request = &Request::default();
        let tracked = self.line.repeatable(|connection| exchange(connection, request, &[], sample));
        tracked.await?;
        self.pause.lock().take();
        Ok(())
    }

    /// Takes note of a reply to `CLUSTER SLOTS` that came on another connection.
    #[cfg(feature = "cluster")]
    pub(crate) fn saw_slots(&self, reply: &Value) {
        if let Some(connection) = self.line.current()
            && let Some(reports) = connection.reports()
        {
            _ = reports.tracking(Some(reply));
        }
    }
}

impl Pause {
    fn new(cause: Error, length: Duration) -> Self {
        let length = match cause.kind() {
            ErrorKind::Unsupported => LONGEST_PAUSE,
            _ => length.clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
        };
        Self { cause, length, until: Instant::now() + length }
    }
}

/// An error ends the connection, and so its stream.
async fn exchange(
    connection: Arc<Connection>,
    request: &Request,
    steps: &[Step],
    sample: Option<&str>,
) -> Result<Tracked, Error> {
    // With no key to ask with, nothing is tracked yet either.
    if let Some(sample) = sample
        && connection.routing(sample).await? != Routing::Direct
    {
        return Err(may_be_a_proxy());
    }
    let reports = connection.reports().ok_or_else(unexpected_reply)?;
    let (replies, tracking) = match (steps, reports.question()) {
        ([step], None) if !step.is_tracked => {
            let reply = connection.send(&step.command(request)).await?;
            (SmallVec::from_iter([reply]), reports.tracking(None)?)
        }
        ([], question) => {
            let question = question.unwrap_or_else(|| redis::cmd("PING"));
            let answer = accepted(connection.send(&question).await?)?;
            (SmallVec::new(), reports.tracking(Some(&answer))?)
        }
        (_, question) => {
            let (mut pipeline, asks) =
                (Pipeline::with_capacity(2 * steps.len()), question.is_some());
            question.into_iter().for_each(|question| _ = pipeline.add_command(question));
            for step in steps {
                if step.is_tracked {
                    pipeline.add_command(track_next());
                }
                pipeline.add_command(step.command(request));
            }
            let mut all = connection.send_all(&pipeline).await?.into_iter();
            let mut next = || all.next().ok_or_else(unexpected_reply);
            let answer = asks.then(|| accepted(next()?)).transpose()?;
            let reply = |step: &Step| {
                if step.is_tracked {
                    accepted(next()?)?;
                }
                next()
            };
            (steps.iter().map(reply).collect::<Result<_, _>>()?, reports.tracking(answer.as_ref())?)
        }
    };
    Ok(Tracked { replies, history: connection.history(), tracking })
}
