//! Spans and metrics say why, and never for whom.

use std::io::{Read, Seek};
use std::sync::Arc;

use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use subcache::{Auth, Key, Loaded};
use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::{Backend, Expect, MINUTE, World, logins};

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

#[tokio::test]
async fn traces_keys_and_debug_output_hold_no_secret() {
    let mut log = Arc::new(tempfile::tempfile().unwrap());
    let subscriber =
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_writer(log.clone());
    // With only one subscriber alive, tracing would let other threads turn its call sites off.
    let _another =
        tracing::Dispatch::new(tracing_subscriber::fmt().with_writer(std::io::sink).finish());
    let _tracing =
        tracing::subscriber::set_default(subscriber.with_span_events(FmtSpan::CLOSE).finish());
    let world = World::start(Backend::memory());
    exercise(&world).await;
    let mut text = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
    assert!(text.contains(r#"subcache{operation="get" family="idn"}"#), "{text}");
    assert!(text.contains(r#"reason="revoked""#) && !text.contains("s3cr3t"), "{text}");

    assert!(!world.keys().await.concat().contains("s3cr3t-token"));
    let printed =
        format!("{:?}", (Key::from("s3cr3t"), Loaded::new("s3cr3t"), Auth::session("s3cr3t")));
    assert!(!printed.contains("s3cr3t"));
}
