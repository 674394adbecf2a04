//! A launch refuses a setting that it would otherwise ignore.

use ccl::store::Secret;
use ccl::{Backend, ErrorKind, Kind, Launch, Result, Task};

static NOTHING: Task<(), ()> = Task::new("nothing", |_, ()| Ok(()));

/// The entry of process workers.
#[test]
fn worker() {
    ccl::worker_main(&[&NOTHING]);
}

fn launch() -> Launch {
    ccl::launch().backend(Backend::cpu()).workers(2)
}

fn of_processes() -> Launch {
    launch().worker_args(["--exact", "worker"])
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, setting: &str) {
    let error = outcome.err().expect("the setting was ignored");
    assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    assert!(error.to_string().contains(setting), "{error}");
}

#[test]
fn a_kind_must_agree_with_how_the_workers_are_started() {
    for kind in [Kind::Process, Kind::Socket] {
        let name = format!("Kind::{kind:?}");
        assert_refused(launch().kind(kind).threads(|_| Ok(())), &name);
        assert_refused(launch().kind(kind).keep_going().threads(|_| Ok(())), &name);
    }
    for kind in [Kind::Thread, Kind::Socket] {
        let name = format!("Kind::{kind:?}");
        assert_refused(of_processes().kind(kind).processes(&NOTHING, ()), &name);
    }
    launch().kind(Kind::Thread).threads(|_| Ok(())).unwrap();
    of_processes().kind(Kind::Process).processes(&NOTHING, ()).unwrap();
}

#[test]
fn threads_have_no_arguments_or_environment_of_their_own() {
    let with_env = launch().worker_env("RAYON_NUM_THREADS", "1");
    for (launch, setting) in [(with_env, "worker_env"), (of_processes(), "worker_args")] {
        assert_refused(launch.clone().threads(|_| Ok(())), setting);
        assert_refused(launch.session(), setting);
    }
}

#[test]
fn a_secret_needs_nodes() {
    let secret = Secret::new("ours").unwrap();
    assert_refused(launch().secret(secret.clone()).threads(|_| Ok(())), "secret");
    assert_refused(of_processes().kind(Kind::Socket).secret(secret).session(), "secret");
}
