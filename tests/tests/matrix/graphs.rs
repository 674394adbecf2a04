//! Graphs of our own: they replay what was captured, own what it uses, and are ordered like calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ccl::ReduceOp::Sum;
use ccl::{Communicator, Error, ErrorKind, Graph, Result, Stream};
use ccl_tests::model::{self, Kind, Staged, Step};
use ccl_tests::runner::{Case, Session, Setting, Target};
use ccl_tests::{case, delay, eventually, expect_error, meet, ramp, ramp_sum};

use crate::streams::{DELAY, delay_and_flag};

pub fn cases() -> Vec<Case> {
    let pairs = [
        case!(a_launch_is_ordered_against_its_buffers),
        case!(a_launch_is_ordered_against_calls_on_other_streams),
        case!(a_graph_outlives_its_buffers_and_communicator),
        case!(a_rank_leaves_with_its_last_graph),
        case!(a_failure_in_a_graph_fails_all_its_communicators),
        case!(a_graph_may_be_dropped_while_a_launch_is_queued),
        case!(a_capture_that_fails_or_panics_leaves_the_stream_usable),
        case!(a_second_handle_on_the_stream_joins_the_capture),
        case!(a_capture_whose_calls_went_elsewhere_is_refused),
        // Where thread ranks share a GPU, a copy to the host can hold up the peer's launch.
        case!(a_launch_and_another_threads_copies_take_turns).sessions(&[Session::Process]),
        case!(what_cannot_be_replayed_is_refused),
        case!(a_captured_barrier_blocks_its_launches_and_not_the_capture),
        case!(an_overlap_is_a_branch_of_a_graph),
        case!(a_capture_joins_a_leaked_overlap_and_keeps_its_extras),
        case!(a_buffer_that_a_graph_may_disturb_is_not_lent).targets(&[Target::Cpu]),
        case!(branches_of_a_graph_make_progress_together).cpu_only(ONE_AT_A_TIME),
        case!(launching_different_graphs_is_a_mismatch),
    ];
    let others = [
        case!(polling_an_earlier_event_spoils_no_capture).worlds(&[1]).sessions(ONE_HOST),
        case!(every_collective_can_be_captured).needs_queues(),
        case!(fifty_graphs_replay_in_any_order_between_eager_calls)
            .worlds(&[2, 4])
            .sessions(ONE_HOST),
        case!(a_launch_that_a_rank_never_joins_times_out_naming_it).worlds(&[3]).sessions(ONE_HOST),
    ];
    others.into_iter().chain(pairs.map(|case| case.worlds(&[2]))).collect()
}

const ONE_HOST: &[Session] = &[Session::Thread, Session::Process];
const ONE_AT_A_TIME: &str = "a vendor's communicator runs one thing at a time";
const LEN: usize = 3000;

/// Captures `work` from the stream of `comm`, while no rank has a kernel waiting.
pub fn capture(comm: &Communicator, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
    meet(comm)?;
    let graph = comm.stream().capture(work)?;
    meet(comm).map(|()| graph)
}

/// Drops `graphs` before any rank goes on to a call that would wait for this one.
pub fn retire<T>(comm: &Communicator, graphs: T) -> Result<()> {
    comm.synchronize()?;
    drop(graphs);
    meet(comm)
}

fn background(comm: &Communicator) -> Result<Communicator> {
    Ok(comm.on(&comm.device().new_stream()?))
}

fn every_collective_can_be_captured(comm: &Communicator) -> Result<()> {
    for (comm, count) in [(comm, 1000), (&background(comm)?, 0), (&background(comm)?, 5000)] {
        let steps =
            Step::every_form(count).map(|step| Step { root: comm.world_size() - 1, ..step });
        let mut staged = model::stage(comm, steps)?;
        let graph = capture(comm, || staged.iter_mut().try_for_each(|it| it.issue(comm)))?;
        staged.iter().try_for_each(Staged::verify_untouched)?;
        graph.launch()?;
        staged.iter().try_for_each(Staged::verify)?;
        retire(comm, graph)?;
    }
    Ok(())
}

