use chacha20poly1305::aead::{Aead, Generate, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};

use super::Codec;
use crate::error::BoxError;

const NONCE_BYTES: usize = 24;

/// Another codec, with each value encrypted by XChaCha20-Poly1305 and bound to its entry's key.
///
/// Whoever can use the server, but lacks the secret, can neither read a value, nor make one, nor
/// move one to another key. They can still delete an entry, and put back a value that its key once
/// had, even a revoked one.
///
/// ```
/// # use subcache::*;
/// use subcache::codec::{Encrypted, Json};
///
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// # let client = Client::new(MemoryStore::new(), Keyspace::new("app", "")?);
/// # let (old, new) = ([1; 32], [2; 32]);
/// let before = client.plane(Family::IDN, Options::with_codec(Encrypted::new(Json, &old)))?;
/// before.set("token", &7).await?;
///
/// let rotated = Encrypted::new(Json, &new).accepting(&old);
/// let after = client.plane(Family::IDN, Options::with_codec(rotated))?;
/// assert_eq!(after.get("token").await?, Some(7));
/// # Ok(()) }
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Encrypted {{ .. }}")]
pub struct Encrypted<C> {
    inner: C,
    /// The first encrypts.
    ciphers: Vec<XChaCha20Poly1305>,
}

impl<C> Encrypted<C> {
    /// Wraps a codec. The secret must be 32 random bytes, not a password.
    pub fn new(inner: C, secret: &[u8; 32]) -> Self {
        Self { inner, ciphers: Vec::new() }.accepting(secret)
    }

    /// Also reads what was written with another secret: the last one, or the next.
    pub fn accepting(mut self, secret: &[u8; 32]) -> Self {
        self.ciphers.push(XChaCha20Poly1305::new(secret.into()));
        self
    }
}

/// No key has a NUL.
fn binding(key: &[u8], codec: &str) -> Vec<u8> {
    [key, b"\0", codec.as_bytes()].concat()
}

impl<V, C: Codec<V>> Codec<V> for Encrypted<C> {
    fn name(&self) -> &'static str {
        "xchacha20poly1305"
    }

    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        self.encode_for(b"", value, out)
    }

    fn decode(&self, _: &[u8]) -> Option<V> {
        None
    }

    fn encode_for(&self, key: &[u8], value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        if key.is_empty() {
            return Err("a codec around `Encrypted` must forward `encode_for`".into());
        }
        let mut plain = Vec::with_capacity(512);
        self.inner.encode_for(key, value, &mut plain)?;
        let nonce = XNonce::try_generate().map_err(|error| error.to_string())?;
        let payload = Payload { msg: &plain, aad: &binding(key, self.inner.name()) };
        let sealed = self.ciphers[0].encrypt(&nonce, payload).map_err(|_| "it is too long")?;
        out.extend_from_slice(&nonce);
        out.extend(sealed);
        Ok(())
    }

    fn decode_for(&self, key: &[u8], bytes: &[u8]) -> Option<V> {
        let (nonce, msg) = bytes.split_first_chunk::<NONCE_BYTES>()?;
        let aad = &binding(key, self.inner.name());
        let open = |cipher: &XChaCha20Poly1305| cipher.decrypt(nonce.into(), Payload { msg, aad });
        let plain = self.ciphers.iter().find_map(|cipher| open(cipher).ok())?;
        self.inner.decode_for(key, &plain)
    }
}
