//! Uses the crates as an application would: from outside the checkout.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use xtask::{Deployment, Topology};

use crate::checks::LIBRARIES;
use crate::run::{cargo, command, output, root, run};

/// Uses the crates that the quick start does not. A macro is checked only where it is expanded.
const LIBRARY: &str = "
pub use subcache_sessions::CachedStore;

#[subcache_macros::memoize(plane, skip(plane))]
pub async fn double(plane: &subcache::SubCache<u32>, n: u32) -> Result<u32, subcache::Error> {
    Ok(2 * n)
}
";

pub fn check() -> Result<()> {
    let outside = tempfile::tempdir()?;
    let (outside, target) = (outside.path(), root().join("target/consumer"));
    let redis = Deployment::start(Topology::Redis, &[])?;

    // Building the program below verifies them, without cargo's cache of same-version packages.
    let package = "package --workspace --allow-dirty --no-verify";
    run(cargo(package).env("CARGO_TARGET_DIR", &target))?;
    let version = output(&mut cargo("pkgid --package subcache"))?;
    let version = version.rsplit(['#', '@']).next().unwrap_or_default();
    let mut patches = String::from("[patch.crates-io]\n");
    for name in LIBRARIES.map(|(name, _)| name) {
        let archive = target.join(format!("package/{name}-{version}.crate"));
        run(command("tar", "-xzmf").arg(archive).current_dir(outside))?;
        patches += &format!("{name} = {{ path = \"../{name}-{version}\" }}\n");
    }
    let source = format!("version = \"{version}\"");
    quickstart(&outside.join("from-packages"), &target, &source, &patches, &redis.url)?;

    // This sees only what is committed.
    let repository = format!("file://{}", root().display());
    quickstart(
        &outside.join("from-git"),
        &target,
        &format!("git = \"{repository}\""),
        "",
        &redis.url,
    )?;
    run(cargo("install --debug --locked subcache-cli --git")
        .args([&repository, "--root"])
        .arg(outside)
        .env("CARGO_TARGET_DIR", &target))?;
    let installed = outside.join("bin/subcache").display().to_string();
    let stats = output(command(&installed, "--app-id quickstart stats --url").arg(&redis.url))?;
    ensure!(stats.contains("acme"), "the installed command printed:\n{stats}");
    eprintln!("The packages, the git dependency and the installed command all work.");
    Ok(())
}

fn quickstart(project: &Path, target: &Path, source: &str, patches: &str, url: &str) -> Result<()> {
    let dependencies = LIBRARIES.map(|(name, _)| format!("{name} = {{ {source} }}\n")).concat();
    let manifest = format!(
        "[package]\nname = \"consumer\"\nedition = \"2024\"\n\n[dependencies]\n{dependencies}\
         tokio = {{ version = \"1\", features = [\"macros\", \"rt-multi-thread\"] }}\n\n{patches}"
    );
    fs::create_dir_all(project.join("src"))?;
    fs::write(project.join("Cargo.toml"), manifest)?;
    fs::copy(
        root().join("crates/backend-any/examples/quickstart.rs"),
        project.join("src/main.rs"),
    )?;
    fs::write(project.join("src/lib.rs"), LIBRARY)?;
    let printed =
        output(cargo("run --").arg(url).current_dir(project).env("CARGO_TARGET_DIR", target))?;
    let outcomes: Vec<_> = printed.lines().map(|line| line.ends_with("Some(\"ada\")")).collect();
    ensure!(outcomes == [true, false, true, false], "the program printed:\n{printed}");
    Ok(())
}