fn fifty_graphs_replay_in_any_order_between_eager_calls(comm: &Communicator) -> Result<()> {
    let (device, world) = (comm.device(), comm.world_size());
    let mut graphs = Vec::new();
    meet(comm)?;
    for len in (0..50).map(|index| 1 + 7 * index * index) {
        let (input, mut output) = (device.zeros::<i32>(len)?, device.zeros::<i32>(len)?);
        let graph = comm.capture(|comm| comm.all_reduce_into(&input, &mut output, Sum))?;
        graphs.push((graph, input, output));
    }
    meet(comm)?;
    let (mut rng, mut order) = (model::rng(), Vec::from_iter((0..50).chain(0..50)));
    rng.shuffle(&mut order);
    order.truncate(Setting::current().calls(order.len()));
    for (round, index) in order.into_iter().enumerate() {
        let (graph, input, output) = &mut graphs[index];
        let mut eager = Staged::new(comm, Step::new(Kind::AllGather, rng.usize(1..200)))?;
        input.copy_from_slice(&ramp(round + comm.rank(), input.len()))?;
        graph.launch()?;
        eager.issue(comm)?;
        assert!(output.to_vec()? == ramp_sum(round..round + world, input.len()), "graph {index}");
        eager.verify()?;
    }
    retire(comm, graphs)
}

fn a_launch_is_ordered_against_its_buffers(comm: &Communicator) -> Result<()> {
    let device = comm.device();
    let [filling, launching, spoiling] =
        [device.new_stream()?, device.new_stream()?, device.new_stream()?];
    let (source, junk) = (device.upload(&ramp(comm.rank(), LEN))?, device.zeros::<i32>(LEN)?);
    let (mut input, mut output) = (device.zeros::<i32>(LEN)?, device.zeros::<i32>(LEN)?);
    let graph = capture(comm, || comm.all_reduce_into(&input, &mut output, Sum))?;
    for stream in [&launching, comm.stream()] {
        output.copy_from_slice(&[0; LEN])?;
        delay(&filling, DELAY)?;
        filling.copy(&source, &mut input)?;
        graph.launch_on(stream)?;
        spoiling.copy(&junk, &mut input)?;
        assert!(output.to_vec()? == ramp_sum(0..2, LEN));
        assert!(input.to_vec()? == [0; LEN]);
    }
    retire(comm, graph)
}

fn a_launch_is_ordered_against_calls_on_other_streams(comm: &Communicator) -> Result<()> {
    let others = [background(comm)?, background(comm)?];
    // Alike but for their values, so that calls which swap places give wrong sums.
    let mut staged = model::stage(comm, [Step::new(Kind::AllReduce, LEN); 3])?;
    let graph = capture(comm, || staged[1].issue(comm))?;
    delay(others[comm.rank()].stream(), DELAY)?;
    staged[0].issue(&others[0])?;
    graph.launch_on(others[1].stream())?;
    staged[2].issue(comm)?;
    staged.iter().try_for_each(Staged::verify)?;
    retire(comm, graph)
}

fn a_graph_outlives_its_buffers_and_communicator(comm: &Communicator) -> Result<()> {
    let (device, twin) = (comm.device(), comm.split(0)?);
    let input = device.upload(&ramp(comm.rank(), LEN))?;
    let (mut scratch, mut output) = (device.zeros::<i32>(LEN)?, device.zeros::<i32>(LEN)?);
    let graph = capture(comm, || {
        twin.all_reduce_into(&input, &mut scratch, Sum)?;
        twin.stream().copy(&scratch, &mut output)
    })?;
    graph.launch()?;
    drop((twin, input, scratch));
    output.copy_from_slice(&[0; LEN])?;
    let fresh = [device.upload(&[-7; LEN])?, device.upload(&[-7; LEN])?];
    graph.launch()?;
    assert!(output.to_vec()? == ramp_sum(0..2, LEN));
    fresh.iter().try_for_each(|fresh| fresh.to_vec().map(|now| assert!(now == [-7; LEN])))?;
    retire(comm, graph)
}

fn a_rank_leaves_with_its_last_graph(comm: &Communicator) -> Result<()> {
    let twin = comm.split(0)?;
    let graph = capture(comm, || twin.barrier())?;
    let twin = Some(twin).filter(|_| comm.rank() == 0);
    graph.launch()?;
    comm.stream().synchronize()?;
    twin.iter().for_each(|twin| assert!(twin.absent_ranks().is_empty()));
    meet(comm)?;
    drop(graph);
    if let Some(twin) = twin {
        eventually("rank 1 has left", || twin.absent_ranks() == [1]);
    }
    meet(comm)
}

