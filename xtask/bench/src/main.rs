//! `cargo xtask bench`

mod cases;
mod chart;
mod delay;
mod measure;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use xtask::Deployment;

use crate::cases::{CASES, Case};
use crate::measure::{Figures, race};

/// Measures Subcache beside its peers, on servers that it starts
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Arguments {
    /// Cases to run, such as redis-hit-256 or 'redis-hit-*'; `footprint` measures memory
    /// [default: every timed case]
    cases: Vec<String>,
    /// Print one JSON object for each case and runtime
    #[arg(long)]
    json: bool,
    /// Time only Subcache, as for a profiler
    #[arg(long)]
    alone: bool,
    /// Draw the cases that have a target as an SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// The runtimes' numbers of workers
    #[arg(long, value_delimiter = ',', default_value = "1,2", value_parser = clap::value_parser!(u16).range(1..))]
    workers: Vec<u16>,
    /// Rounds for each contender
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(5..))]
    rounds: u16,
    /// The length of a round
    #[arg(long, default_value_t = 200)]
    millis: u32,
}

#[derive(serde::Serialize)]
struct Outcome {
    case: &'static str,
    workers: u16,
    /// Subcache's throughput over that of the fastest peer.
    ratio: f64,
    target: Option<f64>,
    /// Subcache, then the peers.
    contenders: Vec<Figures>,
}

fn run(case: &Case, workers: u16, arguments: &Arguments) -> Result<Outcome> {
    let deployment = case.topology.map(|topology| Deployment::start(topology, &[])).transpose()?;
    let url = deployment.as_ref().map_or("memory://", |deployment| &deployment.url);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers.into())
        .enable_all()
        .build()?;
    let contenders = runtime.block_on(async {
        let length = Duration::from_millis(arguments.millis.into());
        let contenders = case.contenders(url).await?;
        let timed = if arguments.alone { &contenders[..1] } else { &contenders };
        race(timed, case.tasks, arguments.rounds.into(), length).await
    })?;
    let fastest_peer = contenders[1..].iter().map(|peer| peer.per_second).fold(0.0, f64::max);
    let ratio = contenders[0].per_second / fastest_peer;
    Ok(Outcome { case: case.name, workers, ratio, target: case.target, contenders })
}

fn print(Outcome { case, workers, ratio, target, contenders }: &Outcome) {
    let verdict = |target: f64| {
        format!(" ({} {target}x)", if *ratio >= target { "reaches" } else { "MISSES" })
    };
    println!("{case}, workers {workers}: {ratio:.2}x{}", target.map(verdict).unwrap_or_default());
    for Figures { name, per_second, p50_us, p99_us } in contenders {
        println!(
            "  {name:<24} {per_second:>12.1}/s   p50 {p50_us:>10.2} us   p99 {p99_us:>10.2} us"
        );
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let names = |pattern: &str, name: &str| {
        pattern.strip_suffix('*').map_or(pattern == name, |p| name.starts_with(p))
    };
    for pattern in &arguments.cases {
        let known = CASES.iter().map(|case| case.name).chain(["footprint"]).collect::<Vec<_>>();
        ensure!(
            known.iter().any(|name| names(pattern, name)),
            "no case {pattern}; there are {}",
            known.join(", ")
        );
    }
    let is_named = |name| arguments.cases.iter().any(|pattern| names(pattern, name));
    let mut outcomes = Vec::new();
    for case in CASES.iter().filter(|case| arguments.cases.is_empty() || is_named(case.name)) {
        for workers in &arguments.workers {
            let outcome =
                run(case, *workers, &arguments).map_err(|error| error.context(case.name))?;
            match arguments.json {
                true => println!("{}", serde_json::to_string(&outcome)?),
                false => print(&outcome),
            }
            outcomes.push(outcome);
        }
    }
    if let Some(path) = &arguments.chart {
        std::fs::write(path, chart::draw(&outcomes))?;
    }
    if is_named("footprint") {
        // A program of its own, because counting allocations would skew the timings.
        let mut cargo = Command::new(env!("CARGO"));
        cargo
            .args(["run", "--quiet", "--release", "--bin", "footprint"])
            .current_dir(env!("CARGO_MANIFEST_DIR"));
        ensure!(cargo.status()?.success(), "the footprint could not be measured");
    }
    Ok(())
}
