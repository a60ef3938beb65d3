//! A check-up for operators.

use std::collections::BTreeMap;
use std::time::Duration;

use keyspace_core::ParsedKey;

use crate::client::Shared;
use crate::dispatch::Kind;
use crate::inventory::Pages;
use crate::store::{Action, Bytes, Finding};
use crate::{Client, Error, ErrorKind, Scope};

const MOST_KEYS_LISTED: usize = 1_000_000;
const MOST_KEYSPACES_NAMED: usize = 20;

impl Client {
    /// Reports on each server, tries every command that the cache needs on a scratch key, and
    /// names the other keyspaces that it finds.
    pub async fn diagnose(&self) -> Vec<Finding> {
        let client = &*self.0;
        let reached = client.ping().await.map(|()| "every server answers".into());
        let is_reachable = !reached.as_ref().is_err_and(Error::is_outage);
        let mut findings = vec![Finding::new(None, "reachability", reached)];
        let described = client.dispatcher.store.describe();
        let described = tokio::time::timeout(client.dispatcher.timeout * 2, described).await;
        findings.extend(described.unwrap_or_default());
        if is_reachable {
            findings.push(Finding::new(None, "permissions", client.try_every_action().await));
            findings.push(Finding::new(None, "other keyspaces", client.neighbours().await));
        }
        findings
    }
}

impl Shared {
    async fn try_every_action(&self) -> Result<String, Error> {
        let key = format!("{}:meta:diagnose:{}", self.keyspace, self.seed(self.now()));
        let (one, ttl) = (Bytes::from_static(b"1"), Some(Duration::from_secs(10)));
        let actions = [
            (Kind::Write, Action::Set { value: one.clone(), ttl }),
            (Kind::Write, Action::Swap { expected: one.clone(), value: Some(one.clone()), ttl }),
            (Kind::Write, Action::Keep { initial: one, ttl: Some(Duration::from_secs(20)) }),
            (Kind::Invalidation, Action::Increment),
            (Kind::Invalidation, Action::Delete),
        ];
        let mut failures = Vec::new();
        for (kind, action) in actions {
            let name = action.name();
            if let Err(error) = self.dispatcher.write_one(kind, action.on(&key)).await {
                failures.push(format!("cannot {name}: {error}"));
            }
        }
        match failures.is_empty() {
            true => Ok("every kind of write works".into()),
            false => Err(Error::new(ErrorKind::Refused, failures.join("; "))),
        }
    }

    async fn neighbours(&self) -> Result<String, Error> {
        let mut pages = Pages::new(self, "");
        let (mut keyspaces, mut foreign, mut listed) = (BTreeMap::<String, u64>::new(), 0, 0);
        while listed < MOST_KEYS_LISTED
            && let Some(page) = pages.next().await?
        {
            listed += page.keys.len();
            for key in &page.keys {
                match ParsedKey::new(key) {
                    Some(key) if self.keyspace.encloses(Scope::All, &key) => {}
                    Some(key) => {
                        let prefix =
                            [key.root, key.version, key.app_scope, key.namespace].join(":");
                        *keyspaces.entry(prefix).or_default() += 1;
                    }
                    None => foreign += 1,
                }
            }
        }
        let named = keyspaces.iter().take(MOST_KEYSPACES_NAMED);
        let mut parts: Vec<_> = named.map(|(name, keys)| format!("{name} ({keys} keys)")).collect();
        match keyspaces.len() {
            0 => parts.push("none".into()),
            1..=MOST_KEYSPACES_NAMED => {}
            all => parts.push(format!("{} more", all - MOST_KEYSPACES_NAMED)),
        }
        Ok(format!("{}; {foreign} of {listed} listed keys are foreign", parts.join(", ")))
    }
}
