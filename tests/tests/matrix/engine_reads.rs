//! An engine that reads its outputs by its own means gets right values, an error, or the end of its
//! process. One that asks `ccl` gets the error, and can go on.

use std::fmt::Debug;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ccl::ReduceOp::{Max, Sum};
use ccl::{AnyTask, AsBuffer, Communicator, ErrorKind, RawBuffer, Result, Task, bf16, f16};
use ccl_tests::engine::{EngineStream, Tensor};
use ccl_tests::runner::{Case, Session, Setting, Target};
use ccl_tests::{case, delay, eventually, expect_error, meet_in_store, sys};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const SHORT_HOLD: (&str, &str) = ("CCL_FAILURE_HOLD", "1s");
const LEN: usize = 256;

pub fn cases() -> Vec<Case> {
    let quit = &[("STAND_IN_FAULT", "ncclAllReduce:quit:rank=0:after=2"), SHORT_HOLD];
    let short = [
        case!(launcher a_reader_ends_when_its_peer_is_killed),
        case!(launcher a_reader_of_a_graph_ends_when_its_peer_is_killed),
        case!(launcher a_reader_ends_when_its_peer_aborts_and_sends_wrong_data),
        case!(launcher a_reader_ends_though_its_graph_is_older_than_its_first_pointer),
        case!(launcher a_reader_ends_when_its_peer_is_late),
        case!(launcher a_reader_ends_though_it_has_dropped_the_communicator),
        case!(launcher a_reader_ends_if_it_takes_its_first_pointer_after_the_failure),
        case!(launcher a_mismatch_is_never_read_on_one_host),
    ];
    let pairs = short.map(|case| case.env(&[SHORT_HOLD])).into_iter().chain([
        case!(launcher a_mismatch_is_never_read_across_hosts)
            .env(&[SHORT_HOLD, ("CCL_TRANSPORT", "tcp")]),
        case!(launcher a_program_may_ask_for_failed_calls_to_drain)
            .env(&[("CCL_FAILURE_HOLD", "Off")]),
        case!(launcher a_program_that_uses_only_buffers_is_never_ended).env(&[SHORT_HOLD]),
    ]);
    let triples = [
        case!(launcher ranks_that_poll_or_wait_get_the_error_and_shrink),
        case!(launcher a_failed_output_is_not_sent_on_by_another_communicator),
        case!(launcher a_failed_output_is_not_sent_on_at_the_end_of_a_long_queue),
        case!(launcher a_communicator_on_another_stream_outlives_the_failure),
    ];
    let all = pairs.map(|it| it.worlds(&[2])).chain(triples.map(|it| it.worlds(&[3])));
    let vendor = case!(launcher a_reader_ends_when_the_vendor_ends_its_kernel).env(quit);
    let vendor = vendor.worlds(&[2]).targets(&[Target::RcclStandIn]);
    let idle = case!(launcher an_idle_worker_reports_a_failure_with_its_next_task);
    let idle = idle.env(&[SHORT_HOLD]).worlds(&[2]).targets(Target::GPUS);
    let all = all.map(|case| case.targets(Target::GPUS)).chain([vendor, idle]);
    all.map(|case| case.sessions(&[Session::Process])).collect()
}

pub static TASKS: &[&dyn AnyTask] = &[&PLAY, &ABANDON_A_CALL, &NOTHING];

static PLAY: Task<(Plot, PathBuf), ()> = Task::new("play an engine", |comm, (plot, folder)| {
    with_stderr_in(&folder, comm, || match plot {
        Plot::Decode(form, fate) => decode(comm, form, fate),
        Plot::Mismatch(calls, form) => mismatch(comm, calls, form),
        Plot::Drop => drop_and_read(comm),
        Plot::Buffer { takes_pointer } => use_a_buffer(comm, takes_pointer),
        Plot::OldGraph => read_an_old_graph(comm),
        Plot::Drain => drain(comm),
        Plot::Recover(form) => recover(comm, form),
        Plot::SendOn { form, calls_ahead } => send_on(comm, form, calls_ahead),
        Plot::Independent(form) => work_beside(comm, form),
    })
});

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Plot {
    Decode(Form, Fate),
    Mismatch(Calls, Form),
    Drop,
    Buffer { takes_pointer: bool },
    OldGraph,
    Drain,
    Recover(Form),
    SendOn { form: Form, calls_ahead: u32 },
    Independent(Form),
}

