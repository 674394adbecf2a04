//! The process itself: its identity, its environment and its exit.

use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{LazyLock, Once};

use crate::api::shared_object::{file_at, load};

/// Identifies this process among all ranks. It mixes the process id, which may repeat across
/// containers, with random keys, which repeat across forks.
pub(crate) static PROCESS_KEY: LazyLock<u64> =
    LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

/// Sets environment variables, which are the only way to configure the vendors' libraries. The
/// caller must keep other threads from calling this at the same time.
///
/// `setenv` may free what another thread's `getenv` is reading. So this makes a new environment,
/// which is never freed, and leaves the old one as it is.
///
/// The C library loads `environ` without an atomic, so this is safe on x86-64 and Arm, though not
/// by the letter of C.
pub(crate) fn set_variables(changes: &[(&str, &OsStr)]) {
    unsafe extern "C" {
        static mut environ: *mut *mut c_char;
    }
    let entry = |name: &OsStr, value: &OsStr| {
        CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()).ok()
    };
    let kept = std::env::vars_os().filter(|(name, _)| changes.iter().all(|new| name != new.0));
    let kept = kept.filter_map(|(name, value)| entry(&name, &value));
    let all = kept.chain(changes.iter().filter_map(|(name, value)| entry(name.as_ref(), value)));
    let list = Vec::from_iter(all.map(CString::into_raw).chain([null_mut()])).leak();
    // SAFETY: a reader gets the old list or the new, and we change and free neither. The release
    // puts the list's contents before its address.
    unsafe { AtomicPtr::from_ptr(&raw mut environ) }.store(list.as_mut_ptr(), Ordering::Release);
}

/// Makes `exit` call `handler` with the exit status, before the handlers that were registered
/// earlier.
pub(crate) fn on_exit(handler: extern "C" fn(c_int, *mut c_void)) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), data: *mut c_void) -> c_int;
    }
    // Unlike with `atexit`, the handler stays registered if its library is unloaded.
    static KEPT_LOADED: Once = Once::new();
    KEPT_LOADED.call_once(|| {
        if let Some(own) = file_at(handler as *mut c_void) {
            let _ = load(&own, libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    });
    // SAFETY: the handler stays loaded, and is given no data.
    unsafe { on_exit(handler, null_mut()) };
}

#[cfg(test)]
mod tests {
    use std::env::{var, vars_os};

    use super::*;

    #[test]
    fn variables_are_added_and_replaced_and_the_others_stay() {
        let before = Vec::from_iter(vars_os());
        set_variables(&[("CCL_TEST_A", "1".as_ref()), ("CCL_TEST_B", "x=y".as_ref())]);
        set_variables(&[("CCL_TEST_A", "2".as_ref())]);
        assert_eq!([var("CCL_TEST_A"), var("CCL_TEST_B")], [Ok("2".into()), Ok("x=y".into())]);
        assert!(vars_os().take(before.len()).eq(before));
    }
}
