//! Real servers on loopback, for the tests, the chaos run and the benchmark.

mod servers;

pub use servers::{Deployment, Port, Program, Server, Topology, wait_until};
