//! Timing contenders in alternating rounds.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::{BoxFuture, try_join_all};

/// What one task did in a round.
#[derive(Default)]
pub struct Tally {
    pub operations: u64,
    pub latencies: Vec<Duration>,
    /// Time spent preparing, which does not count.
    pub untimed: Duration,
}

/// Makes the loop of the task with this number, which runs until the given instant.
pub type Task = Box<dyn Fn(usize, Instant) -> BoxFuture<'static, Result<Tally>>>;

pub struct Contender {
    pub name: String,
    pub task: Task,
}

/// A contender whose tasks each clone the listed state, and run the body for random keys.
///
/// It is a macro so that no contender pays for a boxed future in each operation. One operation
/// in `$stride` is timed.
macro_rules! contender {
    ($name:expr, [$data:ident $(, $($state:ident)+)*], |$n:ident| $body:expr) => {
        contender!($name, 16, [$data $(, $($state)+)*], |$n, _task| $body)
    };
    ($name:expr, $stride:expr, [$data:ident $(, $($state:ident)+)*], |$n:ident, $task:ident| $body:expr) => {{
        let $data = $data.clone();
        $($crate::measure::clone_state!(@shared $($state)+);)*
        let task: $crate::measure::Task = Box::new(move |$task, until| {
            let $data = $data.clone();
            $($crate::measure::clone_state!($($state)+);)*
            Box::pin(async move {
                let (mut tally, mut random) = ($crate::measure::Tally::default(), fastrand::Rng::new());
                loop {
                    let $n = $data.pick(&mut random);
                    let is_timed = (tally.operations + $task as u64) % $stride == 0;
                    let began = is_timed.then(std::time::Instant::now);
                    let result: anyhow::Result<()> = $body;
                    result?;
                    tally.operations += 1;
                    if let Some(began) = began {
                        tally.latencies.push(began.elapsed());
                        if began >= until {
                            return Ok(tally);
                        }
                    }
                }
            })
        });
        $crate::measure::Contender { name: $name.into(), task }
    }};
}

macro_rules! clone_state {
    (@shared mut $state:ident) => {
        let $state = $state.clone();
    };
    (@shared $state:ident) => {
        let $state = $state.clone();
    };
    (mut $state:ident) => {
        let mut $state = $state.clone();
    };
    ($state:ident) => {
        let $state = $state.clone();
    };
}

pub(crate) use {clone_state, contender};

#[derive(Clone, serde::Serialize)]
pub struct Figures {
    pub name: String,
    pub per_second: f64,
    pub p50_us: f64,
    pub p99_us: f64,
}

async fn round(contender: &Contender, tasks: usize, length: Duration) -> Result<Figures> {
    let began = Instant::now();
    let running = (0..tasks).map(|task| tokio::spawn((contender.task)(task, began + length)));
    let tallies = try_join_all(running).await?;
    let (mut elapsed, mut operations, mut latencies) = (began.elapsed(), 0, Vec::new());
    for tally in tallies {
        let tally = tally.map_err(|error| error.context(contender.name.clone()))?;
        elapsed -= tally.untimed;
        operations += tally.operations;
        latencies.extend(tally.latencies);
    }
    latencies.sort();
    let percentile =
        |percent: usize| latencies[latencies.len() * percent / 100].as_secs_f64() * 1e6;
    let per_second = operations as f64 / elapsed.as_secs_f64();
    Ok(Figures {
        name: contender.name.clone(),
        per_second,
        p50_us: percentile(50),
        p99_us: percentile(99),
    })
}

/// Each contender's medians, after a round that warms it up.
pub async fn race(
    contenders: &[Contender],
    tasks: usize,
    rounds: usize,
    length: Duration,
) -> Result<Vec<Figures>> {
    let mut all = vec![Vec::new(); contenders.len()];
    for first in 0..=rounds {
        // Rotating spreads any effect of whoever ran just before.
        for index in (first..first + contenders.len()).map(|turn| turn % contenders.len()) {
            let figures = round(&contenders[index], tasks, length).await?;
            all[index].extend((first > 0).then_some(figures));
        }
    }
    let medians = |rounds: Vec<Figures>| {
        let median = |of: fn(&Figures) -> f64| {
            let mut values: Vec<_> = rounds.iter().map(of).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        };
        let (p50_us, p99_us) = (median(|f| f.p50_us), median(|f| f.p99_us));
        Figures {
            name: rounds[0].name.clone(),
            per_second: median(|f| f.per_second),
            p50_us,
            p99_us,
        }
    };
    Ok(all.into_iter().map(medians).collect())
}
