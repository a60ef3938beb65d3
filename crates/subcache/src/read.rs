//! Validated reads: an entry is fetched together with its fences, and judged by them.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tracing::Instrument;

use crate::clock::Moment;
use crate::dispatch::{Answer, WINDOW};
use crate::fence::Stamp;
use crate::plane::{Plane, Typed};
use crate::record::{Entry, Header, Record, Seal, Ties};
use crate::stats::Event;
use crate::store::Bytes;
use crate::target::Target;
use crate::{Error, Key, Miss, SubCache};

const TIE_MEMO_BYTES: u64 = 32 << 20;

/// The fence keys of the subjects that entries were last seen with, so that they can ride in
/// the first request. It only saves requests: the entry's own stamps decide.
#[derive(Default)]
pub(crate) struct TieMemo(OnceLock<Cache<Seal, Arc<str>, TieBytes>>);

#[derive(Clone)]
struct TieBytes;

impl Weighter<Seal, Arc<str>> for TieBytes {
    fn weight(&self, _: &Seal, keys: &Arc<str>) -> u64 {
        keys.len() as u64 + 80
    }
}

impl TieMemo {
    /// Keys, each ended by a line feed, which no key contains.
    #[inline]
    fn recall(&self, entry: Seal) -> Option<Arc<str>> {
        self.0.get()?.get(&entry)
    }

    pub(crate) fn remember<'k>(&self, entry: Seal, keys: impl Iterator<Item = &'k str>) {
        let keys: String = keys.flat_map(|key| [key, "\n"]).collect();
        if !keys.is_empty() {
            let memo =
                self.0.get_or_init(|| Cache::with_weighter(200_000, TIE_MEMO_BYTES, TieBytes));
            memo.insert(entry, keys.into());
        }
    }
}

#[inline]
fn lines(keys: &Option<Arc<str>>) -> impl Iterator<Item = &str> {
    let keys = keys.as_deref().unwrap_or_default();
    let mut start = 0;
    memchr::memchr_iter(b'\n', keys.as_bytes())
        .map(move |end| &keys[std::mem::replace(&mut start, end + 1)..end])
}

/// What one read found.
pub(crate) struct Reading {
    /// The slot, then the target's fences.
    pub(crate) answer: Answer,
    pub(crate) verdict: Verdict,
}

pub(crate) struct Verdict {
    /// `Expired` and `Schema` imply that every fence held.
    pub(crate) miss: Option<Miss>,
    pub(crate) is_leased: bool,
    pub(crate) header: Option<Header>,
    pub(crate) failed_fence: Option<Box<FailedFence>>,
    pub(crate) now: Moment,
    payload_len: usize,
}

pub(crate) struct FailedFence {
    pub(crate) key: String,
    pub(crate) is_missing: bool,
}

/// A slot's bytes, with any lease taken off.
pub(crate) struct Slot<'a> {
    pub(crate) is_leased: bool,
    pub(crate) content: &'a [u8],
    pub(crate) record: Option<Record<'a>>,
}

impl<'a> Slot<'a> {
    #[inline]
    pub(crate) fn parse(bytes: Option<&'a Bytes>, target: &Target) -> Self {
        let parse = |bytes| Record::parse(bytes, target.seal, target.scopes);
        let content = bytes.map_or(&[][..], |bytes| bytes);
        match parse(content) {
            Some(Record::Lease(content)) => {
                Self { is_leased: true, content, record: parse(content) }
            }
            record => Self { is_leased: false, content, record },
        }
    }

    pub(crate) fn ties(&self) -> Ties<'a> {
        match &self.record {
            Some(Record::Entry(Entry { ties, .. }) | Record::Hint(ties)) => *ties,
            _ => Ties::default(),
        }
    }
}

