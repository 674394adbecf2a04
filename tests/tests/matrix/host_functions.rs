//! Host functions on buffers: they are ordered like calls, can be captured, and pass on failures.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ccl::ReduceOp::Sum;
use ccl::{AsBuffer, Communicator, DType, ErrorKind, Result};
use ccl_tests::runner::{Case, Target};
use ccl_tests::{case, eventually, expect_error, ramp, ramp_sum};

use crate::streams::hold;

pub fn cases() -> Vec<Case> {
    let on_cpu = [
        case!(a_host_function_is_ordered_against_its_buffers),
        case!(a_graph_keeps_its_host_functions_and_calls_them_at_each_launch),
        case!(a_host_function_never_sees_the_output_of_a_failed_call),
        case!(a_host_functions_outputs_read_as_its_panic),
        case!(a_host_functions_panic_is_not_sent_to_peers_as_data),
        case!(a_host_function_is_not_lent_invalid_bools),
    ];
    let on_gpus = case!(a_host_function_is_refused_gpu_memory).targets(Target::GPUS).worlds(&[1]);
    on_cpu
        .map(|case| case.targets(&[Target::Cpu]).worlds(&[2]))
        .into_iter()
        .chain([on_gpus])
        .collect()
}

const LEN: usize = 3000;

/// Calls `check` with a new communicator and whether to use a graph, inline and in the background.
fn in_each_way(
    comm: &Communicator,
    check: impl Fn(&Communicator, bool) -> Result<()>,
) -> Result<()> {
    for is_captured in [false, true] {
        for stream in [comm.stream().clone(), comm.device().new_stream()?] {
            check(&comm.split(0)?.on(&stream), is_captured)?;
            comm.barrier()?;
        }
    }
    Ok(())
}

/// Runs `work`, directly or as a graph, and waits for it.
fn issue(comm: &Communicator, is_captured: bool, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let issued = if is_captured { comm.stream().capture(work)?.launch() } else { work() };
    issued.and(comm.stream().synchronize())
}

fn negate((from, to): (&[i32], &mut [i32])) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = -from);
}

fn a_host_function_is_ordered_against_its_buffers(comm: &Communicator) -> Result<()> {
    let device = comm.device();
    let [reducing, computing, spoiling] = [(); 3].map(|()| device.new_stream());
    let (reducing, computing, spoiling) = (reducing?, computing?, spoiling?);
    let (mut input, junk) = (device.upload(&ramp(comm.rank(), LEN))?, device.zeros::<i32>(LEN)?);
    let (mut output, mut last) = (device.zeros::<i32>(LEN + 1)?, device.zeros::<i32>(LEN)?);
    let held = hold(&reducing)?;
    comm.on(&reducing).all_reduce(&mut input, Sum)?;
    computing.run_with((&input, output.slice_mut(1..)?), negate)?;
    spoiling.copy(&junk, &mut input)?;
    assert!(!computing.record()?.is_complete()?);
    drop((held, input));
    comm.stream().run_with((output.slice(1..)?, &mut last), negate)?;
    assert!(last.to_vec()? == ramp_sum(0..2, LEN) && output.to_vec()?[0] == 0);
    Ok(())
}

fn a_graph_keeps_its_host_functions_and_calls_them_at_each_launch(
    comm: &Communicator,
) -> Result<()> {
    let (device, witness) = (comm.device(), Arc::new(()));
    let (mut input, mut scratch) = (device.zeros::<i32>(LEN)?, device.zeros::<i32>(LEN)?);
    let (mut output, mut count) = (device.zeros::<i32>(LEN)?, device.zeros::<u32>(1)?);
    let (kept, mut calls) = (witness.clone(), 0);
    let graph = comm.capture(|comm| {
        let pending =
            comm.overlap(|side| side.stream().run_with((&input, &mut scratch), negate))?;
        comm.all_reduce(&mut scratch, Sum)?;
        comm.stream().run_with(((&scratch, &mut output), &mut count), move |(both, count)| {
            negate(both);
            calls += 1;
            count[0] = calls * Arc::strong_count(&kept) as u32;
        })?;
        pending.join()
    })?;
    drop(scratch);
    assert_eq!(count.to_vec()?, [0]);
    for (round, stream) in [comm.stream(), &device.new_stream()?, comm.stream()].iter().enumerate()
    {
        input.copy_from_slice(&ramp(round + comm.rank(), LEN))?;
        graph.launch_on(stream)?;
        assert!(output.to_vec()? == ramp_sum(round..round + 2, LEN));
        assert_eq!(count.to_vec()?, [2 * (round as u32 + 1)]);
    }
    drop(graph);
    eventually("the function is dropped", || Arc::strong_count(&witness) == 1);
    Ok(())
}

