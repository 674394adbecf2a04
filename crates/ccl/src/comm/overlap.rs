//! Calls on a side stream, beside the work of the handle's own.

use ccl_core::{Result, bail};

use super::Communicator;
use crate::device::{Overlap, Stream};

impl Communicator {
    /// Gives `work` a handle on the [side stream](Self::side_stream), which first waits for the
    /// work now on this handle's stream. This handle's stream runs on, and waits for the side
    /// stream only when the result is joined or dropped. Overlaps on one side stream run one after
    /// another.
    ///
    /// Calls on the side stream return at once: a host slice is refused, and a barrier is only
    /// queued. If `work` returns an error, what it has queued is joined. In a capture, an overlap
    /// forks the graph.
    ///
    /// ```
    /// # ccl::launch().workers(2).threads(|comm| {
    /// let shard = comm.device().upload(&[comm.rank() as u32])?;
    /// let mut full = comm.device().zeros::<u32>(2)?;
    /// let pending = comm.overlap(|side| side.all_gather(&shard, &mut full))?;
    /// // Other work goes here.
    /// pending.join()?;
    /// assert_eq!(full.to_vec()?, [0, 1]);
    /// # Ok(()) })?; Ok::<(), ccl::Error>(())
    /// ```
    pub fn overlap(&self, work: impl FnOnce(&Self) -> Result<()>) -> Result<Overlap> {
        self.refuse_inherited()?;
        self.device().require(self.stream.device(), "stream")?;
        let side = Self { overlapping: true, ..self.on(&self.side_stream()?) };
        self.stream.fork(&side.stream, || work(&side))
    }

    /// Returns the stream of this handle's overlaps. Unless one was set, it is the communicator's
    /// own, which is made on first use.
    pub fn side_stream(&self) -> Result<Stream> {
        if let Some(stream) = self.side.as_ref().or(self.shared.side.get()) {
            return Ok(stream.clone());
        }
        let new = self.device().new_stream()?;
        Ok(self.shared.side.get_or_init(|| new).clone())
    }

    /// Replaces this handle's side stream, for example by a
    /// [`new_high_priority_stream`](crate::Device::new_high_priority_stream).
    pub fn set_side_stream(&mut self, stream: &Stream) -> Result<()> {
        self.device().require(stream.device(), "side stream")?;
        if self.device().info().host_memory && stream.as_raw().is_null() {
            bail!("the CPU's default stream overlaps nothing; make one with device.new_stream()");
        }
        self.side = Some(stream.clone());
        Ok(())
    }
}
