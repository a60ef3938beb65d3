//! Proxies that spread keys over several Redis servers.

use std::sync::Arc;

use backend_redis::redis::aio::MultiplexedConnection;
use backend_redis::redis::{self, Value};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use subcache::store::{Action, Outcome, Request, Shard, slot};
use subcache::{ErrorKind, Store};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use xtask::{Server, Topology};

use crate::redis::client_at;
use crate::support::{Backend, Expect, MINUTE, World, millis, roles};

/// The worst proxy: it sends every command whole to the server of its first key, or else to the
/// first server, so that `HELLO` and `INFO` make it look like one.
struct Router {
    url: String,
    state: Arc<Mutex<State>>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct State {
    /// Sent in place of the reply to this command, which has run.
    fault: Option<(&'static str, &'static str)>,
    /// The most keys that a command has named.
    widest: usize,
}

impl Router {
    async fn start(servers: &[Server]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let mut upstreams = Vec::new();
        for server in servers {
            let client = redis::Client::open(("127.0.0.1", server.port())).unwrap();
            let patient = redis::AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            upstreams
                .push(client.get_multiplexed_async_connection_with_config(&patient).await.unwrap());
        }
        let (state, mut task) = (Arc::<Mutex<State>>::default(), JoinSet::new());
        let shared = state.clone();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(route(client, upstreams.clone(), shared.clone()));
            }
        });
        Self { url, state, _task: task }
    }
}

async fn route(
    client: TcpStream,
    mut upstreams: Vec<MultiplexedConnection>,
    state: Arc<Mutex<State>>,
) -> Option<()> {
    client.set_nodelay(true).ok()?;
    let mut client = BufReader::new(client);
    loop {
        let words = read_command(&mut client).await?;
        let text = |at: usize| String::from_utf8_lossy(&words[at]).into_owned();
        if text(0) == "HELLO" && words.len() > 1 {
            client.write_all(b"-NOPROTO unsupported protocol version\r\n").await.ok()?;
            continue;
        }
        let keys = match text(0).as_str() {
            "EVAL" => 3..3 + text(2).parse::<usize>().unwrap(),
            "MGET" => 1..words.len(),
            "GET" | "SET" | "UNLINK" => 1..2,
            _ => 0..0,
        };
        let server = keys.clone().next().map_or(0, |first| slot(&text(first)) % upstreams.len());
        let reply = upstreams[server].send_packed_command(redis::Cmd::new().arg(&words)).await;
        let reply = {
            let mut state = state.lock();
            state.widest = state.widest.max(keys.len());
            match state.fault {
                Some((command, fault)) if command == text(0) => fault.into(),
                _ => encode(&reply.ok()?),
            }
        };
        client.write_all(&reply).await.ok()?;
    }
}

async fn read_command(client: &mut BufReader<TcpStream>) -> Option<Vec<Vec<u8>>> {
    async fn number(client: &mut BufReader<TcpStream>) -> Option<usize> {
        let mut line = String::new();
        client.read_line(&mut line).await.ok()?;
        line.get(1..)?.trim_end().parse().ok()
    }
    let mut words = Vec::new();
    for _ in 0..number(client).await? {
        let mut word = vec![0; number(client).await?];
        client.read_exact(&mut word).await.ok()?;
        client.read_u16().await.ok()?;
        words.push(word);
    }
    Some(words)
}

