use core::fmt;

use crate::limits::{MAX_KEY_BYTES, MAX_NAME_BYTES};

/// The input that an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field {
    /// The first part of every key.
    Root,
    /// The second part of every key.
    Version,
    /// The application's id.
    AppId,
    /// The URL of the application's server.
    ServerUrl,
    /// The namespace within an application.
    Namespace,
    /// The kind of entry.
    Family,
    /// The tenant.
    Tenant,
    /// A logical key, as the sum of its segments.
    Key,
    /// The URL of a response.
    Url,
    /// The id of a subject.
    Subject,
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Root => "root",
            Self::Version => "version",
            Self::AppId => "app id",
            Self::ServerUrl => "server URL",
            Self::Namespace => "namespace",
            Self::Family => "family",
            Self::Tenant => "tenant",
            Self::Key => "key",
            Self::Url => "URL",
            Self::Subject => "subject",
        })
    }
}

/// Why an input was refused. It never repeats the input, which may be a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A name is empty.
    Empty(Field),
    /// A name holds a character that is special in keys, patterns or terminals.
    Character(Field, char),
    /// A name is one that the layout keeps for itself.
    Reserved(Field, &'static str),
    /// A name has this many bytes, more than [`MAX_NAME_BYTES`].
    NameTooLong(Field, usize),
    /// A key, URL or subject has this many bytes, more than [`MAX_KEY_BYTES`].
    KeyTooLong(Field, usize),
    /// A key has no segments.
    NoSegments,
    /// Segments were given for the `cache` family, or a URL for another.
    WrongKeyForFamily,
    /// A token digest is not 16 to 64 lower-case hex digits.
    MalformedDigest,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty(field) => write!(f, "the {field} is empty"),
            Self::Character(Field::Tenant, ':') => {
                f.write_str("the tenant may not contain ':'; `Tenant::escaped` takes any id")
            }
            Self::Character(field, found) => write!(f, "the {field} may not contain {found:?}"),
            Self::Reserved(field, name) => write!(f, "the {field} name `{name}` is reserved"),
            Self::NameTooLong(field, len) => {
                write!(f, "the {field} has {len} bytes; the limit is {MAX_NAME_BYTES}")
            }
            Self::KeyTooLong(field, len) => {
                write!(f, "the {field} has {len} bytes; the limit is {MAX_KEY_BYTES}")
            }
            Self::NoSegments => f.write_str("a key needs at least one segment"),
            Self::WrongKeyForFamily => {
                f.write_str("the `cache` family, and no other, is keyed by a URL and an auth")
            }
            Self::MalformedDigest => {
                f.write_str("an auth digest must be 16 to 64 lower-case hex digits")
            }
        }
    }
}

impl core::error::Error for Error {}

#[inline]
pub(crate) fn check_length(field: Field, len: usize) -> Result<(), Error> {
    if len > MAX_KEY_BYTES { Err(Error::KeyTooLong(field, len)) } else { Ok(()) }
}
