//! A validated read: an entry is fetched together with its fences, and judged by them.

use std::sync::Arc;
use std::time::Duration;

use super::tag_memo::{TagMemo, lines};
use super::{Found, Reader, Target};
use crate::clock::Timestamp;
use crate::error::Result;
use crate::fences::{FenceId, Fences};
use crate::format::record::slot_stamp;
use crate::format::{Encoding, Expected, Header, Record, Slot, Stamp};
use crate::stats::Miss;
use crate::store::{Action, Outcome};
use crate::transport::{Answer, Era, Kind, Receipt, take_window};

const CLOCK_SLACK: Duration = Duration::from_secs(1);

/// What one read found.
pub(crate) struct Lookup {
    /// Its first read is the slot.
    answer: Answer,
    /// The slot, then the target's fences.
    found: Found,
    pub(crate) status: Status,
}

#[derive(Default)]
pub(crate) struct Status {
    /// `Expired` and `Schema` imply that every fence held.
    pub(crate) miss: Option<Miss>,
    /// `None` while the keyspace is settling.
    pub(crate) era: Option<Era>,
    pub(crate) is_leased: bool,
    /// The deadline is later than the entry's TTL allows, so only the store's TTL will end it.
    pub(crate) is_skewed: bool,
    pub(crate) header: Option<Header>,
    pub(crate) failed_fence: Option<Box<FailedFence>>,
    pub(crate) now: Timestamp,
    payload_len: usize,
}

pub(crate) struct FailedFence {
    pub(crate) key: String,
    pub(crate) is_missing: bool,
}

/// What a read is judged by.
struct Terms<'a> {
    fences: &'a Fences,
    target: &'a Target,
    encoding: Encoding,
    grace: Duration,
    /// The backlog's when the read began.
    mark: Option<u64>,
}

impl Lookup {
    #[inline]
    pub(super) async fn read(
        fences: &Fences,
        memo: &TagMemo,
        (target, reader): (&Target, &mut impl Reader),
        (encoding, grace): (Encoding, Duration),
    ) -> Result<Self> {
        let terms = Terms { fences, target, encoding, grace, mark: fences.backlog.mark() };
        let mut receipt = Receipt::new(&fences.transport);
        loop {
            // Every read pays for the size of this future, so the rare steps are in a box.
            let rest = {
                let recalled = memo.recall(target.hash);
                let call = reader.request(target.keys.iter().chain(lines(&recalled)), true);
                let (answer, mut status) = (receipt.noted(call.answer().await), Status::default());
                let Some(found) = reader.found(&answer) else {
                    receipt.restart();
                    continue;
                };
                let unread = status.validate(fences, memo, target, &recalled, (&answer, &found))?;
                status.era = receipt.era();
                let mut lookup = Self { answer, found, status };
                if unread.is_empty() && lookup.status.era.is_some() && lookup.conclude(&terms) {
                    return Ok(lookup);
                }
                Box::pin(lookup.finish(&terms, reader, unread, &mut receipt))
            };
            if let Some(lookup) = rest.await? {
                return Ok(lookup);
            }
        }
    }

    /// What may take further requests. `None` if the read must begin again.
    async fn finish(
        mut self,
        terms: &Terms<'_>,
        reader: &mut impl Reader,
        unread: Vec<(String, Expected, Miss)>,
        receipt: &mut Receipt<'_>,
    ) -> Result<Option<Self>> {
        if !self.status.validate_rest(reader, unread, receipt).await? {
            receipt.restart();
            return Ok(None);
        }
        self.status.era = receipt.era();
        if self.status.era.is_none() {
            let status = Status { miss: Some(Miss::Settling), ..Status::default() };
            let is_final = !terms.fences.history.retry_read(receipt).await?;
            return Ok(is_final.then_some(Self { status, ..self }));
        } else if !self.conclude(terms) {
            self.status.correct_deadline(terms).await?;
            self.status.check_header(terms.encoding);
        }
        Ok(Some(self))
    }

    /// Judges an entry whose fences hold. `false` if that needs the key's TTL.
    #[inline]
    fn conclude(&mut self, &Terms { fences, target, encoding, grace, mark }: &Terms<'_>) -> bool {
        if let (Some(mark), None) = (mark, self.status.miss)
            && fences.backlog.hides(mark, target.covering(&fences.keyspace, &self.slot(target)))
        {
            self.status.miss = Some(Miss::Invalidating);
        }
        let status = &mut self.status;
        if status.miss.is_none() {
            status.note_time(fences.now());
            if status.is_skewed && (status.is_leased || !grace.is_zero()) {
                return false;
            }
            status.check_header(encoding);
        }
        true
    }

    /// What the entry's key holds, which may be nothing.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.answer.value(0).ok().flatten().map_or(&[], |bytes| bytes)
    }

    pub(crate) fn slot(&self, target: &Target) -> Slot<'_> {
        Slot::parse(self.bytes(), target.hash, target.scopes)
    }

    /// The stamp that one of the target's fences had.
    pub(crate) fn stamp(&self, fence: usize) -> Option<Stamp> {
        *self.found[1 + fence].as_ref().ok()?
    }

    #[inline]
    pub(crate) fn payload(&self) -> &[u8] {
        let bytes = self.bytes();
        &bytes[bytes.len() - self.status.payload_len..]
    }

    /// The value of a hit. One that does not decode becomes a miss.
    #[inline]
    pub(crate) fn decode<T>(&mut self, decode: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        if self.status.miss.is_some() {
            return None;
        }
        let value = decode(self.payload());
        self.status.miss = value.is_none().then_some(Miss::Schema);
        value
    }
}

