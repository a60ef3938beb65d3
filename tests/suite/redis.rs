//! One Redis server: patterns, credentials, TLS and misconfiguration.

use std::collections::BTreeSet;

use backend_redis::{RedisStore, redis};
use futures_util::TryStreamExt;
use keyspace_core::Rest;
use subcache::store::{Action, Request, Shard};
use subcache::{Auth, Client, ErrorKind, Family, Resource, Scope, Tenant};
use xtask::Topology;

use crate::support::{Backend, Expect, World, roles};

pub fn client_at(world: &World, url: &str) -> Client {
    Client::with_options(
        backend_any::connect(url).unwrap(),
        world.keyspace.clone(),
        world.options(),
    )
}

#[test]
fn patterns_select_the_same_keys_in_redis_as_here() {
    let world = World::start(Backend::redis());
    let server = &world.servers()[0];
    let keyspaces = ["", "web", "web2", "é %^-"]
        .map(|name| world.keyspace.clone().with_namespace(name).unwrap());
    let tenants = ["a", "ab", "^a", "租 户"].map(|name| Tenant::new(name).unwrap());
    let tenants: Vec<_> = tenants.iter().map(Some).chain([None]).collect();
    let families = [Family::ROLE, Family::new("role2").unwrap()];
    let urls = ["/a", "/a*"].map(|url| Resource::new(url).unwrap());
    let segments: [&[&str]; 6] =
        [&[""], &["*"], &["T", "a", "x"], &["T:a:x"], &["[a]\\", "?"], &["a\r\nb"]];

    let mut entries = Vec::new();
    for (keyspace, tenant) in keyspaces.iter().flat_map(|k| tenants.iter().map(move |t| (k, *t))) {
        for (family, rest) in families.iter().flat_map(|f| segments.map(|s| (f, s))) {
            let scopes: Vec<_> = Scope::enclosing(family, tenant, None).collect();
            entries.push((keyspace, keyspace.key(family, tenant, rest).unwrap(), scopes));
        }
        for (url, auth) in
            urls.iter().flat_map(|url| [(url, Auth::Anonymous), (url, Auth::session("t"))])
        {
            static CACHE: Family = Family::CACHE;
            let key = keyspace.entry_key(&CACHE, tenant, Rest::Response(url, &auth)).unwrap();
            entries.push((keyspace, key, Scope::enclosing(&CACHE, tenant, Some(url)).collect()));
        }
    }
    let pairs = entries.iter().flat_map(|(_, key, _)| [key.as_str(), "v"]);
    server.query::<()>(&["MSET"].into_iter().chain(pairs).collect::<Vec<_>>()).unwrap();

    let scopes = entries
        .iter()
        .flat_map(|(keyspace, _, scopes)| scopes.iter().map(move |s| (*keyspace, *s)));
    for (keyspace, scope) in scopes.collect::<std::collections::HashSet<_>>() {
        let Some(pattern) = keyspace.pattern(scope) else { continue };
        let scan = ["SCAN", "0", "MATCH", &pattern, "COUNT", "100000"];
        let (cursor, matched): (u64, BTreeSet<String>) = server.query(&scan).unwrap();
        let inside =
            entries.iter().filter(|(k, _, scopes)| *k == keyspace && scopes.contains(&scope));
        assert_eq!(
            (cursor, matched),
            (0, inside.map(|(_, key, _)| key.clone()).collect()),
            "{pattern}"
        );
    }
}

/// The command that makes user `app`, with the permissions that the docs list and no others.
pub fn limited_user(world: &World, password: &str) -> String {
    let pattern = world.keyspace.pattern(Scope::All).unwrap();
    format!(
        "ACL SETUSER app on >{password} ~{pattern} +mget +set +unlink +scan +eval +get +getrange \
         +incr +pttl +pexpire +persist +ping +select +info +client|tracking +client|caching"
    )
}

