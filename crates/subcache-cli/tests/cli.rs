//! The command, run as a process against real servers.
#![cfg(test)]

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use subcache::codec::Raw;
use subcache::store::{Action, Outcome, Request};
use subcache::{Auth, Client, Family, Key, Keyspace, Options, Secret, SubCache, Tenant};
use xtask::{Deployment, Topology};

const PROGRAM: &str = env!("CARGO_BIN_EXE_subcache");
const PREFIX: &str = "parse-stack:v1:6e340b9cffb3:_";

struct Operator(String);

impl Operator {
    fn prepare(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var("PATH").unwrap());
        command.envs([
            ("SUBCACHE_URL", &*self.0),
            ("SUBCACHE_APP_ID", ""),
            ("SUBCACHE_TIMEOUT", "20s"),
        ]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// The exit status, and what it printed on either stream.
    fn feed(&self, words: &str, input: &[u8]) -> (i32, String) {
        let mut child = self.prepare(PROGRAM).args(words.split(' ')).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), printed.trim_end().into())
    }

    fn run(&self, words: &str) -> (i32, String) {
        self.feed(words, b"")
    }

    fn ok(&self, words: &str) -> String {
        let (status, printed) = self.run(words);
        assert_eq!(status, 0, "{words}: {printed}");
        printed
    }

    fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{words} --json")).1).unwrap()
    }

    fn fails(&self, words: &str, cause: &str) {
        let (status, printed) = self.run(words);
        assert!(
            status == 2 && printed.contains(cause) && !printed.contains("s3cr3t"),
            "{words}: {printed}"
        );
    }

    fn on_terminal(&self, words: &str) -> String {
        let line = format!("'{PROGRAM}' {words}");
        let mut script = self.prepare("script");
        let output =
            script.args(["--quiet", "--command", &line, "/dev/null"]).stdin(Stdio::null()).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    fn client(&self) -> Client {
        Client::new(backend_any::connect(&self.0).unwrap(), Keyspace::new("", "").unwrap())
    }

    fn plane(&self, family: Family) -> SubCache<Value> {
        self.client().plane(family, Options::new().ttl(Duration::from_secs(3600))).unwrap()
    }
}

fn deployments() -> impl Iterator<Item = (Operator, Deployment)> {
    [Topology::Redis, Topology::Memcached(1), Topology::Memcached(3)].into_iter().map(|topology| {
        let deployment = Deployment::start(topology, &[]).unwrap();
        (Operator(deployment.url.clone()), deployment)
    })
}

#[test]
fn keys_and_patterns_need_no_server() {
    let operator = Operator("not a URL".into());
    let digest = "8a5edab282632443219e051e4ade2d1d5bbc671c781051bf1437897cbdfea0f1";
    for (words, rest) in [
        ("key role a b:c --tenant acme", "role:T:acme:a:b%3Ac".into()),
        ("cache-key / --auth master", format!("cache:{digest}:mk")),
        ("pattern", "*".into()),
        ("pattern --family idn --tenant acme", "idn:T:acme:*".into()),
        ("pattern --resource /", format!("cache:{digest}:*")),
    ] {
        assert_eq!(operator.ok(words), format!("{PREFIX}:{rest}"));
    }
    let elsewhere = operator.json("--root r --key-version v2 --namespace web: key idn k");
    assert_eq!(elsewhere, json!({ "key": "r:v2:6e340b9cffb3:web:idn:k" }));
}

