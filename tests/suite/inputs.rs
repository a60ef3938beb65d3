//! TTLs, sizes and bad input.

use std::collections::BTreeSet;
use std::time::Duration;

use subcache::store::{Action, Outcome};
use subcache::{Error, ErrorKind, Family, Key, Keyspace, LoadError, Loaded, Options};

use crate::support::{
    Backend, Expect, MINUTE, Plane, World, logins, millis, on_backends, on_every_store, options,
    roles,
};

on_every_store!(
    long_ttls_hit,
    short_ttls_end_at_their_deadline,
    a_call_can_only_shorten_the_ttl,
    a_refused_value_removes_the_old_one,
);
on_backends!([memory, redis]; bad_input_names_its_cause_and_stores_nothing);

async fn long_ttls_hit(world: World) {
    const DAY: Duration = Duration::from_secs(86_400);
    for (index, ttl) in [DAY * 30, DAY * 30 + millis(1), DAY * 60, DAY * 36_500, Duration::MAX]
        .into_iter()
        .enumerate()
    {
        let family = format!("f{index}");
        let options = Options::new().ttl(ttl).stale_if_error(MINUTE);
        let plane: Plane = world.client().plane(family.parse().unwrap(), options).unwrap();
        plane.put(plane.tied("set", "u1"), "v").await;
        plane.load("loaded", "v").await;
        assert!(plane.has("set").await && plane.has("loaded").await, "{ttl:?}");
        for rest in ["set", "loaded", "gen:u1"] {
            if let Outcome::Expiring(_, left) =
                world.apply(&world.key(&format!("{family}:{rest}")), Action::Peek).await
            {
                assert!(left >= ttl.min(DAY * 36_500), "{rest} has {left:?} of {ttl:?}");
            }
        }
    }
}

async fn short_ttls_end_at_their_deadline(world: World) {
    let plane = roles(&world.client());
    for ttl in [millis(500), millis(1000)] {
        let earliest = world.now() + ttl - millis(1);
        plane.put(Key::from("k").ttl(ttl), "v").await;
        let latest = world.now() + ttl;
        loop {
            let asked = world.now();
            if !plane.has("k").await {
                break assert!(world.now() >= earliest, "it died early");
            }
            assert!(asked <= latest, "it outlived its TTL");
            world.pass(millis(25)).await;
        }
    }
}

async fn a_call_can_only_shorten_the_ttl(world: World) {
    let plane = roles(&world.client());
    plane.put(Key::from("k").ttl(MINUTE * 100), "v").await;
    assert!(plane.explain("k").await.unwrap().deadline.unwrap() <= world.now() + MINUTE);
    plane.put(Key::from("k").ttl(Duration::ZERO), "new").await;
    assert_eq!(plane.size().await.unwrap(), 0);
}

async fn a_refused_value_removes_the_old_one(world: World) {
    let plane = roles(&world.client());
    let mut sizes = vec![(16 << 20, ErrorKind::InvalidInput)];
    if world.is_memcached() {
        sizes.push((2 << 20, ErrorKind::Refused));
    }
    for (len, kind) in sizes {
        let large = "x".repeat(len);
        plane.put("k", "v1").await;
        assert_eq!(plane.set("k", &large).await.unwrap_err().kind(), kind);
        assert!(!plane.has("k").await);

        assert_eq!(plane.load("k", &large).await.len(), len, "the caller still gets its value");
        assert_eq!(plane.size().await.unwrap(), 0, "no lease is left behind");
        plane.put("k", "v2").await;
        assert_eq!(plane.value("k").await, "v2");
    }
}

