//! The host time of a call through `ccl`, against that of the library's own call and an event record.
//!
//! Both go to one communicator of the library, with one stream and the same arguments. A round times
//! a short burst of each kind in a random order, and only times of one round are compared.

use std::sync::Barrier;
use std::time::Instant;

use ccl::ReduceOp::Sum;
use ccl::{AsBuffer, Communicator, DType, Error, Launch, RawBufferMut, Result};
use ccl_core::RawStream;
use ccl_gpu::{Vendor, nccl};

const BURST: usize = 8;
const LEN: usize = 256;

/// The second shows how far two measurements of one thing differ. The next two add what `ccl` needs
/// of the driver: an event for each call, and to know the thread's context and the stream's capture.
const KINDS: [&str; 7] = [
    "the bare call and an event record",
    "the same again",
    "the same with an event for each call",
    "that with the questions to the driver",
    "all_reduce on an engine's memory",
    "all_reduce on a Buffer",
    "all_reduce on an engine's memory, in our own kernel",
];

/// The microseconds that a call of each kind took.
type Round = [f64; KINDS.len()];

pub fn measure<V: Vendor>(launch: Launch, rounds: usize) -> Result<()> {
    let turns = Barrier::new(2);
    let rounds = launch.threads(|comm| time::<V>(comm, rounds.max(1), &turns))?.concat();
    for (kind, what) in KINDS.iter().enumerate() {
        let [time, ..] = estimates(rounds.iter().map(|round| round[kind]).collect());
        let [more, margin, mean] = estimates(rounds.iter().map(|it| it[kind] - it[0]).collect());
        print!("overhead: {time:5.2} µs for {what}");
        if kind > 0 {
            print!(": {more:+.2} ± {margin:.2}, {mean:+.2} on average");
        }
        println!();
    }
    Ok(())
}

/// The median, half of its 95% confidence interval, and the mean without a hundredth at each end.
fn estimates(mut samples: Vec<f64>) -> [f64; 3] {
    samples.sort_by(f64::total_cmp);
    let (count, middle) = (samples.len(), samples.len() / 2);
    let reach = count.isqrt().min(count - 1 - middle);
    let kept = &samples[count / 100..count - count / 100];
    let margin = (samples[middle + reach] - samples[middle - reach]) / 2.0;
    [samples[middle], margin, kept.iter().sum::<f64>() / kept.len() as f64]
}

/// The ranks are threads, which take turns so that neither waits for the other's locks in the
/// driver. Our own kernels take f32, and leave i32 to the library.
fn time<V: Vendor>(comm: &Communicator, rounds: usize, turns: &Barrier) -> Result<Vec<Round>> {
    let (device, stream, vendor) = (comm.device(), RawStream(comm.stream().as_raw()), V::get()?);
    let (foreign, mut buffer) = (device.zeros::<i32>(LEN)?, device.zeros::<i32>(LEN)?);
    let memory = foreign.as_raw().as_ptr().cast_mut();
    let (library, handle) =
        ccl_gpu::raw_comm::<V>(ccl::hidden::collectives(comm)).expect("it is of this vendor");
    // SAFETY: a primary context is never released. An engine's thread has it current too.
    unsafe { vendor.set_context(vendor.primary_context(device.ordinal() as _)?) }?;
    let events = (0..BURST).map(|_| vendor.create_event(false)).collect::<Result<Vec<_>>>()?;
    let bare = |event| {
        let (dtype, sum) = (nccl::ncclInt32, nccl::ncclSum);
        // SAFETY: the memory outlives the work, and both ranks make the same calls. So does the
        // handle, unless the communicator fails within a round, which takes a millisecond.
        match unsafe { (library.ncclAllReduce)(memory, memory, LEN, dtype, sum, handle, stream) } {
            // SAFETY: as above.
            nccl::ncclSuccess => unsafe { vendor.record_event(event, stream) },
            status => Err(Error::other(format!("the bare call returned {}", status.0))),
        }
    };
    // SAFETY: the memory outlives the work, all of which is on one stream.
    let [mut engines, mut floats] =
        [DType::I32, DType::F32].map(|it| unsafe { RawBufferMut::new(device, memory, LEN, it) });
    let mut call = |kind, nth: usize| match kind {
        0 | 1 => bare(events[0]),
        2 => bare(events[nth]),
        3 => {
            (0..3).try_for_each(|_| vendor.current_context().map(drop))?;
            // SAFETY: the stream is alive.
            unsafe { vendor.is_capturing(stream) }.and_then(|_| bare(events[nth]))
        }
        4 => comm.all_reduce(&mut engines, Sum),
        5 => comm.all_reduce(&mut buffer, Sum),
        _ => comm.all_reduce(&mut floats, Sum),
    };
    // Both ranks draw the same orders.
    let mut random = fastrand::Rng::with_seed(0);
    let mut bursts = || {
        comm.check()?;
        let (mut round, mut order) = (Round::default(), [0, 1, 2, 3, 4, 5, 6]);
        random.shuffle(&mut order);
        // The first calls after a wait are slow, whatever their kind.
        order.into_iter().try_for_each(|kind| call(kind, 0))?;
        for kind in order {
            let started = Instant::now();
            (0..BURST).try_for_each(|nth| call(kind, nth))?;
            round[kind] = started.elapsed().as_secs_f64() * 1e6 / BURST as f64;
        }
        Ok(round)
    };
    // Rank 0 queues its calls while rank 1 sleeps, and then the other way round.
    let round = |_| {
        let [first, second] = [0, 1].map(|rank| {
            let round: Option<Result<Round>> = (rank == comm.rank()).then(&mut bursts);
            turns.wait();
            round
        });
        let done = comm.stream().synchronize();
        turns.wait();
        done.and(first.or(second).expect("one of the turns was its own"))
    };
    // A rank that fails keeps taking its turns, or the other would wait for ever.
    let rounds: Vec<_> = (0..rounds).map(round).collect();
    // SAFETY: they are not used again.
    events.into_iter().try_for_each(|event| unsafe { vendor.destroy_event(event) })?;
    rounds.into_iter().collect()
}