/// How an all-reduce is made. Our own kernels take a sum, if there are any, and the vendor's a maximum.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Form {
    in_graph: bool,
    sums: bool,
}

/// What becomes of rank 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Fate {
    Killed,
    Aborts,
    Late,
    Unharmed,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Calls {
    Dtypes,
    Messages,
    Counts,
}

const EAGER: [Form; 2] =
    [Form { in_graph: false, sums: true }, Form { in_graph: false, sums: false }];
const GRAPHS: [Form; 2] =
    [Form { in_graph: true, sums: true }, Form { in_graph: true, sums: false }];

/// What a rank returned, and what it wrote to stderr.
pub type Outcome = (Result<()>, String);

/// Runs a rank's part of [`play_task`].
pub fn with_stderr_in(
    folder: &Path,
    comm: &Communicator,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    sys::with_stderr(File::create(folder.join(comm.rank().to_string()))?, work)
}

fn play(setting: &Setting, plot: Plot) -> Result<Vec<Outcome>> {
    play_task(setting, &PLAY, plot)
}

/// Runs `task` with `plot` and a folder for stderr, and gives each rank's outcome.
pub fn play_task<P: Serialize + DeserializeOwned + 'static>(
    setting: &Setting,
    task: &'static Task<(P, PathBuf), ()>,
    plot: P,
) -> Result<Vec<Outcome>> {
    let folder = tempfile::tempdir()?;
    let argument = (plot, folder.path().to_owned());
    let outcomes = setting.launch()?.keep_going().processes(task, argument)?;
    let stderr = |rank: usize| std::fs::read_to_string(folder.path().join(rank.to_string()));
    outcomes.into_iter().enumerate().map(|(rank, it)| Ok((it, stderr(rank)?))).collect()
}

#[track_caller]
pub fn expect_ended((outcome, stderr): &Outcome, plot: impl Debug, words: &[&str]) {
    let code = outcome.as_ref().err().and_then(ccl::Error::code);
    let is_named = words.iter().chain(&["ending the process"]).all(|it| stderr.contains(it));
    assert!(code == Some(70) && is_named, "{plot:?}: {outcome:?}, and on stderr: {stderr}");
}

fn readers_end(setting: &Setting, forms: &[Form], fate: Fate, words: &[&str]) -> Result<()> {
    for plot in forms.iter().map(|&form| Plot::Decode(form, fate)) {
        expect_ended(&play(setting, plot)?[0], plot, words);
    }
    Ok(())
}

fn all_but_the_last_succeed(setting: &Setting, plot: Plot) -> Result<()> {
    let outcomes = play(setting, plot)?;
    let survivors = &outcomes[..setting.world - 1];
    assert!(survivors.iter().all(|it| it.0.is_ok()), "{plot:?}: {outcomes:?}");
    Ok(())
}

/// An in-place all-reduce on a stream of the engine's, which can be made again and again.
struct Layer {
    comm: Communicator,
    form: Form,
    x: Tensor<f32>,
    graph: Option<ccl_tests::engine::EngineGraph>,
}

impl Layer {
    fn new(comm: &Communicator, stream: &EngineStream, form: Form) -> Result<Self> {
        let x = stream.tensor(&[comm.rank() as f32 + 1.0; LEN])?;
        let mut layer = Self { comm: stream.carry(comm), form, x, graph: None };
        layer.graph = form.in_graph.then(|| stream.capture(|| layer.run(stream))).transpose()?;
        Ok(layer)
    }

    fn run(&self, stream: &EngineStream) -> Result<()> {
        match &self.graph {
            Some(graph) => stream.launch(graph),
            None => {
                self.comm.all_reduce(&mut self.x.view(), if self.form.sums { Sum } else { Max })
            }
        }
    }

