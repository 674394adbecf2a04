//! Copies that advance a strip at a time beside other work, and ask for their cache lines ahead.
//!
//! A core fetches only so many lines at once, and by itself starts late on those that it writes.
//! Between cores that, and not the copying, is what takes the time.

use std::arch::asm;

use ccl_core::Span;

use super::streaming;
use crate::span::copy;

/// Four cache lines.
pub(super) const STRIP: usize = 256;
/// How far ahead lines are asked for: about what a core can have under way.
const AHEAD: usize = 1024;

/// A copy that fills `to`.
#[derive(Clone, Copy)]
pub(crate) struct StripCopy {
    from: *const u8,
    to: Span,
    /// Whether its stores go past the caches, which saves reading the lines that they replace.
    streams: bool,
}

/// Memory that is this rank's to overwrite once it has been read, and what is to replace it.
///
/// Asking for a line as its writer moves it between the cores once, where reading and then writing
/// it takes two exchanges. So the algorithms answer in the lines that they have just read.
#[derive(Clone, Copy)]
pub(crate) struct Refill<'a> {
    pub destinations: &'a [*mut u8],
    /// How many bytes of each are read. Those that `next` does not replace are spoilt.
    pub read: usize,
    /// It is the output, or overlaps neither that nor the places. Each has room for it.
    pub next: Span,
}

/// Makes two transfers side by side, and the `refill` of what the first has read.
///
/// # Safety
///
/// Each may be made, and the `own` transfer touches nothing that the others write. The refill reads
/// what the first transfer does, or nothing.
#[inline(always)]
pub(super) unsafe fn copy_and_refill(first: StripCopy, refill: Refill, own: StripCopy) {
    // Lines that have been claimed need no fetching.
    let fetched = Span { ptr: first.from.cast_mut(), bytes: first.to.bytes - refill.read };
    // SAFETY: the caller's contract.
    let (first, own) = unsafe { (first.aligned(), own.aligned()) };
    // Nothing is refilled beyond the last whole strip, if there is more to read after that.
    let end = match first.to.bytes.is_multiple_of(STRIP) {
        true => first.to.bytes.max(own.to.bytes).max(refill.next.bytes),
        false => first.to.bytes,
    } / STRIP
        * STRIP;
    refill.prefetch_start();
    if !first.streams {
        prefetch_start(first.to, prefetch_write);
    }
    prefetch_start(fetched, prefetch_read);
    // SAFETY: the caller's contract. A strip is refilled only after the first transfer has read it.
    unsafe {
        for at in (0..end).step_by(STRIP) {
            prefetch_ahead(fetched, at, prefetch_read);
            first.copy_strip(at);
            refill.copy_strip(at);
            prefetch_ahead(Span { ptr: own.from.cast_mut(), ..own.to }, at, prefetch_read);
            own.copy_strip(at);
        }
        first.finish(end);
        refill.finish(end);
        own.finish(end);
    }
    if first.streams || own.streams {
        streaming::fence();
    }
}

impl StripCopy {
    pub const NONE: Self = Self { from: std::ptr::null(), to: Span::EMPTY, streams: false };

    /// As many bytes as `to` has are read at `from`: the same bytes, or none of them.
    #[inline]
    pub fn new(from: *const u8, to: Span) -> Self {
        if from == to.ptr { Self::NONE } else { Self { from, to, streams: false } }
    }

    /// The same, as one part of an output of so many `bytes`.
    #[inline]
    pub fn within(self, bytes: usize) -> Self {
        self.streaming(streaming::pays(bytes))
    }

    #[inline]
    pub(super) fn streaming(self, streams: bool) -> Self {
        Self { streams, ..self }
    }

    /// Makes it, where the memory may be in another core's cache or in none.
    ///
    /// # Safety
    ///
    /// As for [`copy`].
    #[inline(always)]
    pub unsafe fn run(self) {
        // SAFETY: the caller's contract.
        unsafe {
            if self.to.bytes < 4 << 10 {
                copy(self.from, self.to);
            } else {
                super::copy_and_refill(self, &Refill::NONE, Self::NONE);
            }
        }
    }

    /// If it streams, copies its ends now, and gives the whole strips of whole lines between them.
    #[inline(always)]
    unsafe fn aligned(self) -> Self {
        let Self { from, to, streams: true } = self else { return self };
        let start = to.ptr.align_offset(64).min(to.bytes);
        let end = start + (to.bytes - start) / STRIP * STRIP;
        for part in [0..start, end..to.bytes] {
            // SAFETY: the caller's contract.
            unsafe { copy(from.wrapping_add(part.start), to.part(part)) };
        }
        Self { from: from.wrapping_add(start), to: to.part(start..end), ..self }
    }

