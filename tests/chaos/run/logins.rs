//! Logins that are revoked once and never written again.
//!
//! The shared workload invalidates each of its few keys so often that it would soon hide one
//! that a server had brought back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use subcache::{Client, Error, Family, Key, Options, SubCache};

/// How many are valid at a time, and so in any snapshot.
const LIVE: usize = 40;
/// How many of the revoked ones are read again and again.
const WATCHED: usize = 120;

/// Returns a line for each login that was served after its revocation.
pub async fn run(writer: Client, reader: Client, is_over: Arc<AtomicBool>) -> Vec<String> {
    let [writer, reader] = [writer, reader]
        .map(|client| client.plane(Family::IDN, Options::<u32>::new()).expect("valid options"));
    let (mut live, mut revoked, mut stale) = (VecDeque::new(), VecDeque::new(), Vec::new());
    for login in (0..).take_while(|_| !is_over.load(Relaxed)) {
        // A `set` that failed may still land, even after an invalidation of its key.
        if store(&writer, login).await.is_ok() {
            live.push_back(login);
        }
        if live.len() > LIVE
            && let Some(oldest) = live.pop_front()
            && revoke(&writer, oldest).await.is_ok()
        {
            revoked.push_front(oldest);
            revoked.truncate(WATCHED);
        }
        // So that the reader has a copy of each login when it is revoked.
        let _ = reader.get_many(live.iter().take(8).map(u32::to_string).collect::<Vec<_>>()).await;
        let keys: Vec<_> = revoked.iter().map(u32::to_string).collect();
        for served in reader.get_many(&keys).await.into_iter().flatten().flatten() {
            stale.push(format!("login {served} was served after it had been revoked"));
            revoked.retain(|login| *login != served);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    stale
}

async fn store(plane: &SubCache<u32>, login: u32) -> Result<(), Error> {
    let name = login.to_string();
    plane.set(Key::from(&name).subject(plane.subject(&name)?), &login).await
}

async fn revoke(plane: &SubCache<u32>, login: u32) -> Result<(), Error> {
    let name = login.to_string();
    match login % 2 {
        0 => plane.invalidate(&name).await,
        _ => plane.bump_generation(&plane.subject(&name)?).await.map(drop),
    }
}
