//! Commands that read or store one entry.

use std::io::Read;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use serde_json::value::RawValue;
use subcache::{Client, Explanation, Key, Miss, Options, SubCache};

use crate::arguments::{Entry, Plane};
use crate::output::{Report, Status, on_one_line, table};

/// Kept as text, so that large numbers and the order of fields survive.
type Json = Box<RawValue>;

const MOST_INPUT_BYTES: u64 = 16 << 20;

pub fn open(client: &Client, plane: &Plane, options: Options<Json>) -> Result<SubCache<Json>> {
    let options = plane.digest_keys.into_iter().fold(options, Options::digest_keys);
    let whole = client.plane(plane.family.clone(), options)?;
    Ok(match &plane.tenant {
        Some(tenant) => whole.tenant(tenant)?,
        None => whole,
    })
}

/// Reads with whichever schema version the entry has, so `Miss::Schema` means "not JSON".
async fn look_up(client: &Client, entry: &Entry) -> Result<Explanation<Json>> {
    let read = async |schema| {
        let plane = open(client, &entry.plane, Options::new().schema(schema))?;
        anyhow::Ok(plane.explain(entry.key()?).await?)
    };
    match read(0).await? {
        Explanation { outcome: Err(Miss::Schema), schema: Some(schema @ 1..), .. } => {
            read(schema).await
        }
        found => Ok(found),
    }
}

pub async fn get(client: &Client, entry: &Entry) -> Result<Report> {
    Ok(match look_up(client, entry).await?.outcome {
        Ok(value) => {
            let value = on_one_line(value.get());
            let json = format!(r#"{{"hit":true,"value":{value}}}"#);
            Report { status: Status::Success, lines: vec![value], json }
        }
        Err(Miss::Schema) => bail!("the entry is valid, but its value is not JSON"),
        Err(miss) => {
            let json = json!({ "hit": false, "reason": miss.as_str() }).to_string();
            Report { status: Status::Miss, lines: Vec::new(), json }
        }
    })
}

pub async fn explain(client: &Client, entry: &Entry) -> Result<Report> {
    let found = look_up(client, entry).await?;
    let miss = found.outcome.as_ref().err().copied().filter(|miss| *miss != Miss::Schema);
    let fate = if found.fence_is_missing { "is gone" } else { "has changed" };
    let verdict = match miss {
        None => "hit: every fence holds and the deadline has not passed".into(),
        Some(miss) => {
            format!("miss ({}): ", miss.as_str())
                + &match miss {
                    Miss::Absent => "nothing is stored".into(),
                    Miss::Loading => "a load is under way".into(),
                    Miss::Cleared => format!("the fence of a scope {fate}"),
                    Miss::Revoked => {
                        format!("the fence of a subject, group or learned tenant {fate}")
                    }
                    Miss::Expired => "the deadline has passed".into(),
                    Miss::Dependency => format!("something that it was loaded from {fate}"),
                    Miss::Settling => "a server has been restored or replaced".into(),
                    Miss::Unreadable => {
                        "the bytes are corrupt, or were written by other software or another app"
                            .to_owned()
                    }
                    _ => "the entry cannot be used".into(),
                }
        }
    };
    // RFC 3339 ends with the year 9999.
    let printable =
        found.deadline.filter(|at| *at < UNIX_EPOCH + Duration::from_secs(253_402_300_800));
    let deadline = printable.map(|at| humantime::format_rfc3339_millis(at).to_string());

    let mut rows = vec![["key".into(), found.key.clone()]];
    rows.extend(found.failed_fence.iter().map(|fence| ["fence".into(), fence.clone()]));
    if let Some(schema) = found.schema {
        rows.push(["deadline".into(), deadline.clone().unwrap_or("none".into())]);
        rows.push(["schema".into(), schema.to_string()]);
    }
    rows.extend(found.ties.iter().map(|tie| ["tied to".into(), tie.clone()]));
    rows.extend(found.dependencies.iter().map(|key| ["depends on".into(), key.clone()]));
    let held_millis = found.held_for.map(|held| held.as_millis() as u64);
    let held = held_millis.map(|millis| humantime::format_duration(Duration::from_millis(millis)));
    rows.extend(held.map(|held| ["held for".into(), format!("{held}; loads are not stored")]));
    let json = json!({
        "hit": miss.is_none(),
        "reason": miss.map(Miss::as_str),
        "key": found.key,
        "fence": found.failed_fence.map(|key| json!({ "key": key, "missing": found.fence_is_missing })),
        "deadline": deadline,
        "schema": found.schema,
        "ties": found.ties,
        "dependencies": found.dependencies,
        "held_for_ms": held_millis,
    });
    Ok(Report {
        status: if miss.is_none() { Status::Success } else { Status::Miss },
        lines: [vec![verdict], table(&rows)].concat(),
        json: json.to_string(),
    })
}

pub async fn set(
    plane: &SubCache<Json>,
    mut key: Key<'_>,
    value: String,
    subjects: &[String],
) -> Result<Report> {
    let text = if value == "-" { read_input()? } else { value };
    // Windows tools begin their files with a byte order mark.
    let value = serde_json::from_str(text.trim_start_matches('\u{FEFF}'))
        .context("the value is not JSON")?;
    for subject in subjects {
        key = key.subject(plane.subject(subject)?);
    }
    plane.set(key, &value).await?;
    Ok(Report::line("stored", json!({ "stored": true })))
}

fn read_input() -> Result<String> {
    let mut bytes = Vec::new();
    std::io::stdin()
        .take(MOST_INPUT_BYTES + 1)
        .read_to_end(&mut bytes)
        .context("cannot read the value")?;
    ensure!(
        bytes.len() as u64 <= MOST_INPUT_BYTES,
        "the value is above the limit of {MOST_INPUT_BYTES} bytes"
    );
    String::from_utf8(bytes).context("the value is not UTF-8")
}
