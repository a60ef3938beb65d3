//! A server's address, with all that it takes to open a socket to it and log in.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use backend_connect::{Address, Credentials, Dialer, Io, Login, keepalive};
use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ProtocolVersion,
    RedisConnectionInfo, RedisError, RedisFuture, RedisResult, Value,
};
use subcache::Error;
use subcache::store::Finding;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::error::{NOT_REDIS, from_driver, hung_up};
use crate::listeners::Listeners;
use crate::task::Task;

const HUNG_UP_ON_SETUP: &str =
    "it hung up in the handshake, as a proxy does that has no users, databases or RESP3";

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) address: Address,
    pub(crate) login: Login,
    /// The user has said to assume that its data never goes back in time.
    pub(crate) is_trusted: bool,
    /// The store's.
    pub(crate) listeners: Arc<Listeners>,
    /// Its connections report changes to the listeners.
    pub(crate) tracks: bool,
    transport: Arc<Transport>,
    /// The database and protocol.
    settings: RedisConnectionInfo,
    /// The hosts that the user named, if this server was found through them. Its certificate may
    /// be for one of those.
    seeds: Vec<String>,
}

enum Transport {
    Own(Dialer),
    /// An application's client, whose TLS settings only the driver can read.
    Driver(Box<ConnectionInfo>),
}

/// A connection that has logged in.
pub(crate) struct Opened {
    pub(crate) driver: MultiplexedConnection,
    /// What moves its bytes, unless the driver has a task of its own.
    pub(crate) task: Option<Task>,
    /// When to log in again, if the credentials rotate.
    pub(crate) renew_after: Option<Duration>,
}

impl Endpoint {
    pub(crate) fn new(
        address: Address,
        dialer: Dialer,
        login: Login,
        settings: RedisConnectionInfo,
    ) -> Self {
        // Some proxies hang up on `CLIENT SETINFO`.
        Self::with(address, Transport::Own(dialer), login, settings.set_skip_set_lib_name())
    }

    fn with(
        address: Address,
        transport: Transport,
        login: Login,
        settings: RedisConnectionInfo,
    ) -> Self {
        Self {
            address,
            login,
            is_trusted: false,
            listeners: Arc::default(),
            tracks: false,
            transport: transport.into(),
            settings,
            seeds: Vec::new(),
        }
    }

