//! Work that stays in the process.

use std::hint::black_box;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bench::{Data, Planes, TTL, check, for_every_key};
use subcache::{Family, Keyspace, Options, Tenant};

use crate::measure::{Contender, contender};

pub async fn near_hit(url: &str, data: Arc<Data>) -> Result<Vec<Contender>> {
    let planes = Planes::new(url, &data, Options::new().near_cache(TTL, 256 << 20))?;
    let moka = moka::sync::Cache::builder().max_capacity(1_000_000).time_to_live(TTL).build();
    let amalgam =
        amalgam::Cache::builder().default_options(amalgam::EntryOptions::new(TTL)).try_build()?;
    for_every_key(&data, async |n| {
        let value = Arc::new(data.values[n].clone());
        moka.insert(data.flat_keys[n].to_owned(), value.clone());
        amalgam.set(&data.flat_keys[n], value.clone()).await?;
        Ok(planes.of(n).set(&data.keys[n], &value).await?)
    })
    .await?;
    for_every_key(&data, async |n| check(planes.of(n).get(&data.keys[n]).await?, n)).await?;
    Ok(vec![
        contender!("subcache", 256, [data, planes], |n, _task| check(
            planes.of(n).get(&data.keys[n]).await?,
            n
        )),
        contender!("moka", 256, [data, moka], |n, _task| check(moka.get(&data.flat_keys[n]), n)),
        contender!("amalgam-cache", 256, [data, amalgam], |n, _task| {
            check(amalgam.try_get(&data.flat_keys[n]).await?, n)
        }),
    ])
}

pub fn key_build(data: Arc<Data>) -> Result<Vec<Contender>> {
    let (keyspace, family) = (Keyspace::new("bench", "")?, Family::ROLE);
    let tenants: Vec<Tenant> =
        data.tenants.iter().map(|name| name.parse()).collect::<Result<_, _>>()?;
    let expected = format!("{keyspace}:role:T:{}:{}", data.tenants[0], &data.keys[0]);
    ensure!(
        keyspace.key(&family, Some(&tenants[0]), &[&data.keys[0]])? == expected,
        "the keys differ"
    );
    Ok(vec![
        contender!("subcache", 256, [data, keyspace, family, tenants], |n, _task| {
            let tenant = &tenants[n % tenants.len()];
            drop(black_box(keyspace.key(&family, Some(tenant), &[&data.keys[n]])?));
            Ok(())
        }),
        contender!("format!", 256, [data, keyspace, family, tenants], |n, _task| {
            let (prefix, family, tenant) =
                (keyspace.root_prefix(), family.as_str(), tenants[n % tenants.len()].as_str());
            drop(black_box(format!("{prefix}:{family}:T:{tenant}:{}", &data.keys[n])));
            Ok(())
        }),
    ])
}
