use alloc::format;
use alloc::string::String;
use core::fmt;
use core::hash::{Hash, Hasher};

use crate::compact::{Slot, is_spelling_of};
use crate::digest::HexDigest;
use crate::error::check_length;
use crate::limits::APP_SCOPE_DIGITS;
use crate::name::{UNSET, validate};
use crate::{AppDigest, Error, Family, Field, ParsedKey, Resource, Rest, Scope, Tenant, segment};

/// One namespace of one application: the source of its keys and patterns.
///
/// Keyspaces compare, hash and print by their [root prefix](Self::root_prefix).
#[derive(Clone)]
pub struct Keyspace {
    root_prefix: String,
    app_id: String,
    app_digest: AppDigest,
}

impl Keyspace {
    /// The keyspace with root `parse-stack`, version `v1` and no namespace.
    pub fn new(app_id: &str, server_url: &str) -> Result<Self, Error> {
        let app_digest = AppDigest::new(app_id, server_url)?;
        let digits = HexDigest::from_bytes(app_digest.as_bytes());
        let app_scope = digits.prefix(APP_SCOPE_DIGITS);
        Ok(Self {
            root_prefix: format!("parse-stack:v1:{app_scope}:{UNSET}"),
            app_id: app_id.into(),
            app_digest,
        })
    }

    /// Sets the first part of every key.
    pub fn with_root(self, root: &str) -> Result<Self, Error> {
        validate(Field::Root, root, &[])?;
        let [_, version, app_scope, namespace] = self.parts();
        Ok(Self { root_prefix: [root, version, app_scope, namespace].join(":"), ..self })
    }

    /// Sets the second part of every key.
    pub fn with_version(self, version: &str) -> Result<Self, Error> {
        validate(Field::Version, version, &[])?;
        let [root, _, app_scope, namespace] = self.parts();
        Ok(Self { root_prefix: [root, version, app_scope, namespace].join(":"), ..self })
    }

    /// Sets the namespace. One trailing `:` is dropped, and an empty name unsets it.
    pub fn with_namespace(self, namespace: &str) -> Result<Self, Error> {
        let namespace = match namespace.strip_suffix(':').unwrap_or(namespace) {
            "" => UNSET,
            name => validate(Field::Namespace, name, &[UNSET]).map(|()| name)?,
        };
        let [root, version, app_scope, _] = self.parts();
        Ok(Self { root_prefix: [root, version, app_scope, namespace].join(":"), ..self })
    }

    /// `<root>:<version>:<app scope>:<namespace>`, with which every key begins.
    #[inline]
    pub fn root_prefix(&self) -> &str {
        &self.root_prefix
    }

    /// The app id as it was given.
    pub fn app_id(&self) -> &str {
        &self.app_id
    }

    /// The digest that the app scope abbreviates.
    pub fn app_digest(&self) -> &AppDigest {
        &self.app_digest
    }

    fn parts(&self) -> [&str; 4] {
        let mut parts = self.root_prefix.split(':');
        core::array::from_fn(|_| parts.next().unwrap_or_default())
    }
}

