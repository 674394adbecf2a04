//! Times the start of process workers on the CPU, and measures their memory.
//!
//! `cargo run --release -p ccl-runtime --example startup` fails if 2 processes need over 50 ms.

use std::time::{Duration, SystemTime};

use ccl::{Backend, Error, ReduceOp, Result, Task};

const RUNS: usize = 11;
const TARGET: Duration = Duration::from_millis(50);

/// What a rank measured: from launch to first result, a second set-up alone, and its KiB of memory.
type Figures = (Duration, Duration, u64);

static MEASURE: Task<SystemTime, Figures> = Task::new("measure", |comm, launched| {
    let mut ranks = [1];
    comm.all_reduce(&mut ranks, ReduceOp::Sum)?;
    let first_result = launched.elapsed().map_err(Error::other)?;
    assert_eq!(ranks, [comm.world_size() as u32]);
    let memory = proportional_kib()?;
    comm.barrier()?;
    let (store, start) = (comm.store().clone(), std::time::Instant::now());
    let builder = ccl::Communicator::builder().device(comm.device()).name("again");
    let _again = builder.connect_store(store, comm.rank(), comm.world_size())?;
    Ok((first_result, start.elapsed(), memory))
});

fn main() -> Result<()> {
    ccl::worker_main(&[&MEASURE]);
    println!("medians of {RUNS} runs; times are the slowest rank's, memory is PSS");
    println!("ranks  launch to first result  set-up alone  memory a rank");
    let pair = row(2)?;
    row(8)?;
    row(64)?;
    if pair > TARGET {
        return Err(Error::other(format!("2 processes needed {pair:.1?}, over {TARGET:?}")));
    }
    Ok(())
}

/// Prints the figures for `ranks`, and returns the time to the first result.
fn row(ranks: usize) -> Result<Duration> {
    let launch = ccl::launch().backend(Backend::cpu()).workers(ranks);
    let run = |_| launch.clone().processes(&MEASURE, SystemTime::now());
    let runs = (0..RUNS).map(run).collect::<Result<Vec<_>>>()?;
    let first = median(&runs, |run| run.iter().map(|rank| rank.0).max().unwrap_or_default());
    let setup = median(&runs, |run| run.iter().map(|rank| rank.1).max().unwrap_or_default());
    let kib = median(&runs, |run| run.iter().map(|rank| rank.2).sum::<u64>() / ranks as u64);
    println!("{ranks:>5}  {first:>22.1?}  {setup:>12.1?}  {kib:>9} KiB");
    Ok(first)
}

fn median<T: Ord>(runs: &[Vec<Figures>], figure: impl Fn(&Vec<Figures>) -> T) -> T {
    let mut figures: Vec<_> = runs.iter().map(figure).collect();
    figures.sort();
    figures.swap_remove(figures.len() / 2)
}

/// Returns this process's memory, with each shared page divided among the processes that map it.
fn proportional_kib() -> Result<u64> {
    let text = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let kib = text.split_whitespace().skip_while(|&word| word != "Pss:").nth(1);
    kib.and_then(|kib| kib.parse().ok()).ok_or_else(|| Error::other("the kernel reports no PSS"))
}
