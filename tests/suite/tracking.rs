//! Redis's reports of changed keys, at the level of the store.

use std::sync::Arc;

use backend_redis::{RedisStore, redis};
use subcache::Store;
use subcache::store::conformance::Reports;
use subcache::store::{Listener, Request, Response, Shard, Tracking, slot};
use xtask::{Server, Topology};

use crate::redis::limited_user;
use crate::resharding::{id, migrate};
use crate::support::nodes::node_of;
use crate::support::{Backend, World, eventually};

struct Reader {
    store: Arc<dyn Store>,
    reports: Arc<Reports>,
}

impl Reader {
    fn of(store: Arc<dyn Store>) -> Self {
        let reports = Arc::<Reports>::default();
        assert!(store.listen(Arc::downgrade(&(reports.clone() as Arc<dyn Listener>))));
        Self { store, reports }
    }

    fn at(url: &str) -> Self {
        Self::of(backend_any::connect(url).unwrap())
    }

    async fn read(&self, keys: &[&str], tracked: &[u32]) -> Response {
        let mut request = Request::reading(keys);
        request.tracked = Some(tracked.into());
        self.store.execute(Shard(0), &request).await.unwrap()
    }

    async fn track(&self, key: &str) -> Option<Tracking> {
        self.read(&[key], &[0]).await.tracking()
    }

    async fn barrier(&self) -> Option<Tracking> {
        self.read(&[], &[]).await.tracking()
    }

    async fn finding(&self) -> String {
        let findings = self.store.describe().await;
        let finding = findings.into_iter().find(|finding| finding.topic == "local copies").unwrap();
        assert!(!finding.is_problem);
        finding.detail
    }
}

fn statistic(server: &Server, name: &str) -> u64 {
    let info: String = server.command("INFO stats").unwrap();
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse().ok()).unwrap()
}

/// Keys of a new cluster's first node.
fn first_nodes_keys() -> impl Iterator<Item = String> {
    (0..).map(|n: u32| format!("k{n}")).filter(|key| node_of(key) == 0)
}

#[tokio::test]
async fn only_the_reads_that_ask_for_it_enter_the_servers_table() {
    for backend in [Backend::redis(), Backend::cluster()] {
        let world = World::start(backend);
        let reader = Reader::of(world.store());
        let keys: Vec<_> = first_nodes_keys().take(5).collect();
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        let table = || statistic(&world.servers()[0], "tracking_total_keys");
        for keys in [&keys[..1], &keys] {
            assert!(reader.read(keys, &[]).await.tracking().is_some());
        }
        assert_eq!(table(), 0);
        assert!(reader.read(&keys, &[3, 1]).await.tracking().is_some());
        assert!(reader.read(&keys, &[]).await.tracking().is_some());
        assert_eq!(table(), 2);
        assert!(reader.finding().await.starts_with("on"));
    }
}

#[tokio::test]
async fn a_flush_and_a_full_table_are_reported() {
    let world = World::start(Backend::redis());
    let server = &world.servers()[0];
    let reader =
        Reader::of(Arc::new(RedisStore::single(redis::Client::open(world.url()).unwrap())));
    let tracking = reader.track("k").await.unwrap();
    assert!(!reader.reports.take("k"));
    server.command::<()>("FLUSHDB").unwrap();
    assert_eq!(reader.barrier().await, Some(tracking));
    assert!(reader.reports.take("any key"));

    reader.read(&["a", "b"], &[0, 1]).await;
    let withdrawn = Reader::of(reader.store.clone());
    server.command::<()>("CONFIG SET tracking-table-max-keys 1").unwrap();
    eventually("a key is withdrawn", async || {
        reader.barrier().await;
        reader.reports.take("a") | withdrawn.reports.take("b")
    })
    .await;
}

#[tokio::test]
async fn a_new_connection_is_a_new_stream() {
    let world = World::start(Backend::redis());
    let reader = Reader::of(world.store());
    let mut seen = vec![reader.track("k").await.unwrap()];
    world.servers()[0].command::<()>("CLIENT KILL TYPE normal").unwrap();
    for _ in 0..2 {
        eventually("keys are tracked again", async || {
            let tracking = reader.track("k").await;
            assert!(tracking.is_none_or(|tracking| !seen.contains(&tracking)));
            seen.extend(tracking);
            tracking.is_some()
        })
        .await;
        reader.store.reset(Shard(0));
    }
}