/// Building keys.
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
        rest.push(out, tenant.is_none());
    }

    /// The key of a subject's counter. Subjects belong to a family, never to a tenant.
    pub fn generation_key(&self, family: &Family, subject: &str) -> Result<String, Error> {
        check_length(Field::Subject, subject.len())?;
        let mut key = [self.root_prefix(), ":", family.as_str(), ":gen:"].concat();
        segment::push(&mut key, subject);
        Ok(key)
    }

    /// The key of the counter of a subject that belongs to no family. Its id is made as an entry's
    /// key is, and the reserved name `gen` stands in for the family.
    pub fn subject_key(&self, id: Rest<'_>) -> Result<String, Error> {
        id.validate(&Family::ROLE).map_err(|error| match error {
            Error::KeyTooLong(_, len) => Error::KeyTooLong(Field::Subject, len),
            error => error,
        })?;
        let mut key = [self.root_prefix(), ":gen:gen"].concat();
        id.push(&mut key, false);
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

    /// The key of the record of which servers' histories this keyspace belongs to.
    pub fn marker_key(&self) -> String {
        [self.root_prefix(), ":meta:history"].concat()
    }

    /// The key that tells writers how long readers may serve their copies unconfirmed.
    pub fn read_lease_key(&self) -> String {
        [self.root_prefix(), ":meta:lease"].concat()
    }

    /// What the key of every hold in this keyspace begins with.
    pub fn hold_prefix(&self) -> String {
        [self.root_prefix(), ":meta:hold:"].concat()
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
    fn push_family(&self, out: &mut String, family: &Family) {
        out.push_str(self.root_prefix());
        out.push(':');
        out.push_str(family.as_str());
    }
}

#[inline]
fn push_tenant(out: &mut String, tenant: Option<&Tenant>) {
    if let Some(tenant) = tenant {
        out.push_str(":T:");
        out.push_str(tenant.as_str());
    }
}

/// Which keys a scope selects.
impl Keyspace {
    /// The longest text with which every key of the scope begins. It has no glob characters.
    pub fn prefix(&self, scope: Scope<'_>) -> String {
        let mut prefix = String::new();
        match scope.family() {
            Some(family) => {
                self.push_family(&mut prefix, family);
                push_tenant(&mut prefix, scope.tenant());
            }
            None => prefix.push_str(self.root_prefix()),
        }
        if let Scope::Resource(_, resource) = scope {
            prefix.extend([":", resource.as_str()]);
        }
        prefix + ":"
    }

    /// The scope's glob, as Redis `SCAN MATCH` takes it.
    ///
    /// No glob is exact for [`Scope::Tenant`]; test keys with [`selects`](Self::selects).
    pub fn pattern(&self, scope: Scope<'_>) -> Option<String> {
        (!matches!(scope, Scope::Tenant(_))).then(|| self.prefix(scope) + "*")
    }

    /// Whether `key`, plain or [compacted](crate::compact), names an entry in the scope.
    ///
    /// Counters, epochs and fences are not entries.
    pub fn selects(&self, scope: Scope<'_>, key: &str) -> bool {
        ParsedKey::new(key).is_some_and(|key| key.is_entry() && self.encloses(scope, &key))
    }

    /// Whether a key of any kind lies within the scope.
    pub fn encloses(&self, scope: Scope<'_>, key: &ParsedKey<'_>) -> bool {
        let [root, version, app_scope, namespace] = self.parts();
        let has_tenant = |tenant: &Tenant| {
            key.tenant.is_some_and(|found| is_spelling_of(Slot::Tenant, tenant.as_str(), found))
        };
        key.app_scope == app_scope
            && is_spelling_of(Slot::Root, root, key.root)
            && is_spelling_of(Slot::Version, version, key.version)
            && is_spelling_of(Slot::Namespace, namespace, key.namespace)
            && scope.family().is_none_or(|family| {
                key.family.is_some_and(|found| is_spelling_of(Slot::Family, family.as_str(), found))
            })
            && scope.tenant().is_none_or(has_tenant)
            && match scope {
                Scope::Resource(tenant, resource) => {
                    tenant.is_some() == key.tenant.is_some()
                        && key.rest.split_once(':').is_some_and(|(url, _)| url == resource.as_str())
                }
                _ => true,
            }
    }
}

impl PartialEq for Keyspace {
    fn eq(&self, other: &Self) -> bool {
        self.root_prefix == other.root_prefix
    }
}

impl Eq for Keyspace {}

impl Hash for Keyspace {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.root_prefix.hash(state);
    }
}

impl fmt::Display for Keyspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.root_prefix)
    }
}

impl fmt::Debug for Keyspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keyspace").field(&self.root_prefix).finish()
    }
}
