//! Judges each read against the history of invalidations.
//!
//! A read is stale if its value was settled before some invalidation that covers it began, and
//! that invalidation returned `Ok` before the read began. So is a read of a value that was loaded
//! from such a value. A commit under a hold that survives is an invalidation that takes no time.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::{Cover, Slot};

/// A point in the history.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tick {
    order: u64,
    pub(crate) time: Instant,
}

/// Where a cached value came from. The value itself is its index.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    /// `None` for a generation that the workload holds.
    pub(crate) slot: Option<Slot>,
    pub(crate) subject: Option<usize>,
    pub(crate) is_grouped: bool,
    /// The tenant that its loader named.
    pub(crate) tenant: Option<usize>,
}

#[derive(Clone, Debug)]
struct Written {
    origin: Origin,
    /// When its load began, or its `set` ended.
    settled: u64,
    /// A `set` that failed may still land after an invalidation of its key.
    may_land_late: bool,
    is_loaded: bool,
    /// The cached values that its loader used.
    sources: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
struct Invalidation {
    began: u64,
    /// The same, but for a commit: when it took effect. Only loads are covered until then.
    covers_loads_until: u64,
    ended: Tick,
    client: usize,
}

/// A read, as its caller saw it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Read {
    pub(crate) began: Tick,
    pub(crate) slot: Option<Slot>,
    pub(crate) client: usize,
    /// How long other clients' invalidations may take to show.
    pub(crate) near_bound: Option<Duration>,
}

/// A broken promise.
#[derive(Debug)]
pub struct Violation {
    /// What happened.
    pub description: String,
}

/// What a run did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Calls of the cache.
    pub operations: u64,
    /// Values that came from the cache.
    pub hits: u64,
    /// Hits on local copies that a barrier confirmed.
    pub local_hits: u64,
    /// Hits on local copies under a lease.
    pub leased_hits: u64,
    /// Calls that returned an error.
    pub errors: u64,
    /// Faults that were injected.
    pub faults: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.operations += other.operations;
        self.hits += other.hits;
        self.local_hits += other.local_hits;
        self.leased_hits += other.leased_hits;
        self.errors += other.errors;
        self.faults += other.faults;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operations, hits, local_hits, leased_hits, errors, faults } = self;
        write!(
            f,
            "{operations} operations, {hits} hits ({local_hits} local, {leased_hits} \
             leased), {errors} errors, {faults} faults"
        )
    }
}

/// The history that all the processes of a run share.
#[derive(Debug, Default)]
pub struct Checker {
    history: Mutex<History>,
    /// What the run has done.
    pub tally: Mutex<Tally>,
    /// The promises that it has broken.
    pub violations: Mutex<Vec<Violation>>,
    /// Whether the store keeps every hold, so that a commit counts at once.
    pub(crate) holds_survive: bool,
    /// Prints each event, timed from this instant.
    pub(crate) trace_from: Option<Instant>,
}

#[derive(Debug, Default)]
struct History {
    order: u64,
    values: Vec<Written>,
    taken: HashSet<usize>,
    invalidations: HashMap<Cover, Vec<Invalidation>>,
}

impl History {
    fn tick(&mut self) -> Tick {
        self.order += 1;
        Tick { order: self.order, time: Instant::now() }
    }

    /// An invalidation that should have kept this read from using this value.
    fn missed(&self, written: &Written, read: Read) -> Option<Cover> {
        let Origin { slot, subject, is_grouped, tenant } = written.origin;
        let mut covers = slot.map(Slot::scopes).unwrap_or_default();
        covers.extend(slot.filter(|_| !written.may_land_late).map(Cover::Key));
        covers
            .extend(slot.filter(|_| is_grouped).map(|slot| Cover::Group(slot.family, slot.tenant)));
        covers.extend(subject.map(Cover::Subject));
        if let (Some(slot), Some(_)) = (slot, tenant) {
            covers.extend([Cover::Scope(None, tenant), Cover::Scope(Some(slot.family), tenant)]);
        }
        let must_show = |invalidation: &Invalidation| {
            let is_past_bound = |bound| invalidation.ended.time + bound <= read.began.time;
            let Invalidation { began, covers_loads_until, .. } = *invalidation;
            written.settled < if written.is_loaded { covers_loads_until } else { began }
                && invalidation.ended.order < read.began.order
                && (invalidation.client == read.client || read.near_bound.is_none_or(is_past_bound))
        };
        covers.into_iter().find(|cover| {
            let all = self.invalidations.get(cover).into_iter().flatten();
            all.rev()
                .take_while(|invalidation| invalidation.ended.order > written.settled)
                .any(must_show)
        })
    }
}

