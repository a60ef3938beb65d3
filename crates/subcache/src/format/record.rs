//! The records that an entry's key can hold.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::numbers::take;
use super::{Dependencies, Expected, Stamp};
use crate::clock::Timestamp;
use crate::store::head;

// The high digit is the format that brought the kind in.
const ENTRY: u8 = 0x10;
const LEASE: u8 = 0x11;
const HINT: u8 = 0x12;
const DERIVED_ENTRY: u8 = 0x20;
/// The kind and the check.
const ENVELOPE: usize = 9;

/// A hash of a full key and a full app digest. Records check only under their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct KeyHash(pub(crate) u64);

impl KeyHash {
    #[inline]
    pub(crate) fn new(app_seed: u64, key: &str) -> Self {
        Self(xxh3_64_with_seed(key.as_bytes(), app_seed))
    }

    #[inline]
    fn check(self, kind: u8, body: &[u8]) -> [u8; 8] {
        xxh3_64_with_seed(body, self.0 ^ u64::from(kind)).to_le_bytes()
    }

    fn wrap(self, kind: u8, body_len: usize, write_body: impl FnOnce(&mut Vec<u8>)) -> Bytes {
        let mut record = Vec::with_capacity(ENVELOPE + body_len);
        record.resize(ENVELOPE, kind);
        write_body(&mut record);
        let check = self.check(kind, &record[ENVELOPE..]);
        record[1..ENVELOPE].copy_from_slice(&check);
        record.into()
    }
}

/// The codec and schema version of a payload.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Encoding {
    pub(crate) codec: u16,
    pub(crate) schema: u16,
}

impl Encoding {
    pub(crate) fn new(codec: &str, schema: u16) -> Self {
        Self { codec: xxh3_64(codec.as_bytes()) as u16, schema }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub(crate) encoding: Encoding,
    pub(crate) deadline: Timestamp,
    /// About the TTL that the entry was given, up to 49 days.
    pub(crate) ttl: Duration,
}

/// A subject's or group's fence, named by its key less the root prefix.
pub(crate) type Tag<'a> = (&'a str, Stamp);

pub(crate) enum Record<'a> {
    Entry(Entry<'a>),
    /// A load is under way. Holds a token, and the record that it replaced, which may be empty.
    Lease(u64, &'a [u8]),
    /// The subjects that the next load should read first.
    Hint(Tags<'a>),
}

pub(crate) struct Entry<'a> {
    pub(crate) header: Header,
    stamps: &'a [[u8; 8]],
    pub(crate) tags: Tags<'a>,
    pub(crate) dependencies: Option<Dependencies<'a>>,
    pub(crate) payload: &'a [u8],
}

impl<'a> Record<'a> {
    /// `None` for anything that this version did not write under this key.
    #[inline]
    fn parse(bytes: &'a [u8], key: KeyHash, scopes: usize) -> Option<Self> {
        let ([kind, check @ ..], mut body) = bytes.split_first_chunk::<ENVELOPE>()?;
        if *check != key.check(*kind, body) {
            return None;
        }
        match *kind {
            ENTRY | DERIVED_ENTRY => Entry::parse_unchecked(bytes, scopes).map(Self::Entry),
            LEASE => Some(Self::Lease(take(&mut body, 8)?, body)),
            HINT => Some(Self::Hint(Tags::split_off(&mut body)?)),
            _ => None,
        }
    }
}

/// What an entry's key holds, with any lease taken off.
pub(crate) struct Slot<'a> {
    /// The lease's token.
    pub(crate) lease: Option<u64>,
    pub(crate) content: &'a [u8],
    pub(crate) record: Option<Record<'a>>,
}

impl<'a> Slot<'a> {
    #[inline]
    pub(crate) fn parse(content: &'a [u8], key: KeyHash, scopes: usize) -> Self {
        let parse = |bytes| Record::parse(bytes, key, scopes);
        match parse(content) {
            Some(Record::Lease(token, content)) => {
                Self { lease: Some(token), content, record: parse(content) }
            }
            record => Self { lease: None, content, record },
        }
    }

    /// Of an entry that has been checked before. Its payload may be cut off.
    pub(crate) fn of_entry(content: &'a [u8], scopes: usize) -> Self {
        Self {
            lease: None,
            content,
            record: Entry::parse_unchecked(content, scopes).map(Record::Entry),
        }
    }

    /// The keys that the entry depends on through its loader's reads.
    pub(crate) fn dependencies(
        &self,
        root_prefix: &'a str,
    ) -> impl Iterator<Item = (String, Expected)> + use<'a> {
        let Some(Record::Entry(entry)) = &self.record else { return None.into_iter().flatten() };
        entry.dependencies.map(|all| all.iter(root_prefix)).into_iter().flatten()
    }

    pub(crate) fn tags(&self) -> Tags<'a> {
        match &self.record {
            Some(Record::Entry(Entry { tags, .. }) | Record::Hint(tags)) => *tags,
            _ => Tags::default(),
        }
    }
}

