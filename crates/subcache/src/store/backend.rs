//! The trait that a backend implements.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;

use super::{Listener, Request, Response, Stripes, Survey};
use crate::error::Error;

/// A key-value server, or several that share the keys between them.
///
/// Any call may be dropped at any point, and must then leave nothing behind that a later call
/// could mistake for its own reply.
#[async_trait]
pub trait Store: fmt::Debug + Send + Sync + 'static {
    /// The backend's name, for statistics.
    fn name(&self) -> &'static str;

    /// Where the keys live. It must be the same for every client of the store, and never change.
    fn layout(&self) -> Layout;

    /// The server that holds `key` at present. Only sharded stores are asked.
    fn shard(&self, _key: &str) -> Shard {
        Shard(0)
    }

    /// Runs a request whose keys all belonged to `shard` when they were queued.
    ///
    /// Each read and each write is atomic by itself. A store that is not sharded does the reads
    /// first, unless [told otherwise](Request::reads_last); no other order is expected. A write
    /// that may have run is never sent again.
    async fn execute(&self, shard: Shard, request: &Request) -> Result<Response, Error>;

    /// Whether the store follows [`Request::reads_last`], which saves each fill a round trip.
    fn can_read_last(&self) -> bool {
        false
    }

    /// How much less than its true life a [`Peek`](super::Action::Peek) may say that a key has.
    fn ttl_precision(&self) -> Duration {
        Duration::ZERO
    }

    /// Asks, afresh, which servers are in charge. An error says why that is not known.
    ///
    /// A store whose responses [name a history](Response::histories) must implement this. Clients
    /// call it a few times a second, and trust only the histories in an answer under a second old,
    /// so it should not wait long for a server that the others can do without.
    async fn survey(&self) -> Result<Survey, Error> {
        Ok(Survey::Unchanging)
    }

    /// Has `listener` told of changes to [tracked](Request::tracked) keys, for as long as it lives.
    ///
    /// Says whether servers of this kind can track keys.
    fn listen(&self, _listener: Weak<dyn Listener>) -> bool {
        false
    }

    /// Whether any client of these servers could hold a read lease, which writers must wait out.
    /// It may be another process, which reaches them through a store that tracks.
    fn may_have_read_leases(&self) -> bool {
        self.layout() != Layout::Embedded
    }

    /// Called after a request to `shard` timed out: its connections should not be used again.
    fn reset(&self, _shard: Shard) {}

    /// Lists at least the keys that begin with `prefix`, which has no glob characters.
    ///
    /// Recent keys may repeat, and keys may be [compacted](keyspace_core::compact) if `execute` accepts
    /// them so. Each page, even an empty one, must come within the client's timeout. If any
    /// server cannot be listed, the stream yields an error.
    fn scan<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<Page, Error>>;

    /// What an operator should know about each server.
    async fn describe(&self) -> Vec<Finding> {
        Vec::new()
    }
}

/// A store, or a shared handle to one.
pub trait IntoStore {
    /// Erases the store's type.
    fn into_store(self) -> Arc<dyn Store>;
}

impl<S: Store> IntoStore for S {
    fn into_store(self) -> Arc<dyn Store> {
        Arc::new(self)
    }
}

impl<S: Store> IntoStore for Arc<S> {
    fn into_store(self) -> Arc<dyn Store> {
        self
    }
}

impl IntoStore for Arc<dyn Store> {
    fn into_store(self) -> Arc<dyn Store> {
        self
    }
}

/// Where a store keeps its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// In this process, so merging requests gains nothing.
    Embedded,
    /// On one server.
    Single,
    /// Spread over servers, with each scope's fence in this many stripes.
    Sharded(Stripes),
}

/// One server of a store. Each has its own queues, and fails by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shard(pub u8);

/// Some of the keys of one server.
#[derive(Debug)]
#[non_exhaustive]
pub struct Page {
    /// The server.
    pub shard: Shard,
    /// Its keys, less those that are not UTF-8.
    pub keys: Vec<String>,
}

impl Page {
    /// Keys that `shard` holds.
    pub fn new(shard: Shard, keys: Vec<String>) -> Self {
        Self { shard, keys }
    }
}

/// One fact about a store, for an operator.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The server's address, without credentials; `None` for the store as a whole.
    pub server: Option<String>,
    /// What the fact is about, such as `version`.
    pub topic: &'static str,
    /// The fact.
    pub detail: String,
    /// Whether it keeps something from working.
    pub is_problem: bool,
}

impl Finding {
    /// A fact, or else the problem that stood in its way.
    pub fn new(server: Option<&str>, topic: &'static str, fact: Result<String, Error>) -> Self {
        Self {
            server: server.map(Into::into),
            topic,
            is_problem: fact.is_err(),
            detail: fact.unwrap_or_else(|error| error.to_string()),
        }
    }
}
