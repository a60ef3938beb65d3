//! What makes "log out everywhere" last, in a store that cannot list a user's sessions.
//!
//! Each logout writes a new random mark to a record of the user's. A session notes the mark at its
//! login, and is valid only while that is still the user's. A login makes a mark if there is none, so
//! losing the record ends sessions and revives none.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use time::{Duration, OffsetDateTime};
use tower_sessions_core::SessionStore;
use tower_sessions_core::session::{Id, Record};
use tower_sessions_core::session_store::Result;

/// In a session: its user, and their mark when they logged in.
const LOGIN: &str = "subcache.login";
const MARK: &str = "subcache.logout";
/// The first bytes of the id of every user's record.
const RESERVED: [u8; 6] = *b"logout";
/// It must outlast every session that it ends.
const RETENTION: Duration = Duration::days(5 * 365);

/// These ids can be worked out, so no cookie may reach them.
pub(crate) fn is_reserved(id: &Id) -> bool {
    id.0.to_be_bytes().starts_with(&RESERVED)
}

fn id_of(user: &str) -> Id {
    let mut id = [0; 16];
    id[..6].copy_from_slice(&RESERVED);
    id[6..].copy_from_slice(&Sha256::digest(user)[..10]);
    Id(i128::from_be_bytes(id))
}

async fn mark_of(store: &dyn SessionStore, user: &str) -> Result<Value> {
    let record = store.load(&id_of(user)).await?;
    Ok(record.and_then(|mut record| record.data.remove(MARK)).unwrap_or_default())
}

async fn standing_mark(store: &dyn SessionStore, user: &str) -> Result<Value> {
    let mark = mark_of(store, user).await?;
    if !mark.is_null() {
        return Ok(mark);
    }
    // If this overwrites a logout's mark, it ends the same sessions.
    create(store, &marked(user)).await?;
    mark_of(store, user).await
}

fn noted_mark<'a>(session: &'a Record, user: &str) -> Option<&'a Value> {
    session.data.get(LOGIN).filter(|login| login[0] == user).map(|login| &login[1])
}

/// Before a session is written. One that is already the user's keeps its mark, so a request that
/// was under way during a logout cannot undo it.
pub(crate) async fn note_login(
    store: &dyn SessionStore,
    session: &mut Record,
    user: Option<String>,
) -> Result<()> {
    match user {
        Some(user) if noted_mark(session, &user).is_some() => None,
        Some(user) => {
            // A request's own record never learns what its earlier save noted.
            let stored = store.load(&session.id).await?;
            let mark = match stored.as_ref().and_then(|stored| noted_mark(stored, &user)) {
                Some(noted) => noted.clone(),
                None => standing_mark(store, &user).await?,
            };
            session.data.insert(LOGIN.into(), json!([user, mark]))
        }
        None => session.data.remove(LOGIN),
    };
    Ok(())
}

/// After a session is read. One that was written without this crate predates every mark.
pub(crate) async fn is_current(
    store: &dyn SessionStore,
    session: &mut Record,
    user: &str,
) -> Result<bool> {
    let noted = noted_mark(session, user).cloned().unwrap_or_default();
    session.data.insert(LOGIN.into(), json!([user, noted]));
    Ok(noted == mark_of(store, user).await?)
}

pub(crate) async fn log_out(store: &dyn SessionStore, user: &str) -> Result<()> {
    let record = marked(user);
    // Some stores save only what exists.
    if store.load(&record.id).await?.is_none() && create(store, &record).await? {
        return Ok(());
    }
    store.save(&record).await
}

fn marked(user: &str) -> Record {
    let data = [(MARK.into(), Id::default().to_string().into())].into();
    Record { id: id_of(user), data, expiry_date: OffsetDateTime::now_utc() + RETENTION }
}

/// `false` if it exists, in which case stores create it under another id.
async fn create(store: &dyn SessionStore, record: &Record) -> Result<bool> {
    let mut created = record.clone();
    store.create(&mut created).await?;
    if created.id != record.id {
        store.delete(&created.id).await?;
    }
    Ok(created.id == record.id)
}
