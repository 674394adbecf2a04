//! Leaves a front end's own lines out of messages. `ccl` knows a call by its line of Rust, which for a
//! call from C or Python is always one of the front end's.

use std::sync::OnceLock;

static HIDDEN: OnceLock<&'static str> = OnceLock::new();

/// Names the front end by the `file!()` of a file at the top of its sources.
pub fn hide(file: &'static str) {
    HIDDEN.get_or_init(|| file);
}

/// Gives `message` without the lines of the front end that has `file`.
pub fn without(file: &str, message: &str) -> String {
    let start = format!(" at {}", file.trim_end_matches(|letter| letter != '/'));
    let mut parts = message.split(&start);
    let first = parts.next();
    let lines = parts.map(|part| part.split_once(".rs:").map_or(part, |(_file, rest)| rest));
    first.into_iter().chain(lines.map(|rest| rest.trim_start_matches(char::is_numeric))).collect()
}

/// Gives a message that `ccl` prints by itself.
pub(crate) fn without_hidden(message: &str) -> String {
    HIDDEN.get().map_or_else(|| message.to_owned(), |file| without(file, message))
}
