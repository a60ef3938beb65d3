//! The command line.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Parser, Subcommand};
use subcache::{Auth, Family, Key, Keyspace, Resource, Scope, Tenant};

/// Revoke, clear and explain the entries of a Subcache keyspace
#[derive(Parser)]
#[command(
    name = "subcache",
    version,
    after_help = "Exit status: 0 for success or a hit, 1 for a miss or for an invalidation of a name \
                  of which nothing is stored, 2 for an error."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The store, such as redis://host:6379 or memcached://host
    #[arg(long, global = true, env = "SUBCACHE_URL", hide_env_values = true)]
    pub url: Option<String>,
    /// The application's id (required)
    #[arg(long, global = true, env = "SUBCACHE_APP_ID", value_name = "ID")]
    app_id: Option<String>,
    /// The application's server URL, if its keyspace has one
    #[arg(
        long,
        global = true,
        env = "SUBCACHE_SERVER_URL",
        value_name = "URL",
        hide_env_values = true
    )]
    server_url: Option<String>,
    /// The keyspace's namespace
    #[arg(long, global = true, env = "SUBCACHE_NAMESPACE", value_name = "NS")]
    namespace: Option<String>,
    /// The first part of every key [default: parse-stack]
    #[arg(long, global = true, env = "SUBCACHE_ROOT")]
    root: Option<String>,
    /// The second part of every key [default: v1]
    #[arg(long, global = true, env = "SUBCACHE_KEY_VERSION", value_name = "VERSION")]
    key_version: Option<String>,
    /// How long to wait for each request
    #[arg(long, global = true, env = "SUBCACHE_TIMEOUT", default_value = "3s", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// Print one JSON object
    #[arg(long, global = true, env = "SUBCACHE_JSON", value_parser = clap::builder::FalseyValueParser::new())]
    pub json: bool,
    /// Confirm an invalidation even if nothing of its keyspace, family or tenant is stored
    #[arg(long, global = true, env = "SUBCACHE_ALLOW_EMPTY", value_parser = clap::builder::FalseyValueParser::new())]
    pub allow_empty: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Print the key made of these segments (no server needed)
    Key {
        family: Family,
        #[arg(required = true, value_name = "SEGMENT", allow_negative_numbers = true)]
        segments: Vec<String>,
        #[arg(long, value_parser = parse_tenant)]
        tenant: Option<Tenant>,
    },
    /// Print the key of a response (no server needed)
    CacheKey {
        #[arg(value_name = "URL")]
        resource: String,
        #[arg(long, value_name = "anon|master|DIGEST")]
        auth: String,
        #[arg(long, value_parser = parse_tenant)]
        tenant: Option<Tenant>,
    },
    /// Print a scope's pattern (no server needed)
    Pattern(Narrowing),
    /// Print an entry's JSON value
    Get(Entry),
    /// Store a JSON value
    Set {
        #[command(flatten)]
        plane: Plane,
        #[arg(allow_negative_numbers = true)]
        key: String,
        /// A further segment of the key
        #[arg(long = "segment", value_name = "SEGMENT", allow_negative_numbers = true)]
        segments: Vec<String>,
        /// The value, or - to read it from standard input
        #[arg(value_name = "JSON", allow_negative_numbers = true)]
        value: String,
        /// Such as 500ms, 15m or 60d
        #[arg(long, value_parser = humantime::parse_duration)]
        ttl: Duration,
        /// Tag the entry with a subject of its family
        #[arg(long = "subject", value_name = "SUBJECT")]
        subjects: Vec<String>,
        /// The plane's schema version
        #[arg(long, default_value_t = 0)]
        schema: u16,
    },
    /// Remove an entry
    Invalidate(Entry),
    /// Invalidate every entry that is tagged with a subject of one family
    Bump { family: Family, subject: String },
    /// Invalidate every entry that is tagged with a subject of the whole keyspace
    BumpSubject {
        /// Its id, or each part of it
        #[arg(required = true, value_name = "SEGMENT", allow_negative_numbers = true)]
        segments: Vec<String>,
        /// Its first part, if that is a tenant
        #[arg(long, value_parser = parse_tenant)]
        tenant: Option<Tenant>,
        /// Whether its id is a secret
        #[arg(long, value_name = "true|false")]
        digest_keys: Option<bool>,
    },
    /// Invalidate every entry that is tagged with a group
    InvalidateGroup {
        family: Family,
        group: String,
        #[arg(long, value_parser = parse_tenant)]
        tenant: Option<Tenant>,
    },
    /// Invalidate every HTTP response with a tag
    InvalidateTag {
        tag: String,
        /// Whose responses [default: those without a tenant]
        #[arg(long, value_parser = parse_tenant)]
        tenant: Option<Tenant>,
    },
    /// Invalidate a scope at once
    Clear(ChosenScope),
    /// Clear a scope, then delete its entries and print their number
    Purge {
        #[command(flatten)]
        scope: ChosenScope,
        /// Only count
        #[arg(long)]
        dry_run: bool,
    },
    /// Say whether an entry is a hit, and which fence or deadline decided
    Explain(Entry),
    /// Count entries by family and tenant
    Stats,
    /// Check the servers, the permissions and the neighbours
    Doctor,
}

