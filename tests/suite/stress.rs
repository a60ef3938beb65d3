//! Servers that are far away, and more calls than they can take.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use subcache::codec::Raw;
use subcache::store::{BoxStream, Layout, Page, Request, Response, Shard, async_trait};
use subcache::{
    Client, ClientOptions, Error, ErrorKind, Family, Keyspace, MemoryStore, Options, Store,
};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::resharding::id;
use crate::support::distance::Distance;
use crate::support::nodes::node_of;
use crate::support::{Backend, Expect, World, eventually, millis, on_backends, roles};

on_backends!(
    [redis, memcached];
    past_capacity_reads_succeed_and_the_excess_is_refused,
    a_broken_connection_fails_only_its_own_calls,
    an_invalidation_overtakes_large_reads_and_writes,
);

const FAST: usize = 1 << 30;

fn client(world: &World, link: &Distance, options: ClientOptions) -> Client {
    Client::with_options(backend_any::connect(&link.url).unwrap(), world.keyspace.clone(), options)
}

fn blobs(client: &Client) -> subcache::SubCache<Vec<u8>> {
    client.plane(Family::IDN, Options::with_codec(Raw)).unwrap()
}

/// Starts a call every `interval`, however the earlier ones fare.
async fn offer<F: Future<Output = Result<(), Error>> + Send + 'static>(
    (calls, interval): (u32, Duration),
    call: impl Fn(u32) -> F,
) -> Vec<Result<(), Error>> {
    let (began, mut started) = (Instant::now(), Vec::new());
    for n in 0..calls {
        if began + interval * n > Instant::now() {
            sleep_until(began + interval * n).await;
        }
        started.push(tokio::spawn(call(n)));
    }
    join_all(started).await.into_iter().map(Result::unwrap).collect()
}

fn count(results: &[Result<(), Error>], kind: Option<ErrorKind>) -> usize {
    results.iter().filter(|result| result.as_ref().err().map(Error::kind) == kind).count()
}

async fn past_capacity_reads_succeed_and_the_excess_is_refused(world: World) {
    // The link carries a thousand entries a second.
    let (keys, value) = (1000, vec![0; 4000]);
    let entries = (0..keys).map(|key| (key.to_string(), &value));
    blobs(&world.client()).set_many(entries).await.unwrap();
    let link = Distance::shared(&world, millis(20), 4 << 20).await;
    let options =
        world.options().timeout(millis(3000)).trust_period(millis(60_000)).local_memory(0);
    let plane = blobs(&client(&world, &link, options));
    eventually("it has connected", async || plane.get("0").await.is_ok()).await;

    let results = offer((24_000, Duration::from_micros(500)), |n| {
        let plane = plane.clone();
        async move { plane.get((n % keys).to_string()).await.map(drop) }
    });
    let late = &results.await[16_000..];
    let [served, refused] = [None, Some(ErrorKind::Overloaded)].map(|kind| count(late, kind));
    println!("of the last {} reads, {served} were served and {refused} refused", late.len());
    assert!(served > late.len() / 5 && refused > (late.len() - served) * 3 / 4);
    assert_eq!(count(late, Some(ErrorKind::Unavailable)), 0);
}

async fn a_broken_connection_fails_only_its_own_calls(world: World) {
    let link = Distance::start(&world, millis(200), FAST).await;
    let plane = roles(&client(&world, &link, world.options().trust_period(millis(3_600_000))));
    plane.put("k", "v").await;
    let value = "v".to_owned();
    world.servers()[0].freeze().unwrap();
    let writes = join_all((0..4).map(|n| {
        let (plane, value) = (&plane, &value);
        async move {
            sleep(millis(20 * n)).await;
            plane.set(n.to_string(), value).await
        }
    }));
    let cut = async {
        sleep(millis(400)).await;
        link.cut();
        world.servers()[0].thaw().unwrap();
    };
    let (written, ()) = tokio::join!(writes, cut);
    assert!(plane.has("k").await, "{written:?}");
}

async fn an_invalidation_overtakes_large_reads_and_writes(world: World) {
    let (direct, value) = (blobs(&world.client()), vec![0; 900_000]);
    direct.set_many((0..8).map(|key| (key.to_string(), &value))).await.unwrap();
    let link = Distance::start(&world, millis(2), 30_000).await;
    let client = client(&world, &link, world.options());
    let (plane, large) = (roles(&client), blobs(&client));
    plane.put("k", "v").await;

    // Each of these takes longer than the timeout.
    let mut floods = JoinSet::new();
    for key in 0..8 {
        let (reader, writer, value) = (large.clone(), large.clone(), value.clone());
        floods.spawn(async move { drop(reader.get(key.to_string()).await) });
        floods.spawn(async move { drop(writer.set(format!("new{key}"), &value).await) });
    }
    // The later ones need trust that has been renewed under the flood.
    for _ in 0..8 {
        sleep(millis(200)).await;
        plane.invalidate("k").await.unwrap();
    }
    assert!(floods.try_join_next().is_none(), "they waited for the link to clear");
}

