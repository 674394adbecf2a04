//! The memory that a case runs on, with its dtype known only at run time.

use ccl::{AsBufferMut, Communicator, DType, Error, ErrorKind, RawBufferMut, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemoryKind {
    /// Buffers that ccl allocates on the device
    Buffer,
    /// Ordinary memory, from the program's allocator, aligned to a page
    Host,
    /// Buffers that are registered with the vendor's library
    Window,
}

pub struct Memory {
    /// The allocation, in words, which are aligned for every dtype.
    words: Box<dyn AsBufferMut>,
    /// How many words are skipped to reach a page boundary.
    skipped: usize,
    dtype: DType,
    len: usize,
}

/// Ordinary memory begins on a page, as that of other benchmarks does.
const PAGE: usize = 4096;

impl Memory {
    pub fn new(kind: MemoryKind, comm: &Communicator, dtype: DType, len: usize) -> Result<Self> {
        let count = (len * dtype.size()).div_ceil(size_of::<u64>());
        let mut skipped = 0;
        let words: Box<dyn AsBufferMut> = match kind {
            MemoryKind::Buffer => Box::new(comm.device().zeros::<u64>(count)?),
            MemoryKind::Window => Box::new(comm.window::<u64>(count)?),
            MemoryKind::Host => {
                let (mut words, count) = (Vec::new(), count + PAGE / size_of::<u64>());
                let refused = |error| Error::new(ErrorKind::OutOfMemory, format!("{error}"));
                words.try_reserve_exact(count).map_err(refused)?;
                words.resize(count, 0u64);
                skipped = words.as_ptr().align_offset(PAGE);
                Box::new(words)
            }
        };
        Ok(Self { words, skipped, dtype, len })
    }

    pub fn view(&mut self) -> Result<RawBufferMut<'_>> {
        let words = self.words.as_raw_mut().slice_mut(self.skipped..)?;
        words.reinterpret(self.dtype)?.slice_mut(..self.len)
    }
}
