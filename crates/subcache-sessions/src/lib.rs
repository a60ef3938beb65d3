//! A `subcache` plane in front of any [`tower-sessions`](tower_sessions_core) store, with "log out
//! everywhere".
//!
//! ```
//! use subcache::{Client, Family, Keyspace, MemoryStore, Options};
//! use subcache_sessions::CachedStore;
//! use tower_sessions::SessionManagerLayer;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let database = tower_sessions::MemoryStore::default();
//! let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
//! let plane = client.plane(Family::new("session")?, Options::new())?;
//! let store = CachedStore::new(database, plane, |session| {
//!     Some(session.data.get("user")?.as_str()?.to_owned())
//! });
//! let layer = SessionManagerLayer::new(store.clone());
//!
//! store.log_out_everywhere("ada").await?;
//! # Ok(()) }
//! ```

mod logouts;
mod store;

pub use store::{CachedSession, CachedStore};
