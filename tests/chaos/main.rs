//! `cargo xtask chaos`

mod run;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use xtask::Topology;

/// Checks the promises on real servers under faults, on four deployments at once
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Arguments {
    /// How long to run
    #[arg(long, default_value_t = 60)]
    seconds: u32,
    /// Turn the servers' histories off, to see the run fail
    #[arg(long)]
    trust_history: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { seconds, trust_history } = Arguments::parse();
    let duration = Duration::from_secs(seconds.into());
    let options = if trust_history { "?history=trust" } else { "" };
    let topologies =
        [Topology::Redis, Topology::Sentinel, Topology::ReplicatedCluster, Topology::Memcached(3)];
    let runs =
        topologies.map(|topology| (topology, tokio::spawn(run::run(topology, duration, options))));
    let mut is_clean = true;
    for (topology, run) in runs {
        let report = run.await??;
        println!("{topology:?}: {report}");
        report.violations.iter().take(10).for_each(|violation| println!("  {violation}"));
        let has_used_copies = report.tally.local_hits > 0 && report.tally.leased_hits > 0;
        is_clean &= report.is_clean() && (has_used_copies || topology == Topology::Memcached(3));
    }
    ensure!(is_clean, "a promise was broken, or a deployment served no hits of some kind");
    Ok(())
}
