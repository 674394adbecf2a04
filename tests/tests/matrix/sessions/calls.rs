//! Calls, remotes and pending results, while nothing fails.

use std::cell::RefCell;
use std::path::PathBuf;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use ccl::{AnyTask, ErrorKind, Remote, Result, Session, Task};
use ccl_tests::runner::{self, Case, Setting};
use ccl_tests::{case, eventually, expect_error, sys};
use serde_json::{Value, json};

use super::{LONG_TIMEOUT, SUM, SignalFile, WAIT_FOR_FILE, plain};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(launcher results_stay_on_their_workers_until_dropped),
        case!(launcher concurrent_calls_reach_all_workers_in_one_order),
        case!(launcher calls_are_pipelined_through_a_bounded_queue),
        case!(launcher pending_results_can_be_awaited_or_dropped),
        case!(launcher a_misused_remote_or_task_is_refused),
        case!(launcher an_idle_session_neither_times_out_nor_spins),
        case!(launcher a_task_of_one_communicator_gets_that_of_its_callees),
        case!(launcher a_stage_need_not_wait_for_the_next),
        case!(launcher pinned_workers_keep_to_one_core_each),
    ];
    // It takes a whole timeout, and the kinds do not differ in it.
    let slow = plain(case!(launcher a_stuck_worker_times_out_and_holds_up_no_other), &[2]);
    let slow = slow.sessions(&[runner::Session::Thread]);
    cases.map(|case| plain(case, &[2])).into_iter().chain([slow]).collect()
}

pub static TASKS: &[&dyn AnyTask] =
    &[&APPEND, &COPY, &CORES, &ECHO, &HASTE, &OPEN, &READ, &SIZE, &STAGE];

/// A value that is neither `Send` nor serialisable. Its drop shows in a file.
struct Log(Rc<RefCell<Vec<u32>>>, Option<PathBuf>);

impl Drop for Log {
    fn drop(&mut self) {
        self.1.iter().for_each(|path| std::fs::write(path, "").expect("leaving a mark"));
    }
}

static OPEN: Task<Option<PathBuf>, Log> = Task::keeping("open", |worker, mark| {
    Ok(Log(Rc::new(RefCell::new(vec![worker.rank() as u32])), mark))
});
static APPEND: Task<u32, (), &mut Log> = Task::with_worker("append", |_, (log, entry)| {
    log.0.borrow_mut().push(entry);
    Ok(())
});
static COPY: Task<(), (), (&Log, &mut Log)> = Task::with_worker("copy", |_, (from, to, ())| {
    to.0.borrow_mut().extend(&*from.0.borrow());
    Ok(())
});
static READ: Task<(), Vec<u32>, &Log> =
    Task::with_worker("read", |_, (log, ())| Ok(log.0.borrow().clone()));
static ECHO: Task<Value, Value> =
    Task::new("echo back", |comm, value| Ok(json!([comm.rank(), value])));
static HASTE: Task<Duration, ()> = Task::new("haste", |comm, timeout| {
    comm.set_timeout(timeout);
    Ok(())
});
static SIZE: Task<(), usize> = Task::new("size", |comm, ()| Ok(comm.world_size()));
static CORES: Task<(), usize> =
    Task::new("cores", |_, ()| Ok(std::thread::available_parallelism()?.get()));
/// The last stage waits for a file, which the first makes if it is told to.
static STAGE: Task<(PathBuf, bool), (), &mut Log> =
    Task::with_worker("stage", |worker, (_, (file, open))| match worker.next() {
        Some(_) if open => Ok(std::fs::write(file, "")?),
        Some(_) => Ok(()),
        None => WAIT_FOR_FILE.run(worker.world(), file),
    });

fn results_stay_on_their_workers_until_dropped(setting: &Setting) -> Result<()> {
    let (session, mark) = (setting.launch()?.groups(2).session()?, SignalFile::new()?);
    let (log, other) = (session.call(&OPEN, Some(mark.path()))?, session.call(&OPEN, None)?);
    session.call(&APPEND, (&log, 7))?;
    session.group(1)?.call(&APPEND, (&log, 8))?;
    session.worker(0)?.call(&COPY, (&other, &log, ()))?;
    let read = session.call(&READ, (&log, ()))?;
    assert_eq!(read.fetch_all()?, [[0, 7, 0], [1, 7, 8]]);
    assert_eq!(read.fetch(1)?, [1, 7, 8]);

    let value = json!({"text": "x".repeat(1 << 20)});
    assert!(session.call(&ECHO, value.clone())?.fetch(1)? == json!([1, value]));

    assert!(!mark.path().exists());
    drop(log);
    eventually("the remote is freed, with no further call", || mark.path().exists());
    Ok(())
}

