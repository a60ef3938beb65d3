//! The mistakes that are easiest to make in a service with many tenants.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use subcache::codec::Raw;
use subcache::{Auth, Error, ErrorKind, Family, Key, Loaded, NotStored, Options, Scope, Tenant};

use crate::support::gate::Gate;
use crate::support::{Expect, MINUTE, Plane, World, logins, on_every_store, options, races, roles};

on_every_store!(
    tenants_of_any_id_stay_apart,
    one_bump_ends_a_user_in_every_family,
    a_clear_reaches_a_learned_tenant,
    a_known_tenant_costs_no_second_load,
    planes_that_disagree_on_keys_are_refused,
    a_batch_gives_each_value_to_its_own_key,
    only_what_is_written_is_in_use,
);
races!(
    a_tenant_that_is_cleared_during_the_load_is_not_served,
    a_held_tenant_is_not_stored,
    a_waiter_is_not_given_a_value_that_a_batch_left_out,
);

fn acme() -> Tenant {
    Tenant::new("acme").unwrap()
}

async fn log_in(plane: &Plane, token: &str, tenant: &Tenant) {
    let look_up = async || -> Result<_, Error> { Ok(Loaded::new("ada".to_owned()).tenant(tenant)) };
    plane.fetch(token, look_up).await.unwrap();
}

/// The first load may only find out which fences to read.
async fn cache_login(plane: &Plane, token: &str, tenant: &Tenant) {
    log_in(plane, token, tenant).await;
    log_in(plane, token, tenant).await;
    assert!(plane.has(token).await);
}

async fn tenants_of_any_id_stay_apart(world: World) {
    let client = world.client();
    let plans = client.per_tenant(Family::ROLE, options()).unwrap();
    let ids = ["org", "org:1", "org%3A1", "org:1:k", "org:*", "_", "{a}\n", "a b"];
    let tenants = ids.map(|id| Tenant::escaped(id).unwrap());
    for (id, tenant) in ids.iter().zip(&tenants) {
        plans.tenant(tenant).unwrap().put("k", id).await;
    }
    assert_eq!(plans.tenant("org").unwrap().value("k").await, "org");
    assert!(plans.tenant("org:1").unwrap_err().to_string().contains("Tenant::escaped"));
    assert!(Tenant::escaped("").is_err() && !roles(&world.client()).has("k").await);
    for (id, tenant) in ids.iter().zip(&tenants) {
        let plane = plans.tenant(tenant).unwrap();
        assert_eq!(plane.value("k").await, *id);
        client.clear(Scope::Tenant(tenant)).await.unwrap();
        assert!(!plane.has("k").await);
    }
}

async fn one_bump_ends_a_user_in_every_family(world: World) {
    let client = world.client();
    let (logins, roles) = (logins(&client), roles(&client).tenant("acme").unwrap());
    let responses = client.plane(Family::CACHE, options()).unwrap();
    let page = || Key::response("/me", Auth::session("token")).unwrap();
    let long = "a d".repeat(200);
    for user in ["ada", &long] {
        let her = || client.subject((acme(), user)).unwrap();
        let look_up = async || -> Result<_, Error> { Ok(Loaded::new(user.into()).subject(her())) };
        let _: String = logins.fetch("token", look_up).await.unwrap();
        roles.put(Key::from(user).subject(her()), "admin").await;
        responses.put(page().subject(her()), "hello").await;
        let generation = roles.generation(&her()).await.unwrap();

        let other = world.client();
        for namesake in
            [other.subject(user), other.subject(format!("acme:{user}")), roles.subject(user)]
        {
            other.bump(&namesake.unwrap()).await.unwrap();
        }
        assert!(logins.has("token").await && roles.has(user).await && responses.has(page()).await);
        other.bump(&other.subject(["acme", user]).unwrap()).await.unwrap();
        assert!(!logins.has("token").await && !roles.has(user).await);
        assert!(!responses.has(page()).await);
        assert!(!roles.generation_current(&her(), generation).await.unwrap());
    }
}

async fn a_clear_reaches_a_learned_tenant(world: World) {
    let (client, other, acme) = (world.client(), world.client(), acme());
    let (plane, derived) = (logins(&client), roles(&client));
    let near: Plane = client.plane(Family::IDN, options().near_cache(MINUTE, 1 << 20)).unwrap();
    cache_login(&plane, "theirs", &Tenant::new("acme2").unwrap()).await;
    for (clearer, scope) in [
        (&other, Scope::Tenant(&acme)),
        (&other, Scope::FamilyTenant(&Family::IDN, &acme)),
        (&client, Scope::Tenant(&acme)),
    ] {
        cache_login(&plane, "token", &acme).await;
        let derive = async || plane.get("token").await.map(Option::unwrap);
        derived.fetch("page", derive).await.unwrap();
        let reader = if std::ptr::eq(clearer, &client) { &near } else { &plane };
        for _ in 0..4 {
            assert!(reader.has("token").await && derived.has("page").await);
        }
        clearer.clear(scope).await.unwrap();
        assert!(!reader.has("token").await && !derived.has("page").await);
        assert!(plane.has("theirs").await);
    }
}

async fn a_known_tenant_costs_no_second_load(world: World) {
    let plane = logins(&world.client());
    for token in 0..300 {
        log_in(&plane, &token.to_string(), &acme()).await;
    }
    let stripes = match world.store().layout() {
        subcache::store::Layout::Sharded(_) => 128,
        _ => 1,
    };
    assert!(plane.stats().not_stored(NotStored::Invalidated) <= stripes);
}

