//! The entries of one family: where they are, how long they live, and how they are written.

use std::sync::Arc;
use std::time::Duration;

use keyspace_core::{Family, Resource, Rest, Scope, Tenant};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::lookup::Lookup;
use super::reader::Reader;
use super::tag_memo::TagMemo;
use super::target::{Target, shorter, sorted_tags};
use crate::clock::Timestamp;
use crate::error::{Error, Result};
use crate::fences::{FenceId, FenceTtl, Fences, Invalidation, invalidate};
use crate::format::{Encoding, Header, KeyHash, Stamp, Stamps, record};
use crate::stats::Miss;
use crate::store::{Action, Bytes, Keys};
use crate::transport::{Kind, Receipt};

#[derive(Clone, Debug, Default)]
pub(crate) struct Expiry {
    pub(crate) ttl: Option<Duration>,
    pub(crate) jitter: f64,
    pub(crate) refresh_ahead: Duration,
    pub(crate) stale_if_error: Duration,
    pub(crate) stale_while_revalidate: Duration,
}

impl Expiry {
    /// How long past its deadline the store keeps an entry.
    #[inline]
    pub(crate) fn grace(&self) -> Duration {
        self.stale_if_error.max(self.stale_while_revalidate)
    }
}

pub(crate) struct Entries {
    pub(crate) fences: Arc<Fences>,
    pub(crate) family: Family,
    pub(crate) expiry: Expiry,
    pub(crate) encoding: Encoding,
    pub(crate) tag_memo: TagMemo,
    app_seed: u64,
}

impl Entries {
    pub(crate) fn new(
        fences: Arc<Fences>,
        family: Family,
        expiry: Expiry,
        encoding: Encoding,
    ) -> Self {
        let app_seed = xxh3_64(fences.keyspace.app_digest().as_bytes());
        Self { fences, family, expiry, encoding, tag_memo: TagMemo::default(), app_seed }
    }

    #[inline]
    pub(crate) fn hash(&self, entry: &str) -> KeyHash {
        KeyHash::new(self.app_seed, entry)
    }

    /// A list that holds only the entry's key, and has room for its fences.
    #[inline]
    pub(crate) fn key(&self, tenant: Option<&Tenant>, rest: Rest<'_>, tags: usize) -> Result<Keys> {
        let mut keys = Keys::with_capacity(8, if tags > 0 { 896 } else { 448 });
        keys.push_with(|out| self.fences.keyspace.push_entry_key(out, &self.family, tenant, rest))?;
        Ok(keys)
    }

