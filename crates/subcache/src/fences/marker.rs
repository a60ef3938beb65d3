//! Comparing the servers' histories with the keyspace's marker, and clearing when they differ.
//!
//! A new history first settles for longer than any client trusts the old one. Only then is the
//! keyspace cleared, so the clear also kills whatever was loaded while an invalidation could
//! still be acknowledged by a server that was being replaced.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use keyspace_core::{Keyspace, Scope};
use tokio::time::{Instant, sleep, timeout_at};

use super::FenceId;
use super::servers::Servers;
use crate::clock::{Clock, Timestamp};
use crate::error::{Error, ErrorKind, Result};
use crate::format::Marker;
use crate::random::Random;
use crate::store::{Action, Bytes, History, Outcome, Past, Shard, Stripes, head};
use crate::transport::{Era, Kind, Transport};

/// A settling marker's age is this less the TTL that it has left, by the server's clock.
const SETTLING_TTL: Duration = Duration::from_secs(29 * 24 * 3600);
/// Each further try needs another client to have changed the marker in between.
const TRIES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Trusted(Era),
    /// Other clients may still be hitting elsewhere, so invalidations must wait.
    Settling,
    /// Nobody hits anywhere, but the keyspace cannot be cleared yet. Invalidations count.
    Suspended,
}

/// The marker in one stripe, or on one server.
struct Replica {
    shard: Shard,
    key: String,
    bytes: Option<Bytes>,
    marker: Option<Marker>,
}

/// What one client knows of the marker.
pub(super) struct MarkerCheck {
    transport: Arc<Transport>,
    clock: Arc<dyn Clock>,
    random: Arc<Random>,
    key: String,
    everything: FenceId<'static>,
    trust: Duration,
    longest_lease: Duration,
    may_replace_list: bool,
    /// A server that the last check did not wait for has turned out to have another marker.
    is_contested: Arc<AtomicBool>,
    /// When the last check ended.
    checked: Option<Instant>,
    /// The last era, which is put back if a list's servers lose their markers.
    era: Era,
    /// The settling era, and since when every server that answers has shown it.
    settling: Option<(Era, Instant)>,
    /// For which histories, since when and until when this client has kept it from settling.
    unsettled: Option<(Vec<History>, Instant, Instant)>,
}

impl MarkerCheck {
    pub(super) fn new(
        (transport, keyspace): (Arc<Transport>, &Keyspace),
        (clock, random): (Arc<dyn Clock>, Arc<Random>),
        (trust, longest_lease): (Duration, Duration),
        may_replace_list: bool,
    ) -> Self {
        let (key, everything) = (keyspace.marker_key(), FenceId::scope(keyspace, Scope::All));
        let (is_contested, checked, era, settling, unsettled) = Default::default();
        Self {
            transport,
            clock,
            random,
            key,
            everything,
            trust,
            longest_lease,
            may_replace_list,
            is_contested,
            checked,
            era,
            settling,
            unsettled,
        }
    }

    /// The confirmed histories and their standing, or `None` for a store that has none.
    pub(super) async fn run(&mut self) -> Result<Option<(Vec<History>, Standing)>> {
        let asked = Instant::now();
        let Some(mut servers) = Servers::survey(&self.transport).await? else { return Ok(None) };
        let mut standing = None;
        for _ in 0..TRIES {
            let replicas = self.read(&servers).await?;
            standing = match self.valid_marker(&servers, &replicas) {
                Some(marker) => self.adopt(&servers, &replicas, marker).await,
                // An old survey may name a history that the marker has rightly moved on from.
                None if asked.elapsed() >= self.trust => Some(Standing::Settling),
                None if self.has_grown(&mut servers, &replicas).await? => None,
                None => self.settle(&servers, &replicas, asked).await?,
            };
            if standing.is_some() {
                break;
            }
        }
        Ok(Some((servers.histories(), standing.unwrap_or(Standing::Settling))))
    }

