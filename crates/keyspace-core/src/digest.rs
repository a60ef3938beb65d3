//! SHA-256 as hex text, without allocating.

use core::fmt;

use sha2::{Digest, Sha256};

use crate::keys::check_length;
use crate::{Error, Field};

/// How many hex digits of a token's SHA-256 stand for it in a key.
pub(crate) const TOKEN_DIGITS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct HexDigest([u8; 64]);

impl HexDigest {
    pub(crate) fn of(text: &str) -> Self {
        Self::from_bytes(&Sha256::digest(text).into())
    }

    pub(crate) fn from_bytes(digest: &[u8; 32]) -> Self {
        let mut digits = [0; 64];
        hex::encode_to_slice(digest, &mut digits).expect("32 bytes fill 64 digits");
        Self(digits)
    }

    /// Pads with zeroes. `None` unless `text` is at most 64 lower-case hex digits.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut digits = [b'0'; 64];
        digits.get_mut(..text.len())?.copy_from_slice(text.as_bytes());
        is_lower_hex(text).then_some(Self(digits))
    }

    pub(crate) fn prefix(&self, digits: usize) -> &str {
        core::str::from_utf8(&self.0[..digits]).expect("hex digits are ASCII")
    }
}

pub(crate) fn is_lower_hex(text: &str) -> bool {
    text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

/// A URL, held as its SHA-256 because URLs can carry secrets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Resource(HexDigest);

impl Resource {
    /// Digests `url` exactly as written.
    pub fn new(url: &str) -> Result<Self, Error> {
        check_length(Field::Url, url.len())?;
        Ok(Self(HexDigest::of(url)))
    }

    /// The 64 hex digits that stand in keys.
    pub fn as_str(&self) -> &str {
        self.0.prefix(64)
    }
}

impl fmt::Debug for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Resource").field(&self.as_str()).finish()
    }
}
