//! The capturing thread cannot use memory outside its capture as if the captured work had run.

use std::fmt::Debug;

use ccl::ReduceOp::Sum;
use ccl::moe::{F8E4M3, Moe, to_fp8};
use ccl::{AsBuffer, Buffer, Communicator, DType, ErrorKind, RawBufferMut, Result};
use ccl_tests::runner::Case;
use ccl_tests::{case, expect_error, ramp, ramp_sum};

use crate::graphs::{capture, retire};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(a_capture_refuses_conflicting_use_of_its_buffers),
        case!(a_capture_refuses_conflicting_use_of_its_pointers),
        case!(a_capture_refuses_conflicting_expert_steps_and_launches),
        case!(a_capture_refuses_a_call_of_several_steps_as_a_whole),
        case!(a_combine_is_captured_with_its_dispatch_if_graphs_share_buffers).needs_kernels(),
        #[cfg(any(feature = "nccl", feature = "rccl"))]
        case!(an_engines_capture_refuses_conflicting_use_of_its_buffers)
            .targets(ccl_tests::runner::Target::GPUS),
    ];
    cases.map(|case| case.worlds(&[1, 2])).into()
}

const LEN: usize = 100;

#[track_caller]
fn expect_refusal<T: Debug>(result: Result<T>) {
    expect_error(result, ErrorKind::InvalidArgument, &["has not run", "before the capture"]);
}

/// The capture sums `input` into the first half of `output`, and does not use `other`.
struct Buffers {
    input: Buffer<i32>,
    output: Buffer<i32>,
    other: Buffer<i32>,
}

impl Buffers {
    fn new(comm: &Communicator) -> Result<Self> {
        let device = comm.device();
        let input = device.upload(&ramp(comm.rank(), LEN))?;
        Ok(Self { input, output: device.zeros(2 * LEN)?, other: device.zeros(LEN)? })
    }

    /// Makes the call on `comm`, whose stream is being captured, and other work on `outside`.
    fn use_in_and_outside(&mut self, comm: &Communicator, outside: &Communicator) -> Result<()> {
        let Self { input, output, other } = self;
        let (mut sums, mut rest) = output.split_at_mut(LEN)?;
        sums.copy_from_slice(&[-1; LEN])?;
        comm.all_reduce_into(input, &mut sums, Sum)?;

        expect_refusal(sums.to_vec());
        expect_refusal(sums.slice(LEN - 1..)?.as_raw().to_bytes());
        expect_refusal(sums.copy_from_slice(&[0; LEN]));
        expect_refusal(input.copy_from_slice(&[0; LEN]));
        if comm.device().info().host_memory {
            expect_refusal(sums.as_slice());
            expect_refusal(input.as_mut_slice());
        }
        expect_refusal(outside.stream().copy(&sums, other));
        expect_refusal(outside.stream().copy(other, input));
        expect_refusal(outside.all_reduce_into(&sums, other, Sum));
        expect_refusal(outside.batch(|batch| batch.all_reduce(input, Sum)));

        outside.stream().copy(input, other)?;
        rest.copy_from_slice(&other.to_vec()?)?;
        assert!(rest.to_vec()? == input.to_vec()?);
        outside.check()
    }

    /// Checks that the output is the sum and then the input, and that all can be used again.
    fn verify(&mut self, comm: &Communicator) -> Result<()> {
        let expected = [ramp_sum(0..comm.world_size(), LEN), ramp(comm.rank(), LEN)].concat();
        assert!(self.output.to_vec()? == expected);
        self.input.copy_from_slice(&ramp(comm.rank(), LEN))
    }
}

fn a_capture_refuses_conflicting_use_of_its_buffers(comm: &Communicator) -> Result<()> {
    let background = comm.on(&comm.device().new_stream()?);
    for (inside, outside) in [(comm, &background), (&background, comm)] {
        let mut buffers = Buffers::new(comm)?;
        let graph = capture(inside, || buffers.use_in_and_outside(inside, outside))?;
        graph.launch()?;
        buffers.verify(comm)?;
        retire(comm, graph)?;
    }
    Ok(())
}

fn a_capture_refuses_conflicting_use_of_its_pointers(comm: &Communicator) -> Result<()> {
    let (device, inside) = (comm.device(), comm.on(&comm.device().new_stream()?));
    let (owner, mut other) = (device.upload(&ramp(comm.rank(), LEN))?, device.zeros::<i32>(LEN)?);
    let ptr = owner.as_raw().as_ptr().cast_mut();
    // SAFETY: `owner` outlives the graph, and is read only once the launch is done.
    let mut raw = unsafe { RawBufferMut::new(device, ptr, LEN, DType::I32) };
    let graph = capture(&inside, || {
        inside.all_reduce(&mut raw, Sum)?;
        expect_refusal(raw.as_raw().to_bytes());
        expect_refusal(raw.copy_from_bytes(&[0; 4 * LEN]));
        expect_refusal(comm.all_reduce(&mut raw, Sum));
        expect_refusal(comm.stream().copy(&raw, &mut other));
        expect_refusal(owner.to_vec());
        Ok(())
    })?;
    graph.launch().and_then(|()| comm.synchronize())?;
    assert!(owner.to_vec()? == ramp_sum(0..comm.world_size(), LEN));
    retire(comm, graph)
}

