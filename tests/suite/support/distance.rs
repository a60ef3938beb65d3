//! A link with a round trip and a bandwidth.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::World;

/// Leads to a world's one server.
pub struct Distance {
    pub url: String,
    state: Arc<State>,
    _listening: JoinSet<()>,
}

struct State {
    delay: Duration,
    /// In each direction.
    bytes_per_second: usize,
    /// When each direction is free, if the connections share the bandwidth.
    shared: Option<[Mutex<Instant>; 2]>,
    round_trips: AtomicUsize,
    cut: Notify,
}

impl Distance {
    /// Each connection has the whole bandwidth.
    pub async fn start(world: &World, round_trip: Duration, bytes_per_second: usize) -> Self {
        Self::new(world, round_trip, bytes_per_second, None).await
    }

    pub async fn shared(world: &World, round_trip: Duration, bytes_per_second: usize) -> Self {
        Self::new(world, round_trip, bytes_per_second, Some(free_now())).await
    }

    async fn new(
        world: &World,
        round_trip: Duration,
        bytes_per_second: usize,
        shared: Option<[Mutex<Instant>; 2]>,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = world.servers()[0].address();
        let url = world.url().replace(&server, &listener.local_addr().unwrap().to_string());
        let (delay, round_trips, cut) = (round_trip / 2, 0.into(), Notify::new());
        let state = Arc::new(State { delay, bytes_per_second, shared, round_trips, cut });
        let (shared, mut listening) = (state.clone(), JoinSet::new());
        listening.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, server.clone(), shared.clone()));
            }
        });
        Self { url, state, _listening: listening }
    }

    /// How often a client has sent something after a reply, or on a new connection.
    pub fn round_trips(&self) -> usize {
        self.state.round_trips.load(SeqCst)
    }

    /// Closes the connections that are open now.
    pub fn cut(&self) {
        self.state.cut.notify_waiters();
    }
}

fn free_now() -> [Mutex<Instant>; 2] {
    [Instant::now(); 2].map(Mutex::new)
}

async fn relay(client: TcpStream, server: String, state: Arc<State>) -> std::io::Result<()> {
    let server = TcpStream::connect(server).await?;
    [&client, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
    let ((requests, to_client), (replies, to_server)) = (client.into_split(), server.into_split());
    let (unanswered, own) = (AtomicUsize::new(0), free_now());
    let [up, down] = state.shared.as_ref().unwrap_or(&own);
    let on_request = || {
        let is_first = unanswered.fetch_add(1, SeqCst) == 0;
        state.round_trips.fetch_add(is_first.into(), SeqCst);
    };
    tokio::select! {
        ended = carry(requests, to_server, (&state, up), on_request) => ended,
        ended = carry(replies, to_client, (&state, down), || unanswered.store(0, SeqCst)) => ended,
        () = state.cut.notified() => Ok(()),
    }
}

async fn carry(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    (state, free_at): (&State, &Mutex<Instant>),
    on_bytes: impl Fn(),
) -> std::io::Result<()> {
    let (sender, mut on_the_way) = mpsc::unbounded_channel();
    let take = async move {
        let mut buffer = vec![0; 1 << 16];
        while let read @ 1.. = from.read(&mut buffer).await? {
            on_bytes();
            let takes = Duration::from_secs_f64(read as f64 / state.bytes_per_second as f64);
            let mut free_at = free_at.lock();
            *free_at = (*free_at).max(Instant::now()) + takes;
            _ = sender.send((*free_at + state.delay, buffer[..read].to_vec()));
        }
        Ok(())
    };
    let deliver = async {
        while let Some((arrival, bytes)) = on_the_way.recv().await {
            sleep_until(arrival).await;
            to.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::try_join!(take, deliver).map(drop)
}
