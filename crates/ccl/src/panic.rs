//! Turns a caught panic into an error.

use std::any::Any;

use ccl_core::{Error, ErrorKind};

pub(crate) fn panic_error(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Error::new(ErrorKind::Panic, format!("panicked: {text}"))
}
