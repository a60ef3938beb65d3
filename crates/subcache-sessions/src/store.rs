use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use subcache::{CommitError, Hold, Loaded, Secret, SubCache};
use time::OffsetDateTime;
use tower_sessions_core::SessionStore;
use tower_sessions_core::session::{Id, Record};
use tower_sessions_core::session_store::{Error, Result};

use crate::logouts;

/// How long a write to the inner store can still take effect once its writer is gone.
const WRITE_DEADLINE: Duration = Duration::from_secs(10);

/// The value of a [`CachedStore`]'s plane: a session without its id, which is a secret.
#[derive(Clone, Serialize, Deserialize, derive_more::Debug)]
#[debug("CachedSession {{ .. }}")]
pub struct CachedSession(Option<(HashMap<String, serde_json::Value>, OffsetDateTime)>);

/// A session store that reads through a plane, and writes to the store behind it under a hold.
///
/// Clones are cheap. Every process that uses the inner store must do so through one of these.
#[derive(Clone, derive_more::Debug)]
#[debug("CachedStore({plane:?})")]
pub struct CachedStore {
    inner: Arc<dyn SessionStore>,
    plane: SubCache<CachedSession>,
    user_of: Arc<UserOf>,
}

type UserOf = dyn Fn(&Record) -> Option<String> + Send + Sync;

#[derive(derive_more::From)]
struct Failure(Error);

impl From<subcache::Error> for Failure {
    fn from(error: subcache::Error) -> Self {
        Self(backend(error))
    }
}

fn backend(error: subcache::Error) -> Error {
    Error::Backend(error.to_string())
}

impl CachedStore {
    /// `user_of` says who is logged in to a session, if anyone. Each inner store needs a family or
    /// tenant of its own, and the plane's codec must describe itself, as JSON does.
    pub fn new(
        inner: impl SessionStore,
        plane: SubCache<CachedSession>,
        user_of: impl Fn(&Record) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { inner: Arc::new(inner), plane, user_of: Arc::new(user_of) }
    }

    /// Ends every session of a user, in every process, and bumps their
    /// [subject](subcache::Client::subject). It is recorded in the inner store, so it outlasts the
    /// cache.
    pub async fn log_out_everywhere(&self, user: &str) -> Result<()> {
        let client = self.plane.client();
        let subject = client.subject(user).map_err(backend)?;
        let hold = client.hold(WRITE_DEADLINE).subject(&subject);
        write(hold, logouts::log_out(&*self.inner, user), client.bump(&subject)).await
    }

    async fn change(&self, id: &Id, change: impl Future<Output = Result<()>>) -> Result<()> {
        if logouts::is_reserved(id) {
            return Ok(());
        }
        let hold = self.plane.client().hold(WRITE_DEADLINE).key(&self.plane, Secret(id.0));
        write(hold, change, self.plane.invalidate(Secret(id.0))).await
    }

    async fn look_up(&self, id: &Id) -> std::result::Result<Loaded<CachedSession>, Failure> {
        // Anyone can make ids up, so those take no room in the cache.
        let unknown = Loaded::new(CachedSession(None)).uncached();
        let Some(mut session) = self.inner.load(id).await? else { return Ok(unknown) };
        let user = (self.user_of)(&session);
        if let Some(user) = &user
            && !logouts::is_current(&*self.inner, &mut session, user).await?
        {
            return Ok(unknown);
        }
        let left = (session.expiry_date - OffsetDateTime::now_utc()).try_into().unwrap_or_default();
        let loaded =
            Loaded::new(CachedSession(Some((session.data, session.expiry_date)))).ttl(left);
        Ok(match user {
            Some(user) => loaded.subject(self.plane.client().subject(user)?),
            None => loaded,
        })
    }
}

/// Without the cache the write still happens, but fails unless it is then invalidated.
async fn write(
    hold: Hold,
    write: impl Future<Output = Result<()>>,
    invalidate: impl Future<Output = std::result::Result<(), subcache::Error>>,
) -> Result<()> {
    match hold.commit(write).await {
        Ok(()) => Ok(()),
        Err(CommitError::Failed(error)) => Err(error),
        Err(CommitError::NotHeld { commit, .. }) => {
            let written = commit.await;
            written.and(invalidate.await.map_err(backend))
        }
    }
}

#[async_trait]
impl SessionStore for CachedStore {
    async fn create(&self, session: &mut Record) -> Result<()> {
        while logouts::is_reserved(&session.id) {
            session.id = Id::default();
        }
        let user = (self.user_of)(session);
        logouts::note_login(&*self.inner, session, user).await?;
        self.inner.create(session).await
    }

    async fn save(&self, session: &Record) -> Result<()> {
        let (user, mut session) = ((self.user_of)(session), session.clone());
        logouts::note_login(&*self.inner, &mut session, user).await?;
        self.change(&session.id, self.inner.save(&session)).await
    }

    async fn load(&self, id: &Id) -> Result<Option<Record>> {
        if logouts::is_reserved(id) {
            return Ok(None);
        }
        let found = self.plane.fetch(Secret(id.0), || self.look_up(id)).await;
        let CachedSession(found) = found.map_err(|Failure(error)| error)?;
        let found = found.map(|(data, expiry_date)| Record { id: *id, data, expiry_date });
        Ok(found.filter(|session| session.expiry_date > OffsetDateTime::now_utc()))
    }

    async fn delete(&self, id: &Id) -> Result<()> {
        self.change(id, self.inner.delete(id)).await
    }
}
