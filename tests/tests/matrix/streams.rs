//! Streams and events: work is queued, keeps its order, and keeps its memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ccl::ReduceOp::Sum;
use ccl::{Communicator, ErrorKind, Result, Stream};
use ccl_tests::model::{self, Kind, Staged, Step};
use ccl_tests::runner::Case;
use ccl_tests::{case, delay, expect_error, ramp, ramp_sum};

pub const GATED: &str = "a GPU's driver may wait for a held stream while it queues a call";

pub fn cases() -> Vec<Case> {
    vec![
        case!(calls_return_while_their_stream_is_held).cpu_only(GATED),
        case!(a_held_stream_holds_back_no_other).cpu_only(GATED),
        case!(a_high_priority_stream_carries_calls).worlds(&[2]),
        case!(the_default_stream_can_be_replaced),
        case!(collectives_keep_their_order_across_streams),
        case!(a_buffer_orders_its_uses_across_streams),
        case!(an_event_orders_one_stream_after_another),
        case!(a_borrowed_stream_carries_calls_and_outlives_the_communicator),
        case!(a_grid_of_ranks_works_across_delayed_streams).worlds(&[4]).needs_queues(),
        case!(queued_work_keeps_its_dropped_buffer),
        case!(a_panic_in_a_queued_function_comes_back).worlds(&[1]),
    ]
}

pub const DELAY: Duration = Duration::from_millis(15);

/// Holds `stream` back until the result is dropped.
pub fn hold(stream: &Stream) -> Result<mpsc::Sender<()>> {
    let (gate, opened) = mpsc::channel();
    stream.run(move || {
        assert!(
            opened.recv_timeout(Duration::from_secs(30)) != Err(mpsc::RecvTimeoutError::Timeout)
        )
    })?;
    Ok(gate)
}

fn calls_return_while_their_stream_is_held(comm: &Communicator) -> Result<()> {
    let stream = comm.device().new_stream()?;
    let mut staged = model::stage(comm, Step::every_form(3000))?;
    let gate = hold(&stream)?;
    staged.iter_mut().try_for_each(|staged| staged.issue(&comm.on(&stream)))?;
    let event = stream.record()?;
    assert!(!event.is_complete()?);
    drop(gate);
    event.synchronize()?;
    assert!(event.is_complete()?);
    staged.iter().try_for_each(Staged::verify)
}

fn a_held_stream_holds_back_no_other(comm: &Communicator) -> Result<()> {
    let (held, free) = (comm.device().new_stream()?, comm.device().new_stream()?);
    let twin = comm.split(0)?.on(&held);
    let mut staged = Staged::new(&twin, Step::new(Kind::AllReduce, 100))?;
    let gate = hold(&held)?;
    staged.issue(&twin)?;
    model::check(&comm.on(&free), [Step::new(Kind::AllGather, 100)])?;
    assert!(!held.record()?.is_complete()?);
    drop(gate);
    staged.verify()
}

/// Queues a delay, after which the result turns true.
pub fn delay_and_flag(stream: &Stream) -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    let raised = flag.clone();
    delay(stream, DELAY)?;
    // The stream's order is what is tested, so the flag orders nothing.
    stream.run(move || raised.store(true, Ordering::Relaxed)).map(|()| flag)
}

fn the_default_stream_can_be_replaced(comm: &Communicator) -> Result<()> {
    let (mut replaced, stream) = (comm.clone(), comm.device().new_stream()?);
    replaced.set_stream(&stream)?;
    assert!(*replaced.stream() == stream && *comm.stream() != stream);
    let mut staged = Staged::new(comm, Step::new(Kind::AllReduce, 50))?;
    let passed = delay_and_flag(&stream)?;
    staged.issue(&replaced)?;
    staged.verify()?;
    assert!(passed.load(Ordering::Relaxed), "the call overtook the work on its stream");
    Ok(())
}

fn a_high_priority_stream_carries_calls(comm: &Communicator) -> Result<()> {
    let urgent = comm.on(&comm.device().new_high_priority_stream()?);
    model::check(&urgent, [Step::new(Kind::AllReduce, 50)])
}

fn collectives_keep_their_order_across_streams(comm: &Communicator) -> Result<()> {
    let streams = [comm.device().new_stream()?, comm.device().new_stream()?, comm.stream().clone()];
    // Alike but for their values, so that calls which swap places give wrong sums.
    let mut staged = model::stage(comm, [Step::new(Kind::AllReduce, 2000); 6])?;
    delay(&streams[comm.rank() % 2], DELAY)?;
    for (staged, stream) in staged.iter_mut().zip(streams.iter().cycle()) {
        staged.issue(&comm.on(stream))?;
    }
    staged.iter().try_for_each(Staged::verify)
}

