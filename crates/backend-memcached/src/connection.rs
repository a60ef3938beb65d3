//! One connection: the driver's commands, and the few that it lacks.
//!
//! Whoever uses a connection owns it, and returns it to the pool only after a whole exchange. So
//! a call that fails or is cancelled closes it, with any reply that was still to come.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Once};

use backend_connect::{Activity, Address, Credentials, Dialer, Doubt, Io, Login};
use futures_util::FutureExt;
use memcache_async::ascii::Protocol;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufStream};
use tokio::time::Instant;

use crate::vetted::{Vetted, not_memcached};

const BUFFER_BYTES: usize = 32 << 10;
/// This much fits the socket's buffers. More must be sent while the replies are read, because the
/// server stops reading while they go unread.
pub(crate) const SAFE_TO_SEND: usize = 16 << 10;

type Stream = BufReader<Vetted<BufStream<Box<dyn Io>>>>;

/// A server's address, with all that it takes to connect and log in.
pub(crate) struct Endpoint {
    pub(crate) address: Address,
    pub(crate) dialer: Dialer,
    pub(crate) login: Login,
    /// That the credentials go unused.
    pub(crate) warned: Arc<Once>,
}

pub(crate) struct Connection {
    /// The outer buffer serves this module's own commands, and is empty between exchanges.
    stream: Stream,
    activity: Activity,
}

pub(crate) async fn send(mut commands: impl AsyncWrite + Unpin, text: &[u8]) -> io::Result<()> {
    commands.write_all(text).await?;
    commands.flush().await
}

/// One line without its end.
pub(crate) async fn read_line(mut replies: impl AsyncBufRead + Unpin) -> io::Result<String> {
    let mut line = String::new();
    replies.read_line(&mut line).await?;
    if !line.ends_with('\n') {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    line.truncate(line.trim_end().len());
    Ok(line)
}

impl Connection {
    pub(crate) async fn open(endpoint: &Endpoint) -> io::Result<Self> {
        let began = Instant::now();
        let stream = endpoint.dialer.dial(&endpoint.address, None).await?;
        let stream = BufStream::with_capacity(BUFFER_BYTES, BUFFER_BYTES, stream);
        let stream = BufReader::with_capacity(1024, Vetted::new(stream));
        let mut connection = Self { stream, activity: Activity::new(began) };
        // Asked first, because a server that wants no password would store it as a value.
        let wants_login = connection.greet().await?;
        if wants_login {
            connection.log_in(&endpoint.login).await?;
        } else if !endpoint.login.is_anonymous() {
            endpoint.warned.call_once(|| {
                let server = endpoint.address.to_string();
                tracing::warn!(server, "memcached asks for no password, so none is sent");
            });
        }
        Ok(Self { activity: Activity::new(began), ..connection })
    }

    /// Whether the server wants a password.
    async fn greet(&mut self) -> io::Result<bool> {
        // Not `mn`: it is so short that a TLS server waits, and a newer one with `-Y` hangs up.
        self.queue("mg greeting", None).await?;
        // A full server has said so and hung up, which may fail the write.
        let _ = self.stream.flush().await;
        let mut line = String::new();
        let read = self.stream.read_line(&mut line).await;
        Err(io::Error::other(match (line.trim_end(), read) {
            ("EN" | "HD" | "OK", _) => return Ok(false),
            ("CLIENT_ERROR unauthenticated", _) => return Ok(true),
            ("ERROR", _) => "it lacks the meta commands of 1.6".into(),
            ("", Err(error)) if error.kind() == io::ErrorKind::InvalidData => return Err(error),
            ("", _) => "it hung up at once, as a server does that wants TLS or SASL, or a proxy \
                        that lacks the meta commands of 1.6"
                .into(),
            (line, _) => line.escape_debug().to_string(),
        }))
    }

    async fn log_in(&mut self, login: &Login) -> io::Result<()> {
        // The password may change between the provider's answer and the server's.
        for _ in 0..if login.rotates() { 2 } else { 1 } {
            let credentials = login.credentials().await.map_err(io::Error::other)?;
            let user = credentials.as_ref().and_then(Credentials::user);
            let (Some(user), Some(credentials)) = (user, &credentials) else {
                return Err(io::Error::other("it wants a user and a password"));
            };
            let both = format!("{user} {}", credentials.password());
            self.queue(&format!("set auth 0 0 {}", both.len()), Some(both.as_bytes())).await?;
            if self.line().await? == "STORED" {
                return Ok(());
            }
        }
        Err(io::Error::other("authentication failed: it refused the user or the password"))
    }

    /// Notes that an exchange has ended well.
    pub(crate) fn record(&self) {
        self.activity.record();
    }

    pub(crate) fn doubt(&self) -> Option<Doubt> {
        self.activity.doubt()
    }

    pub(crate) async fn ping(&mut self) -> io::Result<()> {
        self.queue("mn", None).await?;
        if self.line().await? == "MN" { Ok(()) } else { Err(not_memcached()) }
    }

    /// For an exchange of the caller's own, which must read exactly the replies that are due.
    pub(crate) fn stream(&mut self) -> &mut (impl AsyncBufRead + AsyncWrite + Unpin) {
        &mut self.stream
    }

    /// Sends what is queued, and waits for a reply to begin. It may be cancelled.
    pub(crate) async fn readable(&mut self) -> io::Result<()> {
        self.stream.flush().await?;
        self.stream.fill_buf().await.map(drop)
    }

    /// An idle connection has nothing to read unless the server has closed it.
    pub(crate) fn is_idle(&mut self) -> bool {
        tokio::task::coop::unconstrained(self.stream.fill_buf()).now_or_never().is_none()
    }

    pub(crate) fn driver(&mut self) -> Protocol<impl Io> {
        Protocol::new(self.stream.get_mut())
    }

    /// Buffers a command line, and its data if it has any.
    pub(crate) async fn queue(&mut self, line: &str, data: Option<&[u8]>) -> io::Result<()> {
        for part in [line.as_bytes()].into_iter().chain(data) {
            self.stream.write_all(part).await?;
            self.stream.write_all(b"\r\n").await?;
        }
        Ok(())
    }

    /// Sends what is queued, and reads one line without its end.
    pub(crate) async fn line(&mut self) -> io::Result<String> {
        self.stream.flush().await?;
        read_line(&mut self.stream).await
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