#[test]
fn bad_input_exits_with_2_and_names_its_cause() {
    let (operator, mut deployment) = deployments().next().unwrap();
    operator.ok("set role k 1 --ttl 1m");
    for (words, cause) in [
        ("clear", "name a scope"),
        ("purge --dry-run", "name a scope"),
        ("clear --tenant ", "the tenant is empty"),
        ("clear --all --tenant a", "cannot be used with"),
        ("clear --family role --resource /", "only for the cache family"),
        ("pattern --tenant a", "add --family"),
        ("key gen a", "reserved"),
        ("key cache a", "keyed by a URL"),
        ("cache-key / --auth s3cr3t", "hex digits"),
        ("set role k {s3cr3t --ttl 1m", "not JSON"),
        ("set role k 1 --ttl soon", "--ttl"),
        ("set role k 1", "--ttl"),
        ("invalidate role k other", "unexpected argument"),
        ("redis://:s3cr3t@h stats", "unrecognized subcommand"),
        ("--namespace * stats", "the namespace may not contain '*'"),
        ("--url redis://u:s3cr3t@h:port stats", "invalid port"),
    ] {
        operator.fails(words, cause);
    }
    assert!(operator.feed("set role k - --ttl 1m", b"\"\xff\"").1.contains("not UTF-8"));
    assert_eq!(operator.ok("get role k"), "1");

    deployment.servers[0].stop();
    let operator = Operator(operator.0.replace("//", "//u:s3cr3t@"));
    for words in ["get role k", "bump role u1", "clear --all", "stats", "doctor"] {
        operator.fails(words, "refused");
    }
    assert!(
        operator.json("stats")["error"].is_string() && !operator.ok("--help").contains("s3cr3t")
    );
}

