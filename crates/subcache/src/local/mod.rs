//! Copies in the process, and what keeps them valid.

mod collector;
mod copies;
mod copy;
mod memory;
mod proof;
mod shelf;

pub(crate) use copies::{Candidate, Copies, NearOptions, Tier, Unconfirmed};
pub(crate) use memory::LocalMemory;
