//! What a client remembers of a server must not outlive that server's history.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use subcache::store::{
    Action, BoxStream, History, Layout, Page, Past, Primary, Request, Response, Shard, Survey,
    async_trait,
};
use subcache::{Client, Error, ErrorKind, Family, Keyspace, MemoryStore, Store};

use crate::support::{Expect, MINUTE, millis, options, roles};

#[derive(Debug, Default)]
struct Restorable {
    store: MemoryStore,
    is_restored: AtomicBool,
    loses_set_replies: AtomicBool,
}

impl Restorable {
    fn primary(&self) -> Primary {
        match self.is_restored.load(SeqCst) {
            false => Primary::new(History::named("first"), Past::Empty),
            true => Primary::new(History::named("second"), Past::Restored),
        }
    }
}

#[async_trait]
impl Store for Restorable {
    fn name(&self) -> &'static str {
        "restorable"
    }

    fn layout(&self) -> Layout {
        Layout::Single
    }

    async fn survey(&self) -> Result<Survey, Error> {
        Ok(Survey::Primaries { confirmed: vec![self.primary()], is_complete: true })
    }

    async fn execute(&self, shard: Shard, request: &Request) -> Result<Response, Error> {
        let mut response = self.store.execute(shard, request).await?;
        response.answered_by(self.primary().history);
        let has_set = request.writes.iter().any(|write| matches!(write.action, Action::Set { .. }));
        match has_set && self.loses_set_replies.load(SeqCst) {
            true => Err(Error::new(ErrorKind::Unavailable, "the reply was lost")),
            false => Ok(response),
        }
    }

    fn scan<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<Page, Error>> {
        self.store.scan(prefix)
    }
}

#[tokio::test(start_paused = true)]
async fn a_bump_does_not_reach_a_stamp_from_before_a_restore() {
    let (server, keyspace) = (Arc::new(Restorable::default()), Keyspace::new("app", "").unwrap());
    let plane = roles(&Client::new(server.clone(), keyspace.clone()));
    let saved = plane.bump("ada").await;
    plane.bump("ada").await;
    plane.put(plane.tied("k", "ada"), "remembers the second bump").await;

    let counter = Action::Set { value: saved.to_string().into(), ttl: None };
    let restore = Request::writing([counter.on(format!("{keyspace}:role:gen:ada"))]);
    server.store.execute(Shard(0), &restore).await.unwrap();
    server.is_restored.store(true, SeqCst);
    tokio::time::sleep(millis(1)).await;
    assert!(!plane.has("k").await);
    plane.put("other", "remembers the new scopes").await;

    server.loses_set_replies.store(true, SeqCst);
    plane.set(plane.tied("k", "ada"), &"v".into()).await.unwrap_err();
    plane.bump("ada").await;
    assert!(!plane.has("k").await);
}

#[tokio::test(start_paused = true)]
async fn a_restore_does_not_mend_a_near_copy_that_its_client_revoked() {
    let (server, keyspace) = (Arc::new(Restorable::default()), Keyspace::new("app", "").unwrap());
    let client = Client::new(server.clone(), keyspace.clone());
    let plane = client.plane(Family::ROLE, options().near_cache(MINUTE, 1 << 20)).unwrap();
    let saved = plane.bump("ada").await;
    for key in ["read", "other"] {
        plane.put(plane.tied(key, "ada"), "v").await;
    }
    assert!(plane.has("read").await && plane.has("read").await && plane.stats().near_hits == 1);
    plane.bump("ada").await;

    let counter = Action::Set { value: saved.to_string().into(), ttl: None };
    let restore = Request::writing([counter.on(format!("{keyspace}:role:gen:ada"))]);
    server.store.execute(Shard(0), &restore).await.unwrap();
    server.is_restored.store(true, SeqCst);
    assert!(!plane.has(plane.tied("other", "ada")).await);
    assert!(!plane.has("read").await);
}
