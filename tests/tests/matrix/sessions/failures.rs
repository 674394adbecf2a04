//! What a failed call costs: its dependants, or the session if it strands other workers.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use ccl::ReduceOp::Sum;
use ccl::{AnyTask, Communicator, Error, ErrorKind, Result, Session, Task, Worker};
use ccl_tests::runner::{self, Case, Setting, Target};
use ccl_tests::{case, eventually, expect_error, sys};
use serde::{Deserialize, Serialize};

use super::{LONG_TIMEOUT, PID, SUM, SignalFile, WAIT_FOR_FILE, every_kind, plain, sum};

pub fn cases() -> Vec<Case> {
    let processes = &[runner::Session::Process, runner::Session::Socket];
    let without_a_gpu = &[Target::Cpu, Target::RcclStandIn];
    vec![
        every_kind(case!(launcher a_failure_costs_only_its_call_and_its_dependants), &[2]),
        every_kind(case!(launcher a_failure_that_strands_a_collective_ends_the_session), &[2]),
        every_kind(case!(launcher a_failure_that_strands_any_other_call_ends_it_too), &[3])
            .targets(without_a_gpu),
        plain(case!(launcher a_failed_change_stops_later_calls_until_it_is_known), &[2]),
        #[cfg(feature = "rccl")]
        case!(launcher with_an_engines_graphs_a_failure_of_some_ends_the_session)
            .worlds(&[2])
            .sessions(&[runner::Session::Thread])
            .targets(&[Target::RcclStandIn]),
        plain(case!(launcher a_message_after_a_missed_one_goes_to_no_receiver), &[2]),
        plain(case!(launcher sync_returns_each_error_and_forgives_none), &[2]),
        plain(case!(launcher a_call_that_only_some_groups_ran_says_so), &[2]),
        plain(case!(launcher the_worker_that_strands_another_is_the_one_blamed), &[3]),
        plain(case!(launcher a_failed_sender_does_not_leave_the_next_stage_waiting), &[2]),
        plain(case!(launcher a_worker_that_dies_in_a_call_is_named), &[3]).sessions(processes),
        plain(case!(launcher a_worker_that_dies_while_idle_is_reported), &[2]).sessions(processes),
    ]
}

pub static TASKS: &[&dyn AnyTask] =
    &[&ADD, &CHANGE, &DIE, &FAIL, &RECEIVE, &SEND, &SPLIT, &STRAND, &USE];

const CAUSE: &str = "the disk is full";

/// Rank 1 fails, or panics, after a collective.
static FAIL: Task<bool, usize> =
    Task::with_worker("fail", |worker, panics| match (sum(worker, 0)?, worker.rank()) {
        (_, 1) if panics => panic!("{CAUSE}"),
        (_, 1) => Err(Error::other(CAUSE)),
        (sum, _) => Ok(sum),
    });
static USE: Task<(), usize, &usize> = Task::with_worker("use", |worker, (x, ())| sum(worker, *x));
/// Rank 1 refuses a zero.
static ADD: Task<usize, (), &mut usize> = Task::with_worker("add", |worker, (total, x)| {
    *total += sum(worker, x)?;
    if (x, worker.rank()) == (0, 1) { Err(Error::other(CAUSE)) } else { Ok(()) }
});
/// Fails on that rank, once the file exists.
static CHANGE: Task<(usize, PathBuf), (), &mut usize> =
    Task::with_worker("change", |worker, (_, (rank, file))| {
        if worker.rank() != rank {
            return Ok(());
        }
        WAIT_FOR_FILE.run(worker.world(), file).and(Err(Error::other(CAUSE)))
    });
static SPLIT: Task<(), Communicator> =
    Task::keeping("own split", |worker, ()| worker.world().split(0));
static STRAND: Task<Stranding, (), &Communicator> = Task::with_worker("strand", strand);
static SEND: Task<Option<u8>, ()> =
    Task::with_worker("send", |worker, x| worker.send_to_next(&[x.ok_or(Error::other(CAUSE))?]));
static RECEIVE: Task<(), [u8; 1]> = Task::with_worker("receive", |worker, ()| {
    let mut x = [0];
    worker.recv_from_previous(&mut x).map(|()| x)
});
pub static DIE: Task<Duration, usize> =
    Task::with_worker("die", |worker, delay| match worker.rank() {
        1 if delay.is_zero() => sys::kill_self(),
        1 => {
            std::thread::spawn(move || {
                std::thread::sleep(delay);
                std::process::exit(42)
            });
            Ok(0)
        }
        _ => sum(worker, 0),
    });

