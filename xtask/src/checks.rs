//! `lint` and `test`. Each runs all of its steps, and then names those that failed.

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::tools;

pub fn lint(sh: &Shell) -> Result<()> {
    let clippy = |args: &str| {
        let args = args.split(' ');
        cmd!(sh, "cargo clippy --locked --all-targets {args...} -- -D warnings")
    };
    let doc = cmd!(sh, "cargo doc --locked --workspace --features nccl,rccl --no-deps");
    let linters = tools::install("linters")?.join("bin");
    let scripts = cmd!(sh, "git grep -l -E '^#!.*(ba)?sh$'").read()?;
    let scripts = scripts.lines();
    let mut steps = vec![
        cmd!(sh, "cargo fmt --all --check"),
        cmd!(sh, "cargo fmt --manifest-path fuzz/Cargo.toml --check"),
        cmd!(sh, "{linters}/ruff format --check"),
        cmd!(sh, "{linters}/ruff check"),
        cmd!(sh, "{linters}/mypy"),
        cmd!(sh, "{linters}/shellcheck --severity warning {scripts...}"),
        clippy("--workspace"),
        clippy("--workspace --features nccl"),
        clippy("--workspace --features rccl"),
        clippy("--workspace --features nccl,rccl"),
        with_loom(clippy("--package ccl-cpu")),
        doc.env("RUSTDOCFLAGS", "-D warnings"),
    ];
    match sh.var_os("HIP_PATH") {
        Some(_) => steps.push(clippy("--workspace --features rccl,hip-sys")),
        None => eprintln!("SKIPPED: the hip-sys feature, which needs HIP's headers in HIP_PATH"),
    }
    run_all(steps)
}

pub fn test(sh: &Shell, no_run: bool) -> Result<()> {
    let no_run = no_run.then_some("--no-run");
    run_all(vec![
        // Features only add, so one build with all of them serves every test.
        cmd!(sh, "cargo test --locked --workspace --features nccl,rccl --no-fail-fast {no_run...}"),
        with_loom(cmd!(sh, "cargo test --locked --package ccl-cpu --lib loom {no_run...}")),
    ])
}

/// The flag would invalidate every other build, so these have a target folder of their own.
fn with_loom(cargo: Cmd<'_>) -> Cmd<'_> {
    cargo.env("RUSTFLAGS", "--cfg loom").env("CARGO_TARGET_DIR", "target/loom")
}

fn run_all(steps: Vec<Cmd<'_>>) -> Result<()> {
    let failures: Vec<_> =
        steps.iter().filter_map(|step| Some(step.run().err()?.to_string())).collect();
    ensure!(
        failures.is_empty(),
        "{} of {} steps failed\n{}",
        failures.len(),
        steps.len(),
        failures.join("\n")
    );
    Ok(())
}
