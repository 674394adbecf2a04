//! Keeping the owner of foreign memory for as long as a stream works on it.

use ccl_core::Result;

use super::{Doubts, Queue, Stream};

impl Stream {
    /// Keeps `owner` until the work now on the stream is done, and may then drop it on another
    /// thread. In a capture it is dropped at once: whoever launches the graph keeps its memory.
    #[doc(hidden)]
    pub fn keep(&self, owner: impl Send + 'static) -> Result<()> {
        let mark = self.queue().and_then(|queue| match queue {
            Queue::Deferred(_) => queue.mark(&Doubts::default()),
            _ => Ok(None),
        });
        match &mark {
            Ok(mark) => self.device().reaper().drop_after(mark.as_ref(), owner),
            Err(_) => std::mem::forget(owner),
        }
        mark.map(drop)
    }
}
