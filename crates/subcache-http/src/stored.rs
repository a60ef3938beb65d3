//! A response as it is cached. `docs/format.md` specifies the bytes.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut, Bytes};
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{StatusCode, response};
use sha2::{Digest, Sha256};
use subcache::Auth;
use subcache::codec::Codec;

use crate::rules;

pub(crate) struct Stored {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    /// Since 1970: when its age was zero, and when it goes stale.
    born: Duration,
    expires: Duration,
    /// Random. The keys of further variants derive from it, so they go when this goes.
    id: u64,
    /// A digest of the request headers that it varies on, which may be secrets.
    selector: [u8; 32],
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn selector(response: &HeaderMap, request: &HeaderMap) -> [u8; 32] {
    if !response.contains_key(header::VARY) {
        return [0; 32];
    }
    let mut digest = Sha256::new();
    // No name or value holds a line end, so these separators keep inputs distinct.
    for name in rules::list(response, header::VARY) {
        digest.update(name);
        for value in request.get_all(name) {
            digest.update("\r");
            digest.update(value);
        }
        digest.update("\n");
    }
    digest.finalize().into()
}

impl Stored {
    pub(crate) fn new(
        request: &HeaderMap,
        response: &response::Parts,
        body: Bytes,
        life: Duration,
    ) -> Self {
        Self {
            status: response.status,
            headers: rules::end_to_end(&response.headers),
            body,
            born: now().saturating_sub(rules::age(&response.headers)),
            expires: now().saturating_add(life),
            id: fastrand::u64(..),
            selector: selector(&response.headers, request),
        }
    }

    /// Its age, and the life that it has left.
    pub(crate) fn freshness(&self) -> (Duration, Duration) {
        let now = now();
        (now.saturating_sub(self.born), self.expires.saturating_sub(now))
    }

    /// `None` if this response suits the request; otherwise where the one that does is kept.
    pub(crate) fn other_variant(&self, request: &HeaderMap, auth: Auth) -> Option<Auth> {
        let wanted = selector(&self.headers, request);
        (wanted != self.selector).then(|| {
            let digest = Sha256::new_with_prefix(self.id.to_le_bytes()).chain_update(wanted);
            let digest = hex::encode(digest.chain_update(auth.as_str()).finalize());
            Auth::from_digest(&digest).expect("a SHA-256 has 64 hex digits")
        })
    }
}

pub(crate) struct ResponseCodec;

impl Codec<Stored> for ResponseCodec {
    fn name(&self) -> &'static str {
        "http-1"
    }

    fn encode(
        &self,
        stored: &Stored,
        out: &mut Vec<u8>,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        out.put_u16_le(stored.status.as_u16());
        for time in [stored.born, stored.expires] {
            out.put_u64_le(u64::try_from(time.as_millis()).unwrap_or(u64::MAX));
        }
        out.put_u64_le(stored.id);
        out.put_slice(&stored.selector);
        out.put_u16_le(stored.headers.len().try_into()?);
        for field in
            stored.headers.iter().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()])
        {
            out.put_u32_le(field.len().try_into()?);
            out.put_slice(field);
        }
        out.put_slice(&stored.body);
        Ok(())
    }

    fn decode(&self, mut bytes: &[u8]) -> Option<Stored> {
        let status = StatusCode::from_u16(bytes.try_get_u16_le().ok()?).ok()?;
        let mut time = || bytes.try_get_u64_le().ok().map(Duration::from_millis);
        let (born, expires) = (time()?, time()?);
        let id = bytes.try_get_u64_le().ok()?;
        let selector = bytes.split_off(..32)?.try_into().ok()?;
        let count = usize::from(bytes.try_get_u16_le().ok()?);
        // With room for `Age` and `Cache-Status`.
        let mut headers = HeaderMap::try_with_capacity(count + 2).ok()?;
        let mut field = || {
            let len = bytes.try_get_u32_le().ok()?;
            bytes.split_off(..len as usize)
        };
        for _ in 0..count {
            let name = HeaderName::from_bytes(field()?).ok()?;
            headers.try_append(name, HeaderValue::from_bytes(field()?).ok()?).ok()?;
        }
        Some(Stored {
            status,
            headers,
            body: Bytes::copy_from_slice(bytes),
            born,
            expires,
            id,
            selector,
        })
    }
}
