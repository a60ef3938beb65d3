//! Building the keys of entries, counters and fences.

use alloc::string::String;
use core::fmt;

use crate::digest::{HexDigest, TOKEN_DIGITS};
use crate::name::MARKERS;
use crate::{Auth, Error, Family, Field, Keyspace, Resource, Scope, Tenant, segment};

/// The longest logical key, URL or subject id.
pub const MAX_KEY_BYTES: usize = 64 * 1024;

#[inline]
pub(crate) fn check_length(field: Field, len: usize) -> Result<(), Error> {
    if len > MAX_KEY_BYTES { Err(Error::KeyTooLong(field, len)) } else { Ok(()) }
}

/// What tells an entry from the others of its family and tenant.
#[derive(Clone, Copy)]
pub enum Rest<'a> {
    /// One or more pieces of any text.
    Segments(&'a [&'a str]),
    /// The same, each replaced by the first 32 hex digits of its SHA-256.
    Digested(&'a [&'a str]),
    /// A URL and whom it was fetched for. The `cache` family takes this and nothing else.
    Response(&'a Resource, &'a Auth),
}

impl fmt::Debug for Rest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rest").finish_non_exhaustive()
    }
}

impl Rest<'_> {
    /// Checks the input, and returns its length in a key if nothing needs escaping.
    #[inline]
    fn validate(&self, family: &Family) -> Result<usize, Error> {
        if matches!(self, Self::Response(..)) != (*family == Family::CACHE) {
            return Err(Error::WrongKeyForFamily);
        }
        let joined_len = |segments: &[&str]| {
            let separators = segments.len().checked_sub(1).ok_or(Error::NoSegments)?;
            let len = separators + segments.iter().map(|segment| segment.len()).sum::<usize>();
            check_length(Field::Key, len).map(|()| len)
        };
        match *self {
            Self::Segments(segments) => joined_len(segments),
            Self::Digested(segments) => {
                joined_len(segments).map(|_| segments.len() * (TOKEN_DIGITS + 1))
            }
            Self::Response(..) => Ok(64 + 1 + 64),
        }
    }
}

impl Keyspace {
    /// The key of an entry outside the `cache` family.
    #[inline]
    pub fn key(
        &self,
        family: &Family,
        tenant: Option<&Tenant>,
        segments: &[&str],
    ) -> Result<String, Error> {
        self.entry_key(family, tenant, Rest::Segments(segments))
    }

    /// The key of any entry.
    #[inline]
    pub fn entry_key(
        &self,
        family: &Family,
        tenant: Option<&Tenant>,
        rest: Rest<'_>,
    ) -> Result<String, Error> {
        let tenant_len = tenant.map_or(0, |tenant| ":T:".len() + tenant.as_str().len());
        let prefix_len = self.root_prefix().len() + 1 + family.as_str().len() + tenant_len;
        let mut key = String::with_capacity(prefix_len + 1 + rest.validate(family)?);
        self.push_valid_entry_key(&mut key, family, tenant, rest);
        Ok(key)
    }

    /// Appends [`entry_key`](Self::entry_key) to a buffer, or leaves the buffer as it was.
    #[inline]
    pub fn push_entry_key(
        &self,
        out: &mut String,
        family: &Family,
        tenant: Option<&Tenant>,
        rest: Rest<'_>,
    ) -> Result<(), Error> {
        rest.validate(family)?;
        self.push_valid_entry_key(out, family, tenant, rest);
        Ok(())
    }

    #[inline]
    fn push_valid_entry_key(
        &self,
        out: &mut String,
        family: &Family,
        tenant: Option<&Tenant>,
        rest: Rest<'_>,
    ) {
        self.push_family(out, family);
        push_tenant(out, tenant);
        match rest {
            Rest::Segments(mut segments) => {
                // Only here, straight after the family, would a marker be believed.
                if let (None, [first, tail @ ..]) = (tenant, segments)
                    && !tail.is_empty()
                    && MARKERS.contains(first)
                {
                    out.push(':');
                    segment::push_disguised(out, first);
                    segments = tail;
                }
                for text in segments {
                    out.push(':');
                    segment::push(out, text);
                }
            }
            Rest::Digested(segments) => {
                for text in segments {
                    out.push(':');
                    out.push_str(HexDigest::of(text).prefix(TOKEN_DIGITS));
                }
            }
            Rest::Response(resource, auth) => {
                out.extend([":", resource.as_str(), ":", auth.as_str()]);
            }
        }
    }

    /// The key of a subject's counter. Subjects belong to a family, never to a tenant.
    pub fn generation_key(&self, family: &Family, subject: &str) -> Result<String, Error> {
        check_length(Field::Subject, subject.len())?;
        let mut key = [self.root_prefix(), ":", family.as_str(), ":gen:"].concat();
        segment::push(&mut key, subject);
        Ok(key)
    }

    /// The key of a family's epoch mark.
    pub fn epoch_key(&self, family: &Family) -> String {
        [self.root_prefix(), ":", family.as_str(), ":meta:epoch"].concat()
    }

    /// The key of the fence that every bump in this keyspace removes.
    pub fn churn_key(&self) -> String {
        [self.root_prefix(), ":meta:churn"].concat()
    }

    /// The key of the fence of a named group of entries. The name is digested.
    pub fn group_key(&self, family: &Family, tenant: Option<&Tenant>, group: &Resource) -> String {
        let mut key =
            [self.root_prefix(), ":", family.as_str(), ":meta:G:", group.as_str()].concat();
        push_tenant(&mut key, tenant);
        key
    }

    /// Appends the key of a scope's fence to a buffer.
    #[inline]
    pub fn push_fence_key(&self, out: &mut String, scope: Scope<'_>) {
        match scope.family() {
            Some(family) => self.push_family(out, family),
            None => out.push_str(self.root_prefix()),
        }
        match scope {
            Scope::All | Scope::Family(_) => out.push_str(":meta:all"),
            Scope::Tenant(_) | Scope::FamilyTenant(..) => out.push_str(":meta"),
            Scope::Resource(_, resource) => out.extend([":meta:R:", resource.as_str()]),
        }
        push_tenant(out, scope.tenant());
    }

    #[inline]
    pub(crate) fn push_family(&self, out: &mut String, family: &Family) {
        out.push_str(self.root_prefix());
        out.push(':');
        out.push_str(family.as_str());
    }
}

#[inline]
pub(crate) fn push_tenant(out: &mut String, tenant: Option<&Tenant>) {
    if let Some(tenant) = tenant {
        out.push_str(":T:");
        out.push_str(tenant.as_str());
    }
}
