//! Allocations for each hit, bytes for each entry, and the client's memory as the data grows.

use std::alloc::System;

use anyhow::Result;
use bench::{Data, Planes, Profile, Shape, check, for_every_key, populate, warm};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use subcache::{ClientOptions, Key, Options};
use xtask::{Deployment, Topology};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

async fn per_entry() -> Result<()> {
    let (redis, data) = (Deployment::start(Topology::Redis, &[])?, Data::new(Shape::USUAL));
    populate(&redis.url, &data, false).await?;
    let planes = Planes::<Profile>::new(&redis.url, &data, Options::new())?;
    let key = planes.of(0).explain(&data.keys[0]).await?.key;
    let (stored, json): (usize, _) =
        (redis.servers[0].query(&["STRLEN", &key])?, data.values[0].encode());
    println!("stored overhead of an entry with a tenant: {} bytes", stored - json.len());

    let region = Region::new(ALLOCATOR);
    check(Profile::decode(&json), 0)?;
    let decoding = region.change().allocations;
    let read = async |n: usize| check(planes.of(n).get(&data.keys[n]).await?, n);
    warm(&data, read).await?;
    for is_merged in [false, true] {
        let region = Region::new(ALLOCATOR);
        if is_merged {
            for_every_key(&data, read).await?;
        } else {
            for n in 0..data.keys.len() {
                read(n).await?;
            }
        }
        let each = region.change().allocations as f64 / data.keys.len() as f64;
        let callers = if is_merged { 128 } else { 1 };
        println!(
            "allocations per hit, {callers} at once: {each:.1}, of which {decoding} decode the value"
        );
    }
    Ok(())
}

/// The server's share of each hit, with copies and without.
async fn on_the_server(local_memory: u64) -> Result<()> {
    let (redis, data) = (Deployment::start(Topology::Redis, &[])?, Data::new(Shape::USUAL));
    let usage = || -> Result<(f64, f64)> {
        let info: redis::InfoDict = redis.servers[0].query(&["INFO"])?;
        let field = |name| info.get::<f64>(name).unwrap_or_default();
        Ok((field("used_cpu_sys") + field("used_cpu_user"), field("used_memory")))
    };
    populate(&redis.url, &data, false).await?;
    let client = bench::client_with(&redis.url, ClientOptions::new().local_memory(local_memory))?;
    let planes = Planes::<Profile>::of_client(&client, &data, Options::new())?;
    let (read, keys) =
        (async |n: usize| check(planes.of(n).get(&data.keys[n]).await?, n), data.keys.len() as f64);
    let (_, cold) = usage()?;
    warm(&data, read).await?;
    let (began, tracking) = usage()?;
    warm(&data, read).await?;
    let (cpu, bytes) = ((usage()?.0 - began) / (3.0 * keys) * 1e6, (tracking - cold) / keys);
    println!(
        "server, with {local_memory} bytes of copies: {cpu:.2} us for each hit, {bytes:.0} bytes more for each key"
    );
    Ok(())
}

async fn client_memory(scale: usize) -> Result<()> {
    let shape =
        Shape { keys: 50_000 * scale, tenants: 5000 * scale, value_bytes: 20, ..Shape::USUAL };
    let (redis, data) = (Deployment::start(Topology::Redis, &[])?, Data::new(shape));
    let region = Region::new(ALLOCATOR);
    let plane =
        bench::client(&redis.url)?.plane(subcache::Family::ROLE, Options::new().ttl(bench::TTL))?;
    for_every_key(&data, async |n| {
        let (plane, key) = (plane.tenant(&data.tenants[n % shape.tenants])?, &data.keys[n]);
        plane.set(Key::from(key).subject(plane.subject(key)?), &data.values[n]).await?;
        check(plane.get(key).await?, n)?;
        // Read again, so that it gets a copy.
        check(plane.get(key).await?, n)
    })
    .await?;
    let change = region.change();
    let held = (change.bytes_allocated - change.bytes_deallocated) as f64 / 1e6;
    println!(
        "client memory, {} keys and subjects in {} tenants: {held:.1} MB",
        shape.keys, shape.tenants
    );
    Ok(())
}

async fn room_for_copies() -> Result<()> {
    let redis = Deployment::start(Topology::Redis, &[])?;
    let data = Data::new(Shape { keys: 100_000, ..Shape::USUAL });
    populate(&redis.url, &data, false).await?;
    let planes = Planes::<Profile>::new(&redis.url, &data, Options::new())?;
    let read = async |n: usize| check(planes.of(n).get(&data.keys[n]).await?, n);
    warm(&data, read).await?;
    warm(&data, read).await?;
    let before = planes.of(0).stats().local_hits;
    for_every_key(&data, read).await?;
    println!("copies that fit by default: {}", planes.of(0).stats().local_hits - before);
    Ok(())
}

fn main() -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        per_entry().await?;
        room_for_copies().await?;
        on_the_server(0).await?;
        on_the_server(64 << 20).await?;
        for scale in [1, 10, 30] {
            client_memory(scale).await?;
        }
        Ok(())
    })
}
