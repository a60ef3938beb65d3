//! `tower-sessions` through axum, with cookies, on two instances that share a database.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::http::Request;
use axum::routing::get;
use parking_lot::Mutex;
use subcache::store::async_trait;
use subcache::{Client, Family, Key, Options, Scope};
use subcache_sessions::CachedStore;
use tower::ServiceExt;
use tower_sessions::session::{Id, Record};
use tower_sessions::session_store::Result;
use tower_sessions::{MemoryStore, Session, SessionManagerLayer, SessionStore};

use crate::http::Reply;
use crate::support::gate::Gate;
use crate::support::{Backend, Expect, MINUTE, World, millis, on_every_store, races, roles};

on_every_store!(
    losing_the_mark_revives_no_session,
    sessions_are_cached_and_changes_show_at_once,
    logging_out_everywhere_lasts
);
races!(a_request_under_way_cannot_undo_a_logout);

/// Like the Redis store, it saves only what exists.
#[derive(Clone, Debug, Default)]
struct Database {
    rows: MemoryStore,
    loads: Arc<AtomicUsize>,
    created: Arc<Mutex<Vec<Id>>>,
}

#[async_trait]
impl SessionStore for Database {
    async fn create(&self, record: &mut Record) -> Result<()> {
        self.rows.create(record).await?;
        self.created.lock().push(record.id);
        Ok(())
    }

    async fn save(&self, record: &Record) -> Result<()> {
        match self.rows.load(&record.id).await? {
            Some(_) => self.rows.save(record).await,
            None => Ok(()),
        }
    }

    async fn load(&self, id: &Id) -> Result<Option<Record>> {
        self.loads.fetch_add(1, SeqCst);
        self.rows.load(id).await
    }

    async fn delete(&self, id: &Id) -> Result<()> {
        self.rows.delete(id).await
    }
}

impl Database {
    fn last_mark(&self) -> Id {
        let is_mark = |id: &Id| id.0.to_be_bytes().starts_with(b"logout");
        self.created.lock().iter().copied().rfind(is_mark).unwrap()
    }
}

struct Instance {
    store: CachedStore,
    router: Router,
    gate: Gate,
}

fn routes(gate: Gate) -> Router {
    let log_in = async |session: Session, Path(user): Path<String>| {
        session.insert("user", user).await.unwrap();
    };
    let me =
        async |session: Session| session.get::<String>("user").await.unwrap().unwrap_or_default();
    let early = gate.clone();
    let slow = async move |session: Session, Path(how): Path<String>| {
        session.insert("cart", 1).await.unwrap();
        gate.pass().await;
        if how == "cycle" {
            session.cycle_id().await.unwrap();
        }
    };
    let save_early = async move |session: Session| {
        session.insert("user", "ada").await.unwrap();
        session.save().await.unwrap();
        early.pass().await;
        session.insert("cart", 1).await.unwrap();
    };
    Router::new()
        .route("/save-early", get(save_early))
        .route("/login/{user}", get(log_in))
        .route("/me", get(me))
        .route("/slow/{how}", get(slow))
        .route("/logout", get(async |session: Session| session.flush().await.unwrap()))
}

impl Instance {
    fn new(client: &Client, database: &Database) -> Self {
        let plane = client.plane(Family::new("session").unwrap(), Options::new().ttl(MINUTE));
        let store = CachedStore::new(database.clone(), plane.unwrap(), |session| {
            Some(session.data.get("user")?.as_str()?.to_owned())
        });
        let gate = Gate::default();
        Self {
            router: routes(gate.clone()).layer(SessionManagerLayer::new(store.clone())),
            store,
            gate,
        }
    }

    async fn call(&self, path: &str, cookie: &str) -> Reply {
        let request = Request::get(path).header("cookie", cookie).body(Body::empty()).unwrap();
        Reply::of(self.router.clone().oneshot(request).await.unwrap()).await
    }

    /// The cookie that the response sets.
    async fn visit(&self, path: &str, cookie: &str) -> String {
        let reply = self.call(path, cookie).await;
        assert_eq!(reply.status, 200);
        reply.header("set-cookie").split(';').next().unwrap().into()
    }

    async fn me(&self, cookie: &str) -> String {
        self.call("/me", cookie).await.body
    }
}

