//! Commands that go through a whole server.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use subcache::{Client, Progress, Purge, Scope};

use crate::output::{Report, Status, table};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub async fn purge(client: &Client, scope: Scope<'_>, dry_run: bool) -> Result<u64> {
    let shows_progress = stderr().is_terminal();
    let (verb, mut shown) = (if dry_run { "found" } else { "deleted" }, None::<Instant>);
    let mut show = |Progress { listed, entries, .. }| {
        if shows_progress && shown.is_none_or(|at| at.elapsed() >= PROGRESS_INTERVAL) {
            eprint!("\r{listed} keys listed, {entries} entries {verb}");
            shown = Some(Instant::now());
        }
    };
    let count = client.purge_with(scope, Purge { dry_run, progress: Some(&mut show) }).await;
    if shown.is_some() {
        eprint!("\r\x1b[K");
    }
    Ok(count?)
}

pub async fn stats(client: &Client) -> Result<Report> {
    let census = client.census().await?;
    let total: u64 = census.values().sum();
    let mut rows = vec![["FAMILY", "TENANT", "ENTRIES"].map(String::from)];
    let mut groups = Vec::new();
    for ((family, tenant), entries) in census {
        groups.push(json!({ "family": family, "tenant": tenant, "entries": entries }));
        // `_` is not a legal tenant.
        rows.push([family, tenant.unwrap_or("_".into()), entries.to_string()]);
    }
    rows.push(["total".into(), String::new(), total.to_string()]);
    let json = json!({ "total": total, "groups": groups }).to_string();
    Ok(Report { status: Status::Success, lines: table(&rows), json })
}

pub async fn doctor(client: &Client) -> Report {
    let findings = client.diagnose().await;
    let is_healthy = findings.iter().all(|finding| !finding.is_problem);
    let (mut rows, mut objects) = (Vec::new(), Vec::new());
    for finding in findings {
        let (server, topic, detail, ok) =
            (finding.server, finding.topic, finding.detail, !finding.is_problem);
        objects.push(json!({ "server": server, "topic": topic, "detail": detail, "ok": ok }));
        rows.push([
            if ok { "ok" } else { "PROBLEM" }.into(),
            server.unwrap_or_default(),
            topic.into(),
            detail,
        ]);
    }
    Report {
        status: if is_healthy { Status::Success } else { Status::Failure },
        lines: table(&rows),
        json: json!({ "ok": is_healthy, "findings": objects }).to_string(),
    }
}