fn concurrent_calls_reach_all_workers_in_one_order(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.session()?;
    let log = session.call(&OPEN, None)?;
    let client = |first: u32| {
        (first..first + 50).try_for_each(|entry| {
            session.call(&APPEND, (&log, entry))?;
            let sum = session.call(&SUM, entry as usize)?.fetch(entry as usize % 2)?;
            assert_eq!(sum, 2 * entry as usize + 1);
            Ok::<_, ccl::Error>(())
        })
    };
    std::thread::scope(|scope| {
        let clients = [0, 50, 100, 150].map(|first| scope.spawn(move || client(first)));
        clients.into_iter().try_for_each(|client| client.join().expect("a client"))
    })?;
    let mut logs = session.call(&READ, (&log, ()))?.fetch_all()?;
    assert_eq!(logs[0][1..], logs[1][1..]);
    logs[0][1..].sort();
    assert!(logs[0][1..].iter().copied().eq(0..200));
    Ok(())
}

fn calls_are_pipelined_through_a_bounded_queue(setting: &Setting) -> Result<()> {
    let (session, file, queued) =
        (setting.launch()?.session()?, SignalFile::new()?, AtomicUsize::new(0));
    let log = session.call(&OPEN, None)?;
    log.wait()?;
    session.call(&WAIT_FOR_FILE, file.path())?;
    std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            (1..1100).try_for_each(|entry| {
                session
                    .call(&APPEND, (&log, entry))
                    .map(|_| queued.store(entry as usize, Ordering::Relaxed))
            })
        });
        eventually("the queue is full", || queued.load(Ordering::Relaxed) >= 1023);
        std::thread::sleep(Duration::from_millis(20));
        let most = queued.load(Ordering::Relaxed);
        file.create()?;
        assert_eq!(most, 1023);
        client.join().expect("the client")
    })?;
    assert!(session.call(&READ, (&log, ()))?.fetch(0)?.into_iter().eq(0..1100));
    Ok(())
}

/// A waker that counts how often it is woken.
#[derive(Default)]
struct WakeCounter(AtomicUsize);