fn a_buffer_orders_its_uses_across_streams(comm: &Communicator) -> Result<()> {
    let (device, len) = (comm.device(), 10_000);
    let [filling, reducing, spoiling] =
        [device.new_stream()?, device.new_stream()?, device.new_stream()?];
    let (source, junk) = (device.upload(&ramp(comm.rank(), len))?, device.zeros::<i32>(len)?);
    let (mut input, mut output) = (device.zeros::<i32>(len)?, device.zeros::<i32>(len)?);
    delay(&filling, DELAY)?;
    filling.copy(&source, &mut input)?;
    comm.on(&reducing).all_reduce_into(&input, &mut output, Sum)?;
    spoiling.copy(&junk, &mut input)?;
    assert!(output.to_vec()? == ramp_sum(0..comm.world_size(), len));
    assert!(input.to_vec()? == vec![0; len]);
    Ok(())
}

fn an_event_orders_one_stream_after_another(comm: &Communicator) -> Result<()> {
    for second in [comm.device().new_stream()?, comm.stream().clone()] {
        let first = comm.device().new_stream()?;
        let passed = delay_and_flag(&first)?;
        second.wait(&first.record()?)?;
        second.run(move || assert!(passed.load(Ordering::Relaxed), "the wait was overtaken"))?;
        second.synchronize()?;
    }
    Ok(())
}

fn a_borrowed_stream_carries_calls_and_outlives_the_communicator(
    comm: &Communicator,
) -> Result<()> {
    let (device, len) = (comm.device(), 4097);
    let (owner, source) = (device.new_stream()?, device.upload(&ramp(comm.rank(), len))?);
    let (mut work, mut result) = (device.zeros::<i32>(len)?, device.zeros::<i32>(len)?);
    // SAFETY: `owner` is of this device, and is dropped last.
    let borrowed = unsafe { Stream::from_raw(device, owner.as_raw()) };
    let mut twin = comm.split(0)?;
    twin.set_stream(&borrowed)?;
    delay(&owner, DELAY)?;
    borrowed.copy(&source, &mut work)?;
    twin.all_reduce(&mut work, Sum)?;
    borrowed.copy(&work, &mut result)?;
    drop((twin, borrowed));
    assert!(result.to_vec()? == ramp_sum(0..comm.world_size(), len));
    owner.copy(&source, &mut result)?;
    assert!(result.to_vec()? == ramp(comm.rank(), len));
    Ok(())
}

fn a_grid_of_ranks_works_across_delayed_streams(comm: &Communicator) -> Result<()> {
    let (device, rank, len) = (comm.device(), comm.rank(), 60_000);
    let (row, column) = (comm.split(rank / 2)?, comm.split(rank % 2)?);
    let streams = [device.new_stream()?, device.new_stream()?, device.new_stream()?];
    let input = device.upload(&ramp(rank, len))?;
    let (mut shard, mut output) = (device.zeros::<i32>(len / 2)?, device.zeros::<i32>(len)?);
    for (index, stream) in streams.iter().enumerate() {
        delay(stream, DELAY * ((rank + 2 * index) % 3) as u32)?;
    }
    row.on(&streams[0]).reduce_scatter(&input, &mut shard, Sum)?;
    column.on(&streams[1]).all_reduce(&mut shard, Sum)?;
    row.on(&streams[2]).all_gather(&shard, &mut output)?;
    assert!(output.to_vec()? == ramp_sum(0..4, len));
    Ok(())
}

fn queued_work_keeps_its_dropped_buffer(comm: &Communicator) -> Result<()> {
    let (device, len) = (comm.device(), 20_000);
    let (stream, input) = (device.new_stream()?, device.upload(&ramp(comm.rank(), len))?);
    let (mut doomed, mut kept) = (device.zeros::<i32>(len)?, device.zeros::<i32>(len)?);
    delay(&stream, 2 * DELAY)?;
    comm.on(&stream).all_reduce_into(&input, &mut doomed, Sum)?;
    stream.copy(&doomed, &mut kept)?;
    drop((stream, input, doomed));
    let fresh = [device.upload(&vec![-7; len])?, device.upload(&vec![-7; len])?];
    assert!(kept.to_vec()? == ramp_sum(0..comm.world_size(), len));
    fresh.iter().try_for_each(|fresh| fresh.to_vec().map(|now| assert!(now == vec![-7; len])))
}

fn a_panic_in_a_queued_function_comes_back(comm: &Communicator) -> Result<()> {
    let stream = comm.device().new_stream()?;
    stream.run(|| panic!("on purpose"))?;
    expect_error(stream.synchronize(), ErrorKind::Panic, &["on purpose"]);
    model::check(&comm.on(&stream), [Step::new(Kind::AllReduce, 3)])
}
