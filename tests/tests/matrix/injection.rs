//! The faults that programs inject in their own tests.

use std::time::{Duration, Instant};

use ccl::ReduceOp::Sum;
use ccl::{Communicator, Error, ErrorKind, Fault, Faults, Result, Task};
use ccl_tests::model::{self, Step};
use ccl_tests::runner::{Case, Session, Setting, Target};
use ccl_tests::{case, expect_error};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(injected_delays_change_no_result),
        case!(an_injected_error_strikes_its_call_and_is_survived),
        case!(an_injected_hang_is_a_timeout_that_names_the_rank),
        case!(a_graph_launch_is_struck_as_one_call),
        case!(a_seed_repeats_its_faults),
        case!(faults_that_cannot_be_are_refused),
        case!(launcher an_injected_death_is_survived),
    ];
    let on_gpus = case!(only_the_cpu_takes_faults).targets(Target::GPUS).worlds(&[1]);
    let on_cpu = cases.map(|case| case.targets(&[Target::Cpu]).worlds(&[3]));
    on_cpu.into_iter().chain([on_gpus]).collect()
}

pub static OUTLIVE: Task<Faults, Vec<usize>> = Task::new("outlive", |comm, faults| {
    let twin = comm.with_faults(&faults)?;
    let error = expect_error::<()>(Err(until_error(&twin).1), ErrorKind::PeerLost, &["0 died"]);
    assert_eq!(error.ranks(), [0]);
    let rest = twin.shrink()?;
    model::check(&rest, Step::every_form(5))?;
    Ok(rest.job_ranks().to_vec())
});

const BRIEFLY: Duration = Duration::from_millis(200);

/// How many sums succeed, and the error of the next.
fn until_error(comm: &Communicator) -> (usize, Error) {
    let sum = |count| comm.all_reduce(&mut [1], Sum).err().map(|error| (count, error));
    (0..10_000).find_map(sum).expect("a fault")
}

fn injected_delays_change_no_result(comm: &Communicator) -> Result<()> {
    let faults = Faults::seeded(model::rng().u64(..)).at(1, 0, Fault::Delay(BRIEFLY));
    let started = Instant::now();
    let twin = comm.with_faults(&faults.sometimes(0..3, 0.5, Fault::Jitter(BRIEFLY / 50)))?;
    twin.barrier()?;
    assert!(started.elapsed() >= BRIEFLY);
    model::check(&twin.on(&comm.device().new_stream()?), Step::every_form(5))?;
    let (mut ours, mut theirs) = ([1], [2]);
    twin.batch(|batch| {
        batch.all_reduce(&mut ours, Sum)?;
        batch.on(comm).all_reduce(&mut theirs, Sum)
    })?;
    assert_eq!([ours, theirs], [[3], [6]]);
    Ok(())
}

fn an_injected_error_strikes_its_call_and_is_survived(comm: &Communicator) -> Result<()> {
    let faults = Faults::seeded(0).at(2, 4, Fault::Error).at(2, 7, Fault::Error);
    let twin = comm.with_faults(&faults)?;
    let (count, error) = until_error(&twin);
    let kind = if comm.rank() == 2 { ErrorKind::Other } else { ErrorKind::PeerFailed };
    expect_error::<()>(Err(error), kind, &["injected at call 4 of rank 2"]);
    // The count goes on in the next communicator.
    let counts = [count, until_error(&twin.shrink()?).0];
    assert_eq!(comm.all_gather_values(&counts)?[2], [4, 2]);
    Ok(())
}

fn an_injected_hang_is_a_timeout_that_names_the_rank(comm: &Communicator) -> Result<()> {
    let twin = comm.with_faults(&Faults::seeded(0).at(1, 0, Fault::Hang))?;
    if comm.rank() == 0 {
        twin.set_timeout(BRIEFLY);
    }
    assert_eq!(expect_error(twin.barrier(), ErrorKind::Timeout, &["rank 1 has not"]).ranks(), [1]);
    // A rank that nobody waits for does not hang for ever either.
    let twin = comm.with_faults(&Faults::seeded(0).at(1, 0, Fault::Hang))?;
    twin.set_timeout(BRIEFLY / 4);
    comm.barrier()?;
    if comm.rank() == 1 {
        expect_error(twin.barrier(), ErrorKind::Timeout, &["Hang injected"]);
    }
    comm.barrier()
}

fn a_graph_launch_is_struck_as_one_call(comm: &Communicator) -> Result<()> {
    let twin = comm.with_faults(&Faults::seeded(0).at(2, 3, Fault::Error))?;
    let mut x = comm.device().upload(&[1])?;
    // The captured calls are numbers 0 and 1.
    let graph = twin.capture(|twin| (0..2).try_for_each(|_| twin.all_reduce(&mut x, Sum)))?;
    graph.launch()?;
    assert_eq!(x.to_vec()?, [9]);
    comm.barrier()?;
    let kind = if comm.rank() == 2 { ErrorKind::Other } else { ErrorKind::PeerFailed };
    expect_error(graph.launch(), kind, &["injected at call 3 of rank 2"]);
    Ok(())
}

fn a_seed_repeats_its_faults(comm: &Communicator) -> Result<()> {
    let first_fault = |seed| {
        let twin = comm.with_faults(&Faults::seeded(seed).sometimes([1], 0.05, Fault::Error))?;
        Ok(comm.all_gather_values(&until_error(&twin).0)?[1])
    };
    let calls = [1, 2, 3, 1, 2, 3].into_iter().map(first_fault).collect::<Result<Vec<_>>>()?;
    assert!(calls[..3] == calls[3..] && calls[..2] != calls[1..3], "{calls:?}");
    Ok(())
}

fn an_injected_death_is_survived(setting: &Setting) -> Result<()> {
    let (launch, faults) =
        (setting.launch()?.keep_going(), Faults::seeded(0).at(0, 3, Fault::Death));
    let mut outcomes = match setting.session {
        Session::Thread => launch.threads(|comm| OUTLIVE.run(comm, faults.clone()))?,
        _ => launch.processes(&OUTLIVE, faults)?,
    };
    expect_error(outcomes.remove(0), ErrorKind::PeerLost, &["Death injected at call 3"]);
    assert_eq!(outcomes, [Ok(vec![1, 2]), Ok(vec![1, 2])]);
    Ok(())
}

fn faults_that_cannot_be_are_refused(comm: &Communicator) -> Result<()> {
    let faults = || Faults::seeded(0);
    for (faults, words) in [
        (faults().at(3, 0, Fault::Error), "rank 3, but there are 3"),
        (faults().sometimes(0.., 0.5, Fault::Error), "rank 3, but there are 3"),
        (faults().sometimes([0], 5.0, Fault::Error), "5, not from 0 to 1"),
        (faults().sometimes([0], f64::NAN, Fault::Error), "NaN"),
    ] {
        expect_error(comm.with_faults(&faults), ErrorKind::InvalidArgument, &[words]);
    }
    Ok(())
}

fn only_the_cpu_takes_faults(comm: &Communicator) -> Result<()> {
    expect_error(comm.with_faults(&Faults::seeded(0)), ErrorKind::Unsupported, &["cpu backend"]);
    Ok(())
}
