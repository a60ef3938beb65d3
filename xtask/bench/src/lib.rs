//! The data that every contender is given.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use subcache::codec::{Codec, Json};
use subcache::store::Keys;
use subcache::{Client, ClientOptions, Family, Key, Keyspace, Options, SubCache};

pub const TTL: Duration = Duration::from_secs(3600);

#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    pub id: usize,
    note: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    email: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    roles: Vec<String>,
}

impl Profile {
    /// About `bytes` long as JSON.
    fn new(id: usize, bytes: usize) -> Self {
        let mut profile = Self {
            id,
            name: String::new(),
            email: String::new(),
            roles: Vec::new(),
            note: String::new(),
        };
        if bytes > 100 {
            (profile.name, profile.email) = (format!("User {id}"), format!("user{id}@example.com"));
            profile.roles = vec!["member".into(), "editor".into()];
        }
        profile.note = "n".repeat(bytes.saturating_sub(profile.encode().len()));
        profile
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(512);
        Json.encode(self, &mut bytes).expect("a profile is JSON");
        bytes
    }

    /// With Subcache's own codec, so that the work is the same.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Json.decode(bytes)
    }
}

/// Fails unless a read returned the value of key `n`.
#[inline]
pub fn check(found: Option<impl std::borrow::Borrow<Profile>>, n: usize) -> Result<()> {
    ensure!(
        found.is_some_and(|found| found.borrow().id == n),
        "key {n} missed or had another's value"
    );
    Ok(())
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub keys: usize,
    pub tenants: usize,
    pub value_bytes: usize,
    /// The least length of a key.
    pub key_bytes: usize,
    pub is_zipf: bool,
}

impl Shape {
    pub const USUAL: Self =
        Self { keys: 50_000, tenants: 16, value_bytes: 200, key_bytes: 0, is_zipf: false };
}

pub struct Data {
    pub tenants: Vec<String>,
    /// In one buffer, so that picking a key costs the harness few cache misses.
    pub keys: &'static Keys,
    /// Tenant and key in one, built beforehand for the peers.
    pub flat_keys: &'static Keys,
    pub values: Vec<Profile>,
    /// For Zipf's law, the running sum of the keys' weights.
    popularity: Vec<f64>,
}

impl Data {
    pub fn new(Shape { keys, tenants, value_bytes, key_bytes, is_zipf }: Shape) -> Arc<Self> {
        let weights = (1..=if is_zipf { keys } else { 0 }).map(|rank| 1.0 / rank as f64);
        let list =
            |key: &dyn Fn(usize) -> String| &*Box::leak(Box::new((0..keys).map(key).collect()));
        Arc::new(Self {
            tenants: (0..tenants).map(|tenant| format!("tenant-{tenant}")).collect(),
            keys: list(&|n| format!("user-{n:0key_bytes$}")),
            flat_keys: list(&|n| format!("role:tenant-{}:user-{n:0key_bytes$}", n % tenants)),
            values: (0..keys).map(|n| Profile::new(n, value_bytes)).collect(),
            popularity: weights
                .scan(0.0, |sum, weight| Some(std::mem::replace(sum, *sum + weight) + weight))
                .collect(),
        })
    }

    #[inline]
    pub fn pick(&self, random: &mut fastrand::Rng) -> usize {
        let Some(total) = self.popularity.last() else { return random.usize(..self.keys.len()) };
        let draw = random.f64() * total;
        self.popularity.partition_point(|sum| *sum < draw)
    }
}

pub fn client(url: &str) -> Result<Client> {
    client_with(url, ClientOptions::new())
}

pub fn client_with(url: &str, options: ClientOptions) -> Result<Client> {
    Ok(Client::with_options(backend_any::connect(url)?, Keyspace::new("bench", "")?, options))
}

/// One plane for each tenant, on a client of its own.
pub struct Planes<V = Profile>(Vec<SubCache<V>>);

impl<V: 'static> Planes<V> {
    pub fn new(url: &str, data: &Data, options: Options<V>) -> Result<Arc<Self>> {
        Self::of_client(&client(url)?, data, options)
    }

    pub fn of_client(client: &Client, data: &Data, options: Options<V>) -> Result<Arc<Self>> {
        let plane = client.plane(Family::ROLE, options.ttl(TTL))?;
        let planes = data.tenants.iter().map(|tenant| plane.tenant(tenant));
        Ok(Arc::new(Self(planes.collect::<Result<_, _>>()?)))
    }

    #[inline]
    pub fn of(&self, n: usize) -> &SubCache<V> {
        &self.0[n % self.0.len()]
    }
}

/// Stores every value through another client, and ties each to a subject if `is_tied`.
pub async fn populate(url: &str, data: &Data, is_tied: bool) -> Result<()> {
    populate_through(&*Planes::new(url, data, Options::new())?, data, is_tied).await
}

pub async fn populate_through(planes: &Planes, data: &Data, is_tied: bool) -> Result<()> {
    for_every_key(data, async |n| {
        let (plane, key) = (planes.of(n), Key::from(&data.keys[n]));
        let key = if is_tied { key.subject(plane.subject(&data.keys[n])?) } else { key };
        Ok(plane.set(key, &data.values[n]).await?)
    })
    .await
}

/// Every contender is measured in its steady state. A key that is read again gets a copy.
pub async fn warm(data: &Data, read: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
    for _ in 0..3 {
        for_every_key(data, &read).await?;
    }
    Ok(())
}

pub async fn for_every_key(data: &Data, each: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
    for start in (0..data.keys.len()).step_by(128) {
        futures_util::future::try_join_all(
            (start..data.keys.len().min(start + 128)).map(|n| each(n)),
        )
        .await?;
    }
    Ok(())
}
