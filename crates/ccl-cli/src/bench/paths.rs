//! Which path of a GPU is measured, and what a comparison of the two suggests.

use std::collections::BTreeMap;

use ccl::{Communicator, Path, Result, Tuning};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Paths {
    /// What a program gets
    Auto,
    /// The kernels of ccl, wherever they apply
    Peer,
    /// NCCL or RCCL
    Vendor,
    /// Each in turn, and then a suggestion for CCL_PEER_LIMIT
    Both,
}

impl Paths {
    /// Returns the tuning of the first communicator.
    pub fn tuning(self) -> Tuning {
        match self {
            Self::Auto => Tuning::default(),
            Self::Vendor => Tuning::default().path(Path::Vendor),
            Self::Peer | Self::Both => Tuning::default().path(Path::Peer).peer_limit(usize::MAX),
        }
    }

    /// Makes a second communicator on the vendor's path, if the two paths are compared.
    pub fn vendor_comm(self, first: &Communicator) -> Result<Option<Communicator>> {
        let tuning = first.tuning().path(Path::Vendor);
        (self == Self::Both).then(|| first.tuned(tuning)).transpose()
    }
}

/// A record of whether the peer path was faster every time, for each size that both paths took.
#[derive(Default)]
pub struct Comparison(BTreeMap<usize, bool>);

impl Comparison {
    pub fn note(&mut self, bytes: usize, peer_seconds: f64, vendor_seconds: f64) {
        *self.0.entry(bytes).or_insert(true) &= peer_seconds < vendor_seconds;
    }

    /// Returns the advice for the user.
    pub fn advice(&self, share_a_gpu: bool) -> String {
        let won = self.0.iter().take_while(|(_, won)| **won).last().map(|(bytes, _)| *bytes);
        match won {
            _ if self.0.is_empty() => {
                "no row could take the peer path, so there is nothing to compare".into()
            }
            _ if share_a_gpu => "no limit is suggested: that takes a GPU for each rank".into(),
            None => "the vendor's path won at the smallest size: set CCL_PEER_LIMIT=0".into(),
            Some(bytes) => {
                format!("the peer path won up to {bytes} bytes: set CCL_PEER_LIMIT={bytes}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_the_last_size_before_the_first_loss() {
        let mut comparison = Comparison::default();
        assert!(comparison.advice(false).contains("nothing to compare"));
        for (bytes, peer) in [(4096, 1.0), (8, 1.0), (512, 1.0), (512, 3.0), (64, 1.0)] {
            comparison.note(bytes, peer, 2.0);
        }
        assert!(comparison.advice(false).ends_with("CCL_PEER_LIMIT=64"));
        assert!(!comparison.advice(true).contains("CCL_PEER_LIMIT"));
        comparison.note(8, 3.0, 2.0);
        assert!(comparison.advice(false).ends_with("CCL_PEER_LIMIT=0"));
    }
}