    /// Checks what the engine reads after so many runs.
    fn check(&self, stream: &EngineStream, runs: i32) -> Result<()> {
        let ranks = self.comm.world_size() as f32;
        let sum = ranks * (ranks + 1.0) / 2.0 * ranks.powi(runs - 1);
        let expected = if self.form.sums { sum } else { ranks };
        assert_eq!(stream.read(&self.x)?, [expected; LEN], "a wrong value was read");
        Ok(())
    }
}

fn await_failure(comm: &Communicator) -> Result<()> {
    eventually("the communicator has failed", || comm.check().is_err());
    comm.check()
}

/// Rank 0 reads each step's result. Rank 1 meets its fate once rank 0 has issued the fourth.
fn decode(comm: &Communicator, form: Form, fate: Fate) -> Result<()> {
    let stream = EngineStream::new(comm)?;
    let layer = Layer::new(comm, &stream, form)?;
    let first_bad = if fate == Fate::Unharmed { 1 } else { 4 };
    for step in 1..first_bad {
        layer.run(&stream).and_then(|()| layer.check(&stream, step))?;
    }
    meet_in_store(comm)?;
    if comm.rank() == 0 {
        if fate == Fate::Late {
            comm.set_timeout(Duration::from_secs(1));
        }
        layer.run(&stream).and_then(|()| meet_in_store(comm))?;
        layer.check(&stream, first_bad)?;
        panic!("a call has finished without rank 1");
    }
    meet_in_store(comm)?;
    match fate {
        Fate::Killed => sys::kill_self(),
        Fate::Late => await_failure(comm),
        Fate::Unharmed => layer.run(&stream).and_then(|()| await_failure(comm)),
        Fate::Aborts => {
            // Its part runs only after the abort.
            delay(stream.stream(), Duration::from_millis(700))?;
            layer.run(&stream)?;
            comm.abort_handle().abort("the disk is full");
            comm.synchronize()
        }
    }
}

fn a_reader_ends_when_its_peer_is_killed(setting: &Setting) -> Result<()> {
    readers_end(setting, &EAGER, Fate::Killed, &["rank 1 died"])
}

fn a_reader_of_a_graph_ends_when_its_peer_is_killed(setting: &Setting) -> Result<()> {
    readers_end(setting, &GRAPHS, Fate::Killed, &["rank 1 died"])
}

fn a_reader_ends_when_its_peer_aborts_and_sends_wrong_data(setting: &Setting) -> Result<()> {
    readers_end(setting, &[EAGER, GRAPHS].concat(), Fate::Aborts, &["rank 1", "the disk is full"])
}

fn a_reader_ends_when_its_peer_is_late(setting: &Setting) -> Result<()> {
    readers_end(setting, &[EAGER[1], GRAPHS[0]], Fate::Late, &["rank 1 has not arrived"])
}

fn a_reader_ends_when_the_vendor_ends_its_kernel(setting: &Setting) -> Result<()> {
    readers_end(setting, &[EAGER[1], GRAPHS[1]], Fate::Unharmed, &["injected"])
}

