//! Programs that `ci/install` keeps under `target/tools`.

use std::path::PathBuf;

use anyhow::Result;
use xshell::cmd;

/// Installs the tool unless it is there, and gives its prefix.
pub fn install(name: &str) -> Result<PathBuf> {
    let sh = crate::shell()?;
    let mut install = std::process::Command::from(cmd!(sh, "bash ci/install {name}"));
    let output = install.stderr(std::io::stderr()).output()?;
    anyhow::ensure!(output.status.success(), "{name} could not be installed");
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}
