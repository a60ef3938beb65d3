//! The seam between the protocol and a server.
//!
//! A [`Store`] moves bytes. Merging, deadlines, overload and outages are handled above it, once
//! for all stores. To check one of your own, enable the `conformance` feature.

mod backend;
mod history;
mod keys;
mod memory;
mod request;
mod stripes;
mod tracking;
mod url;

pub use async_trait::async_trait;
pub use backend::{Finding, IntoStore, Layout, Page, Shard, Store};
pub use bytes::Bytes;
pub use futures_util::stream::BoxStream;
pub use history::{History, Past, Primary, Survey};
pub use keys::Keys;
pub use memory::MemoryStore;
pub use request::{Action, HEAD_BYTES, Outcome, Request, Response, Write, head};
pub(crate) use stripes::slot_tags;
pub use stripes::{SLOTS, Stripes, slot};
pub use tracking::{Listener, Tracking};
pub use url::split_hosts;

// The suite also drives a client, so it lives with the API.
#[cfg(feature = "conformance")]
pub use crate::api::conformance;
