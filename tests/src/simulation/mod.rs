//! The real `subcache` code on a faulty simulated store, in virtual time. A seed fixes a run.

mod store;

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fastrand::Rng;
use subcache::{Client, ClientOptions, Clock, Error, Keyspace};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use self::store::{FaultyStore, TIMEOUT};
use crate::checker::{Checker, Tally};
use crate::model::Slot;
use crate::workload::Process;

const CLIENTS: usize = 3;
const CALLERS_PER_CLIENT: usize = 2;
const STEPS_PER_CALLER: usize = 12;

/// Virtual time, off by a fixed amount.
#[derive(Debug)]
struct SkewedClock {
    start: Instant,
    time_at_start: SystemTime,
}

impl SkewedClock {
    fn new(skew_millis: i64) -> Self {
        let millis = 1_800_000_000_000_u64.saturating_add_signed(skew_millis);
        Self { start: Instant::now(), time_at_start: UNIX_EPOCH + Duration::from_millis(millis) }
    }
}

impl Clock for SkewedClock {
    fn now(&self) -> SystemTime {
        self.time_at_start + self.start.elapsed()
    }
}

/// Runs one seed, printing its history if `trace`. An error describes the first broken promise.
pub fn run(seed: u64, trace: bool) -> Result<Tally, String> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.map_err(|error| error.to_string())?.block_on(async {
        let mut checker = Checker::default();
        checker.trace_from = trace.then(Instant::now);
        let checker = Arc::new(checker);
        if let Err(error) = simulate(&checker, &mut Rng::with_seed(seed)).await {
            checker.fail(format!("a call failed on a healthy store: {error}"));
        }
        let first =
            checker.violations.lock().first().map(|violation| violation.description.clone());
        first.map_or(Ok(*checker.tally.lock()), Err)
    })
}

async fn simulate(checker: &Arc<Checker>, random: &mut Rng) -> Result<(), Error> {
    let keyspace = Keyspace::new("simulation", "")?;
    let store = FaultyStore::new(&keyspace, checker.clone(), random.fork());
    let process = |id, skew, random: &mut Rng| {
        let options = ClientOptions::new().timeout(TIMEOUT).clock(SkewedClock::new(skew));
        let client = Client::with_options(
            store.clone(),
            keyspace.clone(),
            options.random_seed(random.u64(..)),
        );
        Process::new(id, client, checker.clone(), random)
    };
    // Few slots make races likely.
    let slots: Arc<[Slot]> = (0..random.usize(1..=4)).map(|_| Slot::random(random)).collect();
    let mut callers = JoinSet::new();
    for id in 0..CLIENTS {
        let most_skew = [0, 30, 3_600_000][random.usize(..3)];
        let process = process(id, random.i64(-most_skew..=most_skew), random);
        for _ in 0..CALLERS_PER_CLIENT {
            let (process, slots, mut random) = (process.clone(), slots.clone(), random.fork());
            callers.spawn(async move {
                for _ in 0..STEPS_PER_CALLER {
                    // Now and then long enough for entries and fences to expire.
                    let longest = if random.u8(..60) == 0 { 2500 } else { 6 };
                    sleep(Duration::from_millis(random.u64(..longest))).await;
                    process.step(&slots, &mut random).await;
                }
            });
        }
    }
    let nemesis = tokio::spawn(store.clone().sabotage());
    while let Some(ended) = callers.join_next().await {
        if let Err(panic) = ended {
            checker.fail(panic.to_string());
        }
    }
    nemesis.abort();
    store.heal().await;
    clear_takes_exactly_its_scope(&process(CLIENTS, 0, random), checker, random).await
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