impl Verdict {
    #[inline]
    fn check(&mut self, found: Option<&Bytes>, stamp: Stamp, key: &str, miss: Miss) -> bool {
        let holds = found.is_some_and(|value| Stamp::of(value) == stamp);
        if !holds {
            self.miss = Some(miss);
            self.failed_fence =
                Some(Box::new(FailedFence { key: key.into(), is_missing: found.is_none() }));
        }
        holds
    }
}

impl Reading {
    #[inline]
    pub(crate) fn slot(&self) -> Option<&Bytes> {
        self.answer.value(0).ok().flatten()
    }

    #[inline]
    pub(crate) fn payload(&self) -> &[u8] {
        self.slot().map_or(&[], |slot| &slot[slot.len() - self.verdict.payload_len..])
    }
}

impl Plane {
    #[inline]
    pub(crate) async fn read(&self, target: &Target) -> Result<Reading, Error> {
        let recalled = self.ties.recall(target.seal);
        let call = match &recalled {
            None => self.client.dispatcher.read(target.keys.iter()),
            recalled => self.client.dispatcher.read(target.keys.iter().chain(lines(recalled))),
        };
        let answer = call.answer().await;
        let mut unfetched = Vec::new();
        let mut verdict = self.judge(target, &recalled, &answer, &mut unfetched)?;
        if !unfetched.is_empty() {
            Box::pin(self.check_ties(unfetched, &mut verdict)).await?;
        }
        if let (None, Some(header)) = (verdict.miss, verdict.header) {
            verdict.now = self.client.now();
            if verdict.now >= header.deadline {
                verdict.miss = Some(Miss::Expired);
            } else if header.shape != self.shape {
                verdict.miss = Some(Miss::Schema);
            }
        }
        Ok(Reading { answer, verdict })
    }

    /// Checks the fences that came with the entry, and lists those that did not.
    fn judge(
        &self,
        target: &Target,
        recalled: &Option<Arc<str>>,
        answer: &Answer,
        unfetched: &mut Vec<(String, Stamp)>,
    ) -> Result<Verdict, Error> {
        let slot = Slot::parse(answer.value(0)?, target);
        let mut verdict = Verdict {
            miss: None,
            is_leased: slot.is_leased,
            header: None,
            failed_fence: None,
            now: Moment(0),
            payload_len: 0,
        };
        let Some(Record::Entry(entry)) = &slot.record else {
            verdict.miss = Some(match slot.record {
                _ if slot.is_leased => Miss::Loading,
                None if !slot.content.is_empty() => Miss::Unreadable,
                _ => Miss::Absent,
            });
            return Ok(verdict);
        };
        (verdict.header, verdict.payload_len) = (Some(entry.header), entry.payload.len());
        for scope in 0..target.scopes {
            let (found, key) = (answer.value(1 + scope)?, &target.keys[1 + scope]);
            if !verdict.check(found, entry.scope_stamp(scope), key, Miss::Cleared) {
                return Ok(verdict);
            }
        }
        if entry.ties.is_empty() && target.ties().next().is_none() {
            return Ok(verdict);
        }

        // The entry's ties are sorted, as are both lists that may have fetched them.
        let mut named = target.ties().zip(1 + target.scopes..).peekable();
        let mut remembered = lines(recalled).zip(target.keys.len()..).peekable();
        for (name, stamp) in entry.ties {
            let is_it = |(key, _): &(&str, usize)| self.client.tie_name(key) == name;
            match named.next_if(is_it).or(remembered.next_if(is_it)) {
                Some((key, read))
                    if !verdict.check(answer.value(read)?, stamp, key, Miss::Revoked) =>
                {
                    unfetched.clear();
                    return Ok(verdict);
                }
                Some(_) => {}
                None => unfetched.push((self.client.tie_key(name), stamp)),
            }
        }
        if named.next().is_some() {
            unfetched.clear();
            verdict.miss = Some(Miss::Untied);
        } else if !unfetched.is_empty() {
            let keys: Vec<_> = entry.ties.map(|(name, _)| self.client.tie_key(name)).collect();
            self.ties.remember(target.seal, keys.iter().map(String::as_str));
        }
        Ok(verdict)
    }

