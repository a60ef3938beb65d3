//! A multi-tenant service with cached logins, roles and responses.
//!
//! `cargo run --example multi_tenant -- STORE_URL DATA_DIRECTORY PORT`
//!
//! Run several on one store and one directory. Anyone may log in as anyone: there are no
//! passwords. The first user of a tenant is its admin.

mod app;
mod database;

use anyhow::{Result, bail};

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, directory, port] = &arguments[..] else {
        bail!("usage: multi_tenant STORE_URL DATA_DIRECTORY PORT");
    };
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port.parse()?)).await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app::router(url, directory.into())?).await?)
}
