//! Checks the caller's buffers, and stages host slices in device memory.

use std::ops::RangeInclusive;

use ccl_core::steps::{Kind, MAX_TOP_K, OPERANDS, Shape, Step};
use ccl_core::{DType, Element, Result, Span, bail, ensure};
use itertools::Itertools;

use crate::comm::Communicator;
use crate::device::{
    Access, AsBuffer, Buffer, CapturedUses, RawBuffer, RawBufferMut, Stream, StreamMode, StreamWork,
};

pub(super) const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];
pub(super) const IDS: &[DType] = &[DType::I32, DType::I64];

pub(super) const MAX_EXPERTS: usize = 1 << 16;
pub(super) const MAX_HIDDEN: usize = 1 << 20;
/// The most tokens of one rank in one call.
pub(super) const MAX_TOKENS: usize = 1 << 24;

/// One of the caller's buffers.
#[derive(Clone, Copy)]
pub(super) struct Argument<'a> {
    name: &'static str,
    pub buffer: RawBuffer<'a>,
    writes: bool,
}

impl<'a> Argument<'a> {
    pub fn input(name: &'static str, buffer: RawBuffer<'a>) -> Self {
        Self { name, buffer, writes: false }
    }

    pub fn output(name: &'static str, buffer: RawBufferMut<'a>) -> Self {
        Self { name, buffer: buffer.0, writes: true }
    }

    /// Returns how many tokens the buffer holds, and checks that each has `width` values of one of
    /// `dtypes`.
    pub fn tokens(&self, width: usize, dtypes: &[DType]) -> Result<usize> {
        let Self { name, buffer, .. } = self;
        let tokens = buffer.len() / width;
        ensure!(tokens * width == buffer.len(), "the {name}, {buffer}, is not rows of {width}");
        self.require(tokens, width, dtypes)?;
        check_range("the number of tokens", tokens, 0..=MAX_TOKENS).map(|_| tokens)
    }

    /// Fails unless the buffer holds `rows` of `width` values of one of `dtypes`.
    pub fn require(&self, rows: usize, width: usize, dtypes: &[DType]) -> Result<()> {
        let Self { name, buffer, .. } = self;
        let fits = buffer.len() == rows * width && dtypes.contains(&buffer.dtype());
        ensure!(
            fits,
            "the {name} is {buffer}, not {rows} × {width} × {}",
            dtypes.iter().join(" or ")
        );
        Ok(())
    }
}

/// Arguments that have been checked, and staged where needed, for steps on one stream.
pub(super) struct CheckedArguments<'a, const N: usize> {
    arguments: [Argument<'a>; N],
    staged: [Option<Buffer<u8>>; N],
}

