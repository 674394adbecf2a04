//! hiprtc on NVRTC.

use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use ccl_gpu::Vendor;
use ccl_gpu::compiler::{Compiler, Rtc, nvrtcProgram, nvrtcResult};
use ccl_gpu::vendor::common::hipSuccess;
use ccl_nccl::Cuda;

const INTERNAL_ERROR: nvrtcResult = nvrtcResult(11);

macro_rules! forward {
    ($($hip:ident => $cuda:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $hip($($argument: $type),*) -> nvrtcResult {
            // SAFETY: the two functions have the same contract.
            NVRTC.as_ref().map_or(INTERNAL_ERROR, |api| unsafe { (api.$cuda)($($argument),*) })
        }
    )*};
}

forward! {
    hiprtcVersion => nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    hiprtcCreateProgram => nvrtcCreateProgram(
        program: *mut nvrtcProgram, source: *const c_char, name: *const c_char, count: c_int,
        headers: *const *const c_char, names: *const *const c_char
    );
    hiprtcDestroyProgram => nvrtcDestroyProgram(program: *mut nvrtcProgram);
    hiprtcGetProgramLogSize => nvrtcGetProgramLogSize(program: nvrtcProgram, size: *mut usize);
    hiprtcGetProgramLog => nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
    hiprtcGetCodeSize => nvrtcGetCUBINSize(program: nvrtcProgram, size: *mut usize);
    hiprtcGetCode => nvrtcGetCUBIN(program: nvrtcProgram, code: *mut c_char);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hiprtcGetErrorString(status: nvrtcResult) -> *const c_char {
    let Ok(api) = &*NVRTC else { return c"NVRTC cannot be loaded".as_ptr() };
    // SAFETY: it returns a static string for any status.
    unsafe { (api.nvrtcGetErrorString)(status) }
}

/// Targets the current device, as hiprtc does. The options must be ones that NVRTC knows.
#[unsafe(no_mangle)]
unsafe extern "C" fn hiprtcCompileProgram(
    program: nvrtcProgram,
    count: c_int,
    options: *const *const c_char,
) -> nvrtcResult {
    let (Ok(api), Some(target)) = (&*NVRTC, target()) else { return INTERNAL_ERROR };
    // SAFETY: the caller passes `count` options.
    let given = (0..count as usize).map(|index| unsafe { options.add(index).read() });
    let options: Vec<_> = given.chain([target.as_ptr()]).collect();
    // SAFETY: as for the caller, with one more string, which outlives the call.
    unsafe { (api.nvrtcCompileProgram)(program, count + 1, options.as_ptr()) }
}

static NVRTC: LazyLock<Result<Rtc, &str>> = LazyLock::new(|| {
    // Loading the compiler also loads its builtins.
    let object = Compiler::load(&Cuda::COMPILER).and_then(|_| Cuda::COMPILER.search.load(None));
    let object =
        object.inspect_err(|error| eprintln!("hip-over-cuda: {error}")).or(Err("NVRTC"))?;
    // SAFETY: the table follows nvrtc.h, and `object` is never unloaded.
    unsafe { Rtc::load(|symbol| object.symbol(symbol)) }
});

fn target() -> Option<CString> {
    let mut ordinal = 0;
    // SAFETY: it writes one integer.
    (unsafe { super::hipGetDevice(&mut ordinal) } == hipSuccess).then_some(())?;
    CString::new(Cuda::get().ok()?.target_option(ordinal).ok()??).ok()
}
