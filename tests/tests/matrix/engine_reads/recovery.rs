//! A program that asks `ccl` gets the error, and its streams go on.

use super::*;

pub(super) fn drain(comm: &Communicator) -> Result<()> {
    let stream = EngineStream::new(comm)?;
    let layers = [EAGER[0], GRAPHS[1]].map(|form| Layer::new(comm, &stream, form));
    let layers = layers.into_iter().collect::<Result<Vec<_>>>()?;
    issue_without_the_last(comm, || layers.iter().try_for_each(|it| it.run(&stream)))?;
    stream.synchronize()?;
    expect_error(comm.check(), ErrorKind::PeerLost, &["rank 1"]);
    Ok(())
}

pub(super) fn a_program_may_ask_for_failed_calls_to_drain(setting: &Setting) -> Result<()> {
    all_but_the_last_succeed(setting, Plot::Drain)
}

/// Two communicators fail. Rank 0 polls one of them, and rank 1 waits through the other. One that has
/// a graph must be waited for itself.
pub(super) fn recover(comm: &Communicator, form: Form) -> Result<()> {
    let (stream, twin) = (EngineStream::new(comm)?, comm.split(0)?);
    let layers = [Layer::new(comm, &stream, form)?, Layer::new(&twin, &stream, EAGER[1])?];
    issue_without_the_last(comm, || layers.iter().try_for_each(|it| it.run(&stream)))?;
    let outcome = if comm.rank() == 0 { await_failure(comm) } else { twin.synchronize() };
    assert_eq!(expect_error(outcome, ErrorKind::PeerLost, &[]).ranks(), [2]);
    if form.in_graph {
        expect_error(comm.synchronize(), ErrorKind::PeerLost, &[]);
    }
    stream.synchronize()?;
    // That has let the other's call go too, which the program may ask about when it likes.
    expect_error(twin.check(), ErrorKind::PeerLost, &[]);
    drop((layers, twin));
    let layer = Layer::new(&comm.shrink()?, &stream, form)?;
    layer.run(&stream).and_then(|()| layer.check(&stream, 1))
}

pub(super) fn ranks_that_poll_or_wait_get_the_error_and_shrink(setting: &Setting) -> Result<()> {
    [EAGER[0], GRAPHS[1]]
        .into_iter()
        .try_for_each(|it| all_but_the_last_succeed(setting, Plot::Recover(it)))
}

/// As PyTorch's watchdog does, a thread polls one of two communicators while the engine waits to read.
/// It takes longer than a hold lasts to make up its mind. It has captured the graph, if there is one.
pub(super) fn watch_from_another_thread(comm: &Communicator, form: Form) -> Result<()> {
    let (stream, has_aborted) = (EngineStream::new(comm)?, AtomicBool::new(false));
    let twin = comm.split(0)?;
    let layers = [Layer::new(comm, &stream, form)?, Layer::new(&twin, &stream, form)?];
    issue_without_the_last(comm, || layers.iter().try_for_each(|it| it.run(&stream)))?;
    let watchdog = || {
        expect_error(await_failure(comm), ErrorKind::PeerLost, &[]);
        std::thread::sleep(Duration::from_secs(5));
        has_aborted.store(true, Ordering::SeqCst);
        for comm in [comm, &twin] {
            comm.abort_handle().abort("a peer is lost");
            expect_error(comm.check(), ErrorKind::PeerLost, &[]);
        }
    };
    let engine = || {
        EngineStream::new(comm).and_then(|_| stream.synchronize()).unwrap();
        assert!(has_aborted.load(Ordering::SeqCst), "the output could be read");
    };
    let (here, there): (&dyn Fn(), &(dyn Fn() + Sync)) =
        if form.in_graph { (&watchdog, &engine) } else { (&engine, &watchdog) };
    std::thread::scope(|scope| {
        scope.spawn(there);
        here();
    });
    Ok(())
}

