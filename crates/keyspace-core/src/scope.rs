//! The five scopes, and which keys each selects.

use alloc::string::String;

use crate::compact::{Slot, is_spelling_of};
use crate::keys::push_tenant;
use crate::{Family, Keyspace, ParsedKey, Resource, Tenant};

/// A set of entries within a keyspace that can be cleared together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope<'a> {
    /// Every entry of the keyspace.
    All,
    /// One family, with or without a tenant.
    Family(&'a Family),
    /// One tenant, in every family.
    Tenant(&'a Tenant),
    /// One tenant in one family.
    FamilyTenant(&'a Family, &'a Tenant),
    /// Every auth variant of a URL, either for one tenant or among the untenanted responses.
    Resource(Option<&'a Tenant>, &'a Resource),
}

static CACHE: Family = Family::CACHE;

impl<'a> Scope<'a> {
    /// The scope that is limited to whichever of the two is given.
    pub fn of(family: Option<&'a Family>, tenant: Option<&'a Tenant>) -> Self {
        match (family, tenant) {
            (None, None) => Self::All,
            (Some(family), None) => Self::Family(family),
            (None, Some(tenant)) => Self::Tenant(tenant),
            (Some(family), Some(tenant)) => Self::FamilyTenant(family, tenant),
        }
    }

    /// Every scope that encloses an entry, widest first.
    #[inline]
    pub fn enclosing(
        family: &'a Family,
        tenant: Option<&'a Tenant>,
        resource: Option<&'a Resource>,
    ) -> impl Iterator<Item = Self> {
        [
            Some(Self::All),
            Some(Self::Family(family)),
            tenant.map(Self::Tenant),
            tenant.map(|tenant| Self::FamilyTenant(family, tenant)),
            resource.map(|resource| Self::Resource(tenant, resource)),
        ]
        .into_iter()
        .flatten()
    }

    #[inline]
    pub(crate) fn family(self) -> Option<&'a Family> {
        match self {
            Self::All | Self::Tenant(_) => None,
            Self::Family(family) | Self::FamilyTenant(family, _) => Some(family),
            Self::Resource(..) => Some(&CACHE),
        }
    }

    #[inline]
    pub(crate) fn tenant(self) -> Option<&'a Tenant> {
        match self {
            Self::All | Self::Family(_) => None,
            Self::Tenant(tenant) | Self::FamilyTenant(_, tenant) => Some(tenant),
            Self::Resource(tenant, _) => tenant,
        }
    }
}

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
