//! A rank's part of a tensor, with its bytes.

use std::borrow::Cow;
use std::fmt;

use ccl::{Error, Result};

use crate::Dtype;
use crate::selection::{element_count, too_large};

/// A named, row-major, little-endian tensor. It borrows from the mapped file if it lies there in
/// one piece.
#[derive(Clone, PartialEq, Eq)]
pub struct Shard<'a> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Shard<'a> {
    /// A shard of bytes of your own, which must be as many as the dtype and the shape need.
    pub fn new(
        name: impl Into<String>,
        dtype: Dtype,
        shape: &[usize],
        bytes: impl Into<Cow<'a, [u8]>>,
    ) -> Result<Self> {
        let (name, bytes) = (name.into(), bytes.into());
        check_length(dtype, shape, bytes.len()).map_err(|e| e.context(format!("tensor {name}")))?;
        Ok(Self { name, dtype, shape: shape.to_vec(), bytes })
    }

    /// The tensor's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The shape of this part.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its elements, which need not be aligned.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The same shard, independent of the file.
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

/// The fewest elements that fill whole bytes, and those bytes.
pub(crate) fn packing(dtype: Dtype) -> (usize, usize) {
    let elements = 8 >> dtype.bitsize().trailing_zeros().min(3);
    (elements, elements * dtype.bitsize() / 8)
}

pub(crate) fn byte_length(dtype: Dtype, shape: &[usize]) -> Result<usize> {
    let (count, (elements, bytes)) = (element_count(shape)?, packing(dtype));
    if !count.is_multiple_of(elements) {
        return Err(Error::invalid(format!("{shape:?} × {dtype} does not fill whole bytes")));
    }
    (count / elements).checked_mul(bytes).ok_or_else(too_large)
}

pub(crate) fn check_length(dtype: Dtype, shape: &[usize], len: usize) -> Result<()> {
    match byte_length(dtype, shape)? {
        needed if needed == len => Ok(()),
        needed => Err(Error::invalid(format!("{shape:?} × {dtype} is {needed} bytes, not {len}"))),
    }
}
