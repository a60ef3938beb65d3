//! Tests that cross crates. Each starts the real servers that it needs, and stops them.
#![cfg(test)]

mod backlog;
mod conformance;
mod credentials;
mod dependencies;
mod example;
mod failovers;
mod faults;
mod format;
mod generations;
mod holds;
mod http;
mod idle;
mod inputs;
mod loading;
mod memcached;
mod near;
mod observability;
mod options;
mod outages;
mod proxies;
mod redis;
mod redis_ha;
mod resharding;
mod restarts;
mod rollbacks;
mod scopes;
mod server_lists;
mod sick_nodes;
mod slow_lists;
mod sources;
mod support;
mod tls;
mod tracking;
mod urls;
mod values;
