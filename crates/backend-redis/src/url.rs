//! Store URLs. Each host's part is parsed by the driver; no error repeats the URL.

use std::collections::HashMap;

use redis::{Client, ConnectionInfo, IntoConnectionInfo};
use subcache::store::split_hosts;
use subcache::{Error, ErrorKind};
use url::Url;

use crate::error::invalid;
use crate::{RedisStore, ReplicaAck};

const OPTIONS: [&str; 7] =
    ["ca", "cert", "key", "protocol", "replicas", "sentinel_user", "sentinel_pass"];
const UNIX_OPTIONS: [&str; 5] = ["db", "user", "pass", "protocol", "replicas"];

type Query = HashMap<String, String>;

fn malformed(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::caused_by(ErrorKind::InvalidInput, "the Redis URL is malformed", cause)
}

#[cfg(not(all(feature = "cluster", feature = "sentinel", feature = "tls")))]
fn disabled(feature: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("this URL needs the `{feature}` feature"))
}

pub(crate) fn parse(url: &str) -> Result<RedisStore, Error> {
    let (scheme, rest) =
        url.split_once("://").ok_or_else(|| malformed("it lacks a `scheme://`"))?;
    let scheme = scheme.to_ascii_lowercase();
    let (base, topology) = match scheme.split_once('+') {
        None if scheme == "unix" => ("redis", "unix"),
        parts => parts.unwrap_or((&scheme, "")),
    };
    if !["redis", "rediss", "valkey", "valkeys"].contains(&base) {
        return Err(malformed("its scheme is not redis, rediss, valkey or valkeys"));
    }
    #[cfg(not(feature = "tls"))]
    if matches!(base, "rediss" | "valkeys") {
        return Err(disabled("tls"));
    }
    let (urls, options) = match (base, topology) {
        ("redis" | "valkey", "unix") => (vec![format!("unix://{rest}")], &UNIX_OPTIONS[..]),
        _ => (split_hosts(&format!("{base}://{rest}"))?, &OPTIONS[..]),
    };
    let urls = urls.iter().map(|url| Url::parse(url).map_err(malformed));
    let urls: Vec<Url> = urls.collect::<Result<_, _>>()?;
    let query: Query = urls[0].query_pairs().into_owned().collect();
    if query.keys().any(|name| !options.contains(&name.as_str())) || urls[0].fragment().is_some() {
        return Err(malformed(format!("its only options are {}", options.join(", "))));
    }

    let store = match (topology, &urls[..]) {
        ("", [url]) => RedisStore::single(client(info(url)?, &query)?),
        ("unix", [url]) if url.scheme() == "unix" => {
            RedisStore::single(client(info(url)?, &query)?)
        }
        ("", _) => {
            return Err(malformed("several hosts need redis+cluster:// or redis+sentinel://"));
        }
        ("cluster", _) => cluster(&urls, &query)?,
        ("sentinel", _) => sentinel(&urls, &query)?,
        _ => return Err(malformed("its scheme may end only in +unix, +cluster or +sentinel")),
    };
    Ok(match query.get("replicas").map(String::as_str) {
        None => store,
        Some("auto") => store.replica_ack(ReplicaAck::IfConnected),
        Some("0") => store.replica_ack(ReplicaAck::Off),
        Some(count) => store.replica_ack(ReplicaAck::Require(
            count.parse().map_err(|_| malformed("`replicas` must be `auto` or a number"))?,
        )),
    })
}

fn info(url: &Url) -> Result<ConnectionInfo, Error> {
    url.clone().into_connection_info().map_err(malformed)
}

fn client(info: ConnectionInfo, query: &Query) -> Result<Client, Error> {
    if !["ca", "cert", "key"].iter().any(|file| query.contains_key(*file)) {
        return Client::open(info).map_err(malformed);
    }
    match info.addr() {
        #[cfg(feature = "tls")]
        redis::ConnectionAddr::TcpTls { .. } => client_with_certificates(info, query),
        _ => Err(invalid("`ca`, `cert` and `key` need a rediss:// URL")),
    }
}

#[cfg(feature = "tls")]
fn client_with_certificates(info: ConnectionInfo, query: &Query) -> Result<Client, Error> {
    let read = |option: &str| {
        let contents = query.get(option).map(std::fs::read).transpose();
        contents.map_err(|cause| {
            Error::caused_by(
                ErrorKind::InvalidInput,
                format!("cannot read the `{option}` file"),
                cause,
            )
        })
    };
    let client_tls = match (read("cert")?, read("key")?) {
        (Some(client_cert), Some(client_key)) => {
            Some(redis::ClientTlsConfig { client_cert, client_key })
        }
        (None, None) => None,
        _ => return Err(invalid("`cert` and `key` go together")),
    };
    Client::build_with_tls(info, redis::TlsCertificates { client_tls, root_cert: read("ca")? })
        .map_err(|cause| {
            Error::caused_by(ErrorKind::InvalidInput, "a TLS file is not usable", cause)
        })
}

#[cfg(feature = "cluster")]
fn cluster(urls: &[Url], query: &Query) -> Result<RedisStore, Error> {
    if info(&urls[0])?.redis_settings().db() != 0 {
        return Err(malformed("a cluster has only database 0"));
    }
    let seeds = urls.iter().map(|url| client(info(url)?, query));
    Ok(RedisStore::cluster(seeds.collect::<Result<_, _>>()?))
}

#[cfg(not(feature = "cluster"))]
fn cluster(_: &[Url], _: &Query) -> Result<RedisStore, Error> {
    Err(disabled("cluster"))
}

/// The URL's credentials and database are the primary's; its hosts are the sentinels.
#[cfg(feature = "sentinel")]
fn sentinel(urls: &[Url], query: &Query) -> Result<RedisStore, Error> {
    let path = urls[0].path().trim_matches('/');
    let (service, database) = path.split_once('/').unwrap_or((path, ""));
    if service.is_empty() {
        return Err(malformed("its path must name the service, as in /mymaster"));
    }
    let mut settings = redis::RedisConnectionInfo::default();
    if let Some(user) = query.get("sentinel_user") {
        settings = settings.set_username(user);
    }
    if let Some(password) = query.get("sentinel_pass") {
        settings = settings.set_password(password);
    }
    let with_database = |url: &Url| {
        let mut url = url.clone();
        url.set_path(database);
        // It fails only without a host, which `info` reports.
        let _ = url.set_port(url.port().or(Some(26379)));
        info(&url)
    };
    let sentinels = urls
        .iter()
        .map(|url| client(with_database(url)?.set_redis_settings(settings.clone()), query));
    Ok(RedisStore::sentinel(
        sentinels.collect::<Result<_, _>>()?,
        &percent_encoding::percent_decode_str(service).decode_utf8_lossy(),
        client(with_database(&urls[0])?, query)?,
    ))
}

#[cfg(not(feature = "sentinel"))]
fn sentinel(_: &[Url], _: &Query) -> Result<RedisStore, Error> {
    Err(disabled("sentinel"))
}
