//! Stripes are equal ranges of Redis Cluster's hash slots. A stripe's fences carry a hash tag
//! from that range, so they tend to live on the node that holds the stripe's entries.

use std::sync::LazyLock;

use crc::{CRC_16_XMODEM, Crc, Table};

/// The number of hash slots.
pub const SLOTS: usize = 16_384;

const MOST_STRIPES: usize = 128;

/// A key's hash slot, as Redis Cluster computes it.
#[inline]
pub fn slot(key: &str) -> usize {
    static CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_XMODEM);
    let key = key.as_bytes();
    let tag = memchr::memchr(b'{', key).and_then(|open| {
        let rest = &key[open + 1..];
        Some(&rest[..rest.iter().position(|byte| *byte == b'}')?]).filter(|tag| !tag.is_empty())
    });
    usize::from(CRC.checksum(tag.unwrap_or(key))) % SLOTS
}

/// For each of the finest stripes, `:{n}` with the least `n` that hashes into it.
static SUFFIXES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut suffixes = vec![String::new(); MOST_STRIPES];
    for suffix in (0..4096).rev().map(|n| format!(":{{{n}}}")) {
        let stripe = Stripes::Many.of(&suffix);
        suffixes[stripe] = suffix;
    }
    suffixes
});

/// For each slot, a number that hashes to it.
pub(crate) fn slot_tags() -> &'static [u32] {
    static TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let mut tags = vec![0; SLOTS];
        (0..110_000).for_each(|tag: u32| tags[slot(&tag.to_string())] = tag);
        tags
    });
    &TAGS
}

/// How many copies of each scope's fence a sharded store keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stripes {
    /// 16, for servers that own even ranges of slots. Merged reads share more fences.
    Few,
    /// 128, for servers that are dealt stripes by a hash, which needs more to come out even.
    Many,
}

impl Stripes {
    /// The number of stripes.
    #[inline]
    pub fn count(self) -> usize {
        match self {
            Self::Few => 16,
            Self::Many => MOST_STRIPES,
        }
    }

    /// The stripe that a key belongs to.
    #[inline]
    pub fn of(self, key: &str) -> usize {
        slot(key) * self.count() / SLOTS
    }

    pub(crate) fn suffixes(self) -> impl Iterator<Item = &'static str> {
        (0..self.count()).map(move |stripe| self.suffix(stripe))
    }

    /// What ends the key of a fence in this stripe. It hashes to the middle of the range.
    pub(crate) fn suffix(self, stripe: usize) -> &'static str {
        let width = MOST_STRIPES / self.count();
        &SUFFIXES[stripe * width + width / 2]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_follow_the_cluster_specification() {
        assert_eq!(slot("123456789"), 0x31C3);
        assert_eq!(slot("a{123456789}{b}"), 0x31C3);
        assert_ne!(slot("{}{123456789}"), 0x31C3);
    }

    #[test]
    fn every_slot_has_a_tag() {
        assert!(slot_tags().iter().map(|tag| slot(&tag.to_string())).eq(0..SLOTS));
    }

    #[test]
    fn a_fence_lies_in_its_own_stripe() {
        for stripes in [Stripes::Few, Stripes::Many] {
            for stripe in 0..stripes.count() {
                assert_eq!(stripes.of(&format!("fence{}", stripes.suffix(stripe))), stripe);
            }
        }
    }
}
