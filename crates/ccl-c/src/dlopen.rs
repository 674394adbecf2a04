//! Answers a program that opens NCCL or RCCL with `dlopen` with this library instead.
//!
//! Preloading replaces only the symbols that a program links. One that opens the vendor's library
//! would get that library, whose calls to itself would then come here, with handles that are not
//! ours. So this library exports a `dlopen`, which is in effect just when its other symbols are: if
//! it is preloaded or linked. A soname would serve only one vendor, and no path.
//!
//! The loader searches the run path of whichever library its `dlopen` returns to. So ours jumps
//! there, and leaves the return address as it is, which takes assembly.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;

/// The loader's function, and the file to give it. It is returned in two registers.
#[repr(C)]
struct Target {
    file: *const c_char,
    dlopen: Dlopen,
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(file: *const c_char, flags: c_int) -> *mut c_void {
    // Each keeps `flags` on the stack during the call, and that also aligns the stack.
    #[cfg(target_arch = "x86_64")]
    naked_asm!("push rsi", "call {}", "pop rsi", "mov rdi, rax", "jmp rdx", sym choose);
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x1, x30, [sp, #-16]!",
        "bl {}",
        "mov x16, x1",
        "ldp x1, x30, [sp], #16",
        "br x16",
        sym choose
    );
}

/// Decides what a `dlopen` with these arguments opens.
unsafe extern "C" fn choose(file: *const c_char, flags: c_int) -> Target {
    let dlopen = next_dlopen();
    let unchanged = Target { file, dlopen };
    if file.is_null() {
        return unchanged;
    }
    // SAFETY: the caller passes a C string.
    let path = unsafe { CStr::from_ptr(file) }.to_bytes();
    if !is_vendor_library(path) {
        return unchanged;
    }
    // A library that is named by its path is loaded all the same. That is the copy which `ccl`
    // should use, and programs load it so that the loader finds it for the libraries that need it.
    // SAFETY: these are the caller's arguments.
    if path.contains(&b'/') && unsafe { dlopen(file, flags) }.is_null() {
        return unchanged;
    }
    Target { file: own_file().unwrap_or(file), dlopen }
}

/// Returns the `dlopen` that would be in effect without ours.
fn next_dlopen() -> Dlopen {
    // SAFETY: the name is a C string.
    let find = |scope| NonNull::new(unsafe { libc::dlsym(scope, c"dlopen".as_ptr()) });
    // If none comes after this library, the C library comes before it.
    let found = find(libc::RTLD_NEXT).or_else(|| find(libc::RTLD_DEFAULT));
    // SAFETY: this is the function's type.
    unsafe {
        std::mem::transmute::<NonNull<c_void>, Dlopen>(found.expect("the C library has dlopen"))
    }
}

/// Returns whether the file's name is NCCL's or RCCL's, with or without a version.
fn is_vendor_library(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let version = name.strip_prefix(b"libnccl.so").or_else(|| name.strip_prefix(b"librccl.so"));
    version.is_some_and(|it| it.iter().all(|&byte| byte == b'.' || byte.is_ascii_digit()))
}

/// Returns the name under which the loader knows this library.
fn own_file() -> Option<*const c_char> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: on success `dladdr` fills `info`, with a name that lives as long as the library.
    unsafe {
        (libc::dladdr(own_file as *const c_void, info.as_mut_ptr()) != 0)
            .then(|| info.assume_init().dli_fname)
    }
}
