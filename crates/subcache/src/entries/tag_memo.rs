use std::sync::{Arc, OnceLock};

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::fences::FenceId;
use crate::format::KeyHash;

const TAG_MEMO_BYTES: u64 = 32 << 20;

/// The tags that entries were last seen with, so that their fences can ride in the first
/// request. It only saves requests: the entry's own stamps decide.
#[derive(Default)]
pub(crate) struct TagMemo(OnceLock<Cache<KeyHash, Arc<str>, TagBytes>>);

#[derive(Clone)]
struct TagBytes;

impl Weighter<KeyHash, Arc<str>> for TagBytes {
    fn weight(&self, _: &KeyHash, keys: &Arc<str>) -> u64 {
        keys.len() as u64 + 80
    }
}

impl TagMemo {
    /// Keys, each ended by a line feed, which no key contains.
    #[inline]
    pub(super) fn recall(&self, entry: KeyHash) -> Option<Arc<str>> {
        self.0.get()?.get(&entry)
    }

    pub(crate) fn remember(&self, entry: KeyHash, tags: &[FenceId<'_>]) {
        let keys: String = tags.iter().flat_map(|tag| [tag.key(), "\n"]).collect();
        let memo = self.0.get_or_init(|| Cache::with_weighter(200_000, TAG_MEMO_BYTES, TagBytes));
        memo.insert(entry, keys.into());
    }
}

#[inline]
pub(super) fn lines(keys: &Option<Arc<str>>) -> impl Iterator<Item = &str> {
    let keys = keys.as_deref().unwrap_or_default();
    let mut start = 0;
    memchr::memchr_iter(b'\n', keys.as_bytes())
        .map(move |end| &keys[std::mem::replace(&mut start, end + 1)..end])
}
