//! A random workload and a checker of the promises, run over simulated and real stores.

pub mod chaos;
mod checker;
#[cfg(doctest)]
mod manual;
mod model;
pub mod simulation;
mod workload;

pub use checker::Tally;
