use lz4_flex::block;

use super::Codec;
use crate::error::BoxError;
use crate::format::Encoding;

/// Smaller values share a packet with their fences anyway.
const LEAST_BYTES: usize = 1024;
/// No LZ4 block expands further than this.
const MOST_RATIO: usize = 255;
/// The inner codec, and the expanded length or else zero.
const HEADER_BYTES: usize = 2 + 4;

/// Another codec, with values of 1 KiB or more compressed by LZ4 where that makes them smaller.
///
/// ```
/// # use subcache::*;
/// use subcache::codec::{Compressed, Json};
///
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// let options = Options::with_codec(Compressed::new(Json)).max_value_bytes(1000);
/// let pages = client.plane(Family::new("page")?, options)?;
/// let page = "<p>Hello</p>".repeat(5000);
/// pages.set("home", &page).await?;
/// assert_eq!(pages.get("home").await?, Some(page));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Compressed<C> {
    inner: C,
    max_bytes: u32,
}

impl<C> Compressed<C> {
    /// Wraps a codec.
    pub fn new(inner: C) -> Self {
        Self { inner, max_bytes: 16 << 20 }
    }

    /// The most that a value may expand to. A larger one is refused, and a stored one that claims
    /// to be larger is a miss. Default: 16 MiB.
    pub fn max_bytes(self, max_bytes: u32) -> Self {
        Self { max_bytes, ..self }
    }
}

fn id_of<V>(codec: &impl Codec<V>) -> [u8; 2] {
    Encoding::new(codec.name(), 0).codec.to_le_bytes()
}

impl<V, C: Codec<V>> Codec<V> for Compressed<C> {
    fn name(&self) -> &'static str {
        "lz4"
    }

    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        self.encode_for(b"", value, out)
    }

    fn decode(&self, bytes: &[u8]) -> Option<V> {
        self.decode_for(b"", bytes)
    }

    fn encode_for(&self, key: &[u8], value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        out.extend(id_of(&self.inner).into_iter().chain([0; 4]));
        let start = out.len();
        self.inner.encode_for(key, value, out)?;
        let (len, limit) = (out.len() - start, self.max_bytes);
        if len > limit as usize {
            return Err(format!("it has {len} bytes uncompressed; the limit is {limit}").into());
        }
        let packed = (len >= LEAST_BYTES).then(|| block::compress(&out[start..]));
        if let Some(packed) = packed.filter(|packed| packed.len() < len) {
            out.truncate(start - 4);
            out.extend((len as u32).to_le_bytes());
            out.extend(packed);
        }
        Ok(())
    }

    fn decode_for(&self, key: &[u8], bytes: &[u8]) -> Option<V> {
        let ([a, b, len @ ..], body) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let len = u32::from_le_bytes(*len) as usize;
        if [*a, *b] != id_of(&self.inner)
            || len > body.len().saturating_mul(MOST_RATIO).min(self.max_bytes as usize)
        {
            return None;
        } else if len == 0 {
            return self.inner.decode_for(key, body);
        }
        let mut expanded = vec![0; len];
        block::decompress_into(body, &mut expanded).ok().filter(|written| *written == len)?;
        self.inner.decode_for(key, &expanded)
    }
}
