//! Plain writes and the invalidation of single entries.

use std::collections::HashSet;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use smallvec::SmallVec;

use crate::clock::Moment;
use crate::dispatch::{Kind, WINDOW};
use crate::fence::{Stamp, Stamps};
use crate::near::Dependency;
use crate::plane::{Plane, Typed};
use crate::record::{self, Header, Tie};
use crate::store::{Action, Bytes, Layout};
use crate::target::Target;
use crate::{Error, ErrorKind, Key, SubCache};

/// A value that is ready to be stamped and stored.
pub(crate) struct Draft<'a> {
    pub(crate) payload: &'a [u8],
    pub(crate) ttl: Option<Duration>,
    pub(crate) now: Moment,
}

impl Plane {
    /// The record to store, and how long the store should keep it.
    pub(crate) fn seal(
        &self,
        target: &Target,
        draft: &Draft<'_>,
        scopes: &[Stamp],
        ties: &[Tie<'_>],
    ) -> (Bytes, Option<Duration>) {
        let jitter = self.settings.ttl_jitter;
        let ttl = draft.ttl.map(|ttl| match jitter > 0.0 {
            true => {
                ttl.saturating_sub(ttl.mul_f64(jitter * self.client.random.fraction(draft.now)))
            }
            false => ttl,
        });
        let life = ttl.unwrap_or(Duration::MAX);
        let header = Header { shape: self.shape, deadline: draft.now.after(ttl), life };
        (record::entry(target.seal, header, scopes, ties, draft.payload), self.retention(ttl))
    }

    async fn put(&self, target: &Target, payload: &[u8]) -> Result<(), Error> {
        let client = &*self.client;
        let _change = client.changes.begin(Dependency::key(target.entry()));
        let draft = Draft { payload, ttl: target.ttl, now: client.now() };
        let life = self.fence_life(target, Duration::ZERO);
        let fences: SmallVec<[&str; 6]> = target.fences().collect();
        let set = |stamps: &[Stamp]| {
            let (scopes, ties) = stamps.split_at(target.scopes);
            let names = target.ties().map(|tie| client.tie_name(tie));
            let ties: Vec<_> = names.zip(ties.iter().copied()).collect();
            let (value, ttl) = self.seal(target, &draft, scopes, &ties);
            Action::Set { value, ttl }.on(target.entry())
        };

        let mut stamps: Option<Stamps> =
            fences.iter().map(|fence| client.fences.recall(fence, life, draft.now)).collect();
        if let Some(recalled) = &stamps {
            // One server reads before it writes, so an entry with stale stamps is never a hit.
            let rides_along = !matches!(client.dispatcher.layout, Layout::Sharded(_));
            let writes = if rides_along { vec![set(recalled)] } else { Vec::new() };
            let call = client.dispatcher.submit(Kind::Write, fences.iter().copied(), writes);
            let answer = call.answer().await;
            let mut is_confirmed = true;
            for (read, stamp) in recalled.iter().enumerate() {
                is_confirmed &= answer.value(read)?.is_some_and(|found| Stamp::of(found) == *stamp);
            }
            answer.outcomes().try_for_each(|outcome| outcome.map(drop))?;
            match is_confirmed {
                true if rides_along => return Ok(()),
                true => {}
                false => stamps = None,
            }
        }
        let stamps = match stamps {
            Some(stamps) => stamps,
            None => Box::pin(client.stamps(&fences, life)).await?,
        };
        Box::pin(client.dispatcher.write_one(Kind::Write, set(&stamps))).await.map(drop)
    }

    /// The caller meant to replace the old value, so a refusal must not leave it to be served.
    async fn after_failed_write(&self, entry: &str, error: Error) -> Error {
        if error.is_outage() {
            return error;
        }
        match self.client.remove(entry).await {
            Ok(()) => error,
            Err(cause) => {
                Error::caused_by(cause.kind(), format!("{error}, and the old value remains"), cause)
            }
        }
    }
}

impl<V: 'static> Typed<V> {
    pub(crate) fn encode(&self, value: &V) -> Result<Vec<u8>, Error> {
        let mut payload = Vec::with_capacity(512);
        self.codec.encode(value, &mut payload).map_err(|source| {
            Error::caused_by(ErrorKind::InvalidInput, "the value cannot be encoded", source)
        })?;
        let (len, limit) = (payload.len(), self.plane.settings.max_value_bytes);
        if len > limit {
            return Err(Error::invalid(format!("the value has {len} bytes; the limit is {limit}")));
        }
        Ok(payload)
    }
}

