//! Release builds, and where Cargo put what it built.

use std::path::PathBuf;

use anyhow::Result;
use serde::Deserialize;
use xshell::{Shell, cmd};

/// A built target.
#[derive(Deserialize)]
pub struct Artifact {
    pub manifest_path: PathBuf,
    pub target: Target,
    pub filenames: Vec<PathBuf>,
    pub executable: Option<PathBuf>,
}

#[derive(Deserialize)]
pub struct Target {
    pub name: String,
    pub kind: Vec<String>,
}

/// Runs `cargo build --release` with `args`.
pub fn build(sh: &Shell, args: &str) -> Result<Vec<Artifact>> {
    let args = args.split_whitespace();
    let build =
        cmd!(sh, "cargo build --release --message-format json-render-diagnostics {args...}");
    let output = std::process::Command::from(build).stderr(std::io::stderr()).output()?;
    anyhow::ensure!(output.status.success(), "the build failed");
    let messages = output.stdout.split(|&byte| byte == b'\n');
    Ok(messages.filter_map(|message| serde_json::from_slice(message).ok()).collect())
}
