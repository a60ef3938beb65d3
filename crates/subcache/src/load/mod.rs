//! Loading on a miss: one caller takes a lease and loads, and the others wait for it.

mod failures;
mod fill;
mod flights;
mod lease;
mod loader;
mod pending;
mod snapshot;
mod storing;
mod tenants;
mod tracker;

pub(crate) use fill::{Caller, Fill, Terms};
pub(crate) use flights::Flights;
pub(crate) use lease::Draft;
pub(crate) use loader::{Loader, Timing};
pub(crate) use pending::Pending;
pub(crate) use tracker::Tracker;
pub use tracker::{MAX_DEPENDENCIES, tracked, untracked};
