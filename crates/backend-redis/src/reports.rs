//! Whether a connection hears of every change to the keys that it has tracked.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, Pipeline, Value};
use subcache::store::Tracking;
use subcache::{Error, ErrorKind};
use tokio::time::Instant;

use crate::error::{from_server, is_not_serving, unexpected_reply};

/// A longer map of slots costs each barrier more than copies save.
const MOST_NODES_LISTED: usize = 48;
/// A slot could leave and return unseen in a longer gap between looks at the map.
const LONGEST_GAP: Duration = Duration::from_secs(2);

/// Why a server keeps no track, for as long as nobody changes it.
pub(crate) fn untracked(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, reason.into())
}

pub(crate) fn may_be_a_proxy() -> Error {
    untracked("the server may be a proxy, or does not allow INFO and EVAL")
}

/// Has the next command's keys tracked.
pub(crate) fn track_next() -> Cmd {
    redis::cmd("CLIENT").arg("CACHING").arg("YES").take()
}

pub(crate) fn accepted(reply: Value) -> Result<Value, Error> {
    match reply {
        Value::ServerError(error) if is_not_serving(&error) => Err(from_server(&error)),
        Value::ServerError(error) => Err(untracked(from_server(&error).to_string())),
        reply => Ok(reply),
    }
}

pub(crate) enum Reports {
    Server(Tracking),
    /// When a slot leaves a node, Redis 7.0 drops its keys without a push, and the atomic migration
    /// of Redis 8 pushes them late. The cluster's epoch need not move either. So a stream lasts
    /// only while the slots keep their owners.
    ClusterNode(Mutex<Option<Sighting>>),
}

pub(crate) struct Sighting {
    owners: u64,
    tracking: Tracking,
    last_seen: Instant,
}

impl Reports {
    pub(crate) fn setup() -> Pipeline {
        let mut setup = redis::pipe();
        setup.cmd("HELLO").cmd("CLIENT").arg("TRACKING").arg("ON").arg("OPTIN");
        // The ping uses up the command before it, which is only tried.
        setup.add_command(track_next()).cmd("PING");
        setup
    }

    /// From the replies to [`setup`](Self::setup).
    pub(crate) fn of(replies: Vec<Value>) -> Result<Self, Error> {
        let mut replies = replies.into_iter().map(accepted);
        let hello = replies.next().ok_or_else(unexpected_reply)??;
        let facts = HashMap::<String, Value>::from_redis_value(hello).unwrap_or_default();
        let fact = |name| facts.get(name).and_then(|v| String::from_redis_value_ref(v).ok());
        // Other servers call themselves Redis too. Dragonfly and Garnet add a version of their
        // own, and KeyDB and Kvrocks claim an old one.
        let major = fact("version").and_then(|text| text.split('.').next()?.parse::<u32>().ok());
        if !matches!(fact("server").as_deref(), Some("redis" | "valkey"))
            || major.is_none_or(|major| major < 7)
            || facts.keys().any(|name| name.ends_with("_version"))
        {
            return Err(untracked("the server is neither Valkey nor Redis 7.0 or later"));
        }
        if facts.get("proto") != Some(&Value::Int(3)) {
            return Err(untracked("the server does not speak RESP3"));
        }
        replies.try_for_each(|reply| reply.map(drop))?;
        Ok(match fact("mode").as_deref() {
            Some("cluster") => Self::ClusterNode(Mutex::default()),
            _ => Self::Server(Tracking::unique()),
        })
    }

    /// What must come before the reads of each barrier.
    pub(crate) fn question(&self) -> Option<Cmd> {
        matches!(self, Self::ClusterNode(_)).then(|| redis::cmd("CLUSTER").arg("SLOTS").take())
    }

    /// The stream that a barrier belongs to, given the reply to its [`question`](Self::question).
    pub(crate) fn tracking(&self, reply: Option<&Value>) -> Result<Tracking, Error> {
        let sighting = match self {
            Self::Server(tracking) => return Ok(*tracking),
            Self::ClusterNode(sighting) => sighting,
        };
        let owners = owners(reply.ok_or_else(unexpected_reply)?);
        let (mut sighting, now) = (sighting.lock(), Instant::now());
        let last = sighting.take().filter(|last| now < last.last_seen + LONGEST_GAP);
        let owners = owners?;
        let same = last.filter(|last| last.owners == owners);
        let tracking = same.map_or_else(Tracking::unique, |last| last.tracking);
        *sighting = Some(Sighting { owners, tracking, last_seen: now });
        Ok(tracking)
    }
}

/// A hash of who owns which slots, from the reply to `CLUSTER SLOTS`.
fn owners(reply: &Value) -> Result<u64, Error> {
    let (mut hasher, mut listed) = (DefaultHasher::new(), 0);
    for range in reply.as_sequence().ok_or_else(unexpected_reply)? {
        let Some([Value::Int(first), Value::Int(last), nodes @ ..]) = range.as_sequence() else {
            return Err(unexpected_reply());
        };
        let Some([_, _, Value::BulkString(id), ..]) = nodes.first().and_then(Value::as_sequence)
        else {
            return Err(unexpected_reply());
        };
        (first, last, id).hash(&mut hasher);
        listed += nodes.len();
    }
    match listed {
        ..=MOST_NODES_LISTED => Ok(hasher.finish()),
        _ => Err(untracked(format!(
            "CLUSTER SLOTS lists a node more than {MOST_NODES_LISTED} times, which is too much \
             to check with each read"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tracks(facts: &str) -> bool {
        let text = |word: &str| Value::BulkString(word.into());
        let facts = facts.split(' ').filter_map(|fact| fact.split_once('='));
        let facts = facts.map(|(name, value)| (text(name), text(value)));
        let hello = Value::Map(facts.chain([(text("proto"), Value::Int(3))]).collect());
        Reports::of(vec![hello, Value::Okay, Value::Okay, Value::Okay]).is_ok()
    }

    #[test]
    fn only_servers_whose_ordering_is_known_track() {
        assert!(tracks("server=redis version=7.0.0") && tracks("server=redis version=10.2.1"));
        assert!(tracks("server=valkey version=9.1.0 availability_zone=a"));
        for other in [
            "server=redis version=6.3.4",
            "server=redis version=7.4.0 dragonfly_version=df-v1.30.0",
            "server=redis version=7.4.3 garnet_version=1.0.80",
            "server=redis version=df-dev",
            "server=other version=8.0.0",
        ] {
            assert!(!tracks(other), "{other}");
        }
    }
}