#[tokio::test]
async fn a_limited_user_with_an_awkward_password_works_unprinted() {
    let world = World::start(Backend::redis());
    let server = &world.servers()[0];
    server.command::<()>(&limited_user(&world, "s3cr3t/@:#?%,&")).unwrap();
    let url = |password| format!("redis://app:{password}@{}/2", server.address());

    let client = client_at(&world, &url("s3cr3t%2F@:%23%3F%25,&"));
    let plane = roles(&client);
    plane.load(plane.tied("k", "u1"), "v").await;
    assert!(
        plane.has("k").await && client.diagnose().await.iter().all(|finding| !finding.is_problem)
    );
    plane.bump("u1").await;
    plane.touch_epoch(None).await.unwrap();
    assert_eq!((plane.has("k").await, plane.purge().await.unwrap()), (false, 1));
    assert!(server.says("INFO keyspace", "db2") && !server.says("INFO keyspace", "db0"));

    let elsewhere = world.keyspace.clone().with_namespace("other").unwrap();
    let outsider =
        Client::new(backend_any::connect(&url("s3cr3t%2F@:%23%3F%25,&")).unwrap(), elsewhere);
    let denied = roles(&outsider).clear().await.unwrap_err();
    assert!(denied.kind() == ErrorKind::Refused && denied.to_string().contains("NOPERM"));
    let wrong = roles(&client_at(&world, &url("s3cr3t"))).get("k").await.unwrap_err();
    assert!(
        ["WRONGPASS", "authentication"].iter().any(|cause| wrong.to_string().contains(cause)),
        "{wrong}"
    );
    let findings = client.diagnose().await;
    assert!(!format!("{client:?} {plane:?} {denied:?} {wrong:?} {findings:?}").contains("s3cr3t"));
}

#[tokio::test]
async fn an_unknown_command_does_not_echo_values() {
    let world = World::with_settings(Backend::redis(), &["--rename-command", "SET", ""]);
    let error = roles(&world.client()).set("k", &"v".into()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    let world = World::with_settings(Backend::redis(), &["--rename-command", "MGET", ""]);
    let error = roles(&world.client()).get("k").await.unwrap_err();
    assert_eq!(error.to_string(), "Redis answered ERR unknown command 'MGET'");
}

#[tokio::test]
async fn an_applications_own_client_is_used() {
    let world = World::start(Backend::redis());
    let store = RedisStore::single(redis::Client::open(format!("{}/5", world.url())).unwrap());
    roles(&Client::new(store, world.keyspace.clone())).put("k", "v").await;
    assert!(world.servers()[0].says("INFO keyspace", "db5"));
}

#[tokio::test]
async fn the_wrong_kind_of_server_is_named() {
    let (world, cluster) =
        (World::start(Backend(Some(Topology::Sentinel))), World::start(Backend::cluster()));
    let memcached = World::start(Backend::memcached());
    for (server, cause) in [
        (&world.servers()[1], "is a replica"),
        (&world.deployment.as_ref().unwrap().sentinels[0], "use a redis+sentinel:// URL"),
        (&cluster.servers()[0], "use a redis+cluster:// URL"),
        (&memcached.servers()[0], "not in the Redis protocol"),
    ] {
        let error =
            roles(&client_at(&world, &format!("redis://{}", server.address()))).get("k").await;
        assert!(error.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{error:?}");
    }
}

#[tokio::test]
async fn a_server_at_its_limit_of_clients_is_named() {
    let world = World::start(Backend::redis());
    let server = &world.servers()[0];
    let client = redis::Client::open(world.url()).unwrap();
    let mut only = client.get_connection().unwrap();
    redis::cmd("CONFIG").arg(&["SET", "maxclients", "1"]).exec(&mut only).unwrap();
    for login in ["", "user:password@"] {
        for _ in 0..20 {
            let url = format!("redis://{login}{}/1", server.address());
            let error = roles(&client_at(&world, &url)).get("k").await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert!(error.to_string().contains("max number of clients reached"), "{error}");
        }
    }
    let plane = roles(&Client::new(RedisStore::single(client), world.keyspace.clone()));
    let error = plane.get("k").await.unwrap_err();
    assert!(error.to_string().contains("number of clients"), "{error}");
}

#[tokio::test]
async fn a_page_of_keys_is_handed_out_only_once_the_cursor_has_left_it() {
    let world = World::start(Backend::redis());
    let set = |n: usize| Action::Set { value: "v".into(), ttl: None }.on(n.to_string());
    let store = world.store();
    store.execute(Shard(0), &Request::writing((0..3000).map(set))).await.unwrap();
    let mut pages = store.scan("");
    while pages.try_next().await.unwrap().unwrap().keys.is_empty() {}
    assert!(world.servers()[0].says("INFO commandstats", "cmdstat_scan:calls=2,"));
}

#[tokio::test]
async fn a_script_that_fails_midway_is_not_said_to_be_refused() {
    let world = World::start(Backend::redis());
    world.write("old", "v").await;
    world.servers()[0].command::<()>("ACL SETUSER default -pttl").unwrap();
    let keep = |key| Action::Keep { initial: "new".into(), ttl: None }.on(key);
    let request = Request::writing([keep("absent"), keep("old")]);
    let error = world.store().execute(Shard(0), &request).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    assert_eq!(world.read("absent").await.unwrap(), "new");
}