    /// A node that seems to have vanished may have joined the cluster since the survey. Only a
    /// survey that is later than the marker can tell, and if so it takes the first one's place.
    async fn has_grown(&self, servers: &mut Servers, replicas: &[Replica]) -> Result<bool> {
        let markers = replicas.iter().filter_map(|replica| replica.marker.as_ref());
        let unknown: Vec<_> =
            markers.flat_map(|marker| &marker.histories).filter(|h| !servers.has(h)).collect();
        let is_cluster = servers.list.is_none() && self.transport.stripes().is_some();
        if !is_cluster || !servers.is_complete || unknown.is_empty() {
            return Ok(false);
        }
        let later = Servers::survey(&self.transport).await?;
        let later =
            later.filter(|later| !later.is_complete || unknown.iter().any(|h| later.has(h)));
        Ok(later.map(|later| *servers = later).is_some())
    }

    /// The copies on the servers that answer.
    async fn read(&mut self, servers: &Servers) -> Result<Vec<Replica>> {
        let transport = &*self.transport;
        let mut places: Vec<(Shard, String)> = match (servers.list, transport.stripes()) {
            (Some(count), _) => (0..count).map(|n| (Shard(n as u8), self.key.clone())).collect(),
            (None, None) => vec![(Shard(0), self.key.clone())],
            (None, Some(stripes)) => {
                let keys = stripes.suffixes().map(|suffix| self.key.clone() + suffix);
                keys.map(|key| (transport.shard(&key), key)).collect()
            }
        };
        places.sort_by_key(|(shard, _)| shard.0);
        let mut reads = FuturesUnordered::new();
        for places in places.chunk_by(|a, b| a.0 == b.0) {
            let keys = places.iter().map(|(_, key)| key.as_str());
            // This queue is short, and is tried even while its server seems to be down.
            let call = transport.submit_to(places[0].0, Kind::Invalidation, keys, Vec::new());
            let places = places.to_vec();
            reads.push(async move { (places, call.answer().await) });
        }
        // A client that has been watching need not let one slow server cost it the others. Nor
        // need one whose survey has left a server out, since that one's answer would not count.
        let is_watching = self.checked.is_some_and(|checked| checked.elapsed() < self.trust);
        let is_warned = self.is_contested.swap(false, Relaxed);
        let may_hurry = (is_watching && !is_warned) || !servers.is_complete;
        let (mut replicas, mut failure) = (Vec::new(), None);
        let mut deadline = Instant::now() + transport.timeout() * 2;
        while let Ok(Some((places, answer))) = timeout_at(deadline, reads.next()).await {
            if let Err(error) = answer.value(0) {
                failure = Some(error);
            } else if servers.gave(&answer) {
                for (read, (shard, key)) in places.iter().cloned().enumerate() {
                    let bytes = answer.value(read)?.cloned();
                    let marker = bytes.as_deref().and_then(Marker::parse);
                    replicas.push(Replica { shard, key, bytes, marker });
                }
                if may_hurry {
                    deadline = deadline.min(Instant::now() + self.trust / 5);
                }
            }
        }
        if servers.list.is_some() && !reads.is_empty() {
            // The slow server may be the only one that another list shares with this one.
            let (own, trust, is_contested) =
                (servers.histories(), transport.trust.clone(), self.is_contested.clone());
            tokio::spawn(reads.for_each(move |(_, answer)| {
                let marker = answer.value(0).ok().flatten().map(|bytes| Marker::parse(bytes));
                if marker.is_some_and(|marker| {
                    marker.is_none_or(|m| !m.is_settled || m.histories != own)
                }) {
                    is_contested.store(true, Relaxed);
                    trust.set(None);
                }
                std::future::ready(())
            }));
        }
        self.checked = Some(Instant::now());
        let changed = || Error::new(ErrorKind::Unavailable, "the primary has just changed");
        if replicas.is_empty() { Err(failure.unwrap_or_else(changed)) } else { Ok(replicas) }
    }

