//! What the planes of one family must agree on.

use std::collections::HashMap;

use keyspace_core::Family;
use parking_lot::Mutex;

use crate::error::{Error, Result};

/// Something that decides which entry a key names.
#[derive(Clone, Copy, PartialEq, Eq, Hash, derive_more::Display)]
pub(super) enum Choice {
    #[display("has `digest_keys`")]
    Digests,
    #[display("was made by")]
    Tenancy,
    #[display("takes keys of type")]
    KeyType,
}

/// What each family of one client has chosen. Entries outlive planes, so it never forgets.
#[derive(Default)]
pub(super) struct Families(Mutex<HashMap<(Family, Choice), &'static str>>);

impl Families {
    pub(super) fn agree(
        &self,
        family: &Family,
        choice: Choice,
        wanted: &'static str,
    ) -> Result<()> {
        let chosen = *self.0.lock().entry((family.clone(), choice)).or_insert(wanted);
        if chosen == wanted {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "another plane of the family `{family}` {choice} `{chosen}` and not `{wanted}`, so the \
             two would miss each other's invalidations"
        )))
    }
}