fn a_host_function_never_sees_the_output_of_a_failed_call(comm: &Communicator) -> Result<()> {
    let was_called = Arc::new(AtomicBool::new(false));
    let function = || {
        let was_called = was_called.clone();
        move |_: (&[i32], &mut [i32])| was_called.store(true, Ordering::Relaxed)
    };
    // The ranks differ in the length, so the call fails, but only after all has been queued.
    let (len, device) = (1 + comm.rank(), comm.device());
    for (captures_call, captures_function) in [(false, false), (false, true), (true, true)] {
        let (twin, other) = (comm.split(0)?.on(&device.new_stream()?), device.new_stream()?);
        let (mut input, mut output) = (device.zeros::<i32>(len)?, device.zeros::<i32>(len)?);
        let held = hold(twin.stream())?;
        comm.barrier()?;
        if captures_call {
            let both = |twin: &Communicator| {
                twin.all_reduce(&mut input, Sum)?;
                twin.stream().run_with((&input, &mut output), function())
            };
            twin.capture(both)?.launch()?;
        } else {
            twin.all_reduce(&mut input, Sum)?;
            let mut run = || other.run_with((&input, &mut output), function());
            if captures_function { other.capture(run)?.launch() } else { run() }?;
        }
        comm.barrier()?;
        drop(held);
        expect_error(output.to_vec(), ErrorKind::Mismatch, &[]);
        let inline = comm.stream().run_with((&input, &mut device.zeros(len)?), function());
        expect_error(inline, ErrorKind::Mismatch, &[]);
        assert!(!was_called.load(Ordering::Relaxed));
    }
    Ok(())
}

fn a_host_functions_outputs_read_as_its_panic(comm: &Communicator) -> Result<()> {
    in_each_way(comm, |comm, is_captured| {
        let (input, stream) = (comm.device().upload(&[1])?, comm.stream());
        let (mut output, mut later) = (comm.device().upload(&[2])?, comm.device().upload(&[3])?);
        let was_called = Arc::new(AtomicBool::new(false));
        let flag = was_called.clone();
        let result = issue(comm, is_captured, || {
            stream.run_with((&input, &mut output), |_| panic!("on purpose"))?;
            stream.run_with((&output, &mut later), move |_| flag.store(true, Ordering::Relaxed))
        });
        expect_error(result, ErrorKind::Panic, &["a host function", "on purpose"]);
        expect_error(output.to_vec(), ErrorKind::Panic, &["on purpose"]);
        assert!(!was_called.load(Ordering::Relaxed));
        output.copy_from_slice(&[4])?;
        issue(comm, is_captured, || stream.run_with((&input, &mut output), negate))?;
        assert_eq!(output.to_vec()?, [-1]);
        comm.barrier()
    })
}

fn a_host_functions_panic_is_not_sent_to_peers_as_data(comm: &Communicator) -> Result<()> {
    in_each_way(comm, |comm, is_captured| {
        let (rank, mut buffer) = (comm.rank(), comm.device().upload(&[1])?);
        let result = issue(comm, is_captured, || {
            // A program may ignore the error of an inline function.
            let _ = comm.stream().run_with(&mut buffer, move |_| assert!(rank == 1, "on purpose"));
            comm.all_reduce(&mut buffer, Sum)
        });
        for result in [result, comm.check()] {
            expect_error(result, [ErrorKind::Panic, ErrorKind::PeerFailed][rank], &["on purpose"]);
        }
        Ok(())
    })
}

fn a_host_function_is_not_lent_invalid_bools(comm: &Communicator) -> Result<()> {
    let (bytes, mut bools) = (comm.device().upload(&[2u8])?, comm.device().zeros::<bool>(1)?);
    comm.stream().copy(&bytes.as_raw().reinterpret(DType::Bool)?, &mut bools)?;
    let result = comm.stream().run_with(&bools, |_| ());
    expect_error(result, ErrorKind::InvalidArgument, &["other than 0 and 1"]);
    Ok(())
}

fn a_host_function_is_refused_gpu_memory(comm: &Communicator) -> Result<()> {
    let result = comm.stream().run_with(&comm.device().zeros::<f32>(1)?, |_| ());
    expect_error(result, ErrorKind::Unsupported, &["queue a kernel", "to_vec"]);
    Ok(())
}
