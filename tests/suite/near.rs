//! The near cache: at once for this client, and within its bound for others.

use std::time::Duration;

use subcache::{Client, ClientOptions, Family, Key, Scope, Tenant};
use tokio::time::{Instant, sleep};

use crate::support::proxy::{Link, Proxy};
use crate::support::{
    Backend, Expect, MINUTE, Plane, World, eventually, logins, millis, on_backends, on_every_store,
    options, races, roles,
};

on_every_store!(local_changes_show_at_once);
on_backends!([redis, cluster]; others_changes_are_pushed, with_no_staleness_it_is_strict);
races!([redis, memcached]; the_bound_holds_across_a_cut_link, a_read_in_flight_puts_nothing_back);

fn near(client: &Client, bound: Duration) -> Plane {
    client.plane(Family::ROLE, options().near_cache(bound, 1 << 20)).unwrap()
}

/// A report of the last write may overtake the first read, which then leaves no copy.
async fn warm(plane: &Plane) {
    let before = plane.stats().near_hits;
    eventually("a copy is served", async || {
        plane.has("k").await && plane.stats().near_hits > before
    })
    .await;
}

async fn others_changes_are_pushed(world: World) {
    let (plane, other) = (near(&world.client(), 10 * MINUTE), roles(&world.client()));
    for way in 0..3 {
        other.put(other.tied("k", "u1"), "v").await;
        warm(&plane).await;
        match way {
            0 => other.invalidate("k").await.unwrap(),
            1 => drop(other.bump("u1").await),
            _ => other.clear().await.unwrap(),
        }
        eventually("the copy goes", async || !plane.has("k").await).await;
    }
}

async fn with_no_staleness_it_is_strict(world: World) {
    let (plane, other) = (near(&world.client(), Duration::ZERO), roles(&world.client()));
    for _ in 0..20 {
        other.put("k", "v").await;
        warm(&plane).await;
        other.invalidate("k").await.unwrap();
        assert!(!plane.has("k").await);
    }
}

async fn local_changes_show_at_once(world: World) {
    let client = world.client();
    let plane = near(&client, MINUTE).tenant("acme").unwrap();
    let (other_handle, other_family) = (roles(&client).tenant("acme").unwrap(), logins(&client));
    for way in 0..7 {
        let group = plane.group("g").unwrap();
        plane.put(other_family.tied("k", "u1").group(group.clone()), "v1").await;
        warm(&plane).await;
        match way {
            0 => other_handle.put("k", "v2").await,
            1 => other_handle.invalidate("k").await.unwrap(),
            2 => other_handle.clear().await.unwrap(),
            3 => other_handle.invalidate_group(&group).await.unwrap(),
            4 => drop(other_family.bump("u1").await),
            5 => client.clear(Scope::Tenant(&Tenant::new("acme").unwrap())).await.unwrap(),
            _ => drop(client.purge(Scope::All).await.unwrap()),
        }
        assert_ne!(plane.get("k").await.unwrap().as_deref(), Some("v1"), "way {way}");
    }
}

fn through(proxy: &Proxy, world: &World, timeout: Duration) -> Client {
    let store = backend_any::connect(&proxy.url).unwrap();
    Client::with_options(store, world.keyspace.clone(), ClientOptions::new().timeout(timeout))
}

async fn the_bound_holds_across_a_cut_link(world: World) {
    let (proxy, bound) = (Proxy::start(&world).await, millis(1500));
    let (a, b) = (near(&through(&proxy, &world, millis(2500)), bound), roles(&world.client()));
    b.put("k", "v").await;
    assert!(!a.has("opens the connection").await);

    // A slow reply must not stretch the bound, which runs from the start of the read.
    proxy.set(Link::StallsReplies(0));
    let (is_hit, read_began_by) = tokio::join!(a.has("k"), async {
        proxy.stalled().await;
        let stalled = Instant::now();
        sleep(millis(500)).await;
        proxy.set(Link::Open);
        stalled
    });
    proxy.set(Link::BlackHole);
    b.invalidate("k").await.unwrap();
    loop {
        let asked = Instant::now();
        if a.get("k").await.is_err() {
            break assert!(is_hit && a.stats().near_hits > 0);
        }
        assert!(asked < read_began_by + bound);
        sleep(millis(20)).await;
    }
}

async fn a_read_in_flight_puts_nothing_back(world: World) {
    let proxy = Proxy::start(&world).await;
    // On Redis, this gives invalidations a connection of their own, so they can overtake.
    let url = proxy.url.clone() + if world.is_memcached() { "" } else { "?replicas=auto" };
    let client = Client::with_options(
        backend_any::connect(&url).unwrap(),
        world.keyspace.clone(),
        world.options(),
    );
    let plane = near(&client, MINUTE);
    plane.put("k", "v").await;
    assert!(!plane.has("opens the connection").await);

    proxy.set(Link::StallsReplies(0));
    let (was_hit, ()) = tokio::join!(plane.has("k"), async {
        proxy.stalled().await;
        // Later replies pass, while the one that is held stays held.
        proxy.set(Link::StallsNoMore);
        plane.invalidate("k").await.unwrap();
        proxy.set(Link::Open);
    });
    assert!(was_hit && !plane.has("k").await);
}

#[tokio::test]
async fn it_stays_within_its_size_and_the_entrys_ttl() {
    let world = World::start(Backend::redis());
    let (plane, value) = (near(&world.client(), MINUTE), "x".repeat(10_000));
    let keys: Vec<_> = (0..500).map(|n| n.to_string()).collect();
    plane.set_many(keys.iter().map(|key| (key, &value))).await.unwrap();
    plane.get_many(&keys).await.unwrap();
    plane.get_many(&keys).await.unwrap();
    let held = plane.stats().near_hits;
    assert!((1..=105).contains(&held), "{held} values in 1 MiB");

    plane.put(Key::from("short").ttl(millis(1000)), "v").await;
    assert!(plane.has("short").await);
    sleep(millis(1001)).await;
    assert!(!plane.has("short").await);
}
