//! Choosing a path, the workspace and windows, on GPUs with and without kernels.

use ccl::ReduceOp::Sum;
use ccl::{Communicator, DType, ErrorKind, OpKind, Path, Result, Task, Tuning};
use ccl_tests::model::{self, Kind, Step};
use ccl_tests::runner::{Case, Setting, Target};
use ccl_tests::{case, expect_error, ramp, ramp_sum};

pub fn cases() -> Vec<Case> {
    let on_gpus = [
        case!(the_vendors_path_can_be_forced),
        case!(the_limit_decides_the_path).needs_kernels(),
        case!(ranks_with_different_tunings_are_named),
        case!(an_all_to_all_in_place_may_be_larger_than_the_workspace),
    ];
    let others = [
        case!(without_a_compiler_the_vendor_serves_unless_kernels_are_demanded)
            .targets(&[Target::RcclStandIn]),
        case!(a_window_is_a_buffer_that_may_outlive_its_communicator),
        case!(launcher workers_and_their_splits_get_the_launchs_tuning),
    ];
    let cases = on_gpus.map(|case| case.targets(Target::GPUS)).into_iter().chain(others);
    cases.map(|case| case.worlds(&[3])).collect()
}

pub static TUNING: Task<(), Tuning> = Task::new("tuning", |comm, ()| Ok(comm.split(0)?.tuning()));

fn path_of_sum(comm: &Communicator, count: usize) -> Option<Path> {
    comm.path(OpKind::AllReduce, DType::F32, count)
}

fn the_vendors_path_can_be_forced(comm: &Communicator) -> Result<()> {
    let comm = comm.tuned(Tuning::default().path(Path::Vendor))?;
    assert_eq!(path_of_sum(&comm, 33), Some(Path::Vendor));
    model::check(&comm, Step::every_form(33))
}

fn the_limit_decides_the_path(comm: &Communicator) -> Result<()> {
    let is_nvidia = Setting::current().target == Target::Nccl;
    assert_eq!(path_of_sum(comm, 1) == Some(Path::Peer), is_nvidia);
    assert_eq!(path_of_sum(comm, 1 << 20), Some(Path::Vendor));
    let comm = comm.tuned(Tuning::default().peer_limit(4096))?;
    assert_eq!(
        [1024, 1025].map(|count| path_of_sum(&comm, count)),
        [Path::Peer, Path::Vendor].map(Some)
    );
    assert_eq!(comm.path(OpKind::AllReduce, DType::I32, 1), Some(Path::Vendor));
    model::check(&comm, [1024, 1025, 1024].map(|count| Step::new(Kind::AllReduce, count)))
}

fn ranks_with_different_tunings_are_named(comm: &Communicator) -> Result<()> {
    let tuned = comm.tuned(Tuning::default().peer_limit(if comm.rank() == 2 { 7 } else { 0 }));
    let error = expect_error(tuned, ErrorKind::Mismatch, &["peer limit 0", "peer limit 7"]);
    assert_eq!(error.ranks(), [2]);
    Ok(())
}

fn an_all_to_all_in_place_may_be_larger_than_the_workspace(comm: &Communicator) -> Result<()> {
    let small = comm.tuned(Tuning::default().workspace_limit(1 << 20))?;
    assert!(small.workspace_bytes() <= 1 << 20 && comm.workspace_bytes() > 1 << 20);
    let step = |in_place| Step { in_place, ..Step::new(Kind::AllToAll, 200_001) };
    model::check(&small, [true, comm.rank() == 1].map(step))
}

fn without_a_compiler_the_vendor_serves_unless_kernels_are_demanded(
    comm: &Communicator,
) -> Result<()> {
    let hopeful = comm.tuned(Tuning::default().peer_limit(1 << 20))?;
    assert_eq!(path_of_sum(&hopeful, 1), Some(Path::Vendor));
    model::check(&hopeful, [Step::new(Kind::AllReduce, 100)])?;
    for tuning in [Tuning::default().path(Path::Peer), Tuning::default().reproducible(true)] {
        // A rank may hear of a peer's failure before it meets its own.
        let error = comm.tuned(tuning).expect_err("the stand-in has no compiler").to_string();
        assert!(error.contains("kernels cannot be built") && error.contains("hiprtc"), "{error}");
    }
    Ok(())
}

fn a_window_is_a_buffer_that_may_outlive_its_communicator(comm: &Communicator) -> Result<()> {
    let (twin, rank) = (comm.split(0)?, comm.rank());
    expect_error(twin.window::<u8>(rank), ErrorKind::InvalidArgument, &["rank 1"]);
    assert!(twin.window::<u8>(0)?.is_empty());
    drop(twin.window::<u8>(1)?);
    let mut window = twin.window::<i32>(5000)?;
    assert_eq!(window.to_vec()?, [0; 5000]);
    window.copy_from_slice(&ramp(rank, 5000))?;
    twin.all_reduce(&mut window, Sum)?;
    twin.synchronize()?;
    drop(twin);
    assert_eq!(window.to_vec()?, ramp_sum(0..comm.world_size(), 5000));
    Ok(())
}

fn workers_and_their_splits_get_the_launchs_tuning(setting: &Setting) -> Result<()> {
    let tuning = Tuning::default().peer_limit(0).workspace_limit(2 << 20);
    assert_eq!(setting.run(setting.launch()?.tuning(tuning), &TUNING, ())?, [tuning; 3]);
    Ok(())
}
