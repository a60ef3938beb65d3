//! The public conformance suite, on every store and every way of reaching one.

use std::any::Any;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use subcache::{Store, store_conformance};
use xtask::{Deployment, Server, Topology};

use crate::support::tls::{Certificates, open_directory};

type Setup = (Arc<dyn Store>, Box<dyn Any>);

fn at(url: &str, keep: impl Any) -> Setup {
    (backend_any::connect(url).unwrap(), Box::new(keep))
}

fn deployed(topology: Topology) -> Setup {
    let deployment = Deployment::start(topology, &[]).unwrap();
    at(&deployment.url.clone(), deployment)
}

/// Cases that run at the same time share their servers. On a busy machine, dozens of servers that
/// all shake hands with each other never settle.
fn with_tls(topology: Topology) -> Setup {
    type Servers = (Deployment, Certificates);
    static RUNNING: Mutex<Vec<(Topology, Weak<Servers>)>> = Mutex::new(Vec::new());
    let mut running = RUNNING.lock();
    let shared =
        running.iter().filter(|(kind, _)| *kind == topology).find_map(|(_, s)| s.upgrade());
    let servers = shared.unwrap_or_else(|| {
        let files = Certificates::new();
        let servers = Arc::new((files.redis(topology, &[]), files));
        running.push((topology, Arc::downgrade(&servers)));
        servers
    });
    let url = format!("{}?{}&replicas=0", servers.0.url, servers.1.query());
    at(&url, servers)
}

macro_rules! suites {
    ($($name:ident => $setup:expr,)*) => {$(
        mod $name {
            use super::*;
            store_conformance!(async { $setup });
        }
    )*};
}

suites! {
    memory => at("memory://", ()),
    redis => deployed(Topology::Redis),
    sentinel => deployed(Topology::Sentinel),
    cluster => deployed(Topology::ReplicatedCluster),
    memcached => deployed(Topology::Memcached(1)),
    memcached3 => deployed(Topology::Memcached(3)),
    redis_tls => with_tls(Topology::Redis),
    sentinel_tls => with_tls(Topology::Sentinel),
    cluster_tls => with_tls(Topology::Cluster),
    redis_acl_and_database => {
        let server = Server::redis(&[]).unwrap();
        server.command::<()>("ACL SETUSER app on >secret ~parse-stack:* +@all -@dangerous +info").unwrap();
        at(&format!("redis://app:secret@{}/3?protocol=resp3", server.address()), server)
    },
    redis_unix => {
        let server = Server::redis(&["--unixsocket", "socket"]).unwrap();
        at(&format!("redis+unix://{}/socket?db=1", server.directory().display()), server)
    },
    memcached_tls => {
        let files = Certificates::new();
        let server = files.memcached();
        at(&format!("memcached+tls://{}?{}", server.address(), files.query()), (server, files))
    },
    memcached_with_a_password => {
        let (server, directory) = crate::credentials::guarded_memcached("app:secret");
        at(&format!("memcached://app:secret@{}", server.address()), (server, directory))
    },
    memcached_unix => {
        let directory = open_directory();
        let socket = directory.path().join("socket");
        let server = Server::memcached_at(&socket).unwrap();
        at(&format!("memcached+unix://{}", socket.display()), (server, directory))
    },
}

/// The cases that neither list nor track keys, which a proxy cannot.
mod twemproxy {
    use super::*;
    store_conformance!(
        async { deployed(Topology::Twemproxy) };
        any_bytes_round_trip,
        any_key_is_distinct,
        results_follow_the_order_of_the_request,
        reads_come_last_where_promised,
        delete_says_whether_the_key_was_there,
        swap_needs_the_expected_head,
        one_of_many_racing_swaps_wins,
        keep_creates_but_never_replaces,
        keep_never_shortens_a_life,
        increment_never_creates,
        racing_increments_are_distinct,
        keys_live_their_ttl_and_then_expire,
        long_ttls_are_not_cut,
        a_dropped_call_leaves_no_reply_behind
    );
}
