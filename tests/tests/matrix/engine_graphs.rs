//! Calls inside a capture that an engine began through the vendor's API, in its strictest mode.

use std::time::Duration;

use ccl::{Communicator, Result, Stream};
use ccl_core::RawStream;
use ccl_gpu::Vendor;
use ccl_gpu::vendor::CaptureMode;
use ccl_tests::model::{self, Kind, Memory, Staged, Step};
use ccl_tests::runner::{Case, Target};
use ccl_tests::{case, meet};

pub fn cases() -> Vec<Case> {
    vec![case!(an_engine_captures_every_collective_and_an_overlap).targets(Target::GPUS)]
}

pub fn an_engine_captures_every_collective_and_an_overlap(comm: &Communicator) -> Result<()> {
    match comm.device().backend().name() {
        #[cfg(feature = "nccl")]
        "nccl" => capture_and_replay(ccl_nccl::Cuda::get()?, comm),
        #[cfg(feature = "rccl")]
        "rccl" => capture_and_replay(ccl_rccl::Hip::get()?, comm),
        other => panic!("{other} is no vendor"),
    }
}

fn capture_and_replay(vendor: &impl Vendor, comm: &Communicator) -> Result<()> {
    let (owner, before) = (comm.device().stream()?, vendor.current_context()?);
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
    meet(comm)?;

    // SAFETY: the stream is alive.
    unsafe { vendor.begin_capture(raw, CaptureMode::GLOBAL)? };
    staged.iter_mut().try_for_each(|staged| staged.issue(&engine))?;
    engine.barrier()?;
    let pending = engine.overlap(|side| forked[0].issue(side))?;
    forked[1].issue(&engine)?;
    pending.join()?;
    drop(engine.overlap(|side| forked[2].issue(side))?);
    // The threads that watch the communicator get a turn, and must not spoil the capture.
    std::thread::sleep(Duration::from_millis(150));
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
    eager.verify()?;
    replay()?;
    forked.iter().try_for_each(Staged::verify)?;
    meet(comm)?;
    // SAFETY: its launches are done, and `before` was current when this began.
    unsafe { vendor.destroy_graph(graph).and(vendor.set_context(before))? };
    vendor.swap_capture_mode(mode).and(meet(comm))
}
