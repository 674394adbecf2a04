//! Collectives on serde values.

use ccl_core::{Error, Result, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Communicator;

/// A rank that has no value sends this in place of a length, so that all ranks fail alike.
const NO_VALUE: u64 = u64::MAX;

impl Communicator {
    /// Returns the value of `root` on every rank; the others may pass `None`. It blocks until done.
    /// A value may take 1 GiB when serialised, and nest 256 deep.
    #[track_caller]
    pub fn broadcast_value<T>(&self, value: Option<&T>, root: usize) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let encoded = match value {
            _ if self.rank() != root => Ok(Vec::new()),
            Some(value) => codec::encode(value),
            None => Err(Error::invalid("broadcast_value: the root must pass a value")),
        };
        let mut length = [length_word(&encoded)];
        self.broadcast(&mut length, root)?;
        let mut bytes = encoded?;
        bytes.resize(parse_length(length[0], root)?, 0);
        self.broadcast(&mut bytes, root)?;
        codec::decode(&bytes)
    }

    /// Returns all ranks' values on every rank, in rank order. It blocks until done, and has the
    /// limits of [`broadcast_value`](Self::broadcast_value).
    #[track_caller]
    pub fn all_gather_values<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let encoded = codec::encode(value);
        let mut lengths = vec![0; self.world_size()];
        self.all_gather(&[length_word(&encoded)], &mut lengths)?;
        let own = encoded?;
        let counts = lengths.iter().enumerate().map(|(rank, &length)| parse_length(length, rank));
        let counts = counts.collect::<Result<Vec<_>>>()?;
        let mut bytes = vec![0; counts.iter().sum()];
        self.all_gather_v(&own, &mut bytes, &counts)?;
        let mut end = 0;
        let decode = |(rank, count): (usize, &usize)| {
            end += count;
            let blame = |e: Error| e.context(format_args!("from rank {rank}")).with_ranks([rank]);
            codec::decode(&bytes[end - count..end]).map_err(blame)
        };
        counts.iter().enumerate().map(decode).collect()
    }
}

fn length_word(encoded: &Result<Vec<u8>>) -> u64 {
    encoded.as_ref().map_or(NO_VALUE, |bytes| bytes.len() as u64)
}

fn parse_length(length: u64, rank: usize) -> Result<usize> {
    if length == NO_VALUE {
        let message = format!("rank {rank} has no value that can be serialised");
        return Err(Error::invalid(message).with_ranks([rank]));
    }
    codec::check_length(length)
}
