//! The cases.
#![expect(missing_docs, reason = "each case's name says what it checks")]

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, poll_immediate};
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::{Instant, sleep};

use super::reports::Reports;
use crate::clock::Timestamp;
use crate::random::Random;
use crate::store::Outcome::{Applied, Expiring, Skipped, Value};
use crate::store::{
    Action, Bytes, IntoStore, Layout, Listener, Outcome, Request, Response, Shard, Store, Tracking,
    head,
};
use crate::{Client, ClientOptions, Family, Key, Keyspace, Options, Scope, Tenant};

/// A store under test, with a keyspace of its own.
#[derive(Debug)]
pub struct Suite {
    store: Arc<dyn Store>,
    keyspace: Keyspace,
}

const MINUTE: Option<Duration> = Some(Duration::from_secs(60));

fn bytes(text: &str) -> Bytes {
    Bytes::copy_from_slice(text.as_bytes())
}

fn set(value: &str, ttl: Option<Duration>) -> Action {
    Action::Set { value: bytes(value), ttl }
}

fn swap(expected: &str, value: Option<&str>) -> Action {
    let expected = Bytes::copy_from_slice(head(Some(expected.as_bytes())));
    Action::Swap { expected, value: value.map(bytes), ttl: MINUTE }
}

fn keep(initial: &str, seconds: Option<u64>) -> Action {
    Action::Keep { initial: bytes(initial), ttl: seconds.map(Duration::from_secs) }
}

impl Suite {
    pub fn new(store: impl IntoStore) -> Self {
        let app_id = Random::new(None).next(Timestamp(0)).to_string();
        Self { store: store.into_store(), keyspace: Keyspace::new(&app_id, "").expect("a number") }
    }

    fn key(&self, name: &str) -> String {
        self.keyspace.key(&Family::ROLE, None, &[name]).expect("a short key")
    }

    fn shard(&self, key: &str) -> Shard {
        match self.store.layout() {
            Layout::Sharded(_) => self.store.shard(key),
            Layout::Embedded | Layout::Single => Shard(0),
        }
    }

    async fn execute(&self, shard: Shard, request: Request) -> Response {
        self.store.execute(shard, &request).await.expect("the store answers")
    }

    async fn apply(&self, name: &str, action: Action) -> Outcome {
        let key = self.key(name);
        let durable = matches!(action, Action::Delete | Action::Increment);
        let request = Request { writes: vec![action.on(&key)], durable, ..Request::default() };
        let mut response = self.execute(self.shard(&key), request).await;
        response.outcomes.remove(0).expect("the write is accepted")
    }

    async fn get(&self, name: &str) -> Option<Bytes> {
        let key = self.key(name);
        let request = Request { reads: [&key].into_iter().collect(), ..Request::default() };
        self.execute(self.shard(&key), request).await.values.remove(0)
    }

    async fn seconds_left(&self, name: &str) -> Option<u64> {
        match self.apply(name, Action::Peek).await {
            Expiring(_, left) => Some(left.as_secs()),
            Skipped => None,
            other => panic!("a peek answered {other:?}"),
        }
    }

    /// `None` if the store tracks nothing.
    fn listen(&self) -> Option<Arc<Reports>> {
        let reports = Arc::<Reports>::default();
        self.store
            .listen(Arc::downgrade(&(reports.clone() as Arc<dyn Listener>)))
            .then_some(reports)
    }

    /// Reads a key, which is tracked if `tracked` has its position.
    async fn barrier(&self, name: &str, tracked: &[u32]) -> Tracking {
        let key = self.key(name);
        let request = Request { tracked: Some(tracked.into()), ..Request::reading([&key]) };
        self.execute(self.shard(&key), request).await.tracking().expect("the server tracks keys")
    }

    pub async fn any_bytes_round_trip(self) {
        let every_byte = (0..=255).cycle().take(500_000).collect();
        for value in [Bytes::new(), bytes("\r\nEND\r\n$-1\r\n"), every_byte] {
            let write = Action::Set { value: value.clone(), ttl: MINUTE };
            assert_eq!(self.apply("k", write).await, Applied);
            assert_eq!(self.get("k").await, Some(value));
        }
    }

