//! Listing a server's keys with `lru_crawler metadump`.

use std::io;
use std::time::Duration;

use futures_util::{Stream, stream};
use percent_encoding::percent_decode_str;
use subcache::{Error, ErrorKind};
use tokio::time::{Instant, sleep};

use crate::connection::Connection;
use crate::server::Server;

const PAGE_KEYS: usize = 1000;
/// The server has one crawler, which another dump or its own clean-up may be using.
const BUSY_PATIENCE: Duration = Duration::from_secs(30);
const BUSY_PAUSE: Duration = Duration::from_millis(50);

enum State {
    Asking { since: Instant },
    Listing(Box<Connection>),
    Done,
}

pub(crate) fn keys(server: &Server) -> impl Stream<Item = Result<Vec<String>, Error>> {
    stream::try_unfold(State::Asking { since: Instant::now() }, move |state| async move {
        let (mut connection, since) = match state {
            State::Asking { since } => {
                (ask(server).await.map_err(|cause| server.failed(cause))?, Some(since))
            }
            State::Listing(connection) => (connection, None),
            State::Done => return Ok(None),
        };
        let mut keys = Vec::new();
        for _ in 0..PAGE_KEYS {
            let line = connection.line().await.map_err(|cause| server.failed(cause))?;
            if let Some((key, _)) = line.strip_prefix("key=").and_then(|item| item.split_once(' '))
            {
                keys.extend(percent_decode_str(key).decode_utf8().map(String::from));
            } else if line == "END" {
                return Ok(Some((keys, State::Done)));
            } else if let Some(since) = since.filter(|since| since.elapsed() < BUSY_PATIENCE)
                && line.starts_with("BUSY")
            {
                sleep(BUSY_PAUSE).await;
                return Ok(Some((keys, State::Asking { since })));
            } else {
                let message =
                    format!("memcached at {} will not list its keys: {line}", server.name);
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
        Ok(Some((keys, State::Listing(connection))))
    })
}

/// The connection is not reused: the crawler keeps it for a moment after its last line.
async fn ask(server: &Server) -> io::Result<Box<Connection>> {
    let mut connection = server.take().await?;
    connection.queue("lru_crawler metadump hash", None).await?;
    Ok(Box::new(connection))
}
