//! The vendor conformance tests, through `ccl-rccl` on the stand-in.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> std::io::Result<ExitCode> {
    let library = ccl_stand_in::path()?;
    if env::var_os("CCL_HIP_LIBRARY").is_some_and(|chosen| chosen == library) {
        return Ok(ccl_gpu::conformance::main::<ccl_rccl::Hip>());
    }
    // The stand-in runs no kernels.
    Err(Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .args(["--skip", "kernel"])
        .envs([("CCL_HIP_LIBRARY", &library), ("CCL_RCCL_LIBRARY", &library)])
        .envs([("CCL_TEST_REQUIRE", "rccl"), ("STAND_IN_STRICT", "1")])
        .exec())
}
