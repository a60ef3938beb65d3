//! The bytes in an entry's slot. `docs/format.md` specifies them.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::clock::Moment;
use crate::fence::Stamp;

const FORMAT_VERSION: u8 = 1;
const ENTRY: u8 = FORMAT_VERSION << 4;
const LEASE: u8 = ENTRY + 1;
const HINT: u8 = ENTRY + 2;
/// The tag and the check.
const ENVELOPE: usize = 9;

/// A hash of a full key and a full app digest. Records check only under their own seal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Seal(pub(crate) u64);

impl Seal {
    #[inline]
    pub(crate) fn new(app_seed: u64, key: &str) -> Self {
        Self(xxh3_64_with_seed(key.as_bytes(), app_seed))
    }

    #[inline]
    fn check(self, tag: u8, body: &[u8]) -> [u8; 8] {
        xxh3_64_with_seed(body, self.0 ^ u64::from(tag)).to_le_bytes()
    }

    fn wrap(self, tag: u8, body_len: usize, write_body: impl FnOnce(&mut Vec<u8>)) -> Bytes {
        let mut record = Vec::with_capacity(ENVELOPE + body_len);
        record.resize(ENVELOPE, tag);
        write_body(&mut record);
        let check = self.check(tag, &record[ENVELOPE..]);
        record[1..ENVELOPE].copy_from_slice(&check);
        record.into()
    }
}

/// The codec and schema version of a payload.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) codec: u16,
    pub(crate) schema: u16,
}

impl Shape {
    pub(crate) fn new(codec: &str, schema: u16) -> Self {
        Self { codec: xxh3_64(codec.as_bytes()) as u16, schema }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub(crate) shape: Shape,
    pub(crate) deadline: Moment,
    /// The TTL that the entry was given, up to 49 days.
    pub(crate) life: Duration,
}

/// A subject's or group's fence, named by its key less the root prefix.
pub(crate) type Tie<'a> = (&'a str, Stamp);

pub(crate) enum Record<'a> {
    Entry(Entry<'a>),
    /// A load is under way. Holds the record that it replaced, which may be empty.
    Lease(&'a [u8]),
    /// The subjects that the next load should read first.
    Hint(Ties<'a>),
}

pub(crate) struct Entry<'a> {
    pub(crate) header: Header,
    stamps: &'a [[u8; 8]],
    pub(crate) ties: Ties<'a>,
    pub(crate) payload: &'a [u8],
}

impl<'a> Record<'a> {
    /// `None` for anything that this version did not write under this seal.
    #[inline]
    pub(crate) fn parse(bytes: &'a [u8], seal: Seal, scopes: usize) -> Option<Self> {
        let ([tag, check @ ..], mut body) = bytes.split_first_chunk::<ENVELOPE>()?;
        if *check != seal.check(*tag, body) {
            return None;
        }
        match *tag {
            ENTRY => {
                let shape =
                    Shape { codec: take(&mut body, 2)? as u16, schema: take(&mut body, 2)? as u16 };
                let deadline = Moment(take(&mut body, 6)?);
                let life = Duration::from_millis(take(&mut body, 4)?);
                let stamps = body.split_off(..8 * scopes)?.as_chunks().0;
                let ties = Ties::split_off(&mut body)?;
                let header = Header { shape, deadline, life };
                Some(Self::Entry(Entry { header, stamps, ties, payload: body }))
            }
            LEASE => Some(Self::Lease(body.get(8..)?)),
            HINT => Some(Self::Hint(Ties::split_off(&mut body)?)),
            _ => None,
        }
    }
}

impl Entry<'_> {
    #[inline]
    pub(crate) fn scope_stamp(&self, scope: usize) -> Stamp {
        Stamp(u64::from_le_bytes(self.stamps[scope]))
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Ties<'a>(&'a [u8]);

impl<'a> Ties<'a> {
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
        let ties = body.split_off(..body.len() - rest.0.len())?;
        *body = &body[1..];
        Some(Self(ties))
    }
}

impl<'a> Iterator for Ties<'a> {
    type Item = Tie<'a>;

    #[inline]
    fn next(&mut self) -> Option<Tie<'a>> {
        take(&mut self.0, 1)?;
        let len = take(&mut self.0, 3)? as usize;
        let name = std::str::from_utf8(self.0.split_off(..len)?).ok()?;
        Some((name, Stamp(take(&mut self.0, 8)?)))
    }
}

#[inline]
fn take(bytes: &mut &[u8], len: usize) -> Option<u64> {
    let mut number = [0; 8];
    number[..len].copy_from_slice(bytes.split_off(..len)?);
    Some(u64::from_le_bytes(number))
}

fn ties_len(ties: &[Tie<'_>]) -> usize {
    1 + ties.iter().map(|(name, _)| 12 + name.len()).sum::<usize>()
}

fn put_ties(out: &mut Vec<u8>, ties: &[Tie<'_>]) {
    for (name, stamp) in ties {
        out.put_u8(1);
        out.put_uint_le(name.len() as u64, 3);
        out.put_slice(name.as_bytes());
        out.put_u64_le(stamp.0);
    }
    out.put_u8(0);
}

pub(crate) fn entry(
    seal: Seal,
    header: Header,
    scopes: &[Stamp],
    ties: &[Tie<'_>],
    payload: &[u8],
) -> Bytes {
    seal.wrap(ENTRY, 14 + 8 * scopes.len() + ties_len(ties) + payload.len(), |out| {
        out.put_u16_le(header.shape.codec);
        out.put_u16_le(header.shape.schema);
        out.put_uint_le(header.deadline.0, 6);
        out.put_u32_le(u32::try_from(header.life.as_millis()).unwrap_or(u32::MAX));
        scopes.iter().for_each(|stamp| out.put_u64_le(stamp.0));
        put_ties(out, ties);
        out.put_slice(payload);
    })
}

pub(crate) fn lease(seal: Seal, token: u64, carried: &[u8]) -> Bytes {
    seal.wrap(LEASE, 8 + carried.len(), |out| {
        out.put_u64_le(token);
        out.put_slice(carried);
    })
}

pub(crate) fn hint(seal: Seal, ties: &[Tie<'_>]) -> Bytes {
    seal.wrap(HINT, ties_len(ties), |out| put_ties(out, ties))
}
