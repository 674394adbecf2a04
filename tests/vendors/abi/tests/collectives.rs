//! The stand-in's communicators and injected faults, as `ccl-rccl` meets them.

use std::ffi::c_char;
use std::panic::Location;
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{env, thread};

use ccl_core::{Call, DType, Health, Op, OpKind, ReduceOp, Rendezvous, Result};
use ccl_core::{Setup, Signature, Span};
use ccl_store::HashStore;
use libtest_mimic::{Arguments, Trial};

const RANKS: usize = 3;
const CALLS: usize = 1000;
const DEADLINE: Duration = Duration::from_secs(120);

fn main() -> std::process::ExitCode {
    let library = ccl_stand_in::path().expect("the stand-in");
    let folder = tempfile::tempdir().expect("a folder");
    let lib = folder.path().join("lib");
    std::fs::create_dir(&lib).expect("a folder");
    std::os::unix::fs::symlink(&library, lib.join("libhiprtc.so.7")).expect("a link");
    // SAFETY: no other thread has started.
    unsafe {
        env::set_var("ROCM_PATH", folder.path());
        env::set_var("XDG_CACHE_HOME", folder.path());
        env::set_var("CCL_HIP_LIBRARY", &library);
        env::set_var("CCL_RCCL_LIBRARY", &library);
        env::set_var("STAND_IN_STRICT", "1");
        env::set_var("STAND_IN_FAULT", "ncclReduce:error:after=2:code=3, ncclBroadcast:async");
    }
    ccl_rccl::backend(None).prepare_sharing();
    let sums = |name: &str, share| {
        Trial::test(name, move || {
            let sum = (0..=u8::MAX).map(|i| i.wrapping_mul(3).wrapping_add(3)).collect();
            assert_eq!(run(OpKind::AllReduce, share, false), vec![Ok(sum); RANKS]);
            Ok(())
        })
    };
    let fails = |name: &str, kind, code| {
        Trial::test(name, move || {
            for error in run(kind, false, false).into_iter().map(Result::unwrap_err) {
                assert!(error.code() == Some(code) && error.to_string().contains("injected"));
            }
            Ok(())
        })
    };
    let trials = vec![
        sums("stand_in::ranks_on_their_own_devices_sum", false),
        sums("stand_in::private_copies_share_a_device", true),
        fails("stand_in::an_injected_error_is_returned", OpKind::Reduce, 3),
        fails("stand_in::an_asynchronous_error_drains_the_stream", OpKind::Broadcast, 6),
        Trial::test("stand_in::fences_enclose_only_the_barrier_of_the_inboxes", move || {
            // SAFETY: the library is loaded already, and the function has this type.
            let launches = unsafe {
                let library = libloading::Library::new(library)?;
                *library.get::<extern "C" fn(*const c_char) -> usize>("standInLaunches")?
            };
            for (slabs, fences) in [(false, 0), (true, 2 * CALLS * RANKS)] {
                assert!(run(OpKind::AllGather, false, slabs).iter().all(Result::is_ok));
                assert_eq!(launches(c"fence".as_ptr()), fences);
            }
            Ok(())
        }),
    ];
    // Loading a private copy changes the environment.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// Gives the start of each rank's output after the calls.
fn run(kind: OpKind, share: bool, slabs: bool) -> Vec<Result<Vec<u8>>> {
    let (backend, store) = (ccl_rccl::backend(None), Arc::new(HashStore::new()));
    let mut setup = Setup::default();
    setup.share_devices = share;
    let mut signature = Signature::new(kind, DType::U8);
    signature.count = 256;
    signature.reduce = matches!(kind, OpKind::AllReduce | OpKind::Reduce).then_some(ReduceOp::Sum);
    let connected = Barrier::new(RANKS);
    let rank = |rank: usize| {
        let (device, health) = (backend.open(if share { 0 } else { rank })?, Health::new(DEADLINE));
        let mut rendezvous = Rendezvous::new(store.clone(), health.clone(), rank, RANKS);
        let comm = backend.connect(&device, &setup, &mut rendezvous);
        connected.wait();
        let (comm, stream, done) = (comm?, device.create_stream()?, device.create_event()?);
        let buffer = |bytes| device.alloc(bytes).map(|memory| Span { ptr: memory.as_ptr(), bytes });
        let parts = if kind == OpKind::AllGather { RANKS } else { 1 };
        let mut op = Op::new(signature, buffer(256)?, buffer(parts * 256)?);
        op.slabs = slabs;
        let mut bytes: Vec<_> = (0..=u8::MAX).map(|i| i.wrapping_add(rank as u8)).collect();
        // SAFETY: the memory, stream and event are never freed, and `bytes` has the buffers' size.
        unsafe {
            device.upload(&bytes, op.input.ptr)?;
            for seq in 0..CALLS as u64 {
                comm.enqueue(&[Call::new(&*comm, stream, op, seq, Location::caller())])?;
            }
            device.record_event(done, stream)?;
            assert!(device.wait_event(done, DEADLINE)?, "the stream is stuck");
            device.download(op.output.part(0..256), bytes.as_mut_ptr())?;
        }
        health.check().map(|()| bytes)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..RANKS).map(|n| scope.spawn(move || rank(n))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