/// Rank 0 makes its call first, and both read their outputs.
fn mismatch(comm: &Communicator, calls: Calls, form: Form) -> Result<()> {
    let (stream, rank) = (EngineStream::new(comm)?, comm.rank());
    let engine = stream.carry(comm);
    let (bf16s, f16s) = (stream.tensor(&[bf16::ONE; LEN])?, stream.tensor(&[f16::ONE; LEN])?);
    let ones = || if rank == 0 { bf16s.view() } else { f16s.view() };
    let output = stream.tensor(&[bf16::ZERO; LEN])?;
    let call = || match calls {
        Calls::Dtypes => engine.all_reduce(&mut ones(), if form.sums { Sum } else { Max }),
        Calls::Messages if rank == 0 => engine.recv(&mut output.view(), 1),
        Calls::Messages => engine.send(&f16s.view(), 0),
        Calls::Counts => {
            let (half, gap) = (LEN / 2, 4 * rank);
            let counts = [half - gap, half + gap];
            engine.all_to_all_v(&bf16s.view(), &mut output.view(), &counts, &counts)
        }
    };
    // A first message blocks until its peer has made its own.
    engine.all_to_all(&bf16s.view(), &mut output.view()).and_then(|()| comm.barrier())?;
    if rank == 1 {
        meet_in_store(comm)?;
    }
    let graph = form.in_graph.then(|| stream.capture(call)).transpose()?;
    graph.as_ref().map_or_else(call, |graph| stream.launch(graph))?;
    if rank == 0 {
        meet_in_store(comm)?;
    }
    stream.synchronize()?;
    // A sender has no output, and may finish.
    assert!(matches!(calls, Calls::Messages) && rank == 1, "the output can be read");
    await_failure(comm)
}

fn mismatches_are_never_read(setting: &Setting) -> Result<()> {
    let dtypes = [EAGER[0], EAGER[1], GRAPHS[0]].map(|form| (Calls::Dtypes, form));
    let others = [(Calls::Messages, EAGER[1]), (Calls::Counts, EAGER[1])];
    for (calls, form) in dtypes.into_iter().chain(others) {
        let plot = Plot::Mismatch(calls, form);
        let words: &[_] = if let Calls::Counts = calls { &["expects"] } else { &["bf16", " f16"] };
        let outcomes = play(setting, plot)?;
        expect_ended(&outcomes[0], plot, words);
        match &outcomes[1].0 {
            Err(error) if error.kind() == ErrorKind::Mismatch => {}
            _ => expect_ended(&outcomes[1], plot, words),
        }
    }
    Ok(())
}

fn a_mismatch_is_never_read_on_one_host(setting: &Setting) -> Result<()> {
    mismatches_are_never_read(setting)
}

fn a_mismatch_is_never_read_across_hosts(setting: &Setting) -> Result<()> {
    mismatches_are_never_read(setting)
}

/// Kills the last rank, once the others have run `issue`.
fn issue_without_the_last(comm: &Communicator, issue: impl FnOnce() -> Result<()>) -> Result<()> {
    if comm.rank() + 1 == comm.world_size() {
        meet_in_store(comm)?;
        sys::kill_self();
    }
    issue().and_then(|()| meet_in_store(comm))
}

fn drop_and_read(comm: &Communicator) -> Result<()> {
    let stream = EngineStream::new(comm)?;
    let layer = Layer::new(&comm.split(0)?, &stream, EAGER[1])?;
    issue_without_the_last(comm, || layer.run(&stream))?;
    drop(layer.comm);
    panic!("it has read {:?}", stream.read(&layer.x)?[0])
}

fn a_reader_ends_though_it_has_dropped_the_communicator(setting: &Setting) -> Result<()> {
    expect_ended(&play(setting, Plot::Drop)?[0], Plot::Drop, &["rank 1 died"]);
    Ok(())
}

/// The call drains, and the program then waits for longer than a hold lasts.
fn use_a_buffer(comm: &Communicator, takes_pointer: bool) -> Result<()> {
    let (stream, mut x) = (EngineStream::new(comm)?, comm.device().zeros::<i32>(LEN)?);
    issue_without_the_last(comm, || stream.carry(comm).all_reduce(&mut x, Sum))?;
    stream.synchronize()?;
    if takes_pointer {
        panic!("it may read at {:?}", RawBuffer::as_ptr(&x.as_raw()));
    }
    std::thread::sleep(Duration::from_secs(2));
    expect_error(x.to_vec(), ErrorKind::PeerLost, &["rank 1"]);
    Ok(())
}

fn a_reader_ends_if_it_takes_its_first_pointer_after_the_failure(setting: &Setting) -> Result<()> {
    let plot = Plot::Buffer { takes_pointer: true };
    expect_ended(&play(setting, plot)?[0], plot, &["rank 1 died"]);
    Ok(())
}

