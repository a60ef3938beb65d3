//! Validated reads, writes and removal of entries, as bytes.

pub(crate) mod amend;
mod family;
pub(crate) mod inventory;
mod lookup;
mod reader;
mod tag_memo;
mod target;

pub(crate) use family::{Entries, Expiry};
pub use inventory::{Progress, Purge};
pub(crate) use lookup::Lookup;
pub(crate) use reader::{Found, Reader, fetched};
pub use target::MAX_SUBJECTS;
pub(crate) use target::{Target, shorter, sorted_tags};
