//! One server and its pool of connections.

use std::io;

use keyspace_core::compact;
use parking_lot::Mutex;
use subcache::store::{Finding, Request, Response};
use subcache::{Error, ErrorKind};
use tokio::sync::Semaphore;

use crate::connection::{Connection, Endpoint};
use crate::reads::{Gets, Values};
use crate::writes;

/// A request has a connection to itself, and the server's limit of them is shared by all clients.
const MOST_AT_ONCE: usize = 32;
/// Invalidations have these to themselves.
const MOST_DURABLE: usize = 8;
const MOST_IDLE: usize = MOST_AT_ONCE + MOST_DURABLE;

pub(crate) struct Server {
    pub(crate) name: String,
    pub(crate) endpoint: Endpoint,
    idle: Mutex<Vec<Connection>>,
    /// For other requests, and for durable ones.
    turns: [Semaphore; 2],
}

impl Server {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        let turns = [MOST_AT_ONCE, MOST_DURABLE].map(Semaphore::new);
        Self { name: endpoint.address.to_string(), endpoint, idle: Mutex::default(), turns }
    }

    pub(crate) fn disconnect(&self) {
        self.idle.lock().clear();
    }

    pub(crate) fn failed(&self, cause: io::Error) -> Error {
        self.disconnect();
        Error::caused_by(
            ErrorKind::Unavailable,
            format!("cannot use memcached at {}", self.name),
            cause,
        )
    }

    /// A connection that is not the pool's.
    pub(crate) async fn open(&self) -> Result<Connection, Error> {
        Connection::open(&self.endpoint).await.map_err(|cause| self.failed(cause))
    }

    /// A connection that the server is not known to have closed.
    async fn any(&self) -> io::Result<Connection> {
        while let Some(mut connection) = { self.idle.lock().pop() } {
            if connection.is_idle() {
                return Ok(connection);
            }
        }
        Box::pin(Connection::open(&self.endpoint)).await
    }

    /// Runs an exchange that may run twice, as it does if an idle connection proves to be gone.
    async fn repeatable<T, F: Future<Output = io::Result<T>>>(
        &self,
        connection: Connection,
        exchange: impl Fn(Connection) -> F,
    ) -> io::Result<T> {
        let Some(doubt) = connection.doubt() else { return exchange(connection).await };
        let again = async {
            // The pool's others have been idle for longer still.
            self.idle.lock().retain(|connection| connection.doubt().is_none());
            exchange(self.any().await?).await
        };
        Box::pin(doubt.hedge(exchange(connection), again)).await
    }

    /// A connection that is alive as far as can be known, for what is sent only once.
    async fn take(&self) -> io::Result<Connection> {
        let connection = self.any().await?;
        if connection.doubt().is_none() {
            return Ok(connection);
        }
        let ping = |mut connection: Connection| async {
            connection.ping().await?;
            Ok(connection)
        };
        Box::pin(self.repeatable(connection, ping)).await
    }

    fn give_back(&self, connection: Connection) {
        connection.record();
        let mut idle = self.idle.lock();
        if idle.len() < MOST_IDLE {
            idle.push(connection);
        }
    }

    pub(crate) async fn execute(&self, request: &Request) -> Result<Response, Error> {
        let _turn = self.turns[usize::from(request.durable)].acquire().await;
        self.run(request).await.map_err(|cause| self.failed(cause))
    }

    async fn run(&self, request: &Request) -> io::Result<Response> {
        let gets = Gets::new(request.reads.iter().map(compact).collect());
        let (mut values, mut outcomes) = (request.reads.is_empty().then(Vec::new), Vec::new());
        if values.is_none() && !request.reads_last {
            values = Some(self.read(&gets).await?);
        }
        if !request.writes.is_empty() {
            let writing = async {
                let mut connection = self.take().await?;
                let gets = values.is_none().then_some(&gets);
                let written = writes::run(&mut connection, &request.writes, gets).await?;
                self.give_back(connection);
                io::Result::Ok(written)
            };
            let (written, read) = Box::pin(writing).await?;
            (outcomes, values) = (written, values.or(read));
        }
        match values {
            Some(values) => Ok(Response::new(values, outcomes)),
            None => Ok(Response::new(Box::pin(self.read(&gets)).await?, outcomes)),
        }
    }

    async fn read(&self, gets: &Gets<'_>) -> io::Result<Values> {
        let read = |mut connection| async {
            let values = gets.run(&mut connection).await?;
            self.give_back(connection);
            Ok(values)
        };
        self.repeatable(self.any().await?, read).await
    }

    pub(crate) async fn describe(&self) -> Vec<Finding> {
        let finding = |topic, fact| Finding::new(Some(&self.name), topic, fact);
        let asking = async {
            let mut connection = self.take().await?;
            let mut stats = connection.stats("stats").await?;
            stats.extend(connection.stats("stats settings").await?);
            Ok(stats)
        };
        let stats = match asking.await {
            Ok(stats) => stats,
            Err(cause) => return vec![finding("version", Err(self.failed(cause)))],
        };
        let stat = |name: &str| stats.get(name).map_or("", String::as_str);
        let policy = if stat("evictions") == "off" { "refuses writes when full" } else { "LRU" };
        let eviction = format!("{policy}; {} of {} bytes used", stat("bytes"), stat("maxbytes"));
        vec![
            finding("version", Ok(format!("memcached {}", stat("version")))),
            finding("eviction policy", Ok(eviction)),
            finding("replication", Ok("none".into())),
        ]
    }
}
