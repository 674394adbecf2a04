//! `cargo xtask`: the commands that check, measure and package the project.

mod bundle;
mod cargo;
mod chaos;
mod checks;
mod install;
mod newcomer;
mod peers;
mod python;
mod tools;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(name = "cargo xtask", about)]
enum Task {
    /// Run rustfmt, clippy on each feature set, rustdoc, cargo package, ruff, mypy and shellcheck
    Lint,
    /// Run every test that can run here, with both vendor features
    Test {
        /// Only build them
        #[arg(long)]
        no_run: bool,
    },
    /// Build the Python wheel, and test it in a clean environment and with PyTorch
    Python(python::Args),
    /// Follow the README from an empty folder, with ccl as a git dependency and as packages
    Newcomer,
    /// Kill, stop and delay ranks at random moments, and check what the others make of it
    Chaos(chaos::Args),
    /// Time ccl beside Open MPI, MPICH and Gloo
    BenchPeers(Box<peers::Args>),
    /// Build target/gpu-bundle, which tests a GPU host that has no Rust
    GpuBundle,
    /// Build the C library, and install it under its own name and under NCCL's and RCCL's
    Install(install::Args),
}

fn main() -> ExitCode {
    let Err(error) = run(Task::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Lint => checks::lint(&shell()?),
        Task::Test { no_run } => checks::test(&shell()?, no_run),
        Task::Python(args) => python::run(&shell()?, args),
        Task::Newcomer => newcomer::run(&shell()?),
        Task::Chaos(args) => chaos::run(&shell()?, &args),
        Task::BenchPeers(args) => peers::run(&args),
        Task::GpuBundle => bundle::build(&shell()?),
        Task::Install(args) => install::run(&shell()?, &args),
    }
}

/// A shell in the workspace's root.
fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(""));
    Ok(sh)
}
