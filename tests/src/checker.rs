//! Judges each read against the history of invalidations.
//!
//! A read is stale if its value was settled before some invalidation that covers it began, and
//! that invalidation returned `Ok` before the read began.

use std::collections::HashMap;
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
}

#[derive(Clone, Copy, Debug)]
struct Written {
    origin: Origin,
    /// When its load began, or its `set` ended.
    settled: u64,
    /// A `set` that failed may still land after an invalidation of its key.
    may_land_late: bool,
}

#[derive(Clone, Copy, Debug)]
struct Invalidation {
    began: u64,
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
    /// For a stale read: when it began, and when each invalidation that it missed ended.
    pub stale: Option<(Instant, Vec<Instant>)>,
}

/// What a run did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Calls of the cache.
    pub operations: u64,
    /// Values that came from the cache.
    pub hits: u64,
    /// Calls that returned an error.
    pub errors: u64,
    /// Faults that were injected.
    pub faults: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.operations += other.operations;
        self.hits += other.hits;
        self.errors += other.errors;
        self.faults += other.faults;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operations, hits, errors, faults } = self;
        write!(f, "{operations} operations, {hits} hits, {errors} errors, {faults} faults")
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
    /// Prints each event, timed from this instant.
    pub(crate) trace_from: Option<Instant>,
}

#[derive(Debug, Default)]
struct History {
    order: u64,
    values: Vec<Written>,
    invalidations: HashMap<Cover, Vec<Invalidation>>,
}

impl History {
    fn tick(&mut self) -> Tick {
        self.order += 1;
        Tick { order: self.order, time: Instant::now() }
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
        self.violations.lock().push(Violation { description, stale: None });
    }

    pub(crate) fn tick(&self) -> Tick {
        self.history.lock().tick()
    }

    /// A value that no invalidation covers until it is [settled](Self::settle).
    pub(crate) fn new_value(&self, origin: Origin) -> usize {
        let mut history = self.history.lock();
        history.values.push(Written { origin, settled: u64::MAX, may_land_late: false });
        history.values.len() - 1
    }

    pub(crate) fn settle(&self, value: usize, may_land_late: bool) {
        let mut history = self.history.lock();
        let settled = history.tick().order;
        history.values[value] = Written { settled, may_land_late, ..history.values[value] };
    }

    pub(crate) fn invalidated(&self, cover: Cover, began: Tick, client: usize) {
        let mut history = self.history.lock();
        let invalidation = Invalidation { began: began.order, ended: history.tick(), client };
        history.invalidations.entry(cover).or_default().push(invalidation);
    }

    pub(crate) fn observe(&self, read: Read, value: usize) {
        self.trace(format_args!("client {} got value {value}", read.client));
        let history = self.history.lock();
        let Some(written) = history.values.get(value).filter(|v| v.origin.slot == read.slot) else {
            return self.fail(format!("{read:?} returned {value}, which was never written there"));
        };
        self.tally.lock().hits += u64::from(written.settled < read.began.order);

        let Origin { slot, subject, is_grouped } = written.origin;
        let mut covers = slot.map(Slot::scopes).unwrap_or_default();
        covers.extend(slot.filter(|_| !written.may_land_late).map(Cover::Key));
        covers
            .extend(slot.filter(|_| is_grouped).map(|slot| Cover::Group(slot.family, slot.tenant)));
        covers.extend(subject.map(Cover::Subject));
        let must_show = |invalidation: &&Invalidation| {
            let is_past_bound = |bound| invalidation.ended.time + bound <= read.began.time;
            invalidation.began > written.settled
                && invalidation.ended.order < read.began.order
                && (invalidation.client == read.client || read.near_bound.is_none_or(is_past_bound))
        };
        let (mut missed, mut ends) = (Vec::new(), Vec::new());
        for cover in covers {
            let all = history.invalidations.get(&cover).into_iter().flatten();
            let since =
                all.rev().take_while(|invalidation| invalidation.ended.order > written.settled);
            for invalidation in since.filter(must_show) {
                missed.push(cover);
                ends.push(invalidation.ended.time);
            }
        }
        if let Some(cover) = missed.first() {
            let description = format!(
                "client {} read value {value} after {cover:?} was invalidated",
                read.client
            );
            self.trace(format_args!("STALE: {description}"));
            self.violations
                .lock()
                .push(Violation { description, stale: Some((read.began.time, ends)) });
        }
    }
}
