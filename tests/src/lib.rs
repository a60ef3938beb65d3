//! A random workload and a checker of the promises, run over simulated and real stores.

mod checker;
#[cfg(doctest)]
mod manual;
mod model;
mod operation;
pub mod simulation;
mod workload;

pub use checker::{Checker, Tally, Violation};
pub use model::Slot;
pub use workload::Process;