/// What the others do while rank 1 fails.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Stranding {
    Collective,
    /// The other ranks finish the task, and leave the collective queued.
    QueuedOnOwnSplit,
    Receive,
    /// The send is small, so the other ranks finish the task.
    Send,
}

fn strand(worker: &Worker, (split, how): (&Communicator, Stranding)) -> Result<()> {
    match how {
        _ if worker.rank() == 1 => Err(Error::other(CAUSE)),
        Stranding::Collective => sum(worker, 1000).map(drop),
        Stranding::QueuedOnOwnSplit => {
            let queued = split.on(&worker.device().new_stream()?);
            queued.all_reduce(&mut worker.device().zeros::<u64>(1)?, Sum)
        }
        Stranding::Receive => worker.world().recv(&mut [0], 1),
        Stranding::Send => worker.world().send(&[0], 1),
    }
}

fn a_failure_costs_only_its_call_and_its_dependants(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.session()?;
    for (panics, kind) in [(false, ErrorKind::Other), (true, ErrorKind::Panic)] {
        let failed = session.call(&FAIL, panics)?;
        let dependant = session.call(&USE, (&session.call(&USE, (&failed, ()))?, ()))?;
        assert_eq!(session.call(&SUM, 10)?.fetch_all()?, [21, 21]);
        let error = expect_error(failed.fetch(0), kind, &["rank 1", "task \"fail\"", CAUSE]);
        assert_eq!(error.ranks(), [1]);
        expect_error(dependant.fetch(0), kind, &["task \"use\" was not run", "task \"fail\""]);
        expect_error(session.call(&USE, (&failed, ())), kind, &["was not run", CAUSE]);
        session.synchronize()?;
    }
    session.call(&FAIL, false)?;
    expect_error(session.synchronize(), ErrorKind::Other, &[CAUSE]);
    session.synchronize()?;
    session.call(&FAIL, false)?;
    expect_error(session.shutdown(LONG_TIMEOUT), ErrorKind::Other, &[CAUSE]);
    Ok(())
}

fn a_failed_change_stops_later_calls_until_it_is_known(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.session()?;
    let total = session.call(&SUM, 0)?;
    for x in [10, 0, 100] {
        session.call(&ADD, (&total, x))?;
    }
    expect_error(total.fetch(0), ErrorKind::Other, &["task \"add\"", CAUSE]);
    session.call(&ADD, (&total, 1000))?;
    assert_eq!(total.fetch_all()?, [1 + 21 + 1 + 2001; 2]);
    session.synchronize()
}

/// Checks that `session` has ended for the [`CAUSE`] on `rank`, and did not wait for a timeout.
#[track_caller]
fn assert_ended<T: std::fmt::Debug>(
    session: &Session,
    result: Result<T>,
    rank: usize,
    since: Instant,
) {
    let error = expect_error(result, ErrorKind::Other, &["cannot go on", CAUSE]);
    assert_eq!(error.ranks(), [rank]);
    assert!(since.elapsed() < LONG_TIMEOUT);
    assert_eq!(session.check(), Err(error.clone()));
    assert_eq!(session.call(&SUM, 0).err(), Some(error));
}

fn check_stranding(setting: &Setting, how: Stranding) -> Result<()> {
    let session = setting.launch()?.session()?;
    let (split, earlier) = (session.call(&SPLIT, ())?, session.call(&SUM, 0)?);
    let (sums, started) = (earlier.fetch_all()?, Instant::now());
    let failed = session.call(&STRAND, (&split, how))?;
    // On rank 1 this would pair with the others' collective, were it allowed to run.
    assert_ended(&session, session.call(&SUM, 1).and_then(|later| later.fetch(1)), 1, started);
    expect_error(failed.wait(), ErrorKind::Other, &[CAUSE]);
    assert_eq!(earlier.fetch_all()?, sums);
    Ok(())
}

fn a_failure_that_strands_a_collective_ends_the_session(setting: &Setting) -> Result<()> {
    check_stranding(setting, Stranding::Collective)
}

fn a_failure_that_strands_any_other_call_ends_it_too(setting: &Setting) -> Result<()> {
    let ways = [Stranding::QueuedOnOwnSplit, Stranding::Receive, Stranding::Send];
    ways.into_iter().try_for_each(|how| check_stranding(setting, how))
}