fn encode(value: &Value) -> Vec<u8> {
    match value {
        Value::Nil => "$-1\r\n".into(),
        Value::Okay => "+OK\r\n".into(),
        Value::Int(number) => format!(":{number}\r\n").into(),
        Value::SimpleString(text) => format!("+{text}\r\n").into(),
        Value::BulkString(bytes) => {
            [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
        }
        Value::Array(items) => {
            let items = [format!("*{}\r\n", items.len()).into()]
                .into_iter()
                .chain(items.iter().map(encode));
            items.collect::<Vec<_>>().concat()
        }
        Value::ServerError(error) => {
            format!("-{} {}\r\n", error.code(), error.details().unwrap_or_default()).into()
        }
        other => panic!("{other:?} is not in RESP2"),
    }
}

fn twemproxy() -> World {
    World::start(Backend(Some(Topology::Twemproxy)))
}

/// No proxy can say whether its servers have gone back in time.
fn trusting(url: &str) -> String {
    format!("{url}?history=trust")
}

fn keys() -> Vec<String> {
    (0..60).map(|n| format!("key{n}")).collect()
}

async fn write_all(store: &dyn Store, action: Action) -> Vec<Outcome> {
    let request = Request::writing(keys().into_iter().map(|key| action.clone().on(key)));
    let outcomes = store.execute(Shard(0), &request).await.unwrap().outcomes;
    outcomes.into_iter().map(Result::unwrap).collect()
}

/// Every scripted action, each on many keys, finds what plain commands have left.
async fn check_scripts(store: &dyn Store) {
    let ttl = Some(MINUTE);
    let value = |text: &'static str| vec![Outcome::Value(text.into()); 60];
    let applied = vec![Outcome::Applied; 60];
    write_all(store, Action::Set { value: "1".into(), ttl }).await;
    assert_eq!(write_all(store, Action::Keep { initial: "9".into(), ttl }).await, value("1"));
    assert_eq!(write_all(store, Action::Increment).await, value("2"));
    let peeked = write_all(store, Action::Peek).await;
    assert!(peeked.iter().all(|outcome| matches!(outcome, Outcome::Expiring(..))));
    let swap = Action::Swap { expected: "2".into(), value: Some("3".into()), ttl };
    assert_eq!(write_all(store, swap).await, applied);
    let read = store.execute(Shard(0), &Request::reading(keys())).await.unwrap();
    assert_eq!(read.values, vec![Some("3".into()); 60]);
    let release = Action::Swap { expected: "3".into(), value: None, ttl };
    assert_eq!(write_all(store, release).await, applied);
}

#[tokio::test]
async fn no_script_reaches_a_key_that_was_routed_elsewhere() {
    let world = twemproxy();
    check_scripts(&*world.store()).await;
    let router = Router::start(world.servers()).await;
    check_scripts(&*backend_any::connect(&router.url).unwrap()).await;
    world.servers().iter().for_each(|server| server.command("ACL SETUSER default -info").unwrap());
    check_scripts(&*backend_any::connect(&router.url).unwrap()).await;
    assert_eq!(router.state.lock().widest, 1);
}

#[tokio::test]
async fn one_server_is_still_sent_many_keys_at_once() {
    let world = World::start(Backend::redis());
    let router = Router::start(world.servers()).await;
    check_scripts(&*backend_any::connect(&router.url).unwrap()).await;
    assert_eq!(router.state.lock().widest, 60);
}

#[tokio::test]
async fn invalidations_hold_behind_a_proxy() {
    let (world, keys) = (twemproxy(), keys());
    let router = Router::start(world.servers()).await;
    for url in [world.url(), &router.url] {
        let [a, b] = [(); 2].map(|()| roles(&client_at(&world, &trusting(url))));
        let fill = async || {
            let loads = keys.iter().map(|key| a.load(a.tied(key, key), key));
            futures_util::future::join_all(loads).await;
        };
        let hits = async || b.get_many(&keys).await.unwrap().iter().flatten().count();
        fill().await;
        assert_eq!(hits().await, 60);
        futures_util::future::join_all(keys[..20].iter().map(|key| a.bump(key))).await;
        assert_eq!(hits().await, 40);
        a.invalidate_many(&keys[20..30]).await.unwrap();
        assert_eq!(hits().await, 30);
        a.clear().await.unwrap();
        assert_eq!(hits().await, 0);
        world.servers().iter().for_each(|server| server.command("FLUSHDB").unwrap());
    }
}

#[tokio::test]
async fn what_a_proxy_cannot_do_is_refused_by_name() {
    let world = twemproxy();
    let router = Router::start(world.servers()).await;
    for url in [world.url(), &router.url] {
        let store = backend_any::connect(&trusting(url)).unwrap();
        let error = store.scan("").try_collect::<Vec<_>>().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("is a proxy"), "{error}");
        assert!(store.describe().await.iter().all(|finding| !finding.is_problem));

        let mut request = Request::writing([Action::Delete.on("k")]);
        request.durable = true;
        let waiting = backend_any::connect(&format!("{url}?replicas=1")).unwrap();
        let error =
            waiting.execute(Shard(0), &request).await.unwrap().outcomes.remove(0).unwrap_err();
        assert!(error.to_string().contains("a proxy cannot wait"), "{error}");
        // Even one that passes `INFO` on speaks for only one of its servers.
        let error = roles(&client_at(&world, url)).get("k").await.unwrap_err();
        assert!(error.to_string().contains("history=trust"), "{error}");
    }
    let store = backend_any::connect(&format!("{}/2", world.url())).unwrap();
    let error = store.execute(Shard(0), &Request::reading(["k"])).await.unwrap_err();
    assert!(error.to_string().contains("databases"), "{error}");
}