#[tokio::test]
async fn without_permission_barriers_are_plain_reads_and_the_setup_is_not_repeated() {
    let world = World::start(Backend::redis());
    let (server, key) = (&world.servers()[0], world.key("k"));
    let url = format!("redis://app:secret@{}", server.address());
    world.write(&key, "v").await;
    for denied in ["client|tracking", "client|caching"] {
        server.command::<()>(&limited_user(&world, "secret")).unwrap();
        let early = Reader::at(&url);
        assert!(early.track(&key).await.is_some());
        server.command::<()>(&format!("ACL SETUSER app -{denied}")).unwrap();
        // A connection that tracks already goes on, unless it needs the command for each read.
        assert_eq!(early.track(&key).await.is_some(), denied == "client|tracking");

        let reader = Reader::at(&url);
        let before = statistic(server, "total_connections_received");
        for _ in 0..50 {
            let response = reader.read(&[&key], &[0]).await;
            assert_eq!((response.tracking(), response.histories().len()), (None, 1));
            assert_eq!(response.values, [Some("v".into())]);
        }
        assert!(statistic(server, "total_connections_received") - before < 10);
        let finding = reader.finding().await;
        assert!(finding.starts_with("off") && finding.contains(denied), "{finding}");
    }
}

#[tokio::test]
async fn a_proxy_or_a_server_without_resp3_answers_barriers_as_plain_reads() {
    let without_hello = World::with_settings(Backend::redis(), &["--rename-command", "HELLO", ""]);
    for world in [World::start(Backend(Some(Topology::Twemproxy))), without_hello] {
        world.write("b", "v").await;
        let reader = Reader::of(world.store());
        let response = reader.read(&["a", "b"], &[1]).await;
        assert_eq!((response.tracking(), response.values), (None, vec![None, Some("v".into())]));
        assert_eq!(reader.barrier().await, None);
    }
}

#[tokio::test]
async fn a_barrier_without_keys_reaches_its_shards_primary() {
    for denies_tracking in [false, true] {
        let mut world = World::start(Backend::cluster());
        for server in world.servers().iter().filter(|_| denies_tracking) {
            server.command::<()>("ACL SETUSER default -client|tracking").unwrap();
        }
        let store = Reader::of(world.store()).store;
        let mut barrier = Request::default();
        barrier.tracked = Some(Vec::new());
        for node in 0..3 {
            let key = (0..).map(|n: u8| n.to_string()).find(|key| node_of(key) == node).unwrap();
            let shard = Shard(node as u8);
            let read = store.execute(shard, &Request::reading([key])).await.unwrap();
            let answer = store.execute(shard, &barrier).await.unwrap();
            assert_eq!(answer.histories(), read.histories());
            assert_eq!(answer.tracking().is_none(), denies_tracking);
        }
        world.servers_mut()[1].stop();
        assert!(store.execute(Shard(1), &barrier).await.is_err());
    }
}

#[tokio::test]
async fn no_barrier_confirms_a_key_that_has_left_its_node() {
    let world = World::start(Backend::cluster());
    let [from, _, to] = world.servers() else { unreachable!() };
    let reader = Reader::of(world.store());
    let mut keys = first_nodes_keys();

    for is_present in [true, false] {
        let key = keys.next().unwrap();
        if is_present {
            world.write(&key, "old").await;
        }
        let tracking = reader.track(&key).await.unwrap();
        migrate(slot(&key), from, to);
        world.write(&key, "new").await;
        assert!(reader.barrier().await != Some(tracking) || reader.reports.take(&key));
        let redirected = reader.read(&[&key], &[0]).await;
        assert_eq!((redirected.tracking(), redirected.values), (None, vec![Some("new".into())]));
    }

    // The target has the greatest epoch already, so none moves. Each server knows one atomic
    // migration at most.
    let forced = |slot| to.command::<()>(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to)));
    let redis = |slot| to.command::<()>(&format!("CLUSTER MIGRATION IMPORT {slot} {slot}"));
    let valkey = |slot| {
        from.command::<()>(&format!(
            "CLUSTER MIGRATESLOTS SLOTSRANGE {slot} {slot} NODE {}",
            id(to)
        ))
    };
    for is_forced in [false, true] {
        let key = keys.next().unwrap();
        world.write(&key, "old").await;
        let (tracking, slot) = (reader.track(&key).await.unwrap(), slot(&key));
        if is_forced {
            to.command::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from))).unwrap();
            forced(slot).unwrap();
        } else if redis(slot).or_else(|_| valkey(slot)).is_err() {
            continue;
        }
        let has_left = async || from.command::<()>(&format!("GET {key}")).is_err();
        eventually("the slot has left", has_left).await;
        assert!(reader.barrier().await != Some(tracking) || reader.reports.take(&key));
    }
}