    pub(crate) fn of(client: &Client) -> Self {
        let info = client.get_connection_info().clone();
        let address = match info.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Address::Tcp(host.clone(), *port)
            }
            socket => Address::Unix(socket.to_string()),
        };
        #[cfg(feature = "tls")]
        if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
            // The driver needs a default provider. This fails if there is one already.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        let tcp = if tcp.keepalive().is_none() { tcp.set_keepalive(keepalive()) } else { tcp };
        let mut settings = info.redis_settings().clone();
        if settings.lib_name().is_none() {
            settings = settings.set_skip_set_lib_name();
        }
        let login =
            Login::fixed(settings.username().map(Into::into), settings.password().map(Into::into));
        Self::with(address, Transport::Driver(info.set_tcp_settings(tcp).into()), login, settings)
    }

    /// The same, for connections that track keys.
    pub(crate) fn tracking(&self) -> Self {
        let settings = self.settings.clone().set_protocol(ProtocolVersion::RESP3);
        Self { tracks: true, settings, ..self.clone() }
    }

    /// The same, for servers that are found through `seeds`.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(crate) fn found_through(&self, seeds: &[Self]) -> Self {
        let seeds = seeds.iter().filter_map(|seed| seed.address.host()).map(Into::into).collect();
        Self { seeds, ..self.clone() }
    }

    /// The same credentials and TLS settings, at another address.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(crate) fn at(&self, address: Address) -> Self {
        Self { address, ..self.clone() }
    }

    pub(crate) fn describe(&self) -> Option<Finding> {
        match &*self.transport {
            Transport::Own(dialer) => dialer.describe(),
            Transport::Driver(_) => None,
        }
    }

    pub(crate) async fn open(&self) -> Result<Opened, Error> {
        let mut may_retry = self.login.rotates();
        loop {
            let credentials = self.login.credentials().await?;
            match self.open_as(credentials.as_ref()).await {
                Ok(opened) => {
                    let rotating = credentials.filter(|_| self.login.rotates());
                    let renew_after = rotating.map(|credentials| credentials.renew_after());
                    return Ok(Opened { renew_after, ..opened });
                }
                // The password may have changed since the provider read it.
                Err(error) if may_retry && is_bad_login(&error) => may_retry = false,
                Err(error) if is_hang_up(&error) => {
                    return Err(hung_up(&self.address.to_string(), error));
                }
                Err(error) => return Err(from_driver(&self.address.to_string(), error)),
            }
        }
    }

    /// Tries each name that the certificate may be for, and reports the likeliest one's failure.
    async fn open_as(&self, credentials: Option<&Credentials>) -> RedisResult<Opened> {
        let mut settings = self.settings.clone();
        if let Some(credentials) = credentials {
            settings = settings.set_password(credentials.password());
            settings =
                credentials.user().into_iter().fold(settings, |s, user| s.set_username(user));
        }
        let mut names = self.names().into_iter();
        let first = self.open_named(names.next(), &settings).await;
        if first.as_ref().is_err_and(is_wrong_name) {
            for name in names {
                let next = self.open_named(Some(name), &settings).await;
                if !next.as_ref().is_err_and(is_wrong_name) {
                    return next;
                }
            }
        }
        first
    }

    /// Host names come before addresses, which few certificates list.
    fn names(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.address.host().into_iter().collect();
        for seed in &self.seeds {
            if !names.contains(&seed.as_str()) {
                names.push(seed);
            }
        }
        names.sort_by_key(|name| name.parse::<IpAddr>().is_ok());
        names
    }

    async fn open_named(
        &self,
        name: Option<&str>,
        settings: &RedisConnectionInfo,
    ) -> RedisResult<Opened> {
        // Deadlines are the caller's.
        let mut config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        if self.tracks {
            config = config.set_push_sender(self.listeners.clone());
        }
        let info = match &*self.transport {
            Transport::Driver(info) => info.clone().set_redis_settings(settings.clone()),
            Transport::Own(dialer) => {
                let mut stream = dialer.dial(&self.address, name).await?;
                greet(&mut stream).await?;
                let (driver, work) =
                    MultiplexedConnection::new_with_config(settings, stream, config)
                        .await
                        .map_err(|error| match is_hang_up(&error) {
                            true => io::Error::other(HUNG_UP_ON_SETUP).into(),
                            false => error,
                        })?;
                return Ok(Opened { driver, task: Some(Task::spawn(work)), renew_after: None });
            }
        };
        let address = match (info.addr().clone(), self.address.clone()) {
            (ConnectionAddr::TcpTls { insecure, tls_params, .. }, Address::Tcp(host, port)) => {
                let name = name.unwrap_or(&host).to_owned();
                config = config.set_dns_resolver(Always(host));
                ConnectionAddr::TcpTls { host: name, port, insecure, tls_params }
            }
            (_, Address::Tcp(host, port)) => ConnectionAddr::Tcp(host, port),
            (socket, Address::Unix(_)) => socket,
        };
        let client = Client::open(info.set_addr(address))?;
        let mut driver = client.get_multiplexed_async_connection_with_config(&config).await?;
        // So that a server that hangs up at once does so here.
        match driver.send_packed_command(&redis::cmd("PING")).await? {
            Value::ServerError(error) if is_farewell(&error.to_string()) => Err(error.into()),
            _ => Ok(Opened { driver, task: None, renew_after: None }),
        }
    }
}

fn is_wrong_name(error: &RedisError) -> bool {
    error.to_string().contains("not valid for name")
}

fn is_hang_up(error: &RedisError) -> bool {
    error.is_connection_dropped() && !error.is_connection_refusal()
}

fn is_bad_login(error: &RedisError) -> bool {
    error.kind() == redis::ErrorKind::AuthenticationFailed || error.code() == Some("WRONGPASS")
}

/// The errors of a server that is full, or in protected mode.
fn is_farewell(error: &str) -> bool {
    error.contains("max number of") || error.contains("DENIED")
}

/// Hears what a server says before it hangs up on a new client, which the driver would discard.
async fn greet(stream: &mut Box<dyn Io>) -> io::Result<()> {
    let sent = async {
        stream.write_all(b"*1\r\n$4\r\nPING\r\n").await?;
        stream.flush().await
    };
    let (sent, mut line) = (sent.await, Vec::new());
    // Nothing follows the reply, so the buffer takes no bytes from the driver.
    BufReader::new(stream.take(4096)).read_until(b'\n', &mut line).await?;
    let line = String::from_utf8_lossy(line.trim_ascii_end());
    match line.split_at_checked(1) {
        Some(("-", error)) if is_farewell(error) => {
            Err(io::Error::other(error.escape_debug().to_string()))
        }
        // Before logging in, an error is as good an answer as any.
        Some(("+" | "-", _)) => sent,
        None if line.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Err(io::Error::other(NOT_REDIS)),
    }
}

/// Resolves every name as this one, so that the driver connects here and verifies the other.
struct Always(String);

impl AsyncDNSResolver for Always {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move {
            Ok(Box::new(tokio::net::lookup_host((self.0.as_str(), port)).await?) as Box<_>)
        })
    }
}
