//! Strict reads from local copies: hits that need only a barrier, and are never stale.

use std::time::Duration;

use backend_redis::redis;
use subcache::{Client, Family, Key, Loaded, ManualClock, Options, Scope, Tenant};

use crate::support::proxy::{Link, Proxy};
use crate::support::{
    Backend, Expect, MINUTE, Plane, World, eventually, logins, millis, on_backends, options, races,
    roles,
};

races!([redis, cluster]; every_change_by_another_client_shows_at_once);
on_backends!([redis, cluster];
    a_derived_copy_dies_with_what_it_read,
    a_copy_keeps_to_its_deadline_tags_and_schema,
    a_batch_mixes_copies_and_fetches,
    copies_can_be_turned_off,
);

/// Reads until a copy answers.
async fn warm(plane: &Plane, key: &str) {
    eventually("a copy is served", async || {
        let before = plane.stats().local_hits;
        plane.has(key).await && plane.stats().local_hits > before
    })
    .await;
}

async fn every_change_by_another_client_shows_at_once(world: World) {
    let (plane, client) = (roles(&world.client()).tenant("acme").unwrap(), world.client());
    let other = roles(&client).tenant("acme").unwrap();
    for way in (0..9).cycle().take(45) {
        let group = other.group("g").unwrap();
        other.put(logins(&client).tied("k", "u1").group(group.clone()), "v1").await;
        warm(&plane, "k").await;
        match way {
            0 => other.put("k", "v2").await,
            1 => other.invalidate("k").await.unwrap(),
            2 => other.clear().await.unwrap(),
            3 => other.invalidate_group(&group).await.unwrap(),
            4 => drop(logins(&client).bump("u1").await),
            5 => client.clear(Scope::Tenant(&Tenant::new("acme").unwrap())).await.unwrap(),
            6 => client.clear(Scope::Family(&Family::ROLE)).await.unwrap(),
            7 => client.clear(Scope::All).await.unwrap(),
            // As the first release or an operator would, knowing nothing of copies.
            _ => world.delete(&other.explain("k").await.unwrap().key).await,
        }
        assert_ne!(plane.get("k").await.unwrap().as_deref(), Some("v1"), "way {way}");
    }
}

async fn a_derived_copy_dies_with_what_it_read(world: World) {
    let (client, other) = (world.client(), roles(&world.client()));
    let (inner, outer) = (roles(&client), logins(&client));
    for way in 0..3 {
        other.put(other.tied("inner", "u1"), "v").await;
        warm(&inner, "inner").await;
        let load = || async { inner.get("inner").await.map(Option::unwrap_or_default) };
        assert_eq!(outer.get_or_load("outer", load).await.unwrap(), "v");
        warm(&outer, "outer").await;
        match way {
            0 => other.invalidate("inner").await.unwrap(),
            1 => drop(other.bump("u1").await),
            _ => other.clear().await.unwrap(),
        }
        assert!(!outer.has("outer").await, "way {way}");
    }
}

async fn a_copy_keeps_to_its_deadline_tags_and_schema(world: World) {
    let clock = ManualClock::default();
    let options = world.options().clock(clock.clone());
    let client = Client::with_options(world.store(), world.keyspace.clone(), options);
    let plane = roles(&client);
    plane.put(plane.tied("k", "u1").ttl(Duration::from_secs(20)), "v").await;
    warm(&plane, "k").await;

    assert!(plane.has(plane.tied("k", "u1")).await && !plane.has(plane.tied("k", "u2")).await);
    warm(&plane, "k").await;
    let newer: Plane = client.plane(Family::ROLE, Options::new().schema(1)).unwrap();
    assert!(!newer.has("k").await);
    warm(&plane, "k").await;
    clock.advance(Duration::from_secs(20));
    assert!(!plane.has("k").await);
}

async fn a_batch_mixes_copies_and_fetches(world: World) {
    let (plane, other) = (roles(&world.client()), roles(&world.client()));
    let keys: Vec<_> = (0..700).map(|n| n.to_string()).collect();
    other.set_many(keys.iter().map(|key| (key, key))).await.unwrap();
    eventually("most keys have copies", async || {
        let before = plane.stats().local_hits;
        plane.get_many(&keys).await.unwrap();
        plane.stats().local_hits > before + 600
    })
    .await;
    other.invalidate_many(keys.iter().step_by(3)).await.unwrap();
    let expected = keys.iter().enumerate().map(|(n, key)| (n % 3 > 0).then(|| key.clone()));
    assert_eq!(plane.get_many(&keys).await.unwrap(), expected.collect::<Vec<_>>());
}

async fn copies_can_be_turned_off(world: World) {
    let options = world.options().local_memory(0);
    let plane = roles(&Client::with_options(world.store(), world.keyspace.clone(), options));
    plane.put("k", "v").await;
    for _ in 0..10 {
        assert!(plane.has("k").await);
    }
    assert_eq!((plane.stats().local_hits, tracked_keys(&world)), (0, 0));
}

fn tracked_keys(world: &World) -> u64 {
    let count = |server: &xtask::Server| {
        let info: redis::InfoDict = server.query(&["INFO", "stats"]).unwrap();
        info.get::<u64>("tracking_total_keys").unwrap()
    };
    world.servers().iter().map(count).sum()
}

