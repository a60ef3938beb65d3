//! What users call: thin and typed.

mod amend;
mod batch;
mod client;
pub mod codec;
#[cfg(feature = "config")]
mod config;
#[cfg(feature = "conformance")]
pub mod conformance;
mod diagnose;
mod explain;
mod families;
mod hold;
mod key;
mod loaded;
mod options;
mod per_tenant;
mod plane;
mod subcache;
mod to_key;

pub use client::Client;
pub use explain::Explanation;
pub use hold::{Hold, HoldGuard};
pub use key::{AnyKey, Generation, Group, Key, Subject};
pub use loaded::Loaded;
pub use options::{ClientOptions, Options};
pub use per_tenant::PerTenant;
pub use subcache::SubCache;
pub use to_key::{Secret, ToKey};
