//! The real `subcache` code on a faulty simulated store, in virtual time. A seed fixes a run.

mod clock;
mod fleet;
mod node;
mod store;
mod streams;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use subcache::{Client, ClientOptions, Error, Keyspace};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use self::clock::SkewedClock;
use self::fleet::{Fleet, Scenario, TRUST};
use self::store::{FaultyStore, TIMEOUT};
use crate::checker::{Checker, Tally};
use crate::model::Slot;
use crate::workload::Process;

const CLIENTS: usize = 3;
const CALLERS_PER_CLIENT: usize = 2;
const STEPS_PER_CALLER: usize = 12;
const SCENARIOS: [Scenario; 12] = {
    use Scenario::*;
    [
        Restarts,
        Restarts,
        Restarts,
        Restarts,
        DyingWriters,
        DyingWriters,
        DyingWriters,
        Failovers,
        Failovers,
        Failovers,
        Failovers,
        TwoLists,
    ]
};

/// Runs one seed, printing its history if `trace`. An error describes the first broken promise.
pub fn run(seed: u64, trace: bool) -> Result<Tally, String> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.map_err(|error| error.to_string())?.block_on(async {
        let mut checker = Checker::default();
        checker.trace_from = trace.then(Instant::now);
        let mut random = Rng::with_seed(seed);
        let scenario = SCENARIOS[random.usize(..SCENARIOS.len())];
        checker.holds_survive = scenario == Scenario::DyingWriters;
        checker.trace(format_args!("{scenario:?}"));
        let checker = Arc::new(checker);
        if let Err(error) = simulate(scenario, &checker, &mut random).await {
            checker.fail(format!("a call failed on a healthy store: {error}"));
        }
        let first =
            checker.violations.lock().first().map(|violation| violation.description.clone());
        first.map_or(Ok(*checker.tally.lock()), Err)
    })
}

async fn simulate(
    scenario: Scenario,
    checker: &Arc<Checker>,
    random: &mut Rng,
) -> Result<(), Error> {
    let keyspace = Keyspace::new("simulation", "")?;
    let fleet =
        Arc::new(Mutex::new(Fleet::new(scenario, &keyspace, checker.clone(), random.fork())));
    // These runs take ten times as long as the others.
    let has_leases = random.u8(..16) == 0;
    let (shared, reports) = (fleet.clone(), checker.clone());
    let process = move |id, skew, has_short_list, random: &mut Rng| {
        let mut options = ClientOptions::new().timeout(TIMEOUT).clock(SkewedClock::new(skew));
        options = options.trust_period(TRUST).random_seed(random.u64(..));
        // None, room for two or three copies, or for all.
        options = options.local_memory([0, 3000, 1 << 16, 1 << 16, 1 << 16][random.usize(..5)]);
        if has_leases && random.u8(..3) > 0 {
            options = options.read_lease(TRUST / 40 * random.u32(1..=6).min(4));
        }
        let store = FaultyStore::connect(&shared, has_short_list);
        let client = Client::with_options(store, keyspace.clone(), options);
        Process::new(id, client, reports.clone(), random)
    };
    // Few slots make races likely.
    let slots: Arc<[Slot]> = (0..random.usize(1..=if has_leases { 2 } else { 4 }))
        .map(|_| Slot::random(random))
        .collect();
    // In a quiet run, a load can outlast a hold with nothing else bumped meanwhile.
    let pace = if scenario == Scenario::DyingWriters && random.bool() { 150 } else { 6 };
    // Copies are hit only if they live through a few reads.
    let has_watchers = has_leases || random.u8(..6) == 0;
    let pace = if has_watchers && random.bool() { pace.max(30) } else { pace };
    let has_two_lists = scenario == Scenario::TwoLists;
    let member = |id| {
        // Entries from a clock that is far off are not copied.
        let kinds = if has_watchers && random.u8(..4) > 0 { 2 } else { 3 };
        let most_skew = [0, 30, 3_600_000][random.usize(..kinds)];
        process(id, random.i64(-most_skew..=most_skew), has_two_lists && id == 1, random)
    };
    let processes: Vec<_> = (0..CLIENTS).map(member).collect();
    let mut callers = JoinSet::new();
    for (id, process) in processes.iter().enumerate() {
        // The lists overlap in time, or follow each other.
        let mut start =
            Duration::from_millis(if has_two_lists { id as u64 * random.u64(..500) } else { 0 });
        if has_watchers {
            let reads = if has_leases { 220 } else { 80 };
            callers.spawn(watch(process.clone(), (start, reads), slots.clone(), random.fork()));
        }
        // Some wait until leases are in force.
        start += if has_leases { TRUST / 2 * random.u32(..8) } else { Duration::ZERO };
        // Now and then long enough for entries and fences to expire.
        let longest_rest =
            if matches!(scenario, Scenario::Failovers | Scenario::TwoLists) { 200 } else { 2500 };
        for _ in 0..CALLERS_PER_CLIENT {
            let (process, slots, mut random) = (process.clone(), slots.clone(), random.fork());
            let (fleet, others) = (fleet.clone(), processes.clone());
            callers.spawn(async move {
                sleep(start).await;
                for _ in 0..STEPS_PER_CALLER {
                    let longest = if random.u8(..60) == 0 { longest_rest } else { pace };
                    sleep(Duration::from_millis(random.u64(..longest))).await;
                    if has_watchers && random.u8(..if has_leases { 120 } else { 16 }) == 0 {
                        fleet.lock().strike_unreported();
                    }
                    let slot = process.step(&slots, &mut random).await;
                    if has_watchers && !has_two_lists {
                        // A stale copy would last only until its client's next barrier.
                        let other = &others[random.usize(..CLIENTS)];
                        other.read(&[slot].into(), &mut random).await;
                    }
                }
            });
        }
    }
    if has_leases {
        // Readers that come and go, with leases of their own.
        let (process, slots, mut random) = (process.clone(), slots.clone(), random.fork());
        callers.spawn(async move {
            for id in CLIENTS + 1..CLIENTS + 3 {
                let start = Duration::from_millis(random.u64(..60));
                let visitor = process(id, 0, false, &mut random);
                watch(visitor.clone(), (start, 80), slots.clone(), random.fork()).await;
                visitor.count_local_hits();
            }
        });
    }
    let nemesis = tokio::spawn(sabotage(fleet.clone(), has_watchers && random.u8(..3) > 0));
    while let Some(ended) = callers.join_next().await {
        if let Err(panic) = ended {
            checker.fail(panic.to_string());
        }
    }
    nemesis.abort();
    processes.into_iter().for_each(|process| process.count_local_hits());
    fleet.lock().heal();
    // For late commands, background loads and backlogs.
    sleep(Duration::from_secs(5)).await;
    clear_takes_exactly_its_scope(&process(CLIENTS, 0, false, random), checker, random).await
}

