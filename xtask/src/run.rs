//! Running other programs.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// A command in the workspace's root, from words with spaces between them.
pub fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root()).args(words.split_whitespace());
    // Build scripts watch these, so inheriting them from `cargo run` would cause rebuilds.
    for (name, _) in std::env::vars_os() {
        if name
            .to_str()
            .is_some_and(|n| n.starts_with("CARGO_PKG_") || n.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
    command
}

pub fn cargo(words: &str) -> Command {
    command(env!("CARGO"), words)
}

fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words: Vec<_> = [program].into_iter().chain(command.get_args()).collect();
    words.join(" ".as_ref()).to_string_lossy().into()
}

pub fn run(command: &mut Command) -> Result<()> {
    let description = describe(command);
    eprintln!("$ {description}");
    let status = command.status().with_context(|| format!("cannot run `{description}`"))?;
    ensure!(status.success(), "`{description}` failed");
    Ok(())
}

pub fn output(command: &mut Command) -> Result<String> {
    let description = describe(command);
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run `{description}`"))?;
    ensure!(output.status.success(), "`{description}` failed");
    Ok(String::from_utf8(output.stdout)?.trim().into())
}