impl Checker {
    pub(crate) fn trace(&self, event: fmt::Arguments<'_>) {
        if let Some(start) = self.trace_from {
            println!("{:>6} ms  {event}", start.elapsed().as_millis());
        }
    }

    pub(crate) fn fault(&self, what: fmt::Arguments<'_>) {
        self.tally.lock().faults += 1;
        self.trace(format_args!("fault: {what}"));
    }

    pub(crate) fn fail(&self, description: String) {
        self.violations.lock().push(Violation { description });
    }

    pub(crate) fn tick(&self) -> Tick {
        self.history.lock().tick()
    }

    /// A value that no invalidation covers until it is [settled](Self::settle).
    pub(crate) fn new_value(&self, origin: Origin, is_loaded: bool) -> usize {
        let mut history = self.history.lock();
        history.values.push(Written {
            origin,
            settled: u64::MAX,
            may_land_late: false,
            is_loaded,
            sources: Vec::new(),
        });
        history.values.len() - 1
    }

    pub(crate) fn settle(&self, value: usize, may_land_late: bool) {
        let mut history = self.history.lock();
        let settled = history.tick().order;
        let written = &mut history.values[value];
        (written.settled, written.may_land_late) = (settled, may_land_late);
    }

    pub(crate) fn derive(&self, value: usize, source: usize) {
        self.trace(format_args!("value {value} comes from value {source}"));
        self.history.lock().values[value].sources.push(source);
    }

    pub(crate) fn invalidated(&self, cover: Cover, began: Tick, client: usize) {
        self.add(cover, (began, began), client);
    }

    /// A commit has just taken effect, under a hold that was asked for at `began`.
    pub(crate) fn committed(&self, cover: Cover, began: Tick, client: usize) {
        self.trace(format_args!("client {client} commits {cover:?}"));
        if self.holds_survive {
            self.add(cover, (began, self.tick()), client);
        }
    }

    fn add(&self, cover: Cover, (began, effect): (Tick, Tick), client: usize) {
        let mut history = self.history.lock();
        let invalidation = Invalidation {
            began: began.order,
            covers_loads_until: effect.order,
            ended: history.tick(),
            client,
        };
        history.invalidations.entry(cover).or_default().push(invalidation);
    }

    pub(crate) fn taken(&self, value: usize) {
        if !self.history.lock().taken.insert(value) {
            self.fail(format!("value {value} was taken twice"));
        }
    }

    pub(crate) fn observe(&self, read: Read, value: usize) {
        self.trace(format_args!("client {} got value {value}", read.client));
        let history = self.history.lock();
        let Some(written) = history.values.get(value).filter(|v| v.origin.slot == read.slot) else {
            return self.fail(format!("{read:?} returned {value}, which was never written there"));
        };
        self.tally.lock().hits += u64::from(written.settled < read.began.order);

        let (mut unchecked, mut seen) = (vec![value], HashSet::new());
        while let Some(source) = unchecked.pop() {
            let written = &history.values[source];
            unchecked.extend(written.sources.iter().filter(|source| seen.insert(**source)));
            if let Some(cover) = history.missed(written, read) {
                let client = read.client;
                let description = format!(
                    "client {client} read value {value} after {cover:?} invalidated value {source}"
                );
                self.trace(format_args!("STALE: {description}"));
                return self.fail(description);
            }
        }
    }
}