    pub async fn any_key_is_distinct(self) {
        let long = "x".repeat(65_535);
        let names =
            ["", " ", "a b", "a\r\nget b", "ключ", "{a}", "*", &long, &(long.clone() + "y")];
        for (index, name) in names.iter().enumerate() {
            self.apply(name, set(&index.to_string(), MINUTE)).await;
        }
        for (index, name) in names.iter().enumerate() {
            assert_eq!(self.get(name).await, Some(bytes(&index.to_string())));
        }
    }

    pub async fn results_follow_the_order_of_the_request(self) {
        // The first request may be what tells a store where its shards are.
        self.get("first").await;
        let shard = self.shard(&self.key("0"));
        let keys = (0..).map(|n| self.key(&n.to_string()));
        let keys: Vec<_> = keys.filter(|key| self.shard(key) == shard).take(300).collect();
        let (actions, expected): (Vec<_>, Vec<_>) = (keys.iter().enumerate())
            .map(|(index, key)| match index % 5 {
                0 => (set(key, MINUTE), (Applied, true)),
                1 => (Action::Delete, (Skipped, false)),
                2 => (keep(key, Some(60)), (Value(bytes(key)), true)),
                3 => (swap("", Some(key)), (Applied, true)),
                _ => (Action::Increment, (Skipped, false)),
            })
            .unzip();
        let writes = actions.into_iter().zip(&keys).map(|(action, key)| action.on(key)).collect();
        let reads = || keys.iter().chain(&keys[..1]).collect();
        let written =
            self.execute(shard, Request { reads: reads(), writes, ..Request::default() }).await;
        if !matches!(self.store.layout(), Layout::Sharded(_)) {
            assert!(written.values.iter().all(Option::is_none), "reads come before writes");
        }
        let read = self.execute(shard, Request { reads: reads(), ..Request::default() }).await;
        for (index, (outcome, is_stored)) in expected.into_iter().enumerate() {
            assert_eq!(written.outcomes[index].as_ref().ok(), Some(&outcome));
            assert_eq!(read.values[index], is_stored.then(|| bytes(&keys[index])));
        }
        assert_eq!(read.values[keys.len()], read.values[0], "a key may be read twice");
    }

    pub async fn reads_come_last_where_promised(self) {
        let (a, b, reads_last) = (self.key("a"), self.key("b"), self.store.can_read_last());
        if !matches!(self.store.layout(), Layout::Sharded(_)) {
            let writes = vec![swap("", Some("1")).on(&a), keep("2", Some(60)).on(&b)];
            let request = Request { writes, reads_last, ..Request::reading([a, b]) };
            let expected = ["1", "2"].map(|value| reads_last.then(|| bytes(value)));
            assert_eq!(self.execute(Shard(0), request).await.values, expected);
        }
    }

    pub async fn delete_says_whether_the_key_was_there(self) {
        self.apply("k", set("v", None)).await;
        assert_eq!(self.apply("k", Action::Delete).await, Applied);
        assert_eq!(self.apply("k", Action::Delete).await, Skipped);
        assert_eq!(self.get("k").await, None);
    }

    pub async fn swap_needs_the_expected_head(self) {
        let long = "a".repeat(100);
        assert_eq!(self.apply("k", swap("a", Some("b"))).await, Skipped);
        assert_eq!(self.apply("k", swap("", Some(&long))).await, Applied);
        for wrong in ["", "a", "b"] {
            assert_eq!(self.apply("k", swap(wrong, Some("b"))).await, Skipped);
            assert_eq!(self.apply("k", swap(wrong, None)).await, Skipped);
        }
        assert_eq!(self.apply("k", swap(&long, Some(""))).await, Applied);
        assert_eq!(self.apply("k", swap("", Some("c"))).await, Applied);
        assert!(matches!(self.seconds_left("k").await, Some(50..=62)));
        assert_eq!(self.apply("k", swap("c", None)).await, Applied);
        assert_eq!(self.get("k").await, None);
    }

    pub async fn one_of_many_racing_swaps_wins(self) {
        let mut current = String::new();
        for round in 0..10 {
            let values: Vec<_> = (0..16).map(|racer| format!("{round}.{racer}")).collect();
            let racers = values.iter().map(|value| self.apply("k", swap(&current, Some(value))));
            let outcomes = join_all(racers).await;
            let winners: Vec<_> =
                values.iter().zip(outcomes).filter(|(_, o)| *o == Applied).collect();
            assert_eq!(winners.len(), 1);
            current.clone_from(winners[0].0);
            assert_eq!(self.get("k").await, Some(bytes(&current)));
        }
    }