#[tokio::test]
async fn a_hit_asks_only_for_a_barrier_and_fails_without_one() {
    let world = World::start(Backend::redis());
    let proxy = Proxy::start(&world).await;
    let options = world.options().timeout(millis(2500)).clock(ManualClock::default());
    let store = backend_any::connect(&proxy.url).unwrap();
    let plane = roles(&Client::with_options(store, world.keyspace.clone(), options));
    plane.put("the-key", "v").await;
    warm(&plane, "the-key").await;

    proxy.take_requests();
    assert!(plane.has("the-key").await);
    let requests = proxy.take_requests();
    assert!(requests.contains("GET") && !requests.contains("the-key"), "{requests}");
    proxy.set(Link::BlackHole);
    assert!(plane.get("the-key").await.is_err());
}

#[tokio::test]
async fn what_the_server_does_not_report_is_noticed() {
    let world = World::start(Backend::redis());
    let (plane, other) = (roles(&world.client()), roles(&world.client()));
    let commands: [&[&str]; 4] = [
        &["SWAPDB", "0", "1"],
        &["FLUSHDB"],
        &["CLIENT", "KILL", "TYPE", "normal"],
        &["CONFIG", "SET", "tracking-table-max-keys", "1"],
    ];
    for command in commands {
        eventually("it is stored", async || other.set("k", &"v".into()).await.is_ok()).await;
        warm(&plane, "k").await;
        world.servers()[0].query::<redis::Value>(command).unwrap();
        eventually("it is invalidated", async || other.invalidate("k").await.is_ok()).await;
        assert_eq!(plane.get("k").await.unwrap(), None, "{command:?}");
    }
}

#[tokio::test]
async fn a_working_set_that_does_not_fit_fetches_only_entries() {
    let world = World::start(Backend::redis());
    let (proxy, other) =
        (Proxy::start(&world).await, roles(&world.client()).tenant("acme").unwrap());
    let (keys, value): (Vec<_>, _) = ((0..5000).map(|n| n.to_string()).collect(), "x".repeat(200));
    other.set_many(keys.iter().map(|key| (key, &value))).await.unwrap();
    other.put("hot", "v").await;
    let options = world.options().local_memory(256 << 10).clock(ManualClock::default());
    let store = backend_any::connect(&proxy.url).unwrap();
    let plane = roles(&Client::with_options(store, world.keyspace.clone(), options))
        .tenant("acme")
        .unwrap();
    warm(&plane, "hot").await;

    proxy.take_requests();
    let before = plane.stats().local_hits;
    for chunk in keys.chunks(100) {
        assert!(plane.get_many(chunk).await.unwrap().iter().all(Option::is_some));
        assert!(plane.has("hot").await);
    }
    assert_eq!(plane.stats().local_hits - before, 50, "the hot key stayed");
    assert!(!proxy.take_requests().contains(":meta:T:acme"), "the tenant's fences were kept");
    assert!(tracked_keys(&world) < 20, "keys that were read once are not tracked");

    for _ in 0..3 {
        for chunk in keys.chunks(20) {
            for _ in 0..2 {
                plane.get_many(chunk).await.unwrap();
            }
        }
    }
    let before = plane.stats().local_hits;
    plane.get_many(&keys).await.unwrap();
    let held = plane.stats().local_hits - before;
    assert!((50..500).contains(&held), "{held} copies in 256 KiB");
}

#[tokio::test]
async fn the_server_sees_that_a_copied_entry_and_its_fences_are_in_use() {
    let world = World::start(Backend::redis());
    let (proxy, clock) = (Proxy::start(&world).await, ManualClock::default());
    let store = backend_any::connect(&proxy.url).unwrap();
    let options = world.options().clock(clock.clone());
    let plane = roles(&Client::with_options(store, world.keyspace.clone(), options));
    plane.put(plane.tied("the-key", "the-user"), "v").await;
    // A busy key within two seconds, and one that is seldom read within half a minute.
    for (reads, pause) in [(1600, millis(1)), (1, millis(30_000))] {
        warm(&plane, "the-key").await;
        proxy.take_requests();
        for _ in 0..reads {
            clock.advance(pause);
            assert!(plane.has("the-key").await);
        }
        let requests = proxy.take_requests();
        for key in ["the-key", "the-user", "role:meta:all"] {
            assert_eq!(requests.matches(key).count(), 1, "{key} in {reads} reads");
        }
    }
}

#[tokio::test]
async fn a_copy_does_not_put_off_a_refresh() {
    let (world, clock) = (World::start(Backend::redis()), ManualClock::default());
    let client = Client::with_options(
        world.store(),
        world.keyspace.clone(),
        world.options().clock(clock.clone()),
    );
    let plane = client.plane(Family::ROLE, options().refresh_ahead(MINUTE / 4)).unwrap();
    plane.put(Key::from("k").ttl(MINUTE / 3), "old").await;
    warm(&plane, "k").await;
    clock.advance(MINUTE / 4);
    let load = || async { Ok::<_, ()>(Loaded::new(String::from("new"))) };
    assert_eq!(plane.get_or_load("k", load).await.unwrap(), "new");
}