impl<V: 'static> SubCache<V> {
    /// Stores a value. If it is refused, the key's old value is removed.
    ///
    /// A value that was read before an invalidation can be stored after it. To fill the cache
    /// from a database, use [`get_or_load`](Self::get_or_load).
    pub async fn set<'k>(&self, key: impl Into<Key<'k>>, value: &V) -> Result<(), Error> {
        self.plane().observe("set", pin!(self.write(key.into(), value))).await
    }

    async fn write(&self, key: Key<'_>, value: &V) -> Result<(), Error> {
        let (plane, tenant) = (self.plane(), self.tenant.as_ref());
        let result = match plane.target(tenant, &key) {
            Ok(target) if target.ttl == Some(Duration::ZERO) => {
                return Box::pin(plane.client.remove(target.entry())).await;
            }
            Ok(target) => match self.typed.encode(value) {
                Ok(payload) => plane.put(&target, &payload).await,
                Err(error) => Err(error),
            },
            Err(error) => Err(error),
        };
        let Err(error) = result else { return Ok(()) };
        let keys = plane.locate(tenant, &key)?;
        Err(Box::pin(plane.after_failed_write(&keys[0], error)).await)
    }

    /// Stores several values; of those with the same key, the last.
    ///
    /// A refused value does not stop the others. The first error is returned.
    pub fn set_many<'k, 'v, K: Into<Key<'k>>>(
        &self,
        entries: impl IntoIterator<Item = (K, &'v V)>,
    ) -> impl Future<Output = Result<(), Error>> {
        let mut entries: Vec<_> = entries.into_iter().map(|(k, value)| (k.into(), value)).collect();
        let mut seen = HashSet::new();
        entries.reverse();
        entries.retain(|(key, _)| {
            let located = self.plane().locate(self.tenant.as_ref(), key);
            located.map_or(true, |keys| seen.insert(keys[0].to_owned()))
        });
        entries.reverse();
        try_all(entries, |(key, value)| self.set(key, value))
    }

    /// Removes an entry, and keeps any load of it that is under way from being stored.
    pub async fn invalidate<'k>(&self, key: impl Into<Key<'k>>) -> Result<(), Error> {
        let plane = self.plane();
        let keys = plane.counted(plane.locate(self.tenant.as_ref(), &key.into()))?;
        plane.observe("invalidate", plane.client.remove(&keys[0])).await
    }

    /// Removes several entries. After an error, some of them may remain.
    pub fn invalidate_many<'k, K: Into<Key<'k>>>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> impl Future<Output = Result<(), Error>> {
        let keys: Vec<Key<'k>> = keys.into_iter().map(Into::into).collect();
        try_all(keys, |key| self.invalidate(key))
    }
}

/// Runs `each` over the items, a window at a time, and gives up early only on an outage.
async fn try_all<T, F: Future<Output = Result<(), Error>>>(
    items: Vec<T>,
    each: impl Fn(T) -> F,
) -> Result<(), Error> {
    let mut items = items.into_iter();
    let mut first_error = None;
    while items.len() > 0 {
        let window = join_all(items.by_ref().take(WINDOW).map(&each));
        for error in window.await.into_iter().filter_map(Result::err) {
            if error.is_outage() {
                return Err(error);
            }
            first_error.get_or_insert(error);
        }
    }
    first_error.map_or(Ok(()), Err)
}
