//! What a forked child does to CPU buffers stays in the child.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ccl::ReduceOp::Sum;
use ccl::{Backend, Buffer, Communicator, UniqueId};

/// This length is large enough for shared memory, and for peers to use a buffer where it lies.
const LEN: usize = 1 << 20;

/// Runs `work` in a child, and returns a function that waits for the child and checks that it has
/// passed.
fn fork(work: impl FnOnce()) -> Box<dyn FnOnce()> {
    // SAFETY: no other thread of this program is in `ccl`, and the child never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let has_failed = catch_unwind(AssertUnwindSafe(work)).is_err();
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(has_failed.into()) };
    }
    Box::new(move || {
        let mut status = 0;
        // SAFETY: the status outlives the call.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    })
}

fn filled(value: u32) -> Buffer<u32> {
    Backend::cpu().device(0).unwrap().upload(&vec![value; LEN]).unwrap()
}

#[track_caller]
fn assert_filled(buffer: &Buffer<u32>, value: u32) {
    assert_eq!(buffer.as_slice().unwrap().iter().find(|&&it| it != value), None);
}

/// This is the only test here, since a child would inherit the locks that another test holds.
#[test]
fn a_child_changes_none_of_its_parents_buffers() {
    let (mut written, mut dropped) = (filled(1), Some(filled(2)));
    fork(|| {
        assert_filled(&written, 1);
        written.as_mut_slice().unwrap().fill(3);
        dropped = None;
        let new = filled(4);
        fork(|| {
            assert_filled(&written, 3);
            written.as_mut_slice().unwrap().fill(5);
        })();
        assert_filled(&written, 3);
        assert_filled(&new, 4);
    })();
    assert_filled(&written, 1);
    assert_filled(&dropped.unwrap(), 2);
    assert_filled(&Backend::cpu().device(0).unwrap().zeros(2 * LEN).unwrap(), 0);

    // Children that are ranks must not offer each other the parent's pages.
    let id = UniqueId::new().unwrap();
    let ranks = [0, 1].map(|rank| {
        fork(|| {
            let builder = Communicator::builder().backend(Backend::cpu());
            let comm = builder.connect_id(&id, rank, 2).unwrap();
            written.as_mut_slice().unwrap().fill(10 + rank as u32);
            comm.all_reduce(&mut written, Sum).unwrap();
            assert_filled(&written, 21);
        })
    });
    ranks.into_iter().for_each(|wait| wait());
    assert_filled(&written, 1);
}
