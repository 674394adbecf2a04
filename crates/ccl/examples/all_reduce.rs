//! A first all-reduce: four threads sum a buffer, on the best backend that is built in and works.
//!
//! `cargo run -p ccl-runtime --example all_reduce`

use ccl::ReduceOp::Sum;

fn main() -> ccl::Result<()> {
    let sums = ccl::launch().workers(4).share_devices(true).threads(|comm| {
        let mut x = comm.device().upload(&[comm.rank() as f32, 1.0])?;
        comm.all_reduce(&mut x, Sum)?;
        x.to_vec()
    })?;
    for (rank, sum) in sums.iter().enumerate() {
        println!("rank {rank} has {sum:?}");
    }
    Ok(())
}
