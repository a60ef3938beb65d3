//! Reading, seeding and advancing the fences of one keyspace.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use keyspace_core::Keyspace;
use quick_cache::sync::Cache;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::backlog::{Backlog, Covered, Invalidation};
use super::history::HistoryWatch;
use super::hold_keys::HoldKeys;
use super::id::FenceId;
use super::marker::MarkerCheck;
use super::read_leases::{ReadLeases, longest_term};
use super::watches::{Change, Watches};
use crate::clock::{Clock, Timestamp};
use crate::error::{Error, ErrorKind, Result};
use crate::format::{Stamp, Stamps, counter_seed, parse_counter, salted};
use crate::random::Random;
use crate::store::{Action, Bytes, Outcome, Write};
use crate::transport::{Answer, Era, Kind, Receipt, Transport};

const REMEMBERED_FENCES: usize = 50_000;
/// Each further try needs the counter to have vanished again in between.
const BUMP_TRIES: usize = 4;

/// How long a fence must live to outlast an entry. `None` is for ever.
#[derive(Clone, Copy)]
pub(crate) struct FenceTtl {
    needed: Option<Duration>,
    /// More than is needed, so that few writes have to extend it.
    pub(crate) granted: Option<Duration>,
}

impl FenceTtl {
    /// For an entry that is written up to `delay` from now and then kept for `retention`.
    pub(crate) fn outlasting(retention: Option<Duration>, delay: Duration) -> Self {
        let needed = retention.map(|retention| retention.saturating_add(delay));
        let granted = needed.map(|needed| {
            let twice = needed.saturating_mul(2);
            let rounded = twice.as_secs().saturating_add(u64::from(twice.subsec_nanos() > 0));
            Duration::from_secs(rounded.max(1))
        });
        Self { needed, granted }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct FenceSettings {
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) random_seed: Option<u64>,
    pub(crate) trust: Duration,
    pub(crate) may_replace_list: bool,
    pub(crate) read_lease: Duration,
}

/// One client's keyspace on its store.
pub(crate) struct Fences {
    pub(crate) transport: Arc<Transport>,
    pub(crate) keyspace: Keyspace,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) random: Arc<Random>,
    pub(crate) history: Arc<HistoryWatch>,
    pub(crate) holds: HoldKeys,
    pub(crate) backlog: Backlog,
    pub(crate) watches: Arc<Watches>,
    /// Whether the store may report changes to the keys that are watched.
    pub(crate) can_track: bool,
    pub(crate) read_leases: Arc<ReadLeases>,
    pub(crate) churn: FenceId<'static>,
    /// The stamp that each fence had when this client last extended it, and until when.
    /// It only saves requests: the store confirms every stamp.
    memo: OnceLock<Cache<u64, (Stamp, Timestamp)>>,
}

