//! How a call is made and timed: on which memory, and directly or replayed from a graph.

use std::time::{Duration, Instant};

use ccl::{Communicator, ReduceOp, Result};
use serde::{Deserialize, Serialize};

use super::memory::MemoryKind;

const MIN_SAMPLES: usize = 5;
/// How many times a graph is launched in a sample.
const LAUNCHES: u32 = 4;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Method {
    /// How long to sample each case.
    pub seconds: f64,
    pub graph: bool,
    pub memory: MemoryKind,
    /// Whether a launch may be queued behind another.
    pub back_to_back: bool,
    /// The fewest direct calls in a sample.
    pub least_calls: u32,
}

impl Method {
    /// Makes `call` in the way that is timed.
    pub fn once(self, comm: &Communicator, call: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.graph { comm.stream().capture(call)?.launch() } else { call() }
    }

    /// Returns the median time of `call`. Every rank sees the same samples, and so takes equally
    /// many.
    pub fn time(self, comm: &Communicator, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
        let mut repeat = |calls: u32| (0..calls).try_for_each(|_| call());
        let mut directly = |calls| {
            sample(comm, calls, || {
                let start = Instant::now();
                repeat(calls).and_then(|()| comm.stream().synchronize()).map(|()| start.elapsed())
            })
        };
        let (calls, captured) = match directly(2)?.min(directly(2)?) {
            ..20e-6 => (100, 200),
            ..200e-6 => (10, 100),
            _ => (1, 5),
        };
        if !self.graph {
            return self.median(self.least_calls.max(calls), directly);
        }
        let (stream, graph) = (comm.stream(), comm.stream().capture(|| repeat(captured))?);
        let launches = if self.back_to_back { LAUNCHES } else { 1 };
        self.median(launches * captured, |calls| {
            sample(comm, calls, || {
                // The first launch brings the ranks into step, and hides the cost of the others.
                self.back_to_back.then(|| graph.launch()).transpose()?;
                let start = stream.record_timed()?;
                (0..launches).try_for_each(|_| graph.launch())?;
                stream.record_timed()?.elapsed_since(&start)
            })
        })
    }

    fn median(self, calls: u32, mut sample: impl FnMut(u32) -> Result<f64>) -> Result<f64> {
        let (mut samples, mut spent) = (Vec::new(), 0.0);
        while samples.len() < MIN_SAMPLES || spent < self.seconds {
            let sample = sample(calls)?;
            spent += sample * f64::from(calls);
            samples.push(sample);
        }
        samples.sort_by(f64::total_cmp);
        Ok(samples[samples.len() / 2])
    }
}

/// Returns the mean time of the back-to-back `calls` that `run` makes and times, on the slowest
/// rank.
fn sample(comm: &Communicator, calls: u32, run: impl FnOnce() -> Result<Duration>) -> Result<f64> {
    comm.barrier()?;
    let mut seconds = [run()?.as_secs_f64() / f64::from(calls)];
    comm.all_reduce(&mut seconds, ReduceOp::Max)?;
    Ok(seconds[0])
}
