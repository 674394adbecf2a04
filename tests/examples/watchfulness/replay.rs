//! The time of an all-reduce in a graph that an engine has captured and launches itself.

use std::time::Instant;

use ccl::ReduceOp::Sum;
use ccl::{Communicator, Element, Launch, Result};
use ccl_tests::engine::EngineStream;
use ccl_tests::meet;

use crate::summary;

/// The calls in a graph, as in a step of a model with 40 layers.
const CALLS: usize = 80;
/// The elements of a call, which has 16 KiB.
const LEN: usize = 4096;

/// Our own kernels take f32, and leave i32 to the vendor's library. Its graphs are launched one at a
/// time: ranks that share a context deadlock if one fills the launch queue.
pub fn measure(launch: Launch, rounds: usize) -> Result<()> {
    let report = |comm: &Communicator, whose, times| {
        let [median, worst] = summary(times);
        if comm.rank() == 0 {
            println!("replay: {median:.3} µs ({worst:.3}) for a call in {whose} kernel");
        }
    };
    let both = |comm: &Communicator| {
        report(comm, "our own", time::<f32>(comm, rounds, 10)?);
        report(comm, "the vendor's", time::<i32>(comm, rounds, 1)?);
        Ok(())
    };
    launch.threads(both).map(drop)
}

/// Gives the microseconds that a call took in each round of so many launches.
fn time<T: Element + Default>(
    comm: &Communicator,
    rounds: usize,
    launches: usize,
) -> Result<Vec<f64>> {
    let stream = EngineStream::new(comm)?;
    let (engine, x) = (stream.carry(comm), stream.tensor(&[T::default(); LEN])?);
    let step = || (0..CALLS).try_for_each(|_| engine.all_reduce(&mut x.view(), Sum));
    step().and_then(|()| meet(comm))?;
    let graph = stream.capture(step)?;
    meet(comm)?;
    let round = |_| {
        meet(comm)?;
        // This launch lines the ranks up.
        stream.launch(&graph).and_then(|()| stream.synchronize())?;
        let started = Instant::now();
        (0..launches).try_for_each(|_| stream.launch(&graph))?;
        stream.synchronize()?;
        Ok(started.elapsed().as_secs_f64() * 1e6 / (launches * CALLS) as f64)
    };
    let times = (0..rounds.max(1)).map(round).collect();
    meet(comm).map(|()| drop(graph)).and_then(|()| meet(comm)).and(times)
}