impl Fences {
    pub(crate) fn new(transport: Transport, keyspace: Keyspace, settings: FenceSettings) -> Self {
        let FenceSettings { clock, random_seed, trust, may_replace_list, read_lease } = settings;
        let (transport, random) = (Arc::new(transport), Arc::new(Random::new(random_seed)));
        let watches = Watches::new(random.next(Timestamp::default()));
        let can_track = transport.store().listen(Arc::<Watches>::downgrade(&watches));
        let may_be_leased = can_track || transport.store().may_have_read_leases();
        let longest = if may_be_leased { longest_term(trust) } else { Duration::ZERO };
        let (place, sources) = ((transport.clone(), &keyspace), (clock.clone(), random.clone()));
        let check =
            MarkerCheck::new(place.clone(), sources.clone(), (trust, longest), may_replace_list);
        let history = HistoryWatch::new(transport.clone(), trust, check);
        let holds = HoldKeys::new(place, history.clone(), random.clone());
        let notice = (transport.clone(), history.clone(), keyspace.read_lease_key());
        Self {
            read_leases: ReadLeases::new(notice, sources, [trust, longest, read_lease]),
            churn: FenceId::churn(&keyspace),
            backlog: Backlog::default(),
            memo: OnceLock::new(),
            transport,
            keyspace,
            clock,
            random,
            history,
            holds,
            watches,
            can_track,
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Timestamp {
        Timestamp::now(&*self.clock)
    }

    /// The keys that an invalidation deletes.
    pub(super) fn keys_of(&self, item: &Invalidation) -> Vec<String> {
        match item.of {
            Covered::Key => vec![item.key.to_string()],
            Covered::Fence => FenceId::from_key(&item.key).copies(self.transport.stripes()),
            Covered::Epoch(_) => Vec::new(),
        }
    }

    /// To be held while an invalidation is sent.
    pub(super) fn changes(&self, item: &Invalidation) -> Vec<Change<'_>> {
        self.keys_of(item).iter().map(|key| self.watches.change(key)).collect()
    }

    /// The fence's last stamp, if with that stamp it is sure to live long enough.
    pub(crate) fn recall(
        &self,
        fence: &FenceId<'_>,
        ttl: FenceTtl,
        (era, now): (Era, Timestamp),
    ) -> Option<Stamp> {
        let (stamp, until) = self.memo.get()?.get(&memo_key(fence, era))?;
        (until >= now.after(ttl.needed)).then_some(stamp)
    }

    /// The write that creates a missing fence with a fresh seed, and extends an existing one.
    pub(crate) fn keep(&self, fence: &FenceId<'_>, ttl: FenceTtl, now: Timestamp) -> Write {
        keep_or_create(fence, counter_seed(self.random.next(now)), ttl)
    }

    /// Reads or creates each fence, and makes it outlast `ttl`.
    pub(crate) async fn stamps(
        &self,
        ids: &[FenceId<'_>],
        ttl: FenceTtl,
        receipt: &mut Receipt<'_>,
    ) -> Result<Stamps> {
        let now = self.now();
        let keeps = ids.iter().map(|fence| self.keep(fence, ttl, now)).collect();
        let answer = receipt.write(Kind::Write, keeps).await;
        self.kept_stamps(&answer, ids, (ttl, now), receipt).await
    }

    /// The stamps in an answer whose first writes kept the fences, at `now`.
    pub(crate) async fn kept_stamps(
        &self,
        answer: &Answer,
        ids: &[FenceId<'_>],
        (ttl, now): (FenceTtl, Timestamp),
        receipt: &mut Receipt<'_>,
    ) -> Result<Stamps> {
        let mut stamps = Stamps::new();
        for (index, fence) in ids.iter().enumerate() {
            let (_, stamp) = self.kept(fence, answer.outcome(index)?, ttl, receipt).await?;
            if let Some(era) = receipt.era() {
                let memo = self.memo.get_or_init(|| Cache::new(REMEMBERED_FENCES));
                memo.insert(memo_key(fence, era), (stamp, now.after(ttl.granted)));
            }
            stamps.push(stamp);
        }
        Ok(stamps)
    }

    /// What a keep found. Junk is replaced, since deleting a fence is always safe.
    pub(crate) async fn kept(
        &self,
        fence: &FenceId<'_>,
        outcome: &Outcome,
        ttl: FenceTtl,
        receipt: &mut Receipt<'_>,
    ) -> Result<(u64, Stamp)> {
        if let Some(found) = counter(outcome) {
            return Ok(found);
        }
        Box::pin(receipt.write_one(Kind::Write, Action::Delete.on(fence.key()))).await?;
        let keep = self.keep(fence, ttl, self.now());
        counter(&Box::pin(receipt.write_one(Kind::Write, keep)).await?).ok_or_else(|| {
            Error::new(ErrorKind::Refused, "something else keeps overwriting one of the fences")
        })
    }

    /// A subject's generation and stamp. Its counter is created if it is missing.
    pub(crate) async fn generation(&self, id: &FenceId<'_>, ttl: FenceTtl) -> Result<(u64, Stamp)> {
        id.check(&self.keyspace)?;
        let mut receipt = Receipt::new(&self.transport);
        loop {
            let outcome = receipt.write_one(Kind::Write, self.keep(id, ttl, self.now())).await?;
            let (counter, stamp) = self.kept(id, &outcome, ttl, &mut receipt).await?;
            if let Some(era) = self.history.acknowledge(&mut receipt).await? {
                let unsettled =
                    || Error::new(ErrorKind::Unconfirmed, "the keyspace has not settled");
                return era.map(|era| (salted(counter, era.salt), stamp)).ok_or_else(unsettled);
            }
        }
    }

    /// The subject's stamp, if it has this generation.
    pub(crate) async fn current(&self, id: &FenceId<'_>, generation: u64) -> Result<Option<Stamp>> {
        id.check(&self.keyspace)?;
        let (mut receipt, mark) = (Receipt::new(&self.transport), self.backlog.mark());
        loop {
            let value = receipt.read_one(id.key()).await?;
            if let Some(era) = receipt.era() {
                let is_hidden = mark.is_some_and(|mark| self.backlog.hides(mark, [id.key()]));
                let is_current = |value: &Bytes| {
                    parse_counter(value).map(|n| salted(n, era.salt)) == Some(generation)
                };
                return Ok(value
                    .filter(|value| !is_hidden && is_current(value))
                    .map(|value| Stamp::of(&value)));
            } else if !self.history.retry_read(&mut receipt).await? {
                return Ok(None);
            }
        }
    }

    /// Moves the counter to a value that no other bump returns.
    ///
    /// Creating is a step apart from incrementing, which a network may deliver twice.
    pub(super) async fn advance(
        &self,
        id: &FenceId<'_>,
        ttl: FenceTtl,
        receipt: &mut Receipt<'_>,
    ) -> Result<Option<u64>> {
        let kind = Kind::Invalidation;
        for _ in 0..BUMP_TRIES {
            if let Some((number, _)) =
                counter(&receipt.write_one(kind, Action::Increment.on(id.key())).await?)
            {
                return Ok(Some(number));
            }
            let seed = counter_seed(self.random.next(self.now()));
            match counter(&receipt.write_one(kind, keep_or_create(id, seed, ttl)).await?) {
                Some((number, _)) if number == seed => return Ok(Some(seed)),
                Some(_) => {}
                None => drop(receipt.write_one(kind, Action::Delete.on(id.key())).await?),
            }
        }
        Ok(None)
    }
}

/// A counter that has gone back can be bumped to a value that it had in an earlier era.
fn memo_key(fence: &FenceId<'_>, era: Era) -> u64 {
    xxh3_64_with_seed(fence.key().as_bytes(), era.salt)
}

fn keep_or_create(fence: &FenceId<'_>, seed: u64, ttl: FenceTtl) -> Write {
    Action::Keep { initial: seed.to_string().into(), ttl: ttl.granted }.on(fence.key())
}

fn counter(outcome: &Outcome) -> Option<(u64, Stamp)> {
    let Outcome::Value(value) = outcome else { return None };
    Some((parse_counter(value)?, Stamp::of(value)))
}
