//! `install`: builds the C library, and puts it into a prefix under its own name and the vendors'.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use crate::cargo;

const LIBRARY: &str = "libccl_nccl.so";
/// The names by which programs link or open NCCL and RCCL.
const LINKS: [&str; 4] = ["libnccl.so.2", "libnccl.so", "librccl.so.1", "librccl.so"];

#[derive(clap::Args)]
pub struct Args {
    /// The library goes into PREFIX/lib, which must not hold the real NCCL or RCCL
    #[arg(long)]
    prefix: PathBuf,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let folder = std::path::absolute(&args.prefix)?.join("lib");
    refuse_to_replace_a_vendor(&folder)?;
    let artifacts = cargo::build(sh, "--locked -p ccl-c")?;
    let mut files = artifacts.iter().flat_map(|artifact| &artifact.filenames);
    let built = files.find(|file| file.ends_with(LIBRARY)).context("Cargo built no library")?;
    install(built, &folder).with_context(|| format!("cannot install into {}", folder.display()))?;
    println!("Installed. Run a program with LD_PRELOAD={}", folder.join(LIBRARY).display());
    Ok(())
}

fn refuse_to_replace_a_vendor(folder: &Path) -> Result<()> {
    for link in LINKS.map(|name| folder.join(name)) {
        ensure!(
            link.symlink_metadata().is_err() || is_our_link(&link),
            "{} is another library, which ccl may need; choose another prefix",
            link.display()
        );
    }
    Ok(())
}

fn install(built: &Path, folder: &Path) -> std::io::Result<()> {
    fs::create_dir_all(folder)?;
    // Writing into the old file would crash the programs that have it loaded.
    let new = folder.join(format!("{LIBRARY}.new"));
    fs::copy(built, &new)?;
    fs::rename(new, folder.join(LIBRARY))?;
    let links = LINKS.iter().map(|name| folder.join(name));
    links.filter(|link| !is_our_link(link)).try_for_each(|link| symlink(LIBRARY, link))
}

fn is_our_link(link: &Path) -> bool {
    link.read_link().is_ok_and(|target| target == Path::new(LIBRARY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn installing_replaces_an_earlier_install_but_never_a_vendors_library() -> Result<()> {
        let scratch = Shell::new()?.create_temp_dir()?;
        let (built, folder) = (scratch.path().join("built"), scratch.path().join("prefix/lib"));
        for contents in ["first", "second"] {
            fs::write(&built, contents)?;
            refuse_to_replace_a_vendor(&folder)?;
            install(&built, &folder)?;
            for name in [LIBRARY, "libnccl.so.2", "librccl.so.1"] {
                assert_eq!(fs::read_to_string(folder.join(name))?, contents);
            }
        }
        fs::rename(built, folder.join("libnccl.so.2"))?;
        let refusal = refuse_to_replace_a_vendor(&folder).unwrap_err().to_string();
        assert!(refusal.contains("libnccl.so.2 is another library"), "{refusal}");
        Ok(())
    }
}