/// Identifies what a slot holds, under any lease. A record's check is among its first bytes.
/// For a counter it is the same as [`Stamp::of`].
#[inline]
pub(crate) fn slot_stamp(bytes: &[u8]) -> Stamp {
    let carried = bytes.get(ENVELOPE + 8..).filter(|_| bytes[0] == LEASE);
    Stamp::of(head(Some(carried.unwrap_or(bytes))))
}

impl<'a> Entry<'a> {
    /// For a record that has been checked before. Its payload may be cut off.
    #[inline]
    pub(crate) fn parse_unchecked(record: &'a [u8], scopes: usize) -> Option<Self> {
        let ([kind, ..], mut body) = record.split_first_chunk::<ENVELOPE>()?;
        let (codec, schema) = (take(&mut body, 2)? as u16, take(&mut body, 2)? as u16);
        let deadline = Timestamp(take(&mut body, 6)?);
        let ttl = Duration::from_millis(take(&mut body, 4)?);
        let header = Header { encoding: Encoding { codec, schema }, deadline, ttl };
        let stamps = body.split_off(..8 * scopes)?.as_chunks().0;
        let tags = Tags::split_off(&mut body)?;
        let dependencies = match *kind {
            DERIVED_ENTRY => Some(Dependencies::split_off(&mut body)?),
            _ => None,
        };
        Some(Self { header, stamps, tags, dependencies, payload: body })
    }

    #[inline]
    pub(crate) fn scope_stamp(&self, scope: usize) -> Stamp {
        Stamp(u64::from_le_bytes(self.stamps[scope]))
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tags<'a>(&'a [u8]);

impl<'a> Tags<'a> {
    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    fn split_off(body: &mut &'a [u8]) -> Option<Self> {
        let mut rest = Self(body);
        while rest.0.first() != Some(&0) {
            rest.next()?;
        }
        let tags = body.split_off(..body.len() - rest.0.len())?;
        *body = &body[1..];
        Some(Self(tags))
    }
}

impl<'a> Iterator for Tags<'a> {
    type Item = Tag<'a>;

    #[inline]
    fn next(&mut self) -> Option<Tag<'a>> {
        take(&mut self.0, 1)?;
        let len = take(&mut self.0, 3)? as usize;
        let name = std::str::from_utf8(self.0.split_off(..len)?).ok()?;
        Some((name, Stamp(take(&mut self.0, 8)?)))
    }
}

fn tags_len(tags: &[Tag<'_>]) -> usize {
    1 + tags.iter().map(|(name, _)| 12 + name.len()).sum::<usize>()
}

fn put_tags(out: &mut Vec<u8>, tags: &[Tag<'_>]) {
    for (name, stamp) in tags {
        out.put_u8(1);
        out.put_uint_le(name.len() as u64, 3);
        out.put_slice(name.as_bytes());
        out.put_u64_le(stamp.0);
    }
    out.put_u8(0);
}

/// An entry's scopes' stamps, its tags, and its encoded dependencies.
pub(crate) type Validators<'a> = (&'a [Stamp], &'a [Tag<'a>], &'a [u8]);

pub(crate) fn entry(
    key: KeyHash,
    header: Header,
    (scopes, tags, dependencies): Validators<'_>,
    payload: &[u8],
) -> Bytes {
    let kind = if dependencies.is_empty() { ENTRY } else { DERIVED_ENTRY };
    let len = 14 + 8 * scopes.len() + tags_len(tags) + dependencies.len() + payload.len();
    key.wrap(kind, len, |out| {
        out.put_u16_le(header.encoding.codec);
        out.put_u16_le(header.encoding.schema);
        out.put_uint_le(header.deadline.0, 6);
        out.put_u32_le(u32::try_from(header.ttl.as_millis()).unwrap_or(u32::MAX));
        scopes.iter().for_each(|stamp| out.put_u64_le(stamp.0));
        put_tags(out, tags);
        out.put_slice(dependencies);
        out.put_slice(payload);
    })
}

/// An entry that has been checked before, with another deadline and nothing else changed.
pub(crate) fn with_deadline(key: KeyHash, entry: &[u8], deadline: Timestamp) -> Bytes {
    let (encoding, rest) = entry[ENVELOPE..].split_at(4);
    key.wrap(entry[0], entry.len() - ENVELOPE, |out| {
        out.put_slice(encoding);
        out.put_uint_le(deadline.0, 6);
        out.put_slice(&rest[6..]);
    })
}

pub(crate) fn lease(key: KeyHash, token: u64, carried: &[u8]) -> Bytes {
    key.wrap(LEASE, 8 + carried.len(), |out| {
        out.put_u64_le(token);
        out.put_slice(carried);
    })
}

pub(crate) fn hint(key: KeyHash, tags: &[Tag<'_>]) -> Bytes {
    key.wrap(HINT, tags_len(tags), |out| put_tags(out, tags))
}
