//! Each handler changes the database first and invalidates second.

use std::path::PathBuf;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Extension, Json, Router};
use subcache::{
    Auth, Client, Family, Key, Keyspace, Loaded, Options, Scope, SubCache, Subject, Tenant,
};
use subcache_http::{CacheLayer, Caller};

use super::database::{Database, random_text};

const TTL: Duration = Duration::from_secs(600);

#[derive(Clone)]
struct App {
    database: Database,
    logins: SubCache<Option<String>>,
    roles: SubCache<Vec<String>>,
}

#[derive(Clone)]
struct Session {
    tenant: Tenant,
    user: String,
    auth: Auth,
    roles_subject: Subject,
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
        logins: client.plane(Family::IDN, Options::new().ttl(TTL))?,
        roles: client.plane(Family::ROLE, Options::new().ttl(TTL))?,
    };
    let cache =
        CacheLayer::new(&client, TTL, |request| match request.extensions.get::<Session>() {
            Some(Session { tenant, auth, roles_subject, .. }) => {
                Caller::new(Some(tenant.clone()), *auth).subject(roles_subject.clone())
            }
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

/// Subjects span tenants, and these user names do not.
fn user_id(tenant: &Tenant, user: &str) -> String {
    format!("{tenant}:{user}")
}

impl App {
    /// A session is valid while it has its user's present secret.
    async fn look_up(
        &self,
        tenant: &Tenant,
        token: &str,
    ) -> anyhow::Result<Loaded<Option<String>>> {
        let unknown = Loaded::new(None).ttl(Duration::from_secs(5));
        let session =
            self.database.read::<(String, String)>(tenant.as_str(), "session", token).await?;
        let Some((user, secret)) = session else { return Ok(unknown) };
        if self.database.read(tenant.as_str(), "secret", &user).await? != Some(secret) {
            return Ok(unknown);
        }
        let subject = self.logins.subject(&user_id(tenant, &user))?;
        Ok(Loaded::new(Some(user)).subject(subject))
    }

    async fn roles_of(&self, session: &Session) -> Result<Vec<String>> {
        let (tenant, user) = (session.tenant.as_str(), &session.user);
        let key = Key::from(user).subject(session.roles_subject.clone());
        let loader = || async {
            let roles = self.database.read::<Vec<String>>(tenant, "roles", user).await;
            roles.map(Option::unwrap_or_default)
        };
        Ok(self.roles.tenant(tenant)?.get_or_load(key, loader).await.map_err(|e| e.flatten())?)
    }

    async fn require_admin(&self, session: &Session) -> Result<()> {
        let is_admin = self.roles_of(session).await?.iter().any(|role| role == "admin");
        if is_admin { Ok(()) } else { Err(Failure(StatusCode::FORBIDDEN)) }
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
    let logins = app.logins.tenant(tenant.as_str())?;
    let user = logins.get_or_load(&token, || app.look_up(&tenant, &token)).await;
    let user = user.map_err(|e| e.flatten())?.ok_or(Failure(StatusCode::UNAUTHORIZED))?;
    let roles_subject = app.roles.subject(&user_id(&tenant, &user))?;
    request.extensions_mut().insert(Session {
        tenant,
        user,
        auth: Auth::session(&token),
        roles_subject,
    });
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    // A client that hangs up must not stop a handler between its write and its invalidation.
    Ok(tokio::spawn(next.run(request)).await?)
}

async fn log_in(
    State(app): State<App>,
    Path(user): Path<String>,
    headers: HeaderMap,
) -> Result<String> {
    let (tenant, database) = (tenant_of(&headers)?, &app.database);
    let tenant = tenant.as_str();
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
    Ok(format!("{}: {}", session.user, app.roles_of(&session).await?.join(", ")))
}

async fn read_note(
    State(app): State<App>,
    Extension(session): Extension<Session>,
    Path(id): Path<String>,
) -> Result<String> {
    app.database
        .read(session.tenant.as_str(), "note", &id)
        .await?
        .ok_or(Failure(StatusCode::NOT_FOUND))
}

/// The layer invalidates the note's path for every reader.
async fn write_note(
    State(app): State<App>,
    Extension(session): Extension<Session>,
    Path(id): Path<String>,
    text: String,
) -> Result<()> {
    Ok(app.database.write(session.tenant.as_str(), "note", &id, &text).await?)
}

/// One bump drops the cached roles and every response that was computed with them.
async fn set_roles(
    State(app): State<App>,
    Extension(session): Extension<Session>,
    Path(user): Path<String>,
    Json(roles): Json<Vec<String>>,
) -> Result<()> {
    app.require_admin(&session).await?;
    app.database.write(session.tenant.as_str(), "roles", &user, &roles).await?;
    app.roles.bump_generation(&app.roles.subject(&user_id(&session.tenant, &user))?).await?;
    Ok(())
}

async fn log_out_everywhere(
    State(app): State<App>,
    Extension(session): Extension<Session>,
) -> Result<()> {
    let Session { tenant, user, .. } = &session;
    app.database.write(tenant.as_str(), "secret", user, &random_text()?).await?;
    app.logins.bump_generation(&app.logins.subject(&user_id(tenant, user))?).await?;
    Ok(())
}

async fn offboard(State(app): State<App>, Extension(session): Extension<Session>) -> Result<()> {
    app.require_admin(&session).await?;
    app.database.remove_tenant(session.tenant.as_str()).await?;
    app.logins.client().purge(Scope::Tenant(&session.tenant)).await?;
    Ok(())
}
