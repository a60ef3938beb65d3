use alloc::format;
use alloc::string::String;
use core::fmt;
use core::hash::{Hash, Hasher};

use sha2::{Digest, Sha256};

use crate::digest::HexDigest;
use crate::name::{UNSET, validate};
use crate::{Error, Field};

pub(crate) const APP_SCOPE_DIGITS: usize = 12;

/// The SHA-256 of an app id and a server URL, joined by a NUL.
///
/// Keys carry only its first 12 hex digits. Compare whole digests to tell apart two
/// applications whose keys collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AppDigest([u8; 32]);

impl AppDigest {
    /// Either input may be empty; neither may contain a NUL.
    pub fn new(app_id: &str, server_url: &str) -> Result<Self, Error> {
        for (field, text) in [(Field::AppId, app_id), (Field::ServerUrl, server_url)] {
            if text.contains('\0') {
                return Err(Error::Character(field, '\0'));
            }
        }
        let joined = Sha256::new_with_prefix(app_id).chain_update([0]).chain_update(server_url);
        Ok(Self(joined.finalize().into()))
    }

    /// The whole digest.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

/// One namespace of one application: the source of its keys and patterns.
///
/// Keyspaces compare, hash and print by their [root prefix](Self::root_prefix).
#[derive(Clone)]
pub struct Keyspace {
    root_prefix: String,
    app_id: String,
    app_digest: AppDigest,
}

impl Keyspace {
    /// The keyspace with root `parse-stack`, version `v1` and no namespace.
    pub fn new(app_id: &str, server_url: &str) -> Result<Self, Error> {
        let app_digest = AppDigest::new(app_id, server_url)?;
        let digits = HexDigest::from_bytes(app_digest.as_bytes());
        let app_scope = digits.prefix(APP_SCOPE_DIGITS);
        Ok(Self {
            root_prefix: format!("parse-stack:v1:{app_scope}:{UNSET}"),
            app_id: app_id.into(),
            app_digest,
        })
    }

    /// Sets the first part of every key.
    pub fn with_root(self, root: &str) -> Result<Self, Error> {
        validate(Field::Root, root, &[])?;
        let [_, version, app_scope, namespace] = self.parts();
        Ok(Self { root_prefix: [root, version, app_scope, namespace].join(":"), ..self })
    }

    /// Sets the second part of every key.
    pub fn with_version(self, version: &str) -> Result<Self, Error> {
        validate(Field::Version, version, &[])?;
        let [root, _, app_scope, namespace] = self.parts();
        Ok(Self { root_prefix: [root, version, app_scope, namespace].join(":"), ..self })
    }

    /// Sets the namespace. One trailing `:` is dropped, and an empty name unsets it.
    pub fn with_namespace(self, namespace: &str) -> Result<Self, Error> {
        let namespace = match namespace.strip_suffix(':').unwrap_or(namespace) {
            "" => UNSET,
            name => validate(Field::Namespace, name, &[UNSET]).map(|()| name)?,
        };
        let [root, version, app_scope, _] = self.parts();
        Ok(Self { root_prefix: [root, version, app_scope, namespace].join(":"), ..self })
    }

    /// `<root>:<version>:<app scope>:<namespace>`, with which every key begins.
    #[inline]
    pub fn root_prefix(&self) -> &str {
        &self.root_prefix
    }

    /// The app id as it was given.
    pub fn app_id(&self) -> &str {
        &self.app_id
    }

    /// The digest that the app scope abbreviates.
    pub fn app_digest(&self) -> &AppDigest {
        &self.app_digest
    }

    pub(crate) fn parts(&self) -> [&str; 4] {
        let mut parts = self.root_prefix.split(':');
        core::array::from_fn(|_| parts.next().unwrap_or_default())
    }
}

impl PartialEq for Keyspace {
    fn eq(&self, other: &Self) -> bool {
        self.root_prefix == other.root_prefix
    }
}

impl Eq for Keyspace {}

impl Hash for Keyspace {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.root_prefix.hash(state);
    }
}

impl fmt::Display for Keyspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.root_prefix)
    }
}

impl fmt::Debug for Keyspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keyspace").field(&self.root_prefix).finish()
    }
}
