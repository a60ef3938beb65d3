//! A value that was loaded from cached values dies with any of them.

use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use subcache::{
    Client, Family, Key, Loaded, MAX_DEPENDENCIES, Miss, NotStored, Options, Scope, Tenant,
    tracked, untracked,
};
use tokio::time::timeout;

use crate::support::gate::Gate;
use crate::support::{
    Backend, Expect, MINUTE, Plane, World, eventually, millis, on_every_store, options, races,
    roles,
};

races!(an_invalidation_during_the_outer_load_reaches_it, two_loads_that_read_each_other_end);
on_every_store!(
    every_invalidation_reaches_every_depth,
    a_derived_value_expires_with_its_source,
    batches_and_refreshes_inherit,
    a_near_hit_passes_on_its_stamps,
    what_cannot_vouch_for_itself_keeps_the_outer_value_out,
    a_miss_and_a_generation_are_dependencies,
    a_loader_reads_ten_thousand_entries,
    spawned_reads_count_when_they_are_tracked,
    a_value_that_is_loaded_again_revives_nothing,
    a_loader_that_asks_for_its_own_key_goes_on,
    loads_nest_two_hundred_deep,
);

const WAYS: [&str; 8] = ["key", "set", "subject", "learned", "group", "family", "tenant", "plane"];

fn plane(client: &Client, family: &str) -> Plane {
    client.plane(Family::new(family).unwrap(), options()).unwrap()
}

/// A page from permissions from roles. Only the roles have a tenant, a subject or a group.
struct Layers {
    roles: Plane,
    permissions: Plane,
    pages: Plane,
}

impl Layers {
    fn new(client: &Client) -> Self {
        let roles = roles(client).tenant("acme").unwrap();
        Self { roles, permissions: plane(client, "permission"), pages: plane(client, "page") }
    }

    fn role_key(&self) -> Key<'static> {
        self.roles.tied("ada", "known").group(self.roles.group("staff").unwrap())
    }

    async fn role(&self, by_hand: bool) -> String {
        let learned = self.roles.subject("learned").unwrap();
        if !by_hand {
            let load = async || Ok::<_, ()>(Loaded::new("admin".to_owned()).subject(learned));
            return self.roles.get_or_load(self.role_key(), load).await.unwrap();
        }
        if !self.roles.has("ada").await {
            self.roles.put(self.role_key().subject(learned), "admin").await;
        }
        "admin".into()
    }

    async fn page(&self, by_hand: bool, then: impl Future<Output = ()>) -> String {
        let permissions = async || Ok::<_, ()>(self.role(by_hand).await + " may edit");
        let page = async || {
            let permissions = self.permissions.get_or_load("ada", permissions).await;
            then.await;
            permissions
        };
        self.pages.get_or_load("home", page).await.unwrap()
    }

    async fn invalidate(&self, way: &str) {
        let (roles, client) = (&self.roles, self.roles.client());
        match way {
            "key" => roles.invalidate("ada").await,
            "set" => roles.set("ada", &"guest".into()).await,
            "subject" => roles.bump_generation(&roles.subject("known").unwrap()).await.map(drop),
            "learned" => roles.bump_generation(&roles.subject(way).unwrap()).await.map(drop),
            "group" => roles.invalidate_group(&roles.group("staff").unwrap()).await,
            "family" => client.clear(Scope::Family(&Family::ROLE)).await,
            "tenant" => client.clear(Scope::Tenant(&Tenant::new("acme").unwrap())).await,
            _ => roles.clear().await,
        }
        .unwrap();
    }

    async fn cached(&self) -> [bool; 2] {
        [self.permissions.has("ada").await, self.pages.has("home").await]
    }
}

