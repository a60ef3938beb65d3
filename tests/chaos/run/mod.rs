//! The workload and the checker on real servers that are starved, cut off, restarted and deposed.

mod logins;
mod nemesis;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use subcache::codec::Raw;
use subcache::{Client, ClientOptions, Family, Keyspace, Options};
use subcache_tests::{Checker, Process, Slot, Tally};
use tokio::task::{JoinSet, spawn_blocking};
use xtask::{Deployment, Topology};

use self::nemesis::{Faults, Nemesis};

/// What happened on one deployment.
#[derive(Debug)]
pub struct Report {
    /// What the run did.
    pub tally: Tally,
    /// How many of the faults could have undone an invalidation.
    pub faults: Faults,
    /// Every broken promise.
    pub violations: Vec<String>,
}

impl Report {
    /// Whether the run kept every promise and tested something.
    pub fn is_clean(&self) -> bool {
        self.violations.is_empty() && self.tally.hits > 0
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tally, faults, violations } = self;
        write!(f, "{tally} ({faults}), {} stale reads", violations.len())
    }
}

/// Starts a deployment and runs the workload on it, under faults, for about `duration`.
/// The `url_options` end its URL.
pub async fn run(topology: Topology, duration: Duration, url_options: &str) -> Result<Report> {
    let settings: &[&str] = match topology {
        Topology::Memcached(_) => &["-m", "2", "-I", "512k", "-t", "1"],
        // Snapshots are taken as by default, but often enough for a short run.
        _ => &["--maxmemory", "4mb", "--maxmemory-policy", "allkeys-random", "--save", "5 1"],
    };
    let deployment = spawn_blocking(move || Deployment::start(topology, settings)).await??;
    let is_over = Arc::new(AtomicBool::new(false));
    let options = ClientOptions::new().timeout(Duration::from_millis(700));
    let client_with = |app_id, options| -> Result<Client> {
        let store = backend_any::connect(&format!("{}{url_options}", deployment.url))?;
        Ok(Client::with_options(store, Keyspace::new(app_id, "")?, options))
    };
    let client = |app_id| client_with(app_id, options.clone());
    let memory = |bytes| options.clone().local_memory(bytes);
    let lease = |millis| options.clone().read_lease(Duration::from_millis(millis));
    // In a keyspace with leases every writer waits, which could hide a fault of strict reads.
    let keyspaces = [
        ("strict", [options.clone(), memory(8000), memory(0)]),
        ("leased", [lease(5), lease(20), options.clone()]),
    ];
    let (mut random, mut callers) = (Rng::new(), JoinSet::new());
    let (mut checkers, mut processes) = (Vec::new(), Vec::new());
    for (app_id, clients) in keyspaces {
        let checker = Arc::new(Checker::default());
        let slots: Arc<[Slot]> = (0..12).map(|_| Slot::random(&mut random)).collect();
        for (id, options) in clients.into_iter().enumerate() {
            let client = client_with(app_id, options)?;
            let process = Process::new(id, client, checker.clone(), &mut random);
            for only_reads in [true, false, false, false] {
                let caller = (process.clone(), only_reads);
                callers.spawn(call(caller, slots.clone(), is_over.clone(), random.fork()));
            }
            processes.push(process);
        }
        checkers.push(checker);
    }
    callers.spawn(crowd(client("neighbour")?, is_over.clone()));
    let logins = tokio::spawn(logins::run(client("logins")?, client("logins")?, is_over.clone()));

    let mut nemesis = Nemesis::new(topology, deployment, random);
    let sabotage = spawn_blocking(move || nemesis.run(duration).map(|()| nemesis)).await;
    is_over.store(true, Relaxed);
    callers.join_all().await;
    let faults = sabotage??.faults;

    processes.iter().for_each(|process| process.count_local_hits());
    let (mut tally, mut violations) = (Tally::default(), logins.await?);
    for checker in checkers {
        tally += *checker.tally.lock();
        violations.extend(checker.violations.lock().drain(..).map(|found| found.description));
    }
    Ok(Report { tally: Tally { faults: faults.all, ..tally }, faults, violations })
}

async fn call(
    (process, only_reads): (Arc<Process>, bool),
    slots: Arc<[Slot]>,
    is_over: Arc<AtomicBool>,
    mut random: Rng,
) {
    while !is_over.load(Relaxed) {
        if only_reads {
            // The same key a few times, so that its copy is hit.
            let one = Arc::from([slots[random.usize(..slots.len())]]);
            for _ in 0..6 {
                process.read(&one, &mut random).await;
            }
        } else {
            process.step(&slots, &mut random).await;
        }
        tokio::time::sleep(Duration::from_millis(random.u64(..8))).await;
    }
}

/// Another application, which fills the servers' memory. It comes in waves, or eviction would
/// leave a snapshot little to bring back.
async fn crowd(client: Client, is_over: Arc<AtomicBool>) {
    let plane = client.plane(Family::ROLE, Options::with_codec(Raw)).expect("valid options");
    let mut random = Rng::new();
    while !is_over.load(Relaxed) {
        // memcached evicts by size class, so some must be as small as fences.
        let values = [vec![0; 8], vec![0; 60], vec![0; 20_000]];
        let entries: Vec<_> =
            (0..24).map(|n| (random.u64(..).to_string(), &values[n % 3])).collect();
        // It suffers the same faults.
        let _ = plane.set_many(entries).await;
        let pause = if random.u8(..50) == 0 { random.u64(2000..8000) } else { 40 };
        let wake = Instant::now() + Duration::from_millis(pause);
        while Instant::now() < wake && !is_over.load(Relaxed) {
            tokio::time::sleep(Duration::from_millis(40)).await;
        }
    }
}
