//! The failures that a job has outlived with `--keep-going`, and what they come to in the end.

use ccl::{Error, ErrorKind, Result};
use ccl_core::Ranks;
use serde::{Deserialize, Serialize};

/// The failure of one rank, or of a whole node.
#[derive(Serialize, Deserialize)]
pub struct Casualty {
    /// It names the ranks, and may have an exit code.
    pub error: Error,
    /// Whether it failed only because another rank did.
    pub is_echo: bool,
    /// Its place among the failures of all nodes.
    pub order: i64,
}

/// Fails if there are `casualties` among the `whole`, such as `4 ranks`, with the first cause's code.
pub fn sum_up(casualties: &[Casualty], whole: &str) -> Result<()> {
    let Some(first) = casualties.iter().min_by_key(|it| (it.is_echo, it.order)) else {
        return Ok(());
    };
    let mut ranks: Vec<_> = casualties.iter().flat_map(|it| it.error.ranks()).copied().collect();
    ranks.sort_unstable();
    let (count, ranks, cause) = (ranks.len(), Ranks(&ranks), &first.error);
    let message = format!("{count} of {whole} failed ({ranks}); first, {cause}");
    Err(Error::new(ErrorKind::Exit, message).with_code(cause.code().unwrap_or(1)))
}
