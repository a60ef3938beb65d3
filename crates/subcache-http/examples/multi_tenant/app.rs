//! Responses are cached from permissions, and those from roles. Each change to the database names
//! only what it changes, in a hold, and whatever was derived from that dies with it.

use std::path::PathBuf;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Extension, Json, Router};
use subcache::{
    Auth, Client, CommitError, Family, Keyspace, Loaded, Options, PerTenant, Scope, Tenant,
};
use subcache_http::{CacheLayer, Caller};
use subcache_macros::memoize;

use super::database::{Database, random_text};

const TTL: Duration = Duration::from_secs(600);
/// The longest that a write to the database can take.
const COMMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct App {
    database: Database,
    cache: Client,
    logins: PerTenant<Option<String>>,
    roles: PerTenant<Option<Vec<String>>>,
    permissions: PerTenant<Vec<String>>,
}

#[derive(Clone)]
struct Session {
    tenant: Tenant,
    user: String,
    auth: Auth,
}

struct Failure(StatusCode);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        eprintln!("{}", error.into());
        Self(StatusCode::SERVICE_UNAVAILABLE)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.0.into_response()
    }
}

type Result<T> = std::result::Result<T, Failure>;

pub fn router(store_url: &str, directory: PathBuf) -> anyhow::Result<Router> {
    let client = Client::new(backend_any::connect(store_url)?, Keyspace::new("multi-tenant", "")?);
    let app = App {
        database: Database(directory),
        cache: client.clone(),
        logins: client.per_tenant(Family::IDN, Options::new().ttl(TTL))?,
        roles: client.per_tenant(Family::ROLE, Options::new().ttl(TTL))?,
        permissions: client.per_tenant(Family::new("permission")?, Options::new().ttl(TTL))?,
    };
    let cache =
        CacheLayer::new(&client, TTL, |request| match request.extensions.get::<Session>() {
            Some(Session { tenant, auth, .. }) => Caller::new(Some(tenant.clone()), *auth),
            None => Caller::uncached(None),
        })?;
    Ok(Router::new()
        .route("/me", get(me))
        .route("/notes/{id}", get(read_note).put(write_note))
        .route("/roles/{user}", put(set_roles))
        .route("/logout-everywhere", post(log_out_everywhere))
        .route("/tenant", delete(offboard))
        .layer(cache)
        .layer(middleware::from_fn_with_state(app.clone(), authenticate))
        .route("/login/{user}", post(log_in))
        .with_state(app))
}

fn tenant_of(headers: &HeaderMap) -> Result<Tenant> {
    let tenant = headers.get("x-tenant").and_then(|name| name.to_str().ok()?.parse().ok());
    tenant.ok_or(Failure(StatusCode::BAD_REQUEST))
}

impl App {
    /// A session is valid while it has its user's present secret.
    async fn look_up(&self, tenant: &Tenant, token: &str) -> Result<Loaded<Option<String>>> {
        let unknown = Loaded::new(None).ttl(Duration::from_secs(5));
        let session = self.database.read::<(String, String)>(tenant, "session", token).await?;
        let Some((user, secret)) = session else { return Ok(unknown) };
        if self.database.read(tenant, "secret", &user).await? != Some(secret) {
            return Ok(unknown);
        }
        let subject = self.cache.subject((tenant, &user))?;
        Ok(Loaded::new(Some(user)).subject(subject))
    }

    #[memoize(self.permissions.tenant(tenant)?, skip(self))]
    async fn permissions_of(&self, tenant: &Tenant, user: &str) -> Result<Vec<String>> {
        let roles = self.roles.tenant(tenant)?;
        let roles = roles.fetch(user, || self.database.read(tenant, "roles", user)).await?;
        let has = |role: &str| roles.iter().flatten().any(|own| own == role);
        let all =
            [("read", true), ("write", has("editor") || has("admin")), ("manage", has("admin"))];
        let granted = all.into_iter().filter(|(_, is_granted)| *is_granted);
        Ok(granted.map(|(name, _)| name.to_owned()).collect())
    }

