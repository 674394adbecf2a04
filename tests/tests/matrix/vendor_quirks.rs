//! What the vendors' libraries do on hardware and in releases that the stand-in imitates.

use std::ffi::{CStr, c_char};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use ccl::ReduceOp::Sum;
use ccl::moe::Moe;
use ccl::store::HashStore;
use ccl::{
    AnyTask, Backend, Communicator, CommunicatorBuilder, Device, ErrorKind, Launch, Path, Result,
    Task, Tuning,
};
use ccl_tests::model::{Kind, Memory, Staged, Step};
use ccl_tests::runner::{Case, Session, Setting, Target};
use ccl_tests::{case, eventually, expect_error, meet_in_store, ramp, ramp_sum};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing_subscriber::util::SubscriberInitExt;

use crate::launcher::REDUCE;

pub static TASKS: &[&dyn AnyTask] = &[&TRY_PEER_PATH, &USE_EXPERTS, &CAPTURE_A_SUM];

pub fn cases() -> Vec<Case> {
    let threads = [
        case!(teardown_does_not_wait_for_the_call_of_another_thread),
        #[cfg(feature = "rccl")]
        case!(polling_an_event_does_not_ruin_a_later_capture_of_its_stream),
        case!(buffers_do_not_come_from_a_pool_that_fails)
            .env(&[("STAND_IN_FAULT", "hipMallocFromPoolAsync:error:after=20:code=2")]),
        case!(buffers_do_not_come_from_a_pool_that_reads_zeros)
            .env(&[("STAND_IN_POOL_READS_ZEROS", "1")]),
        case!(dropping_a_large_buffer_waits_for_no_stream),
        case!(launcher freed_memory_serves_buffers_of_other_sizes)
            .env(&[("STAND_IN_MEMORY_MIB", "100")]),
        case!(launcher the_variable_for_sharing_is_read_before_the_driver_starts)
            .env(&[("CCL_SHARE_DEVICES", "1"), NEEDS_QUEUES]),
        case!(launcher a_builder_that_shares_readies_the_driver_first).env(&[NEEDS_QUEUES]),
        case!(launcher a_launch_that_shares_readies_the_driver_first).env(&[NEEDS_QUEUES]),
        case!(launcher a_program_that_refuses_sharing_keeps_its_network)
            .env(&[("CCL_SHARE_DEVICES", "1")]),
        case!(launcher one_thread_drops_its_ranks_one_by_one),
        case!(launcher splitting_in_a_loop_frees_the_dropped_communicators),
        case!(launcher a_set_up_frees_nothing_while_a_call_is_pending),
    ];
    let processes = [
        case!(launcher experts_kernels_that_fail_their_self_test_are_not_used),
        case!(launcher a_wait_kernel_that_fails_its_self_test_is_not_used),
        case!(launcher pcie_gives_the_peer_path_to_two_ranks_only),
        case!(launcher one_ranks_doubt_about_a_link_keeps_all_off_the_peer_path),
        case!(launcher the_vendors_settings_turn_the_peer_path_off),
        case!(launcher ranks_that_share_a_gpu_need_no_link),
        case!(launcher rocm_6_finds_the_kernels_of_a_private_copy)
            .env(&[("STAND_IN_HIP_VERSION", "60342131"), ("STAND_IN_DEVICES", "1")]),
        case!(launcher release_2_26_is_given_no_traffic_class)
            .env(&[("STAND_IN_VERSION", "22606")]),
    ];
    let cases = threads.map(|case| case.sessions(&[Session::Thread])).into_iter();
    let cases = cases.chain(processes.map(|case| case.sessions(&[Session::Process])));
    cases.map(|case| case.targets(&[Target::RcclStandIn]).worlds(&[3])).collect()
}

const NEEDS_QUEUES: (&str, &str) = ("STAND_IN_LEAST_QUEUES", "16");
/// Less than the time after which `ccl` stops waiting for a teardown.
const PROMPTLY: Duration = Duration::from_secs(4);

/// Counts the launches of a kernel in this process.
fn launches(name: &CStr) -> usize {
    // SAFETY: that is its type, and it only reads the name.
    unsafe { function::<extern "C" fn(*const c_char) -> usize>("standInLaunches")(name.as_ptr()) }
}

fn stand_in() -> std::ffi::OsString {
    std::env::var_os("CCL_RCCL_LIBRARY").expect("the stand-in's path")
}

/// Gives a function that only the stand-in has.
///
/// # Safety
///
/// `F` is its type.
unsafe fn function<F: Copy>(name: &str) -> F {
    // SAFETY: the caller's promise, and the library is never unloaded.
    unsafe { *libloading::Library::new(stand_in()).expect("the stand-in").get(name).expect(name) }
}