async fn every_invalidation_reaches_every_depth(world: World) {
    let (a, b) = (Layers::new(&world.client()), Layers::new(&world.client()));
    for way in WAYS {
        for (is_warm, by_hand) in [(true, false), (false, false), (true, true), (false, true)] {
            b.invalidate("key").await;
            if is_warm {
                b.role(by_hand).await;
            }
            assert_eq!(a.page(by_hand, async {}).await, "admin may edit");
            assert_eq!(b.cached().await, [true; 2], "{way}, {is_warm}, {by_hand}");
            b.invalidate(way).await;
            assert_eq!(a.cached().await, [false; 2], "{way}, {is_warm}, {by_hand}");

            let found = a.pages.explain("home").await.unwrap();
            let killer = found.failed_fence.unwrap();
            assert!(found.outcome == Err(Miss::Dependency) && found.dependencies.contains(&killer));
            let name = match way {
                "key" | "set" => ":role:T:acme:ada",
                "subject" => ":role:gen:known",
                "learned" => ":role:gen:learned",
                "group" => ":role:meta:G:",
                "family" => ":role:meta:all",
                "tenant" => "_:meta:T:acme",
                _ => ":role:meta:T:acme",
            };
            assert!(killer.contains(name), "{way}: {killer}");
        }
    }
}

async fn an_invalidation_during_the_outer_load_reaches_it(world: World) {
    let (a, b) = (Layers::new(&world.client()), Layers::new(&world.client()));
    for way in WAYS {
        b.invalidate("key").await;
        let gate = Gate::default();
        tokio::join!(a.page(false, gate.pass()), async {
            gate.reached().await;
            b.invalidate(way).await;
            gate.open();
        });
        assert_eq!(b.cached().await, [false; 2], "{way}");
    }
}

async fn from(outer: &Plane, key: &str, inner: impl Future<Output = impl Sized>) {
    let loader = async || Ok::<_, ()>((inner.await, "derived".to_owned()).1);
    assert_eq!(outer.get_or_load(key, loader).await.unwrap(), "derived");
}

async fn a_derived_value_expires_with_its_source(world: World) {
    let client = world.client();
    let inner: Plane = client.plane(Family::ROLE, options().stale_if_error(MINUTE)).unwrap();
    let outer: Plane = client.plane(Family::new("page").unwrap(), Options::new()).unwrap();
    inner.put(Key::from("k").ttl(MINUTE / 2), "v").await;
    from(&outer, "k", inner.value("k")).await;
    let deadline = async |plane: &Plane| plane.explain("k").await.unwrap().deadline.unwrap();
    assert_eq!(deadline(&outer).await, deadline(&inner).await);

    inner.put(Key::from("brief").ttl(millis(1000)), "v").await;
    from(&outer, "brief", inner.load(Key::from("brief").ttl(millis(1000)), "v")).await;
    world.pass(millis(1000)).await;
    assert!(!outer.has("brief").await);
}

async fn batches_and_refreshes_inherit(world: World) {
    let (clock, keys) = (subcache::ManualClock::default(), ["a", "b"]);
    let client = Client::with_options(
        world.store(),
        world.keyspace.clone(),
        world.options().clock(clock.clone()),
    );
    let inner: Plane = client.plane(Family::ROLE, Options::new()).unwrap();
    let outer: Plane =
        client.plane(Family::new("page").unwrap(), options().refresh_ahead(MINUTE)).unwrap();
    let echo =
        async |keys: Vec<&str>| Ok::<Vec<String>, ()>(keys.into_iter().map(Into::into).collect());
    let derive = async |keys| inner.get_many_or_load(keys, echo).await;
    outer.get_many_or_load(keys, derive).await.unwrap();
    assert!(outer.has("a").await && outer.has("b").await);
    inner.invalidate("b").await.unwrap();
    assert!(!outer.has("b").await);

    outer.put("k", "old").await;
    clock.advance(MINUTE * 2 / 3);
    let source = inner.clone();
    let refresh = async move || Ok::<_, ()>(source.value("a").await);
    assert_eq!(outer.get_or_load_owned("k", refresh).await.unwrap(), "old");
    eventually("the refresh lands", async || outer.value("k").await == "a").await;
    inner.invalidate("a").await.unwrap();
    assert!(!outer.has("k").await);
}

async fn a_near_hit_passes_on_its_stamps(world: World) {
    // Without tracking, nothing tells it of the other's bump.
    let untracked = world.options().local_memory(0);
    let client = Client::with_options(world.store(), world.keyspace.clone(), untracked);
    let near = |family| client.plane(family, options().near_cache(MINUTE, 1 << 20)).unwrap();
    let (inner, outer): (Plane, Plane) = (near(Family::ROLE), near(Family::new("page").unwrap()));
    let other = roles(&world.client());
    other.put(other.tied("k", "ada"), "v").await;
    assert!(inner.has("k").await);
    from(&outer, "before", inner.value("k")).await;
    assert!(outer.has("before").await && inner.stats().near_hits == 1);

    // The outer copy hears of its own client's changes to what it was made from.
    inner.bump("ada").await;
    assert!(!outer.has("before").await);

    other.put(other.tied("k", "ada"), "v").await;
    assert!(inner.has("k").await);
    other.bump("ada").await;
    from(&outer, "after", inner.value("k")).await;
    assert!(!outer.has("after").await && inner.stats().near_hits == 2);
}