fn a_failure_in_a_graph_fails_all_its_communicators(comm: &Communicator) -> Result<()> {
    let first = background(&comm.split(0)?)?;
    let (second, mut buffer) = (comm.split(0)?.on(first.stream()), comm.device().zeros::<i32>(8)?);
    let both = || first.all_reduce(&mut buffer, Sum).and(second.broadcast(&mut buffer, 0));
    let graph = capture(&first, both)?;
    meet(comm)?;
    if comm.rank() == 0 {
        graph.launch()?;
        first.abort_handle().abort("enough");
        expect_error(buffer.to_vec(), ErrorKind::Aborted, &["enough"]);
    }
    eventually("both have failed", || first.check().is_err() && second.check().is_err());
    retire(comm, graph)
}

fn a_graph_may_be_dropped_while_a_launch_is_queued(comm: &Communicator) -> Result<()> {
    let (twin, witness) = (background(&comm.split(0)?)?, Arc::new(()));
    let mut buffer = comm.device().upload(&ramp(comm.rank(), LEN))?;
    let graph = capture(&twin, || {
        twin.overlap(|side| side.all_reduce(&mut buffer, Sum))?.keep(witness.clone());
        Ok(())
    })?;
    let passed = delay_and_flag(twin.stream())?;
    graph.launch()?;
    drop((graph, twin));
    eventually("the graph is released", || Arc::strong_count(&witness) == 1);
    assert!(passed.load(Ordering::Relaxed), "the graph was released before its launch");
    assert!(buffer.to_vec()? == ramp_sum(0..2, LEN));
    meet(comm)
}

fn a_capture_that_fails_or_panics_leaves_the_stream_usable(comm: &Communicator) -> Result<()> {
    for comm in [comm, &background(comm)?] {
        let mut staged = Staged::new(comm, Step::new(Kind::AllReduce, LEN))?;
        let failed = capture(comm, || staged.issue(comm).and(Err(Error::other("on purpose"))));
        expect_error(failed, ErrorKind::Other, &["on purpose"]);
        let in_overlap = |side: &Communicator| staged.issue(side).map(|()| panic!("on purpose"));
        let panics = || capture(comm, || comm.overlap(in_overlap)?.join());
        assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
        meet(comm)?;
        staged.verify_untouched()?;
        comm.overlap(|side| staged.issue(side))?.join()?;
        staged.verify()?;
        comm.stream().synchronize()?;
    }
    Ok(())
}

fn a_second_handle_on_the_stream_joins_the_capture(comm: &Communicator) -> Result<()> {
    let (first, device) = (background(comm)?, comm.device());
    // SAFETY: `first` keeps the stream alive.
    let second = comm.on(&unsafe { Stream::from_raw(device, first.stream().as_raw()) });
    let (input, mut output) = (device.upload(&ramp(comm.rank(), LEN))?, device.zeros::<i32>(LEN)?);
    let graph = capture(&first, || {
        let elsewhere = std::thread::scope(|scope| scope.spawn(|| second.barrier()).join());
        expect_error(elsewhere.unwrap(), ErrorKind::InvalidArgument, &["another thread"]);
        second.overlap(|side| side.all_reduce_into(&input, &mut output, Sum))?.join()
    })?;
    delay(first.stream(), DELAY)?;
    graph.launch()?;
    assert!(output.to_vec()? == ramp_sum(0..2, LEN));
    retire(comm, graph)
}

fn a_capture_whose_calls_went_elsewhere_is_refused(comm: &Communicator) -> Result<()> {
    let outcome = comm.device().new_stream()?.capture(|| comm.barrier());
    expect_error(outcome, ErrorKind::InvalidArgument, &["no call went to the stream"]);
    meet(comm)
}

fn a_launch_and_another_threads_copies_take_turns(comm: &Communicator) -> Result<()> {
    let (device, len) = (comm.device(), 200_000);
    let (mut input, mut output) = (device.zeros::<i32>(len)?, device.zeros::<i32>(len)?);
    let graph = capture(comm, || comm.all_reduce_into(&input, &mut output, Sum))?;
    std::thread::scope(|scope| {
        let launches = scope.spawn(|| (0..20).try_for_each(|_| graph.launch()));
        for round in (0..100).take_while(|&round| round < 5 || !launches.is_finished()) {
            input.copy_from_slice(&vec![round; len])?;
            let sums = output.to_vec()?;
            assert!(sums.iter().all(|&sum| sum == sums[0]), "a launch and a copy interleaved");
        }
        launches.join().unwrap()
    })?;
    retire(comm, graph)
}

