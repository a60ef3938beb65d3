//! The workload and the checker on real servers that are starved, cut off, restarted and deposed.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use subcache::codec::Raw;
use subcache::{Client, ClientOptions, Family, Keyspace, Options};
use subcache_tests::{Checker, Process, Slot, Tally};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::Instant;
use xtask::{Deployment, Server, Topology, wait_until};

/// Replication lag before a failover, and clients' delay in noticing its end.
const FAILOVER_MARGIN: Duration = Duration::from_secs(1);

/// What happened on one deployment.
#[derive(Debug)]
pub struct Report {
    /// What the run did.
    pub tally: Tally,
    /// How many of the faults were failovers.
    pub failovers: usize,
    /// Stale reads during a failover, or of what was invalidated only during one.
    pub excused: usize,
    /// Every other broken promise.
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
        let Self { tally, failovers, excused, violations } = self;
        let stale = violations.len();
        write!(
            f,
            "{tally} ({failovers} failovers), {stale} stale reads, {excused} within the failover limit"
        )
    }
}

/// Starts a deployment and runs the workload on it, under faults, for about `duration`.
pub async fn run(topology: Topology, duration: Duration) -> Result<Report> {
    let settings: &[&str] = match topology {
        Topology::Memcached(_) => &["-m", "2", "-I", "512k", "-t", "1"],
        _ => &["--maxmemory", "4mb", "--maxmemory-policy", "allkeys-random"],
    };
    let deployment = spawn_blocking(move || Deployment::start(topology, settings)).await??;
    let (checker, is_over) = (Arc::new(Checker::default()), Arc::new(AtomicBool::new(false)));
    let client = |app_id| -> Result<Client> {
        let options = ClientOptions::new().timeout(Duration::from_millis(700));
        Ok(Client::with_options(
            backend_any::connect(&deployment.url)?,
            Keyspace::new(app_id, "")?,
            options,
        ))
    };
    let mut random = Rng::new();
    let slots: Arc<[Slot]> = (0..16).map(|_| Slot::random(&mut random)).collect();
    let mut callers = JoinSet::new();
    for id in 0..4 {
        let process = Process::new(id, client("chaos")?, checker.clone(), &mut random);
        for _ in 0..6 {
            let (process, slots, is_over) = (process.clone(), slots.clone(), is_over.clone());
            let mut random = random.fork();
            callers.spawn(async move {
                while !is_over.load(Relaxed) {
                    process.step(&slots, &mut random).await;
                    tokio::time::sleep(Duration::from_millis(random.u64(..8))).await;
                }
            });
        }
    }
    callers.spawn(crowd(client("neighbour")?, is_over.clone()));

    let mut nemesis =
        Nemesis { topology, deployment, checker: checker.clone(), random, failovers: Vec::new() };
    let sabotage = spawn_blocking(move || nemesis.run(duration).map(|()| nemesis)).await;
    is_over.store(true, Relaxed);
    callers.join_all().await;
    let failovers = sabotage??.failovers;

    let in_failover = |time: &Instant| failovers.iter().any(|window| window.contains(time));
    let violations = std::mem::take(&mut *checker.violations.lock());
    let (excused, violations): (Vec<_>, Vec<_>) = violations.into_iter().partition(|violation| {
        let stale = violation.stale.as_ref();
        stale.is_some_and(|(read, missed)| in_failover(read) || missed.iter().all(in_failover))
    });
    Ok(Report {
        tally: *checker.tally.lock(),
        failovers: failovers.len(),
        excused: excused.len(),
        violations: violations.into_iter().map(|violation| violation.description).collect(),
    })
}

/// Another application, which keeps the servers' memory full.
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
        tokio::time::sleep(Duration::from_millis(40)).await;
    }
}

struct Nemesis {
    topology: Topology,
    deployment: Deployment,
    checker: Arc<Checker>,
    random: Rng,
    failovers: Vec<Range<Instant>>,
}

impl Nemesis {
    fn run(&mut self, duration: Duration) -> Result<()> {
        let end = Instant::now() + duration;
        while Instant::now() < end {
            sleep(Duration::from_millis(self.random.u64(500..2000)));
            self.strike()?;
            self.checker.tally.lock().faults += 1;
        }
        Ok(())
    }

    fn strike(&mut self) -> Result<()> {
        let is_redis = !matches!(self.topology, Topology::Memcached(_));
        let is_replicated =
            matches!(self.topology, Topology::Sentinel | Topology::ReplicatedCluster);
        let victim = self.random.usize(..self.deployment.servers.len());
        let server = &mut self.deployment.servers[victim];
        match self.random.u8(..12) {
            0 if is_replicated => {
                let began = Instant::now() - FAILOVER_MARGIN;
                self.fail_over()?;
                self.failovers.push(began..Instant::now() + FAILOVER_MARGIN);
                Ok(())
            }
            0..4 if !is_replicated => server.restart(),
            0..7 if is_redis => server.command("CLIENT KILL TYPE normal"),
            7..10 if is_redis => {
                let policy = ["noeviction", "allkeys-lru", "allkeys-random", "allkeys-lfu"];
                server.command(&format!(
                    "CONFIG SET maxmemory-policy {}",
                    policy[self.random.usize(..4)]
                ))
            }
            _ => {
                server.freeze()?;
                sleep(Duration::from_millis(self.random.u64(100..1200)));
                server.thaw()
            }
        }
    }

    /// Promotes a replica, with its primary dead or alive, and waits until all is calm again.
    fn fail_over(&mut self) -> Result<()> {
        let servers = &self.deployment.servers;
        let pairs = servers.len() / 2;
        let pair = self.random.usize(..pairs);
        let mut members = [pair, pair + pairs];
        members.sort_by_key(|member| !servers[*member].is_primary());
        let [old, new] = members;
        let kills = self.random.bool();
        match self.topology {
            _ if kills => self.deployment.servers[old].stop(),
            Topology::Sentinel => self.deployment.fail_over()?,
            _ => servers[new].command("CLUSTER FAILOVER TAKEOVER")?,
        }
        let servers = &mut self.deployment.servers;
        wait_until("the replica is promoted", || servers[new].is_primary())?;
        if kills {
            servers[old].restart()?;
        }
        let follows = |server: &Server| server.says("INFO replication", "master_link_status:up");
        let is_calm =
            || follows(&servers[old]) && servers[new].says("INFO replication", "state=online");
        wait_until("the old primary follows the new", is_calm).context("after a failover")
    }
}