#[tokio::test]
async fn an_upstream_failure_is_neither_a_refusal_nor_a_miss() {
    let world = World::start(Backend::redis());
    let router = Router::start(world.servers()).await;
    let write = |action: Action| Request::writing([action.on("a")]);
    for (request, command, fault) in [
        (Request::reading(["a"]), "GET", "-upstream failure\r\n"),
        (Request::reading(["a", "b"]), "MGET", "*2\r\n$-1\r\n-upstream failure\r\n"),
        (write(Action::Set { value: "1".into(), ttl: None }), "SET", "-no upstream host\r\n"),
        (write(Action::Increment), "EVAL", "-ERR Connection timed out\r\n"),
        (write(Action::Delete), "UNLINK", "-upstream protocol error\r\n"),
    ] {
        router.state.lock().fault = Some((command, fault));
        let store = backend_any::connect(&router.url).unwrap();
        let error = store.execute(Shard(0), &request).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{command}: {error}");
        assert!(
            error.to_string().contains(fault.rsplit('-').next().unwrap().trim_end()),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_dead_server_behind_twemproxy_is_an_outage() {
    let mut world = twemproxy();
    let store = world.store();
    write_all(&*store, Action::Set { value: "1".into(), ttl: None }).await;
    world.servers_mut()[0].stop();
    let deletes = Request::writing(keys().into_iter().map(|key| Action::Delete.on(key)));
    for request in [Request::reading(keys()), deletes] {
        let error = store.execute(Shard(0), &request).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    }
}

#[tokio::test]
async fn writes_wait_for_the_reads_before_them() {
    let world = twemproxy();
    let store = world.store();
    write_all(&*store, Action::Set { value: "1".into(), ttl: None }).await;
    let holds = |server: &Server, key: &str| server.query::<bool>(&["EXISTS", key]).unwrap();
    let [slow, fast, _] = world.servers() else { unreachable!() };
    let key_on = |server| keys().into_iter().find(|key| holds(server, key)).unwrap();
    let (read, deleted) = (key_on(slow), key_on(fast));
    let mut request = Request::reading([read]);
    request.writes.push(Action::Delete.on(&deleted));
    slow.freeze().unwrap();
    let (response, ()) = tokio::join!(store.execute(Shard(0), &request), async {
        tokio::time::sleep(millis(500)).await;
        assert!(holds(fast, &deleted));
        slow.thaw().unwrap();
    });
    assert_eq!(response.unwrap().values, [Some("1".into())]);
    assert!(!holds(fast, &deleted));
}