    /// The marker to go on with, if the keyspace needs no clear.
    fn valid_marker(&self, servers: &Servers, replicas: &[Replica]) -> Option<Marker> {
        let present = replicas.iter().filter(|replica| replica.bytes.is_some());
        let markers: Vec<_> =
            present.map(|replica| replica.marker.as_ref()).collect::<Option<_>>()?;
        let is_settled = |era| markers.iter().any(|marker| marker.era == era && marker.is_settled);
        let newest = markers.iter().max_by_key(|marker| (marker.era, marker.is_settled));
        let listed = newest.map_or(&[][..], |marker| &marker.histories);
        let is_valid = servers.follow(listed)
            && markers
                .iter()
                .all(|marker| is_settled(marker.era) && servers.follow(&marker.histories));
        let era = newest.map(|marker| marker.era).or(servers.list.map(|_| self.era));
        let histories = servers.listing(listed);
        is_valid.then(|| Marker { is_settled: true, era: era.unwrap_or_default(), histories })
    }

    /// `None` if another client changed the marker first.
    async fn adopt(
        &mut self,
        servers: &Servers,
        replicas: &[Replica],
        marker: Marker,
    ) -> Option<Standing> {
        // Only lists can be claimed by two clients at once. A refusal leaves it as it was found.
        let is_lost = matches!(self.write(replicas, &marker).await, Ok(false));
        if is_lost && servers.list.is_some() {
            return None;
        }
        if self.unsettled.take().is_some() {
            tracing::info!("the keyspace has settled, and caching resumes");
        }
        self.era = marker.era;
        Some(Standing::Trusted(marker.era))
    }

    /// Starts or watches the settling, and at its end clears the keyspace.
    async fn settle(
        &mut self,
        servers: &Servers,
        replicas: &[Replica],
        asked: Instant,
    ) -> Result<Option<Standing>> {
        let histories = servers.histories();
        let markers = || replicas.iter().filter_map(|replica| replica.marker.as_ref());
        let is_other_list = servers.list.is_some() && markers().any(|m| !servers.are_listed(m));
        if is_other_list && !self.may_replace_list {
            let message = "this keyspace is in use with another list of servers";
            return Err(Error::new(ErrorKind::Refused, message));
        }
        if self.unsettled.is_none() {
            let cause = match servers.list {
                Some(_) => {
                    "another list of servers has used it; nothing is cached while two lists are in use"
                }
                None => "its server has been restored or promoted, and may have lost invalidations",
            };
            tracing::warn!("the keyspace will be cleared, because {cause}");
        }
        let is_alone = servers.list.is_none()
            && self.transport.stripes().is_none()
            && servers
                .holders()
                .all(|primary| matches!(primary.past, Past::Empty | Past::Restored));
        if is_alone {
            // Its notice may be older than the read leases that were taken before the restart.
            sleep(self.longest_lease).await;
        }
        let period = if is_alone { Duration::ZERO } else { self.trust * 3 / 2 };
        let begun = markers().filter(|marker| !marker.is_settled && servers.are_listed(marker));
        let begun = begun.max_by_key(|marker| marker.era);
        // A wait that another list has interrupted starts again, as an era that outranks its copies.
        let marker = begun.filter(|_| !is_other_list).cloned().unwrap_or_else(|| {
            let now = Timestamp::now(&*self.clock);
            let least = begun.map_or(now, |marker| Timestamp(marker.era.began.0.saturating_add(1)));
            let era =
                Era { began: now.after(Some(period)).max(least), salt: self.random.next(now) };
            Marker { is_settled: false, era, histories: servers.listing(&[]) }
        });

        let is_shown = replicas.iter().all(|replica| replica.marker.as_ref() == Some(&marker));
        // A clear needs every server, and waiting for one would hold up invalidations on the rest.
        let copies = servers.list.or(self.transport.stripes().map(Stripes::count)).unwrap_or(1);
        let has_settled = is_shown && self.has_settled(replicas, marker.era, period).await;
        if is_alone || has_settled && replicas.len() == copies {
            let settled = Marker {
                is_settled: true,
                histories: servers.listing(&marker.histories),
                ..marker
            };
            match self.finish(servers, replicas, &settled).await {
                Ok(false) => return Ok(None),
                Ok(true) => return Ok(self.adopt(servers, &[], settled).await),
                Err(error) => tracing::debug!(%error, "the keyspace cannot be cleared yet"),
            }
        } else if !is_shown {
            match self.write(replicas, &marker).await {
                Ok(false) => return Ok(None),
                Ok(true) => self.settling = Some((marker.era, Instant::now())),
                // Only the marker stops the clients of another list.
                Err(error) if servers.list.is_some() => return Err(error),
                Err(error) => tracing::debug!(%error, "the marker cannot be written"),
            }
        }

        // After a gap, someone else may have settled it and begun to hit.
        let now = Instant::now();
        let since = self.unsettled.take().filter(|(earlier, _, last)| {
            now < *last + period && histories.iter().all(|history| earlier.contains(history))
        });
        let since = since.map_or(now, |(_, since, _)| since);
        self.unsettled = Some((histories, since, asked));
        Ok(Some(if now >= since + period { Standing::Suspended } else { Standing::Settling }))
    }

