//! What a launch returns, and what it leaves behind, when its workers succeed, fail or die.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use ccl::ReduceOp::Sum;
use ccl::{AnyTask, Communicator, Error, ErrorKind, Result, Task};
use ccl_tests::runner::{Case, Session, Setting, Target};
use ccl_tests::{case, eventually, expect_error, sys};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub fn cases() -> Vec<Case> {
    let any = [
        case!(launcher a_workers_error_comes_back_with_its_rank),
        case!(launcher a_workers_panic_comes_back_with_its_message),
        case!(launcher a_workers_exit_code_comes_back).sessions(&[Session::Process]),
        case!(launcher the_signal_that_killed_a_worker_comes_back).sessions(&[Session::Process]),
    ];
    // The backend has no part in these, and a launch on a GPU takes seconds.
    let plain = [
        case!(launcher results_come_in_rank_order_and_nothing_remains),
        case!(launcher a_launch_that_cannot_work_is_refused),
        case!(launcher a_worker_that_returns_early_is_named),
        case!(launcher an_error_does_not_wait_for_a_dropped_split),
        case!(launcher a_queued_failure_that_nobody_saw_fails_the_launch),
        case!(launcher a_rank_missing_from_a_split_is_named_as_the_launch_numbers_it),
    ];
    let processes = [
        case!(launcher a_worker_that_ignores_a_failure_is_killed),
        case!(launcher an_unknown_task_is_named),
        case!(launcher workers_die_with_a_killed_launcher),
        case!(launcher workers_are_not_tied_to_the_thread_that_started_them),
    ];
    let plain = plain.into_iter().chain(processes.map(|case| case.sessions(&[Session::Process])));
    let plain = plain.map(|case| case.targets(&[Target::Cpu]).worlds(&[3]));
    any.map(|case| case.worlds(&[2, 3])).into_iter().chain(plain).collect()
}

pub static TASKS: &[&dyn AnyTask] = &[
    &ECHO,
    &END,
    &LAUNCH_AND_DIE,
    &LINGER,
    &TIED,
    &REDUCE,
    &SPLIT,
    &crate::timing::TRACED,
    &crate::tuning::TUNING,
];

/// Makes a few calls, and returns the last result.
pub static REDUCE: Task<(), i32> = Task::new("reduce", |comm, ()| {
    let mut x = [1];
    (0..4).try_for_each(|_| comm.all_reduce(&mut x, Sum)).map(|()| x[0])
});
static ECHO: Task<Value, Value> = Task::new("echo", |comm, value| Ok(json!([comm.rank(), value])));
static END: Task<Ending, ()> = Task::new("end", end);
static LAUNCH_AND_DIE: Task<PathBuf, ()> = Task::new("launch and die", launch_and_die);
static LINGER: Task<PathBuf, ()> = Task::new("linger", linger);
static SPLIT: Task<SplitFault, ()> = Task::new("split", fail_in_a_split);
static TIED: Task<(), bool> = Task::new("tied", |_, ()| Ok(sys::dies_with_parent_thread()));

/// How the last rank ends while the others wait for it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Ending {
    Error,
    /// The rank returns an error while the other ranks sleep outside any call.
    UnheardError,
    Panic,
    Exit(i32),
    Killed,
    Return,
}

fn end(comm: &Communicator, ending: Ending) -> Result<()> {
    comm.barrier()?;
    if comm.rank() + 1 < comm.world_size() {
        if ending == Ending::UnheardError {
            std::thread::sleep(Duration::from_secs(600));
        }
        return comm.all_reduce(&mut [1.0f32; 64], Sum);
    }
    std::thread::sleep(Duration::from_millis(30));
    match ending {
        Ending::Error | Ending::UnheardError => Err(Error::other("the disk is full")),
        Ending::Panic => panic!("layer {} is missing", 7),
        Ending::Exit(code) => std::process::exit(code),
        Ending::Killed => sys::kill_self(),
        Ending::Return => Ok(()),
    }
}