/// Counts the communicators that the stand-in has not freed.
fn unfreed_communicators() -> usize {
    // SAFETY: that is its type.
    unsafe { function::<extern "C" fn() -> usize>("standInCommunicators")() }
}

/// Rank 0 leaves first, and is in an all-reduce when the last rank does.
fn teardown_does_not_wait_for_the_call_of_another_thread(comm: &Communicator) -> Result<()> {
    for closes in [false, true] {
        let (twin, mut x) = (comm.split(0)?, comm.device().upload(&[1])?);
        twin.set_timeout(2 * PROMPTLY);
        let leave = || {
            let started = Instant::now();
            closes.then_some(twin).map_or(Ok(()), Communicator::close)?;
            assert!(started.elapsed() < PROMPTLY, "leaving took {:?}", started.elapsed());
            Ok(())
        };
        if comm.rank() == 0 {
            leave().and_then(|()| comm.all_reduce(&mut x, Sum)).and(meet_in_store(comm))?;
        } else {
            meet_in_store(comm)
                .and_then(|()| leave())
                .and_then(|()| comm.all_reduce(&mut x, Sum))?;
        }
        assert_eq!(x.to_vec()?, [3]);
    }
    Ok(())
}

fn one_thread_drops_its_ranks_one_by_one(_: &Setting) -> Result<()> {
    let (store, builder) =
        (Arc::new(HashStore::new()), Communicator::builder().backend(Backend::named("rccl")?));
    let connect = |rank| builder.clone().connect_store(store.clone(), rank, 3);
    let comms = std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|rank| scope.spawn(move || connect(rank)));
        threads.map(|thread| thread.join().expect("no panic"))
    });
    let started = Instant::now();
    comms.into_iter().try_for_each(|comm| comm.map(drop))?;
    assert!(started.elapsed() < PROMPTLY, "dropping took {:?}", started.elapsed());
    assert_eq!(unfreed_communicators(), 0);
    Ok(())
}

fn splitting_in_a_loop_frees_the_dropped_communicators(setting: &Setting) -> Result<()> {
    let counts = setting.launch()?.threads(|comm| {
        for round in 0..10 {
            let part = comm.split(comm.rank() % (1 + round % 2))?;
            part.all_reduce(&mut [1], Sum)?;
            if round % 3 == 0 {
                comm.barrier()?;
                part.abort_handle().abort("it is not needed");
            }
            drop(part);
            comm.all_reduce(&mut [1], Sum)?;
        }
        Ok(unfreed_communicators())
    })?;
    // Each rank has the launch's and the last split, and a set-up may have missed a few more.
    assert!(counts.iter().all(|&count| count <= 3 * 4), "{counts:?} of 33 are left");
    Ok(())
}

fn a_set_up_frees_nothing_while_a_call_is_pending(setting: &Setting) -> Result<()> {
    let all = Barrier::new(3);
    let run = |comm: &Communicator| {
        let (mut x, side) = (comm.device().upload(&[comm.rank() as u32])?, comm.split(0)?);
        let side = side.on(&comm.device().new_stream()?);
        let exchange = |x: &mut ccl::Buffer<u32>, rank| match (comm.rank(), rank) {
            (0, 0) => side.recv(x, 1),
            (1, 1) => side.send(x, 0),
            _ => Ok(()),
        };
        // The first message blocks until both ranks have made it.
        exchange(&mut x, comm.rank())?;
        side.synchronize()?;
        drop(comm.split(0)?);
        exchange(&mut x, 0)?;
        all.wait();
        let started = Instant::now();
        let _next = comm.split(0)?;
        assert!(started.elapsed() < PROMPTLY, "the split took {:?}", started.elapsed());
        assert_eq!(unfreed_communicators(), 3 * 4);
        all.wait();
        exchange(&mut x, 1).and_then(|()| side.synchronize())
    };
    setting.launch()?.threads(run).map(drop)
}

fn release_2_26_is_given_no_traffic_class(setting: &Setting) -> Result<()> {
    assert_eq!(setting.run(setting.launch()?, &REDUCE, ())?, [81; 3]);
    Ok(())
}

#[cfg(feature = "rccl")]
fn polling_an_event_does_not_ruin_a_later_capture_of_its_stream(comm: &Communicator) -> Result<()> {
    use ccl_gpu::Vendor;
    use ccl_gpu::vendor::CaptureMode;

    let (hip, own) = (ccl_rccl::Hip::get()?, comm.device().new_stream()?);
    let (per_thread, before) = (std::ptr::without_provenance_mut(2), hip.current_context()?);
    for raw in [per_thread, own.as_raw()] {
        // SAFETY: a primary context is never released, and both streams outlive the loop.
        unsafe {
            hip.set_context(hip.primary_context(comm.device().ordinal() as i32)?)?;
            let event = ccl::Stream::from_raw(comm.device(), raw).record()?;
            hip.synchronize(ccl_core::RawStream(raw))?;
            hip.begin_capture(ccl_core::RawStream(raw), CaptureMode::RELAXED)?;
            let is_complete = std::thread::spawn(move || event.is_complete()).join();
            hip.destroy_graph(hip.end_capture(ccl_core::RawStream(raw))?)?;
            assert_eq!(is_complete.expect("no panic"), Ok(true));
            hip.set_context(before)?;
        }
    }
    Ok(())
}

