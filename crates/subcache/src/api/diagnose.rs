//! A check-up for operators.

use std::collections::BTreeMap;
use std::mem::replace;
use std::time::Duration;

use futures_util::TryStreamExt;
use keyspace_core::{ParsedKey, Scope};

use crate::error::{Error, ErrorKind, Result};
use crate::fences::{FenceId, Fences};
use crate::store::{Action, Bytes, Finding, Keys, slot_tags};
use crate::transport::Kind;

const MOST_KEYS_LISTED: usize = 1_000_000;
const MOST_KEYSPACES_NAMED: usize = 20;

pub(super) async fn diagnose(fences: &Fences) -> Vec<Finding> {
    let reached = ping(fences).await.map(|()| "every server answers".into());
    let is_reachable = !reached.as_ref().is_err_and(Error::is_outage);
    let mut findings = vec![Finding::new(None, "reachability", reached)];
    let described = fences.transport.store().describe();
    let described = tokio::time::timeout(fences.transport.timeout() * 2, described).await;
    findings.extend(described.unwrap_or_default());
    if is_reachable {
        findings.push(Finding::new(None, "history", fences.history.describe().await));
        findings.push(Finding::new(None, "holds", holds(fences).await));
        findings.push(Finding::new(None, "permissions", try_every_action(fences).await));
        findings.push(Finding::new(None, "other keyspaces", neighbours(fences).await));
    }
    findings
}

pub(super) async fn ping(fences: &Fences) -> Result<()> {
    let keys = FenceId::scope(&fences.keyspace, Scope::All).copies(fences.transport.stripes());
    any_exists(fences, &keys).await?;
    if fences.transport.stripes().is_none() {
        return Ok(());
    }
    // A server need not hold any fence. By now the store knows where its shards are.
    let mut is_asked = [false; 256];
    let mut is_new =
        |key: &str| !replace(&mut is_asked[usize::from(fences.transport.shard(key).0)], true);
    keys.iter().for_each(|key| _ = is_new(key));
    let samples = slot_tags().iter().map(|tag| format!("{}:meta:{{{tag}}}", fences.keyspace));
    any_exists(fences, &samples.filter(|key| is_new(key)).collect::<Vec<_>>()).await.map(drop)
}

/// Whether any stripe has the fence.
pub(super) async fn exists(fences: &Fences, fence: &FenceId<'_>) -> Result<bool> {
    any_exists(fences, &fence.copies(fences.transport.stripes())).await
}

async fn any_exists(fences: &Fences, keys: &[String]) -> Result<bool> {
    let call = fences.transport.read(keys.iter().map(String::as_str));
    let answer = call.answer().await;
    (0..keys.len()).try_fold(false, |any, key| Ok(any | answer.value(key)?.is_some()))
}

async fn try_every_action(fences: &Fences) -> Result<String> {
    let key = format!("{}:meta:diagnose:{}", fences.keyspace, fences.random.next(fences.now()));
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
        if let Err(error) = fences.transport.write_one(kind, action.on(&key)).await {
            failures.push(format!("cannot {name}: {error}"));
        }
    }
    match failures.is_empty() {
        true => Ok("every kind of write works".into()),
        false => Err(Error::new(ErrorKind::Refused, failures.join("; "))),
    }
}

async fn holds(fences: &Fences) -> Result<String> {
    let prefix = fences.keyspace.hold_prefix();
    let (mut pages, mut held) = (fences.transport.scan(&prefix), BTreeMap::new());
    while let Some(page) = pages.try_next().await? {
        let own = page.keys.iter().filter_map(|key| {
            let key =
                ParsedKey::new(key).filter(|key| fences.keyspace.encloses(Scope::All, key))?;
            key.rest.strip_prefix("hold:").filter(|_| key.family.is_none())
        });
        for name in own {
            let keys = Keys::from_iter([[&prefix, name].concat()]);
            let left = fences.holds.look(&keys, None).await?;
            held.extend(left.map(|left| (name.to_owned(), left)));
        }
    }
    Ok(match held.values().max() {
        Some(longest) => format!("{} keys are held, for up to {longest:.1?} more", held.len()),
        None => "none".into(),
    })
}

async fn neighbours(fences: &Fences) -> Result<String> {
    let mut pages = fences.transport.scan("");
    let (mut keyspaces, mut foreign, mut listed) = (BTreeMap::<String, u64>::new(), 0, 0);
    while listed < MOST_KEYS_LISTED
        && let Some(page) = pages.try_next().await?
    {
        listed += page.keys.len();
        for key in &page.keys {
            match ParsedKey::new(key) {
                Some(key) if fences.keyspace.encloses(Scope::All, &key) => {}
                Some(key) => {
                    let prefix = [key.root, key.version, key.app_scope, key.namespace].join(":");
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
