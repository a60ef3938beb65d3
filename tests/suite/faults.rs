//! Short runs of the simulation and of the chaos test.

#[path = "../chaos/run/mod.rs"]
mod chaos;

use std::time::Duration;

use subcache_tests::{Tally, simulation};
use xtask::Topology;

#[test]
fn simulated_faults_break_no_promise() {
    let mut total = Tally::default();
    for seed in 0..800 {
        total += simulation::run(seed, false)
            .unwrap_or_else(|violation| panic!("seed {seed}: {violation}"));
    }
    assert!(total.hits > 2000 && total.faults > 10_000 && total.errors > 1000, "{total}");
    assert!(total.local_hits > 2000 && total.leased_hits > 500, "{total}");
}

#[test]
fn a_seed_fixes_its_run() {
    for seed in 0..30 {
        assert_eq!(simulation::run(seed, false), simulation::run(seed, false), "seed {seed}");
    }
}

#[tokio::test]
async fn real_faults_break_no_promise() {
    for topology in [Topology::Redis, Topology::Memcached(3)] {
        let report = chaos::run(topology, Duration::from_secs(5), "").await.unwrap();
        assert!(report.is_clean(), "{report:?}");
        assert_eq!(report.tally.local_hits > 0, topology == Topology::Redis, "{report:?}");
    }
}
