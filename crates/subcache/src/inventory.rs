//! Operations that list keys, and so take time in proportion to the server.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use futures_util::StreamExt;
use keyspace_core::ParsedKey;
use xxhash_rust::xxh3::xxh3_128;

use crate::client::Shared;
use crate::dispatch::Kind;
use crate::store::{Action, BoxStream, Outcome, Page};
use crate::{Client, Error, ErrorKind, Scope};

/// How far a purge has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Keys that the store has listed, in the scope or not.
    pub listed: u64,
    /// Entries deleted, or found in a dry run.
    pub entries: u64,
}

/// Settings of [`Client::purge_with`].
#[derive(Default)]
pub struct Purge<'a> {
    /// Only count: clear and delete nothing.
    pub dry_run: bool,
    /// Called after each page of keys.
    pub progress: Option<&'a mut (dyn FnMut(Progress) + Send)>,
}

impl fmt::Debug for Purge<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Purge").field("dry_run", &self.dry_run).finish_non_exhaustive()
    }
}

pub(crate) struct Pages<'a> {
    client: &'a Shared,
    stream: BoxStream<'a, Result<Page, Error>>,
}

impl<'a> Pages<'a> {
    pub(crate) fn new(client: &'a Shared, prefix: &'a str) -> Self {
        Self { client, stream: client.dispatcher.store.scan(prefix) }
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Page>, Error> {
        let timeout = self.client.dispatcher.timeout;
        let page = tokio::time::timeout(timeout, self.stream.next()).await.map_err(|_| {
            Error::new(ErrorKind::Timeout, format!("the store listed no keys within {timeout:?}"))
        })?;
        page.transpose()
    }
}

/// A scan may repeat keys.
#[derive(Default)]
struct Seen(HashSet<u128>);

impl Seen {
    fn is_new(&mut self, key: &str) -> bool {
        self.0.insert(xxh3_128(key.as_bytes()))
    }
}

impl Client {
    /// [Clears](Self::clear) a scope, then deletes its entries and returns their number.
    ///
    /// Counters and epochs stay. If the clear succeeded, it holds even when deleting fails.
    pub async fn purge(&self, scope: Scope<'_>) -> Result<u64, Error> {
        self.purge_with(scope, Purge::default()).await
    }

    /// [`purge`](Self::purge), as a dry run or with progress.
    pub async fn purge_with(&self, scope: Scope<'_>, mut purge: Purge<'_>) -> Result<u64, Error> {
        if purge.dry_run {
            return self.sweep(scope, &mut purge).await;
        }
        self.clear(scope).await?;
        self.sweep(scope, &mut purge).await.map_err(|cause| {
            Error::caused_by(cause.kind(), "the scope is cleared, but not fully deleted", cause)
        })
    }

    async fn sweep(&self, scope: Scope<'_>, purge: &mut Purge<'_>) -> Result<u64, Error> {
        let Shared { keyspace, dispatcher, .. } = &*self.0;
        let prefix = keyspace.prefix(scope);
        let mut pages = Pages::new(&self.0, &prefix);
        let (mut progress, mut seen) = (Progress::default(), Seen::default());
        while let Some(Page { shard, mut keys }) = pages.next().await? {
            progress.listed += keys.len() as u64;
            keys.retain(|key| keyspace.selects(scope, key));
            if purge.dry_run {
                progress.entries += keys.iter().filter(|key| seen.is_new(key)).count() as u64;
            } else if !keys.is_empty() {
                let deletes = keys.into_iter().map(|key| Action::Delete.on(key)).collect();
                let answer = dispatcher.submit_to(shard, Kind::Write, [], deletes).answer().await;
                for outcome in answer.outcomes() {
                    progress.entries += u64::from(*outcome? == Outcome::Applied);
                }
            }
            if let Some(report) = &mut purge.progress {
                report(progress);
            }
        }
        Ok(progress.entries)
    }

    /// The number of entries stored in a scope, including invalidated ones that have not yet
    /// expired or been purged.
    pub async fn size(&self, scope: Scope<'_>) -> Result<u64, Error> {
        self.purge_with(scope, Purge { dry_run: true, progress: None }).await
    }

    /// The [`size`](Self::size) of the keyspace, by family and tenant.
    ///
    /// A name that the store had to digest appears as `{<digest>}`.
    pub async fn census(&self) -> Result<BTreeMap<(String, Option<String>), u64>, Error> {
        let keyspace = &self.0.keyspace;
        let prefix = keyspace.prefix(Scope::All);
        let mut pages = Pages::new(&self.0, &prefix);
        let (mut counts, mut seen) = (BTreeMap::new(), Seen::default());
        while let Some(page) = pages.next().await? {
            for key in page.keys.iter().filter(|key| keyspace.selects(Scope::All, key)) {
                if let Some(ParsedKey { family: Some(family), tenant, .. }) = ParsedKey::new(key)
                    && seen.is_new(key)
                {
                    *counts.entry((family.into(), tenant.map(Into::into))).or_default() += 1;
                }
            }
        }
        Ok(counts)
    }
}
