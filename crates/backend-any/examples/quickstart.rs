//! Caches a login, revokes it, and clears a tenant. Takes a store's URL, or runs in memory.

use std::time::Duration;

use subcache::{Client, Family, Keyspace, Loaded, Options, PerTenant, Scope, Tenant};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).unwrap_or("memory://".into());
    let client = Client::new(backend_any::connect(&url)?, Keyspace::new("quickstart", "")?);
    let logins: PerTenant<String> =
        client.per_tenant(Family::IDN, Options::new().ttl(Duration::from_secs(900)))?;
    let acme = logins.tenant("acme")?;
    let look_up = || async {
        let user = String::from("ada"); // Your database says whose token it is.
        client.subject(&user).map(|subject| Loaded::new(user).subject(subject))
    };

    acme.fetch("token", look_up).await?;
    println!("cached:         {:?}", acme.get("token").await?);

    client.bump(&client.subject("ada")?).await?; // Log her out everywhere.
    println!("revoked:        {:?}", acme.get("token").await?);

    acme.fetch("token", look_up).await?;
    println!("cached again:   {:?}", acme.get("token").await?);

    client.clear(Scope::Tenant(&Tenant::new("acme")?)).await?;
    println!("tenant cleared: {:?}", acme.get("token").await?);
    Ok(())
}