async fn a_tenant_that_is_cleared_during_the_load_is_not_served(world: World) {
    let (plane, other) = (logins(&world.client()), world.client());
    // Unknown to the client, remembered by it, and named by the entry that is replaced.
    for (is_remembered, is_hinted) in [(false, false), (true, false), (true, true)] {
        plane.invalidate("token").await.unwrap();
        if is_remembered {
            cache_login(&plane, "token", &acme()).await;
            let forget = async {
                if is_hinted { plane.clear().await } else { plane.invalidate("token").await }
            };
            forget.await.unwrap();
        }
        let gate = Gate::default();
        let look_up = async || -> Result<_, Error> {
            gate.pass().await;
            Ok(Loaded::new("ada".to_owned()).tenant(&acme()))
        };
        let offboard = async {
            gate.reached().await;
            other.clear(Scope::Tenant(&acme())).await.unwrap();
            // Other loads bring the fences back, and this client sees them.
            for token in 0..40 {
                log_in(&plane, &token.to_string(), &acme()).await;
            }
            gate.open();
        };
        assert_eq!(tokio::join!(plane.fetch("token", look_up), offboard).0.unwrap(), "ada");
        assert!(!plane.has("token").await, "{is_remembered} {is_hinted}");
    }
}

async fn a_held_tenant_is_not_stored(world: World) {
    let (plane, acme) = (logins(&world.client()), acme());
    let hold = world.client().hold(MINUTE).scope(Scope::Tenant(&acme)).place().await.unwrap();
    for is_hinted in [false, true, false] {
        if !is_hinted {
            plane.invalidate("token").await.unwrap();
        }
        log_in(&plane, "token", &acme).await;
        assert!(!plane.has("token").await);
    }
    hold.release().await.unwrap();
    cache_login(&plane, "token", &acme).await;
}

async fn planes_that_disagree_on_keys_are_refused(world: World) {
    let client = world.client();
    let first = roles(&client);
    drop(logins(&client));
    for (family, digests) in [(Family::ROLE, true), (Family::IDN, false)] {
        let disagreeing = || options().digest_keys(digests);
        let error = first.client().plane(family.clone(), disagreeing()).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains("digest_keys")
        );
        assert!(client.per_tenant(family.clone(), disagreeing()).is_err());
        client.plane(family, options().digest_keys(!digests)).unwrap();
    }
    let error = client.per_tenant(Family::ROLE, options()).unwrap_err();
    assert!(error.to_string().contains("`plane` and not `per_tenant`"), "{error}");
    for _ in 0..2 {
        roles(&client).keyed::<subcache::Secret<String>>().unwrap();
        assert!(roles(&client).keyed::<String>().unwrap_err().to_string().contains("Secret"));
    }
}

async fn a_batch_gives_each_value_to_its_own_key(world: World) {
    let plane = roles(&world.client());
    plane.put(2, "cached").await;
    let rows = async |missing: Vec<u32>| -> Result<_, Error> {
        assert_eq!(missing, [1, 3, 4]);
        Ok([9, 4, 2, 1].map(|id| (id, format!("row {id}"))))
    };
    let found = plane.fetch_many([1, 2, 3, 4, 1], rows).await.unwrap();
    let expected = [Some("row 1"), Some("cached"), None, Some("row 4"), Some("row 1")];
    assert_eq!(found.iter().map(Option::as_deref).collect::<Vec<_>>(), expected);
    assert_eq!(plane.get_many([1, 2, 3, 4, 1]).await.unwrap(), found);
    assert!(!plane.has(9).await && world.read(&world.key("role:3")).await.is_none());

    let twice = async |_| -> Result<_, Error> { Ok([(5, String::new()), (5, String::new())]) };
    assert!(plane.fetch_many([5], twice).await.unwrap_err().to_string().contains("two values"));
    let task = tokio::spawn(async move {
        let names = ["a".to_owned(), "b".to_owned()];
        let map = |_| async { Ok::<_, Error>(HashMap::from([("b".to_owned(), "B".to_owned())])) };
        plane.fetch_many(names.iter().map(|name| name.as_str()), map).await.unwrap()
    });
    assert_eq!(task.await.unwrap(), [None, Some("B".into())]);
}

async fn a_waiter_is_not_given_a_value_that_a_batch_left_out(world: World) {
    let plane = world.client().plane::<Vec<u8>>(Family::ROLE, Options::with_codec(Raw)).unwrap();
    let (gate, loads) = (Gate::default(), AtomicUsize::new(0));
    let nothing = async |_| -> Result<HashMap<&str, Vec<u8>>, Error> {
        loads.fetch_add(1, SeqCst);
        gate.pass().await;
        Ok(HashMap::new())
    };
    let open = async {
        gate.reached().await;
        plane.get("k").await.unwrap();
        gate.open();
    };
    let (first, second, ()) =
        tokio::join!(plane.fetch_many(["k"], nothing), plane.fetch_many(["k"], nothing), open);
    assert_eq!((first.unwrap(), second.unwrap()), (vec![None], vec![None]));
}

async fn only_what_is_written_is_in_use(world: World) {
    let (client, acme, acne) = (world.client(), acme(), Tenant::new("acne").unwrap());
    let is_in_use = async |scope| client.is_in_use(scope).await.unwrap();
    assert!(!roles(&client).tenant(&acne).unwrap().has("k").await && !is_in_use(Scope::All).await);
    roles(&client).tenant(&acme).unwrap().put("k", "v").await;
    assert!(is_in_use(Scope::All).await && is_in_use(Scope::Tenant(&acme)).await);
    assert!(
        !is_in_use(Scope::Tenant(&acne)).await && !is_in_use(Scope::Family(&Family::IDN)).await
    );
}
