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
}

#[tokio::main]
async fn main() -> Result<()> {
    let duration = Duration::from_secs(Arguments::parse().seconds.into());
    let topologies =
        [Topology::Redis, Topology::Sentinel, Topology::ReplicatedCluster, Topology::Memcached(3)];
    let runs = topologies.map(|topology| (topology, tokio::spawn(run::run(topology, duration))));
    let mut is_clean = true;
    for (topology, run) in runs {
        let report = run.await??;
        println!("{topology:?}: {report}");
        report.violations.iter().take(10).for_each(|violation| println!("  {violation}"));
        is_clean &= report.is_clean();
    }
    ensure!(is_clean, "a promise was broken, or a deployment served no hits");
    Ok(())
}