    async fn check_ties(
        &self,
        ties: Vec<(String, Stamp)>,
        verdict: &mut Verdict,
    ) -> Result<(), Error> {
        let call = self.client.dispatcher.read(ties.iter().map(|(key, _)| key.as_str()));
        let answer = call.answer().await;
        for (read, (key, stamp)) in ties.iter().enumerate() {
            if !verdict.check(answer.value(read)?, *stamp, key, Miss::Revoked) {
                break;
            }
        }
        Ok(())
    }

    /// How long a hit may go on being served before it expires or should be refreshed.
    pub(crate) fn time_to_refresh(&self, verdict: &Verdict) -> Option<Duration> {
        let header = verdict.header?;
        let window = self.settings.refresh_ahead.min(header.life / 2);
        Some(verdict.now.until(header.deadline)?.saturating_sub(window))
    }
}

impl<V: 'static> Typed<V> {
    /// The value of a hit. One that does not decode becomes a miss.
    #[inline]
    pub(crate) fn decode(&self, reading: &mut Reading) -> Option<V> {
        if reading.verdict.miss.is_some() {
            return None;
        }
        let value = self.codec.decode(reading.payload());
        if value.is_none() {
            reading.verdict.miss = Some(Miss::Schema);
        }
        value
    }

    /// A caller's first read of a key, which is counted and feeds the near cache.
    #[inline]
    pub(crate) async fn look_up(&self, target: &Target) -> Result<(Option<V>, Reading), Error> {
        let plane = &self.plane;
        let began = self.near.as_ref().map(|_| plane.client.changes.snapshot());
        let mut reading = plane.counted(plane.read(target).await)?;
        let value = self.decode(&mut reading);
        plane.count(reading.verdict.miss.map_or(Event::Hit, Event::Miss));
        if let (Some(near), Some(began), Some(value)) = (&self.near, began, &value) {
            near.insert(plane, target, &reading, began, value);
        }
        Ok((value, reading))
    }
}

/// How far a key gets without I/O.
pub(crate) enum Start<V> {
    Near(V),
    Remote(Target),
}

impl<V: 'static> SubCache<V> {
    #[inline]
    pub(crate) fn start(&self, key: &Key<'_>) -> Result<Start<V>, Error> {
        let (plane, tenant) = (self.plane(), self.tenant.as_ref());
        let keys = plane.counted(plane.locate(tenant, key))?;
        if let Some(near) = &self.typed.near
            && let Some(value) = near.get(&plane.client.changes, &keys[0], key.ties())
        {
            plane.count(Event::NearHit);
            return Ok(Start::Near(value));
        }
        plane.counted(plane.aim(keys, tenant, key)).map(Start::Remote)
    }

    /// The value, if its entry is still valid.
    ///
    /// Anything doubtful is `Ok(None)`. A store that cannot be reached is an error.
    pub async fn get<'k>(&self, key: impl Into<Key<'k>>) -> Result<Option<V>, Error> {
        let _timer = self.plane().time("get");
        let target = match self.start(&key.into())? {
            Start::Near(value) => return Ok(Some(value)),
            Start::Remote(target) => target,
        };
        Ok(pin!(self.typed.look_up(&target)).instrument(self.plane().span("get")).await?.0)
    }

    /// The values of several keys, in their order.
    pub fn get_many<'k, K: Into<Key<'k>>>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> impl Future<Output = Result<Vec<Option<V>>, Error>> {
        // A future that held the caller's iterator could seldom be spawned.
        let mut keys = keys.into_iter().map(Into::into).collect::<Vec<Key<'k>>>().into_iter();
        async move {
            let mut values = Vec::with_capacity(keys.len());
            while keys.len() > 0 {
                let window = join_all(keys.by_ref().take(WINDOW).map(|key| self.get(key)));
                for value in window.await {
                    values.push(value?);
                }
            }
            Ok(values)
        }
    }
}
