//! `cargo xtask simulate`

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use clap::Parser;
use parking_lot::Mutex;
use subcache_tests::{Tally, simulation};

/// Checks the promises on a faulty simulated store
#[derive(Parser)]
#[command(bin_name = "cargo xtask simulate")]
struct Arguments {
    /// How many seeds to run
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Run one seed and print its history
    #[arg(long, value_name = "SEED")]
    replay: Option<u64>,
}

fn replay(seed: u64) -> ExitCode {
    match simulation::run(seed, true) {
        Ok(tally) => {
            println!("seed {seed} passed: {tally}");
            ExitCode::SUCCESS
        }
        Err(violation) => {
            println!("seed {seed} failed: {violation}\nrepeat it with --replay {seed}");
            ExitCode::FAILURE
        }
    }
}

fn main() -> ExitCode {
    let Arguments { seeds, first, replay: chosen } = Arguments::parse();
    if let Some(seed) = chosen {
        return replay(seed);
    }
    let (started, end) = (Instant::now(), first.saturating_add(seeds));
    let (next, failed) = (AtomicU64::new(first), AtomicU64::new(u64::MAX));
    let total = Mutex::new(Tally::default());
    let work = || loop {
        let seed = next.fetch_add(1, Relaxed);
        if seed >= end.min(failed.load(Relaxed)) {
            return;
        }
        match simulation::run(seed, false) {
            Ok(tally) => *total.lock() += tally,
            Err(_) => _ = failed.fetch_min(seed, Relaxed),
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    match failed.into_inner() {
        u64::MAX => {
            println!("{seeds} seeds in {:.0?}: {}, 0 stale reads", started.elapsed(), total.lock());
            ExitCode::SUCCESS
        }
        seed => {
            replay(seed);
            ExitCode::FAILURE
        }
    }
}
