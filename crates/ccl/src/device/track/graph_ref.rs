//! A graph's reference to a buffer.

use std::sync::Arc;

use ccl_core::Span;

use crate::device::{Access, Allocation, Owner, RawBuffer};

/// Keeps part of an allocation alive, and keeps it from being borrowed as a slice that a launch
/// would disturb.
pub(crate) struct GraphRef {
    allocation: Arc<Allocation>,
    span: Span,
    access: Access,
}

impl GraphRef {
    pub fn new(allocation: &Arc<Allocation>, span: Span, access: Access) -> Self {
        allocation.count_graph_ref(access, 1);
        Self { allocation: allocation.clone(), span, access }
    }

    /// Adds a later use of the same bytes.
    pub fn extend(&mut self, access: Access) {
        if self.access == Access::Read && access != Access::Read {
            *self = Self::new(&self.allocation, self.span, Access::Update);
        }
    }

    /// Returns the bytes, and how a launch as a whole uses them.
    pub fn operand(&self) -> (RawBuffer<'_>, Access) {
        let owner = Owner::Allocation(&self.allocation);
        (RawBuffer::of(self.span.ptr, self.span.bytes, owner), self.access)
    }
}

impl Drop for GraphRef {
    fn drop(&mut self) {
        self.allocation.count_graph_ref(self.access, -1);
    }
}
