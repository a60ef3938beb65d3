//! The faults.

use std::fmt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;
use xtask::{Deployment, Server, Topology, wait_until};

/// How many faults were injected.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub all: u64,
    /// Primaries that were killed, and came back with keys from a snapshot.
    restores: u64,
    planned_failovers: u64,
    /// Failovers after a primary was killed.
    forced_failovers: u64,
    frozen_replicas: u64,
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { restores, planned_failovers, forced_failovers, frozen_replicas, .. } = self;
        write!(
            f,
            "{restores} restores, {planned_failovers} planned and {forced_failovers} forced \
             failovers, {frozen_replicas} frozen replicas"
        )
    }
}

pub struct Nemesis {
    topology: Topology,
    deployment: Deployment,
    random: Rng,
    pub faults: Faults,
}

impl Nemesis {
    pub fn new(topology: Topology, deployment: Deployment, random: Rng) -> Self {
        Self { topology, deployment, random, faults: Faults::default() }
    }

    pub fn run(&mut self, duration: Duration) -> Result<()> {
        let end = Instant::now() + duration;
        self.deployment.wait_for_sentinels()?;
        while Instant::now() < end {
            self.pause(500..2000);
            self.strike()?;
            self.faults.all += 1;
        }
        Ok(())
    }

    fn pause(&mut self, millis: std::ops::Range<u64>) {
        sleep(Duration::from_millis(self.random.u64(millis)));
    }

    fn strike(&mut self) -> Result<()> {
        let is_redis = !matches!(self.topology, Topology::Memcached(_));
        let is_replicated =
            matches!(self.topology, Topology::Sentinel | Topology::ReplicatedCluster);
        let victim = self.random.usize(..self.deployment.servers.len());
        let server = &mut self.deployment.servers[victim];
        match self.random.u8(..17) {
            0..2 if is_replicated => self.fail_over(),
            2 if is_replicated => {
                let [_, replica] = self.pair()?;
                self.faults.frozen_replicas += 1;
                self.freeze(replica)
            }
            3 if is_replicated => self.pair().and_then(|[primary, _]| self.crash(primary)),
            0..3 if is_redis => self.crash(victim),
            0..4 => server.restart(),
            4..8 if is_redis => server.command("CLIENT KILL TYPE normal"),
            8..11 if is_redis => {
                let policy = ["noeviction", "allkeys-lru", "allkeys-random", "allkeys-lfu"];
                server.command(&format!(
                    "CONFIG SET maxmemory-policy {}",
                    policy[self.random.usize(..4)]
                ))
            }
            14 if is_redis => {
                let keys = [8, 1_000_000, 1_000_000][self.random.usize(..3)];
                server.command(&format!("CONFIG SET tracking-table-max-keys {keys}"))
            }
            15 if self.topology == Topology::Redis => server.command("FLUSHDB"),
            // It pushes nothing. The other database is empty, so nothing old comes back.
            16 if self.topology == Topology::Redis => server
                .query(&["EVAL", "redis.call('SELECT', 1) redis.call('FLUSHDB')", "0"])
                .and_then(|()| server.command("SWAPDB 0 1")),
            _ => self.freeze(victim),
        }
    }

    fn freeze(&mut self, victim: usize) -> Result<()> {
        self.deployment.servers[victim].freeze()?;
        self.pause(100..1200);
        self.deployment.servers[victim].thaw()
    }

    /// Kills a primary, which comes back from its last snapshot before anything replaces it.
    fn crash(&mut self, victim: usize) -> Result<()> {
        // A recent snapshot has more entries that are still within their TTLs.
        if self.random.bool() {
            let server = &self.deployment.servers[victim];
            wait_until("a snapshot is saved", || server.says("SAVE", "OK"))?;
            self.pause(50..500);
        }
        let server = &mut self.deployment.servers[victim];
        server.recover()?;
        self.faults.restores += u64::from(!server.says("INFO", "rdb_last_load_keys_loaded:0"));
        Ok(())
    }

    /// A primary and its replica, once the one follows the other.
    fn pair(&mut self) -> Result<[usize; 2]> {
        let servers = &self.deployment.servers;
        let pairs = servers.len() / 2;
        let pair = self.random.usize(..pairs);
        let mut members = [pair, pair + pairs];
        let follows = |server: &Server| server.says("INFO replication", "master_link_status:up");
        let is_calm = || {
            members.sort_by_key(|member| !servers[*member].is_primary());
            follows(&servers[members[1]]) && servers[members[0]].says("INFO", "state=online")
        };
        wait_until("a replica follows its primary", is_calm)?;
        Ok(members)
    }

    /// Promotes a replica, with its primary dead or alive.
    fn fail_over(&mut self) -> Result<()> {
        let [old, new] = self.pair()?;
        if self.random.bool() {
            self.faults.forced_failovers += 1;
            // The replica lacks the last writes.
            self.deployment.servers[new].freeze()?;
            self.deployment.servers[old].command::<()>("CLIENT KILL TYPE replica")?;
            self.pause(100..600);
            self.deployment.servers[old].stop();
            self.deployment.servers[new].thaw()?;
            let servers = &mut self.deployment.servers;
            wait_until("the replica is promoted", || servers[new].is_primary())?;
            servers[old].recover()?;
        } else {
            self.faults.planned_failovers += 1;
            match self.topology {
                Topology::Sentinel => self.deployment.fail_over()?,
                _ => self.deployment.servers[new].command("CLUSTER FAILOVER TAKEOVER")?,
            }
        }
        let old = &self.deployment.servers[old];
        wait_until("the old primary steps down", || !old.is_primary()).context("in a failover")
    }
}