fn a_failed_sender_does_not_leave_the_next_stage_waiting(setting: &Setting) -> Result<()> {
    let (session, started) = (setting.launch()?.groups(2).session()?, Instant::now());
    let pass = |x| {
        session.group(0)?.call(&SEND, x)?;
        session.group(1)?.call(&RECEIVE, ())
    };
    let (first, second) = (pass(Some(1))?, pass(None)?);
    // The second receive must not get this. The session may have ended by now.
    let _ = pass(Some(3));
    assert_ended(&session, second.fetch(1), 0, started);
    assert_eq!(first.fetch(1)?, [1]);
    Ok(())
}

#[cfg(feature = "rccl")]
fn with_an_engines_graphs_a_failure_of_some_ends_the_session(setting: &Setting) -> Result<()> {
    static CAPTURE: Task<(), ()> = Task::new("capture", |comm, ()| {
        crate::engine_graphs::an_engine_captures_every_collective_and_an_overlap(comm)
    });
    let session = setting.launch()?.session()?;
    session.call(&CAPTURE, ())?.wait()?;
    assert_ended(&session, session.call(&FAIL, false)?.wait(), 1, Instant::now());
    Ok(())
}

fn a_message_after_a_missed_one_goes_to_no_receiver(setting: &Setting) -> Result<()> {
    let (session, file, started) =
        (setting.launch()?.groups(2).session()?, SignalFile::new()?, Instant::now());
    session.call(&WAIT_FOR_FILE, file.path())?;
    session.group(0)?.call(&SEND, None)?;
    session.group(0)?.call(&SEND, Some(3))?;
    let first = session.group(1)?.call(&RECEIVE, ())?;
    file.create()?;
    assert_ended(&session, first.fetch(1), 0, started);
    Ok(())
}

fn sync_returns_each_error_and_forgives_none(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.session()?;
    let total = session.call(&SUM, 0)?;
    session.call(&FAIL, false)?;
    session.call(&ADD, (&total, 0))?;
    expect_error(session.synchronize(), ErrorKind::Other, &["task \"fail\""]);
    expect_error(session.synchronize(), ErrorKind::Other, &["task \"add\""]);
    session.synchronize()?;
    expect_error(total.fetch(0), ErrorKind::Other, &["task \"add\""]);
    assert_eq!(total.fetch(0)?, 2);
    Ok(())
}

fn a_call_that_only_some_groups_ran_says_so(setting: &Setting) -> Result<()> {
    let (session, file) = (setting.launch()?.groups(2).session()?, SignalFile::new()?);
    let state = session.call(&SUM, 0)?;
    session.call(&CHANGE, (&state, (1, file.path())))?;
    let second = session.call(&CHANGE, (&state, (2, file.path())))?;
    session.worker(0)?.call(&PID, ())?.wait()?;
    file.create()?;
    expect_error(second.wait(), ErrorKind::Other, &["ran, but not on rank 1", CAUSE]);
    session.synchronize()
}

fn the_worker_that_strands_another_is_the_one_blamed(setting: &Setting) -> Result<()> {
    let (session, started) = (setting.launch()?.groups(3).session()?, Instant::now());
    session.group(0)?.call(&SEND, None)?;
    // This gives rank 0 time to be held first.
    session.group(2)?.call(&PID, ())?.wait()?;
    session.group(1)?.call(&SEND, None)?;
    assert_ended(&session, session.group(2)?.call(&RECEIVE, ())?.fetch(2), 1, started);
    Ok(())
}

fn a_worker_that_dies_in_a_call_is_named(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.session()?;
    let earlier = session.call(&SUM, 0)?;
    earlier.wait()?;
    let died = session.call(&DIE, Duration::ZERO)?.fetch(0);
    let error = expect_error(died, ErrorKind::Exit, &["cannot go on", "rank 1", "SIGKILL"]);
    assert_eq!((error.ranks(), error.code()), (&[1][..], Some(137)));
    assert_eq!(earlier.fetch(2)?, 3);
    expect_error(earlier.fetch(1), ErrorKind::Exit, &["rank 1"]);
    assert_eq!(session.shutdown(LONG_TIMEOUT), Err(error));
    assert!(!sys::has_children());
    Ok(())
}

fn a_worker_that_dies_while_idle_is_reported(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.session()?;
    session.worker(1)?.call(&DIE, Duration::from_millis(20))?;
    eventually("the death is known", || session.check().is_err());
    assert_eq!(expect_error(session.check(), ErrorKind::Exit, &["rank 1"]).code(), Some(42));
    Ok(())
}