    async fn require(
        &self,
        Session { tenant, user, .. }: &Session,
        permission: &str,
    ) -> Result<()> {
        let has_it = self.permissions_of(tenant, user).await?.iter().any(|own| own == permission);
        if has_it { Ok(()) } else { Err(Failure(StatusCode::FORBIDDEN)) }
    }
}

async fn authenticate(
    State(app): State<App>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let tenant = tenant_of(request.headers())?;
    let header = request.headers().get("authorization").and_then(|value| value.to_str().ok());
    let token = header.and_then(|value| value.strip_prefix("Bearer "));
    let token = token.ok_or(Failure(StatusCode::UNAUTHORIZED))?.to_owned();
    let user = app.logins.tenant(&tenant)?.fetch(&token, || app.look_up(&tenant, &token)).await?;
    let user = user.ok_or(Failure(StatusCode::UNAUTHORIZED))?;
    request.extensions_mut().insert(Session { tenant, user, auth: Auth::session(&token) });
    Ok(next.run(request).await)
}

async fn log_in(
    State(app): State<App>,
    Path(user): Path<String>,
    headers: HeaderMap,
) -> Result<String> {
    let (tenant, database) = (&tenant_of(&headers)?, &app.database);
    if !database.has_tenant(tenant).await? {
        database.write(tenant, "roles", &user, &["admin"]).await?;
    }
    database.insert(tenant, "secret", &user, &random_text()?).await?;
    let secret: Option<String> = database.read(tenant, "secret", &user).await?;
    let token = random_text()?;
    database.write(tenant, "session", &token, &(user, secret)).await?;
    Ok(token)
}

async fn me(State(app): State<App>, Extension(session): Extension<Session>) -> Result<String> {
    let Session { tenant, user, .. } = &session;
    Ok(format!("{user}: {}", app.permissions_of(tenant, user).await?.join(", ")))
}

async fn read_note(
    State(app): State<App>,
    Extension(session): Extension<Session>,
    Path(id): Path<String>,
) -> Result<String> {
    app.database.read(&session.tenant, "note", &id).await?.ok_or(Failure(StatusCode::NOT_FOUND))
}

/// The layer invalidates the note's path for every reader.
async fn write_note(
    State(app): State<App>,
    Extension(session): Extension<Session>,
    Path(id): Path<String>,
    text: String,
) -> Result<()> {
    app.require(&session, "write").await?;
    Ok(app.database.write(&session.tenant, "note", &id, &text).await?)
}

/// The user's permissions and responses die with the roles that they were computed from.
async fn set_roles(
    State(app): State<App>,
    Extension(session): Extension<Session>,
    Path(user): Path<String>,
    Json(roles): Json<Vec<String>>,
) -> Result<()> {
    app.require(&session, "manage").await?;
    let tenant = &session.tenant;
    let hold = app.cache.hold(COMMIT).key(&app.roles.tenant(tenant)?, &user);
    let write = app.database.write(tenant, "roles", &user, &roles);
    Ok(hold.commit(write).await.map_err(CommitError::flatten)?)
}

async fn log_out_everywhere(
    State(app): State<App>,
    Extension(session): Extension<Session>,
) -> Result<()> {
    let Session { tenant, user, .. } = &session;
    let (hold, secret) =
        (app.cache.hold(COMMIT).subject(&app.cache.subject((tenant, user))?), random_text()?);
    let write = app.database.write(tenant, "secret", user, &secret);
    Ok(hold.commit(write).await.map_err(CommitError::flatten)?)
}

async fn offboard(State(app): State<App>, Extension(session): Extension<Session>) -> Result<()> {
    app.require(&session, "manage").await?;
    let (scope, remove) =
        (Scope::Tenant(&session.tenant), app.database.remove_tenant(&session.tenant));
    app.cache.hold(COMMIT).scope(scope).commit(remove).await.map_err(CommitError::flatten)?;
    app.cache.purge(scope).await?;
    Ok(())
}
