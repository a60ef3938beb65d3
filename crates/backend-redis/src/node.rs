//! One server and its connections.
//!
//! The driver's managed connections resend commands, which could restore what an invalidation
//! removed. These are its plain ones, replaced after any failure.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{Stream, stream};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, InfoDict, Pipeline, Value};
use subcache::store::{Finding, Request, Response};
use subcache::{Error, ErrorKind};

use crate::commands::{Step, blank_response, plan};
use crate::error::{from_driver, from_server, unavailable, unexpected_reply};
use crate::replicas::Replication;

/// What a server must be for its answers to count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// A replica could still hold what was invalidated.
    Primary,
    /// A sentinel, or a cluster node, which redirects what is not its own.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    Any,
}

pub(crate) struct Node {
    pub(crate) address: String,
    pub(crate) client: Client,
    role: Role,
    shared: Line,
    /// `WAIT` blocks its connection, so it gets one that carries no reads.
    waiting: Line,
}

#[derive(Default)]
struct Line {
    connection: Mutex<Option<MultiplexedConnection>>,
    connecting: tokio::sync::Mutex<()>,
}

impl Node {
    pub(crate) fn new(client: Client, role: Role) -> Arc<Self> {
        let info = client.get_connection_info().clone();
        #[cfg(feature = "tls")]
        if matches!(info.addr(), redis::ConnectionAddr::TcpTls { .. }) {
            // The driver needs a default provider. This fails if there is one already.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        let (address, tcp) =
            (info.addr().to_string(), info.tcp_settings().clone().set_nodelay(true));
        let client = Client::open(info.set_tcp_settings(tcp)).unwrap_or(client);
        Arc::new(Self { address, client, role, shared: Line::default(), waiting: Line::default() })
    }

    /// A server at another address, with the credentials and TLS settings of `template`.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(crate) fn like(template: &Client, host: &str, port: u16, role: Role) -> Arc<Self> {
        use redis::ConnectionAddr::{Tcp, TcpTls};
        let (info, host) = (template.get_connection_info(), host.to_owned());
        let address = match info.addr().clone() {
            TcpTls { insecure, tls_params, .. } => TcpTls { host, port, insecure, tls_params },
            _ => Tcp(host, port),
        };
        let client = Client::open(info.clone().set_addr(address));
        Self::new(client.expect("connection info is taken as it is"), role)
    }

    pub(crate) fn disconnect(&self) {
        for line in [&self.shared, &self.waiting] {
            line.connection.lock().take();
        }
    }

    fn failed(&self, error: redis::RedisError) -> Error {
        self.disconnect();
        from_driver(&self.address, error)
    }

    async fn connection(&self, line: &Line) -> Result<MultiplexedConnection, Error> {
        let current = line.connection.lock().clone();
        match current {
            Some(connection) => Ok(connection),
            None => Box::pin(self.connect(line)).await,
        }
    }

    async fn connect(&self, line: &Line) -> Result<MultiplexedConnection, Error> {
        let _connecting = line.connecting.lock().await;
        if let Some(connection) = line.connection.lock().clone() {
            return Ok(connection);
        }
        // Deadlines are the caller's.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connecting = self.client.get_multiplexed_async_connection_with_config(&config);
        let mut connection = connecting.await.map_err(|error| from_driver(&self.address, error))?;
        if self.role == Role::Primary {
            self.check_role(&mut connection).await?;
        }
        Ok(line.connection.lock().insert(connection).clone())
    }

    /// `HELLO` needs no permission. A proxy that lacks it is taken on trust.
    async fn check_role(&self, connection: &mut MultiplexedConnection) -> Result<(), Error> {
        let hello = connection.send_packed_command(&redis::cmd("HELLO")).await;
        let hello = hello.map_err(|error| from_driver(&self.address, error))?;
        let facts = HashMap::<String, Value>::from_redis_value(hello).unwrap_or_default();
        let says =
            |fact: &str, value: &str| facts.get(fact) == Some(&Value::BulkString(value.into()));
        let problem = if says("mode", "cluster") {
            "is a cluster node; use a redis+cluster:// URL"
        } else if says("mode", "sentinel") {
            "is a sentinel; use a redis+sentinel:// URL"
        } else if says("role", "replica") {
            "is a replica, which may still hold what was invalidated"
        } else {
            return Ok(());
        };
        Err(unavailable(format!("Redis at {} {problem}", self.address)))
    }

    /// Runs a command that changes nothing.
    pub(crate) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Error> {
        let mut connection = self.live_connection(&self.shared).await?;
        match connection.send_packed_command(command).await.map_err(|error| self.failed(error))? {
            Value::ServerError(error) => Err(from_server(&error)),
            reply => T::from_redis_value(reply).map_err(|_| unexpected_reply()),
        }
    }

