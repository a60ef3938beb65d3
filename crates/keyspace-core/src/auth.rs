use core::fmt;

use crate::Error;
use crate::digest::{HexDigest, TOKEN_DIGITS};

/// Whom a response was computed for. It has no default: a wrong guess is a leak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Auth {
    /// A caller without credentials.
    Anonymous,
    /// A caller with the master key.
    Master,
    /// A caller with a token.
    Session(TokenDigest),
}

impl Auth {
    /// The holder of a raw token, of which only a digest is kept.
    pub fn session(token: &str) -> Self {
        Self::Session(TokenDigest { digits: HexDigest::of(token), len: TOKEN_DIGITS as u8 })
    }

    /// The holder of a token that is already digested to 16 to 64 lower-case hex digits.
    pub fn from_digest(digest: &str) -> Result<Self, Error> {
        match HexDigest::parse(digest) {
            Some(digits) if digest.len() >= 16 => {
                Ok(Self::Session(TokenDigest { digits, len: digest.len() as u8 }))
            }
            _ => Err(Error::MalformedDigest),
        }
    }

    /// The last part of a response's key.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Anonymous => "anon",
            Self::Master => "mk",
            Self::Session(digest) => digest.as_str(),
        }
    }
}

/// The digest of a token, made by [`Auth::session`] or [`Auth::from_digest`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TokenDigest {
    digits: HexDigest,
    len: u8,
}

impl TokenDigest {
    fn as_str(&self) -> &str {
        self.digits.prefix(self.len.into())
    }
}

// A raw token can look like a digest, so print neither.
impl fmt::Debug for TokenDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
