//! A vendor's library that fails, hangs or has too few devices, as the stand-in can be told to.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use ccl::store::HashStore;
use ccl::{AnyTask, Backend, Communicator, ErrorKind, Result, Task};
use ccl_tests::runner::{Case, Session, Setting, Target};
use ccl_tests::{case, expect_error, meet_in_store};

use crate::launcher::REDUCE;

pub static TASKS: &[&dyn AnyTask] = &[&CLOSE, &FAIL_TO_SPLIT];
static CLOSE: Task<(), ()> = Task::new("close", |comm, ()| comm.split(0)?.close());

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
            .env(&[("STAND_IN_FAULT", "ncclCommDestroy:hang")])
            .sessions(&[Session::Process]),
        case!(launcher a_failed_allocation_in_set_up_reaches_every_rank)
            .env(&[("STAND_IN_FAULT", "hipMalloc:error:rank=1:after=2:code=2")])
            .sessions(&[Session::Thread]),
        case!(launcher a_failed_allocation_in_a_split_reaches_every_rank)
            .env(&[("STAND_IN_FAULT", "hipMalloc:error:rank=1:after=6:code=2")])
            .sessions(&[Session::Thread]),
        case!(launcher a_failed_set_up_leaves_no_error_on_its_parents_stream)
            .env(&[("STAND_IN_FAULT", "ncclAllReduce:stall:after=2")]),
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

/// Ranks join by hand, so that no launcher passes a failure on, and `work` gets what came of that.
/// Rank 1 must run out of memory in it. It stays until the others have that cause, not a timeout.
fn all_hear_of_rank_1(work: impl Fn(&Result<Communicator>) -> Result<()> + Sync) -> Result<()> {
    let (store, told) = (Arc::new(HashStore::new()), Barrier::new(3));
    let builder = Communicator::builder().backend(Backend::named("rccl")?);
    let play = |rank| {
        let comm =
            builder.clone().timeout(Duration::from_secs(60)).connect_store(store.clone(), rank, 3);
        let outcome = work(&comm);
        told.wait();
        outcome
    };
    let outcomes = std::thread::scope(|scope| {
        [0, 1, 2].map(|rank| scope.spawn(move || play(rank))).map(|it| it.join().expect("no panic"))
    });
    let [first, own, last] = outcomes;
    let cause = ["cannot allocate", "on GPU 1"];
    expect_error(own, ErrorKind::OutOfMemory, &cause);
    for outcome in [first, last] {
        assert_eq!(expect_error(outcome, ErrorKind::PeerFailed, &cause).ranks(), [1]);
    }
    Ok(())
}

fn a_failed_allocation_in_set_up_reaches_every_rank(_: &Setting) -> Result<()> {
    all_hear_of_rank_1(|comm| comm.clone().map(drop))
}

fn a_failed_allocation_in_a_split_reaches_every_rank(_: &Setting) -> Result<()> {
    all_hear_of_rank_1(|comm| {
        let comm = comm.as_ref().expect("there is memory for the first communicator");
        // The new communicator has the ranks in another order.
        comm.split_by_key(Some(0), (comm.rank() as i64 + 1) % 3).map(drop)
    })
}

static FAIL_TO_SPLIT: Task<(), ()> = Task::new("fail to split", |comm, ()| {
    meet_in_store(comm)?;
    comm.set_timeout(Duration::from_secs(5));
    expect_error(comm.split(0), ErrorKind::Timeout, &["all_reduce #0"]);
    comm.set_timeout(Duration::from_secs(60));
    comm.stream().synchronize()
});

fn a_failed_set_up_leaves_no_error_on_its_parents_stream(setting: &Setting) -> Result<()> {
    setting.run(setting.launch()?, &FAIL_TO_SPLIT, ()).map(drop)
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
