//! A registered backend is found by its name, in this process and in its workers.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ccl::ReduceOp::Sum;
use ccl::{Backend, Device, ErrorKind, Kind, Launch, Result, Task};
use ccl_core::{Collectives, Rendezvous, Setup};

/// The CPU backend under another name. Unlike `Toy`, it works between processes.
struct Renamed(&'static str);

// SAFETY: its devices and communicators are all the CPU backend's, whatever its name is.
unsafe impl ccl_core::Backend for Renamed {
    fn name(&self) -> &str {
        self.0
    }

    fn device_count(&self) -> Result<usize> {
        Ok(1)
    }

    fn open(&self, ordinal: usize) -> Result<Arc<dyn ccl_core::Device>> {
        ccl_cpu::backend().open(ordinal)
    }

    fn connect(
        &self,
        device: &Arc<dyn ccl_core::Device>,
        setup: &Setup,
        rendezvous: &mut Rendezvous,
    ) -> Result<Arc<dyn Collectives>> {
        ccl_cpu::backend().connect(device, setup, rendezvous)
    }
}

static SUM: Task<(), (String, u32)> = Task::new("sum", |comm, ()| {
    let mut x = comm.device().upload(&[comm.rank() as u32 + 1])?;
    comm.all_reduce(&mut x, Sum)?;
    Ok((comm.device().backend().name().to_owned(), x.to_vec()?[0]))
});
static FROM_ENV: Task<(), String> =
    Task::new("from env", |_, ()| Ok(Backend::from_env()?.name().to_owned()));

fn register() -> Backend {
    static MINE: LazyLock<Arc<Renamed>> = LazyLock::new(|| Arc::new(Renamed("mine")));
    Backend::register(MINE.clone()).unwrap()
}

/// The entry of process workers.
#[test]
fn worker() {
    register();
    ccl::worker_main(&[&SUM, &FROM_ENV]);
}

fn launch(backend: Backend) -> Launch {
    let launch = ccl::launch().backend(backend).workers(2).timeout(Duration::from_secs(120));
    launch.worker_args(["--exact", "registry::worker"])
}

#[test]
fn a_registered_backend_is_found_by_its_name() -> Result<()> {
    register();
    assert_eq!(Backend::named(" Mine ")?.name(), "mine");
    assert_eq!(Device::open("mine:0")?.backend().name(), "mine");
    assert!(Backend::available().any(|backend| backend.name() == "mine"));
    assert!(Backend::compiled().all(|backend| backend.name() != "mine"));
    assert_ne!(Backend::auto().name(), "mine");
    assert!(Backend::named("yours").unwrap_err().to_string().contains("mine"));
    let error = Backend::with_library("mine", "libmine.so").unwrap_err();
    assert_eq!(error.to_string(), "the mine backend loads no library");
    let launch = launch(Backend::cpu()).worker_env("CCL_BACKEND", "MINE");
    assert_eq!(launch.processes(&FROM_ENV, ())?, ["mine"; 2]);
    Ok(())
}

#[test]
fn process_workers_and_sessions_use_a_registered_backend() -> Result<()> {
    let expected = vec![("mine".to_owned(), 3); 2];
    assert_eq!(launch(register()).processes(&SUM, ())?, expected);
    for kind in [Kind::Process, Kind::Socket] {
        let session = launch(register()).kind(kind).session()?;
        assert_eq!(session.call(&SUM, ())?.fetch_all()?, expected);
    }
    Ok(())
}

#[test]
fn a_backend_that_workers_cannot_find_is_refused_with_advice() -> Result<()> {
    let custom = Backend::custom(Arc::new(Renamed("custom")));
    let late = Backend::register(Arc::new(Renamed("late")))?;
    for (backend, kind) in [(custom, ErrorKind::Unsupported), (late, ErrorKind::InvalidArgument)] {
        let error = launch(backend).processes(&SUM, ()).unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.to_string().contains("Backend::register before worker_main"), "{error}");
    }
    Ok(())
}

#[test]
fn a_name_that_is_taken_or_could_not_be_typed_is_refused() {
    register();
    for name in ["mine", "cpu", "nccl", "cuda", "auto", "", "Upper", "a b", "a:0"] {
        let error = Backend::register(Arc::new(Renamed(name))).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        assert!(error.to_string().contains(&format!("{name:?}")), "{error}");
    }
}
