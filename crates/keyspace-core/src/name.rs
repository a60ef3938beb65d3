//! Validated names: the parts of a key that patterns spell out.

use alloc::borrow::Cow;
use alloc::boxed::Box;
use alloc::string::String;
use core::fmt;
use core::ops::Deref;
use core::str::FromStr;

use crate::{Error, Field, MAX_NAME_BYTES, segment};

/// Stands in for a namespace that is not set.
pub(crate) const UNSET: &str = "_";
pub(crate) const TENANT_MARKER: &str = "T";
pub(crate) const GENERATION_MARKER: &str = "gen";
pub(crate) const META_MARKER: &str = "meta";
/// Words that say what follows them in a key.
pub(crate) const MARKERS: [&str; 3] = [TENANT_MARKER, GENERATION_MARKER, META_MARKER];

fn is_special(c: char) -> bool {
    matches!(c, '*' | '?' | '[' | ']' | '\\' | ':' | '{' | '}') || c.is_control()
}

pub(crate) fn validate(field: Field, name: &str, reserved: &[&'static str]) -> Result<(), Error> {
    if name.is_empty() {
        return Err(Error::Empty(field));
    }
    if name.len() > MAX_NAME_BYTES {
        return Err(Error::NameTooLong(field, name.len()));
    }
    if let Some(found) = name.chars().find(|c| is_special(*c)) {
        return Err(Error::Character(field, found));
    }
    match reserved.iter().find(|word| **word == name) {
        Some(word) => Err(Error::Reserved(field, word)),
        None => Ok(()),
    }
}

/// A kind of entry: one of the three built in, or an application's own.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Family(Cow<'static, str>);

impl Family {
    /// HTTP responses, keyed by URL and [`Auth`](crate::Auth).
    pub const CACHE: Self = Self(Cow::Borrowed("cache"));
    /// Login tokens to identities.
    pub const IDN: Self = Self(Cow::Borrowed("idn"));
    /// Role closures.
    pub const ROLE: Self = Self(Cow::Borrowed("role"));

    /// Validates a family name. `gen`, `meta` and `T` are reserved.
    pub fn new(name: &str) -> Result<Self, Error> {
        validate(Field::Family, name, &MARKERS)?;
        Ok(Self(Cow::Owned(name.into())))
    }
}

/// A customer whose entries can be cleared together.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tenant(Box<str>);

impl Tenant {
    /// Validates a tenant name. An empty one is refused, so it never means "no tenant".
    pub fn new(name: &str) -> Result<Self, Error> {
        validate(Field::Tenant, name, &[UNSET])?;
        Ok(Self(name.into()))
    }

    /// The tenant of an id that may hold any character, such as the `:` of a URN.
    ///
    /// What a name may not hold is percent-encoded, and so is `%`, so distinct ids stay distinct.
    /// Make all of an application's tenants this way, or none.
    ///
    /// ```
    /// # use keyspace_core::Tenant;
    /// assert_eq!(Tenant::escaped("org:42")?.as_str(), "org%3A42");
    /// assert_eq!(Tenant::escaped("acme")?, Tenant::new("acme")?);
    /// # Ok::<(), keyspace_core::Error>(())
    /// ```
    pub fn escaped(id: &str) -> Result<Self, Error> {
        if id.len() > MAX_NAME_BYTES {
            return Err(Error::NameTooLong(Field::Tenant, id.len()));
        }
        let mut name = String::with_capacity(id.len());
        for c in id.chars() {
            match is_special(c) || c == '%' || id == UNSET {
                true => segment::push_escape(&mut name, c),
                false => name.push(c),
            }
        }
        Self::new(&name)
    }
}

/// So that whatever takes a tenant's name takes a `&Tenant` too.
impl Deref for Tenant {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

macro_rules! behaves_as_text {
    ($($name:ident),*) => {$(
        impl $name {
            /// The name as it stands in keys.
            #[inline]
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self, Error> {
                Self::new(name)
            }
        }
    )*};
}

behaves_as_text!(Family, Tenant);
