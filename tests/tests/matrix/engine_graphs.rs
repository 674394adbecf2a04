//! Calls inside a capture that an engine began through the vendor's API, in its strictest mode.

use std::time::Duration;

use ccl::{Communicator, DType, ErrorKind, Result, Stream};
use ccl_core::RawStream;
use ccl_gpu::Vendor;
use ccl_gpu::vendor::CaptureMode;
use ccl_tests::model::{self, Kind, Memory, Staged, Step};
use ccl_tests::runner::{Case, Target};
use ccl_tests::{case, eventually, expect_error, meet};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(an_engine_captures_every_collective_and_an_overlap),
        case!(a_replay_of_an_engines_graph_times_out_naming_the_absent_rank).worlds(&[2, 3]),
    ];
    cases.map(|case| case.targets(Target::GPUS).needs_queues()).into()
}

/// Calls a function with the runtime of the communicator's vendor.
macro_rules! with_vendor {
    ($function:ident($comm:ident $(, $argument:expr)*)) => {
        match $comm.device().backend().name() {
            #[cfg(feature = "nccl")]
            "nccl" => $function(ccl_nccl::Cuda::get()?, $comm $(, $argument)*),
            #[cfg(feature = "rccl")]
            "rccl" => $function(ccl_rccl::Hip::get()?, $comm $(, $argument)*),
            other => panic!("{other} is no vendor"),
        }
    };
}

pub fn an_engine_captures_every_collective_and_an_overlap(comm: &Communicator) -> Result<()> {
    with_vendor!(capture_and_replay(comm))
}

fn a_replay_of_an_engines_graph_times_out_naming_the_absent_rank(
    comm: &Communicator,
) -> Result<()> {
    // Our own kernels take the one, if there are any, and the vendor's the other.
    [DType::F32, DType::I32]
        .into_iter()
        .try_for_each(|dtype| with_vendor!(replay_alone(comm, dtype)))
}

/// All ranks replay a graph for longer than the timeout, and then all but the last.
fn replay_alone(vendor: &impl Vendor, comm: &Communicator, dtype: DType) -> Result<()> {
    let (twin, last) = (comm.split(0)?.on(&comm.device().new_stream()?), comm.world_size() - 1);
    let (raw, before) = (RawStream(twin.stream().as_raw()), vendor.current_context()?);
    let step = Step { dtype, memory: Memory::Foreign, ..Step::new(Kind::AllReduce, 64) };
    let mut staged = Staged::new(&twin, step)?;
    meet(comm)?;
    // SAFETY: a primary context is never released, and the graph's stream, memory and communicator
    // outlive it.
    unsafe {
        vendor.set_context(vendor.primary_context(comm.device().ordinal() as i32)?)?;
        vendor.begin_capture(raw, CaptureMode::RELAXED)?;
        staged.issue(&twin)?;
        let graph = vendor.end_capture(raw)?;
        meet(comm)?;
        twin.set_timeout(Duration::from_secs(1));
        for _ in 0..5 {
            if comm.rank() == last {
                std::thread::sleep(Duration::from_millis(250));
            }
            vendor.launch_graph(graph, raw)?;
        }
        twin.stream().synchronize()?;
        meet(comm).and(twin.check())?;
        if comm.rank() != last {
            vendor.launch_graph(graph, raw)?;
        }
        eventually("the watchdog has found the replay stuck", || twin.check().is_err());
        let words = ["a replay of all_reduce #1 ", "call.rs", "has not arrived"];
        assert_eq!(expect_error(twin.check(), ErrorKind::Timeout, &words).ranks(), [last]);
        // The abort releases the graph, and what it wrote must not pass for a result.
        expect_error(twin.stream().synchronize().and(twin.synchronize()), ErrorKind::Timeout, &[]);
        meet(comm)?;
        vendor.destroy_graph(graph).and(vendor.set_context(before))?;
    }
    meet(comm)
}

fn capture_and_replay(vendor: &impl Vendor, comm: &Communicator) -> Result<()> {
    let (owner, before) = (comm.device().new_stream()?, vendor.current_context()?);
    let raw = RawStream(owner.as_raw());
    // SAFETY: a primary context is never released, and `owner` outlives the borrowed stream.
    let engine = unsafe {
        vendor.set_context(vendor.primary_context(comm.device().ordinal() as i32)?)?;
        comm.on(&Stream::from_raw(comm.device(), owner.as_raw()))
    };
    let foreign = |step| Step { memory: Memory::Foreign, ..step };
    let mut staged = model::stage(comm, Step::every_form(500).map(foreign))?;
    let mut forked = model::stage(comm, [foreign(Step::new(Kind::AllReduce, 900)); 3])?;
    let mut eager = Staged::new(comm, Step::new(Kind::AllGather, 70))?;
    let mut earlier = Staged::new(comm, foreign(Step::new(Kind::AllReduce, 5)))?;
    meet(comm)?;

    // The watchdog has yet to see this call finish when the capture begins.
    earlier.issue(&engine)?;
    // SAFETY: the stream is alive.
    unsafe { vendor.begin_capture(raw, CaptureMode::GLOBAL)? };
    staged.iter_mut().try_for_each(|staged| staged.issue(&engine))?;
    engine.barrier()?;
    let pending = engine.overlap(|side| forked[0].issue(side))?;
    forked[1].issue(&engine)?;
    pending.join()?;
    drop(engine.overlap(|side| forked[2].issue(side))?);
    // The threads that watch the communicator get a turn, and must not spoil the capture.
    std::thread::sleep(Duration::from_millis(250));
    // Nor must this thread spoil that of a rank which is still capturing.
    let mode = vendor.swap_capture_mode(CaptureMode::RELAXED)?;
    // SAFETY: this thread began the capture.
    let graph = unsafe { vendor.end_capture(raw)? };
    meet(comm)?;

    staged.iter().chain(&forked).try_for_each(Staged::verify_untouched)?;
    let replay = || {
        // SAFETY: the graph's memory and communicator are alive and otherwise idle.
        unsafe { vendor.launch_graph(graph, raw) }.and_then(|()| owner.synchronize())
    };
    replay()?;
    staged.iter().chain(&forked).try_for_each(Staged::verify)?;
    engine.overlap(|side| eager.issue(side))?.join()?;
    eager.verify().and(earlier.verify())?;
    replay()?;
    forked.iter().try_for_each(Staged::verify)?;
    meet(comm)?;
    // SAFETY: its launches are done, and `before` was current when this began.
    unsafe { vendor.destroy_graph(graph).and(vendor.set_context(before))? };
    vendor.swap_capture_mode(mode).and(meet(comm))
}
