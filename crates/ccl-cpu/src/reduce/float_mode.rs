//! Keeps a host program's floating-point mode, such as flush-to-zero, out of our results.

use std::arch::asm;

/// A guard. While it lives, the thread rounds to nearest and keeps subnormal numbers.
pub(crate) struct Standard(Option<u64>);

impl Standard {
    #[inline]
    pub fn enter() -> Self {
        let mode = read();
        Self((mode & UNUSUAL != 0).then(|| {
            write(mode & !UNUSUAL);
            mode
        }))
    }
}

impl Drop for Standard {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = self.0 {
            write(mode);
        }
    }
}

/// The control bits for flush-to-zero, the rounding direction, and denormals-as-zero.
#[cfg(target_arch = "x86_64")]
pub(super) const UNUSUAL: u64 = 1 << 15 | 3 << 13 | 1 << 6;

#[cfg(target_arch = "x86_64")]
#[inline]
pub(super) fn read() -> u64 {
    let mut mode = 0u32;
    // SAFETY: it only stores the control register in `mode`.
    unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
    mode.into()
}

#[cfg(target_arch = "x86_64")]
pub(super) fn write(mode: u64) {
    // SAFETY: the mode is the standard one, or the one that the thread came with.
    unsafe { asm!("ldmxcsr [{}]", in(reg) &(mode as u32), options(nostack)) };
}

/// The control bits for flush-to-zero, the rounding direction, and the alternative handling of
/// subnormals.
#[cfg(target_arch = "aarch64")]
pub(super) const UNUSUAL: u64 = 1 << 24 | 3 << 22 | 3;

#[cfg(target_arch = "aarch64")]
#[inline]
pub(super) fn read() -> u64 {
    let mode;
    // SAFETY: it only reads the control register.
    unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
    mode
}

#[cfg(target_arch = "aarch64")]
pub(super) fn write(mode: u64) {
    // SAFETY: the mode is the standard one, or the one that the thread came with.
    unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
}
