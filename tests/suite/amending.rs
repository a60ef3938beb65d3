//! `take` and `touch`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use subcache::store::{
    Action, BoxStream, History, Layout, Outcome, Page, Past, Primary, Request, Response, Shard,
    Survey, async_trait,
};
use subcache::{Client, Error, ErrorKind, Family, Key, Keyspace, Loaded, MemoryStore, Store};

use crate::support::gate::Gate;
use crate::support::proxy::{Link, Proxy};
use crate::support::{
    Backend, Expect, MINUTE, Plane, World, logins, millis, on_backends, on_every_store, options,
    races, roles,
};

on_every_store!(
    neither_revives_what_was_invalidated,
    a_take_ends_copies_and_dependants,
    a_touch_extends_the_entry_and_its_fences,
);
races!(of_many_takers_one_wins, a_reload_does_not_bring_back_what_was_taken);
on_backends!([redis]; a_take_whose_reply_is_lost_gives_nobody_the_value);

async fn of_many_takers_one_wins(world: World) {
    let planes = [(); 4].map(|()| roles(&world.client()));
    for round in 0..20 {
        planes[0].put(planes[0].tied("code", "ada"), &round.to_string()).await;
        if round == 0 {
            // Touches then have something to write.
            world.pass(millis(700)).await;
        }
        let takers = planes.iter().cycle().take(32).cloned().enumerate().map(|(index, plane)| {
            tokio::spawn(async move {
                if index % 4 == round % 4 {
                    plane.touch("code").await.unwrap();
                }
                plane.take("code").await.unwrap()
            })
        });
        let won: Vec<_> = join_all(takers).await.into_iter().filter_map(Result::unwrap).collect();
        assert_eq!(won, [round.to_string()]);
        assert!(!planes[1].has("code").await);
    }
}

async fn neither_revives_what_was_invalidated(world: World) {
    let (plane, other) = (roles(&world.client()), roles(&world.client()));
    for way in 0..5 {
        plane.put(plane.tied("k", "ada").group(plane.group("g").unwrap()), "v").await;
        match way {
            0 => other.invalidate("k").await.unwrap(),
            1 => drop(other.bump("ada").await),
            2 => other.invalidate_group(&other.group("g").unwrap()).await.unwrap(),
            3 => other.clear().await.unwrap(),
            _ => world.delete(&world.key("role:gen:ada")).await,
        }
        assert!(!plane.touch("k").await.unwrap() && !plane.has("k").await, "{way}");
        assert_eq!(plane.take("k").await.unwrap(), None, "{way}");
    }
}

async fn a_take_ends_copies_and_dependants(world: World) {
    let client = world.client();
    let near: Plane = client.plane(Family::ROLE, options().near_cache(MINUTE, 1 << 20)).unwrap();
    let (elsewhere, derived) = (roles(&world.client()), logins(&client));
    near.put("k", "v").await;
    derived.fetch("d", async || near.get("k").await.map(Option::unwrap)).await.unwrap();
    for _ in 0..4 {
        assert!(near.has("k").await && elsewhere.has("k").await && derived.has("d").await);
    }
    let from_taken = async || near.take("k").await.map(Option::unwrap);
    assert_eq!(derived.fetch("taker", from_taken).await.unwrap(), "v");
    assert!(!near.has("k").await && !elsewhere.has("k").await);
    assert!(!derived.has("d").await && !derived.has("taker").await);
}

async fn a_reload_does_not_bring_back_what_was_taken(world: World) {
    let (plane, other) = (roles(&world.client()), roles(&world.client()));
    for is_confirmed in [true, false] {
        plane.put("k", "v").await;
        let gate = Gate::default();
        let confirm = async |old: Option<String>| {
            gate.pass().await;
            old.filter(|_| is_confirmed).map(|old| Loaded::new(old).revalidated()).ok_or(())
        };
        let take = async {
            gate.reached().await;
            assert_eq!(other.take("k").await.unwrap().unwrap(), "v");
            gate.open();
        };
        let _ = tokio::join!(plane.get_or_reload("k", |_| false, confirm), take);
        assert_eq!(other.take("k").await.unwrap(), None);
    }
}

async fn life(world: &World, key: &str) -> Duration {
    let Outcome::Expiring(_, left) = world.apply(key, Action::Peek).await else { panic!("{key}") };
    left
}

async fn a_touch_extends_the_entry_and_its_fences(world: World) {
    let plane = roles(&world.client());
    plane.put(plane.tied("k", "ada"), "v").await;
    let deadline = async || plane.explain("k").await.unwrap().deadline.unwrap();
    let first = deadline().await;
    // As if they had been made long ago.
    let fences = world
        .keys()
        .await
        .into_iter()
        .filter(|key| key.ends_with(":gen:ada") || key.contains(":meta:all"));
    let fences: Vec<_> = fences.collect();
    for key in &fences {
        let value = world.read(key).await.unwrap();
        world.apply(key, Action::Set { value, ttl: Some(MINUTE / 2) }).await;
    }
    world.pass(millis(700)).await;
    assert!(roles(&world.client()).touch("k").await.unwrap());
    assert!(deadline().await >= first + millis(700) && fences.len() == 3);
    for key in &fences {
        assert!(life(&world, key).await > MINUTE, "{key}");
    }
    assert_eq!(plane.value("k").await, "v");
    plane.bump("ada").await;
    assert!(!plane.has("k").await);
}