#[tokio::test]
async fn the_command_and_the_library_share_entries() {
    for (operator, _deployment) in deployments() {
        let logins = operator.plane(Family::IDN).tenant("acme").unwrap();
        operator.ok(r#"set idn token {"user":"ada"} --ttl 60d --tenant acme --subject ada"#);
        assert_eq!(logins.get("token").await.unwrap(), Some(json!({ "user": "ada" })));
        logins.bump_generation(&logins.subject("ada").unwrap()).await.unwrap();
        assert_eq!(operator.run("get idn token --tenant acme"), (1, String::new()));

        let roles = operator.client().plane(Family::ROLE, Options::new().schema(3)).unwrap();
        roles
            .set(Key::from(["a", "b"]).subject(roles.subject("u1").unwrap()), &[1, 2])
            .await
            .unwrap();
        assert_eq!(
            operator.json("get role a --segment b"),
            json!({ "hit": true, "value": [1, 2] })
        );
        operator.ok("bump role u1");
        assert_eq!(roles.get(["a", "b"]).await.unwrap(), None);

        let exact = r#"{"b":123456789012345678901234567890,"a":-1.0}"#;
        assert_eq!(
            operator.feed("set role k - --ttl 15m", format!("\u{FEFF}{exact}\r\n").as_bytes()).0,
            0
        );
        assert_eq!(operator.ok("get role k"), exact);
        operator.ok("invalidate role k");
        assert_eq!(operator.json("get role k"), json!({ "hit": false, "reason": "absent" }));
    }
}

#[tokio::test]
async fn a_bump_neither_shortens_a_counter_nor_leaves_one_for_ever() {
    for (operator, deployment) in deployments() {
        let roles = operator.plane(Family::ROLE);
        roles.generation(&roles.subject("old").unwrap()).await.unwrap();
        let store = backend_any::connect(&deployment.url).unwrap();
        for (subject, life) in [("old", 7000..7300), ("new", 1..130)] {
            // At first the counter is all that is stored.
            operator.ok(&format!("bump role {subject}"));
            operator.ok("set role k 1 --ttl 1h");
            let key = format!("{PREFIX}:role:gen:{subject}");
            let request = Request::writing([Action::Peek.on(&key)]);
            let peeked =
                store.execute(store.shard(&key), &request).await.unwrap().outcomes.remove(0);
            assert!(
                matches!(peeked, Ok(Outcome::Expiring(_, left)) if life.contains(&left.as_secs()))
            );
        }
    }
}

#[tokio::test]
async fn scopes_are_counted_cleared_and_purged() {
    for (operator, _deployment) in deployments() {
        for entry in [
            "role a 1 --tenant acme",
            "idn b 1 --tenant acme",
            "role c 1 --tenant globex",
            "role d -1",
        ] {
            operator.ok(&format!("set {entry} --ttl 1h"));
        }
        let responses = operator.client().plane(Family::CACHE, Options::with_codec(Raw)).unwrap();
        responses.set(Key::response("/a", Auth::Anonymous).unwrap(), &vec![0]).await.unwrap();
        let stats = operator.json("stats");
        assert_eq!(stats["total"], 5);
        assert_eq!(stats["groups"][1], json!({ "family": "idn", "tenant": "acme", "entries": 1 }));

        operator.ok("explain cache /a --auth anon");
        operator.fails("get cache /a --auth anon", "not JSON");
        operator.ok("clear --resource /a");
        assert_eq!(operator.run("explain cache /a --auth anon").0, 1);
        assert_eq!(operator.ok("purge --tenant acme --dry-run"), "2");
        assert_eq!(operator.ok("get role a --tenant acme"), "1");
        assert_eq!(operator.ok("purge --tenant acme"), "2");
        operator.ok("clear --family role --tenant globex");
        assert_eq!(
            (operator.run("get role c --tenant globex").0, operator.ok("get role d")),
            (1, "-1".into())
        );
        let shown = operator.on_terminal("purge --all");
        assert!(shown.contains("keys listed") && shown.ends_with("3\r\n"), "{shown:?}");
    }
}

#[test]
fn a_mistyped_name_is_not_confirmed() {
    for (operator, _deployment) in deployments() {
        operator.ok("set role k 1 --ttl 1h --tenant acme --subject ada");
        for (words, kind) in [
            ("--app-id other clear --all", "keyspace"),
            ("--app-id other bump role ada", "keyspace"),
            ("--namespace other bump-subject ada", "keyspace"),
            ("--namespace other invalidate role k --tenant acme", "keyspace"),
            ("bump roles ada", "family"),
            ("clear --family roles", "family"),
            ("clear --resource /", "family"),
            ("invalidate-tag news", "family"),
            ("invalidate roles k --tenant acme", "family"),
            ("invalidate role k --tenant acne", "tenant"),
            ("invalidate-group role g --tenant acne", "tenant"),
            ("clear --tenant acne", "tenant"),
            ("purge --tenant acne", "tenant"),
        ] {
            let (status, printed) = operator.run(words);
            let complaint = format!("nothing of the {kind} `");
            assert!(status == 1 && printed.starts_with(&complaint), "{words}: {printed}");
            // The mistake leaves nothing behind that would vouch for it.
            assert_eq!(operator.json(words)["nothing_stored"], kind, "{words}");
            operator.ok(&format!("{words} --allow-empty"));
        }
        assert_eq!(operator.ok("get role k --tenant acme"), "1");
        assert_eq!(operator.ok("clear --tenant acme"), "cleared");
        assert_eq!(operator.ok("purge --tenant acme"), "1");
    }
}

#[tokio::test]
async fn an_invalidation_that_is_not_confirmed_is_still_performed() {
    let (operator, deployment) = deployments().next().unwrap();
    operator.ok("set role k 1 --ttl 1h");
    deployment.servers[0].command::<()>(&format!("DEL {PREFIX}:role:meta:all")).unwrap();
    assert_eq!(operator.run("invalidate role k").0, 1);
    assert_eq!(operator.client().size(subcache::Scope::All).await.unwrap(), 0);
}

#[tokio::test]
async fn every_kind_of_key_and_tag_can_be_named() {
    for (operator, _deployment) in deployments() {
        let (client, tenant) = (operator.client(), Tenant::escaped("org:42").unwrap());
        let roles = operator.plane(Family::ROLE).tenant(&tenant).unwrap();
        let (bare, ada) = (|| Key::from((-7, "a:b")), client.subject((&tenant, 7)).unwrap());
        for (key, words) in [
            (bare(), "invalidate role -7 --segment a:b --tenant org:42"),
            (Secret("t").into(), "invalidate role t --digest-keys true --tenant org%3A42"),
            (bare().group(roles.group("g").unwrap()), "invalidate-group role g --tenant org:42"),
            (bare().subject(ada), "bump-subject 7 --tenant org:42"),
            (
                bare().subject(client.subject(Secret(("a", 7))).unwrap()),
                "bump-subject a 7 --digest-keys true",
            ),
        ] {
            roles.set(key.clone(), &json!(1)).await.unwrap();
            assert_eq!(operator.ok(words), "invalidated");
            assert_eq!(roles.get(key).await.unwrap(), None, "{words}");
        }
        operator.ok("set role -7 --segment a:b 2 --ttl 1h --tenant org:42");
        assert_eq!(roles.get(bare()).await.unwrap(), Some(json!(2)));
    }
}

#[test]
fn explain_names_the_fence_that_decided() {
    for (operator, _deployment) in deployments() {
        for (invalidation, reason, fence) in [
            ("bump role u1", "revoked", ":role:gen:u1"),
            ("clear --tenant acme", "cleared", ":meta:T:acme"),
            ("clear --family role", "cleared", ":role:meta:all"),
        ] {
            operator.ok("set role k 1 --ttl 1h --tenant acme --subject u1");
            assert!(operator.ok("explain role k --tenant acme").starts_with("hit"));
            operator.ok(invalidation);
            let found = operator.json("explain role k --tenant acme");
            assert_eq!(found["reason"], reason);
            assert!(
                found["fence"]["key"].as_str().unwrap().starts_with(&format!("{PREFIX}{fence}"))
            );
        }
    }
}

#[tokio::test]
async fn explain_names_a_deadline_that_has_passed() {
    let (operator, _deployment) = deployments().next().unwrap();
    let options =
        Options::new().ttl(Duration::from_nanos(1)).stale_if_error(Duration::from_secs(60));
    operator.client().plane(Family::ROLE, options).unwrap().set("k", &1).await.unwrap();
    let (status, printed) = operator.run("explain role k");
    assert!(
        status == 1
            && printed.contains("the deadline has passed\n")
            && printed.contains("deadline  2")
    );
}

#[tokio::test]
async fn explain_names_the_dependency_that_has_changed() {
    let (operator, _deployment) = deployments().next().unwrap();
    operator.ok("set role inner 1 --ttl 1h");
    let roles = operator.plane(Family::ROLE);
    roles
        .fetch("outer", async || roles.get("inner").await.map(|inner| json!(inner)))
        .await
        .unwrap();
    assert!(operator.ok("explain role outer").contains("depends on"));
    operator.ok("set role inner 2 --ttl 1h");
    let (_, printed) = operator.run("explain role outer");
    assert!(printed.starts_with("miss (dependency): something that it was loaded"), "{printed}");
}

#[tokio::test]
async fn stored_text_cannot_drive_a_terminal() {
    for (operator, _deployment) in deployments() {
        let value = json!("\u{1b}[2J\u{9b}2J\u{7f}\u{202e}");
        operator.plane(Family::ROLE).set("k", &value).await.unwrap();
        let shown = operator.on_terminal("get role k");
        assert_eq!(shown, "\"\\u001b[2J\\u009b2J\\u007f\\u202e\"\r\n");
        assert_eq!(serde_json::from_str::<Value>(&shown).unwrap(), value);
    }
}

#[test]
fn doctor_reports_servers_neighbours_and_missing_permissions() {
    for (operator, deployment) in deployments() {
        operator.ok("--namespace neighbour set role k 1 --ttl 1h");
        let report = operator.ok("doctor");
        for topic in ["reachability", "version", "eviction policy", "replication", "permissions"] {
            assert!(report.contains(topic), "{report}");
        }
        // An entry, its two fences, a marker on each server, and perhaps the notice of read leases.
        let has = |keys| report.contains(&format!(":neighbour ({keys} keys)"));
        assert!([3, 4].into_iter().any(|own| has(own + deployment.servers.len())), "{report}");
    }
    let (operator, deployment) = deployments().next().unwrap();
    deployment.servers[0].command::<()>("ACL SETUSER default -eval").unwrap();
    operator.fails("doctor", "'eval'");
}

#[tokio::test]
async fn a_tag_of_responses_is_invalidated_in_one_tenant() {
    use http_body_util::Empty;
    use subcache::store::Bytes;
    use subcache_http::{CacheLayer, Caller};
    use tower::{Layer, ServiceExt};

    for (operator, _deployment) in deployments() {
        let layer = CacheLayer::new(&operator.client(), Duration::from_secs(3600), |request| {
            Caller::new(request.uri.path()[1..].parse().ok(), Auth::Anonymous)
        });
        let site = layer.unwrap().layer(tower::service_fn(async |_| {
            http::Response::builder().header("cache-tag", "news, sport").body(Empty::<Bytes>::new())
        }));
        let hits = async || {
            let mut hits = Vec::new();
            for path in ["/", "/acme"] {
                let request = http::Request::get(path).body(Empty::<Bytes>::new()).unwrap();
                let response = site.clone().oneshot(request).await.unwrap();
                hits.push(response.headers()["cache-status"] == "subcache; hit");
            }
            hits
        };
        assert_eq!((hits().await, hits().await), (vec![false; 2], vec![true; 2]));
        assert_eq!(operator.ok("invalidate-tag sport --tenant acme"), "invalidated");
        assert_eq!(hits().await, [true, false]);
        operator.ok("invalidate-tag news");
        assert_eq!(hits().await, [false, true]);
        operator.fails("invalidate-tag \t", "empty");
    }
}

#[test]
fn a_restored_snapshot_is_cleared_by_the_first_command() {
    let (operator, mut deployment) = deployments().next().unwrap();
    operator.ok("set idn token 1 --ttl 1h --subject ada");
    deployment.servers[0].command::<()>("SAVE").unwrap();
    operator.ok("bump idn ada");
    deployment.servers[0].recover().unwrap();
    assert_eq!(operator.json("get idn token"), json!({ "hit": false, "reason": "cleared" }));
    let report = operator.ok("doctor");
    assert!(report.contains("restored from disk") && report.contains("was cleared"), "{report}");
    operator.ok("set idn token 1 --ttl 1h");
    assert_eq!(operator.ok("get idn token"), "1");
}

#[test]
fn another_list_of_servers_is_refused_and_no_retry_is_promised() {
    let deployment = Deployment::start(Topology::Memcached(3), &[]).unwrap();
    let operator = Operator(deployment.url.clone());
    let mistaken = Operator(deployment.url.rsplit_once(',').unwrap().0.into());
    operator.ok("set role k 1 --ttl 1h");
    for words in ["get role k", "set role j 1 --ttl 1h", "doctor"] {
        mistaken.fails(words, "another list of servers");
    }
    let (status, printed) = mistaken.run("bump idn ada");
    assert!(status == 2 && printed.ends_with("run this again"), "{printed}");
    assert!(printed.contains("another list") && !printed.contains("retried"), "{printed}");
    assert_eq!(operator.ok("get role k"), "1");
}

#[test]
fn an_invalidation_that_lands_on_its_retry_succeeds() {
    let (operator, deployment) = deployments().next().unwrap();
    let server = &deployment.servers[0];
    operator.ok("set role k 1 --ttl 1h");
    server.command::<()>("ACL SETUSER default -unlink").unwrap();
    std::thread::scope(|scope| {
        let invalidation = scope.spawn(|| operator.run("invalidate role k"));
        xtask::wait_until("it is refused", || server.says("INFO errorstats", "NOPERM")).unwrap();
        server.command::<()>("ACL SETUSER default +unlink").unwrap();
        let (status, printed) = invalidation.join().unwrap();
        // On a busy machine the permission may come too late, and then the command must say so.
        let is_gone = operator.run("get role k").0 == 1;
        assert_eq!(status == 0, is_gone, "{printed}");
    });
}

#[tokio::test]
async fn doctor_and_explain_show_holds_settling_and_a_missing_permission() {
    let (operator, deployment) = deployments().next().unwrap();
    let (plane, server) = (operator.plane(Family::ROLE), &deployment.servers[0]);
    assert_eq!(operator.json("explain role k")["held_for_ms"], Value::Null);
    let hold =
        plane.client().hold(Duration::from_secs(600)).key(&plane, "k").place().await.unwrap();
    assert!(operator.json("explain role k")["held_for_ms"].as_u64().unwrap() > 500_000);
    assert!(operator.run("explain role k").1.contains("held for"));
    assert!(operator.ok("doctor").contains("1 keys are held"));
    hold.release().await.unwrap();

    let nobody = xtask::Port::reserve().unwrap();
    server.command::<()>(&format!("REPLICAOF 127.0.0.1 {}", nobody.number)).unwrap();
    server.command::<()>("REPLICAOF NO ONE").unwrap();
    operator.fails("doctor", "settling");
    server.command::<()>("ACL SETUSER default -info").unwrap();
    operator.fails("doctor", "`+info`");
}
