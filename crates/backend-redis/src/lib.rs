//! The Redis and Valkey [`Store`](subcache::Store) for [`subcache`].
//!
//! ```no_run
//! use backend_redis::RedisStore;
//! use subcache::{Client, Family, Keyspace, Options};
//!
//! # #[tokio::main] async fn main() -> Result<(), subcache::Error> {
//! let store = RedisStore::from_url("redis://localhost:6379/2")?;
//! let roles = Client::new(store, Keyspace::new("my-app", "")?).plane(Family::ROLE, Options::new())?;
//! roles.set("u1", &vec!["admin".to_owned()]).await?;
//! # Ok(()) }
//! ```
//!
//! | URL | Feature |
//! |---|---|
//! | `redis://user:password@host:6379/db` | |
//! | `redis+unix:///path?db=2&user=u&pass=p` | |
//! | `rediss://host?ca=/ca.pem` | `tls` |
//! | `redis+cluster://host1:6379,host2:6379` | `cluster` |
//! | `redis+sentinel://host1:26379,host2:26379/service/db` | `sentinel` |
//!
//! A store connects when it is first used, and again whenever it must. It identifies each server
//! with `INFO`, so that a restart from disk or a failover clears the keyspace.

mod barriers;
#[cfg(feature = "cluster")]
mod cluster;
mod commands;
mod connection;
mod describe;
mod endpoint;
mod error;
mod exchange;
mod identity;
mod line;
mod listeners;
mod node;
mod replicas;
mod reports;
mod routing;
#[cfg(feature = "sentinel")]
mod sentinel;
mod store;
mod task;
mod url;

pub use backend_connect::{ConnectOptions, Credentials};
/// The driver, for building a client to hand in.
pub use redis;

pub use crate::replicas::ReplicaAck;
pub use crate::store::RedisStore;
