//! Measures the memory that each of 8 process workers holds on the CPU beyond its buffers, as calls
//! grow.
//!
//! `cargo run --release -p ccl-runtime --example footprint` fails if that reaches 16 MiB.

use ccl::{AsBufferMut, Backend, Communicator, Error, ReduceOp::Sum, Result, Task};

const RANKS: usize = 8;
const TARGET_MIB: f64 = 16.0;

/// Both tasks take the size of each of two buffers, and return the MiB that a worker holds beyond
/// them.
static ORDINARY: Task<usize, f64> =
    Task::new("ordinary", |comm, bytes| weigh(comm, [vec![1u8; bytes], vec![1u8; bytes]], "Rss:"));
/// The resident size would count the peers' buffers, which are mapped here too. The proportional
/// size divides each page among the processes that map it.
static OURS: Task<usize, f64> = Task::new("ours", |comm, bytes| {
    let mut buffers = [comm.device().zeros::<u8>(bytes)?, comm.device().zeros(bytes)?];
    buffers.iter_mut().try_for_each(|buffer| buffer.as_mut_slice().map(|all| all.fill(1)))?;
    weigh(comm, buffers, "Pss:")
});

fn main() -> Result<()> {
    ccl::worker_main(&[&ORDINARY, &OURS]);
    println!("MiB a rank beyond its buffers, after each kind of call among {RANKS} processes");
    println!("message  ordinary memory (largest RSS)  ccl's buffers (mean PSS)");
    let launch = || ccl::launch().backend(Backend::cpu()).workers(RANKS);
    for kib in [16, 1 << 10, 16 << 10, 256 << 10] {
        let ordinary = launch().processes(&ORDINARY, kib << 10)?.into_iter().fold(0.0, f64::max);
        let ours = launch().processes(&OURS, kib << 10)?.iter().sum::<f64>() / RANKS as f64;
        println!("{kib:>6}K  {ordinary:>29.1}  {ours:>24.1}");
        if ordinary.max(ours) >= TARGET_MIB {
            return Err(Error::other(format!("a rank holds {TARGET_MIB} MiB or more")));
        }
    }
    Ok(())
}

fn weigh(comm: &Communicator, mut buffers: [impl AsBufferMut; 2], field: &str) -> Result<f64> {
    let [input, output] = &mut buffers;
    let (rank, bytes) = (comm.rank(), input.as_raw().len());
    for root in 0..RANKS {
        comm.broadcast(output, root)?;
    }
    comm.all_reduce(output, Sum)?;
    comm.all_reduce_into(input, output, Sum)?;
    comm.reduce(output, Sum, 0)?;
    comm.all_gather_in_place(output)?;
    comm.reduce_scatter_in_place(output, Sum)?;
    comm.all_to_all(input, output)?;
    comm.all_to_all_in_place(output)?;
    for step in 1..RANKS {
        comm.batch(|batch| {
            batch.send(input, (rank + step) % RANKS)?;
            batch.recv(output, (rank + RANKS - step) % RANKS)
        })?;
    }
    comm.barrier()?;
    let text = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    comm.barrier()?;
    let kib = text.split_whitespace().skip_while(|&word| word != field).nth(1);
    let kib: f64 = kib.and_then(|kib| kib.parse().ok()).ok_or(Error::other("no such figure"))?;
    Ok((kib - (2 * bytes / 1024) as f64) / 1024.0)
}
