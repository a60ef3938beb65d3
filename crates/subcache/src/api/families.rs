//! What the planes of one family must agree on.

use std::collections::HashMap;

use keyspace_core::Family;
use parking_lot::Mutex;

use crate::error::{Error, Result};

/// Whether each family of one client digests its keys. Entries outlive planes, so it never forgets.
#[derive(Default)]
pub(super) struct Families(Mutex<HashMap<Family, bool>>);

impl Families {
    pub(super) fn agree(&self, family: &Family, digests_keys: bool) -> Result<()> {
        if *self.0.lock().entry(family.clone()).or_insert(digests_keys) == digests_keys {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "another plane of the family `{family}` has `digest_keys({})`, so the two would miss \
             each other's invalidations",
            !digests_keys
        )))
    }
}
