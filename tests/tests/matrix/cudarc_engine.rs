//! An engine that is written with cudarc: its memory, streams, graphs and reads are all cudarc's.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ccl::ReduceOp::{Max, Sum};
use ccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ccl::cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DevicePtr};
use ccl::{AnyTask, Communicator, DType, Error, ErrorKind, RawBufferMut, Result, Stream, Task};
use ccl_tests::runner::{Case, Session, Setting, Target};
use ccl_tests::{case, delay, meet, meet_in_store, sys};
use serde::{Deserialize, Serialize};

use crate::engine_graphs::{after_steps, start_values};
use crate::engine_reads::{SHORT_HOLD, expect_ended, play_task, with_stderr_in};

const LEN: usize = 256;

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(cudarc_graphs_keep_their_order_on_forked_and_separate_streams),
        case!(launcher a_cudarc_reader_ends_when_its_peer_is_killed).env(&[SHORT_HOLD]),
        case!(launcher a_cudarc_reader_never_sees_a_mismatch).env(&[SHORT_HOLD]),
    ];
    cases.map(|it| it.targets(&[Target::Nccl]).worlds(&[2]).sessions(&[Session::Process])).into()
}

pub static TASKS: &[&dyn AnyTask] = &[&PLAY];

static PLAY: Task<(Plot, PathBuf), ()> = Task::new("play with cudarc", |comm, (plot, folder)| {
    with_stderr_in(&folder, comm, || match plot {
        Plot::Decode { in_graph, sums } => decode(comm, in_graph, sums),
        Plot::Mismatch => mismatch(comm),
    })
});

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Plot {
    /// Our own kernels take a sum, and NCCL a maximum.
    Decode {
        in_graph: bool,
        sums: bool,
    },
    Mismatch,
}

/// A stream of cudarc's, and a handle whose calls go to it.
struct Engine {
    stream: Arc<CudaStream>,
    comm: Communicator,
}

impl Engine {
    fn new(comm: &Communicator, captures: bool) -> Result<Self> {
        let context = CudaContext::new(comm.device().ordinal()).map_err(Error::other)?;
        if captures {
            // SAFETY: these cases keep their slices until all work is done.
            unsafe { context.disable_event_tracking() };
        }
        let stream = context.new_stream().map_err(Error::other)?;
        Ok(Self { comm: comm.on(&Stream::from_cudarc(comm.device(), &stream)?), stream })
    }

    fn upload<T: ccl::cudarc::driver::DeviceRepr>(&self, values: &[T]) -> Result<CudaSlice<T>> {
        let slice = self.stream.clone_htod(values).map_err(Error::other)?;
        self.stream.synchronize().map_err(Error::other).map(|()| slice)
    }

    fn read(&self, slice: &CudaSlice<f32>) -> Result<Vec<f32>> {
        self.stream.clone_dtoh(slice).map_err(Error::other)
    }

    /// Gives a slice as an argument that a capture takes.
    fn raw<'a, T>(&'a self, slice: &'a CudaSlice<T>, dtype: DType) -> RawBufferMut<'a> {
        let start = slice.device_ptr(&self.stream).0 as *mut _;
        // SAFETY: these cases keep their slices until all work is done, and dtypes fit the elements.
        unsafe { RawBufferMut::new(self.comm.device(), start, slice.len(), dtype) }
    }

    fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        self.stream.begin_capture(mode).map_err(Error::other)?;
        let outcome = work();
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = self.stream.end_capture(flags).map_err(Error::other);
        Ok(outcome.and(graph)?.expect("the stream was capturing"))
    }
}

