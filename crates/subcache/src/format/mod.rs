//! The bytes in the store, with no I/O. `docs/format.md` specifies them.

mod dependencies;
pub(crate) mod holds;
mod marker;
mod numbers;
mod read_lease;
pub(crate) mod record;

pub(crate) use dependencies::{Dependencies, Expected};
pub(crate) use marker::Marker;
pub(crate) use numbers::{
    Stamp, Stamps, counter_seed, format_epoch, parse_counter, parse_epoch, salted,
};
pub(crate) use read_lease::Notice;
pub(crate) use record::{Encoding, Header, KeyHash, Record, Slot, Tag};