/// Checks that the launch reports the cause, without waiting for a timeout. Returns the error's
/// code.
#[track_caller]
fn fails(setting: &Setting, ending: Ending, kind: ErrorKind, words: &str) -> Result<Option<i32>> {
    let (last, timeout, started) = (setting.world - 1, Duration::from_secs(60), Instant::now());
    let outcome = setting.run(setting.launch()?.timeout(timeout), &END, ending);
    let error = expect_error(outcome, kind, &[&format!("rank {last}"), words]);
    assert_eq!(error.ranks(), [last]);
    assert!(started.elapsed() < timeout, "the blocked ranks waited for their timeout");
    assert!(!sys::has_children());
    Ok(error.code())
}

fn a_workers_error_comes_back_with_its_rank(setting: &Setting) -> Result<()> {
    fails(setting, Ending::Error, ErrorKind::Other, "the disk is full").map(drop)
}

fn a_workers_panic_comes_back_with_its_message(setting: &Setting) -> Result<()> {
    fails(setting, Ending::Panic, ErrorKind::Panic, "layer 7 is missing").map(drop)
}

fn a_workers_exit_code_comes_back(setting: &Setting) -> Result<()> {
    for &code in &[42, 0][..if setting.target == Target::Cpu { 2 } else { 1 }] {
        assert_eq!(
            fails(setting, Ending::Exit(code), ErrorKind::Exit, "without a result")?,
            Some(code)
        );
    }
    Ok(())
}

fn the_signal_that_killed_a_worker_comes_back(setting: &Setting) -> Result<()> {
    assert_eq!(fails(setting, Ending::Killed, ErrorKind::Exit, "SIGKILL")?, Some(137));
    Ok(())
}

fn a_worker_that_returns_early_is_named(setting: &Setting) -> Result<()> {
    fails(setting, Ending::Return, ErrorKind::PeerLeft, "").map(drop)
}

/// What goes wrong in a split of three workers that has them in reverse order.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum SplitFault {
    ErrorWithReceiveQueued,
    UnseenMismatch,
    LastWorkerAbsent,
}

fn fail_in_a_split(comm: &Communicator, fault: SplitFault) -> Result<()> {
    let reversed = comm.split_by_key(Some(0), -(comm.rank() as i64))?.expect("it has a colour");
    let mut buffer = comm.device().zeros::<f32>(comm.rank() + 1)?;
    let queued = reversed.on(&comm.device().new_stream()?);
    comm.barrier()?;
    match (fault, comm.rank()) {
        (SplitFault::ErrorWithReceiveQueued, 2) => {
            queued.recv(&mut buffer, 1)?;
            Err(Error::other("the disk is full"))
        }
        (SplitFault::UnseenMismatch, _) => queued.all_reduce(&mut buffer, Sum),
        (SplitFault::LastWorkerAbsent, 0) => {
            reversed.set_timeout(Duration::from_millis(100));
            reversed.recv(&mut buffer, 0)
        }
        (SplitFault::LastWorkerAbsent, _) => {
            eventually("worker 0 gives up", || reversed.check().is_err());
            Ok(())
        }
        _ => comm.barrier(),
    }
}

fn an_error_does_not_wait_for_a_dropped_split(setting: &Setting) -> Result<()> {
    let outcome = setting.run(setting.launch()?, &SPLIT, SplitFault::ErrorWithReceiveQueued);
    assert_eq!(expect_error(outcome, ErrorKind::Other, &["the disk is full"]).ranks(), [2]);
    Ok(())
}

fn a_queued_failure_that_nobody_saw_fails_the_launch(setting: &Setting) -> Result<()> {
    let outcome = setting.run(setting.launch()?, &SPLIT, SplitFault::UnseenMismatch);
    expect_error(outcome, ErrorKind::Mismatch, &["all_reduce"]);
    Ok(())
}

fn a_rank_missing_from_a_split_is_named_as_the_launch_numbers_it(setting: &Setting) -> Result<()> {
    let outcome = setting.run(setting.launch()?, &SPLIT, SplitFault::LastWorkerAbsent);
    assert_eq!(expect_error(outcome, ErrorKind::Timeout, &[]).ranks(), [2]);
    Ok(())
}