fn buffers_keep_their_values(comm: &Communicator) -> Result<()> {
    for len in 1..30 {
        assert_eq!(comm.device().zeros::<i32>(len)?.to_vec()?, vec![0; len]);
        let mut x = comm.device().upload(&ramp(comm.rank(), len))?;
        comm.all_reduce(&mut x, Sum)?;
        assert_eq!(x.to_vec()?, ramp_sum(0..comm.world_size(), len));
    }
    Ok(())
}

fn buffers_do_not_come_from_a_pool_that_fails(comm: &Communicator) -> Result<()> {
    buffers_keep_their_values(comm)
}

fn buffers_do_not_come_from_a_pool_that_reads_zeros(comm: &Communicator) -> Result<()> {
    buffers_keep_their_values(comm)
}

/// The buffer is larger than what `ccl` keeps, so it goes back to the driver.
fn dropping_a_large_buffer_waits_for_no_stream(comm: &Communicator) -> Result<()> {
    let (device, held) = (comm.device().clone(), crate::streams::hold(comm.stream())?);
    let dropping =
        std::thread::spawn(move || (0..2).try_for_each(|_| device.zeros::<u8>(65 << 20).map(drop)));
    eventually("the buffers have been dropped", || dropping.is_finished());
    drop(held);
    dropping.join().expect("no panic")
}

fn freed_memory_serves_buffers_of_other_sizes(_: &Setting) -> Result<()> {
    let device = Backend::named("rccl")?.device(0)?;
    [50, 60, 90, 30].into_iter().try_for_each(|mib| device.zeros::<u8>(mib << 20).map(drop))?;
    expect_error(device.zeros::<u8>(101 << 20).map(drop), ErrorKind::OutOfMemory, &["on GPU 0"]);
    Ok(())
}

fn rocm_6_finds_the_kernels_of_a_private_copy(setting: &Setting) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let launch = setting.launch()?.share_devices(true).worker_env("TMPDIR", folder.path());
    assert_eq!(setting.run(launch, &REDUCE, ())?, [81; 3]);
    assert_eq!(folder.path().read_dir()?.count(), 0);
    Ok(())
}

fn connect_alone(builder: CommunicatorBuilder) -> Result<()> {
    builder.connect_store(Arc::new(HashStore::new()), 0, 1).map(drop)
}

/// The C library makes these calls.
fn the_variable_for_sharing_is_read_before_the_driver_starts(_: &Setting) -> Result<()> {
    let backend = Backend::named("rccl")?;
    connect_alone(Communicator::builder().local_rank(backend.current_ordinal()?).backend(backend))
}

/// The Python package makes these calls.
fn a_builder_that_shares_readies_the_driver_first(_: &Setting) -> Result<()> {
    connect_alone(Communicator::builder().share_devices(true).device(&Device::open("rocm")?))
}

fn a_launch_that_shares_readies_the_driver_first(_: &Setting) -> Result<()> {
    let (launch, backend) = (ccl::launch().share_devices(true), Backend::named("rccl")?);
    launch.workers(backend.device_count()? / 4).backend(backend).threads(|_| Ok(())).map(drop)
}

fn a_program_that_refuses_sharing_keeps_its_network(_: &Setting) -> Result<()> {
    let before = std::env::var_os("NCCL_IB_DISABLE");
    connect_alone(Communicator::builder().backend(Backend::named("rccl")?).share_devices(false))?;
    assert_eq!(std::env::var_os("NCCL_IB_DISABLE"), before);
    Ok(())
}

/// Runs `task` on workers that find the stand-in as hiprtc, so that they have kernels which compute
/// nothing.
fn with_kernels<A, R>(launch: Launch, task: &'static Task<A, R>, argument: A) -> Result<Vec<R>>
where
    A: Clone + Serialize + DeserializeOwned + Sync,
    R: DeserializeOwned + Send,
{
    let folder = tempfile::tempdir()?;
    std::os::unix::fs::symlink(stand_in(), folder.path().join("libhiprtc.so.7"))?;
    let names = ["LD_LIBRARY_PATH", "XDG_CACHE_HOME"];
    let launch = names.into_iter().fold(launch, |it, name| it.worker_env(name, folder.path()));
    launch.processes(task, argument)
}

/// Gives the reason for which a communicator with this tuning has no peer path.
static TRY_PEER_PATH: Task<Tuning, String> = Task::new("try the peer path", |comm, tuning| {
    let log = tempfile::NamedTempFile::new()?;
    let _logging = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen()?)).set_default();
    let tuned = comm.tuned(tuning).map(drop);
    meet_in_store(comm)?;
    tuned.map_or_else(|error| Ok(error.to_string()), |()| Ok(std::fs::read_to_string(log)?))
});