#[tokio::test]
async fn a_session_slides_until_it_is_left_alone() {
    let world = World::start(Backend::memory());
    let plane = roles(&world.client());
    plane.put(plane.tied("k", "ada"), "v").await;
    plane.put(Key::from("short").ttl(MINUTE / 6), "v").await;
    let written = world.read(&world.key("role:k")).await;
    assert!(plane.touch("k").await.unwrap());
    assert_eq!(world.read(&world.key("role:k")).await, written, "there was nothing to gain");
    for _ in 0..100 {
        world.pass(MINUTE / 7).await;
        assert!(plane.touch("k").await.unwrap() && plane.touch("short").await.unwrap());
    }
    world.pass(MINUTE / 5).await;
    assert!(!plane.touch("short").await.unwrap() && plane.has("k").await);
    world.pass(MINUTE * 4 / 5).await;
    assert!(!plane.touch("k").await.unwrap() && !plane.has("k").await);
}

#[tokio::test]
async fn a_touch_does_not_outlive_or_shed_dependencies() {
    let world = World::start(Backend::memory());
    let client = world.client();
    let inner: Plane = client.plane(Family::ROLE, options().stale_if_error(MINUTE * 9)).unwrap();
    let outer: Plane = client.plane(Family::IDN, options().ttl(MINUTE * 2 / 3)).unwrap();
    for expires in [true, false] {
        inner.put("k", "v").await;
        outer.fetch("d", async || inner.get("k").await.map(Option::unwrap)).await.unwrap();
        world.pass(MINUTE / 2).await;
        assert!(outer.touch("d").await.unwrap());
        world.pass(MINUTE / 3).await;
        assert!(outer.has("d").await);
        match expires {
            true => world.pass(MINUTE / 6).await,
            false => inner.invalidate("k").await.unwrap(),
        }
        assert!(!outer.has("d").await && !outer.touch("d").await.unwrap());
    }
}

async fn a_take_whose_reply_is_lost_gives_nobody_the_value(world: World) {
    let proxy = Proxy::start(&world).await;
    let plane = roles(&world.quiet_client(&proxy.url));
    plane.put("k", "v").await;
    proxy.set(Link::DropsReplyTo("UNLINK"));
    assert_eq!(plane.take("k").await.unwrap_err().kind(), ErrorKind::Unavailable);
    proxy.set(Link::Open);
    assert_eq!(roles(&world.client()).take("k").await.unwrap(), None);
}

/// A server that can stop one swap at its door, and come back from a snapshot.
#[derive(derive_more::Debug, Default)]
#[debug("Doorman")]
struct Doorman {
    store: MemoryStore,
    door: Mutex<Option<Gate>>,
    is_restored: Mutex<bool>,
}

impl Doorman {
    fn primary(&self) -> Primary {
        match *self.is_restored.lock() {
            false => Primary::new(History::named("first"), Past::Empty),
            true => Primary::new(History::named("second"), Past::Restored),
        }
    }

    fn plane(self: &Arc<Self>) -> Plane {
        roles(&Client::new(self.clone(), Keyspace::new("app", "").unwrap()))
    }
}

#[async_trait]
impl Store for Doorman {
    fn name(&self) -> &'static str {
        "doorman"
    }

    fn layout(&self) -> Layout {
        Layout::Single
    }

    async fn survey(&self) -> Result<Survey, Error> {
        Ok(Survey::Primaries { confirmed: vec![self.primary()], is_complete: true })
    }

    async fn execute(&self, shard: Shard, request: &Request) -> Result<Response, Error> {
        let mut writes = request.writes.iter();
        let swaps =
            writes.any(|it| it.key.ends_with(":k") && matches!(it.action, Action::Swap { .. }));
        let door = self.door.lock().take_if(|_| swaps);
        if let Some(door) = door {
            door.pass().await;
        }
        let mut response = self.store.execute(shard, request).await?;
        response.answered_by(self.primary().history);
        Ok(response)
    }

    fn scan<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<Page, Error>> {
        self.store.scan(prefix)
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_between_two_takes_makes_no_second_winner() {
    let (server, gate) = (Arc::new(Doorman::default()), Gate::default());
    let (slow, quick) = (server.plane(), server.plane());
    quick.put("k", "v").await;
    let key = quick.explain("k").await.unwrap().key;
    let mut saved = server.store.execute(Shard(0), &Request::reading([&key])).await.unwrap();
    *server.door.lock() = Some(gate.clone());
    let overtake = async {
        gate.reached().await;
        assert_eq!(quick.take("k").await.unwrap().unwrap(), "v");
        let entry = Action::Set { value: saved.values.remove(0).unwrap(), ttl: None };
        server.store.execute(Shard(0), &Request::writing([entry.on(&key)])).await.unwrap();
        *server.is_restored.lock() = true;
        tokio::time::sleep(millis(1)).await;
        gate.open();
    };
    assert_eq!(tokio::join!(slow.take("k"), overtake).0.unwrap(), None);
}

#[tokio::test]
async fn a_touch_that_is_overtaken_undoes_nothing() {
    for way in 0..4 {
        let (server, gate) = (Arc::new(Doorman::default()), Gate::default());
        let clock = subcache::ManualClock::default();
        let patient = subcache::ClientOptions::new().timeout(MINUTE).clock(clock.clone());
        let client = || {
            Client::with_options(server.clone(), Keyspace::new("app", "").unwrap(), patient.clone())
        };
        let (slow, quick) = (roles(&client()), roles(&client()));
        quick.put(quick.tied("k", "ada"), "old").await;
        clock.advance(MINUTE / 2);
        *server.door.lock() = Some(gate.clone());
        let overtake = async {
            gate.reached().await;
            match way {
                0 => quick.invalidate("k").await.unwrap(),
                1 => drop(quick.bump("ada").await),
                2 => drop(quick.take("k").await.unwrap().unwrap()),
                _ => quick.put("k", "new").await,
            }
            gate.open();
        };
        tokio::join!(slow.touch("k"), overtake).0.unwrap();
        assert_eq!(quick.get("k").await.unwrap().as_deref(), (way == 3).then_some("new"));
    }
}
