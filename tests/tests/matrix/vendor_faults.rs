//! A vendor's library that fails, hangs or has too few devices, as the stand-in can be told to.

use std::time::Duration;

use ccl::{ErrorKind, Result, Task};
use ccl_tests::runner::{Case, Setting, Target};
use ccl_tests::{case, expect_error};

use crate::launcher::REDUCE;

pub static CLOSE: Task<(), ()> = Task::new("close", |comm, ()| comm.split(0)?.close());

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(launcher a_vendors_error_has_its_code_and_text)
            .env(&[("STAND_IN_FAULT", "ncclAllReduce:error:rank=1:after=2:code=2")]),
        case!(launcher an_init_that_hangs_ends_at_the_deadline).env(&[(
            "STAND_IN_FAULT",
            "ncclCommInitRank:hang:rank=1,ncclCommInitRankConfig:hang:rank=1",
        )]),
        case!(launcher a_first_collective_that_stalls_ends_at_the_deadline)
            .env(&[("STAND_IN_FAULT", "ncclAllReduce:stall")]),
        case!(launcher an_old_library_is_aborted_too).env(&[
            ("STAND_IN_FAULT", "ncclAllReduce:stall:after=2"),
            ("STAND_IN_VERSION", "22105"),
        ]),
        case!(launcher a_destroy_that_hangs_ends_at_the_deadline)
            .env(&[("STAND_IN_FAULT", "ncclCommDestroy:hang")]),
        case!(launcher two_ranks_on_one_gpu_are_both_named),
        case!(launcher ranks_may_share_a_gpu_if_asked).env(&[("STAND_IN_DEVICES", "1")]),
        case!(launcher more_ranks_than_devices_gives_the_count).env(&[("STAND_IN_DEVICES", "2")]),
    ];
    cases.map(|case| case.targets(&[Target::RcclStandIn]).worlds(&[3])).into()
}

fn a_vendors_error_has_its_code_and_text(setting: &Setting) -> Result<()> {
    let outcome = setting.run(setting.launch()?, &REDUCE, ());
    let error = expect_error(outcome, ErrorKind::Vendor, &["ncclAllReduce", "system error"]);
    assert_eq!((error.code(), error.ranks()), (Some(2), &[1][..]));
    Ok(())
}

fn times_out(setting: &Setting) -> Result<()> {
    let outcome = setting.run(setting.launch()?.timeout(Duration::from_secs(2)), &REDUCE, ());
    expect_error(outcome, ErrorKind::Timeout, &["2s"]);
    Ok(())
}

fn an_init_that_hangs_ends_at_the_deadline(setting: &Setting) -> Result<()> {
    times_out(setting)
}

fn a_first_collective_that_stalls_ends_at_the_deadline(setting: &Setting) -> Result<()> {
    times_out(setting)
}

fn an_old_library_is_aborted_too(setting: &Setting) -> Result<()> {
    times_out(setting)
}

fn a_destroy_that_hangs_ends_at_the_deadline(setting: &Setting) -> Result<()> {
    let outcome = setting.run(setting.launch()?.timeout(Duration::from_secs(2)), &CLOSE, ());
    expect_error(outcome, ErrorKind::Timeout, &["closing", "2s"]);
    Ok(())
}

fn two_ranks_on_one_gpu_are_both_named(setting: &Setting) -> Result<()> {
    let outcome = setting.run(setting.launch()?.devices([1, 0, 1]), &REDUCE, ());
    let error = expect_error(outcome, ErrorKind::InvalidArgument, &["ranks 0, 2", "share_devices"]);
    assert_eq!(error.ranks(), [0, 2]);
    Ok(())
}

fn ranks_may_share_a_gpu_if_asked(setting: &Setting) -> Result<()> {
    assert_eq!(setting.run(setting.launch()?.share_devices(true), &REDUCE, ())?, [81; 3]);
    Ok(())
}

fn more_ranks_than_devices_gives_the_count(setting: &Setting) -> Result<()> {
    let outcome = setting.run(setting.launch()?, &REDUCE, ());
    expect_error(outcome, ErrorKind::Unavailable, &["2", "HIP_VISIBLE_DEVICES"]);
    Ok(())
}
