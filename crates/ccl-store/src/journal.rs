//! The format of a store file: a header, then a record of each change.
//!
//! A record is the lengths of its key and value, as little-endian `u32`, and then their bytes.

use ccl_core::Result;

use crate::limits::{KEY, VALUE};
use crate::wire::take;

/// What every store file starts with. The format's version follows.
pub(crate) const MAGIC: &[u8] = b"ccl-store ";
pub(crate) const HEADER: &[u8] = b"ccl-store 1\n";
/// The length that stands in for a value's, to say that the key was deleted.
const DELETED: u32 = u32::MAX;

/// One change of one key.
#[derive(Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// The key that changed.
    pub key: &'a [u8],
    /// Its new value, or `None` if it was deleted.
    pub value: Option<&'a [u8]>,
}

impl<'a> Record<'a> {
    /// Appends the record to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend((self.key.len() as u32).to_le_bytes());
        out.extend(self.value.map_or(DELETED, |value| value.len() as u32).to_le_bytes());
        out.extend(self.key);
        out.extend(self.value.unwrap_or_default());
    }

    /// Takes a record from `input`, if a whole one is there.
    pub fn decode(input: &mut &'a [u8]) -> Result<Option<Self>> {
        let mut rest = *input;
        let [Some(key), Some(value)] = [(); 2].map(|()| take(&mut rest).map(u32::from_le_bytes))
        else {
            return Ok(None);
        };
        let (key, deleted) = (KEY.check(key)?, value == DELETED);
        let length = if deleted { 0 } else { VALUE.check(value)? };
        Ok(rest.split_off(..key + length).map(|bytes| {
            *input = rest;
            Self { key: &bytes[..key], value: (!deleted).then_some(&bytes[key..]) }
        }))
    }
}