/// Rank 0 reads the result of each of 8 steps, and rank 1 is killed before the fourth.
fn decode(comm: &Communicator, in_graph: bool, sums: bool) -> Result<()> {
    let (engine, op) = (Engine::new(comm, in_graph)?, if sums { Sum } else { Max });
    let mut x = engine.upload(&[comm.rank() as f32 + 1.0; LEN])?;
    let call = || engine.comm.all_reduce(&mut engine.raw(&x, DType::F32), op);
    let graph = in_graph.then(|| engine.capture(call)).transpose()?;
    for step in 0..8 {
        if step == 3 {
            meet_in_store(comm)?;
        }
        if step == 3 && comm.rank() == 1 {
            meet_in_store(comm)?;
            sys::kill_self();
        }
        match &graph {
            Some(graph) => graph.launch().map_err(Error::other)?,
            None => engine.comm.all_reduce(&mut x, op)?,
        }
        if step == 3 {
            meet_in_store(comm)?;
        }
        let expected = if sums { (3 << step) as f32 } else { 2.0 };
        assert_eq!(engine.read(&x)?, [expected; LEN], "a wrong value was read");
        assert!(step < 3, "a call has finished without rank 1");
    }
    Ok(())
}

fn a_cudarc_reader_ends_when_its_peer_is_killed(setting: &Setting) -> Result<()> {
    for (in_graph, sums) in [(false, true), (false, false), (true, true), (true, false)] {
        let plot = Plot::Decode { in_graph, sums };
        expect_ended(&play_task(setting, &PLAY, plot)?[0], plot, &["rank 1 died"]);
    }
    Ok(())
}

/// Rank 0 sums ones in bf16, and then rank 1 ones in f16.
fn mismatch(comm: &Communicator) -> Result<()> {
    let engine = Engine::new(comm, false)?;
    let (one, dtype) = [(0x3f80u16, DType::BF16), (0x3c00, DType::F16)][comm.rank()];
    let x = engine.upload(&[one; LEN])?;
    if comm.rank() == 1 {
        meet_in_store(comm)?;
    }
    engine.comm.all_reduce(&mut engine.raw(&x, dtype), Sum)?;
    if comm.rank() == 0 {
        meet_in_store(comm)?;
    }
    panic!("it has read {:x}", engine.stream.clone_dtoh(&x).map_err(Error::other)?[0])
}

fn a_cudarc_reader_never_sees_a_mismatch(setting: &Setting) -> Result<()> {
    let outcomes = play_task(setting, &PLAY, Plot::Mismatch)?;
    expect_ended(&outcomes[0], Plot::Mismatch, &["bf16", " f16"]);
    ccl_tests::expect_error(outcomes[1].0.clone(), ErrorKind::Mismatch, &["bf16", " f16"]);
    Ok(())
}

/// Both calls of a step use the communicator's workspace, so a result differs if two steps overlap.
fn cudarc_graphs_keep_their_order_on_forked_and_separate_streams(
    comm: &Communicator,
) -> Result<()> {
    let twin = comm.split(0)?;
    let [main, side] = [Engine::new(&twin, true)?, Engine::new(&twin, true)?];
    let slices = [main.upload(&start_values(comm, 0))?, main.upload(&start_values(comm, 1))?];
    let step = |engine: &Engine, slice: usize| {
        let mut x = engine.raw(&slices[slice], DType::F32);
        engine.comm.all_reduce(&mut x, Sum)?;
        engine.comm.all_to_all_in_place(&mut x)
    };
    let forked = main.capture(|| {
        side.stream.join(&main.stream).map_err(Error::other)?;
        step(&main, 0).and_then(|()| step(&side, 1))?;
        main.stream.join(&side.stream).map_err(Error::other)
    })?;
    let separate = [main.capture(|| step(&main, 0))?, side.capture(|| step(&side, 1))?];
    for round in 1..=3 {
        forked.launch().map_err(Error::other)?;
        // The ranks' streams are late in different orders.
        delay([&main, &side][comm.rank()].comm.stream(), Duration::from_millis(20))?;
        separate.iter().try_for_each(CudaGraph::launch).map_err(Error::other)?;
        for (seed, engine) in [&main, &side].into_iter().enumerate() {
            assert!(engine.read(&slices[seed])? == after_steps(comm, seed, 2 * round));
        }
    }
    meet(comm)
}
