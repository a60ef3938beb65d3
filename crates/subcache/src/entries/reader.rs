//! How a validated read gets at its keys.

use smallvec::SmallVec;

use crate::error::Result;
use crate::format::Stamp;
use crate::format::record::slot_stamp;
use crate::transport::{Answer, Call, Transport};

/// For each key, the stamp of what it holds, unless it is absent.
pub(crate) type Found = SmallVec<[Result<Option<Stamp>>; 6]>;

pub(crate) trait Reader {
    /// Asks for some keys. A read's first request begins with its entry, which is always fetched.
    fn request<'k>(&mut self, keys: impl Iterator<Item = &'k str>, is_first: bool) -> Call;

    /// What the last request found, or `None` if the read must begin again.
    fn found(&mut self, answer: &Answer) -> Option<Found>;
}

/// Fetches everything.
impl Reader for &Transport {
    #[inline]
    fn request<'k>(&mut self, keys: impl Iterator<Item = &'k str>, _: bool) -> Call {
        self.read(keys)
    }

    #[inline]
    fn found(&mut self, answer: &Answer) -> Option<Found> {
        Some((0..answer.reads()).map(|read| fetched(answer, read)).collect())
    }
}

#[inline]
pub(crate) fn fetched(answer: &Answer, read: usize) -> Result<Option<Stamp>> {
    Ok(answer.value(read)?.map(|bytes| slot_stamp(bytes)))
}