#[tokio::test]
async fn a_flood_of_fills_on_a_distant_memcached_is_stored_in_few_round_trips() {
    const FILLS: usize = 24_000;
    let world = World::start(Backend::memcached());
    let link = Distance::start(&world, millis(2), FAST).await;
    let patient = world.options().timeout(millis(120_000)).trust_period(millis(3_600_000));
    let options = Options::new().lease(millis(120_000)).load_timeout(millis(120_000));
    let plane = client(&world, &link, patient).plane(Family::ROLE, options).unwrap();
    plane.load("first", "v").await;
    let fills = (0..FILLS).map(|key| {
        let plane = plane.clone();
        async move { plane.load(key.to_string(), "v").await }
    });
    fills.collect::<JoinSet<_>>().join_all().await;
    assert!(link.round_trips() < FILLS / 4, "{} round trips", link.round_trips());
    let found = roles(&world.client()).get_many((0..FILLS).map(|key| key.to_string())).await;
    assert_eq!(found.unwrap().iter().flatten().count(), FILLS);
}

#[tokio::test]
async fn a_cluster_is_not_available_without_a_node_that_holds_no_fence() {
    let mut world = World::start(Backend::cluster());
    world.deployment.as_mut().unwrap().add_node().unwrap();
    let [from, .., to] = world.servers() else { unreachable!() };
    to.command::<()>(&format!("CLUSTER SETSLOT 7 IMPORTING {}", id(from))).unwrap();
    for node in world.servers().iter().rev() {
        node.command::<()>(&format!("CLUSTER SETSLOT 7 NODE {}", id(to))).unwrap();
    }
    let client = world.client();
    eventually("every node answers", async || client.available().await).await;
    world.servers_mut()[3].stop();
    assert!(!client.available().await);
}

#[tokio::test]
async fn a_dead_node_stays_down_though_only_barriers_went_to_it() {
    let mut world = World::start(Backend::cluster());
    // It checks the servers only once.
    let options = world.options().trust_period(Duration::from_secs(3600));
    let plane = roles(&Client::with_options(world.store(), world.keyspace.clone(), options));
    let is_on_first = |key: &String| node_of(&world.key(&format!("role:{key}"))) == 0;
    let key = (0..).map(|n: u8| n.to_string()).find(is_on_first).unwrap();
    plane.put(&key, "v").await;
    eventually("it has a copy", async || plane.has(&key).await && plane.stats().local_hits > 0)
        .await;
    world.servers_mut()[0].stop();
    let is_down = async || plane.get(&key).await.unwrap_err().to_string().contains("is down");
    eventually("reads stop waiting", is_down).await;
    for _ in 0..20 {
        sleep(millis(30)).await;
        assert!(is_down().await);
    }
}

/// Answers after a round trip in virtual time, however much it is asked.
#[derive(Debug, Default)]
struct Distant {
    data: MemoryStore,
    round_trip: Duration,
    in_flight: AtomicUsize,
    most_in_flight: AtomicUsize,
}

#[async_trait]
impl Store for Distant {
    fn name(&self) -> &'static str {
        "distant"
    }

    fn layout(&self) -> Layout {
        Layout::Single
    }

    async fn execute(&self, shard: Shard, request: &Request) -> Result<Response, Error> {
        self.most_in_flight.fetch_max(self.in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
        sleep(self.round_trip).await;
        self.in_flight.fetch_sub(1, SeqCst);
        self.data.execute(shard, request).await
    }

    fn scan<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<Page, Error>> {
        self.data.scan(prefix)
    }
}

#[tokio::test(start_paused = true)]
async fn a_longer_round_trip_has_more_requests_in_flight() {
    let mut most = Vec::new();
    for round_trip in [1, 20] {
        let store = Arc::new(Distant { round_trip: millis(round_trip), ..Distant::default() });
        let plane = roles(&Client::new(store.clone(), Keyspace::new("app", "").unwrap()));
        let results = offer((10_000, Duration::from_micros(20)), |n| {
            let plane = plane.clone();
            async move { plane.get(n.to_string()).await.map(drop) }
        });
        assert_eq!(count(&results.await, None), 10_000);
        most.push(store.most_in_flight.load(SeqCst));
    }
    assert!(most[0] <= 4 && most[1] >= 16, "{most:?}");
}

#[tokio::test]
async fn a_queue_that_empties_has_all_its_room_again() {
    let world = World::start(Backend::redis());
    let options = world.options().max_queued_bytes(10_000);
    let plane = roles(&Client::with_options(world.store(), world.keyspace.clone(), options));
    plane.put("k", "v").await;
    for _ in 0..1000 {
        assert_eq!(join_all([(); 4].map(|()| plane.has("k"))).await, [true; 4]);
    }
}
