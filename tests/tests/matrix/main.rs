//! The matrix: every case, for each session kind, backend and world size. See docs/testing.md.

mod collectives;
mod costs;
#[cfg(feature = "nccl")]
mod cudarc;
#[cfg(any(feature = "nccl", feature = "rccl"))]
mod engine_graphs;
mod failures;
mod graphs;
mod hosts;
mod injection;
mod kernels;
mod launcher;
mod lending;
mod messages;
mod mismatches;
mod moe;
mod norm;
mod numerics;
mod overlap;
mod random;
mod refusals;
mod sessions;
mod sharded;
mod split;
mod streams;
mod survival;
mod timing;
mod tuning;
mod values;
mod vendor_faults;
mod vendor_quirks;
mod views;
mod warnings;

fn main() -> std::process::ExitCode {
    // Launcher cases come last, so that the others share one launch.
    let cases = [
        collectives::cases(),
        numerics::cases(),
        norm::cases(),
        views::cases(),
        messages::cases(),
        values::cases(),
        split::cases(),
        sharded::cases(),
        refusals::cases(),
        streams::cases(),
        overlap::cases(),
        graphs::cases(),
        #[cfg(any(feature = "nccl", feature = "rccl"))]
        engine_graphs::cases(),
        #[cfg(feature = "nccl")]
        cudarc::cases(),
        moe::cases(),
        random::cases(),
        costs::cases(),
        kernels::cases(),
        mismatches::cases(),
        failures::cases(),
        injection::cases(),
        survival::cases(),
        hosts::cases(),
        timing::cases(),
        tuning::cases(),
        launcher::cases(),
        lending::cases(),
        sessions::cases(),
        vendor_faults::cases(),
        vendor_quirks::cases(),
        warnings::cases(),
    ];
    ccl_tests::runner::main(
        cases.concat(),
        &[
            launcher::TASKS,
            survival::TASKS,
            &sessions::tasks(),
            vendor_faults::TASKS,
            vendor_quirks::TASKS,
            &[&injection::OUTLIVE],
        ]
        .concat(),
    )
}
