//! A request's writes, in rounds. Each round sends the next command of every unfinished write.

use std::borrow::Cow;
use std::io;
use std::time::Duration;

use futures_util::future::try_join;
use keyspace_core::compact;
use subcache::Error;
use subcache::store::{Action, Outcome, Write, head};
use tokio::io::{AsyncBufRead, BufReader};

use crate::commands::{Command, Item, Reply, refused};
use crate::connection::{Connection, SAFE_TO_SEND, send};
use crate::expiry::{NEVER, expiry, seconds};
use crate::reads::{Gets, Values};

/// A compare-and-set takes two, and fails only because another writer's succeeded.
const MOST_ROUNDS: usize = 64;

pub(crate) type Outcomes = Vec<Result<Outcome, Error>>;

struct Progress<'a> {
    key: Cow<'a, str>,
    action: &'a Action,
    state: State,
}

enum State {
    Next(Command),
    Ended(Result<Outcome, Error>),
}

/// All rounds share one connection, so a CAS id cannot outlive the server that gave it.
///
/// The `gets` follow in each round that may be the last, and count if it was.
pub(crate) async fn run(
    connection: &mut Connection,
    writes: &[Write],
    gets: Option<&Gets<'_>>,
) -> io::Result<(Outcomes, Option<Values>)> {
    let mut writes: Vec<_> = writes.iter().map(Progress::new).collect();
    let mut values = None;
    for _ in 0..MOST_ROUNDS {
        if writes.iter().all(|write| write.next().is_none()) {
            break;
        }
        let gets = gets.filter(|_| !writes.iter().any(Progress::is_preparing));
        values = round(connection, &mut writes, gets).await?;
    }
    let outcome = |write: Progress| match write.state {
        State::Ended(outcome) => outcome,
        State::Next(_) => Err(refused("EXISTS to every compare-and-set; is it running with -C?")),
    };
    Ok((writes.into_iter().map(outcome).collect(), values))
}

async fn round(
    connection: &mut Connection,
    writes: &mut [Progress<'_>],
    gets: Option<&Gets<'_>>,
) -> io::Result<Option<Values>> {
    let mut pending: Vec<_> = writes.iter_mut().filter(|write| write.next().is_some()).collect();
    if let ([write], None) = (&mut pending[..], gets)
        && let Some(command) = write.next()
        && let Some(reply) = command.run_alone(&write.key, connection.driver()).await
    {
        write.advance(reply?);
        return Ok(None);
    }
    let mut text = Vec::with_capacity(256 * pending.len());
    for (command, key) in pending.iter().filter_map(|write| Some((write.next()?, &write.key))) {
        command.encode(key, &mut text)?;
    }
    text.extend_from_slice(gets.map_or(&[], Gets::text));
    let stream = connection.stream();
    if text.len() <= SAFE_TO_SEND {
        send(&mut *stream, &text).await?;
        return receive(stream, pending, gets).await;
    }
    let (replies, commands) = tokio::io::split(stream);
    Ok(try_join(send(commands, &text), receive(BufReader::new(replies), pending, gets)).await?.1)
}

async fn receive(
    mut replies: impl AsyncBufRead + Unpin,
    pending: Vec<&mut Progress<'_>>,
    gets: Option<&Gets<'_>>,
) -> io::Result<Option<Values>> {
    for write in pending {
        if let Some(command) = write.next() {
            let reply = command.receive(&mut replies).await?;
            write.advance(reply);
        }
    }
    match gets {
        Some(gets) => gets.receive(replies).await.map(Some),
        None => Ok(None),
    }
}

impl<'a> Progress<'a> {
    fn new(Write { key, action, .. }: &'a Write) -> Self {
        let state = match action {
            Action::Set { value, ttl } => State::Next(Command::Set(value.clone(), expiry(*ttl))),
            Action::Swap { expected, value: Some(value), ttl } if expected.is_empty() => {
                State::Next(Command::Add(value.clone(), expiry(*ttl)))
            }
            Action::Swap { .. } | Action::Keep { .. } | Action::Peek => {
                State::Next(Command::Inspect)
            }
            Action::Delete => State::Next(Command::Delete),
            Action::Increment => State::Next(Command::Increment),
            _ => State::Ended(Err(action.unsupported())),
        };
        Self { key: compact(key), action, state }
    }

    fn next(&self) -> Option<&Command> {
        if let State::Next(command) = &self.state { Some(command) } else { None }
    }

    /// Whether its next command is most likely not its last.
    fn is_preparing(&self) -> bool {
        matches!((self.action, self.next()), (Action::Swap { .. }, Some(Command::Inspect)))
    }

    fn advance(&mut self, reply: Reply) {
        let Some(command) = self.next() else { return };
        let ended = |outcome| State::Ended(Ok(outcome));
        self.state = match (self.action, command, reply) {
            (Action::Keep { ttl, .. }, _, Reply::Item(item)) => {
                match lives_long_enough(&item, *ttl) {
                    true => ended(Outcome::Value(item.value)),
                    // `touch` could land after another client's longer one, and shorten the life.
                    false => State::Next(Command::Cas(item.value, expiry(*ttl), item.cas)),
                }
            }
            (Action::Keep { initial, ttl }, Command::Inspect, Reply::Unmet) => {
                State::Next(Command::Add(initial.clone(), expiry(*ttl)))
            }
            // A full server can still say what the key holds.
            (Action::Keep { .. }, Command::Cas(value, ..), Reply::Done | Reply::Refused(_))
            | (Action::Keep { .. }, Command::Add(value, _), Reply::Done) => {
                ended(Outcome::Value(value.clone()))
            }
            (Action::Swap { expected, value, ttl }, _, Reply::Item(item)) => match value {
                _ if head(Some(&item.value)) != expected => ended(Outcome::Skipped),
                // Without CAS ids, memcached would delete whatever is there.
                _ if item.cas == 0 => State::Next(Command::Inspect),
                Some(value) => State::Next(Command::Cas(value.clone(), expiry(*ttl), item.cas)),
                None => State::Next(Command::DeleteIf(item.cas)),
            },
            (_, _, Reply::Item(Item { value, seconds_left: Some(left), .. })) => {
                ended(Outcome::Expiring(value, Duration::from_secs(left.saturating_sub(1))))
            }
            // Another writer came first, or the key that `add` found holds an empty value.
            (_, Command::Add(..) | Command::Cas(..) | Command::DeleteIf(_), Reply::Unmet) => {
                State::Next(Command::Inspect)
            }
            (_, _, Reply::Unmet | Reply::Item(_)) => ended(Outcome::Skipped),
            (_, _, Reply::Done) => ended(Outcome::Applied),
            (_, _, Reply::Number(number)) => ended(Outcome::Value(number)),
            (_, _, Reply::Refused(error)) => State::Ended(Err(error)),
        };
    }
}

fn lives_long_enough(item: &Item, ttl: Option<Duration>) -> bool {
    item.seconds_left
        .is_none_or(|left| expiry(ttl) != NEVER && ttl.is_some_and(|ttl| left >= seconds(ttl)))
}
