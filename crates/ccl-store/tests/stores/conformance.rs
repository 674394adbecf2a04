//! One test of the `Store` contract, run on every store through two handles.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use ccl_core::ErrorKind;
use ccl_store::*;

use crate::{after, assert_fails, later};

#[test]
fn hash_store_conforms() {
    let store = HashStore::new();
    conforms(&store, &store);
}

#[test]
fn prefix_store_conforms_and_keeps_to_its_prefix() {
    let inner = Arc::new(HashStore::new());
    conforms(&PrefixStore::new(inner.clone(), "job"), &PrefixStore::new(inner.clone(), "job"));
    assert_eq!(inner.check(&["job/count"], later()), Ok(true));
    assert_eq!(inner.check(&["count"], later()), Ok(false));
}

#[test]
fn file_store_conforms() {
    let folder = tempfile::tempdir().unwrap();
    let open = || FileStore::open(folder.path().join("store")).unwrap();
    conforms(&open(), &open());
}

#[test]
fn tcp_store_conforms_with_the_servers_own_view() {
    for secret in [None, Some(Secret::generate().unwrap())] {
        let (server, addr) = crate::tcp::serve(secret.clone());
        let (remote, local) = (TcpStore::connect(&addr, secret.as_ref(), later()), server.store());
        let (remote, local): (&dyn Store, _) = (&remote.unwrap(), &*local);
        if secret.is_some() { conforms(remote, local) } else { conforms(local, remote) }
    }
}

fn conforms(a: &dyn Store, b: &dyn Store) {
    let (past, t) = (Instant::now(), later());
    for value in [vec![], vec![0, 255, 10], (0..8 << 20).map(|i| (i % 251) as u8).collect()] {
        a.set("ключ", &value, t).unwrap();
        assert!(b.get("ключ", t).unwrap() == value && a.get("ключ", t).unwrap() == value);
    }
    assert_fails(a.set("big", &vec![0; (8 << 20) + 1], t), "over the limit");
    assert_fails(a.set(&"k".repeat(8193), b"", t), "over the limit");
    assert_eq!([a.delete("ключ", t), b.delete("ключ", t)], [Ok(true), Ok(false)]);

    assert_eq!(a.compare_set("c", b"x", b"y", t).unwrap(), b"x");
    assert_eq!(b.check(&["c"], t), Ok(false));
    assert_eq!(a.compare_set("c", b"", b"one", t).unwrap(), b"one");
    assert_eq!(b.compare_set("c", b"", b"two", t).unwrap(), b"one");
    assert_eq!(b.compare_set("c", b"one", b"two", t).unwrap(), b"two");
    assert_fails(a.add("c", 1, t), "not a decimal integer");

    assert_eq!(a.wait(&["c", "absent"], after(20)).unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(a.get("absent", past).unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!((a.wait(&["c", "c"], past), a.wait(&[], past)), (Ok(()), Ok(())));
    assert_eq!(a.get("c", past).unwrap(), b"two");

    thread::scope(|scope| {
        let waiter = scope.spawn(|| a.wait(&["count", "done"], t));
        let adders = [a, b, a, b].map(|store| {
            scope.spawn(move || (0..50).map(|_| store.add("count", 1, t).unwrap()).sum::<i64>())
        });
        assert_eq!(adders.map(|adder| adder.join().unwrap()).iter().sum::<i64>(), 200 * 201 / 2);
        assert!(!waiter.is_finished());
        b.set("done", b"", t).unwrap();
        waiter.join().unwrap().unwrap();
        assert!(Instant::now() < t, "only the deadline woke the waiter");
    });
    assert_eq!(a.add("count", -203, t), Ok(-3));
    assert_eq!(b.get("count", t).unwrap(), b"-3");
}