    pub async fn keep_creates_but_never_replaces(self) {
        let racers = (0..16).map(|racer| self.apply("k", keep(&racer.to_string(), Some(60))));
        let outcomes = join_all(racers).await;
        let stored = Value(self.get("k").await.expect("one racer created it"));
        assert!(outcomes.iter().all(|outcome| *outcome == stored));
    }

    pub async fn keep_never_shortens_a_life(self) {
        self.apply("k", keep("v", Some(10))).await;
        join_all([100, 1000, 20, 200, 50].map(|ttl| self.apply("k", keep("w", Some(ttl))))).await;
        assert!(matches!(self.seconds_left("k").await, Some(990..=1002)));
        assert_eq!(self.apply("k", keep("w", None)).await, Value(bytes("v")));
        self.apply("k", keep("w", Some(10))).await;
        assert_eq!(self.seconds_left("k").await, None);
    }

    pub async fn increment_never_creates(self) {
        assert_eq!(self.apply("k", Action::Increment).await, Skipped);
        assert_eq!(self.get("k").await, None);
        self.apply("k", set("junk", MINUTE)).await;
        assert_eq!(self.apply("k", Action::Increment).await, Skipped);
        self.apply("k", set("8999999999999999998", MINUTE)).await;
        assert_eq!(self.apply("k", Action::Increment).await, Value(bytes("8999999999999999999")));
        assert!(matches!(self.seconds_left("k").await, Some(50..=62)));
    }

    pub async fn racing_increments_are_distinct(self) {
        self.apply("k", set("1000", MINUTE)).await;
        let increments =
            futures_util::stream::iter(0..200).map(|_| self.apply("k", Action::Increment));
        let outcomes = increments.buffer_unordered(8).map(|outcome| format!("{outcome:?}"));
        assert_eq!(outcomes.collect::<HashSet<_>>().await.len(), 200);
        assert_eq!(self.get("k").await, Some(bytes("1200")));
    }

    pub async fn keys_live_their_ttl_and_then_expire(self) {
        self.apply("instant", set("v", Some(Duration::from_nanos(1)))).await;
        let (began, ttl) = (Instant::now(), Duration::from_millis(1500));
        self.apply("short", set("v", Some(ttl))).await;
        self.apply("permanent", set("v", Some(Duration::from_secs(1)))).await;
        self.apply("permanent", set("v", None)).await;
        sleep(Duration::from_millis(1000)).await;
        assert!(self.get("short").await.is_some() || began.elapsed() >= ttl);
        sleep(Duration::from_millis(3000)).await;
        assert_eq!((self.get("instant").await, self.get("short").await), (None, None));
        assert!(self.get("permanent").await.is_some());
    }

    pub async fn long_ttls_are_not_cut(self) {
        const DAY: u64 = 86_400;
        for seconds in [30 * DAY - 1, 30 * DAY, 30 * DAY + 1, 60 * DAY, 36_500 * DAY, u64::MAX] {
            let name = seconds.to_string();
            self.apply(&name, keep("v", Some(seconds))).await;
            self.apply("k", set("v", Some(Duration::from_secs(seconds)))).await;
            for name in [&name, "k"] {
                assert!(self.get(name).await.is_some(), "a TTL of {seconds} s");
                let left = self.seconds_left(name).await.unwrap_or(u64::MAX);
                assert!(left >= seconds.min(36_500 * DAY) - 10, "{left} s of {seconds} s");
            }
        }
    }

    pub async fn scanned_keys_can_be_deleted(self) {
        let odd = ["a b".to_owned(), "é".repeat(300), "é".into()];
        let names: Vec<_> = (0..1200).map(|n| n.to_string()).chain(odd).collect();
        for names in names.chunks(8) {
            join_all(names.iter().map(|name| self.apply(name, set("v", MINUTE)))).await;
        }
        let prefix = self.keyspace.prefix(Scope::All);
        let pages: Vec<_> = self.store.scan(&prefix).try_collect().await.expect("a full listing");
        let mut deleted = 0;
        for page in pages {
            let ours = page.keys.into_iter().filter(|key| self.keyspace.selects(Scope::All, key));
            let writes: Vec<_> = ours.map(|key| Action::Delete.on(key)).collect();
            if !writes.is_empty() {
                let response =
                    self.execute(page.shard, Request { writes, ..Request::default() }).await;
                deleted += response.outcomes.iter().filter(|o| matches!(o, Ok(Applied))).count();
            }
        }
        assert_eq!(deleted, names.len());
        assert_eq!(self.get("a b").await, None);
    }

