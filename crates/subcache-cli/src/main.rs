//! The `subcache` command, for the operator who must revoke or explain something now.

mod arguments;
mod entries;
mod invalidations;
mod output;
mod overview;

use std::cell::OnceCell;
use std::io::{ErrorKind, IsTerminal, Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Parser;
use clap::error::{ContextKind, ContextValue};
use keyspace_core::Rest;
use serde_json::json;
use subcache::{Client, ClientOptions, Family, Resource};

use crate::arguments::{Arguments, Command, Global, parse_auth, segmented};
use crate::invalidations::{Invalidator, Unknown};
use crate::output::{Report, Status, escape};

fn main() -> ExitCode {
    let Arguments { command, global } = Arguments::try_parse().unwrap_or_else(|mut error| {
        // A misplaced argument may be a URL with its password.
        for kind in
            [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue]
        {
            if let Some(ContextValue::String(text)) = error.get(kind)
                && (text.contains('@') || text.contains("://"))
            {
                error.insert(kind, ContextValue::String("<URL>".into()));
            }
        }
        error.exit()
    });
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let report = runtime.block_on(run_to_the_end(&command, &global));
        // A name lookup that outlasted the timeout must not hold up the exit.
        runtime.shutdown_background();
        print(report?, global.json)
    };
    let status = run().unwrap_or_else(|error| {
        let message = format!("{error:#}");
        let line = if global.json {
            json!({ "error": message }).to_string()
        } else {
            format!("error: {message}")
        };
        eprintln!("{}", escape(&line));
        Status::Failure
    });
    ExitCode::from(status as u8)
}

fn print(report: Report, as_json: bool) -> Result<Status> {
    let (mut out, lines) =
        (stdout().lock(), if as_json { vec![report.json] } else { report.lines });
    let is_terminal = out.is_terminal();
    let mut lines = lines.into_iter().map(|line| if is_terminal { escape(&line) } else { line });
    match lines.try_for_each(|line| writeln!(out, "{line}")) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot print"),
        _ => Ok(report.status),
    }
}

/// How long a failed invalidation is retried for, at most, before the command gives up.
const LAST_TRY: Duration = Duration::from_secs(1);

/// The process is about to end, and with it the client's retries.
async fn run_to_the_end(command: &Command, global: &Global) -> Result<Report> {
    let (client, unknown) = (OnceCell::new(), OnceCell::new());
    let mut result = run(command, global, (&client, &unknown)).await;
    let unfinished = |result: &Result<Report>| {
        let error = result.as_ref().err()?.downcast_ref::<subcache::Error>()?;
        Some(error.get_ref().filter(|_| error.will_retry())?.to_string())
    };
    if let Some(client_in_use) = client.get()
        && client_in_use.shutdown(LAST_TRY.min(global.timeout)).await == 0
        && unfinished(&result).is_some()
    {
        // The store is back, and the command may have more to do or to print.
        result = run(command, global, (&client, &unknown)).await;
    }
    match unfinished(&result) {
        Some(cause) => bail!("{cause}; the invalidation is not certain, so run this again"),
        None => result,
    }
}

async fn run(
    command: &Command,
    global: &Global,
    (client, unknown): (&OnceCell<Client>, &OnceCell<Unknown>),
) -> Result<Report> {
    let keyspace = global.keyspace()?;
    // No default: revoking on the wrong server would report success.
    let client = || -> Result<Client> {
        let store =
            backend_any::connect(global.url.as_ref().context("give --url or set SUBCACHE_URL")?)?;
        // A mistyped list of servers must not stop the application's caching.
        let options = ClientOptions::new().timeout(global.timeout).replace_server_list(false);
        Ok(client.get_or_init(|| Client::with_options(store, keyspace.clone(), options)).clone())
    };
    let allows_empty = global.allow_empty;
    let invalidator = || client().map(|client| Invalidator { client, allows_empty, unknown });
    let key_report = |key: String| Report::line(&key, json!({ "key": key }));
    match command {
        Command::Key { family, segments, tenant } => {
            let segments: Vec<_> = segments.iter().map(String::as_str).collect();
            Ok(key_report(keyspace.key(family, tenant.as_ref(), &segments)?))
        }
        Command::CacheKey { resource, auth, tenant } => {
            let (resource, auth) = (Resource::new(resource)?, parse_auth(auth)?);
            let rest = Rest::Response(&resource, &auth);
            Ok(key_report(keyspace.entry_key(&Family::CACHE, tenant.as_ref(), rest)?))
        }
        Command::Pattern(narrowing) => {
            let pattern = keyspace.pattern(narrowing.scope(&narrowing.resource()?));
            let pattern = pattern
                .context("no pattern is exact for a tenant across families; add --family")?;
            Ok(Report::line(&pattern, json!({ "pattern": pattern })))
        }
        Command::Get(entry) => entries::get(&client()?, entry).await,
        Command::Explain(entry) => entries::explain(&client()?, entry).await,
        Command::Set { plane, key, segments, value, ttl, subjects, schema } => {
            let plane = entries::open(
                &client()?,
                plane,
                subcache::Options::new().ttl(*ttl).schema(*schema),
            )?;
            entries::set(&plane, segmented(key, segments), value.clone(), subjects).await
        }
        Command::Invalidate(entry) => invalidator()?.entry(entry).await,
        Command::Bump { family, subject } => invalidator()?.bump(family, subject).await,
        Command::BumpSubject { segments, tenant, digest_keys } => {
            invalidator()?
                .bump_subject(tenant.as_ref(), segments, digest_keys.unwrap_or_default())
                .await
        }
        Command::InvalidateGroup { family, group, tenant } => {
            invalidator()?.group(family, tenant.as_ref(), group).await
        }
        Command::InvalidateTag { tag, tenant } => invalidator()?.tag(tenant.as_ref(), tag).await,
        Command::Clear(scope) => invalidator()?.clear(scope).await,
        Command::Purge { scope, dry_run } => invalidator()?.purge(scope, *dry_run).await,
        Command::Stats => overview::stats(&client()?).await,
        Command::Doctor => Ok(overview::doctor(&client()?).await),
    }
}
