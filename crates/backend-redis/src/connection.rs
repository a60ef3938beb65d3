//! One connection, from its handshake to the renewal of its credentials.
//!
//! The driver's managed connections resend commands, which could restore what an invalidation
//! removed. These are its plain ones.

use std::collections::HashMap;
use std::time::Duration;

use backend_connect::{Activity, Doubt, Login};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, Pipeline, RedisError, Value};
use subcache::Error;
use subcache::store::History;
use tokio::sync::OnceCell;
use tokio::time::sleep;

use crate::endpoint::{Endpoint, Opened};
use crate::error::{from_driver, from_server, unavailable, unexpected_reply};
use crate::identity::{Identity, REPLICA_ROLES, is_a_replica};
use crate::reports::{Reports, may_be_a_proxy};
use crate::routing::Routing;
use crate::task::Task;

const RENEWAL_RETRY: Duration = Duration::from_millis(500);

/// What a server must be for its answers to count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// A replica could still hold what was invalidated.
    Primary,
    /// It redirects what is not its own.
    #[cfg(feature = "cluster")]
    ClusterNode,
    #[cfg(feature = "sentinel")]
    Sentinel,
}

/// What came of `HELLO`, which needs no permission.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hello {
    Answered,
    Refused,
    /// As twemproxy does on every command that it lacks.
    HungUp,
}

pub(crate) struct Connection {
    address: String,
    driver: MultiplexedConnection,
    activity: Activity,
    hello: Hello,
    /// The server's when this opened. `None` if the user trusts it.
    history: Option<History>,
    routing: OnceCell<Routing>,
    /// `None` unless its endpoint tracks.
    reports: Option<Reports>,
    _tasks: [Option<Task>; 2],
}

impl Connection {
    pub(crate) async fn open(endpoint: &Endpoint, role: Role) -> Result<Self, Error> {
        let mut connection = Self::meet(endpoint, role).await?;
        if endpoint.tracks {
            if connection.takes_only_keys() {
                return Err(may_be_a_proxy());
            }
            connection.reports = Some(Reports::of(connection.send_all(&Reports::setup()).await?)?);
        }
        Ok(connection)
    }

    async fn meet(endpoint: &Endpoint, role: Role) -> Result<Self, Error> {
        let connection = Self::new(endpoint).await?;
        match role {
            Role::Primary => connection.meet_primary(endpoint).await,
            #[cfg(feature = "cluster")]
            Role::ClusterNode if !endpoint.is_trusted => {
                let info = connection.send(&redis::cmd("INFO")).await?;
                let history = Some(Identity::of(&connection.address, info)?.history());
                Ok(Self { history, routing: Routing::Direct.into(), ..connection })
            }
            #[cfg(any(feature = "cluster", feature = "sentinel"))]
            _ => Ok(Self { routing: Routing::Direct.into(), ..connection }),
        }
    }

    async fn meet_primary(mut self, endpoint: &Endpoint) -> Result<Self, Error> {
        let mut questions = redis::pipe();
        questions.cmd("HELLO");
        if !endpoint.is_trusted {
            questions.cmd("INFO");
        }
        // Twice, so that a server that happened to go away is not taken for a proxy.
        for _ in 0..2 {
            match self.driver.send_packed_commands(&questions, 0, questions.len()).await {
                Ok(replies) => return self.met(replies.into_iter()),
                Err(error) if error.is_io_error() => self = Self::new(endpoint).await?,
                Err(error) => return Err(self.failed(error)),
            }
        }
        self.send(&redis::cmd("PING")).await?;
        let history = (!endpoint.is_trusted).then_some(History::UNKNOWN);
        Ok(Self { hello: Hello::HungUp, history, routing: Routing::Proxied.into(), ..self })
    }

    fn met(mut self, mut replies: impl Iterator<Item = Value>) -> Result<Self, Error> {
        match replies.next().ok_or_else(unexpected_reply)? {
            Value::ServerError(error) if error.code() == "NOAUTH" => {
                let address = self.address;
                return Err(unavailable(format!("Redis at {address} wants a password (NOAUTH)")));
            }
            Value::ServerError(_) => self.hello = Hello::Refused,
            facts => self.check_role(facts)?,
        }
        match replies.next().map(|info| Identity::of(&self.address, info)).transpose()? {
            Some(Identity::Replica) => Err(is_a_replica(&self.address)),
            identity => Ok(Self { history: identity.as_ref().map(Identity::history), ..self }),
        }
    }

