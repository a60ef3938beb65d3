pub mod distance;
pub mod gate;
pub mod nodes;
pub mod proxy;
pub mod revocations;
pub mod tls;
mod world;

use std::time::Duration;

use subcache::{Client, Family, Options, SubCache};
use tokio::time::{Instant, sleep};
pub use world::{Backend, World};

pub const MINUTE: Duration = Duration::from_secs(60);

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub type Plane = SubCache<String>;

pub fn options() -> Options<String> {
    Options::new().ttl(MINUTE)
}

pub fn roles(client: &Client) -> Plane {
    client.plane(Family::ROLE, options()).unwrap()
}

pub fn logins(client: &Client) -> Plane {
    client.plane(Family::IDN, options()).unwrap()
}

/// Calls that are expected to succeed.
pub trait Expect {
    async fn put<'k>(&self, key: impl Into<subcache::Key<'k>>, value: &str);
    async fn has<'k>(&self, key: impl Into<subcache::Key<'k>>) -> bool;
    async fn value<'k>(&self, key: impl Into<subcache::Key<'k>>) -> String;
    /// The cached value, or else `value`.
    async fn load<'k>(&self, key: impl Into<subcache::Key<'k>>, value: &str) -> String;
    async fn bump(&self, subject: &str) -> subcache::Generation;
    fn tied<'k>(&self, key: impl Into<subcache::Key<'k>>, subject: &str) -> subcache::Key<'k>;
}

impl Expect for Plane {
    async fn put<'k>(&self, key: impl Into<subcache::Key<'k>>, value: &str) {
        self.set(key, &value.into()).await.unwrap();
    }

    async fn has<'k>(&self, key: impl Into<subcache::Key<'k>>) -> bool {
        self.get(key).await.unwrap().is_some()
    }

    async fn value<'k>(&self, key: impl Into<subcache::Key<'k>>) -> String {
        self.get(key).await.unwrap().expect("a hit")
    }

    async fn load<'k>(&self, key: impl Into<subcache::Key<'k>>, value: &str) -> String {
        self.get_or_load(key, || async { Ok::<_, ()>(value.to_owned()) }).await.unwrap()
    }

    async fn bump(&self, subject: &str) -> subcache::Generation {
        self.bump_generation(&self.subject(subject).unwrap()).await.unwrap()
    }

    fn tied<'k>(&self, key: impl Into<subcache::Key<'k>>, subject: &str) -> subcache::Key<'k> {
        key.into().subject(self.subject(subject).unwrap())
    }
}

/// Polls until `condition` holds. The limit catches hangs; it is not a measure of speed.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(40);
    while !condition().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(millis(20)).await;
    }
}

/// Makes a test of each `async fn(World)` for each backend.
macro_rules! on_backends {
    ($backends:tt; $($scenario:ident),+ $(,)?) => {
        $(mod $scenario { $crate::support::on_backends!(@one $scenario $backends); })+
    };
    (@one $scenario:ident [$($backend:ident),+]) => {$(
        #[tokio::test]
        async fn $backend() {
            super::$scenario($crate::support::World::start($crate::support::Backend::$backend())).await;
        }
    )+};
}

macro_rules! on_every_store {
    ($($scenario:ident),+ $(,)?) => {
        $crate::support::on_backends!([memory, redis, cluster, memcached, memcached3]; $($scenario),+);
    };
}

/// The same for races, which also run on several workers.
macro_rules! races {
    ($backends:tt; $($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            $crate::support::on_backends!(@one $scenario $backends);
            $crate::support::races!(@workers $scenario $backends);
        }
    )+};
    (@workers $scenario:ident [$($backend:ident),+]) => {
        mod on_workers {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 4)]
            async fn $backend() {
                let world = $crate::support::World::start($crate::support::Backend::$backend());
                super::super::$scenario(world).await;
            }
        )+}
    };
    ($($scenario:ident),+ $(,)?) => {
        $crate::support::races!([memory, redis, cluster, memcached, memcached3]; $($scenario),+);
    };
}

pub(crate) use {on_backends, on_every_store, races};
