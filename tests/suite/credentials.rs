//! Users, passwords, and passwords that change.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use backend_any::{ConnectOptions, Credentials};
use subcache::{Client, ErrorKind};
use tempfile::TempDir;
use xtask::{Server, Topology};

use crate::redis::client_at;
use crate::support::proxy::Proxy;
use crate::support::tls::open_directory;
use crate::support::{Backend, Expect, Plane, World, eventually, millis, roles};
use crate::tls::Log;

/// A memcached that wants one of these `user:password` lines.
pub fn guarded_memcached(users: &str) -> (Server, TempDir) {
    let directory = open_directory();
    let file = directory.path().join("users");
    std::fs::write(&file, format!("{users}\n")).unwrap();
    (Server::memcached(&["-Y", file.to_str().unwrap()]).unwrap(), directory)
}

/// A provider that answers with `answer` of the number of earlier calls, and that number.
fn counting<F: Future<Output = Result<Credentials, &'static str>> + Send + 'static>(
    answer: impl Fn(usize) -> F + Send + Sync + 'static,
) -> (ConnectOptions, Arc<AtomicUsize>) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    (ConnectOptions::new().credentials(move || answer(counter.fetch_add(1, SeqCst))), calls)
}

fn plane_with(world: &World, url: &str, options: &ConnectOptions) -> Plane {
    let store = backend_any::connect_with(url, options).unwrap();
    roles(&Client::with_options(store, world.keyspace.clone(), world.options()))
}

#[tokio::test]
async fn a_user_without_a_password_is_not_taken_for_the_default_one() {
    let world = World::start(Backend::redis());
    let server = &world.servers()[0];
    server.command::<()>("ACL SETUSER app on nopass ~* +@all").unwrap();
    server.command::<()>("ACL SETUSER plus on >a+b ~* +@all").unwrap();
    server.command::<()>("ACL SETUSER default -@write -eval").unwrap();
    for url in
        ["app:@HOST", "app@HOST?protocol=3", "HOST?user=app", "HOST?username=plus&password=a+b"]
    {
        let url = format!("redis://{}", url.replace("HOST", &server.address()));
        roles(&client_at(&world, &url)).put("k", "v").await;
    }
    let stranger = client_at(&world, &format!("redis://stranger:@{}", server.address()));
    let error = roles(&stranger).get("k").await.unwrap_err().to_string();
    assert!(error.contains("WRONGPASS") || error.contains("authentication"), "{error}");
}

#[tokio::test]
async fn a_missing_password_is_named() {
    let world = World::with_settings(Backend::redis(), &["--requirepass", "s3cr3t"]);
    let error = roles(&world.client()).get("k").await.unwrap_err();
    assert!(error.to_string().contains("NOAUTH"), "{error}");
}

#[tokio::test]
async fn calls_go_on_while_the_password_changes() {
    for topology in [Topology::Redis, Topology::Sentinel, Topology::Cluster] {
        let world = World::start(Backend(Some(topology)));
        let on_all = |command: &str| {
            world.servers().iter().for_each(|server| server.command::<()>(command).unwrap());
        };
        let version = Arc::new(AtomicUsize::new(0));
        let current = version.clone();
        let (options, _) = counting(move |_| {
            let password = format!("s3cr3t{}", current.load(SeqCst));
            async { Ok(Credentials::new(password).with_user("app")) }
        });
        let plane = plane_with(&world, &format!("{}?replicas=0", world.url()), &options);
        for round in 0..5 {
            on_all(&format!("ACL SETUSER app on resetpass >s3cr3t{round} ~* +@all"));
            version.store(round, SeqCst);
            // As a service does to a connection whose token has expired.
            on_all("CLIENT KILL USER app");
            tokio::time::sleep(millis(1100)).await;
            for key in (0..10).map(|n| n.to_string()) {
                plane.put(&key, "v").await;
                assert!(plane.has(&key).await);
                plane.invalidate(&key).await.unwrap();
            }
        }
    }
}