    async fn new(endpoint: &Endpoint) -> Result<Self, Error> {
        let began = tokio::time::Instant::now();
        let Opened { driver, task, renew_after } = endpoint.open().await?;
        let address = endpoint.address.to_string();
        let renewing = renew_after.map(|after| {
            Task::spawn(renew(driver.clone(), endpoint.login.clone(), address.clone(), after))
        });
        Ok(Self {
            address,
            driver,
            activity: Activity::new(began),
            hello: Hello::Answered,
            history: None,
            routing: OnceCell::new(),
            reports: None,
            _tasks: [task, renewing],
        })
    }

    fn check_role(&self, hello: Value) -> Result<(), Error> {
        let facts = HashMap::<String, Value>::from_redis_value(hello).unwrap_or_default();
        let fact = |name| facts.get(name).and_then(|v| String::from_redis_value_ref(v).ok());
        let problem = match (fact("mode").as_deref(), fact("role").as_deref()) {
            (Some("cluster"), _) => "is a cluster node; use a redis+cluster:// URL",
            (Some("sentinel"), _) => "is a sentinel; use a redis+sentinel:// URL",
            (_, Some(role)) if REPLICA_ROLES.contains(&role) => {
                return Err(is_a_replica(&self.address));
            }
            _ => return Ok(()),
        };
        Err(unavailable(format!("Redis at {} {problem}", self.address)))
    }

    fn failed(&self, error: RedisError) -> Error {
        from_driver(&self.address, error)
    }

    /// Whether anything but `PING` and commands on keys would end the connection.
    pub(crate) fn takes_only_keys(&self) -> bool {
        self.hello == Hello::HungUp
    }

    /// Whether it is known to lead to several servers, of which `INFO` describes one at most.
    pub(crate) fn is_proxied(&self) -> bool {
        self.routing.get() == Some(&Routing::Proxied)
    }

    /// What its replies are labelled with.
    pub(crate) fn history(&self) -> Option<History> {
        self.history.map(|history| if self.is_proxied() { History::UNKNOWN } else { history })
    }

    /// Where commands go from here. It is found out once, with keys like `sample`.
    pub(crate) async fn routing(&self, sample: &str) -> Result<Routing, Error> {
        if let Some(routing) = self.routing.get() {
            return Ok(*routing);
        }
        let probe = || async {
            let replies = self.send_all(&Routing::probe(sample)).await?;
            Routing::of(replies, self.hello == Hello::Answered)
        };
        Box::pin(self.routing.get_or_try_init(probe)).await.copied()
    }

    pub(crate) fn known_routing(&self) -> Option<Routing> {
        self.routing.get().copied()
    }

    pub(crate) fn reports(&self) -> Option<&Reports> {
        self.reports.as_ref()
    }

    pub(crate) fn is_cooling(&self) -> bool {
        self.activity.is_cooling()
    }

    pub(crate) fn doubt(&self) -> Option<Doubt> {
        self.activity.doubt()
    }

    /// Waits for no reply: false only if the driver has seen the connection end.
    pub(crate) async fn is_open(&self) -> bool {
        let mut driver = self.driver.clone();
        driver.send_packed_command(redis::cmd("PING").set_no_response(true)).await.is_ok()
    }

    /// The server's errors are replies. An `Err` is the end of the connection.
    pub(crate) async fn send(&self, command: &Cmd) -> Result<Value, Error> {
        let reply = self.driver.clone().send_packed_command(command).await;
        reply.inspect(|_| self.activity.record()).map_err(|error| self.failed(error))
    }

    pub(crate) async fn send_all(&self, pipeline: &Pipeline) -> Result<Vec<Value>, Error> {
        let replies = self.driver.clone().send_packed_commands(pipeline, 0, pipeline.len()).await;
        replies.inspect(|_| self.activity.record()).map_err(|error| self.failed(error))
    }
}

/// Logs in again before each password expires. A failure leaves the last login in force.
async fn renew(mut driver: MultiplexedConnection, login: Login, address: String, first: Duration) {
    let (mut pause, mut is_failing) = (first, false);
    loop {
        sleep(pause).await;
        let renewed = match login.credentials().await {
            Ok(None) => return,
            Ok(Some(credentials)) => {
                let mut auth = redis::cmd("AUTH");
                auth.arg(credentials.user()).arg(credentials.password());
                match driver.send_packed_command(&auth).await {
                    Ok(Value::ServerError(error)) => Err(from_server(&error)),
                    Ok(_) => Ok(credentials.renew_after()),
                    // The next call opens another connection.
                    Err(_) => return,
                }
            }
            Err(error) => Err(error),
        };
        pause = match renewed {
            Ok(pause) => {
                is_failing = false;
                pause
            }
            Err(_) if is_failing => (pause * 2).min(16 * RENEWAL_RETRY),
            Err(error) => {
                tracing::warn!(server = address, %error, "cannot renew a connection's credentials");
                is_failing = true;
                RENEWAL_RETRY
            }
        };
    }
}
