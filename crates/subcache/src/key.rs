//! What callers name: entries, and the subjects and groups that entries depend on.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use crate::fence::Life;
use crate::{Auth, Error, Resource};

/// The most subjects and groups that one entry can depend on.
pub const MAX_SUBJECTS: usize = 256;

/// An entry's logical key, with any settings for this one call.
///
/// Text and arrays of segments convert into it, so most calls just pass those.
///
/// ```
/// # use std::time::Duration;
/// # use subcache::*;
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// # let roles = client.plane(Family::ROLE, Options::new())?;
/// let key = Key::from(["u1", "project 7"]).subject(roles.subject("u1")?);
/// roles.set(key.ttl(Duration::from_secs(30)), &true).await?;
/// assert_eq!(roles.get(["u1", "project 7"]).await?, Some(true));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Key<'a> {
    pub(crate) name: Name<'a>,
    /// Boxed, so that the common bare key is cheap to move.
    pub(crate) extras: Option<Box<Extras>>,
}

#[derive(Clone)]
pub(crate) enum Name<'a> {
    Text(Cow<'a, str>),
    Segments(Vec<&'a str>),
    Response(Box<(Resource, Auth)>),
}

#[derive(Clone, Default)]
pub(crate) struct Extras {
    /// The keys of subjects' and groups' fences.
    pub(crate) ties: Vec<String>,
    pub(crate) ttl: Option<Duration>,
    pub(crate) load_wait: Option<Duration>,
}

impl<'a> Key<'a> {
    fn new(name: Name<'a>) -> Self {
        Self { name, extras: None }
    }

    /// The key of a response in the `cache` family.
    pub fn response(url: &str, auth: Auth) -> Result<Self, Error> {
        Ok(Self::new(Name::Response(Box::new((Resource::new(url)?, auth)))))
    }

    /// Ties the entry to a subject, so that it dies when the subject is bumped.
    ///
    /// Every `set` and load must name it, because each stores only the ties that it is given.
    /// A `get` need not; one that does misses unless the entry has that tie.
    pub fn subject(mut self, subject: Subject) -> Self {
        self.extras.get_or_insert_default().ties.push(subject.key);
        self
    }

    /// Ties the entry to a group, in the same way.
    pub fn group(mut self, group: Group) -> Self {
        self.extras.get_or_insert_default().ties.push(group.key);
        self
    }

    /// A TTL for this entry, cut to the plane's. Zero stores nothing and removes the old entry.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.extras.get_or_insert_default().ttl = Some(ttl);
        self
    }

    /// Replaces the plane's [`load_wait`](crate::Options::load_wait) for this call.
    pub fn load_wait(mut self, wait: Duration) -> Self {
        self.extras.get_or_insert_default().load_wait = Some(wait);
        self
    }

    pub(crate) fn ties(&self) -> &[String] {
        self.extras.as_ref().map_or(&[], |extras| &extras.ties)
    }
}

impl<'a> From<&'a str> for Key<'a> {
    fn from(text: &'a str) -> Self {
        Self::new(Name::Text(text.into()))
    }
}

impl<'a> From<&&'a str> for Key<'a> {
    fn from(text: &&'a str) -> Self {
        Self::from(*text)
    }
}

impl<'a> From<&'a String> for Key<'a> {
    fn from(text: &'a String) -> Self {
        Self::from(text.as_str())
    }
}

impl From<String> for Key<'_> {
    fn from(text: String) -> Self {
        Self::new(Name::Text(text.into()))
    }
}

impl<'a> From<&[&'a str]> for Key<'a> {
    fn from(segments: &[&'a str]) -> Self {
        Self::new(Name::Segments(segments.into()))
    }
}

impl<'a, const N: usize> From<[&'a str; N]> for Key<'a> {
    fn from(segments: [&'a str; N]) -> Self {
        Self::from(segments.as_slice())
    }
}

// A key may be a token.
impl fmt::Debug for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

/// Something that entries depend on, such as a user. Made by [`subject`](crate::SubCache::subject).
///
/// It belongs to the family that made it, whatever the tenant, and any plane of the same
/// keyspace can use it.
#[derive(Clone)]
pub struct Subject {
    pub(crate) key: String,
    pub(crate) life: Life,
}

impl fmt::Debug for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subject").finish_non_exhaustive()
    }
}

/// A named set of entries of one family and tenant. Made by [`group`](crate::SubCache::group).
///
/// Unlike a [`Subject`], it must be known before a load. In return, invalidating it takes one
/// request and disturbs no other load.
#[derive(Clone, Debug)]
pub struct Group {
    pub(crate) key: String,
}
