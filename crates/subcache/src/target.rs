//! A logical key resolved to the physical keys that a call needs.

use std::time::Duration;

use keyspace_core::Rest;

use crate::client::Shared;
use crate::fence::Life;
use crate::key::Name;
use crate::options::LONGEST_WAIT;
use crate::plane::Plane;
use crate::record::Seal;
use crate::store::Keys;
use crate::{Error, Key, MAX_SUBJECTS, Scope, Tenant};

pub(crate) struct Target {
    /// The entry's key, then the fences of its scopes, then those of the ties the caller named.
    pub(crate) keys: Keys,
    pub(crate) scopes: usize,
    pub(crate) seal: Seal,
    pub(crate) ttl: Option<Duration>,
    pub(crate) load_wait: Duration,
}

impl Target {
    #[inline]
    pub(crate) fn entry(&self) -> &str {
        &self.keys[0]
    }

    pub(crate) fn fences(&self) -> impl Iterator<Item = &str> + Clone {
        self.keys.iter().skip(1)
    }

    /// Sorted, and without repeats.
    #[inline]
    pub(crate) fn ties(&self) -> impl Iterator<Item = &str> + Clone {
        (1 + self.scopes..self.keys.len()).map(|index| &self.keys[index])
    }
}

/// The shorter of two TTLs, where `None` is for ever.
pub(crate) fn shorter(a: Option<Duration>, b: Option<Duration>) -> Option<Duration> {
    a.zip(b).map(|(a, b)| a.min(b)).or(a).or(b)
}

impl Plane {
    /// A list that holds only the entry's key, and has room for its fences.
    #[inline]
    pub(crate) fn locate(&self, tenant: Option<&Tenant>, key: &Key<'_>) -> Result<Keys, Error> {
        let text;
        let segmented = if self.digests_keys { Rest::Digested } else { Rest::Segments };
        let rest = match &key.name {
            Name::Text(only) => {
                text = [only.as_ref()];
                segmented(&text)
            }
            Name::Segments(segments) => segmented(segments),
            Name::Response(response) => Rest::Response(&response.0, &response.1),
        };
        let mut keys = Keys::with_capacity(8, if key.extras.is_some() { 896 } else { 448 });
        keys.push_with(|out| self.client.keyspace.push_entry_key(out, &self.family, tenant, rest))?;
        Ok(keys)
    }

    /// Adds the fences to what [`locate`](Self::locate) returned.
    #[inline]
    pub(crate) fn aim(
        &self,
        mut keys: Keys,
        tenant: Option<&Tenant>,
        key: &Key<'_>,
    ) -> Result<Target, Error> {
        let client = &*self.client;
        let seal = Seal::new(client.app_seed, &keys[0]);
        let stripe = client.stripe_suffix(&keys[0]);
        let resource = match &key.name {
            Name::Response(response) => Some(&response.0),
            Name::Text(_) | Name::Segments(_) => None,
        };
        Scope::enclosing(&self.family, tenant, resource).for_each(|scope| {
            keys.push_with(|out| {
                client.keyspace.push_fence_key(out, scope);
                out.push_str(stripe);
            });
        });
        let scopes = keys.len() - 1;
        let (mut ttl, mut load_wait) = (self.settings.ttl, self.settings.load_wait);
        if let Some(extras) = &key.extras {
            let ties = client.checked_ties(extras.ties.iter().map(String::as_str))?;
            ties.into_iter().for_each(|tie| keys.push(tie));
            ttl = shorter(ttl, extras.ttl);
            load_wait = extras.load_wait.unwrap_or(load_wait);
        }
        Ok(Target { keys, scopes, seal, ttl, load_wait: load_wait.min(LONGEST_WAIT) })
    }

    pub(crate) fn target(&self, tenant: Option<&Tenant>, key: &Key<'_>) -> Result<Target, Error> {
        self.aim(self.locate(tenant, key)?, tenant, key)
    }

    /// How long the store keeps an entry with this TTL.
    pub(crate) fn retention(&self, ttl: Option<Duration>) -> Option<Duration> {
        ttl.map(|ttl| ttl.saturating_add(self.settings.stale_if_error))
    }

    /// The life of fences for an entry that is written up to `delay` from now.
    pub(crate) fn fence_life(&self, target: &Target, delay: Duration) -> Life {
        Life::outlasting(self.retention(self.settings.ttl.or(target.ttl)), delay)
    }
}

impl Shared {
    /// Sorts ties and drops repeats.
    pub(crate) fn checked_ties<'t>(
        &self,
        ties: impl Iterator<Item = &'t str>,
    ) -> Result<Vec<&'t str>, Error> {
        let mut ties: Vec<_> = ties.collect();
        ties.sort_unstable();
        ties.dedup();
        if ties.len() > MAX_SUBJECTS {
            let count = ties.len();
            return Err(Error::invalid(format!(
                "the entry has {count} subjects; the limit is {MAX_SUBJECTS}"
            )));
        }
        ties.iter().try_for_each(|tie| self.check_tie(tie))?;
        Ok(ties)
    }

    /// Bumps in another keyspace would not touch this one's churn.
    pub(crate) fn check_tie(&self, tie: &str) -> Result<(), Error> {
        match tie.strip_prefix(self.keyspace.root_prefix()) {
            Some(name) if name.starts_with(':') => Ok(()),
            _ => Err(Error::invalid("the subject or group belongs to another keyspace")),
        }
    }

    /// How a record names the tie with this key.
    #[inline]
    pub(crate) fn tie_name<'t>(&self, key: &'t str) -> &'t str {
        &key[self.keyspace.root_prefix().len()..]
    }

    pub(crate) fn tie_key(&self, name: &str) -> String {
        [self.keyspace.root_prefix(), name].concat()
    }
}