/// Reads again and again.
async fn watch(
    process: Arc<Process>,
    (start, reads): (Duration, usize),
    slots: Arc<[Slot]>,
    mut random: Rng,
) {
    sleep(start).await;
    for _ in 0..reads {
        sleep(Duration::from_millis(random.u64(..3))).await;
        process.read(&slots, &mut random).await;
    }
}

async fn sabotage(fleet: Arc<Mutex<Fleet>>, is_calm: bool) {
    let longest_pause = [15, 80, 1000][fleet.lock().random.usize(..3)];
    let longest_pause = match fleet.lock().scenario {
        // A lease needs more than a period of trust in which nothing happens.
        _ if is_calm => 200,
        Scenario::Restarts => longest_pause,
        _ => longest_pause.min(50),
    };
    for round in 0.. {
        // Slowing down keeps a run's long idle stretches cheap.
        let pause = fleet.lock().random.u64(1..longest_pause + round * round / 8);
        sleep(Duration::from_millis(pause)).await;
        fleet.lock().strike();
    }
}

/// Under faults any miss is legal, so a clear's reach is measured once they have stopped.
async fn clear_takes_exactly_its_scope(
    process: &Process,
    checker: &Checker,
    random: &mut Rng,
) -> Result<(), Error> {
    let slots = [(); 4].map(|()| Slot::random(random));
    for slot in slots {
        process.plane(slot).set(slot.key(), &0).await?;
    }
    let cover = random.choice(slots[0].scopes()).expect("every slot has scopes");
    let scope = cover.scope().expect("it is a scope");
    match random.bool() {
        true => process.client.clear(scope).await?,
        false => drop(process.client.purge(scope).await?),
    }
    for slot in slots {
        let is_gone = process.plane(slot).get(slot.key()).await?.is_none();
        if is_gone != slot.scopes().contains(&cover) {
            checker.fail(format!("after clearing {cover:?}, {slot:?} is gone: {is_gone}"));
        }
    }
    Ok(())
}
