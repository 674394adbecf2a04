//! A program that only reads its outputs is ended before it sees a failed call's.

use super::*;

pub(super) fn readers_end(
    setting: &Setting,
    forms: &[Form],
    fate: Fate,
    words: &[&str],
) -> Result<()> {
    for plot in forms.iter().map(|&form| Plot::Decode(form, fate)) {
        expect_ended(&play(setting, plot)?[0], plot, words);
    }
    Ok(())
}

/// Rank 0 reads each step's result. Rank 1 meets its fate once rank 0 has issued the fourth.
pub(super) fn decode(comm: &Communicator, form: Form, fate: Fate) -> Result<()> {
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

pub(super) fn a_reader_ends_when_its_peer_is_killed(setting: &Setting) -> Result<()> {
    readers_end(setting, &EAGER, Fate::Killed, &["rank 1 died"])
}

pub(super) fn a_reader_of_a_graph_ends_when_its_peer_is_killed(setting: &Setting) -> Result<()> {
    readers_end(setting, &GRAPHS, Fate::Killed, &["rank 1 died"])
}

pub(super) fn a_reader_ends_when_its_peer_aborts_and_sends_wrong_data(
    setting: &Setting,
) -> Result<()> {
    readers_end(setting, &[EAGER, GRAPHS].concat(), Fate::Aborts, &["rank 1", "the disk is full"])
}

pub(super) fn a_reader_ends_when_its_peer_is_late(setting: &Setting) -> Result<()> {
    readers_end(setting, &[EAGER[1], GRAPHS[0]], Fate::Late, &["rank 1 has not arrived"])
}

pub(super) fn a_reader_ends_when_the_vendor_ends_its_kernel(setting: &Setting) -> Result<()> {
    readers_end(setting, &[EAGER[1], GRAPHS[1]], Fate::Unharmed, &["injected"])
}

pub(super) fn drop_and_read(comm: &Communicator) -> Result<()> {
    let stream = EngineStream::new(comm)?;
    let layer = Layer::new(&comm.split(0)?, &stream, EAGER[1])?;
    issue_without_the_last(comm, || layer.run(&stream))?;
    drop(layer.comm);
    panic!("it has read {:?}", stream.read(&layer.x)?[0])
}

pub(super) fn a_reader_ends_though_it_has_dropped_the_communicator(
    setting: &Setting,
) -> Result<()> {
    expect_ended(&play(setting, Plot::Drop)?[0], Plot::Drop, &["rank 1 died"]);
    Ok(())
}

/// The call drains, and the program then waits for longer than a hold lasts.
pub(super) fn use_a_buffer(comm: &Communicator, takes_pointer: bool) -> Result<()> {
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

pub(super) fn a_reader_ends_if_it_takes_its_first_pointer_after_the_failure(
    setting: &Setting,
) -> Result<()> {
    let plot = Plot::Buffer { takes_pointer: true };
    expect_ended(&play(setting, plot)?[0], plot, &["rank 1 died"]);
    Ok(())
}

pub(super) fn a_program_that_uses_only_buffers_is_never_ended(setting: &Setting) -> Result<()> {
    all_but_the_last_succeed(setting, Plot::Buffer { takes_pointer: false })
}

/// The graph is captured while the program has only buffers. Rank 1's launch runs after its abort.
pub(super) fn read_an_old_graph(comm: &Communicator) -> Result<()> {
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

pub(super) fn a_reader_ends_though_its_graph_is_older_than_its_first_pointer(
    setting: &Setting,
) -> Result<()> {
    expect_ended(&play(setting, Plot::OldGraph)?[0], Plot::OldGraph, &["the disk is full"]);
    Ok(())
}

/// Rank 0's call is queued while it has only buffers. Rank 1 aborts, and sends wrong data.
pub(super) fn take_a_pointer_to_a_queued_call(comm: &Communicator) -> Result<()> {
    let (stream, mut x) = (EngineStream::new(comm)?, comm.device().upload(&[1i32; LEN])?);
    if comm.rank() == 1 {
        meet_in_store(comm)?;
        delay(stream.stream(), Duration::from_millis(700))?;
        stream.carry(comm).all_reduce(&mut x, Sum)?;
        comm.abort_handle().abort("the disk is full");
        return comm.synchronize();
    }
    stream.carry(comm).all_reduce(&mut x, Sum)?;
    let pointer = RawBuffer::as_ptr(&x.as_raw());
    meet_in_store(comm).and_then(|()| stream.synchronize())?;
    panic!("it may read at {pointer:?}")
}

pub(super) fn a_reader_ends_if_its_call_is_older_than_its_first_pointer(
    setting: &Setting,
) -> Result<()> {
    expect_ended(&play(setting, Plot::LatePointer)?[0], Plot::LatePointer, &["the disk is full"]);
    Ok(())
}

pub(super) fn drop_an_overlap(comm: &Communicator) -> Result<()> {
    let (mut x, mut overlap) = ([1i32; LEN], None);
    // SAFETY: the array outlives the overlap, and is not used before that is dropped.
    let mut raw =
        unsafe { RawBufferMut::new(comm.device(), x.as_mut_ptr().cast(), LEN, DType::I32) };
    issue_without_the_last(comm, || {
        comm.overlap(|side| side.all_reduce(&mut raw, Sum)).map(|it| overlap = Some(it))
    })?;
    drop(overlap);
    panic!("it has read {}", x[0])
}

pub(super) fn a_reader_ends_though_it_has_dropped_an_overlap(setting: &Setting) -> Result<()> {
    expect_ended(&play(setting, Plot::DropOverlap)?[0], Plot::DropOverlap, &["rank 1 died"]);
    Ok(())
}