fn polling_an_earlier_event_spoils_no_capture(comm: &Communicator) -> Result<()> {
    let (device, stream) = (comm.device(), comm.device().new_stream()?);
    let (from, mut to, event) = (device.zeros::<u8>(1)?, device.zeros::<u8>(1)?, stream.record()?);
    std::thread::scope(|scope| {
        let mut capture = || stream.capture(|| stream.copy(&from, &mut to)).map(drop);
        let captures = scope.spawn(move || (0..2000).try_for_each(|_| capture()));
        while !captures.is_finished() {
            event.is_complete()?;
        }
        captures.join().unwrap()
    })
}

fn what_cannot_be_replayed_is_refused(comm: &Communicator) -> Result<()> {
    let (stream, other) = (comm.stream(), background(comm)?);
    let mut staged = model::stage(comm, [Step::new(Kind::AllReduce, 10); 2])?;
    let barrier = capture(comm, || comm.barrier())?;
    let refused =
        |result, phrase| drop(expect_error(result, ErrorKind::InvalidArgument, &[phrase]));
    let graph = capture(comm, || {
        refused(comm.all_reduce(&mut [1], Sum), "a host slice cannot be part of a graph");
        refused(stream.run(|| ()), "a host function");
        refused(stream.synchronize(), "a synchronisation");
        refused(stream.capture(|| Ok(())).map(drop), "another capture");
        refused(barrier.launch(), "a launch");
        refused(stream.span("none")?.end()?.duration().map(drop), "a captured span");
        refused(comm.overlap(|_| Ok(()))?.synchronize(), "can only be joined");
        let mixed = comm.batch(|batch| batch.barrier().and(batch.on(&other).barrier()));
        refused(mixed, "in one capture, or none");
        let elsewhere = std::thread::scope(|scope| scope.spawn(|| staged[0].issue(comm)).join());
        refused(elsewhere.unwrap(), "another thread is capturing");
        staged[1].issue(comm)
    })?;
    barrier.launch()?;
    graph.launch()?;
    staged[0].verify_untouched()?;
    staged[1].verify()?;
    retire(comm, [barrier, graph])
}

fn a_captured_barrier_blocks_its_launches_and_not_the_capture(comm: &Communicator) -> Result<()> {
    let (twin, mut graph) = (background(&comm.split(0)?)?, None);
    // The ranks capture in turn, so a barrier that blocked would never end.
    for turn in 0..2 {
        meet(comm)?;
        if turn == comm.rank() {
            graph = Some(twin.stream().capture(|| twin.barrier())?);
        }
    }
    meet(comm)?;
    let graph = graph.expect("each rank had a turn");
    if comm.rank() == 0 {
        graph.launch()?;
        std::thread::sleep(DELAY);
        assert!(!twin.stream().record()?.is_complete()?);
    }
    meet(comm)?;
    if comm.rank() == 1 {
        graph.launch()?;
    }
    twin.synchronize()?;
    retire(comm, graph)
}

fn an_overlap_is_a_branch_of_a_graph(comm: &Communicator) -> Result<()> {
    let (device, stream, len) = (comm.device(), comm.stream(), 100_000);
    let [source, work, early, late] = [(); 4].map(|()| device.zeros::<i32>(len));
    let (mut source, mut work, mut early, mut late) = (source?, work?, early?, late?);
    let mut unrelated = Staged::new(comm, Step::new(Kind::AllGather, 10))?;
    let graph = capture(comm, || {
        stream.copy(&source, &mut work)?;
        let pending = comm.overlap(|side| side.all_reduce(&mut work, Sum))?;
        // Before the join, it is the buffer and the communicator that order these.
        stream.copy(&work, &mut early)?;
        pending.join()?;
        let pending = comm.overlap(|side| side.all_reduce_into(&source, &mut late, Sum))?;
        unrelated.issue(comm).and(pending.join())
    })?;
    for round in 0..4 {
        source.copy_from_slice(&ramp(round + comm.rank(), len))?;
        graph.launch()?;
        let expected = ramp_sum(round..round + 2, len);
        assert!(early.to_vec()? == expected && late.to_vec()? == expected);
        unrelated.verify()?;
    }
    retire(comm, graph)
}

