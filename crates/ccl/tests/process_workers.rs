//! Process workers depend on their launcher's process, and not on its file or its process group.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use ccl::{Backend, Error, Kind, Launch, Result, Task};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpgrp, kill_process, kill_process_group, waitid,
};

/// This variable is set in a test's launcher, and holds the folder that the test gave it.
const FOLDER: &str = "TEST_LAUNCHER_FOLDER";
const TIMEOUT: Duration = Duration::from_secs(120);

static NAME: Task<(), String> = Task::new("name", |_, ()| process_name());
/// Sends the signal to the process group, and then needs every worker.
static SIGNAL: Task<(i32, i32), ()> = Task::new("signal", |comm, (group, signal)| {
    let (group, signal) = (Pid::from_raw(group).unwrap(), Signal::from_named_raw(signal).unwrap());
    kill_process_group(group, signal).map_err(Error::other)?;
    comm.barrier()
});
/// Starts a child that outlasts the test, and returns the worker's id and the child's.
static SPAWN: Task<(), [u32; 2]> = Task::new("spawn", |_, ()| {
    let mut sleep = Command::new("sleep");
    let child = sleep.arg("300").stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    Ok([std::process::id(), child.id()])
});

static IGNORED_SIGNALS: Task<(), u64> = Task::new("ignored signals", |_, ()| {
    let status = fs::read_to_string("/proc/self/status")?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
    u64::from_str_radix(mask.trim(), 16).map_err(Error::other)
});

/// The entry of process workers.
#[test]
fn worker() {
    ccl::worker_main(&[&NAME, &SIGNAL, &SPAWN, &IGNORED_SIGNALS]);
}

fn launch() -> Launch {
    let launch = ccl::launch().backend(Backend::cpu()).workers(2).timeout(TIMEOUT);
    launch.worker_args(["--exact", "worker"])
}

fn process_name() -> Result<String> {
    Ok(fs::read_to_string("/proc/self/comm")?)
}

fn launcher_folder() -> Option<PathBuf> {
    env::var_os(FOLDER).map(PathBuf::from)
}

fn new_folder() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Runs the current test again as a launcher: from `folder/program`, in a process group of its own.
fn run_launcher(folder: &Path) -> Output {
    let program = folder.join("program");
    fs::hard_link(env::current_exe().unwrap(), &program).unwrap();
    let mut command = Command::new(program);
    command.args(["--exact", std::thread::current().name().unwrap()]).env(FOLDER, folder);
    command.process_group(0).output().unwrap()
}

#[track_caller]
fn assert_launcher_succeeds() {
    let output = run_launcher(new_folder().path());
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{}\n{text}", output.status);
}

fn set_handler(signal: i32, handler: libc::sighandler_t) {
    // SAFETY: the handlers of these tests do nothing.
    assert_ne!(unsafe { libc::signal(signal, handler) }, libc::SIG_ERR);
}

#[test]
fn workers_run_the_launchers_build_after_its_file_is_deleted_or_replaced() -> Result<()> {
    let Some(folder) = launcher_folder() else {
        assert_launcher_succeeds();
        return Ok(());
    };
    let (program, names) = (folder.join("program"), vec![process_name()?; 2]);
    fs::remove_file(&program)?;
    for is_replaced in [false, true] {
        if is_replaced {
            fs::write(&program, "#!/bin/sh\nexit 3\n")?;
            fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
        }
        for kind in [Kind::Process, Kind::Socket] {
            assert_eq!(launch().kind(kind).session()?.call(&NAME, ())?.fetch_all()?, names);
        }
        assert_eq!(launch().processes(&NAME, ())?, names);
    }
    Ok(())
}

/// Valgrind cannot execute `/proc/self/exe`, so the link is only for a file that has changed.
#[test]
fn the_program_is_run_again_by_its_own_path_until_that_names_another_file() -> Result<()> {
    let Some(folder) = launcher_folder() else {
        assert_launcher_succeeds();
        return Ok(());
    };
    let chosen = || PathBuf::from(ccl::hidden::own_program().get_program());
    let (program, link) = (folder.join("program").canonicalize()?, Path::new("/proc/self/exe"));
    assert_eq!(chosen(), program);
    fs::remove_file(&program)?;
    assert_eq!(chosen(), link);
    // The kernel now reports the path with " (deleted)" appended, and a file may have that name.
    fs::write(env::current_exe()?, "another program")?;
    assert_eq!(chosen(), link);
    Ok(())
}

#[test]
fn a_launcher_that_handles_a_signal_to_its_group_keeps_its_workers() -> Result<()> {
    if launcher_folder().is_none() {
        assert_launcher_succeeds();
        return Ok(());
    }
    extern "C" fn go_on(_: i32) {}
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1] {
        set_handler(signal, go_on as extern "C" fn(i32) as libc::sighandler_t);
        let argument = (getpgrp().as_raw_nonzero().get(), signal);
        for kind in [Kind::Process, Kind::Socket] {
            let session = launch().kind(kind).session()?;
            session.call(&SIGNAL, argument)?;
            session.shutdown(TIMEOUT)?;
        }
        launch().processes(&SIGNAL, argument)?;
    }
    Ok(())
}

#[test]
fn workers_and_their_children_end_with_a_launcher_that_ctrl_c_ends() -> Result<()> {
    if let Some(folder) = launcher_folder() {
        // A shell starts its background jobs with Ctrl-C ignored.
        set_handler(libc::SIGINT, libc::SIG_DFL);
        let session = launch().kind(Kind::Process).session()?;
        let pids = session.call(&SPAWN, ())?.fetch_all()?.concat();
        fs::write(folder.join("pids"), serde_json::json!(pids).to_string())?;
        return session.call(&SIGNAL, (getpgrp().as_raw_nonzero().get(), libc::SIGINT))?.wait();
    }
    let folder = new_folder();
    assert_eq!(run_launcher(folder.path()).status.signal(), Some(libc::SIGINT));
    let pids: [u32; 4] = serde_json::from_slice(&fs::read(folder.path().join("pids"))?).unwrap();
    await_exits(&pids);
    Ok(())
}

#[test]
fn a_worker_that_is_killed_takes_its_children_with_it() -> Result<()> {
    let session = launch().kind(Kind::Process).session()?;
    let pids = session.call(&SPAWN, ())?.fetch_all()?.concat();
    // A stopped worker cannot end by itself.
    for &pid in pids.iter().step_by(2) {
        let pid = Pid::from_raw(pid as i32).unwrap();
        kill_process(pid, Signal::STOP).map_err(Error::other)?;
        // The signal takes effect later, and until then the worker could still exit in good order.
        let stopped = WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(pid), stopped).map_err(Error::other)?;
    }
    let _ = session.shutdown(Duration::from_millis(100));
    await_exits(&pids);
    Ok(())
}

/// The terminal sends this signal to a background group that reads it.
#[test]
fn a_worker_that_reads_the_terminal_is_not_stopped() -> Result<()> {
    let ignored = launch().processes(&IGNORED_SIGNALS, ())?;
    assert!(ignored.iter().all(|mask| mask >> (libc::SIGTTIN - 1) & 1 == 1), "{ignored:x?}");
    Ok(())
}

fn await_exits(pids: &[u32]) {
    let is_running =
        |pid| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|it| !it.contains(") Z "));
    let deadline = Instant::now() + TIMEOUT / 4;
    while pids.iter().any(is_running) {
        assert!(Instant::now() < deadline, "some of {pids:?} have outlived the launcher");
        std::thread::sleep(Duration::from_millis(10));
    }
}