fn a_program_that_uses_only_buffers_is_never_ended(setting: &Setting) -> Result<()> {
    all_but_the_last_succeed(setting, Plot::Buffer { takes_pointer: false })
}

/// The graph is captured while the program has only buffers. Rank 1's launch runs after its abort.
fn read_an_old_graph(comm: &Communicator) -> Result<()> {
    let (stream, mut x) = (EngineStream::new(comm)?, comm.device().zeros::<f32>(LEN)?);
    let graph = stream.carry(comm).capture(|comm| comm.all_reduce(&mut x, Max))?;
    let output = RawBuffer::as_ptr(&x.as_raw());
    if comm.rank() == 1 {
        delay(stream.stream(), Duration::from_millis(700))?;
    }
    graph.launch().and_then(|()| meet_in_store(comm))?;
    if comm.rank() == 1 {
        comm.abort_handle().abort("the disk is full");
        return comm.synchronize();
    }
    stream.synchronize()?;
    panic!("it may read at {output:?}")
}

fn a_reader_ends_though_its_graph_is_older_than_its_first_pointer(setting: &Setting) -> Result<()> {
    expect_ended(&play(setting, Plot::OldGraph)?[0], Plot::OldGraph, &["the disk is full"]);
    Ok(())
}

fn drain(comm: &Communicator) -> Result<()> {
    let stream = EngineStream::new(comm)?;
    let layers = [EAGER[0], GRAPHS[1]].map(|form| Layer::new(comm, &stream, form));
    let layers = layers.into_iter().collect::<Result<Vec<_>>>()?;
    issue_without_the_last(comm, || layers.iter().try_for_each(|it| it.run(&stream)))?;
    stream.synchronize()?;
    expect_error(comm.check(), ErrorKind::PeerLost, &["rank 1"]);
    Ok(())
}

fn a_program_may_ask_for_failed_calls_to_drain(setting: &Setting) -> Result<()> {
    all_but_the_last_succeed(setting, Plot::Drain)
}

/// Two communicators fail. Rank 0 polls one of them, and rank 1 waits through the other.
fn recover(comm: &Communicator, form: Form) -> Result<()> {
    let (stream, twin) = (EngineStream::new(comm)?, comm.split(0)?);
    let layers = [Layer::new(comm, &stream, form)?, Layer::new(&twin, &stream, EAGER[1])?];
    issue_without_the_last(comm, || layers.iter().try_for_each(|it| it.run(&stream)))?;
    let outcome = if comm.rank() == 0 { await_failure(comm) } else { twin.synchronize() };
    assert_eq!(expect_error(outcome, ErrorKind::PeerLost, &[]).ranks(), [2]);
    stream.synchronize()?;
    // That has let the other's call go too, which the program may ask about when it likes.
    expect_error(twin.check(), ErrorKind::PeerLost, &[]);
    drop((layers, twin));
    let layer = Layer::new(&comm.shrink()?, &stream, form)?;
    layer.run(&stream).and_then(|()| layer.check(&stream, 1))
}

fn ranks_that_poll_or_wait_get_the_error_and_shrink(setting: &Setting) -> Result<()> {
    [EAGER[0], GRAPHS[1]]
        .into_iter()
        .try_for_each(|it| all_but_the_last_succeed(setting, Plot::Recover(it)))
}

