//! The commands that writes are made of. Every one has a reply.
//!
//! The driver waits for each reply before it sends the next command, and sends `set` and `delete`
//! with `noreply`, which hides a refusal. So it runs only some commands that are alone.

use std::io::{self, Write as _};

use memcache_async::ascii::Protocol;
use subcache::store::Bytes;
use subcache::{Error, ErrorKind};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt, AsyncWrite};

use crate::connection::read_line;
use crate::vetted::not_memcached;

/// The numbers are expiry times and CAS ids.
pub(crate) enum Command {
    Inspect,
    Set(Bytes, u32),
    Add(Bytes, u32),
    Cas(Bytes, u32, u64),
    Delete,
    DeleteIf(u64),
    Increment,
}

pub(crate) enum Reply {
    Item(Item),
    Number(Bytes),
    Done,
    /// The key is absent, or not as the command needs it.
    Unmet,
    Refused(Error),
}

/// A value with what `mg` says of it.
pub(crate) struct Item {
    pub(crate) value: Bytes,
    /// `None` if it never expires.
    pub(crate) seconds_left: Option<u64>,
    pub(crate) cas: u64,
}

pub(crate) fn refused(reason: &str) -> Error {
    Error::new(ErrorKind::Refused, format!("memcached answered {}", reason.trim_end()))
}

impl Command {
    pub(crate) fn encode(&self, key: &str, text: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::Inspect => write!(text, "mg {key} v t c\r\n"),
            Self::Set(value, expiry) => write!(text, "set {key} 0 {expiry} {}\r\n", value.len()),
            Self::Add(value, expiry) => write!(text, "add {key} 0 {expiry} {}\r\n", value.len()),
            Self::Cas(value, expiry, id) => {
                write!(text, "cas {key} 0 {expiry} {} {id}\r\n", value.len())
            }
            Self::Delete => write!(text, "delete {key}\r\n"),
            Self::DeleteIf(id) => write!(text, "md {key} C{id}\r\n"),
            Self::Increment => write!(text, "incr {key} 1\r\n"),
        }?;
        if let Self::Set(value, _) | Self::Add(value, _) | Self::Cas(value, ..) = self {
            text.extend_from_slice(value);
            text.extend_from_slice(b"\r\n");
        }
        Ok(())
    }

    /// An error spoils the connection.
    pub(crate) async fn receive(
        &self,
        mut replies: impl AsyncBufRead + Unpin,
    ) -> io::Result<Reply> {
        let line = read_line(&mut replies).await?;
        match (self, line.strip_prefix("VA ")) {
            (Self::Inspect, Some(header)) => Ok(Reply::Item(Item::read(header, replies).await?)),
            _ => self.reply(&line),
        }
    }

    /// `None` if the driver lacks the command, and nothing was sent.
    pub(crate) async fn run_alone(
        &self,
        key: &str,
        mut driver: Protocol<impl AsyncRead + AsyncWrite + Unpin>,
    ) -> Option<io::Result<Reply>> {
        let reply = match self {
            Self::Cas(value, expiry, id) => {
                let swapped = driver.cas(key, value, *id, *expiry).await;
                swapped.map(|is_done| if is_done { Reply::Done } else { Reply::Unmet })
            }
            Self::Increment => {
                driver.increment(key, 1).await.map(|next| Reply::Number(next.to_string().into()))
            }
            _ => return None,
        };
        Some(reply.or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Ok(Reply::Unmet),
            io::ErrorKind::Other => self.reply(error.to_string().trim_end()),
            _ => Err(error),
        }))
    }

    fn reply(&self, line: &str) -> io::Result<Reply> {
        Ok(match (self, line) {
            (Self::Set(..) | Self::Add(..) | Self::Cas(..), "STORED")
            | (Self::Delete, "DELETED")
            | (Self::DeleteIf(_), "HD" | "OK") => Reply::Done,
            (Self::Inspect, "EN")
            | (Self::Add(..), "NOT_STORED")
            | (Self::Cas(..), "EXISTS")
            | (Self::Cas(..) | Self::Delete | Self::Increment, "NOT_FOUND")
            | (Self::DeleteIf(_), "EX" | "NF") => Reply::Unmet,
            (Self::Increment, _) if line.contains("non-numeric") => Reply::Unmet,
            (Self::Increment, _) if line.parse::<u64>().is_ok() => {
                Reply::Number(line.to_owned().into())
            }
            (Self::Inspect, "ERROR") => {
                return Err(io::Error::other("it lacks the meta commands of 1.6"));
            }
            _ if is_refusal(line) => Reply::Refused(refused(line)),
            _ => return Err(io::Error::other(line)),
        })
    }
}

/// These leave the connection in step: the server has swallowed the data. Any other
/// `SERVER_ERROR` may be a proxy's, for a write that ran.
fn is_refusal(line: &str) -> bool {
    let text = line.to_ascii_lowercase();
    ["server_error object too large", "server_error out of memory"]
        .iter()
        .any(|refusal| text.starts_with(refusal))
}

impl Item {
    async fn read(header: &str, mut replies: impl AsyncRead + Unpin) -> io::Result<Self> {
        let mut words = header.split(' ');
        let length: usize = words.next().and_then(|n| n.parse().ok()).ok_or_else(not_memcached)?;
        let flag = |name| words.clone().find_map(|word| word.strip_prefix(name)?.parse().ok());
        let (seconds_left, cas) = (flag('t'), flag('c').ok_or_else(not_memcached)?);
        let mut value = vec![0; length + 2];
        replies.read_exact(&mut value).await?;
        value.truncate(length);
        Ok(Self { value: value.into(), seconds_left, cas })
    }
}