/// Where the rules allow the peer path, the stand-in gets as far as this.
const ALLOWED: &str = "the self-test's sums were wrong";

#[track_caller]
fn expect_reason(launch: Launch, path: Option<Path>, reason: &str) -> Result<()> {
    let tuning = Tuning::default().peer_limit(4096);
    let logs = with_kernels(launch, &TRY_PEER_PATH, path.map_or(tuning, |it| tuning.path(it)))?;
    assert!(logs.iter().all(|log| log.contains(reason)), "{reason:?} is not in all of {logs:?}");
    Ok(())
}

fn pcie_gives_the_peer_path_to_two_ranks_only(setting: &Setting) -> Result<()> {
    let on_pcie = setting.launch()?.worker_env("STAND_IN_PCIE", "1");
    expect_reason(on_pcie.clone(), None, "no NVLink or xGMI")?;
    expect_reason(on_pcie.clone().workers(2), None, ALLOWED)?;
    expect_reason(on_pcie, Some(Path::Peer), ALLOWED)
}

fn one_ranks_doubt_about_a_link_keeps_all_off_the_peer_path(setting: &Setting) -> Result<()> {
    let fault = "hipExtGetLinkTypeAndHopCount:error:rank=1";
    expect_reason(
        setting.launch()?.worker_env("STAND_IN_FAULT", fault),
        None,
        "on rank 1: no NVLink",
    )
}

fn the_vendors_settings_turn_the_peer_path_off(setting: &Setting) -> Result<()> {
    let (pair, file) = (setting.launch()?.workers(2), tempfile::NamedTempFile::new()?);
    let disabled = pair.clone().worker_env("NCCL_P2P_DISABLE", "1");
    expect_reason(disabled, Some(Path::Peer), "NCCL_P2P_DISABLE=1")?;
    std::fs::write(&file, "NCCL_P2P_LEVEL=NVL\n")?;
    let limited = pair.worker_env("NCCL_CONF_FILE", file.path());
    expect_reason(limited.clone().worker_env("STAND_IN_PCIE", "1"), None, "NCCL_P2P_LEVEL=NVL")?;
    expect_reason(limited, None, ALLOWED)
}

fn ranks_that_share_a_gpu_need_no_link(setting: &Setting) -> Result<()> {
    let launch = setting.launch()?.devices([0; 3]).share_devices(true);
    expect_reason(launch.worker_env("NCCL_P2P_DISABLE", "1"), None, ALLOWED)
}

/// Sends a token to an expert that returns it. Gives the sum, and how often a kernel has planned.
static USE_EXPERTS: Task<(), ([f32; 2], usize)> = Task::new("use experts", |comm, ()| {
    let (moe, mut sum) = (Moe::builder(3, 2, 1).dtype(ccl::DType::F32).build(comm)?, [0.0; 2]);
    let here = moe.dispatch(comm, &[1.0f32, 2.0], &[1], &[3.0f32])?;
    moe.combine(comm, &here.tokens(), here.handle(), &mut sum)?;
    Ok((sum, launches(c"plan")))
});

fn experts_kernels_that_fail_their_self_test_are_not_used(setting: &Setting) -> Result<()> {
    assert_eq!(with_kernels(setting.launch()?, &USE_EXPERTS, ())?, [([3.0, 6.0], 1); 3]);
    Ok(())
}

/// The calls are on the program's own memory, so a wait follows each. Gives the kernels' launches.
static CAPTURE_A_SUM: Task<(), [usize; 2]> = Task::new("capture a sum", |comm, ()| {
    let step = Step { memory: Memory::Foreign, ..Step::new(Kind::AllReduce, 64) };
    let (mut eager, mut captured) = (Staged::new(comm, step)?, Staged::new(comm, step)?);
    eager.issue(comm)?;
    comm.capture(|comm| captured.issue(comm))?.launch()?;
    comm.synchronize().and(eager.verify()).and(captured.verify())?;
    Ok([c"wait_for_semaphore", c"write_word"].map(launches))
});

fn a_wait_kernel_that_fails_its_self_test_is_not_used(setting: &Setting) -> Result<()> {
    assert_eq!(with_kernels(setting.launch()?, &CAPTURE_A_SUM, ())?, [[1, 1]; 3]);
    Ok(())
}