fn a_worker_that_ignores_a_failure_is_killed(setting: &Setting) -> Result<()> {
    fails(setting, Ending::UnheardError, ErrorKind::Other, "the disk is full").map(drop)
}

fn results_come_in_rank_order_and_nothing_remains(setting: &Setting) -> Result<()> {
    // Threads are counted before any launch, since the kernel lists one for a moment after its end.
    let [threads, _] = sys::threads_and_files();
    // From its first launch on, a process keeps one descriptor for the CPU backend's memory.
    setting.run(setting.launch()?, &REDUCE, ())?;
    eventually("the first launch's threads are gone", || sys::threads_and_files()[0] == threads);
    let (before, value) = (sys::threads_and_files(), json!({"text": "x".repeat(1 << 20)}));
    let results = setting.run(setting.launch()?, &ECHO, value.clone())?;
    assert!(results == (0..setting.world).map(|rank| json!([rank, value])).collect::<Vec<_>>());
    assert!(!sys::has_children());
    eventually("the launch's threads and files are gone", || sys::threads_and_files() == before);
    Ok(())
}

fn a_launch_that_cannot_work_is_refused(setting: &Setting) -> Result<()> {
    let (launch, invalid) = (setting.launch()?, ErrorKind::InvalidArgument);
    let run = |launch| setting.run(launch, &REDUCE, ());
    expect_error(run(launch.clone().workers(0)), invalid, &["not 0"]);
    expect_error(run(launch.clone().workers(usize::MAX)), invalid, &["at most"]);
    expect_error(run(launch.devices([0])), invalid, &["1 devices", "3 workers"]);
    Ok(())
}

fn an_unknown_task_is_named(setting: &Setting) -> Result<()> {
    static UNLISTED: Task<(), ()> = Task::new("unlisted", |_, ()| Ok(()));
    let outcome = setting.run(setting.launch()?, &UNLISTED, ());
    expect_error(outcome, ErrorKind::InvalidArgument, &["unlisted", "worker_main", "echo"]);
    assert!(!sys::has_children());
    Ok(())
}

fn workers_die_with_a_killed_launcher(setting: &Setting) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let list = folder.path().join("pids");
    let outcome = setting.run(setting.launch()?.workers(1), &LAUNCH_AND_DIE, list.clone());
    assert_eq!(expect_error(outcome, ErrorKind::Exit, &[]).code(), Some(137));
    let pids: Vec<u32> = serde_json::from_slice(&std::fs::read(list)?).map_err(Error::other)?;
    assert_eq!(pids.len(), setting.world);
    eventually("the workers are gone", || !pids.iter().copied().any(sys::is_running));
    Ok(())
}

/// Launches workers, and is killed once they have listed themselves.
fn launch_and_die(_: &Communicator, list: PathBuf) -> Result<()> {
    let launch = Setting::current().launch()?;
    std::thread::scope(|scope| {
        scope.spawn(|| launch.processes(&LINGER, list.clone()));
        eventually("the workers run", || {
            std::fs::read(&list).is_ok_and(|text| text.ends_with(b"]"))
        });
        sys::kill_self()
    })
}

/// Rank 0 lists the workers and idles, and the others block in a collective.
fn linger(comm: &Communicator, list: PathBuf) -> Result<()> {
    let pids = comm.all_gather_values(&std::process::id())?;
    if comm.rank() == 0 {
        assert!(pids.iter().copied().all(sys::is_running));
        std::fs::write(list, json!(pids).to_string())?;
        std::thread::sleep(comm.timeout());
    }
    comm.barrier()
}

/// A launch blocks the thread that starts it, so this asks the kernel what that thread's end would
/// do.
fn workers_are_not_tied_to_the_thread_that_started_them(setting: &Setting) -> Result<()> {
    assert_eq!(setting.run(setting.launch()?, &TIED, ())?, vec![false; setting.world]);
    Ok(())
}
