//! Surviving a dead worker: the controller hears of it at once, takes its state from a survivor,
//! and goes on with one worker fewer.
//!
//! `cargo run -p ccl-runtime --example dead_worker`

use ccl::{Backend, Kind, ReduceOp, Result, Task};

const STEPS: u64 = 6;

/// Makes the running total, of which every worker keeps a copy.
static START: Task<u64, u64> = Task::new("start", |_, total| Ok(total));

/// Adds the next hundred numbers, of which each worker sums its share.
static STEP: Task<u64, (), &mut u64> = Task::with_worker("step", |worker, (total, step)| {
    let (rank, workers) = (worker.rank(), worker.world().world_size());
    if (step, rank) == (3, 2) {
        std::process::exit(1);
    }
    let mut sum = [(step * 100..(step + 1) * 100).skip(rank).step_by(workers).sum::<u64>()];
    worker.world().all_reduce(&mut sum, ReduceOp::Sum)?;
    *total += sum[0];
    Ok(())
});

fn main() -> Result<()> {
    ccl::worker_main(&[&START, &STEP]);
    let launch = ccl::launch().backend(Backend::cpu()).kind(Kind::Process);
    let mut session = launch.clone().workers(3).session()?;
    let (mut total, mut step) = (session.call(&START, 0)?, 0);
    while step < STEPS {
        let Err(error) = session.call(&STEP, (&total, step)).and_then(|done| done.wait()) else {
            step += 1;
            continue;
        };
        println!("step {step}: {error}");
        let survivors: Vec<_> =
            session.ranks().filter(|rank| !error.ranks().contains(rank)).collect();
        let Some(&survivor) = survivors.first().filter(|_| survivors.len() < session.ranks().len())
        else {
            return Err(error);
        };
        let saved = total.fetch(survivor)?;
        session = launch.clone().workers(survivors.len()).session()?;
        total = session.call(&START, saved)?;
    }
    println!("the numbers below {} add up to {}", STEPS * 100, total.fetch(0)?);
    Ok(())
}