    /// Copies the strip at `at`, if there is a whole one.
    #[inline(always)]
    unsafe fn copy_strip(self, at: usize) {
        if at + STRIP > self.to.bytes {
            return;
        }
        // SAFETY: the caller's contract, for a strip within `to`, which is aligned if it streams.
        unsafe {
            if self.streams {
                streaming::copy(self.from.add(at), self.to.ptr.add(at));
            } else {
                prefetch_ahead(self.to, at, prefetch_write);
                self.to.ptr.add(at).copy_from_nonoverlapping(self.from.add(at), STRIP);
            }
        }
    }

    /// Copies what passing over the strips before `end` has not.
    #[inline(always)]
    unsafe fn finish(self, end: usize) {
        let done = end.min(self.to.bytes / STRIP * STRIP);
        // SAFETY: the caller's contract.
        unsafe { copy(self.from.wrapping_add(done), self.to.part(done..self.to.bytes)) };
    }
}

impl Refill<'_> {
    pub const NONE: Self = Self { destinations: &[], read: 0, next: Span::EMPTY };

    #[inline(always)]
    pub(super) fn prefetch_start(self) {
        for &ptr in self.destinations {
            prefetch_start(Span { ptr, bytes: self.read.max(self.next.bytes) }, prefetch_write);
        }
    }

    /// Replaces the strip at `at`, if there is a whole one to come.
    ///
    /// # Safety
    ///
    /// The places may be written and that strip of them has been read; `next` may be read.
    #[inline(always)]
    pub(super) unsafe fn copy_strip(self, at: usize) {
        let Self { destinations, read, next } = self;
        let is_whole = at + STRIP <= next.bytes;
        for &ptr in destinations {
            prefetch_ahead(Span { ptr, bytes: read.max(next.bytes) }, at, prefetch_write);
            if is_whole {
                // SAFETY: the caller's contract, for a strip within `next`.
                unsafe { ptr.add(at).copy_from_nonoverlapping(next.ptr.add(at), STRIP) };
            } else if at + STRIP <= read {
                // A line that was not written goes back to its next writer at half the speed.
                for line in (at..at + STRIP).step_by(64) {
                    // SAFETY: the caller's contract, for a strip that has been read.
                    unsafe { ptr.add(line).write_volatile(0) };
                }
            }
        }
        if is_whole {
            // Past its end mostly lies what comes after it.
            prefetch_read(next.ptr.wrapping_add(at + 2 * AHEAD));
        }
    }

    /// Replaces what passing over the strips before `end` has not.
    ///
    /// # Safety
    ///
    /// As for [`copy_strip`](Self::copy_strip), with all of the places read.
    #[inline(always)]
    pub(super) unsafe fn finish(self, end: usize) {
        for &ptr in self.destinations {
            // SAFETY: the caller's contract.
            unsafe { StripCopy::new(self.next.ptr, Span { ptr, ..self.next }).finish(end) };
        }
    }
}

/// Asks for the first strips of `memory`.
#[inline(always)]
fn prefetch_start(memory: Span, prefetch: impl Fn(*const u8)) {
    (0..memory.bytes.min(AHEAD))
        .step_by(STRIP)
        .for_each(|at| prefetch(memory.ptr.wrapping_add(at)));
}

/// Asks for a strip some way after `at`. What lies past the end may be in another core's use.
#[inline(always)]
pub(super) fn prefetch_ahead(memory: Span, at: usize, prefetch: impl Fn(*const u8)) {
    if at + AHEAD + STRIP <= memory.bytes {
        prefetch(memory.ptr.wrapping_add(at + AHEAD));
    }
}

macro_rules! prefetch {
    ($(#[$doc:meta])* $name:ident, $x86:literal, $arm:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub(super) fn $name(strip: *const u8) {
            // SAFETY: a prefetch changes nothing, and ignores a bad address.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!(
                    concat!($x86, " [{0}]"), concat!($x86, " [{0} + 64]"),
                    concat!($x86, " [{0} + 128]"), concat!($x86, " [{0} + 192]"),
                    in(reg) strip, options(nostack, preserves_flags, readonly),
                );
                #[cfg(target_arch = "aarch64")]
                asm!(
                    concat!($arm, ", [{0}]"), concat!($arm, ", [{0}, 64]"),
                    concat!($arm, ", [{0}, 128]"), concat!($arm, ", [{0}, 192]"),
                    in(reg) strip, options(nostack, preserves_flags, readonly),
                );
            }
        }
    };
}
prefetch!(
    /// Asks for a strip that will be written.
    prefetch_write, "prefetchw", "prfm pstl1keep"
);
prefetch!(
    /// Asks for a strip that will be read.
    prefetch_read, "prefetcht0", "prfm pldl1keep"
);