fn a_capture_joins_a_leaked_overlap_and_keeps_its_extras(comm: &Communicator) -> Result<()> {
    let mut staged = model::stage(comm, [Step::new(Kind::AllReduce, LEN); 2])?;
    let (witness, mut escaped) = (Arc::new(()), None);
    let graph = capture(comm, || {
        escaped.insert(comm.overlap(|side| staged[0].issue(side))?).keep(witness.clone());
        comm.overlap(|side| staged[1].issue(side)).map(std::mem::forget)
    })?;
    let late = Arc::new(());
    escaped.into_iter().for_each(|mut escaped| escaped.keep(late.clone()));
    graph.launch()?;
    assert_eq!(Arc::strong_count(&late), 2);
    staged.iter().try_for_each(Staged::verify)?;
    assert_eq!(Arc::strong_count(&witness), 2);
    retire(comm, graph)?;
    eventually("the extra is dropped", || Arc::strong_count(&witness) == 1);
    Ok(())
}

fn a_buffer_that_a_graph_may_disturb_is_not_lent(comm: &Communicator) -> Result<()> {
    let (mut input, mut output) = (comm.device().upload(&[1; 4])?, comm.device().zeros::<i32>(4)?);
    let graph = capture(comm, || comm.all_reduce_into(&input, &mut output, Sum))?;
    graph.launch()?;
    assert_eq!(input.as_slice()?, [1; 4]);
    expect_error(input.as_mut_slice(), ErrorKind::InvalidArgument, &["a graph", "copy_from_slice"]);
    expect_error(output.as_slice(), ErrorKind::InvalidArgument, &["a graph", "to_vec"]);
    drop(graph);
    assert_eq!((&*input.as_mut_slice()?, output.as_slice()?), (&[1; 4][..], &[2; 4][..]));
    Ok(())
}

fn branches_of_a_graph_make_progress_together(comm: &Communicator) -> Result<()> {
    // Too long for a send to finish before its receive begins.
    let (device, peer, len) = (comm.device(), 1 - comm.rank(), 1 << 20);
    let (mine, mut theirs) = (device.upload(&ramp(comm.rank(), len))?, device.zeros::<i32>(len)?);
    let graph = capture(comm, || {
        let sending = comm.overlap(|side| side.send(&mine, peer))?;
        comm.recv(&mut theirs, peer).and(sending.join())
    })?;
    graph.launch()?;
    assert!(theirs.to_vec()? == ramp(peer, len));
    Ok(())
}

fn launching_different_graphs_is_a_mismatch(comm: &Communicator) -> Result<()> {
    let twin = background(&comm.split(0)?)?;
    let mut buffers = [comm.device().zeros::<i32>(8)?, comm.device().zeros::<i32>(8)?];
    let graphs = buffers.each_mut().map(|it| capture(&twin, || twin.all_reduce(it, Sum)));
    let graphs = graphs.into_iter().collect::<Result<Vec<_>>>()?;
    let _ = graphs[comm.rank()].launch();
    eventually("the ranks have compared their calls", || twin.check().is_err());
    let error = expect_error(twin.synchronize(), ErrorKind::Mismatch, &["rank 0", "rank 1"]);
    assert_eq!(error.ranks(), [1]);
    retire(comm, graphs)
}

fn a_launch_that_a_rank_never_joins_times_out_naming_it(comm: &Communicator) -> Result<()> {
    let (twin, absent) = (background(&comm.split(0)?)?, 1);
    let mut buffer = comm.device().zeros::<f32>(4)?;
    let graph = capture(&twin, || twin.all_reduce(&mut buffer, Sum))?;
    graph.launch()?;
    meet(&twin)?;
    // Only rank 0 is impatient, so that a rank which is merely slow to be scheduled has time.
    if comm.rank() == 0 {
        twin.set_timeout(Duration::from_secs(1));
    }
    if comm.rank() != absent {
        graph.launch()?;
        let error = expect_error(buffer.to_vec(), ErrorKind::Timeout, &["rank 1"]);
        assert_eq!(error.ranks(), [absent]);
        assert_eq!(graph.launch(), Err(error));
    }
    retire(comm, graph)
}
