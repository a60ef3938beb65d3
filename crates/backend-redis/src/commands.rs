//! A request as Redis commands, and their replies as a response.

use std::time::Duration;

use redis::{Cmd, Value};
use smallvec::SmallVec;
use subcache::store::{Action, Bytes, HEAD_BYTES, Outcome, Request, Response, Write};
use subcache::{Error, ErrorKind};

use crate::error::{from_server, is_wrong_type, unexpected_reply};
use crate::replicas::doubt;

// The scripts spell this number out.
const _: () = assert!(HEAD_BYTES == 32);

/// Redis refuses a deadline that overflows, and Lua compares TTLs as doubles.
const LONGEST_TTL_MILLIS: u128 = 1 << 50;

/// In the order in which they are sent, unless the reads are to come last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verb {
    Read,
    Set,
    Delete,
    ReplicatedDelete,
    Swap,
    DurableSwap,
    Release,
    Keep,
    Increment,
    Peek,
}

impl Verb {
    fn of(action: &Action, is_durable: bool, awaits_replicas: bool) -> Option<Self> {
        Some(match action {
            Action::Set { .. } => Self::Set,
            Action::Delete if awaits_replicas => Self::ReplicatedDelete,
            Action::Delete => Self::Delete,
            Action::Swap { value: Some(_), .. } if is_durable => Self::DurableSwap,
            Action::Swap { value: Some(_), .. } => Self::Swap,
            Action::Swap { value: None, .. } => Self::Release,
            Action::Keep { .. } => Self::Keep,
            Action::Increment => Self::Increment,
            Action::Peek => Self::Peek,
            _ => return None,
        })
    }

    /// Sent whole each time, which needs no state on the server. Redis caches the compiled form.
    fn script(self) -> Option<&'static str> {
        Some(match self {
            Self::Read | Self::Set | Self::Delete => return None,
            Self::ReplicatedDelete => include_str!("scripts/replicated_delete.lua"),
            Self::Swap => include_str!("scripts/swap.lua"),
            Self::DurableSwap => include_str!("scripts/durable_swap.lua"),
            Self::Release => include_str!("scripts/release.lua"),
            Self::Keep => include_str!("scripts/keep.lua"),
            Self::Increment => include_str!("scripts/increment.lua"),
            Self::Peek => include_str!("scripts/peek.lua"),
        })
    }

    fn takes_many_keys(self) -> bool {
        !matches!(self, Self::Set | Self::Delete)
    }
}

/// One command, for some of a request's reads or writes.
pub(crate) struct Step {
    verb: Verb,
    #[cfg(feature = "cluster")]
    pub(crate) slot: u16,
    items: SmallVec<[u32; 8]>,
    /// It follows an `ASK` redirect.
    pub(crate) is_asking: bool,
    /// It reads keys whose next change is to be reported.
    pub(crate) is_tracked: bool,
}

/// The fewest commands for a request, where one command takes keys of one `slot` only.
pub(crate) fn plan(
    request: &Request,
    awaits_replicas: bool,
    slot: impl Fn(&str) -> u16,
) -> Vec<Step> {
    let reads = request.reads.iter().zip(0..).map(|(key, item)| (Verb::Read, slot(key), item));
    let writes = request.writes.iter().zip(0..).filter_map(|(write, item)| {
        Some((Verb::of(&write.action, request.durable, awaits_replicas)?, slot(&write.key), item))
    });
    let mut items: Vec<(Verb, u16, u32)> = reads.chain(writes).collect();
    items.sort_unstable();
    if request.reads_last {
        items.rotate_left(request.reads.len());
    }
    items
        .chunk_by(|a, b| (a.0, a.1) == (b.0, b.1) && a.0.takes_many_keys())
        .map(|group| Step::new(group[0].0, group[0].1, group.iter().map(|(_, _, item)| *item)))
        .collect()
}

/// The same for a barrier, whose tracked reads need commands of their own.
pub(crate) fn plan_barrier(request: &Request, slot: impl Fn(&str) -> u16) -> SmallVec<[Step; 2]> {
    let mut items: SmallVec<[(bool, u16, u32); 8]> =
        request.reads.iter().zip(0..).map(|(key, item)| (false, slot(key), item)).collect();
    request.tracked.iter().flatten().for_each(|read| items[*read as usize].0 = true);
    items.sort_unstable();
    let step = |group: &[(bool, u16, u32)]| Step {
        is_tracked: group[0].0,
        ..Step::new(Verb::Read, group[0].1, group.iter().map(|(_, _, item)| *item))
    };
    let mut steps: SmallVec<[_; 2]> =
        items.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).map(step).collect();
    // The first read comes no later than any that is tracked.
    if let Some(first) = steps.iter().position(|step| step.items[0] == 0) {
        steps.swap(0, first);
    }
    steps
}

/// A response that no reply has filled in yet.
pub(crate) fn blank_response(request: &Request) -> Response {
    let blank = |write: &Write| match Verb::of(&write.action, false, false) {
        Some(_) => Ok(Outcome::Skipped),
        None => Err(write.action.unsupported()),
    };
    Response::new(vec![None; request.reads.len()], request.writes.iter().map(blank).collect())
}

/// Rounded up, with 0 for no TTL.
fn millis(ttl: Option<Duration>) -> u64 {
    ttl.map_or(0, |ttl| ttl.as_nanos().div_ceil(1_000_000).clamp(1, LONGEST_TTL_MILLIS) as u64)
}

