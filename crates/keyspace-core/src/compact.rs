//! A spelling of any key that memcached accepts and that still shows the key's scopes.
//!
//! A part that is too long or holds a space becomes `{<digest>}`. Names refuse braces and
//! segments escape them, so no plain part looks like that.

use alloc::borrow::Cow;
use alloc::string::String;

use crate::digest::HexDigest;
use crate::{Family, KeyKind, ParsedKey};

/// The most bytes that [`compact`] returns, which is memcached's limit.
pub const MAX_COMPACT_KEY_BYTES: usize = 250;

const NAME_DIGITS: usize = 22;
const REST_DIGITS: usize = 40;

/// A place for a name in a key.
#[derive(Clone, Copy)]
pub(crate) enum Slot {
    Root,
    Version,
    Namespace,
    Family,
    Tenant,
}

impl Slot {
    /// With every name this long, a digested rest or a URL digest and digested auth still fits.
    fn keeps(self, name: &str) -> bool {
        let limit = match self {
            Self::Root | Self::Version => 24,
            Self::Namespace => 40,
            Self::Family | Self::Tenant => 48,
        };
        name.len() <= limit && is_legal(name)
    }
}

fn is_legal(text: &str) -> bool {
    text.bytes().fold(true, |legal, byte| legal & (byte > b' ') & (byte != 0x7F))
}

fn push_digest(out: &mut String, text: &str, digits: usize) {
    out.extend(["{", HexDigest::of(text).prefix(digits), "}"]);
}

fn push_name(out: &mut String, slot: Slot, name: &str) {
    if slot.keeps(name) {
        out.push_str(name);
    } else {
        push_digest(out, name, NAME_DIGITS);
    }
    out.push(':');
}

/// Whether `found` is how `name` stands in a plain or a compacted key.
pub(crate) fn is_spelling_of(slot: Slot, name: &str, found: &str) -> bool {
    match found.strip_prefix('{').and_then(|found| found.strip_suffix('}')) {
        Some(digits) => !slot.keeps(name) && digits == HexDigest::of(name).prefix(NAME_DIGITS),
        None => found == name,
    }
}

/// Fits `key` into 250 bytes without spaces or control characters.
///
/// Most keys come back as they are, and compacting twice changes nothing more.
///
/// ```
/// let key = keyspace_core::compact("app:v1:0123456789ab:_:role:T:Acme Inc:u1");
/// assert!(key.starts_with("app:v1:0123456789ab:_:role:T:{") && key.ends_with("}:u1"));
/// ```
pub fn compact(key: &str) -> Cow<'_, str> {
    let fits = (1..=MAX_COMPACT_KEY_BYTES).contains(&key.len()) && is_legal(key);
    let mut out = String::new();
    match ParsedKey::new(key) {
        Some(parsed) if fits && keeps_names(&parsed) => return key.into(),
        Some(parsed) => push_compacted(&mut out, &parsed),
        None if fits => return key.into(),
        None => push_digest(&mut out, key, 64),
    }
    out.into()
}

fn keeps_names(key: &ParsedKey<'_>) -> bool {
    Slot::Root.keeps(key.root)
        && Slot::Version.keeps(key.version)
        && Slot::Namespace.keeps(key.namespace)
        && key.family.is_none_or(|family| Slot::Family.keeps(family))
        && key.tenant.is_none_or(|tenant| Slot::Tenant.keeps(tenant))
}

fn push_compacted(out: &mut String, key: &ParsedKey<'_>) {
    push_name(out, Slot::Root, key.root);
    push_name(out, Slot::Version, key.version);
    out.extend([key.app_scope, ":"]);
    push_name(out, Slot::Namespace, key.namespace);
    if let Some(family) = key.family {
        push_name(out, Slot::Family, family);
    }
    if let Some(tenant) = key.tenant {
        out.push_str("T:");
        push_name(out, Slot::Tenant, tenant);
    }
    out.push_str(match key.kind {
        KeyKind::Entry => "",
        KeyKind::Generation => "gen:",
        KeyKind::Meta => "meta:",
    });
    if out.len() + key.rest.len() <= MAX_COMPACT_KEY_BYTES && is_legal(key.rest) {
        out.push_str(key.rest);
        return;
    }
    let is_response = key.is_entry() && key.family == Some(Family::CACHE.as_str());
    match key.rest.split_once(':') {
        Some((url, auth)) if is_response && url.len() == 64 && is_legal(url) => {
            out.extend([url, ":"]);
            push_digest(out, auth, NAME_DIGITS);
        }
        _ => push_digest(out, key.rest, REST_DIGITS),
    }
}
