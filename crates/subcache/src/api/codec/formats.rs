//! The trait, and the codecs that stand alone.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::json_check::NullCheck;
use crate::error::BoxError;

/// A way to store values of type `V`.
pub trait Codec<V>: Send + Sync + 'static {
    /// Identifies the format in each entry, so that another codec's entry is a miss.
    fn name(&self) -> &'static str;

    /// Appends the value's bytes.
    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError>;

    /// Reads a value back. `None` makes the entry a miss.
    fn decode(&self, bytes: &[u8]) -> Option<V>;

    /// What a plane calls: [`encode`](Self::encode), given the entry's full key. A codec that wraps
    /// another must forward this and [`decode_for`](Self::decode_for).
    #[inline]
    fn encode_for(&self, key: &[u8], value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        let _ = key;
        self.encode(value, out)
    }

    /// [`decode`](Self::decode), given the entry's full key.
    #[inline]
    fn decode_for(&self, key: &[u8], bytes: &[u8]) -> Option<V> {
        let _ = key;
        self.decode(bytes)
    }
}

/// JSON, the default. It refuses what it would change: infinities, NaN, and `Some` of a null.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

impl<V: Serialize + DeserializeOwned> Codec<V> for Json {
    fn name(&self) -> &'static str {
        "json"
    }

    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        let start = out.len();
        serde_json::to_writer(&mut *out, value)?;
        static NULL: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new("null"));
        if NULL.find(&out[start..]).is_some() {
            value.serialize(NullCheck { is_in_some: false })?;
        }
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Option<V> {
        // Checking UTF-8 once is faster than the parser's check of each string.
        serde_json::from_str(simdutf8::basic::from_utf8(bytes).ok()?).ok()
    }
}

/// Bytes as they are, for `Vec<u8>`, `Bytes` and the like.
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw;

impl<V: AsRef<[u8]> + From<Vec<u8>>> Codec<V> for Raw {
    fn name(&self) -> &'static str {
        "raw"
    }

    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        out.extend_from_slice(value.as_ref());
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Option<V> {
        Some(bytes.to_vec().into())
    }
}

/// The compact `postcard` format. It has no field names, so raise the plane's
/// [`schema`](crate::Options::schema) whenever the type changes.
#[cfg(feature = "postcard")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Postcard;

#[cfg(feature = "postcard")]
impl<V: Serialize + DeserializeOwned> Codec<V> for Postcard {
    fn name(&self) -> &'static str {
        "postcard"
    }

    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        postcard::to_io(value, out)?;
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Option<V> {
        let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
        rest.is_empty().then_some(value)
    }
}