impl<'a, const N: usize> CheckedArguments<'a, N> {
    pub fn on(comm: &Communicator, arguments: [Argument<'a>; N]) -> Result<Self> {
        if arguments.iter().any(|it| it.buffer.is_host_slice()) {
            comm.admit_host_slice()?;
        }
        Self::new(comm.stream(), arguments)
    }

    pub fn new(stream: &Stream, arguments: [Argument<'a>; N]) -> Result<Self> {
        let (mode, mut staged) = (stream.mode()?, [const { None }; N]);
        if stream.device().raw().kernels().is_none() {
            stream.refuse_capture("work that the host does for a device without kernels")?;
        }
        for (index, &Argument { name, buffer, writes }) in arguments.iter().enumerate() {
            buffer.require_device(stream.device(), name)?;
            if !matches!(mode, StreamMode::Captured(_)) {
                let access = if writes { Access::Write } else { Access::Read };
                CapturedUses::refuse_conflict(&buffer, access)?;
            }
            let clashes =
                |it: &&Argument| (writes || it.writes) && it.buffer.span.overlaps(buffer.span);
            if let Some(other) = arguments[..index].iter().find(clashes) {
                bail!("the {name} overlaps the {}", other.name);
            } else if !buffer.is_host_slice() && matches!(mode, StreamMode::Captured(_)) {
                // What the graph cannot keep is refused before any step is in it.
                StreamWork::new(mode).acquire(&buffer, Access::Read)?;
            } else if buffer.is_host_slice() && !stream.is_inline() {
                stream.refuse_capture("a host slice")?;
                staged[index] = Some(match writes {
                    true => stream.device().zeros(buffer.span.bytes)?,
                    false => stream.device().upload(&buffer.to_bytes()?)?,
                });
            }
        }
        Ok(Self { arguments, staged })
    }

    /// Returns the arguments' bytes, in memory that the stream can reach.
    pub fn bytes(&self) -> [RawBuffer<'_>; N] {
        std::array::from_fn(|index| match &self.staged[index] {
            Some(copy) => copy.as_raw(),
            None => RawBuffer { dtype: DType::U8, ..self.arguments[index].buffer },
        })
    }

    /// Waits for the outputs that are host slices, and fills them.
    pub fn finish(self) -> Result<()> {
        for (argument, copy) in self.arguments.iter().zip(&self.staged) {
            if let Some(copy) = copy.as_ref().filter(|_| argument.writes) {
                copy.as_raw().download_into(RawBufferMut(argument.buffer))?;
            }
        }
        Ok(())
    }
}

/// Runs one step whose operands are `arguments`, unless it has no tokens.
///
/// # Safety
///
/// The arguments' lengths and dtypes are as the step describes.
pub(super) unsafe fn run_step<const N: usize>(
    stream: &Stream,
    step: Step,
    arguments: [Argument; N],
) -> Result<()> {
    let checked = CheckedArguments::new(stream, arguments)?;
    let access = |index: usize| if arguments[index].writes { Access::Write } else { Access::Read };
    let bytes = checked.bytes();
    let operands: [_; N] = std::array::from_fn(|index| (bytes[index], access(index)));
    if step.shape.tokens > 0 {
        // SAFETY: the caller's contract, and the arguments were checked.
        unsafe { stream.take_step(step, &operands, &[]) }?;
    }
    checked.finish()
}

pub(super) fn step(kind: Kind, dtype: DType, shape: Shape) -> Step {
    Step { kind, dtype, operands: [Span::EMPTY; OPERANDS], shape, health: None }
}

/// Returns `value` if it is in `range`, which a `u32` can hold.
pub(super) fn check_range(what: &str, value: usize, range: RangeInclusive<usize>) -> Result<u32> {
    let (least, most) = (range.start(), range.end());
    ensure!(range.contains(&value), "{what} is {value}; it must be from {least} to {most}");
    Ok(value as u32)
}

/// Returns a shape with these numbers of experts and of ids, if they are within the limits.
pub(super) fn routing_shape(experts: usize, top_k: usize) -> Result<Shape> {
    let experts = check_range("the number of experts", experts, 1..=MAX_EXPERTS)?;
    Ok(Shape { experts, top_k: check_range("top_k", top_k, 1..=MAX_TOP_K)?, ..Shape::default() })
}

/// Returns the bytes of `count` records of `size` bytes, from the `first` on, as far as `all` goes.
pub(super) fn records(all: RawBuffer, first: usize, count: usize, size: usize) -> RawBuffer {
    let [start, end] = [first, first + count].map(|index| (index * size).min(all.span.bytes));
    RawBuffer { span: all.span.part(start..end), dtype: DType::U8, ..all }
}

/// Makes `buffer` at least `len` long, and returns whether that took a new allocation. A buffer
/// that grows again gets some room to spare.
pub(super) fn reserve<T: Element>(buffer: &mut Buffer<T>, len: usize) -> Result<bool> {
    if buffer.len() >= len {
        return Ok(false);
    }
    let (device, spare) = (buffer.device().clone(), if buffer.is_empty() { 0 } else { len / 8 });
    // The old memory is freed first.
    *buffer = device.zeros(0)?;
    *buffer = device.zeros(len + spare)?;
    Ok(true)
}
