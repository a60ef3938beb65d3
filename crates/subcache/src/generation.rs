//! Subjects' counters, and groups.

use std::fmt;
use std::time::Duration;

use crate::client::Shared;
use crate::dispatch::Kind;
use crate::fence::{Life, kept_counter, parse_counter};
use crate::near::Dependency;
use crate::store::Action;
use crate::{Error, ErrorKind, Group, Resource, SubCache, Subject};

/// Each further try needs the counter to have vanished again in between.
const BUMP_TRIES: usize = 4;

/// The value of a subject's counter. Only equality says whether it is still current.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Generation(u64);

impl Generation {
    /// What a bump returns when it had to delete the counter.
    const NEVER_CURRENT: Self = Self(0);
}

impl From<u64> for Generation {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl From<Generation> for u64 {
    fn from(generation: Generation) -> Self {
        generation.0
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Shared {
    async fn generation(&self, subject: &Subject) -> Result<Generation, Error> {
        self.check_tie(&subject.key)?;
        let keep = self.keep(&subject.key, subject.life, self.now());
        Ok(Generation(match kept_counter(&self.dispatcher.write_one(Kind::Write, keep).await?) {
            Some((number, _)) => number,
            None => self.repair(&subject.key, subject.life).await?.0,
        }))
    }

    async fn bump(&self, subject: &Subject) -> Result<Generation, Error> {
        self.check_tie(&subject.key)?;
        let _change = self.changes.begin(Dependency::key(&subject.key));
        // Churn goes first. A load that learns of this subject reads the subject and then churn,
        // so if it sees the new generation, it also sees that something was bumped.
        let churn = Action::Delete.on(&self.churn_key);
        let churned = match self.dispatcher.write_one(Kind::Invalidation, churn).await {
            // The primary has it, so the subject can still be revoked there.
            Err(error) if error.kind() == ErrorKind::Unconfirmed => Err(error),
            result => Ok(result?),
        };
        let generation = match self.advance(subject).await {
            Ok(Some(number)) => Generation(number),
            Err(error) if error.kind() != ErrorKind::Refused => return Err(error),
            // Deleting has the same effect, and works on a full server.
            _ => self.remove(&subject.key).await.map(|()| Generation::NEVER_CURRENT)?,
        };
        churned.map(|_| generation)
    }

    /// Moves the counter to a value that no other bump returns.
    ///
    /// Creating is a step apart from incrementing, which a network may deliver twice.
    async fn advance(&self, Subject { key, life }: &Subject) -> Result<Option<u64>, Error> {
        let apply = |action: Action| self.dispatcher.write_one(Kind::Invalidation, action.on(key));
        for _ in 0..BUMP_TRIES {
            if let Some((number, _)) = kept_counter(&apply(Action::Increment).await?) {
                return Ok(Some(number));
            }
            let seed = self.seed(self.now());
            let keep = Action::Keep { initial: seed.to_string().into(), ttl: life.granted };
            match kept_counter(&apply(keep).await?) {
                Some((number, _)) if number == seed => return Ok(Some(seed)),
                Some(_) => {}
                None => drop(apply(Action::Delete).await?),
            }
        }
        Ok(None)
    }
}

impl<V> SubCache<V> {
    /// A subject of this plane's family, such as a user id. The id is stored as it is, so it
    /// must not be a secret.
    pub fn subject(&self, id: &str) -> Result<Subject, Error> {
        let plane = self.plane();
        let key = plane.client.keyspace.generation_key(&plane.family, id)?;
        Ok(Subject { key, life: self.counter_life() })
    }

    fn counter_life(&self) -> Life {
        Life::outlasting(self.plane().settings.ttl, Duration::ZERO)
    }

    /// The least life of a counter that [`generation`](Self::generation) reads or a bump
    /// creates: twice the plane's TTL, rounded up to a second.
    pub fn generation_ttl(&self) -> Option<Duration> {
        self.counter_life().granted
    }

    /// The subject's present generation. Its counter is created if it is missing.
    pub async fn generation(&self, subject: &Subject) -> Result<Generation, Error> {
        self.plane().observe("generation", self.plane().client.generation(subject)).await
    }

    /// Whether the subject is known not to have been bumped since it had `generation`.
    pub async fn generation_current(
        &self,
        subject: &Subject,
        generation: Generation,
    ) -> Result<bool, Error> {
        let client = &self.plane().client;
        self.plane().counted(client.check_tie(&subject.key))?;
        let read = client.dispatcher.read_one(&subject.key);
        let counter = self.plane().observe("generation", read).await?;
        Ok(counter.and_then(|value| parse_counter(&value)) == Some(generation.0))
    }

    /// Invalidates every entry that is tied to the subject, in every family and tenant.
    ///
    /// Returns the new generation. On a full server, that is one which is never current.
    pub async fn bump_generation(&self, subject: &Subject) -> Result<Generation, Error> {
        self.plane().observe("bump", self.plane().client.bump(subject)).await
    }

    /// A group in this plane's family and tenant. Only a digest of the name is stored.
    pub fn group(&self, name: &str) -> Result<Group, Error> {
        let (plane, name) = (self.plane(), Resource::new(name)?);
        let key = plane.client.keyspace.group_key(&plane.family, self.tenant.as_ref(), &name);
        Ok(Group { key })
    }

    /// Invalidates every entry that is tied to the group.
    pub async fn invalidate_group(&self, group: &Group) -> Result<(), Error> {
        let plane = self.plane();
        plane.counted(plane.client.check_tie(&group.key))?;
        plane.observe("invalidate", plane.client.remove(&group.key)).await
    }
}
