//! On the CPU, queued work does not use what a failed call has left in the program's own memory.

use std::sync::mpsc;
use std::time::Duration;

use ccl::ReduceOp::Sum;
use ccl::{Communicator, DType, ErrorKind, RawBufferMut, Result};
use ccl_tests::runner::{Case, Target};
use ccl_tests::{case, eventually, expect_error, meet_in_store};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(a_failed_output_behind_a_pointer_is_not_sent_on),
        case!(a_host_function_behind_a_failed_call_waits_until_the_program_knows),
    ];
    cases.map(|case| case.targets(&[Target::Cpu]).worlds(&[2])).into()
}

/// Gives memory that is never freed.
fn leaked(comm: &Communicator) -> RawBufferMut<'_> {
    let start = Vec::leak(vec![1i32; 8]).as_mut_ptr().cast();
    // SAFETY: it is host memory that lives for ever, and that only calls use.
    unsafe { RawBufferMut::new(comm.device(), start, 8, DType::I32) }
}

fn a_failed_output_behind_a_pointer_is_not_sent_on(comm: &Communicator) -> Result<()> {
    let (stream, mut x) = (comm.device().new_stream()?, leaked(comm));
    let (first, second) = (comm.split(0)?.on(&stream), comm.split(0)?.on(&stream));
    if comm.rank() == 0 {
        first.recv(&mut x, 1)?;
    }
    second.all_reduce(&mut x, Sum)?;
    meet_in_store(comm)?;
    if comm.rank() == 1 {
        first.abort_handle().abort("the disk is full");
    }
    let error = second.synchronize().expect_err("rank 0 had nothing to add");
    assert!(error.to_string().contains("the disk is full"), "{error}");
    assert!(first.check().is_err());
    comm.barrier()
}

fn a_host_function_behind_a_failed_call_waits_until_the_program_knows(
    comm: &Communicator,
) -> Result<()> {
    let stream = comm.device().new_stream()?;
    let (twin, (ran, has_run)) = (comm.split(0)?.on(&stream), mpsc::channel());
    if comm.rank() == 0 {
        twin.recv(&mut leaked(comm), 1)?;
        stream.run(move || ran.send(()).expect("the test waits"))?;
    }
    meet_in_store(comm)?;
    if comm.rank() == 1 {
        twin.abort_handle().abort("the disk is full");
        return comm.barrier();
    }
    assert!(
        has_run.recv_timeout(Duration::from_millis(500)).is_err(),
        "it could have read the output"
    );
    eventually("the failure is known", || twin.check().is_err());
    has_run.recv_timeout(Duration::from_secs(30)).expect("the function runs");
    expect_error(stream.synchronize(), ErrorKind::PeerFailed, &["the disk is full"]);
    comm.barrier()
}
