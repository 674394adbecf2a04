//! Where a rank's tokens would go, worked out on the host.

use ccl_core::steps::BadId;
use ccl_core::{DType, Result};

use super::Moe;
use super::arguments::{Argument, IDS};
use crate::comm::Communicator;
use crate::device::AsBuffer;

/// How one rank's tokens spread over ranks and experts; see [`Moe::layout`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    tokens_per_rank: Vec<usize>,
    tokens_per_expert: Vec<usize>,
    /// The ranks of all tokens, one token after another.
    ranks: Vec<usize>,
    /// Where each token's ranks end, after a leading 0.
    ends: Vec<usize>,
}

impl Layout {
    /// Returns how many tokens go to each rank. A token goes once, however many of its experts are
    /// there.
    pub fn tokens_per_rank(&self) -> &[usize] {
        &self.tokens_per_rank
    }

    /// Returns how many tokens go to each expert.
    pub fn tokens_per_expert(&self) -> &[usize] {
        &self.tokens_per_expert
    }

    /// Returns, for each token, the ranks that it goes to, in ascending order.
    pub fn ranks_per_token(&self) -> impl ExactSizeIterator<Item = &[usize]> {
        self.ends.windows(2).map(|pair| &self.ranks[pair[0]..pair[1]])
    }
}

impl Moe {
    /// Waits for `ids`, and returns where their tokens would go. It involves no other rank, and
    /// [`dispatch`](Self::dispatch) does not need it.
    pub fn layout(&self, comm: &Communicator, ids: &(impl AsBuffer + ?Sized)) -> Result<Layout> {
        let ids = Argument::input("buffer of ids", ids.as_raw());
        self.read_ids(comm, ids).and_then(|ids| self.count(&ids)).map_err(|it| it.context("layout"))
    }

    fn read_ids(&self, comm: &Communicator, ids: Argument) -> Result<Vec<i64>> {
        self.require(comm)?;
        ids.tokens(self.top_k(), IDS)?;
        ids.buffer.require_device(comm.device(), "buffer of ids")?;
        if !ids.buffer.is_host_slice() {
            comm.stream().record()?.drain()?;
        }
        match ids.buffer.dtype() {
            DType::I32 => Ok(ids.buffer.download::<i32>()?.into_iter().map(i64::from).collect()),
            _ => ids.buffer.download(),
        }
    }

    fn count(&self, ids: &[i64]) -> Result<Layout> {
        let mut layout = Layout {
            tokens_per_rank: vec![0; self.shape.world as usize],
            tokens_per_expert: vec![0; self.placement.len()],
            ranks: Vec::new(),
            ends: vec![0],
        };
        for (token, ids) in ids.chunks(self.top_k()).enumerate() {
            let start = layout.ranks.len();
            for (slot, &id) in ids.iter().enumerate().filter(|&(_, &id)| id != -1) {
                let Some(&rank) = usize::try_from(id).ok().and_then(|id| self.placement.get(id))
                else {
                    return Err(BadId::new(token, id).error(self.shape.rank as usize));
                };
                layout.tokens_per_expert[id as usize] += usize::from(!ids[..slot].contains(&id));
                if !layout.ranks[start..].contains(&rank) {
                    layout.ranks.push(rank);
                    layout.tokens_per_rank[rank] += 1;
                }
            }
            layout.ranks[start..].sort_unstable();
            layout.ends.push(layout.ranks.len());
        }
        Ok(layout)
    }
}
