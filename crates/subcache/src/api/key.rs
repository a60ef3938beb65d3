//! What callers name: entries, and the subjects and groups that entries depend on.

use std::marker::PhantomData;
use std::time::Duration;

use derive_more::{Display, From, Into};
use keyspace_core::{Auth, Resource, Rest};

use super::to_key::{Name, Secret, Segments, ToKey};
use crate::error::Error;
use crate::fences::{FenceId, FenceTtl};

/// An entry's logical key, with any settings for this one call.
///
/// Every [`ToKey`] value and any array of segments converts into it, so most calls just pass
/// those. `K` is the plane's [type of key](crate::SubCache::keyed).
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
#[derive(derive_more::Debug)]
#[debug("Key {{ .. }}")] // It may be a token.
pub struct Key<'a, K = AnyKey> {
    name: Name<'a>,
    /// Boxed, so that the common bare key is cheap to move.
    extras: Option<Box<Extras>>,
    of: PhantomData<fn() -> K>,
}

/// The type of key of a plane that takes every kind.
#[derive(Clone, Copy, Debug)]
pub enum AnyKey {}

#[derive(Clone, Default)]
struct Extras {
    tags: Vec<FenceId<'static>>,
    ttl: Option<Duration>,
    load_wait: Option<Duration>,
}

impl Key<'_> {
    /// The key of a response in the `cache` family.
    pub fn response(url: &str, auth: Auth) -> Result<Self, Error> {
        Ok(Self::new(Name::Response(Box::new((Resource::new(url)?, auth)))))
    }

    fn of_parts(parts: impl Iterator<Item: ToKey>) -> Self {
        let mut segments = Box::<Segments>::default();
        parts.for_each(|part| ToKey::push_segments(&part, &mut segments));
        Self::new(Name::Segments(segments))
    }
}

impl<'a, K> Key<'a, K> {
    #[inline]
    fn new(name: Name<'a>) -> Self {
        Self { name, extras: None, of: PhantomData }
    }

    /// The same key, borrowing nothing.
    pub fn into_owned(self) -> Key<'static, K> {
        Key { name: self.name.into_owned(), extras: self.extras, of: PhantomData }
    }

    /// What a caller gave, once the compiler has checked its type.
    #[inline]
    pub(super) fn checked(key: impl Into<Self>) -> Key<'a> {
        let Self { name, extras, .. } = key.into();
        Key { name, extras, of: PhantomData }
    }

    /// Tags the entry with a subject, so that it dies when the subject is bumped.
    ///
    /// Every `set` and load must name it, because each stores only the tags that it is given.
    /// A `get` need not; one that does misses unless the entry has that tag.
    pub fn subject(mut self, subject: Subject) -> Self {
        self.extras.get_or_insert_default().tags.push(subject.fence);
        self
    }

    /// Tags the entry with a group, in the same way.
    pub fn group(mut self, group: Group) -> Self {
        self.extras.get_or_insert_default().tags.push(group.fence);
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

    #[inline]
    pub(super) fn tags(&self) -> &[FenceId<'static>] {
        self.extras.as_ref().map_or(&[], |extras| &extras.tags)
    }

    #[inline]
    pub(super) fn own_ttl(&self) -> Option<Duration> {
        self.extras.as_ref()?.ttl
    }

    pub(super) fn own_load_wait(&self) -> Option<Duration> {
        self.extras.as_ref()?.load_wait
    }

    #[inline]
    pub(super) fn resource(&self) -> Option<&Resource> {
        if let Name::Response(response) = &self.name { Some(&response.0) } else { None }
    }

    /// Lends the part of the entry's key that this names.
    #[inline]
    pub(super) fn with_rest<T>(&self, is_secret: bool, build: impl FnOnce(Rest<'_>) -> T) -> T {
        let segmented = if is_secret { Rest::Digested } else { Rest::Segments };
        let (text, list);
        build(match &self.name {
            Name::Text(only) => {
                text = [only.as_ref()];
                segmented(&text)
            }
            Name::Segments(segments) => {
                list = segments.list();
                if segments.is_secret() { Rest::Digested(&list) } else { segmented(&list) }
            }
            Name::Response(response) => Rest::Response(&response.0, &response.1),
        })
    }
}

impl<K> Clone for Key<'_, K> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), extras: self.extras.clone(), of: PhantomData }
    }
}

impl<'a, T: ToKey + 'a> From<T> for Key<'a> {
    #[inline]
    fn from(value: T) -> Self {
        Self::new(T::into_key_name(value))
    }
}

impl From<&[&str]> for Key<'_> {
    fn from(list: &[&str]) -> Self {
        Self::of_parts(list.iter())
    }
}

impl From<Secret<&[&str]>> for Key<'_> {
    fn from(Secret(list): Secret<&[&str]>) -> Self {
        Self::of_parts(list.iter().map(Secret))
    }
}

impl<const N: usize> From<[&str; N]> for Key<'_> {
    fn from(segments: [&str; N]) -> Self {
        Self::from(segments.as_slice())
    }
}

impl<'a, K: ToKey + 'a> From<K> for Key<'a, K> {
    fn from(value: K) -> Self {
        Self::new(K::into_key_name(value))
    }
}

impl<'a, K: ToKey> From<&'a K> for Key<'a, K> {
    fn from(value: &'a K) -> Self {
        Self::new(K::key_name(value))
    }
}

impl<'a> From<&'a str> for Key<'a, String> {
    fn from(text: &'a str) -> Self {
        Self::new(ToKey::key_name(text))
    }
}

impl From<Secret<&str>> for Key<'_, Secret<String>> {
    fn from(secret: Secret<&str>) -> Self {
        Self::new(ToKey::key_name(&secret).into_owned())
    }
}

/// Something that entries depend on, such as a user. Any plane of the keyspace can use it.
///
/// [`Client::subject`](crate::Client::subject) names one for the whole keyspace, and
/// [`SubCache::subject`](crate::SubCache::subject) one whose id is its family's own.
#[derive(Clone, derive_more::Debug)]
#[debug("Subject {{ .. }}")]
pub struct Subject {
    pub(super) fence: FenceId<'static>,
    /// That of its family's plane, if it has a family.
    pub(super) ttl: Option<FenceTtl>,
}

/// A named set of entries of one family and tenant. Made by [`group`](crate::SubCache::group).
///
/// Unlike a [`Subject`], it must be known before a load. In return, invalidating it takes one
/// request and disturbs no other load.
#[derive(Clone, Debug)]
pub struct Group {
    pub(super) fence: FenceId<'static>,
}

/// The value of a subject's counter. Only equality says whether it is still current.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, From, Into)]
pub struct Generation(u64);

impl Generation {
    /// What a bump returns when it had to delete the counter.
    pub(super) const NEVER_CURRENT: Self = Self(0);
}
