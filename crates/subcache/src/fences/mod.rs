//! Fences: the counters in the store that entries are stamped with, and what keeps them true.

mod backlog;
mod counters;
mod epoch;
mod history;
mod hold;
mod hold_keys;
mod id;
pub(crate) mod invalidate;
mod marker;
mod read_leases;
mod servers;
mod watches;

pub(crate) use backlog::Invalidation;
pub(crate) use counters::{FenceSettings, FenceTtl, Fences};
pub(crate) use epoch::Epoch;
pub(crate) use hold::PlacedHold;
pub(crate) use id::{FenceId, FenceKind};
pub(crate) use watches::{Observation, Ticket, Watch, WatchId, Watches};