#[tokio::test]
async fn a_live_connection_logs_in_again_until_it_is_dropped() {
    let (world, log) = (World::start(Backend::redis()), Log::capture());
    let server = &world.servers()[0];
    server.command::<()>("ACL SETUSER first on >s3cr3t1 ~* +@all").unwrap();
    server.command::<()>("ACL SETUSER second on >s3cr3t2 ~* +@all").unwrap();
    let (options, _) = counting(|call| async move {
        let (user, password) = match call {
            0 => ("first", "s3cr3t1"),
            1 => return Err("the token service is down"),
            2 => ("second", "s3cr3t, but wrong"),
            _ => ("second", "s3cr3t2"),
        };
        Ok(Credentials::new(password).with_user(user).valid_for(millis(200)))
    });
    let proxy = Proxy::start(&world).await;
    let store = backend_any::connect_with(&proxy.url, &options).unwrap();
    let is_renewed = async || {
        let request = subcache::store::Request::reading(["k"]);
        store.execute(Default::default(), &request).await.unwrap();
        server.says("CLIENT LIST", "user=second")
    };
    eventually("it is the second user", is_renewed).await;
    assert_eq!(proxy.take_requests().matches("HELLO").count(), 1, "on one connection");
    let warnings = log.warnings();
    assert!(warnings.contains("token service is down") && !warnings.contains("s3cr3t"));

    drop(store);
    eventually("it is closed", async || !server.says("CLIENT LIST", "user=second")).await;
}

#[tokio::test]
async fn a_password_that_has_just_changed_is_asked_for_again() {
    let world = World::start(Backend::redis());
    world.servers()[0].command::<()>("ACL SETUSER app on >new ~* +@all").unwrap();
    let (memcached, _users) = guarded_memcached("app:new");
    let redis = format!("redis://app@{}", world.servers()[0].address());
    let memcached = format!("memcached://app@{}", memcached.address());
    for url in [format!("{redis}?protocol=3"), redis, memcached] {
        let (options, _) =
            counting(
                |call| async move { Ok(Credentials::new(if call == 0 { "old" } else { "new" })) },
            );
        let store = backend_any::connect_with(&url, &options).unwrap();
        let request = subcache::store::Request::reading(["k"]);
        store.execute(Default::default(), &request).await.unwrap();
    }
}

#[tokio::test]
async fn a_provider_that_is_slower_than_the_timeout_still_gets_through() {
    let world = World::with_settings(Backend::redis(), &["--requirepass", "s3cr3t"]);
    let (options, _) = counting(|_| async {
        tokio::time::sleep(millis(1500)).await;
        Ok(Credentials::new("s3cr3t"))
    });
    let store = backend_any::connect_with(world.url(), &options).unwrap();
    let hasty = world.options().timeout(millis(500));
    let plane = roles(&Client::with_options(store, world.keyspace.clone(), hasty));
    eventually("it has logged in", async || plane.get("k").await.is_ok()).await;
}

#[tokio::test]
async fn a_providers_failure_is_named() {
    let world = World::start(Backend::redis());
    let (options, _) = counting(|_| async { Err("no role is attached") });
    let error = plane_with(&world, world.url(), &options).get("k").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("provider failed: no role is attached"), "{error}");
    let both = backend_any::connect_with("redis://:s3cr3t@h", &options).unwrap_err();
    assert!(both.to_string().contains("not both"), "{both}");
    assert!(!format!("{:?}", Credentials::new("s3cr3t").with_user("s3cr3t")).contains("s3cr3t"));
}

#[tokio::test]
async fn memcached_authenticates_and_names_what_is_wrong() {
    let (world, (server, _users)) =
        (World::start(Backend::memory()), guarded_memcached("app:s3cr3t/@"));
    let plane =
        |login| roles(&client_at(&world, &format!("memcached://{login}{}", server.address())));
    let right = plane("app:s3cr3t%2F@@");
    right.put("k", "v").await;
    assert!(right.has("k").await);
    assert_eq!(right.purge().await.unwrap(), 1);
    for (login, cause) in [
        ("app:s3cr3t@", "authentication failed"),
        ("app:s3cr3t%0D%0Aflush_all@", "authentication failed"),
        (":s3cr3t@", "wants a user and a password"),
        ("", "wants a user and a password"),
    ] {
        let error = format!("{:?}", plane(login).get("k").await.unwrap_err());
        assert!(error.contains(cause) && !error.contains("s3cr3t"), "{error}");
    }
}

#[tokio::test]
async fn a_memcached_that_wants_no_password_is_sent_none() {
    let (world, log) = (World::start(Backend::memcached()), Log::capture());
    let proxy = Proxy::start(&world).await;
    roles(&client_at(&world, &proxy.url.replace("//", "//app:s3cr3t@"))).put("k", "v").await;
    assert!(!proxy.take_requests().contains("s3cr3t"));
    assert_eq!(log.warnings().matches("asks for no password").count(), 1);
}
