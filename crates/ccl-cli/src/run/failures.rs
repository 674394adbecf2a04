//! The failures that a job has outlived with `--keep-going`, and the final error that sums them up.

use ccl::{Error, ErrorKind, Result};
use ccl_core::Ranks;
use serde::{Deserialize, Serialize};

/// The failure of one rank, or of a whole node.
#[derive(Serialize, Deserialize)]
pub struct RankFailure {
    /// The error, which names the ranks and may have an exit code.
    pub error: Error,
    /// Whether the rank failed only because another rank did.
    pub is_secondary: bool,
    /// The position of this failure among the failures of all nodes.
    pub order: i64,
}

/// Fails with the first cause's exit code if there are `failures`. `whole` says among what, such as
/// `4 ranks`.
pub fn summarize(failures: &[RankFailure], whole: &str) -> Result<()> {
    let Some(first) = failures.iter().min_by_key(|it| (it.is_secondary, it.order)) else {
        return Ok(());
    };
    let mut ranks: Vec<_> = failures.iter().flat_map(|it| it.error.ranks()).copied().collect();
    ranks.sort_unstable();
    let (count, ranks, cause) = (ranks.len(), Ranks(&ranks), &first.error);
    let message = format!("{count} of {whole} failed ({ranks}); first, {cause}");
    Err(Error::new(ErrorKind::Exit, message).with_code(cause.code().unwrap_or(1)))
}