impl Wake for WakeCounter {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// Checks that `future` is pending until `release` has run, and polls it again only once woken.
fn await_after<T>(
    future: impl Future<Output = Result<T>> + Send,
    release: impl FnOnce() -> Result<()>,
) -> Result<T> {
    let (alarm, mut future) = (Arc::new(WakeCounter::default()), pin!(future));
    let waker = Waker::from(alarm.clone());
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(poll().is_pending());
    release()?;
    eventually("the future is woken", || alarm.0.load(Ordering::Relaxed) > 0);
    let Poll::Ready(result) = poll() else { panic!("woken too early") };
    result
}

fn pending_results_can_be_awaited_or_dropped(setting: &Setting) -> Result<()> {
    let (session, file) = (setting.launch()?.session()?, SignalFile::new()?);
    let blocked = session.worker(1)?.call(&WAIT_FOR_FILE, file.path())?;
    let brief = blocked.wait_async().timeout(Duration::from_millis(200));
    let error = expect_error(await_after(brief, || Ok(())), ErrorKind::Timeout, &["task \"gate\""]);
    assert_eq!(error.ranks(), [1]);

    // A reply that nobody reads, and that no pipe can hold, must not keep a worker from going on.
    let mark = SignalFile::new()?;
    drop(session.call(&ECHO, json!("x".repeat(1 << 20)))?.fetch_all_async());
    drop(session.worker(1)?.call(&OPEN, Some(mark.path()))?);
    file.create()?;
    eventually("the worker has gone on", || mark.path().exists());

    let file = SignalFile::new()?;
    session.call(&WAIT_FOR_FILE, file.path())?;
    assert_eq!(await_after(session.call(&SUM, 5)?.fetch_async(0), || file.create())?, 11);
    blocked.wait()
}

fn a_misused_remote_or_task_is_refused(setting: &Setting) -> Result<()> {
    static UNLISTED: Task<(), u8> = Task::keeping("unlisted", |_, ()| Ok(1));
    let (session, other) = (setting.launch()?.session()?, setting.launch()?.workers(1).session()?);
    let (log, foreign) = (session.worker(1)?.call(&OPEN, None)?, other.call(&OPEN, None)?);
    let (invalid, second) = (ErrorKind::InvalidArgument, session.worker(1)?);
    expect_error(session.call(&READ, (&foreign, ())), invalid, &["read", "another session"]);
    expect_error(session.call(&READ, (&log, ())), invalid, &["on rank 1, not on rank 0"]);
    expect_error(second.call(&COPY, (&log, &log, ())), invalid, &["passed twice"]);
    expect_error(session.call(&SUM, 0)?.fetch(2), invalid, &["not on rank 2"]);
    expect_error(session.worker(2), invalid, &["no worker 2"]);
    expect_error(setting.launch()?.groups(3).session(), invalid, &["2 workers", "3 equal groups"]);
    // Threads need no list of tasks, and get as far as the fetch.
    let is_thread = setting.session == runner::Session::Thread;
    let words = if is_thread { ["Task::keeping", "rank 0"] } else { ["unlisted", "worker_main"] };
    expect_error(session.call(&UNLISTED, ())?.fetch(0), invalid, &words);

    assert_eq!(second.call(&READ, (&log, ()))?.fetch(1)?, [1]);
    Ok(())
}

fn an_idle_session_neither_times_out_nor_spins(setting: &Setting) -> Result<()> {
    let (session, idle) = (setting.launch()?.session()?, Duration::from_millis(300));
    let set_timeout = |timeout| session.call(&HASTE, timeout)?.wait();
    set_timeout(idle / 10)?;
    let before = sys::cpu_time();
    std::thread::sleep(idle);
    let used = sys::cpu_time() - before;
    assert!(used < idle / 20, "an idle session used {used:?}");
    set_timeout(LONG_TIMEOUT)?;
    assert_eq!(session.call(&SUM, 1)?.fetch_all()?, [3, 3]);
    session.check()
}

fn a_task_of_one_communicator_gets_that_of_its_callees(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.groups(2).session()?;
    assert_eq!(session.call(&SIZE, ())?.fetch_all()?, [2, 2]);
    assert_eq!(session.each_group().call(&SIZE, ())?.fetch_all()?, [1, 1]);
    assert_eq!(session.group(1)?.call(&SIZE, ())?.fetch_all()?, [1]);
    assert_eq!(session.worker(1)?.call(&SIZE, ())?.fetch_all()?, [2]);
    Ok(())
}

fn a_stuck_worker_times_out_and_holds_up_no_other(setting: &Setting) -> Result<()> {
    let (session, file) =
        (setting.launch()?.timeout(Duration::from_secs(2)).session()?, SignalFile::new()?);
    let (stuck, busy) = (session.worker(0)?, session.worker(1)?);
    let blocked = stuck.call(&WAIT_FOR_FILE, file.path())?;
    (1..1024).try_for_each(|_| stuck.call(&SIZE, ()).map(drop))?;
    // The queue of the one is full, which neither a fetch nor the other waits for.
    let pending = blocked.fetch_async(0);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| pending.wait());
        eventually("the wait has ended", || {
            busy.call(&SIZE, ()).and_then(|it| it.wait()).is_ok() && waiter.is_finished()
        });
        expect_error(waiter.join().expect("waiting"), ErrorKind::Timeout, &["rank 0", "gate"]);
    });
    file.create().and_then(|()| blocked.wait())
}

fn a_stage_need_not_wait_for_the_next(setting: &Setting) -> Result<()> {
    let (session, file) = (setting.launch()?.groups(2).session()?, SignalFile::new()?);
    let state = session.call(&OPEN, None)?;
    session.call(&STAGE, (&state, (file.path(), false)))?;
    session.call(&STAGE, (&state, (file.path(), true)))?.wait_async().timeout(LONG_TIMEOUT).wait()
}

fn pinned_workers_keep_to_one_core_each(setting: &Setting) -> Result<()> {
    let before = std::thread::available_parallelism()?;
    assert_eq!(setting.launch()?.pin_cores(true).session()?.call(&CORES, ())?.fetch_all()?, [1, 1]);
    assert_eq!(std::thread::available_parallelism()?, before);
    Ok(())
}

const _: fn() = || {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Session, Remote<Log>)>();
};