#[derive(Args)]
pub struct Plane {
    pub family: Family,
    #[arg(long, value_parser = parse_tenant)]
    pub tenant: Option<Tenant>,
    /// Whether the key is a secret, or the plane digests its keys [default: only the idn family does]
    #[arg(long, value_name = "true|false")]
    pub digest_keys: Option<bool>,
}

#[derive(Args)]
pub struct Entry {
    #[command(flatten)]
    pub plane: Plane,
    /// The logical key; in the cache family, the URL
    #[arg(allow_negative_numbers = true)]
    key: String,
    /// A further segment of the key
    #[arg(
        long = "segment",
        value_name = "SEGMENT",
        conflicts_with = "auth",
        allow_negative_numbers = true
    )]
    segments: Vec<String>,
    /// In the cache family, whose response
    #[arg(long, value_name = "anon|master|DIGEST")]
    auth: Option<String>,
}

#[derive(Args)]
pub struct Narrowing {
    #[arg(long)]
    family: Option<Family>,
    #[arg(long, value_parser = parse_tenant)]
    tenant: Option<Tenant>,
    /// Every auth variant of exactly this URL, in --tenant or else among untenanted responses
    #[arg(long, value_name = "URL")]
    resource: Option<String>,
}

#[derive(Args)]
pub struct ChosenScope {
    /// The whole keyspace
    #[arg(long, conflicts_with_all = ["family", "tenant", "resource"])]
    all: bool,
    #[command(flatten)]
    narrowing: Narrowing,
}

/// No name has a colon, so that can only be an id which the application escapes.
fn parse_tenant(name: &str) -> Result<Tenant, keyspace_core::Error> {
    if name.contains(':') { Tenant::escaped(name) } else { Tenant::new(name) }
}

pub fn segmented(first: &str, rest: &[String]) -> Key<'static> {
    let segments: Vec<_> = [first].into_iter().chain(rest.iter().map(String::as_str)).collect();
    segments[..].into()
}

/// Not left to clap, which would repeat a raw token in its error.
pub fn parse_auth(auth: &str) -> Result<Auth> {
    Ok(match auth {
        "anon" => Auth::Anonymous,
        "master" => Auth::Master,
        digest => Auth::from_digest(digest).context("--auth takes anon, master or a digest")?,
    })
}

impl Global {
    pub fn keyspace(&self) -> Result<Keyspace> {
        let app_id = self.app_id.as_ref().context("give --app-id or set SUBCACHE_APP_ID")?;
        let mut keyspace = Keyspace::new(app_id, self.server_url.as_deref().unwrap_or_default())?
            .with_namespace(self.namespace.as_deref().unwrap_or_default())?;
        if let Some(root) = &self.root {
            keyspace = keyspace.with_root(root)?;
        }
        if let Some(version) = &self.key_version {
            keyspace = keyspace.with_version(version)?;
        }
        Ok(keyspace)
    }
}

impl Entry {
    pub fn key(&self) -> Result<Key<'_>> {
        match &self.auth {
            Some(auth) => Ok(Key::response(&self.key, parse_auth(auth)?)?),
            None if self.plane.family != Family::CACHE => Ok(segmented(&self.key, &self.segments)),
            _ => bail!("an entry of the cache family is named by its URL and --auth"),
        }
    }
}

impl Narrowing {
    pub fn resource(&self) -> Result<Option<Resource>> {
        let is_in_cache = self.family.as_ref().is_none_or(|family| *family == Family::CACHE);
        ensure!(self.resource.is_none() || is_in_cache, "--resource is only for the cache family");
        Ok(self.resource.as_deref().map(Resource::new).transpose()?)
    }

    /// The family and tenant that it names.
    pub fn names(&self) -> (Option<&Family>, Option<&Tenant>) {
        static CACHE: Family = Family::CACHE;
        (self.family.as_ref().or(self.resource.as_ref().map(|_| &CACHE)), self.tenant.as_ref())
    }

    pub fn scope<'a>(&'a self, resource: &'a Option<Resource>) -> Scope<'a> {
        match resource {
            Some(resource) => Scope::Resource(self.tenant.as_ref(), resource),
            None => Scope::of(self.family.as_ref(), self.tenant.as_ref()),
        }
    }
}

impl ChosenScope {
    /// Leaving the options out must not mean "everything".
    pub fn narrowing(&self) -> Result<&Narrowing> {
        let Narrowing { family, tenant, resource } = &self.narrowing;
        let is_chosen = self.all || family.is_some() || tenant.is_some() || resource.is_some();
        ensure!(is_chosen, "name a scope: --all, or any of --family, --tenant and --resource");
        Ok(&self.narrowing)
    }
}