async fn what_cannot_vouch_for_itself_keeps_the_outer_value_out(world: World) {
    let client = world.client();
    let (outer, foreign) = (plane(&client, "page"), roles(&world.client()));
    let stale =
        |options: Options<String>| client.plane(Family::ROLE, options.ttl(millis(50))).unwrap();
    let (if_error, revalidating) =
        (stale(options().stale_if_error(MINUTE)), stale(options().stale_while_revalidate(MINUTE)));
    if_error.put("expired", "v").await;
    foreign.put("k", "v").await;
    world.pass(millis(60)).await;
    let guard = client.hold(MINUTE).key(&if_error, "held").place().await.unwrap();

    let declined = async || Ok::<_, ()>(Loaded::new(String::new()).uncached());
    let cases: [(NotStored, BoxFuture<'_, ()>); 6] = [
        (
            NotStored::InnerNotStored,
            Box::pin(async { drop(if_error.get_or_load("uncached", declined).await) }),
        ),
        (NotStored::InnerNotStored, Box::pin(async { drop(if_error.load("held", "v").await) })),
        (
            NotStored::InnerStale,
            Box::pin(async {
                drop(if_error.get_or_load("expired", async || Err::<String, _>(())).await.unwrap())
            }),
        ),
        (
            NotStored::InnerStale,
            Box::pin(async {
                drop(
                    revalidating
                        .get_or_load_owned("expired", std::future::pending::<Result<String, ()>>)
                        .await
                        .unwrap(),
                )
            }),
        ),
        (
            NotStored::InnerForeign,
            Box::pin(async { drop(if_error.get_foreign("theirs", MINUTE).await) }),
        ),
        (NotStored::OtherClient, Box::pin(async { drop(foreign.value("k").await) })),
    ];
    for (reason, read) in cases {
        let before = outer.stats().not_stored(reason);
        from(&outer, "k", read).await;
        assert_eq!(
            (outer.has("k").await, outer.stats().not_stored(reason)),
            (false, before + 1),
            "{reason:?}"
        );
    }
    from(&outer, "k", untracked(foreign.value("k"))).await;
    assert!(outer.has("k").await);
    guard.release().await.unwrap();
}

async fn a_miss_and_a_generation_are_dependencies(world: World) {
    let client = world.client();
    let (inner, outer) = (roles(&client), plane(&client, "page"));
    let ada = inner.subject("ada").unwrap();
    let generation = inner.generation(&ada).await.unwrap();
    from(&outer, "miss", inner.has("banned")).await;
    from(&outer, "generation", inner.generation(&ada)).await;
    from(&outer, "current", inner.generation_current(&ada, generation)).await;
    // An inner loader's error can carry what it read to the outer one.
    inner.put("secret", "v").await;
    from(
        &outer,
        "error",
        inner.get_or_load("k", async || Err::<String, _>(inner.value("secret").await)),
    )
    .await;
    let keys = ["miss", "generation", "current", "error"];
    assert!(outer.get_many(keys).await.unwrap().iter().all(Option::is_some));

    inner.put("banned", "yes").await;
    inner.bump("ada").await;
    inner.invalidate("secret").await.unwrap();
    assert_eq!(outer.get_many(keys).await.unwrap(), [None, None, None, None]);
}

async fn a_loader_reads_ten_thousand_entries(world: World) {
    let client = world.client();
    let patient = |family| {
        client.plane(family, Options::new().lease(MINUTE).load_timeout(MINUTE * 9)).unwrap()
    };
    let (inner, outer): (Plane, Plane) = (patient(Family::ROLE), patient(Family::IDN));
    let keys: Vec<_> = (0..10_000).map(|n| n.to_string()).collect();
    inner.set_many(keys.iter().map(|key| (inner.tied(key, key), key))).await.unwrap();
    from(&outer, "k", inner.get_many(&keys)).await;
    assert!(outer.has("k").await);
    inner.bump("7777").await;
    assert!(!outer.has("k").await);
}

#[tokio::test]
async fn a_value_past_the_limit_of_dependencies_is_returned_and_counted() {
    let client = World::start(Backend::memory()).client();
    let (inner, outer) = (roles(&client), plane(&client, "page"));
    for (count, is_stored) in [(MAX_DEPENDENCIES + 1, false), (MAX_DEPENDENCIES, true)] {
        from(&outer, "k", inner.get_many((0..count).map(|n| n.to_string()))).await;
        assert_eq!(outer.has("k").await, is_stored);
    }
    assert_eq!(outer.stats().not_stored(NotStored::TooManyDependencies), 1);
}

async fn spawned_reads_count_when_they_are_tracked(world: World) {
    let client = world.client();
    let (inner, outer) = (roles(&client), plane(&client, "page"));
    let spawned = async {
        let reads = ["a", "b"].map(|key| {
            let inner = inner.clone();
            tokio::spawn(tracked(async move { inner.load(key, "v").await }))
        });
        join_all(reads).await
    };
    from(&outer, "k", async { (spawned.await, untracked(inner.load("c", "v")).await) }).await;
    inner.invalidate("c").await.unwrap();
    assert!(outer.has("k").await);
    inner.invalidate("b").await.unwrap();
    assert!(!outer.has("k").await);
}

async fn a_value_that_is_loaded_again_revives_nothing(world: World) {
    let client = world.client();
    let inner: Plane = client.plane(Family::ROLE, Options::new()).unwrap();
    let outer = plane(&client, "page");
    from(&outer, "k", inner.load("k", "the same")).await;
    inner.invalidate("k").await.unwrap();
    inner.load("k", "the same").await;
    assert!(!outer.has("k").await);
}

/// Waits only for as long as a test may take, so that a stall fails it.
fn unhurried(world: &World) -> Plane {
    let hour = Duration::from_secs(3600);
    world.client().plane(Family::ROLE, options().lease(MINUTE).load_timeout(hour)).unwrap()
}

async fn two_loads_that_read_each_other_end(world: World) {
    let (plane, gates) = (unhurried(&world), [Gate::default(), Gate::default()]);
    let loads = [("a", "b", 0), ("b", "a", 1)].map(|(own, other, gate)| {
        let (plane, gate) = (plane.clone(), gates[gate].clone());
        tokio::spawn(async move {
            from(&plane, own, async { (gate.pass().await, plane.load(other, "derived").await) })
                .await;
        })
    });
    join_all(gates.iter().map(Gate::reached)).await;
    gates.iter().for_each(Gate::open);
    timeout(MINUTE, join_all(loads)).await.unwrap().into_iter().for_each(Result::unwrap);
    assert!(plane.has("a").await && plane.has("b").await);
    let first = plane.explain("a").await.unwrap().dependencies.is_empty();
    plane.invalidate(if first { "a" } else { "b" }).await.unwrap();
    assert!(!plane.has("a").await && !plane.has("b").await);
}

async fn a_loader_that_asks_for_its_own_key_goes_on(world: World) {
    let (plane, other_client) = (unhurried(&world), unhurried(&world));
    for (key, inner) in [("same client", &plane), ("other client", &other_client)] {
        let learning =
            async || Ok::<_, ()>(Loaded::new(String::new()).subject(plane.subject(key).unwrap()));
        from(&plane, key, async { (inner.has(key).await, inner.get_or_load(key, learning).await) })
            .await;
        assert!(plane.has(key).await, "{key}");
        plane.bump(key).await;
        assert!(!plane.has(key).await, "it has the inner load's subject");
    }
}

async fn loads_nest_two_hundred_deep(world: World) {
    fn load(plane: &Plane, depth: usize) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            from(plane, &depth.to_string(), async {
                if depth > 0 {
                    load(plane, depth - 1).await
                }
            })
            .await;
        })
    }
    let plane = unhurried(&world);
    load(&plane, 200).await;
    assert!(plane.has("200").await);
    plane.invalidate("0").await.unwrap();
    assert!(!plane.has("200").await);
}
