//! The memcached [`Store`](subcache::Store) for [`subcache`], with O(1) scoped clears.
//! It needs memcached 1.6.
//!
//! ```no_run
//! use backend_memcached::MemcachedStore;
//! use subcache::{Client, Family, Keyspace, Options};
//!
//! # #[tokio::main] async fn main() -> Result<(), subcache::Error> {
//! let store = MemcachedStore::from_url("memcached://cache1,cache2,cache3")?;
//! let roles = Client::new(store, Keyspace::new("my-app", "")?).plane(Family::ROLE, Options::new())?;
//! roles.set("u1", &vec!["admin".to_owned()]).await?;
//! roles.clear().await?;
//! # Ok(()) }
//! ```
//!
//! | URL | Feature |
//! |---|---|
//! | `memcached://user:password@host1:11211,host2` | |
//! | `memcached+unix:///path` | |
//! | `memcached+tls://host?ca=/ca.pem` | `tls` |
//!
//! Every client must list the same servers under the same names, in any order. While two
//! lists are in use for one keyspace, nothing is cached.

mod commands;
mod connection;
mod dump;
mod expiry;
mod reads;
mod server;
mod spool;
mod store;
mod url;
mod vetted;
mod writes;

pub use backend_connect::{ConnectOptions, Credentials};

pub use crate::store::MemcachedStore;