/// Rank 0 receives from rank 2, which dies, and then all-reduces that with rank 1, which only reads.
/// The all-reduce is queued behind `calls_ahead` slow ones, which depend on nothing.
fn send_on(comm: &Communicator, form: Form, calls_ahead: u32) -> Result<()> {
    let (stream, side) = (EngineStream::new(comm)?, EngineStream::new(comm)?);
    let (pair, pipe) = (comm.split(comm.rank() / 2)?, comm.split(comm.rank() % 2)?);
    let (layer, ahead) = (Layer::new(&pair, &stream, form)?, Layer::new(&pair, &stream, form)?);
    let hand_on = || match comm.rank() {
        0 => side.carry(&pipe).recv(&mut layer.x.view(), 1),
        2 => side.carry(&pipe).send(&layer.x.view(), 0),
        _ => Ok(()),
    };
    hand_on().and_then(|()| pipe.synchronize())?;
    issue_without_the_last(comm, || {
        for _ in 0..calls_ahead {
            delay(stream.stream(), Duration::from_millis(50)).and_then(|()| ahead.run(&stream))?;
        }
        hand_on().and_then(|()| stream.wait_for(&side)).and_then(|()| layer.run(&stream))
    })?;
    if comm.rank() == 1 {
        panic!("it has read {:?}", stream.read(&layer.x)?[0]);
    }
    expect_error(await_failure(&pipe), ErrorKind::PeerLost, &[]);
    stream.synchronize()?;
    expect_error(pair.check(), ErrorKind::PeerLost, &["queued behind"]);
    Ok(())
}

fn nothing_is_sent_on(setting: &Setting, forms: &[Form], calls_ahead: u32) -> Result<()> {
    for plot in forms.iter().map(|&form| Plot::SendOn { form, calls_ahead }) {
        let outcomes = play(setting, plot)?;
        assert_eq!(outcomes[0].0, Ok(()), "{plot:?}");
        expect_ended(&outcomes[1], plot, &["queued behind"]);
    }
    Ok(())
}

fn a_failed_output_is_not_sent_on_by_another_communicator(setting: &Setting) -> Result<()> {
    nothing_is_sent_on(setting, &[EAGER[1], GRAPHS[0]], 0)
}

fn a_failed_output_is_not_sent_on_at_the_end_of_a_long_queue(setting: &Setting) -> Result<()> {
    nothing_is_sent_on(setting, &[EAGER[1]], 40)
}

/// Ranks 0 and 1 always have a call of their own queued, while one with rank 2 fails and is held.
fn work_beside(comm: &Communicator, form: Form) -> Result<()> {
    let (stream, side) = (EngineStream::new(comm)?, EngineStream::new(comm)?);
    let own = Layer::new(&comm.split(comm.rank() / 2)?, &stream, form)?;
    let doomed = Layer::new(comm, &side, EAGER[0])?;
    issue_without_the_last(comm, || doomed.run(&side))?;
    let started = Instant::now();
    for step in 0..60 {
        delay(stream.stream(), Duration::from_millis(25))?;
        own.run(&stream)?;
        std::thread::sleep((Duration::from_millis(24) * step).saturating_sub(started.elapsed()));
    }
    expect_error(await_failure(comm), ErrorKind::PeerLost, &[]);
    side.synchronize().and(own.comm.synchronize()).and_then(|()| own.check(&stream, 60))
}

fn a_communicator_on_another_stream_outlives_the_failure(setting: &Setting) -> Result<()> {
    [EAGER[1], GRAPHS[1]]
        .into_iter()
        .try_for_each(|it| all_but_the_last_succeed(setting, Plot::Independent(it)))
}

/// Rank 0 leaves a call queued that rank 1 never makes, on a communicator that outlives the task.
static ABANDON_A_CALL: Task<(), ()> = Task::new("abandon a call", |comm, ()| {
    let (stream, twin) = (EngineStream::new(comm)?, comm.split(0)?);
    let layer = Box::leak(Box::new(Layer::new(&twin, &stream, EAGER[1])?));
    twin.set_timeout(Duration::from_millis(500));
    if comm.rank() == 0 { layer.run(&stream) } else { Ok(()) }
});

static NOTHING: Task<(), ()> = Task::new("nothing", |_, ()| Ok(()));

fn an_idle_worker_reports_a_failure_with_its_next_task(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.session()?;
    session.call(&ABANDON_A_CALL, ())?.fetch_all()?;
    // Longer than the timeout and the hold together.
    std::thread::sleep(Duration::from_secs(4));
    let outcome = session.call(&NOTHING, ()).and_then(|it| it.fetch_all());
    expect_error(outcome, ErrorKind::Timeout, &["rank 1 has not arrived"]);
    Ok(())
}
