//! Scoped, revocable caching on a store that many processes, apps and tenants share.
//!
//! A [`Client`] joins a [`Store`] to a [`Keyspace`]. Each [`SubCache`] made from it is one
//! *plane*: a family of typed entries, which can be narrowed to a tenant. Once an invalidation
//! returns `Ok`, no later read in any process returns a value that it covered.
//!
//! ```
//! use std::time::Duration;
//! use subcache::{Client, Family, Keyspace, Loaded, MemoryStore, Options};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::new(MemoryStore::new(), Keyspace::new("my-app", "")?);
//! let logins = client.per_tenant(Family::IDN, Options::new().ttl(Duration::from_secs(900)))?;
//! let acme = logins.tenant("acme")?;
//!
//! let look_up = async || {
//!     let user = String::from("ada"); // Ask the database.
//!     client.subject(&user).map(|subject| Loaded::new(user).subject(subject))
//! };
//! assert_eq!(acme.fetch("token", look_up).await?, "ada");
//!
//! client.bump(&client.subject("ada")?).await?;
//! assert_eq!(acme.get("token").await?, None::<String>);
//! # Ok(()) }
//! ```
//!
//! `backend-redis` and `backend-memcached` provide shared stores. Calls need a tokio runtime
//! with its timer enabled.

mod api;
mod clock;
mod entries;
mod error;
mod fences;
mod format;
mod load;
mod local;
mod random;
mod stats;
pub mod store;
mod transport;

pub use api::{
    AnyKey, Client, ClientOptions, Explanation, Generation, Group, Hold, HoldGuard, Key, Loaded,
    Options, PerTenant, Secret, SubCache, Subject, ToKey, codec,
};
pub use clock::{Clock, ManualClock, SystemClock};
pub use entries::{MAX_SUBJECTS, Progress, Purge};
pub use error::{CommitError, Error, ErrorKind, LoadError};
pub use keyspace_core::{Auth, Error as NameError, Family, Keyspace, Resource, Scope, Tenant};
pub use load::{MAX_DEPENDENCIES, tracked, untracked};
pub use stats::{Miss, NotStored, Stats};
pub use store::{MemoryStore, Store};
