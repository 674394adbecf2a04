//! The time of an all-reduce in a graph that an engine has captured and launches itself.

use std::time::Instant;

use ccl::ReduceOp::Sum;
use ccl::{Communicator, Launch, Result};
use ccl_tests::engine::EngineStream;
use ccl_tests::meet;

use crate::summary;

/// The calls in a graph, as in a step of a model with 40 layers.
const CALLS: usize = 80;
/// The elements of a call, which has 16 KiB.
const LEN: usize = 4096;
/// The launches of the graph in a round.
const LAUNCHES: usize = 10;

/// The calls are sums of f32, which go to our own kernel. The vendor's calls are not timed: between
/// ranks that share a GPU they cross loopback sockets.
pub fn measure(launch: Launch, rounds: usize) -> Result<()> {
    let [median, worst] = summary(launch.threads(|comm| time(comm, rounds))?.swap_remove(0));
    println!("replay: {median:.3} µs ({worst:.3}) for a call in our own kernel");
    Ok(())
}

/// Gives the microseconds that a call took in each round.
fn time(comm: &Communicator, rounds: usize) -> Result<Vec<f64>> {
    let stream = EngineStream::new(comm)?;
    let (engine, x) = (stream.carry(comm), stream.tensor(&[0f32; LEN])?);
    let step = || (0..CALLS).try_for_each(|_| engine.all_reduce(&mut x.view(), Sum));
    step().and_then(|()| meet(comm))?;
    let graph = stream.capture(step)?;
    meet(comm)?;
    let round = |_| {
        meet(comm)?;
        // This launch lines the ranks up.
        stream.launch(&graph).and_then(|()| stream.synchronize())?;
        let started = Instant::now();
        (0..LAUNCHES).try_for_each(|_| stream.launch(&graph))?;
        stream.synchronize()?;
        Ok(started.elapsed().as_secs_f64() * 1e6 / (LAUNCHES * CALLS) as f64)
    };
    let times = (0..rounds.max(1)).map(round).collect();
    meet(comm).map(|()| drop(graph)).and_then(|()| meet(comm)).and(times)
}
