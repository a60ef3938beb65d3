//! One connection: the driver's commands, and the few that it lacks.
//!
//! Whoever uses a connection owns it, and returns it to the pool only after a whole exchange. So
//! a call that fails or is cancelled closes it, with any reply that was still to come.

use std::collections::HashMap;
use std::io;

use futures_util::FutureExt;
use memcache_async::ascii::Protocol;
use subcache::store::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufStream};

use crate::address::{Address, Io};
use crate::vetted::{Vetted, not_memcached};

const BUFFER_BYTES: usize = 32 << 10;

type Stream = BufReader<Vetted<BufStream<Box<dyn Io>>>>;

/// The outer buffer serves this module's own commands, and is empty between exchanges.
pub(crate) struct Connection(Stream);

/// A value with what `mg` says of it.
pub(crate) struct Item {
    pub(crate) value: Bytes,
    /// `None` if it never expires.
    pub(crate) seconds_left: Option<u64>,
    pub(crate) cas: u64,
}

impl Connection {
    pub(crate) async fn open(address: &Address) -> io::Result<Self> {
        let stream = BufStream::with_capacity(BUFFER_BYTES, BUFFER_BYTES, address.connect().await?);
        Ok(Self(BufReader::with_capacity(1024, Vetted::new(stream))))
    }

    /// An idle connection has nothing to read unless the server has closed it.
    pub(crate) fn is_idle(&mut self) -> bool {
        tokio::task::coop::unconstrained(self.0.fill_buf()).now_or_never().is_none()
    }

    pub(crate) fn driver(&mut self) -> Protocol<impl Io> {
        Protocol::new(self.0.get_mut())
    }

    /// Buffers a command line, and its data if it has any.
    pub(crate) async fn queue(&mut self, line: &str, data: Option<&[u8]>) -> io::Result<()> {
        for part in [line.as_bytes()].into_iter().chain(data) {
            self.0.write_all(part).await?;
            self.0.write_all(b"\r\n").await?;
        }
        Ok(())
    }

    /// Sends what is queued, and reads one line without its end.
    pub(crate) async fn line(&mut self) -> io::Result<String> {
        self.0.flush().await?;
        let mut line = String::new();
        self.0.read_line(&mut line).await?;
        if !line.ends_with('\n') {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        line.truncate(line.trim_end().len());
        Ok(line)
    }

    /// Queues the command whose reply [`item`](Self::item) reads.
    pub(crate) async fn queue_inspect(&mut self, key: &str) -> io::Result<()> {
        self.queue(&format!("mg {key} v t c"), None).await
    }

    pub(crate) async fn item(&mut self) -> io::Result<Option<Item>> {
        let line = self.line().await?;
        let mut words = line.split(' ');
        match words.next() {
            Some("EN") => return Ok(None),
            Some("VA") => {}
            Some("ERROR") => return Err(io::Error::other("it lacks the meta commands of 1.6")),
            _ => return Err(io::Error::other(line)),
        }
        let length: usize = words.next().and_then(|n| n.parse().ok()).ok_or_else(not_memcached)?;
        let flag = |name| words.clone().find_map(|word| word.strip_prefix(name)?.parse().ok());
        let (seconds_left, cas) = (flag('t'), flag('c').ok_or_else(not_memcached)?);
        let mut value = vec![0; length + 2];
        self.0.read_exact(&mut value).await?;
        value.truncate(length);
        Ok(Some(Item { value: value.into(), seconds_left, cas }))
    }

    pub(crate) async fn inspect(&mut self, key: &str) -> io::Result<Option<Item>> {
        self.queue_inspect(key).await?;
        self.item().await
    }

    /// Deletes a key if it is unchanged since it had this CAS id.
    pub(crate) async fn delete_if(&mut self, key: &str, cas: u64) -> io::Result<bool> {
        self.queue(&format!("md {key} C{cas}"), None).await?;
        let line = self.line().await?;
        match line.as_str() {
            "HD" | "OK" => Ok(true),
            "EX" | "NF" => Ok(false),
            _ => Err(io::Error::other(line)),
        }
    }

    pub(crate) async fn stats(&mut self, command: &str) -> io::Result<HashMap<String, String>> {
        self.queue(command, None).await?;
        let mut stats = HashMap::new();
        loop {
            let line = self.line().await?;
            match line.strip_prefix("STAT ").and_then(|stat| stat.split_once(' ')) {
                Some((name, value)) => stats.insert(name.into(), value.into()),
                None if line == "END" => return Ok(stats),
                None => return Err(io::Error::other(line)),
            };
        }
    }
}
