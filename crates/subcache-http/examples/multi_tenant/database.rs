//! The source of truth: one file for each row, so that several processes can share it.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::fs;

#[derive(Clone)]
pub struct Database(pub PathBuf);

/// Keeps callers' text, tokens included, out of paths.
fn file_name(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

impl Database {
    fn path(&self, tenant: &str, table: &str, id: &str) -> PathBuf {
        self.0.join(file_name(tenant)).join(format!("{table}-{}", file_name(id)))
    }

    pub async fn read<T: DeserializeOwned>(
        &self,
        tenant: &str,
        table: &str,
        id: &str,
    ) -> Result<Option<T>> {
        match fs::read(self.path(tenant, table, id)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            row => Ok(Some(serde_json::from_slice(&row?)?)),
        }
    }

    pub async fn write(
        &self,
        tenant: &str,
        table: &str,
        id: &str,
        row: &impl Serialize,
    ) -> Result<()> {
        let draft = self.path(tenant, "draft", &random_text()?);
        fs::create_dir_all(self.0.join(file_name(tenant))).await?;
        fs::write(&draft, serde_json::to_vec(row)?).await?;
        Ok(fs::rename(draft, self.path(tenant, table, id)).await?)
    }

    pub async fn has_tenant(&self, tenant: &str) -> Result<bool> {
        Ok(fs::try_exists(self.0.join(file_name(tenant))).await?)
    }

    pub async fn remove_tenant(&self, tenant: &str) -> Result<()> {
        Ok(fs::remove_dir_all(self.0.join(file_name(tenant))).await?)
    }
}

pub fn random_text() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)?;
    Ok(hex::encode(bytes))
}
