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
        Ok(fs::rename(self.draft(tenant, row).await?, self.path(tenant, table, id)).await?)
    }

    /// Writes a row only if there is none.
    pub async fn insert(
        &self,
        tenant: &str,
        table: &str,
        id: &str,
        row: &impl Serialize,
    ) -> Result<()> {
        let draft = self.draft(tenant, row).await?;
        let linked = fs::hard_link(&draft, self.path(tenant, table, id)).await;
        fs::remove_file(draft).await?;
        ignoring(ErrorKind::AlreadyExists, linked)
    }

    async fn draft(&self, tenant: &str, row: &impl Serialize) -> Result<PathBuf> {
        let draft = self.path(tenant, "draft", &random_text()?);
        fs::create_dir_all(self.0.join(file_name(tenant))).await?;
        fs::write(&draft, serde_json::to_vec(row)?).await?;
        Ok(draft)
    }

    pub async fn has_tenant(&self, tenant: &str) -> Result<bool> {
        Ok(fs::try_exists(self.0.join(file_name(tenant))).await?)
    }

    pub async fn remove_tenant(&self, tenant: &str) -> Result<()> {
        ignoring(ErrorKind::NotFound, fs::remove_dir_all(self.0.join(file_name(tenant))).await)
    }
}

fn ignoring(kind: ErrorKind, result: std::io::Result<()>) -> Result<()> {
    Ok(result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })?)
}

pub fn random_text() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)?;
    Ok(hex::encode(bytes))
}