fn a_capture_refuses_conflicting_expert_steps_and_launches(comm: &Communicator) -> Result<()> {
    let (device, outside) = (comm.device(), comm.device().new_stream()?);
    let (tokens, mut copy) = (device.upload(&[448.0f32])?, device.zeros::<f32>(1)?);
    let (mut codes, mut scales) = (device.zeros::<F8E4M3>(1)?, device.zeros::<f32>(1)?);
    let earlier = capture(comm, || comm.stream().copy(&tokens, &mut scales))?;
    let graph = capture(comm, || {
        comm.stream().copy(&scales, &mut copy)?;
        expect_refusal(to_fp8(&outside, &tokens, 1, &mut codes, &mut scales));
        expect_refusal(earlier.launch_on(&outside));
        Ok(())
    })?;
    assert_eq!((codes.as_raw().to_bytes()?, scales.to_vec()?), (vec![0], vec![0.0]));
    retire(comm, [earlier, graph])
}

fn a_capture_refuses_a_call_of_several_steps_as_a_whole(comm: &Communicator) -> Result<()> {
    let (device, twin) = (comm.device(), comm.split(0)?);
    let outside = twin.on(&device.new_stream()?);
    let moe = Moe::builder(2, 1, 1).dtype(DType::F32).capacity(1).build(&twin)?;
    let (ones, ids) = (device.upload(&[1.0f32])?, device.upload(&[0])?);
    let (mut x, mut used) = (device.upload(&[1.0f32])?, device.upload(&[1.0f32])?);
    let graph = capture(comm, || {
        comm.stream().copy(&ones, &mut used)?;
        expect_refusal(outside.all_reduce_rms_norm(&mut x, &mut used, &ones, 0.0));
        expect_refusal(moe.dispatch(&outside, &used, &ids, &ones));
        Ok(())
    })?;
    assert_eq!(x.to_vec()?, [1.0]);
    twin.check().and(retire(comm, graph))
}

fn a_combine_is_captured_with_its_dispatch_if_graphs_share_buffers(
    comm: &Communicator,
) -> Result<()> {
    let (device, outside) = (comm.device(), comm.on(&comm.device().new_stream()?));
    let moe = Moe::builder(2, 1, 1).dtype(DType::F32).capacity(2).build(comm)?;
    let (ones, ids) = (device.upload(&[1.0f32; 2])?, device.upload(&[0, 1])?);
    let (mut here, mut sums) = (moe.buffers()?, device.zeros::<f32>(2)?);
    let (one, id) = (ones.slice(..1)?, ids.slice(..1)?);
    let short = capture(comm, || {
        moe.dispatch_into(comm, &one, &id, &one, &mut here)?;
        expect_refusal(moe.dispatch(&outside, &ones, &ids, &ones));
        Ok(())
    })?;
    let long = capture(comm, || {
        moe.dispatch_into(comm, &ones, &ids, &ones, &mut here)?;
        moe.combine(comm, &here.tokens(), here.handle(), &mut sums)
    })?;
    long.launch().and_then(|()| short.launch())?;
    let stale = moe.combine(comm, &here.tokens(), here.handle(), &mut sums);
    expect_error(stale, ErrorKind::InvalidArgument, &["different numbers of tokens"]);
    moe.dispatch_into(comm, &ones, &ids, &ones, &mut here)?;
    moe.combine(comm, &here.tokens(), here.handle(), &mut sums)?;
    assert_eq!(sums.to_vec()?, [1.0; 2]);
    retire(comm, [short, long])
}

#[cfg(any(feature = "nccl", feature = "rccl"))]
fn an_engines_capture_refuses_conflicting_use_of_its_buffers(comm: &Communicator) -> Result<()> {
    use ccl_gpu::Vendor;

    match comm.device().backend().name() {
        #[cfg(feature = "nccl")]
        "nccl" => capture_as_an_engine(ccl_nccl::Cuda::get()?, comm),
        #[cfg(feature = "rccl")]
        "rccl" => capture_as_an_engine(ccl_rccl::Hip::get()?, comm),
        other => panic!("{other} is no vendor"),
    }
}

#[cfg(any(feature = "nccl", feature = "rccl"))]
fn capture_as_an_engine(vendor: &impl ccl_gpu::Vendor, comm: &Communicator) -> Result<()> {
    use ccl_tests::meet;

    const THREAD_LOCAL: ccl_gpu::vendor::CaptureMode = ccl_gpu::vendor::CaptureMode(1);
    let (owner, before) = (comm.device().new_stream()?, vendor.current_context()?);
    let (twin, raw) = (comm.split(0)?, ccl_core::RawStream(owner.as_raw()));
    let mut both = [Buffers::new(comm)?, Buffers::new(comm)?];
    let [first, second] = &mut both;
    meet(comm)?;
    // SAFETY: a primary context is never released, and the graphs' stream, memory and communicator
    // outlive them.
    unsafe {
        vendor.set_context(vendor.primary_context(comm.device().ordinal() as i32)?)?;
        let engine = || twin.on(&ccl::Stream::from_raw(comm.device(), raw.0));
        vendor.begin_capture(raw, THREAD_LOCAL)?;
        first.use_in_and_outside(&engine(), comm)?;
        // The refusal does not depend on the handle that made the call.
        expect_refusal(first.output.to_vec());
        let one = vendor.end_capture(raw)?;

        // The next capture of the stream has not used what the first did.
        vendor.begin_capture(raw, THREAD_LOCAL)?;
        second.use_in_and_outside(&engine(), comm)?;
        assert!(first.output.slice(..LEN)?.to_vec()? == [-1; LEN]);
        let graphs = [one, vendor.end_capture(raw)?];
        meet(comm)?;
        graphs.iter().try_for_each(|&graph| vendor.launch_graph(graph, raw))?;
        twin.synchronize()?;
        both.iter_mut().try_for_each(|buffers| buffers.verify(comm))?;
        meet(comm)?;
        graphs.iter().try_for_each(|&graph| vendor.destroy_graph(graph))?;
        vendor.set_context(before)?;
    }
    meet(comm)
}
