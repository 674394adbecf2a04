//! When ranks compare their calls.

use std::fmt;
use std::str::FromStr;

use ccl_core::{Error, Result};

/// When a rank compares its calls with those of the other ranks. The CPU backend always compares
/// them before it writes, whatever is chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Checks {
    /// Calls are compared as each is queued, without waiting for the other ranks. Calls that do not
    /// match may write their outputs, but the program gets the error, or ends, before it can read
    /// them.
    #[default]
    Background,
    /// Each call is compared before it is queued, which waits until the other ranks have made it.
    /// If all ranks choose this, calls that do not match write nothing.
    Strict,
    /// Calls are never compared. Calls that do not match give wrong values or time out.
    Off,
}

impl Checks {
    pub(crate) const ALL: [(Self, &str); 3] =
        [(Self::Background, "background"), (Self::Strict, "strict"), (Self::Off, "off")];
}

/// Reads `background`, `strict` or `off`, in any letter case.
impl FromStr for Checks {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        let refuse = || Error::invalid(format!("{text:?} is not background, strict or off"));
        found.map(|&(checks, _)| checks).ok_or_else(refuse)
    }
}

impl fmt::Display for Checks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::ALL[*self as usize].1)
    }
}