async fn bad_input_names_its_cause_and_stores_nothing(world: World) {
    let client = world.client();
    let plane: Plane = client.plane(Family::ROLE, options().max_value_bytes(10)).unwrap();
    let is_refused = |error: Error, cause: &str| {
        assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::InvalidInput, cause));
    };
    is_refused(plane.tenant("").unwrap_err(), "the tenant is empty");
    is_refused(
        plane.tenant("a:b").unwrap_err(),
        "the tenant may not contain ':'; `Tenant::escaped` takes any id",
    );
    let jitter = client.plane(Family::ROLE, options().ttl_jitter(f64::NAN));
    is_refused(jitter.unwrap_err(), "the TTL jitter must be at least 0 and below 1");

    let (long, value) = ("k".repeat(65_537), "v".to_owned());
    let too_long = "the key has 65537 bytes; the limit is 65536";
    is_refused(plane.set(&long, &value).await.unwrap_err(), too_long);
    is_refused(logins(&client).get(&long).await.unwrap_err(), too_long);
    let loaded = plane.get_or_load(&long, || async { Ok::<_, Error>(value.clone()) }).await;
    assert!(matches!(loaded, Err(LoadError::Invalid(_))));

    let tied_to =
        |count| (0..count).fold(Key::from("k"), |key, n: usize| plane.tied(key, &n.to_string()));
    let elsewhere = roles(&world.client_of(Keyspace::new("other", "").unwrap()));
    for (key, value, cause) in [
        (tied_to(257), "v", "the entry has 257 subjects; the limit is 256"),
        (elsewhere.tied("k", "u1"), "v", "the subject or group belongs to another keyspace"),
        ("k".into(), "123456789", "the value has 11 bytes; the limit is 10"),
    ] {
        plane.put(tied_to(256), "old").await;
        assert!(roles(&world.client()).has("k").await);
        is_refused(plane.set(key, &value.into()).await.unwrap_err(), cause);
        assert_eq!(plane.size().await.unwrap(), 0);
    }

    let subjects = (0..257).map(|n| plane.subject(&n.to_string()).unwrap());
    let loaded = subjects.fold(Loaded::new(value.clone()), Loaded::subject);
    let errors = plane.stats().errors;
    assert_eq!(plane.get_or_load("k", || async { Ok::<_, ()>(loaded) }).await.unwrap(), "v");
    assert_eq!((plane.size().await.unwrap(), plane.stats().errors), (0, errors + 1));
}

#[tokio::test]
async fn a_batch_keeps_its_order_and_its_good_entries() {
    let plane = roles(&World::start(Backend::memory()).client());
    let [first, last, long] = ["first".to_owned(), "last".into(), "k".repeat(70_000)];
    let result =
        plane.set_many([("a", &first), (&long, &first), ("a", &last), ("b", &first)]).await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
    let found = plane.get_many(["b", "none", "a", "b"]).await.unwrap();
    assert_eq!(found, [Some(first.clone()), None, Some(last), Some(first)]);
}

#[tokio::test]
async fn sets_and_floats_round_trip() {
    let client = World::start(Backend::memory()).client();
    let plane = client.plane(Family::ROLE, Options::new()).unwrap();
    let value =
        (BTreeSet::from(["admin".to_owned(), "staff".into()]), 1.0715660391465826e-75, u64::MAX);
    plane.set("k", &value).await.unwrap();
    assert_eq!(plane.get("k").await.unwrap(), Some(value));
    assert_eq!(plane.generation_ttl(), None);
}

#[tokio::test]
async fn batches_from_iterators_can_be_spawned() {
    let plane = roles(&World::start(Backend::memory()).client());
    let task = tokio::spawn(async move {
        let pairs = [("a".to_owned(), "1".to_owned()), ("b".into(), "2".into())];
        plane.set_many(pairs.iter().map(|(key, value)| (key, value))).await.unwrap();
        plane.invalidate_many(pairs.iter().map(|(key, _)| key).skip(1)).await.unwrap();
        let found = plane.get_many(pairs.iter().map(|(key, _)| key)).await.unwrap();
        let loader = |_| async { Ok::<_, ()>(vec![String::from("3")]) };
        (found, plane.get_many_or_load(pairs.iter().map(|(key, _)| key), loader).await.unwrap())
    });
    assert_eq!(task.await.unwrap(), (vec![Some("1".into()), None], vec!["1".into(), "3".into()]));
}
