//! The small world that the workload acts on.

use std::sync::LazyLock;

use subcache::{Auth, Family, Key, Resource, Scope, Tenant};

pub(crate) static FAMILIES: [Family; 3] = [Family::IDN, Family::ROLE, Family::CACHE];
const RESPONSES: usize = 2;
/// One name is a prefix of the other.
pub(crate) static TENANTS: LazyLock<[Tenant; 2]> =
    LazyLock::new(|| ["a", "ab"].map(|name| Tenant::new(name).expect("a valid name")));
const NAMES: [&str; 4] = ["k", "T:a:k", "gen:0", ""];
const URLS: [&str; 2] = ["/x", "/y"];
static RESOURCES: LazyLock<[Resource; 2]> =
    LazyLock::new(|| URLS.map(|url| Resource::new(url).expect("a short URL")));
pub(crate) const SUBJECTS: usize = 2;

/// Where an entry lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Slot {
    pub(crate) family: usize,
    pub(crate) tenant: Option<usize>,
    name: usize,
}

/// Something that an invalidation names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cover {
    Key(Slot),
    Scope(Option<usize>, Option<usize>),
    Resource(Option<usize>, usize),
    Subject(usize),
    Group(usize, Option<usize>),
}

impl Slot {
    /// Any slot.
    pub fn random(random: &mut fastrand::Rng) -> Self {
        let tenant = random.usize(..=TENANTS.len()).checked_sub(1);
        Self { family: random.usize(..FAMILIES.len()), tenant, name: random.usize(..NAMES.len()) }
    }

    /// Another slot of the same plane.
    pub(crate) fn sibling(self) -> Self {
        Self { name: self.name ^ 1, ..self }
    }

    pub(crate) fn key(self) -> Key<'static> {
        match self.family {
            RESPONSES => {
                let auth = [Auth::Anonymous, Auth::Master][self.name % 2];
                Key::response(URLS[self.name / 2], auth).expect("a short URL")
            }
            _ => NAMES[self.name].into(),
        }
    }

    /// One that encloses the slot, or would if it belonged to some other tenant.
    pub(crate) fn random_scope(self, random: &mut fastrand::Rng) -> Cover {
        let tenant =
            if random.u8(..3) == 0 { Some(random.usize(..TENANTS.len())) } else { self.tenant };
        random.choice(Self { tenant, ..self }.scopes()).expect("every slot has scopes")
    }

    /// The scopes that enclose the slot, worked out apart from the code under test.
    pub(crate) fn scopes(self) -> Vec<Cover> {
        let family = Some(self.family);
        let mut scopes = vec![Cover::Scope(None, None), Cover::Scope(family, None)];
        if self.tenant.is_some() {
            scopes.extend([Cover::Scope(None, self.tenant), Cover::Scope(family, self.tenant)]);
        }
        if self.family == RESPONSES {
            scopes.push(Cover::Resource(self.tenant, self.name / 2));
        }
        scopes
    }
}

impl Cover {
    pub(crate) fn scope(self) -> Option<Scope<'static>> {
        let named = |tenant: Option<usize>| tenant.map(|tenant| &TENANTS[tenant]);
        match self {
            Self::Scope(family, tenant) => {
                Some(Scope::of(family.map(|f| &FAMILIES[f]), named(tenant)))
            }
            Self::Resource(tenant, url) => Some(Scope::Resource(named(tenant), &RESOURCES[url])),
            Self::Key(_) | Self::Subject(_) | Self::Group(..) => None,
        }
    }
}
