//! The ranks of a communicator that a task has joined by itself are not the ranks of workers.

use std::sync::Arc;

use ccl::store::HashStore;
use ccl::{AnyTask, Backend, Communicator, Error, ErrorKind, Result, Task};
use ccl_tests::runner::{Case, Setting};
use ccl_tests::{case, expect_error};
use serde::{Deserialize, Serialize};

use super::{LONG_TIMEOUT, plain};

pub fn cases() -> Vec<Case> {
    vec![
        plain(case!(launcher an_outsider_is_not_taken_for_a_worker), &[2]),
        plain(case!(launcher a_task_may_name_a_worker_itself), &[2]),
    ]
}

pub static TASKS: &[&dyn AnyTask] = &[&ACCUSE, &MEET];

/// What rank 1 of another job does, whose rank 0 is worker 0.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Outsider {
    Leaves,
    NeverComes,
    HasNoValue,
    FailsItsLaunch,
}

static MEET: Task<Outsider, ()> =
    Task::new("meet", |comm, outsider| if comm.rank() == 0 { meet(outsider) } else { Ok(()) });
static ACCUSE: Task<(), ()> =
    Task::new("accuse", |_, ()| Err(Error::other("its logits are NaN").with_ranks([1])));

fn meet(outsider: Outsider) -> Result<()> {
    let store = Arc::new(HashStore::new());
    let join = |rank, timeout| {
        let builder = Communicator::builder().backend(Backend::cpu()).timeout(timeout);
        builder.connect_store(store.clone(), rank, 2)
    };
    let error = std::thread::scope(|scope| match outsider {
        Outsider::Leaves => {
            scope.spawn(|| join(1, LONG_TIMEOUT));
            join(0, LONG_TIMEOUT)?.barrier()
        }
        Outsider::NeverComes => join(0, LONG_TIMEOUT / 1000).map(drop),
        Outsider::HasNoValue => {
            scope.spawn(|| join(1, LONG_TIMEOUT)?.broadcast_value::<()>(None, 1));
            join(0, LONG_TIMEOUT)?.broadcast_value(None, 1)
        }
        Outsider::FailsItsLaunch => {
            let fail = |comm: &Communicator| match comm.rank() {
                1 => Err(Error::other("the disk is full")),
                _ => Ok(()),
            };
            ccl::launch().backend(Backend::cpu()).workers(2).threads(fail).map(drop)
        }
    });
    assert_eq!(error.as_ref().map_err(Error::ranks), Err(&[1][..]));
    error
}

fn an_outsider_is_not_taken_for_a_worker(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.session()?;
    for (outsider, kind) in [
        (Outsider::Leaves, ErrorKind::PeerLeft),
        (Outsider::NeverComes, ErrorKind::Timeout),
        (Outsider::HasNoValue, ErrorKind::InvalidArgument),
        (Outsider::FailsItsLaunch, ErrorKind::Other),
    ] {
        let called = session.call(&MEET, outsider)?.fetch_all();
        for outcome in [called, setting.run(setting.launch()?, &MEET, outsider)] {
            assert_eq!(expect_error(outcome, kind, &["rank 0: "]).rank(), None, "{outsider:?}");
        }
    }
    Ok(())
}

fn a_task_may_name_a_worker_itself(setting: &Setting) -> Result<()> {
    let called = setting.launch()?.session()?.worker(0)?.call(&ACCUSE, ())?.wait();
    assert_eq!(expect_error(called, ErrorKind::Other, &["NaN"]).ranks(), [1]);
    Ok(())
}
