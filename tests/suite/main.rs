//! Tests that cross crates. Each starts the real servers that it needs, and stops them.
#![cfg(test)]

mod conformance;
mod example;
mod faults;
mod format;
mod generations;
mod http;
mod inputs;
mod loading;
mod memcached;
mod near;
mod observability;
mod options;
mod outages;
mod redis;
mod redis_ha;
mod scopes;
mod support;
mod urls;