    /// The server's timing serves a client that has only just come.
    async fn has_settled(&mut self, replicas: &[Replica], era: Era, period: Duration) -> bool {
        let since = self.settling.filter(|(seen, _)| *seen == era).map(|(_, since)| since);
        if since.is_some_and(|since| since.elapsed() >= period) {
            return true;
        }
        self.settling = Some((era, since.unwrap_or_else(Instant::now)));
        let most_left = SETTLING_TTL - period - self.transport.store().ttl_precision();
        let is_old = |outcome: &Result<Outcome>| matches!(outcome, Ok(Outcome::Expiring(_, left)) if *left <= most_left);
        self.apply(replicas.iter().map(|replica| (replica, Action::Peek))).await.iter().all(is_old)
    }

    async fn finish(
        &self,
        servers: &Servers,
        replicas: &[Replica],
        settled: &Marker,
    ) -> Result<bool> {
        let fences = self.everything.copies(self.transport.stripes());
        let deletes = fences.into_iter().map(|key| Action::Delete.on(key)).collect();
        let answer = self.transport.write(Kind::Invalidation, deletes).answer().await;
        answer.outcomes().try_for_each(is_applied)?;
        Ok(servers.gave(&answer) && self.write(replicas, settled).await?)
    }

    /// Makes every copy say `marker`. `false` if one has changed since it was read.
    async fn write(&self, replicas: &[Replica], marker: &Marker) -> Result<bool> {
        let swaps = replicas.iter().filter(|r| r.marker.as_ref() != Some(marker)).map(|replica| {
            let expected = Bytes::copy_from_slice(head(replica.bytes.as_deref()));
            let ttl = (!marker.is_settled).then_some(SETTLING_TTL);
            (replica, Action::Swap { expected, value: Some(marker.to_bytes()), ttl })
        });
        let outcomes = self.apply(swaps).await;
        if outcomes.iter().any(|outcome| matches!(outcome, Ok(Outcome::Skipped))) {
            return Ok(false);
        }
        outcomes.into_iter().try_for_each(is_applied).map(|()| true)
    }

    fn apply<'r>(
        &self,
        actions: impl Iterator<Item = (&'r Replica, Action)>,
    ) -> impl Future<Output = Vec<Result<Outcome>>> + 'static {
        let calls = actions.map(|(replica, action)| {
            let writes = vec![action.on(&replica.key)];
            let call = self.transport.submit_to(replica.shard, Kind::Invalidation, [], writes);
            async { call.answer().await.outcome(0).cloned() }
        });
        futures_util::future::join_all(calls)
    }
}

/// Replicas need not follow: one that is promoted has a new history, which is judged afresh.
fn is_applied<T>(outcome: Result<T>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::Unconfirmed => Err(error),
        _ => Ok(()),
    }
}