    /// Adds the fences to what [`key`](Self::key) returned.
    #[inline]
    pub(crate) fn target(
        &self,
        mut keys: Keys,
        (tenant, resource): (Option<&Tenant>, Option<&Resource>),
        tags: &[FenceId<'_>],
        ttl: Option<Duration>,
    ) -> Result<Target> {
        let (keyspace, stripes) = (&self.fences.keyspace, self.fences.transport.stripes());
        let hash = self.hash(&keys[0]);
        let stripe = stripes.map_or("", |stripes| stripes.suffix(stripes.of(&keys[0])));
        Scope::enclosing(&self.family, tenant, resource).for_each(|scope| {
            keys.push_with(|out| {
                keyspace.push_fence_key(out, scope);
                out.push_str(stripe);
            });
        });
        let scopes = keys.len() - 1;
        if !tags.is_empty() {
            let tags = sorted_tags(keyspace, tags.iter().map(FenceId::borrowed))?;
            tags.iter().for_each(|tag| keys.push(tag.key()));
        }
        Ok(Target { keys, scopes, hash, ttl: shorter(self.expiry.ttl, ttl) })
    }

    /// A validated read that takes nothing from copies.
    pub(crate) async fn read(&self, target: &Target) -> Result<Lookup> {
        self.read_with(target, &mut &*self.fences.transport).await
    }

    #[inline]
    pub(crate) fn read_with(
        &self,
        target: &Target,
        reader: &mut impl Reader,
    ) -> impl Future<Output = Result<Lookup>> {
        invalidate::resume(&self.fences);
        Lookup::read(
            &self.fences,
            &self.tag_memo,
            (target, reader),
            (self.encoding, self.expiry.grace()),
        )
    }

    /// Whether a read found an entry that is valid, or only expired and by less than `grace`.
    pub(crate) fn is_usable(&self, lookup: &Lookup, grace: Duration) -> bool {
        let status = &lookup.status;
        match (status.miss, status.header) {
            (Some(Miss::Expired), Some(header)) => {
                header.encoding == self.encoding && status.now < header.deadline.after(Some(grace))
            }
            (miss, _) => miss.is_none(),
        }
    }

    /// When an entry expires or should be refreshed.
    #[inline]
    pub(crate) fn refresh_time(&self, header: &Header) -> Timestamp {
        if self.expiry.refresh_ahead.is_zero() || header.deadline == Timestamp::NEVER {
            return header.deadline;
        }
        let window = self.expiry.refresh_ahead.min(header.ttl / 2);
        Timestamp(header.deadline.0.saturating_sub(window.as_millis() as u64))
    }

    /// How long the store keeps an entry with this TTL.
    pub(crate) fn retention(&self, ttl: Option<Duration>) -> Option<Duration> {
        ttl.map(|ttl| ttl.saturating_add(self.expiry.grace()))
    }

    /// The TTL of fences for an entry with `ttl` that is written up to `delay` from now.
    pub(crate) fn fence_ttl(&self, ttl: Option<Duration>, delay: Duration) -> FenceTtl {
        FenceTtl::outlasting(self.retention(self.expiry.ttl.or(ttl)), delay)
    }

    /// The record to store, and how long the store should keep it.
    pub(crate) fn record(
        &self,
        target: &Target,
        validators: record::Validators<'_>,
        payload: &[u8],
        ttl: Option<Duration>,
        now: Timestamp,
    ) -> (Bytes, Option<Duration>) {
        let jitter = self.expiry.jitter;
        let ttl = ttl.map(|ttl| match jitter > 0.0 {
            true => ttl.saturating_sub(ttl.mul_f64(jitter * self.fences.random.fraction(now))),
            false => ttl,
        });
        let (encoding, deadline) = (self.encoding, now.after(ttl));
        // Noise in the recorded TTL makes a value that is written again differ from the entry
        // that was invalidated, so that what was derived from that one stays dead.
        let noise = self.fences.random.next(now)
            % ttl.map_or(1 << 32, |ttl| (ttl.as_secs().min(1 << 28) + 1) * 16);
        let recorded = ttl.unwrap_or_default().saturating_add(Duration::from_millis(noise));
        let header = Header { encoding, deadline, ttl: recorded };
        (record::entry(target.hash, header, validators, payload), self.retention(ttl))
    }

    /// Returns the record, unless nothing may be stored at present.
    pub(crate) async fn set(&self, target: &Target, payload: &[u8]) -> Result<Option<Bytes>> {
        let record = self.write(target, payload).await?;
        self.fences.read_leases.outwait().await;
        Ok(record)
    }

    /// Stamps with the fences' last known values if the store confirms them, or else reads them.
    async fn write(&self, target: &Target, payload: &[u8]) -> Result<Option<Bytes>> {
        let (fences, transport) = (&*self.fences, &self.fences.transport);
        let _change = fences.watches.change(target.entry());
        let (now, ttl) = (fences.now(), self.fence_ttl(target.ttl, Duration::ZERO));
        let ids: SmallVec<[_; 6]> = target.fences().collect();
        let set = |stamps: &[Stamp]| {
            let (scopes, tags) = stamps.split_at(target.scopes);
            let names = ids[target.scopes..].iter().map(|tag| tag.name(&fences.keyspace));
            let tags: Vec<_> = names.zip(tags.iter().copied()).collect();
            let (value, ttl) = self.record(target, (scopes, &tags, &[]), payload, target.ttl, now);
            (value.clone(), Action::Set { value, ttl }.on(target.entry()))
        };

        let mut receipt = Receipt::new(transport);
        let recall = |era| ids.iter().map(|id| fences.recall(id, ttl, (era, now))).collect();
        let recalled: Option<Stamps> = transport.trust.era(&[]).and_then(recall);
        let mut stamps = None;
        if let Some(recalled) = recalled {
            // One server reads before it writes, so an entry with stale stamps is never a hit.
            let rides_along = transport.stripes().is_none();
            let (record, write) = rides_along.then(|| set(&recalled)).unzip();
            let writes = write.into_iter().collect();
            let call = transport.submit(Kind::Write, target.keys.iter().skip(1), writes);
            let answer = receipt.noted(call.answer().await);
            let mut is_confirmed = true;
            for (read, stamp) in recalled.iter().enumerate() {
                is_confirmed &= answer.value(read)?.is_some_and(|found| Stamp::of(found) == *stamp);
            }
            answer.outcomes().try_for_each(|outcome| outcome.map(drop))?;
            if is_confirmed && rides_along {
                return match fences.history.acknowledge(&mut receipt).await? {
                    Some(_) => Ok(record),
                    None => Box::pin(self.remove(target.entry())).await.map(|()| None),
                };
            }
            stamps = receipt.era().filter(|_| is_confirmed).map(|_| recalled);
        }
        let slow = async {
            // A server that is not trusted may be ahead of the real one, whose counter would then
            // come to match a stamp by being bumped.
            while stamps.is_none() && fences.history.is_ready().await? {
                let read = fences.stamps(&ids, ttl, &mut receipt).await?;
                stamps = receipt.era().map(|_| read);
                if stamps.is_none() {
                    fences.history.retry_read(&mut receipt).await?;
                }
            }
            if let Some(stamps) = stamps {
                let (record, write) = set(&stamps);
                receipt.write_one(Kind::Write, write).await?;
                if fences.history.acknowledge(&mut receipt).await?.is_some() {
                    return Ok(Some(record));
                }
            }
            self.remove(target.entry()).await.map(|()| None)
        };
        Box::pin(slow).await
    }

    pub(crate) async fn remove(&self, entry: &str) -> Result<()> {
        invalidate::all(&self.fences, vec![Invalidation::key(entry)]).await
    }

    /// The caller meant to replace the old value, so a refusal must not leave it to be served.
    pub(crate) async fn after_failed_set(&self, entry: &str, error: Error) -> Error {
        if error.is_outage() {
            return error;
        }
        let Err(cause) = self.remove(entry).await else { return error };
        Error::caused_by(cause.kind(), format!("{error}, and the old value remains"), cause)
    }
}
