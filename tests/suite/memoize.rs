//! The attribute.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use subcache::{
    Client, Error, Family, Keyspace, MemoryStore, Options, PerTenant, Secret, SubCache, Tenant,
};
use subcache_macros::memoize;

use crate::support::{MINUTE, World, on_every_store};

on_every_store!(calls_are_cached_and_invalidated_one_by_one);

struct App {
    client: Client,
    plane: PerTenant<u32>,
    calls: AtomicU32,
}

impl App {
    #[memoize(self.plane.tenant(tenant)?, skip(self), subject = self.client.subject(&user)?)]
    async fn quota(&self, tenant: &Tenant, mut user: String, key: u8) -> anyhow::Result<u32> {
        user.push_str(&key.to_string());
        u32::from_str_radix(&user, 16)?;
        drop(user);
        Ok(self.calls.fetch_add(1, SeqCst))
    }

    #[memoize(self.plane.tenant(tenant)?, skip(self))]
    async fn limit(&self, tenant: &Tenant, user: &str, plane: u8) -> Result<u32, Error> {
        if user.is_empty() {
            return Ok(plane.into());
        }
        Ok(self.calls.fetch_add(1, SeqCst))
    }
}

async fn calls_are_cached_and_invalidated_one_by_one(world: World) {
    let client = world.client();
    let plane = client.per_tenant(Family::ROLE, Options::new().ttl(MINUTE)).unwrap();
    let app = App { client, plane, calls: 0.into() };
    let task = tokio::spawn(async move {
        let (acme, globex) = (Tenant::new("acme")?, Tenant::new("globex")?);
        let mut seen = Vec::new();
        for step in 0..4 {
            match step {
                2 => app.invalidate_quota(&acme, "ada".into(), 1).await?,
                3 => app.client.bump(&app.client.subject("ada")?).await?,
                _ => {}
            }
            seen.push([
                app.quota(&acme, "ada".into(), 1).await?,
                app.quota(&acme, "ada".into(), 2).await?,
                app.quota(&globex, "ada".into(), 1).await?,
                app.limit(&acme, "ada", 1).await?,
            ]);
        }
        assert!(
            app.quota(&acme, "zed".into(), 1).await.unwrap_err().is::<std::num::ParseIntError>()
        );
        assert_eq!(app.plane.tenant(&acme)?.get(("limit", "acme", "ada", 1)).await?, Some(3));
        anyhow::Ok(seen)
    });
    assert_eq!(
        task.await.unwrap().unwrap(),
        [[0, 1, 2, 3], [0, 1, 2, 3], [4, 1, 2, 3], [5, 6, 7, 3]]
    );
}

static LENGTHS: LazyLock<SubCache<usize>> = LazyLock::new(|| {
    let client = Client::new(MemoryStore::new(), Keyspace::new("app", "").unwrap());
    client.plane(Family::ROLE, Options::new()).unwrap()
});

#[memoize(LENGTHS, skip(calls))]
async fn length(calls: &mut u8, token: Secret<&str>) -> Result<usize, Box<dyn std::error::Error>> {
    *calls += 1;
    Ok(token.0.len())
}

#[tokio::test]
async fn a_free_function_uses_a_static_plane() {
    let mut calls = 0;
    for expected in [1, 1] {
        assert_eq!((length(&mut calls, Secret("abc")).await.unwrap(), calls), (3, expected));
    }
    invalidate_length(Secret("abc")).await.unwrap();
    assert_eq!((length(&mut calls, Secret("abc")).await.unwrap(), calls), (3, 2));
}