pub(super) fn a_watchdog_thread_lets_the_stream_go_only_by_aborting(
    setting: &Setting,
) -> Result<()> {
    [EAGER[1], GRAPHS[0]]
        .into_iter()
        .try_for_each(|it| all_but_the_last_succeed(setting, Plot::Watchdog(it)))
}

/// Every rank gives up, and rank 0 does so only after rank 1 has failed its communicator.
pub(super) fn abort_after_a_peer(comm: &Communicator) -> Result<()> {
    let stream = EngineStream::new(comm)?;
    let layer = Layer::new(&comm.split(0)?, &stream, EAGER[1])?;
    if comm.rank() == 0 {
        layer.run(&stream).and_then(|()| meet_in_store(comm))?;
        eventually("rank 1 has left", || layer.comm.absent_ranks() == [1]);
    } else {
        meet_in_store(comm)?;
    }
    layer.comm.abort_handle().abort("the job is cancelled");
    stream.synchronize()?;
    if comm.rank() == 0 {
        expect_error(layer.comm.check(), ErrorKind::PeerFailed, &["rank 1"]);
    }
    drop(layer);
    meet_in_store(comm)
}

pub(super) fn an_abort_lets_the_stream_go_though_a_peer_was_first(setting: &Setting) -> Result<()> {
    all_but_the_last_succeed(setting, Plot::SecondAbort)
}

pub(super) fn wait_for_the_stream(comm: &Communicator) -> Result<()> {
    let stream = EngineStream::new(comm)?;
    let layer = Layer::new(comm, &stream, GRAPHS[1])?;
    issue_without_the_last(comm, || layer.run(&stream))?;
    expect_error(stream.stream().synchronize(), ErrorKind::PeerLost, &["rank 1"]);
    comm.abort_handle().abort("a peer is lost");
    stream.synchronize()
}

pub(super) fn waiting_for_a_stream_returns_the_error_of_a_graph_on_it(
    setting: &Setting,
) -> Result<()> {
    all_but_the_last_succeed(setting, Plot::WaitForStream)
}

pub(super) fn call_from_two_threads(comm: &Communicator) -> Result<()> {
    let (stream, twin) = (EngineStream::new(comm)?, comm.split(0)?);
    let (layer, other) = (Layer::new(comm, &stream, EAGER[1])?, stream.carry(&twin));
    let mut y = comm.device().zeros::<f32>(LEN)?;
    issue_without_the_last(comm, || {
        layer.run(&stream)?;
        std::thread::scope(|it| it.spawn(|| other.all_reduce(&mut y, Max)).join().unwrap())
    })?;
    expect_error(comm.synchronize(), ErrorKind::PeerLost, &[]);
    stream.synchronize()?;
    expect_error(twin.check(), ErrorKind::PeerLost, &[]);
    Ok(())
}

pub(super) fn one_error_stands_for_the_calls_of_other_threads(setting: &Setting) -> Result<()> {
    all_but_the_last_succeed(setting, Plot::TwoThreads)
}

/// Rank 0 leaves a call queued that rank 1 never makes, on a communicator that outlives the task.
pub(super) static ABANDON_A_CALL: Task<(), ()> = Task::new("abandon a call", |comm, ()| {
    let (stream, twin) = (EngineStream::new(comm)?, comm.split(0)?);
    let layer = Box::leak(Box::new(Layer::new(&twin, &stream, EAGER[1])?));
    twin.set_timeout(Duration::from_millis(500));
    if comm.rank() == 0 { layer.run(&stream) } else { Ok(()) }
});

pub(super) static NOTHING: Task<(), ()> = Task::new("nothing", |_, ()| Ok(()));

pub(super) fn an_idle_worker_reports_a_failure_with_its_next_task(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.session()?;
    session.call(&ABANDON_A_CALL, ())?.fetch_all()?;
    // Longer than the timeout and the hold together.
    std::thread::sleep(Duration::from_secs(4));
    let outcome = session.call(&NOTHING, ()).and_then(|it| it.fetch_all());
    expect_error(outcome, ErrorKind::Timeout, &["rank 1 has not arrived"]);
    Ok(())
}
