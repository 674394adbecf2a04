//! A rank's part of a tensor, with its bytes.

use std::borrow::Cow;
use std::fmt;

use ccl::{Error, ErrorKind, Result};
use ccl_core::ensure;

use crate::selection::{element_count, too_large};
use crate::stored_type::StoredType;

/// A named, row-major, little-endian tensor. One from a file owns its bytes, unless it is mapped.
#[derive(Clone, PartialEq, Eq)]
pub struct Shard<'a> {
    name: String,
    dtype: StoredType,
    shape: Vec<usize>,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Shard<'a> {
    /// Makes a shard of your own bytes, which must be as many as the dtype and the shape need.
    pub fn new(
        name: impl Into<String>,
        dtype: StoredType,
        shape: &[usize],
        bytes: impl Into<Cow<'a, [u8]>>,
    ) -> Result<Self> {
        let (name, bytes) = (name.into(), bytes.into());
        check_length(dtype, shape, bytes.len()).map_err(|e| e.context(format!("tensor {name}")))?;
        Ok(Self { name, dtype, shape: shape.to_vec(), bytes })
    }

    /// Returns the tensor's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the type of the elements.
    pub fn dtype(&self) -> StoredType {
        self.dtype
    }

    /// Returns the shape of this part of the tensor.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Returns the elements' bytes, which need not be aligned.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns the same shard with bytes of its own.
    pub fn into_owned(self) -> Shard<'static> {
        let Self { name, dtype, shape, bytes } = self;
        Shard { name, dtype, shape, bytes: bytes.into_owned().into() }
    }
}

impl fmt::Debug for Shard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?} × {}", self.name, self.shape, self.dtype)
    }
}

/// Returns the fewest elements that fill whole bytes, and how many bytes they fill.
pub(crate) fn packing(dtype: StoredType) -> (usize, usize) {
    let elements = 8 >> dtype.bits().trailing_zeros().min(3);
    (elements, elements * dtype.bits() / 8)
}

pub(crate) fn byte_length(dtype: StoredType, shape: &[usize]) -> Result<usize> {
    let (count, (elements, bytes)) = (element_count(shape)?, packing(dtype));
    ensure!(count.is_multiple_of(elements), "{shape:?} × {dtype} does not fill whole bytes");
    (count / elements).checked_mul(bytes).ok_or_else(too_large)
}

/// Allocates room for a tensor. A file has chosen the size, so a failure is an error and not an
/// abort.
pub(crate) fn zeroed(len: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| Error::new(ErrorKind::OutOfMemory, format!("no memory for {len} bytes")))
}

pub(crate) fn check_length(dtype: StoredType, shape: &[usize], len: usize) -> Result<()> {
    let needed = byte_length(dtype, shape)?;
    ensure!(needed == len, "{shape:?} × {dtype} is {needed} bytes, not {len}");
    Ok(())
}