impl Step {
    fn new(verb: Verb, _slot: u16, items: impl Iterator<Item = u32>) -> Self {
        Self {
            verb,
            #[cfg(feature = "cluster")]
            slot: _slot,
            items: items.collect(),
            is_asking: false,
            is_tracked: false,
        }
    }

    fn items(&self) -> impl Iterator<Item = usize> {
        self.items.iter().map(|item| *item as usize)
    }

    fn is_lone_read(&self) -> bool {
        self.verb == Verb::Read && self.items.len() == 1
    }

    pub(crate) fn command(&self, request: &Request) -> Cmd {
        let count = self.items.len();
        if self.verb == Verb::Read {
            let bytes = request.reads.bytes() * count / request.reads.len();
            let mut command = Cmd::with_capacity(1 + count, bytes + 32);
            // On a cluster most reads are alone in their slot, and `GET` has the cheaper reply.
            command.arg(if self.is_lone_read() { "GET" } else { "MGET" });
            self.items().for_each(|read| _ = command.arg(&request.reads[read]));
            return command;
        }
        let writes = || self.items().map(|write| &request.writes[write]);
        let script = self.verb.script();
        let mut command =
            Cmd::with_capacity(4 + 4 * count, script.map_or(0, str::len) + 448 * count);
        match script {
            Some(script) => command.arg("EVAL").arg(script).arg(count),
            None => command.arg(if self.verb == Verb::Set { "SET" } else { "UNLINK" }),
        };
        writes().for_each(|write| _ = command.arg(&write.key));
        for write in writes() {
            match &write.action {
                Action::Set { value, ttl: None } => command.arg(&**value),
                Action::Set { value, ttl } => command.arg(&**value).arg("PX").arg(millis(*ttl)),
                Action::Swap { expected, value: None, .. } => command.arg(&**expected),
                Action::Swap { expected, value: Some(value), ttl } => {
                    command.arg(&**expected).arg(&**value).arg(millis(*ttl))
                }
                Action::Keep { initial, ttl } => command.arg(&**initial).arg(millis(*ttl)),
                _ => continue,
            };
        }
        command
    }

    /// Files the command's reply. An error is one that fails the whole request.
    pub(crate) fn absorb(
        &self,
        reply: Value,
        is_replicated: &Result<bool, Error>,
        request: &Request,
        response: &mut Response,
    ) -> Result<(), Error> {
        let mut file = |write: usize, outcome: Result<Outcome, Error>| match outcome {
            Err(error) if error.kind() != ErrorKind::Refused => Err(error),
            outcome => {
                response.outcomes[write] = outcome;
                if let Err(error) = is_replicated {
                    doubt(&request.writes[write], &mut response.outcomes[write], error);
                }
                Ok(())
            }
        };
        match reply {
            Value::BulkString(value) if self.is_lone_read() => {
                response.values[self.items[0] as usize] = Some(value.into());
                Ok(())
            }
            Value::Nil if self.is_lone_read() => Ok(()),
            Value::ServerError(error) if self.is_lone_read() && is_wrong_type(&error) => Ok(()),
            Value::ServerError(error) if self.verb == Verb::Read => Err(from_server(&error)),
            Value::ServerError(error) => {
                self.items().try_for_each(|write| file(write, Err(from_server(&error))))
            }
            reply if !self.verb.takes_many_keys() => file(self.items[0] as usize, outcome(reply)),
            Value::Array(replies) if replies.len() != self.items.len() => Err(unexpected_reply()),
            Value::Array(replies) if self.verb == Verb::Read => {
                for (read, reply) in self.items().zip(replies) {
                    match reply {
                        Value::BulkString(value) => {
                            response.values[read] = Some(Bytes::from(value))
                        }
                        Value::Nil => {}
                        Value::ServerError(error) => return Err(from_server(&error)),
                        _ => return Err(unexpected_reply()),
                    }
                }
                Ok(())
            }
            Value::Array(replies) => {
                self.items().zip(replies).try_for_each(|(write, reply)| file(write, outcome(reply)))
            }
            _ => Err(unexpected_reply()),
        }
    }

    /// One step for each key, for when they may be on different servers.
    pub(crate) fn split(self, is_asking: bool) -> impl Iterator<Item = Self> {
        (0..self.items.len()).map(move |at| Self {
            items: self.items[at..=at].into(),
            is_asking,
            ..self
        })
    }

    #[cfg(feature = "cluster")]
    pub(crate) fn has_one_key(&self) -> bool {
        self.items.len() == 1
    }
}

fn outcome(reply: Value) -> Result<Outcome, Error> {
    match reply {
        Value::Okay | Value::Int(1) => Ok(Outcome::Applied),
        Value::Int(0) => Ok(Outcome::Skipped),
        Value::BulkString(value) => Ok(Outcome::Value(value.into())),
        Value::ServerError(error) => Err(from_server(&error)),
        Value::Array(pair) => match <[Value; 2]>::try_from(pair) {
            Ok([Value::BulkString(value), Value::Int(left)]) => {
                Ok(Outcome::Expiring(value.into(), Duration::from_millis(left.unsigned_abs())))
            }
            _ => Err(unexpected_reply()),
        },
        _ => Err(unexpected_reply()),
    }
}
