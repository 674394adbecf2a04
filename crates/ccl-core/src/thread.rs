//! Starting threads.

use std::thread::{Builder, JoinHandle};

use crate::error::{Error, Result};

/// Starts a thread with this name, and returns an error where `std::thread::spawn` would panic.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let thread = Builder::new().name(name.to_owned()).spawn(work);
    thread.map_err(|error| Error::io("starting a thread", error))
}