impl Status {
    /// Checks the fences that came with the entry, and returns the keys that are still to be read.
    fn validate(
        &mut self,
        fences: &Fences,
        memo: &TagMemo,
        target: &Target,
        recalled: &Option<Arc<str>>,
        (answer, found): (&Answer, &Found),
    ) -> Result<Vec<(String, Expected, Miss)>> {
        let bytes = answer.value(0)?.map_or(&[][..], |bytes| bytes);
        let (slot, mut unread) = (Slot::parse(bytes, target.hash, target.scopes), Vec::new());
        self.is_leased = slot.lease.is_some();
        let Some(Record::Entry(entry)) = &slot.record else {
            self.miss = Some(match slot.record {
                _ if self.is_leased => Miss::Loading,
                None if !slot.content.is_empty() => Miss::Unreadable,
                _ => Miss::Absent,
            });
            return Ok(unread);
        };
        (self.header, self.payload_len) = (Some(entry.header), entry.payload.len());
        for scope in 0..target.scopes {
            let (found, key) = (found[1 + scope].clone()?, &target.keys[1 + scope]);
            if !self.check(found, Expected::Fence(entry.scope_stamp(scope)), key, Miss::Cleared) {
                return Ok(unread);
            }
        }
        if entry.tags.is_empty() && entry.dependencies.is_none() && target.tags().len() == 0 {
            return Ok(unread);
        }

        // The entry's tags are sorted, as are both lists that may have fetched them.
        let keyspace = &fences.keyspace;
        let mut named = target.tags().zip(1 + target.scopes..).peekable();
        let mut remembered =
            lines(recalled).map(FenceId::from_key).zip(target.keys.len()..).peekable();
        for (name, stamp) in entry.tags {
            let is_it = |(tag, _): &(FenceId<'_>, usize)| tag.name(keyspace) == name;
            match named.next_if(is_it).or(remembered.next_if(is_it)) {
                Some((tag, read))
                    if self.check(
                        found[read].clone()?,
                        Expected::Fence(stamp),
                        tag.key(),
                        Miss::Revoked,
                    ) => {}
                Some(_) => return Ok(Vec::new()),
                None => unread.push((
                    FenceId::named(keyspace, name).key().into(),
                    Expected::Fence(stamp),
                    Miss::Revoked,
                )),
            }
        }
        if named.next().is_some() {
            self.miss = Some(Miss::Untied);
            return Ok(Vec::new());
        } else if !unread.is_empty() {
            let tags: Vec<_> = entry.tags.map(|(name, _)| FenceId::named(keyspace, name)).collect();
            memo.remember(target.hash, &tags);
        }
        let inherited = slot.dependencies(keyspace.root_prefix());
        unread.extend(inherited.map(|(key, expected)| (key, expected, Miss::Dependency)));
        Ok(unread)
    }

    /// `false` if the read must begin again.
    async fn validate_rest(
        &mut self,
        reader: &mut impl Reader,
        unread: Vec<(String, Expected, Miss)>,
        receipt: &mut Receipt<'_>,
    ) -> Result<bool> {
        let mut unread = unread.into_iter();
        while unread.len() > 0 {
            let keys: Vec<_> = take_window(&mut unread, |(_, expected, _)| expected.bytes());
            let call = reader.request(keys.iter().map(|(key, ..)| key.as_str()), false);
            let Some(found) = reader.found(&receipt.noted(call.answer().await)) else {
                return Ok(false);
            };
            for (found, (key, expected, miss)) in found.into_iter().zip(&keys) {
                if !self.check(found?, *expected, key, *miss) {
                    return Ok(true);
                }
            }
        }
        Ok(true)
    }

    #[inline]
    fn note_time(&mut self, now: Timestamp) {
        self.now = now;
        self.is_skewed = self.header.is_some_and(|header| {
            header.deadline > now.after(Some(header.ttl + CLOCK_SLACK))
                && header.deadline != Timestamp::NEVER
                && header.ttl.as_millis() < u32::MAX.into()
        });
    }

    #[inline]
    fn check_header(&mut self, encoding: Encoding) {
        self.miss = match self.header {
            Some(header) if self.now >= header.deadline => Some(Miss::Expired),
            Some(header) if header.encoding != encoding => Some(Miss::Schema),
            _ => None,
        };
    }

    /// Finds the deadline by this clock of an entry whose writer's clock was ahead. Under a lease,
    /// the key's TTL says nothing of the entry.
    async fn correct_deadline(
        &mut self,
        &Terms { fences, target, grace, .. }: &Terms<'_>,
    ) -> Result<()> {
        let peek = fences.transport.write_one(Kind::Read, Action::Peek.on(target.entry()));
        let deadline = match peek.await? {
            Outcome::Expiring(bytes, left)
                if !self.is_leased
                    && Slot::parse(&bytes, target.hash, target.scopes).lease.is_none() =>
            {
                Timestamp(self.now.after(Some(left)).0.saturating_sub(grace.as_millis() as u64))
            }
            _ => Timestamp(0),
        };
        (self.header, self.is_skewed) = (self.header.map(|old| Header { deadline, ..old }), false);
        Ok(())
    }

    #[inline]
    fn check(&mut self, found: Option<Stamp>, expected: Expected, key: &str, miss: Miss) -> bool {
        let holds = match expected {
            Expected::Fence(stamp) => found == Some(stamp),
            Expected::Slot(stamp, _) => found.unwrap_or_else(|| slot_stamp(&[])) == stamp,
        };
        if !holds {
            let failed = FailedFence { key: key.into(), is_missing: found.is_none() };
            (self.miss, self.failed_fence) = (Some(miss), Some(Box::new(failed)));
        }
        holds
    }
}