fn instances(world: &World) -> (Database, Instance, Instance) {
    let database = Database::default();
    let [a, b] = [(); 2].map(|()| Instance::new(&world.client(), &database));
    (database, a, b)
}

async fn sessions_are_cached_and_changes_show_at_once(world: World) {
    let (database, a, b) = instances(&world);
    let cookie = a.visit("/login/ada", "").await;
    assert_eq!(a.me(&cookie).await, "ada");
    let loads = database.loads.load(SeqCst);
    assert_eq!((a.me(&cookie).await, b.me(&cookie).await), ("ada".into(), "ada".into()));
    assert_eq!(database.loads.load(SeqCst), loads);

    let id = *database.created.lock().last().unwrap();
    for key in world.keys().await {
        let value = world.read(&key).await.unwrap_or_default();
        let stored = key + &String::from_utf8_lossy(&value);
        assert!(!stored.contains(&id.to_string()) && !stored.contains(&id.0.to_string()));
    }

    assert_eq!(b.visit("/login/bob", &cookie).await, cookie);
    assert_eq!(a.me(&cookie).await, "bob");
    b.visit("/logout", &cookie).await;
    assert_eq!(a.me(&cookie).await, "");
}

async fn logging_out_everywhere_lasts(world: World) {
    let ((database, a, b), client) = (instances(&world), world.client());
    let uncached = routes(Gate::default()).layer(SessionManagerLayer::new(database.clone()));
    let before_the_cache = Instance { router: uncached, ..Instance::new(&client, &database) };
    let bob = a.visit("/login/bob", "").await;
    let mut cookies = vec![before_the_cache.visit("/login/ada", "").await];
    for _ in 0..3 {
        for cookie in &cookies {
            assert_eq!(a.me(cookie).await, "ada");
        }
        roles(&client).put(Key::from("ada").subject(client.subject("ada").unwrap()), "admin").await;

        b.store.log_out_everywhere("ada").await.unwrap();
        assert!(!roles(&client).has("ada").await);
        // Her record's id can be worked out, and must not serve as a cookie.
        let record = database.last_mark();
        a.visit("/logout", &format!("id={record}")).await;
        for _ in 0..2 {
            for cookie in &cookies {
                assert_eq!(a.me(cookie).await, "");
            }
            assert_eq!(a.me(&bob).await, "bob");
            client.clear(Scope::All).await.unwrap();
        }
        cookies = vec![a.visit("/login/ada", "").await, b.visit("/login/ada", "").await];
    }
}

async fn losing_the_mark_revives_no_session(world: World) {
    let (database, a, b) = instances(&world);
    let cookie = a.visit("/login/ada", "").await;
    b.store.log_out_everywhere("ada").await.unwrap();
    database.delete(&database.last_mark()).await.unwrap();
    assert_eq!(a.me(&cookie).await, "");
    assert_eq!(a.me(&b.visit("/login/ada", "").await).await, "ada");
    assert_eq!(a.me(&cookie).await, "");
}

async fn a_request_under_way_cannot_undo_a_logout(world: World) {
    for (path, user) in [("/slow/save", "ada"), ("/slow/cycle", "ada"), ("/save-early", "bob")] {
        let (_, a, b) = instances(&world);
        let cookie = a.visit(&format!("/login/{user}"), "").await;
        let log_out = async {
            a.gate.reached().await;
            b.store.log_out_everywhere("ada").await.unwrap();
            a.gate.open();
        };
        let (last, ()) = tokio::join!(a.visit(path, &cookie), log_out);
        assert_eq!((b.me(&cookie).await, b.me(&last).await), (String::new(), String::new()));
    }
}

#[tokio::test]
async fn without_the_cache_logins_work_and_a_logout_is_recorded_but_not_confirmed() {
    let (mut world, database) = (World::start(Backend::redis()), Database::default());
    world.servers_mut()[0].stop();
    let a = Instance::new(&world.client_with_timeout(millis(300)), &database);
    let cookie = a.visit("/login/ada", "").await;
    assert_eq!(a.me(&cookie).await, "ada");
    assert!(a.store.log_out_everywhere("ada").await.is_err());
    assert_eq!(a.me(&cookie).await, "");
}
