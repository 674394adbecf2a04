//! Whether HIP has found the kernels of this copy of the library.
//!
//! A library registers its kernels while it is loaded. Before ROCm 6.4, HIP then looks up the name
//! that `/proc/self/maps` has for them, up to the first space, and opens that file.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::hip;

/// It orders nothing.
static ARE_LOADED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = register;

pub fn are_loaded() -> bool {
    ARE_LOADED.load(Ordering::Relaxed)
}

extern "C" fn register() {
    let can_reopen =
        || own_file().is_some_and(|name| fs::read(name).is_ok_and(|it| !it.is_empty()));
    ARE_LOADED.store(hip::device::version() >= 60_400_000 || can_reopen(), Ordering::Relaxed);
}

fn own_file() -> Option<String> {
    let (maps, own) = (fs::read_to_string("/proc/self/maps").ok()?, ON_LOAD as usize);
    maps.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&own).then(|| fields.nth(4).map(str::to_owned))?
    })
}