    /// A connection that the server is not known to have closed while it was idle.
    async fn live_connection(&self, line: &Line) -> Result<MultiplexedConnection, Error> {
        let mut connection = self.connection(line).await?;
        // This waits for no reply, and fails only if the driver has seen the connection end.
        if connection.send_packed_command(redis::cmd("PING").set_no_response(true)).await.is_ok() {
            return Ok(connection);
        }
        line.connection.lock().take();
        self.connection(line).await
    }

    /// Returns each step's reply, and whether a replica acknowledged them.
    pub(crate) async fn send(
        &self,
        request: &Request,
        steps: &[Step],
        replication: Replication,
    ) -> Result<(Vec<Value>, bool), Error> {
        let line = if replication.is_on() { &self.waiting } else { &self.shared };
        let mut connection = match request.is_repeatable() {
            true => self.connection(line).await?,
            false => self.live_connection(line).await?,
        };
        let inquiry = replication.inquiry();
        let mut replies = match (steps, &inquiry) {
            ([step], None) if !step.is_asking => connection
                .send_packed_command(&step.command(request))
                .await
                .map(|reply| vec![reply]),
            _ => {
                let mut pipeline = Pipeline::with_capacity(steps.len() + 1);
                for step in steps {
                    if step.is_asking {
                        pipeline.add_command(redis::cmd("ASKING"));
                    }
                    pipeline.add_command(step.command(request));
                }
                inquiry.iter().for_each(|inquiry| _ = pipeline.add_command(inquiry.clone()));
                connection.send_packed_commands(&pipeline, 0, pipeline.len()).await
            }
        }
        .map_err(|error| self.failed(error))?;

        let needed = replication.needed(inquiry.and_then(|_| replies.pop()));
        if steps.iter().any(|step| step.is_asking) {
            let mut all = replies.into_iter();
            replies = steps.iter().filter_map(|step| all.nth(step.is_asking.into())).collect();
        }
        if replies.len() != steps.len() {
            return Err(unexpected_reply());
        }
        // A server that refused everything has nothing to replicate, and may not be a primary.
        if needed > 0 && !replies.iter().all(|reply| matches!(reply, Value::ServerError(_))) {
            let answered = connection.send_packed_command(&replication.wait(needed)).await;
            replication.check(needed, answered.map_err(|error| self.failed(error))?)?;
        }
        Ok((replies, needed > 0))
    }

    /// Runs a whole request here. Also says whether a replica acknowledged it.
    pub(crate) async fn execute(
        &self,
        request: &Request,
        replication: Replication,
    ) -> Result<(Response, bool), Error> {
        let replication = replication.of(request);
        let steps = plan(request, replication.is_on(), |_| 0);
        let mut response = blank_response(request);
        if steps.is_empty() {
            return Ok((response, false));
        }
        let (replies, is_replicated) = self.send(request, &steps, replication).await?;
        for (step, reply) in steps.iter().zip(replies) {
            step.absorb(reply, &mut response).inspect_err(|error| {
                // The address may lead to a new primary by now.
                if error.kind() == ErrorKind::Unavailable {
                    self.disconnect();
                }
            })?;
        }
        Ok((response, is_replicated))
    }

    pub(crate) fn scan(
        self: Arc<Self>,
        prefix: &str,
    ) -> impl Stream<Item = Result<Vec<String>, Error>> {
        stream::try_unfold((self, Some(0)), move |(node, cursor): (_, Option<u64>)| async move {
            let Some(cursor) = cursor else { return Ok(None) };
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(format!("{prefix}*")).arg("COUNT").arg(1000);
            let (next, keys): (u64, Vec<Vec<u8>>) = node.query(&scan).await?;
            let keys = keys.into_iter().filter_map(|key| String::from_utf8(key).ok()).collect();
            Ok(Some((keys, (node, Some(next).filter(|next| *next != 0)))))
        })
    }

    pub(crate) async fn describe(&self) -> Vec<Finding> {
        let finding = |topic, fact| Finding::new(Some(&self.address), topic, fact);
        let info: InfoDict = match self.query(&redis::cmd("INFO")).await {
            Ok(info) => info,
            Err(error) if error.kind() == ErrorKind::Refused => {
                return vec![finding("version", Ok(format!("unknown ({error})")))];
            }
            Err(error) => return vec![finding("version", Err(error))],
        };
        let fact = |name| info.get::<String>(name).unwrap_or_default();
        let version = match info.get::<String>("valkey_version") {
            Some(version) => format!("Valkey {version}"),
            None => format!("Redis {}", fact("redis_version")),
        };
        let limit = match fact("maxmemory").as_str() {
            "0" => "no limit".into(),
            _ => format!("a limit of {}", fact("maxmemory_human")),
        };
        let eviction =
            format!("{}; {} used, {limit}", fact("maxmemory_policy"), fact("used_memory_human"));
        let replication =
            format!("{}; connected replicas: {}", fact("role"), fact("connected_slaves"));
        vec![
            finding("version", Ok(version)),
            finding("eviction policy", Ok(eviction)),
            finding("replication", Ok(replication)),
        ]
    }
}
