//! How serde values travel between ranks: CBOR, which is self-describing.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, ErrorKind, Result};

/// The largest encoded value.
pub const MAX_BYTES: usize = 1 << 30;
/// The deepest nesting that is decoded.
pub const MAX_DEPTH: usize = 256;

/// Encodes `value`.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes)
        .map_err(|e| Error::invalid(format!("cannot serialise the value: {e}")))?;
    check_length(bytes.len() as u64)?;
    Ok(bytes)
}

/// Decodes what [`encode`] made.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    ciborium::de::from_reader_with_recursion_limit(bytes, MAX_DEPTH).map_err(|e| {
        let why = match e {
            ciborium::de::Error::Semantic(_, why) => why,
            ciborium::de::Error::RecursionLimitExceeded => {
                format!("it is nested more than {MAX_DEPTH} deep")
            }
            _ => "it is truncated or not CBOR".to_owned(),
        };
        let name = std::any::type_name::<T>();
        Error::new(ErrorKind::Protocol, format!("cannot read the value as {name}: {why}"))
    })
}

/// Checks the length of an encoded value, before memory is allocated for it.
pub fn check_length(bytes: u64) -> Result<usize> {
    usize::try_from(bytes).ok().filter(|&n| n <= MAX_BYTES).ok_or_else(|| {
        Error::invalid(format!(
            "a serialised value of {bytes} bytes is over the limit of 1 GiB; send it as a buffer"
        ))
    })
}
