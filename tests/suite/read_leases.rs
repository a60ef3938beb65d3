//! Leased reads: no round trip, and still never stale, because writers wait.

use std::sync::Arc;
use std::time::Duration;

use subcache::store::{BoxStream, Layout, Page, Request, Response, Shard, Survey, async_trait};
use subcache::{Client, Error, Scope, Store};
use tokio::time::Instant;

use crate::support::proxy::{Link, Proxy};
use crate::support::{Backend, Expect, Plane, World, eventually, millis, on_backends, roles};

on_backends!([redis, cluster]; the_notice_follows_the_longest_term_in_use);

const TERM: Duration = millis(100);

fn leasing(world: &World, url: &str, term: Duration) -> Plane {
    let (store, options) = (backend_any::connect(url).unwrap(), world.options().read_lease(term));
    roles(&Client::with_options(store, world.keyspace.clone(), options))
}

/// It forwards only what it cannot work without.
#[derive(Debug)]
struct Wrapper(Arc<dyn Store>);

#[async_trait]
impl Store for Wrapper {
    fn name(&self) -> &'static str {
        "wrapper"
    }

    fn layout(&self) -> Layout {
        self.0.layout()
    }

    async fn survey(&self) -> Result<Survey, Error> {
        self.0.survey().await
    }

    async fn execute(&self, shard: Shard, request: &Request) -> Result<Response, Error> {
        self.0.execute(shard, request).await
    }

    fn scan<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<Page, Error>> {
        self.0.scan(prefix)
    }
}

/// Reads until a lease answers. Renewals need the reads to come often.
async fn lease(plane: &Plane, key: &str) {
    eventually("a lease is used", async || {
        let before = plane.stats().leased_hits;
        for _ in 0..5 {
            plane.has(key).await;
            tokio::task::yield_now().await;
        }
        plane.stats().leased_hits > before
    })
    .await;
}

#[tokio::test]
async fn a_reader_that_hears_nothing_never_serves_what_a_writer_has_changed() {
    let world = World::start(Backend::redis());
    let (proxy, notice) = (Proxy::start(&world).await, world.key("meta:lease"));
    let (reader, old_writer) = (leasing(&world, &proxy.url, TERM), roles(&world.client()));
    for way in 0..16 {
        old_writer.put(old_writer.tied("k", "u1"), "v1").await;
        let writer = match way {
            ..7 => old_writer.clone(),
            7..14 => roles(&world.client()),
            _ => roles(&Client::new(Wrapper(world.store()), world.keyspace.clone())),
        };
        assert!(writer.has("k").await);
        lease(&reader, "k").await;

        proxy.set(Link::StallsReplies(0));
        match way % 7 {
            0 => writer.put("k", "v2").await,
            1 => writer.invalidate("k").await.unwrap(),
            2 => drop(writer.bump("u1").await),
            3 => writer.client().clear(Scope::All).await.unwrap(),
            4 => {
                let hold = writer.client().hold(Duration::from_secs(5)).key(&writer, "k");
                hold.commit(async { Ok::<_, ()>(()) }).await.unwrap();
            }
            5 => {
                // As a take that has not returned yet leaves it.
                world.delete(&world.key("role:k")).await;
                assert_eq!(writer.take("k").await.unwrap(), None);
            }
            _ => {
                world.delete(&notice).await;
                writer.invalidate("k").await.unwrap();
            }
        }
        let (found, ()) = tokio::join!(biased; reader.get("k"), async { proxy.set(Link::Open) });
        assert_ne!(found.unwrap().as_deref(), Some("v1"), "way {way}");
    }
}

async fn the_notice_follows_the_longest_term_in_use(world: World) {
    let (short, long) =
        (leasing(&world, world.url(), millis(20)), leasing(&world, world.url(), TERM));
    let notice = async || {
        String::from_utf8(world.read(&world.key("meta:lease")).await.unwrap_or_default().into())
            .unwrap()
    };
    short.put("k", "v").await;
    eventually("writers know of no lease", async || {
        short.put("other", "v").await;
        notice().await.ends_with(" 0us")
    })
    .await;

    lease(&short, "k").await;
    assert!(notice().await.ends_with(" 20000us"));
    lease(&long, "k").await;
    lease(&short, "k").await;
    assert!(notice().await.ends_with(" 100000us"));
    let began = Instant::now();
    roles(&world.client()).invalidate("other").await.unwrap();
    assert!(began.elapsed() >= TERM);

    // As when it lapses, once its readers have gone.
    drop(long);
    world.delete(&world.key("meta:lease")).await;
    eventually("the shorter term is back", async || {
        lease(&short, "k").await;
        notice().await.ends_with(" 20000us")
    })
    .await;
}

#[tokio::test]
async fn a_store_without_tracking_has_no_leases_and_no_waits() {
    let world = World::start(Backend::memcached());
    let plane = leasing(&world, world.url(), TERM);
    plane.put("k", "v").await;
    for _ in 0..5 {
        assert!(plane.has("k").await);
    }
    assert_eq!((plane.stats().leased_hits, world.read(&world.key("meta:lease")).await), (0, None));
}
