//! A connection that is opened on demand, and replaced when it fails.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;
use subcache::Error;
use subcache::store::History;
use tokio::time::{Instant, timeout};

use crate::connection::{Connection, Role};
use crate::endpoint::Endpoint;

/// How long one attempt to connect keeps later callers from making their own.
const LONGEST_TURN: Duration = Duration::from_secs(1);
/// Bounds a question that no caller is waiting for any more.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

type Opening = BoxFuture<'static, Result<Arc<Connection>, Error>>;

pub(crate) struct Line {
    endpoint: Endpoint,
    role: Role,
    current: Arc<Mutex<Option<Arc<Connection>>>>,
    /// The latest attempt to connect, and when it began.
    opening: Mutex<Option<(WeakShared<Opening>, Instant)>>,
}

impl Line {
    pub(crate) fn new(endpoint: Endpoint, role: Role) -> Self {
        Self { endpoint, role, current: Arc::default(), opening: Mutex::default() }
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub(crate) fn current(&self) -> Option<Arc<Connection>> {
        self.current.lock().clone()
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.current.lock().is_some()
    }

    pub(crate) fn disconnect(&self) {
        self.current.lock().take();
        self.opening.lock().take();
    }

    /// Whether its connection, if it has one, names this history.
    pub(crate) fn names(&self, history: History) -> bool {
        self.current.lock().as_ref().is_none_or(|current| current.history() == Some(history))
    }

    /// Pings a quiet connection in the background, so that the next call need not doubt it.
    pub(crate) fn keep_warm(&self) {
        if let Some(connection) = self.current().filter(|connection| connection.is_cooling()) {
            let ping = async move { connection.send(&redis::cmd("PING")).await };
            tokio::spawn(timeout(ANSWER_TIMEOUT, ping));
        }
    }

    /// Runs an exchange that may run twice, as it does if an idle connection proves to be gone.
    pub(crate) async fn repeatable<T, F: Future<Output = Result<T, Error>>>(
        &self,
        exchange: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T, Error> {
        let connection = self.connection().await?;
        let Some(doubt) = connection.doubt() else { return self.run(connection, &exchange).await };
        let again = async { self.run(self.replace(Some(&connection)).await?, &exchange).await };
        Box::pin(doubt.hedge(self.run(connection.clone(), &exchange), again)).await
    }

    /// Runs an exchange at most once, on a connection that is alive as far as can be known.
    pub(crate) async fn once<T, F: Future<Output = Result<T, Error>>>(
        &self,
        exchange: impl FnOnce(Arc<Connection>) -> F,
    ) -> Result<T, Error> {
        let mut connection = self.connection().await?;
        if connection.doubt().is_some() {
            let ping = |connection: Arc<Connection>| async move {
                connection.send(&redis::cmd("PING")).await.map(|_| connection)
            };
            connection = Box::pin(self.repeatable(ping)).await?;
        } else if !connection.is_open().await {
            connection = Box::pin(self.replace(Some(&connection))).await?;
        }
        self.run(connection, exchange).await
    }

    async fn run<T, F: Future<Output = Result<T, Error>>>(
        &self,
        connection: Arc<Connection>,
        exchange: impl FnOnce(Arc<Connection>) -> F,
    ) -> Result<T, Error> {
        exchange(connection.clone()).await.inspect_err(|_| {
            // A late failure must not take the connection's successor with it.
            self.current.lock().take_if(|current| Arc::ptr_eq(current, &connection));
        })
    }

    async fn connection(&self) -> Result<Arc<Connection>, Error> {
        match self.current() {
            Some(connection) => Ok(connection),
            None => Box::pin(self.replace(None)).await,
        }
    }

    /// Any connection but `old`, which stays in use until another has opened.
    async fn replace(&self, old: Option<&Arc<Connection>>) -> Result<Arc<Connection>, Error> {
        match self.current().filter(|current| old.is_none_or(|old| !Arc::ptr_eq(old, current))) {
            Some(other) => Ok(other),
            None => self.attempt(old).await,
        }
    }

    /// Callers share an attempt. It outlives them, so that a slow connection still opens.
    fn attempt(&self, old: Option<&Arc<Connection>>) -> Shared<Opening> {
        let mut opening = self.opening.lock();
        let recent = opening.as_ref().filter(|(_, began)| began.elapsed() < LONGEST_TURN);
        let recent = recent.and_then(|(attempt, _)| attempt.upgrade());
        if let Some(attempt) = recent.filter(|attempt| attempt.peek().is_none()) {
            return attempt;
        }
        let (endpoint, role, current) = (self.endpoint.clone(), self.role, self.current.clone());
        let old = old.map(Arc::downgrade);
        let open = async move {
            let connection = Arc::new(Connection::open(&endpoint, role).await?);
            let mut current = current.lock();
            current.take_if(|current| old.is_some_and(|old| old.as_ptr() == Arc::as_ptr(current)));
            Ok(current.get_or_insert(connection).clone())
        };
        let attempt = open.boxed().shared();
        *opening = attempt.downgrade().map(|attempt| (attempt, Instant::now()));
        tokio::spawn(timeout(ANSWER_TIMEOUT, attempt.clone()));
        attempt
    }
}
