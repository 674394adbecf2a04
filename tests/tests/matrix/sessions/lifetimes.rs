//! How sessions start and end, and what they leave behind.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use ccl::{AnyTask, Communicator, ErrorKind, Kind, Result, Task};
use ccl_tests::runner::{Case, Session, Setting};
use ccl_tests::{case, eventually, expect_error, sys};
use serde::{Deserialize, Serialize};

use super::nodes::Node;
use super::{LONG_TIMEOUT, PID, SUM, SignalFile, plain};

pub fn cases() -> Vec<Case> {
    let processes = &[Session::Process, Session::Socket];
    vec![
        plain(case!(launcher a_session_outlives_its_thread_and_leaves_nothing), &[2]),
        plain(case!(launcher a_shutdown_keeps_its_deadline), &[2]),
        plain(case!(launcher dropping_a_session_lets_a_slow_call_finish), &[2])
            .sessions(&[Session::Process]),
        plain(case!(launcher dropping_a_session_gives_up_on_a_stuck_call), &[2])
            .sessions(&[Session::Process]),
        plain(case!(launcher a_worker_that_cannot_start_is_named), &[2]),
        plain(case!(launcher workers_end_with_a_killed_controller), &[4]).sessions(processes),
    ]
}

pub static TASKS: &[&dyn AnyTask] = &[&CONTROL_AND_DIE, &OCCUPY, &SAVE];

static CONTROL_AND_DIE: Task<(Activity, PathBuf), ()> =
    Task::new("control and die", control_and_die);
/// The last worker loads for ever, and leaves a mark. The others wait for it in a collective.
static OCCUPY: Task<PathBuf, ()> = Task::new("occupy", |comm, mark| {
    if comm.rank() + 1 == comm.world_size() {
        std::fs::write(mark, "")?;
        std::thread::sleep(10 * LONG_TIMEOUT);
    }
    comm.barrier()
});
/// This task takes longer than the 5 s that workers get to end.
static SAVE: Task<PathBuf, ()> = Task::new("save", |_, path| {
    std::thread::sleep(Duration::from_secs(7));
    Ok(std::fs::write(path, "")?)
});

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Activity {
    Idle,
    Busy,
}

fn a_session_outlives_its_thread_and_leaves_nothing(setting: &Setting) -> Result<()> {
    let [threads, _] = sys::threads_and_files();
    // From its first launch on, a process keeps one descriptor for the CPU backend's memory.
    drop(setting.launch()?.session()?);
    eventually("the first session's threads are gone", || sys::threads_and_files()[0] == threads);
    let (before, launch) = (sys::threads_and_files(), setting.launch()?);
    let session = std::thread::spawn(|| launch.session()).join().expect("starting")?;
    let sum = session.call(&SUM, 1)?;
    let pending = sum.fetch_all_async();
    session.shutdown(LONG_TIMEOUT)?;
    assert!(!sys::has_children());
    assert_eq!(pending.wait()?, [3, 3]);
    expect_error(sum.fetch(0), ErrorKind::Aborted, &["shut down"]);
    drop(sum);
    eventually("the session's threads and files are gone", || sys::threads_and_files() == before);
    Ok(())
}

fn a_shutdown_keeps_its_deadline(setting: &Setting) -> Result<()> {
    let (session, mark, started) =
        (setting.launch()?.session()?, SignalFile::new()?, Instant::now());
    let stuck = session.call(&OCCUPY, mark.path())?;
    eventually("the workers are busy", || mark.path().exists());
    let words = ["shutting down", "ranks 0, 1", "task \"occupy\""];
    expect_error(session.shutdown(Duration::from_millis(10)), ErrorKind::Timeout, &words);
    expect_error(stuck.wait(), ErrorKind::Timeout, &words);
    assert!(started.elapsed() < LONG_TIMEOUT && !sys::has_children());
    Ok(())
}

fn dropping_a_session_lets_a_slow_call_finish(setting: &Setting) -> Result<()> {
    let (session, file) = (setting.launch()?.session()?, SignalFile::new()?);
    session.call(&SAVE, file.path())?;
    drop(session);
    assert!(file.path().exists() && !sys::has_children());
    Ok(())
}

fn dropping_a_session_gives_up_on_a_stuck_call(setting: &Setting) -> Result<()> {
    for panics in [false, true] {
        let timeout = if panics { 10 * LONG_TIMEOUT } else { Duration::from_secs(3) };
        let (session, mark) = (setting.launch()?.timeout(timeout).session()?, SignalFile::new()?);
        let (stuck, started) = (session.worker(1)?.call(&OCCUPY, mark.path())?, Instant::now());
        let owner = std::thread::spawn(move || {
            let _session = session;
            if panics {
                std::panic::resume_unwind(Box::new(()));
            }
        });
        assert_eq!(owner.join().is_err(), panics);
        expect_error(stuck.wait(), ErrorKind::Timeout, &["shutting down", "task \"occupy\""]);
        assert!(started.elapsed() < LONG_TIMEOUT && !sys::has_children());
    }
    Ok(())
}

fn a_worker_that_cannot_start_is_named(setting: &Setting) -> Result<()> {
    let started = setting.launch()?.devices([0, 5]).session();
    assert_eq!(
        expect_error(started, ErrorKind::InvalidArgument, &["rank 1", "cpu:5"]).ranks(),
        [1]
    );
    assert!(!sys::has_children());
    Ok(())
}

fn workers_end_with_a_killed_controller(setting: &Setting) -> Result<()> {
    for activity in [Activity::Idle, Activity::Busy] {
        let list = SignalFile::new()?;
        let launch = setting.launch()?.kind(Kind::Process).workers(1);
        let outcome = launch.processes(&CONTROL_AND_DIE, (activity, list.path()));
        assert_eq!(expect_error(outcome, ErrorKind::Exit, &[]).code(), Some(137));
        let pids: Vec<u32> =
            serde_json::from_slice(&std::fs::read(list.path())?).expect("the list");
        assert!(pids.len() >= setting.world);
        eventually("the workers are gone", || !pids.iter().copied().any(sys::is_running));
    }
    Ok(())
}

/// Starts a session, over two nodes if it is of sockets, lists all its processes, and is killed.
fn control_and_die(_: &Communicator, (activity, list): (Activity, PathBuf)) -> Result<()> {
    let (setting, mut pids) = (Setting::current(), Vec::new());
    let (mut launch, mut _node) = (setting.launch()?, None);
    if setting.session == Session::Socket {
        let (listener, address) = Node::listen()?;
        pids.push(_node.insert(Node::start(address, &[])?).id());
        launch = launch.nodes(2, listener);
    }
    let session = launch.session()?;
    pids.extend(session.call(&PID, ())?.fetch_all()?);
    if let Activity::Busy = activity {
        session.call(&OCCUPY, list.clone())?;
        // This fills the workers' connections, so that no end of file could follow it.
        session.upload(&vec![0u8; 16 << 20])?;
        eventually("the workers are busy", || list.exists());
    }
    assert!(pids.iter().copied().all(sys::is_running));
    std::fs::write(list, serde_json::json!(pids).to_string())?;
    sys::kill_self()
}
