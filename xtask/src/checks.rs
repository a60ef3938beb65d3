//! Checks of the source that need no server.

use std::fs;

use anyhow::{Result, ensure};

use crate::layers;
use crate::run::{cargo, command, output, root, run};

/// Each library with each of its features.
pub const LIBRARIES: [(&str, &[&str]); 9] = [
    ("keyspace-core", &[]),
    (
        "subcache",
        &["compression", "config", "conformance", "encryption", "metrics", "postcard", "uuid"],
    ),
    ("backend-connect", &["tls"]),
    ("backend-redis", &["cluster", "sentinel", "tls"]),
    ("backend-memcached", &["tls"]),
    ("backend-any", &["memory", "redis", "memcached", "cluster", "sentinel", "tls"]),
    ("subcache-http", &["axum"]),
    ("subcache-macros", &[]),
    ("subcache-sessions", &[]),
];

pub fn all() -> Result<()> {
    layers::check(&root().join("crates"))?;
    for manifest in ["Cargo.toml", "xtask/bench/Cargo.toml"] {
        run(cargo("fmt --all --check --manifest-path").arg(manifest))?;
        let mut clippy = cargo("clippy --workspace --all-targets --all-features --locked");
        run(clippy.args(["--manifest-path", manifest, "--", "--deny", "warnings"]))?;
    }
    run(cargo("doc --workspace --lib --all-features --no-deps")
        .env("RUSTDOCFLAGS", "--deny warnings"))?;
    each_feature_builds_alone()?;
    users_compile_only_what_they_pick()?;
    keyspace_core_builds_without_std()
}

fn each_feature_builds_alone() -> Result<()> {
    for (package, features) in LIBRARIES {
        for feature in [""].iter().chain(features) {
            let mut clippy = cargo("clippy --quiet --no-default-features --package");
            run(clippy.args([package, "--features", feature, "--", "--deny", "warnings"]))?;
        }
    }
    Ok(())
}

fn users_compile_only_what_they_pick() -> Result<()> {
    for (selection, unwanted) in [
        ("keyspace-core", "tokio"),
        ("subcache --all-features", "redis"),
        ("backend-redis --all-features", "memcache"),
        ("backend-memcached --all-features", "redis"),
        ("backend-any --no-default-features --features cluster,sentinel,tls", "memcache"),
        ("backend-any --no-default-features --features memcached,tls", "redis"),
    ] {
        let tree = output(&mut cargo(&format!(
            "tree --edges normal --prefix none --package {selection}"
        )))?;
        let mut names = tree.lines().filter_map(|line| line.split(' ').next());
        ensure!(!names.any(|name| name.contains(unwanted)), "{selection} depends on {unwanted}");
    }
    Ok(())
}

/// An ordinary build would link `std` for any dependency that wants it. This sysroot has none.
fn keyspace_core_builds_without_std() -> Result<()> {
    let host = output(&mut command("rustc", "--print host-tuple"))?;
    let directory = root().join("target/no-std");
    let sysroot = directory.join("sysroot");
    let libraries = sysroot.join("lib/rustlib").join(&host).join("lib");
    let _ = fs::remove_dir_all(&sysroot);
    fs::create_dir_all(&libraries)?;
    for library in fs::read_dir(output(&mut command("rustc", "--print target-libdir"))?)? {
        let library = library?;
        let name = library.file_name().to_string_lossy().into_owned();
        if ["libcore-", "liballoc-", "libcompiler_builtins-"]
            .iter()
            .any(|kept| name.starts_with(kept))
        {
            std::os::unix::fs::symlink(library.path(), libraries.join(name))?;
        }
    }
    run(cargo("check --package keyspace-core --target")
        .arg(host)
        .env("CARGO_TARGET_DIR", &directory)
        .env("CARGO_ENCODED_RUSTFLAGS", format!("--sysroot={}", sysroot.display())))
}
