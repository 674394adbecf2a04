//! The line of source that made a call, for error messages and traces.

use std::fmt;
use std::panic::Location;

/// The line of Rust that made a call. A call from another language has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallSite(pub Option<&'static Location<'static>>);

impl CallSite {
    /// Returns the line that called the current function, as [`Location::caller`] does.
    #[inline]
    #[track_caller]
    pub fn caller() -> Self {
        Self(Some(Location::caller()))
    }

    /// Returns the file's name, which is empty if there is no site.
    pub fn file(self) -> &'static str {
        self.0.map_or("", Location::file)
    }

    /// Returns the line's number, which is 0 if there is no site.
    pub fn line(self) -> u32 {
        self.0.map_or(0, Location::line)
    }
}

impl From<&'static Location<'static>> for CallSite {
    #[inline]
    fn from(location: &'static Location<'static>) -> Self {
        Self(Some(location))
    }
}

/// Writes `src/model.rs:88`, or nothing.
impl fmt::Display for CallSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Ok(()), |site| write!(f, "{}:{}", site.file(), site.line()))
    }
}

/// Returns the words that follow a call in a message: ` at src/model.rs:88`, or none if `site` is empty.
pub fn at_site(site: impl fmt::Display) -> String {
    let site = site.to_string();
    if site.is_empty() { site } else { format!(" at {site}") }
}
