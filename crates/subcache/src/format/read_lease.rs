//! The notice by which readers tell writers how long to wait.

use std::time::Duration;

use bytes::Bytes;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Notice {
    /// Nobody has leases on these terms, but some may be left from earlier ones.
    Ending,
    /// Leases last at most this long.
    Term(Duration),
}

impl Notice {
    /// The nonce makes it differ from every earlier notice.
    pub(crate) fn to_bytes(self, nonce: u64) -> Bytes {
        match self {
            Self::Ending => format!("{nonce:016x} ending"),
            Self::Term(term) => format!("{nonce:016x} {}us", term.as_nanos().div_ceil(1000)),
        }
        .into()
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        match std::str::from_utf8(bytes).ok()?.split_at_checked(16)?.1.strip_prefix(' ')? {
            "ending" => Some(Self::Ending),
            term => Some(Self::Term(Duration::from_micros(term.strip_suffix("us")?.parse().ok()?))),
        }
    }
}