    pub async fn a_dropped_call_leaves_no_reply_behind(self) {
        self.apply("a", set(&"a".repeat(300_000), MINUTE)).await;
        self.apply("b", set("b", MINUTE)).await;
        for polls in 1..40 {
            let mut call = Box::pin(self.get("a"));
            for _ in 0..polls {
                if poll_immediate(&mut call).await.is_some() {
                    break;
                }
                tokio::task::yield_now().await;
            }
            drop(call);
            assert_eq!(self.get("b").await, Some(bytes("b")));
        }
    }

    pub async fn a_change_is_reported_before_a_later_barrier(self) {
        let Some(reports) = self.listen() else { return };
        self.get("first").await;
        let changes = [
            keep("1", Some(60)),
            Action::Increment,
            swap("2", Some("3")),
            set("4", MINUTE),
            Action::Delete,
        ];
        let mut confirmed = 0;
        for change in changes.iter().cycle().take(200) {
            reports.take("");
            let tracking = self.barrier("k", &[0]).await;
            self.apply("k", change.clone()).await;
            if self.barrier("k", &[]).await == tracking {
                assert!(reports.take(&self.key("k")), "a {change:?} was not reported in time");
                confirmed += 1;
            }
        }
        assert!(confirmed >= 100, "streams end without cause");
    }

    pub async fn a_barrier_reads_as_any_request_does(self) {
        let Some(_reports) = self.listen() else { return };
        self.get("first").await;
        let shard = self.shard(&self.key("0"));
        let names = (0..).map(|n| n.to_string()).filter(|n| self.shard(&self.key(n)) == shard);
        let names: Vec<_> = names.take(12).collect();
        join_all(names[4..].iter().map(|name| self.apply(name, set(name, MINUTE)))).await;
        let expected = join_all(names.iter().map(|name| self.get(name))).await;
        for tracked in [vec![], vec![5], vec![9, 0, 4], (1..12).collect(), (0..12).collect()] {
            let reading = Request::reading(names.iter().map(|name| self.key(name)));
            let response = self.execute(shard, Request { tracked: Some(tracked), ..reading }).await;
            assert_eq!(response.values, expected);
            assert!(response.tracking().is_some());
        }
    }

    pub async fn every_live_listener_hears(self) {
        let [Some(first), Some(gone), Some(last)] = [(); 3].map(|()| self.listen()) else { return };
        let weak = Arc::downgrade(&gone);
        drop(gone);
        assert!(weak.upgrade().is_none(), "the store keeps a listener alive");
        for _ in 0..10 {
            self.apply("k", set("v", MINUTE)).await;
            let tracking = self.barrier("k", &[0]).await;
            self.apply("k", Action::Delete).await;
            if self.barrier("k", &[]).await == tracking {
                return assert!(first.take(&self.key("k")) && last.take(&self.key("k")));
            }
        }
        panic!("streams end without cause");
    }

    pub async fn the_protocol_revokes_and_clears(self) {
        let options = ClientOptions::new().timeout(Duration::from_secs(10));
        let [a, b] = [(); 2].map(|()| {
            let client =
                Client::with_options(self.store.clone(), self.keyspace.clone(), options.clone());
            client.plane(Family::IDN, Options::new().ttl(Duration::from_secs(60)))
        });
        let run = async {
            let (a, b) = (a?.tenant("acme")?, b?);
            for (token, user) in [("t1", "ada"), ("t2", "bob")] {
                let key = Key::from(token).subject(a.subject(user)?);
                a.get_or_load(key, || async { Ok::<_, crate::Error>(7) })
                    .await
                    .map_err(|e| e.flatten())?;
            }
            assert_eq!(a.get_many(["t1", "t2"]).await?, [Some(7), Some(7)]);
            b.bump_generation(&b.subject("ada")?).await?;
            assert_eq!(a.get_many(["t1", "t2"]).await?, [None, Some(7)]);
            b.client().clear(Scope::Tenant(&Tenant::new("acme")?)).await?;
            assert_eq!(a.get("t2").await?, None);
            assert_eq!((b.purge().await?, b.size().await?), (2, 0));
            Ok::<_, crate::Error>(())
        };
        run.await.expect("the store answers");
    }
}
