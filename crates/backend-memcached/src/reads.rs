//! Reading many keys in one round trip. The driver would put them all on one line.

use std::borrow::Cow;
use std::io;
use std::ops::Range;

use futures_util::future::try_join;
use subcache::store::Bytes;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::connection::{Connection, SAFE_TO_SEND, send};
use crate::vetted::not_memcached;

/// Some services refuse a line of more than 16 KB.
const LONGEST_LINE: usize = 16_000;

pub(crate) type Values = Vec<Option<Bytes>>;

/// `get` commands for some keys.
pub(crate) struct Gets<'a> {
    keys: Vec<Cow<'a, str>>,
    text: Vec<u8>,
    /// The keys of each command.
    lines: Vec<Range<usize>>,
}

impl<'a> Gets<'a> {
    pub(crate) fn new(keys: Vec<Cow<'a, str>>) -> Self {
        let mut text = Vec::with_capacity(keys.iter().map(|key| key.len() + 2).sum::<usize>() + 8);
        let (mut lines, mut next) = (Vec::new(), 0);
        while next < keys.len() {
            let (first, limit) = (next, text.len() + LONGEST_LINE);
            text.extend_from_slice(b"get");
            while let Some(key) = keys.get(next).filter(|key| text.len() + key.len() + 3 <= limit) {
                text.push(b' ');
                text.extend_from_slice(key.as_bytes());
                next += 1;
            }
            text.extend_from_slice(b"\r\n");
            lines.push(first..next);
        }
        Self { keys, text, lines }
    }

    /// The commands, whose replies [`receive`](Self::receive) reads.
    pub(crate) fn text(&self) -> &[u8] {
        &self.text
    }

    pub(crate) async fn run(&self, connection: &mut Connection) -> io::Result<Values> {
        let stream = connection.stream();
        if self.text.len() <= SAFE_TO_SEND {
            send(&mut *stream, &self.text).await?;
            return self.receive(stream).await;
        }
        let (replies, commands) = tokio::io::split(stream);
        Ok(try_join(send(commands, &self.text), self.receive(BufReader::new(replies))).await?.1)
    }

    pub(crate) async fn receive(
        &self,
        mut replies: impl AsyncBufRead + Unpin,
    ) -> io::Result<Values> {
        let (mut values, mut line) = (vec![None; self.keys.len()], Vec::new());
        for asked in &self.lines {
            let mut next = asked.start;
            loop {
                line.clear();
                replies.read_until(b'\n', &mut line).await?;
                if line == b"END\r\n" {
                    break;
                }
                let (key, length) = header(&line)?;
                // memcached keeps the order, but a proxy need not.
                let is_it = |at: &usize| self.keys[*at].as_bytes() == key && values[*at].is_none();
                let at = (next..asked.end).chain(asked.start..next).find(is_it);
                let (at, mut value) = (at.ok_or_else(not_memcached)?, vec![0; length]);
                replies.read_exact(&mut value).await?;
                replies.read_exact(&mut [0; 2]).await?;
                values[at] = Some(value.into());
                next = at + 1;
            }
        }
        Ok(values)
    }
}

/// The key and the length in `VALUE <key> <flags> <length>`.
fn header(line: &[u8]) -> io::Result<(&[u8], usize)> {
    if !line.ends_with(b"\n") {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let line = line.trim_ascii_end();
    let Some(rest) = line.strip_prefix(b"VALUE ") else {
        return Err(io::Error::other(line.escape_ascii().to_string()));
    };
    let (key, rest) = rest.split_at(memchr::memchr(b' ', rest).ok_or_else(not_memcached)?);
    let length = rest.split(|byte| *byte == b' ').nth(2);
    let length = length.and_then(|digits| std::str::from_utf8(digits).ok()?.parse().ok());
    Ok((key, length.ok_or_else(not_memcached)?))
}
