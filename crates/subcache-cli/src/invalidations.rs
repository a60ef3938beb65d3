//! Commands that invalidate. A mistyped name invalidates nothing, so it is not confirmed.

use std::cell::OnceCell;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use subcache::{Client, Family, Key, Options, Scope, Secret, Tenant};

use crate::arguments::{ChosenScope, Entry};
use crate::output::{Report, Status};
use crate::{entries, overview};

/// Only a counter that the bump creates lives by this. Any write that needs it longer extends it.
const BUMP_TTL: Duration = Duration::from_secs(60);

/// Names what has nothing stored, if anything.
pub type Unknown = Option<(&'static str, String)>;

pub struct Invalidator<'a> {
    pub client: Client,
    pub allows_empty: bool,
    /// What the first try found, since that try may have cleared the scope.
    pub unknown: &'a OnceCell<Unknown>,
}

fn invalidated() -> Report {
    Report::line("invalidated", json!({ "invalidated": true }))
}

impl Invalidator<'_> {
    /// The widest of the three that is not in use.
    async fn look(&self, family: Option<&Family>, tenant: Option<&Tenant>) -> Result<Unknown> {
        if self.allows_empty {
            return Ok(None);
        } else if let Some(found) = self.unknown.get() {
            return Ok(found.clone());
        }
        let names = [
            Some((Scope::All, "keyspace", self.client.keyspace().to_string())),
            family.map(|family| (Scope::Family(family), "family", family.to_string())),
            tenant.map(|name| (Scope::of(family, tenant), "tenant", name.to_string())),
        ];
        for (scope, kind, name) in names.into_iter().flatten() {
            if !self.client.is_in_use(scope).await? {
                return Ok(self.unknown.get_or_init(|| Some((kind, name))).clone());
            }
        }
        Ok(self.unknown.get_or_init(|| None).clone())
    }

    /// The invalidation is performed whatever the look finds, and even if it fails.
    async fn run(
        &self,
        (family, tenant): (Option<&Family>, Option<&Tenant>),
        invalidate: impl Future<Output = Result<Report>>,
    ) -> Result<Report> {
        let unknown = self.look(family, tenant).await;
        Ok(confirmed(invalidate.await?, unknown))
    }

    pub async fn entry(&self, entry: &Entry) -> Result<Report> {
        let (plane, key) =
            (entries::open(&self.client, &entry.plane, Options::new())?, entry.key()?);
        let invalidate = async { Ok(plane.invalidate(key).await.map(|()| invalidated())?) };
        self.run((Some(&entry.plane.family), entry.plane.tenant.as_ref()), invalidate).await
    }

    pub async fn group(
        &self,
        family: &Family,
        tenant: Option<&Tenant>,
        name: &str,
    ) -> Result<Report> {
        let whole = self.client.plane::<()>(family.clone(), Options::new())?;
        let plane = tenant.map_or(Ok(whole.clone()), |tenant| whole.tenant(tenant))?;
        let group = plane.group(name)?;
        let invalidate =
            async { Ok(plane.invalidate_group(&group).await.map(|()| invalidated())?) };
        self.run((Some(family), tenant), invalidate).await
    }

    pub async fn tag(&self, tenant: Option<&Tenant>, tag: &str) -> Result<Report> {
        let invalidate = async {
            subcache_http::invalidate_tag(&self.client, tenant, tag).await?;
            Ok(invalidated())
        };
        self.run((Some(&Family::CACHE), tenant), invalidate).await
    }

    pub async fn bump(&self, family: &Family, subject: &str) -> Result<Report> {
        let plane = self.client.plane::<()>(family.clone(), Options::new().ttl(BUMP_TTL))?;
        let subject = plane.subject(subject)?;
        // Other families' entries, or the application's own stamps, may be all that use it.
        let unknown = match self.look(Some(family), None).await {
            Ok(Some(_)) if self.client.is_subject_in_use(&subject).await.unwrap_or(false) => {
                Ok(None)
            }
            unknown => unknown,
        };
        if !matches!(unknown, Ok(None)) {
            // This leaves no counter, which would vouch for the same mistake next time.
            self.client.bump(&subject).await?;
            return Ok(confirmed(invalidated(), unknown));
        }
        let generation = plane.bump_generation(&subject).await?;
        // As text, because many JSON readers would round it.
        Ok(Report::line(generation, json!({ "generation": generation.to_string() })))
    }

    pub async fn bump_subject(
        &self,
        tenant: Option<&Tenant>,
        segments: &[String],
        is_secret: bool,
    ) -> Result<Report> {
        ensure!(segments.iter().any(|segment| !segment.is_empty()), "the subject is empty");
        let id = tenant.map(Tenant::as_str).into_iter().chain(segments.iter().map(String::as_str));
        let id = &id.collect::<Vec<_>>()[..];
        let subject =
            self.client.subject(if is_secret { Secret(id).into() } else { Key::from(id) })?;
        let bump = async { Ok(self.client.bump(&subject).await.map(|()| invalidated())?) };
        self.run((None, None), bump).await
    }

    pub async fn clear(&self, scope: &ChosenScope) -> Result<Report> {
        let narrowing = scope.narrowing()?;
        let resource = narrowing.resource()?;
        let clear = async {
            self.client.clear(narrowing.scope(&resource)).await?;
            Ok(Report::line("cleared", json!({ "cleared": true })))
        };
        self.run(narrowing.names(), clear).await
    }

    pub async fn purge(&self, scope: &ChosenScope, dry_run: bool) -> Result<Report> {
        let narrowing = scope.narrowing()?;
        let (resource, (family, tenant)) = (narrowing.resource()?, narrowing.names());
        let unknown = if dry_run { Ok(None) } else { self.look(family, tenant).await };
        let count = overview::purge(&self.client, narrowing.scope(&resource), dry_run).await?;
        let report = Report::line(count, json!({ "count": count, "dry_run": dry_run }));
        // Entries outlast the clear that killed them.
        Ok(if count > 0 { report } else { confirmed(report, unknown) })
    }
}

fn confirmed(report: Report, unknown: Result<Unknown>) -> Report {
    let (line, json) = match unknown {
        Ok(None) => return report,
        Ok(Some((kind, name))) => {
            let hint = match kind {
                "keyspace" => "the URL, app id, server URL and namespace",
                _ => "the name",
            };
            let line = format!("nothing of the {kind} `{name}` is stored, so check {hint}");
            (line, json!({ "confirmed": false, "nothing_stored": kind, "name": name }))
        }
        Err(error) => {
            let line = format!("cannot tell whether anything of that name is stored: {error:#}");
            (line.clone(), json!({ "confirmed": false, "reason": line }))
        }
    };
    let note = "The invalidation was performed. If this is expected, pass --allow-empty.";
    Report { status: Status::Miss, lines: vec![line, note.into()], json: json.to_string() }
}
