//! Spans and metrics say why, and never for whom.

use std::fs::File;
use std::io::{Read, Seek};
use std::sync::Arc;

use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use subcache::{Auth, Family, Key, Loaded};
use tracing::subscriber::DefaultGuard;
use tracing::{Instrument, Level};
use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::{Backend, Expect, MINUTE, Plane, World, eventually, logins, millis, options};

/// One miss for each of several reasons, a load, a hit and an error.
async fn exercise(world: &World) {
    let plane = logins(&world.client()).tenant("s3cr3t-tenant").unwrap();
    let key = || plane.tied("s3cr3t-token", "s3cr3t-user");
    plane.load(key(), "s3cr3t-value").await;
    plane.bump("s3cr3t-user").await;
    plane.has(key()).await;
    plane.put(key(), "s3cr3t-value").await;
    plane.has(key()).await;
    world.pass(MINUTE).await;
    plane.has(key()).await;
    plane.clear().await.unwrap();
    plane.has(key()).await;
    plane.get("s3cr3t".repeat(20_000)).await.unwrap_err();
    let stats = plane.stats();
    assert_eq!((stats.hits, stats.misses, stats.loads, stats.errors), (1, 4, 1, 1));
}

#[tokio::test]
async fn metrics_count_each_miss_by_its_reason() {
    let recorder = DebuggingRecorder::new();
    let _recording = metrics::set_default_local_recorder(&recorder);
    exercise(&World::start(Backend::memory())).await;
    let mut lines = Vec::new();
    for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        let labels: Vec<_> = key.key().labels().map(|label| label.value()).collect();
        let count = match value {
            DebugValue::Counter(count) => count as usize,
            DebugValue::Histogram(samples) => samples.len(),
            DebugValue::Gauge(_) => unreachable!(),
        };
        lines.push(format!("{} {} {count}", key.key().name(), labels.join(",")));
    }
    lines.sort();
    let expected = "\
        subcache_errors_total memory,idn,invalidinput 1
        subcache_hits_total memory,idn,store 1
        subcache_loads_total memory,idn 1
        subcache_misses_total memory,idn,absent 1
        subcache_misses_total memory,idn,cleared 1
        subcache_misses_total memory,idn,expired 1
        subcache_misses_total memory,idn,revoked 1
        subcache_operation_seconds memory,idn,bump 1
        subcache_operation_seconds memory,idn,clear 1
        subcache_operation_seconds memory,idn,get 5
        subcache_operation_seconds memory,idn,get_or_load 1
        subcache_operation_seconds memory,idn,load 1
        subcache_operation_seconds memory,idn,set 1";
    assert_eq!(lines, expected.lines().map(str::trim).collect::<Vec<_>>());
}

/// What this thread logs.
struct Log {
    file: Arc<File>,
    _guards: (tracing::Dispatch, DefaultGuard),
}

impl Log {
    fn start(level: Level) -> Self {
        let file = Arc::new(tempfile::tempfile().unwrap());
        let subscriber = tracing_subscriber::fmt().with_max_level(level).with_writer(file.clone());
        // With only one subscriber alive, tracing would let other threads turn its call sites off.
        let another =
            tracing::Dispatch::new(tracing_subscriber::fmt().with_writer(std::io::sink).finish());
        let guard =
            tracing::subscriber::set_default(subscriber.with_span_events(FmtSpan::CLOSE).finish());
        Self { file, _guards: (another, guard) }
    }

    fn text(mut self) -> String {
        let mut text = String::new();
        self.file.rewind().and_then(|()| self.file.read_to_string(&mut text)).unwrap();
        text
    }
}

#[tokio::test]
async fn a_background_refresh_runs_in_its_callers_span_and_its_failure_is_counted() {
    let (log, world) = (Log::start(Level::INFO), World::start(Backend::memory()));
    let plane: Plane = world.client().plane(Family::ROLE, options().refresh_ahead(MINUTE)).unwrap();
    plane.put("k", "v").await;
    world.pass(MINUTE * 2 / 3).await;
    let refresh = plane.get_or_load_owned("k", async || {
        tracing::info!("asked");
        Err::<String, _>(())
    });
    refresh.instrument(tracing::info_span!("request")).await.unwrap();
    eventually("it has failed", async || plane.stats().load_failures == 1).await;
    let text = log.text();
    assert!(
        text.lines().any(|line| line.contains("request:") && line.ends_with("asked")),
        "{text}"
    );
}

#[tokio::test]
async fn a_plane_that_cannot_hit_says_so_once() {
    let (log, world) = (Log::start(Level::WARN), World::start(Backend::memory()));
    let plane = world.client().plane(Family::ROLE, subcache::Options::new()).unwrap();
    for _ in 0..3 {
        plane.get_or_load("k", async || Ok::<_, ()>(Some(()))).await.unwrap();
        plane.set("k", &Some(())).await.unwrap_err();
    }
    let text = log.text();
    assert!(
        text.lines().count() == 1 && text.contains("never hit") && text.contains("`Some` of"),
        "{text}"
    );
}

#[tokio::test(start_paused = true)]
async fn metrics_show_failed_slow_and_unstored_loads_and_the_backlog() {
    let recorder = DebuggingRecorder::new();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let client = World::start(Backend::memory()).client();
    let plane: Plane = client.plane(Family::ROLE, options().load_timeout(millis(10))).unwrap();
    plane.get_or_load("k", async || Err::<String, _>(())).await.unwrap_err();
    let slow = async || Ok::<_, ()>((tokio::time::sleep(millis(20)).await, String::new()).1);
    plane.get_or_load("k", slow).await.unwrap();
    drop(client.hold(MINUTE).key(&plane, "k").place().await.unwrap());
    let metrics = recorder.snapshotter().snapshot().into_vec();
    let value = |name: &str, label: &str| {
        let is_it = |key: &metrics::Key| {
            key.name() == name && key.labels().last().map_or("", |l| l.value()) == label
        };
        metrics.iter().find(|(key, ..)| is_it(key.key())).map(|(.., value)| value)
    };
    for (name, label) in
        [("load_failures", "role"), ("load_timeouts", "role"), ("not_stored", "timed_out")]
    {
        assert_eq!(value(&format!("subcache_{name}_total"), label), Some(&DebugValue::Counter(1)));
    }
    assert_eq!(value("subcache_invalidation_backlog", ""), Some(&DebugValue::Gauge(1.0.into())));
}

#[tokio::test]
async fn traces_keys_and_debug_output_hold_no_secret() {
    let (log, world) = (Log::start(Level::TRACE), World::start(Backend::memory()));
    exercise(&world).await;
    let text = log.text();
    assert!(text.contains(r#"subcache{operation="get" family="idn"}"#), "{text}");
    assert!(text.contains(r#"reason="revoked""#) && !text.contains("s3cr3t"), "{text}");

    assert!(!world.keys().await.concat().contains("s3cr3t-token"));
    let printed =
        format!("{:?}", (<Key>::from("s3cr3t"), Loaded::new("s3cr3t"), Auth::session("s3cr3t")));
    assert!(!printed.contains("s3cr3t"));
}
