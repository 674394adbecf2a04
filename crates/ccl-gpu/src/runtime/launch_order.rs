//! Orders the calls of a lane across the graphs that a program captures and launches by itself.
//!
//! A graph gets two nodes, however many calls it has: one waits for the lane's event, and one
//! records that event. Nothing tells us when the capture ends, so the record node is moved behind
//! each new call. An edge from every call would make launches far slower.

use std::collections::VecDeque;
use std::sync::Mutex;

use ccl_core::sync::lock;
use ccl_core::{LaunchOrder, RawEvent, RawStream, Result};

use crate::api::vendor::{GraphDefinition, Node, Vendor};
use crate::runtime::gpu::Gpu;
use crate::runtime::{StreamKey, stream_key};

/// The most captures of one lane that may be open at once.
const MAX_CAPTURES: usize = 256;

/// A lane's event, and its nodes in each graph that is being captured.
pub(crate) struct EventNodes<V: Vendor> {
    gpu: &'static Gpu<V>,
    event: RawEvent,
    /// The stream through which the event is copied.
    copy_stream: RawStream,
    /// The recent captures, with the most recently used first.
    captures: Mutex<VecDeque<CaptureNodes>>,
}

/// The lane's nodes in one graph.
struct CaptureNodes {
    id: u64,
    graph: GraphDefinition,
    /// The nodes that the next call must follow, and the only ones that `record` depends on.
    last: Vec<Node>,
    record: Node,
    /// The streams whose next work is known to follow `last`.
    ordered_streams: Vec<StreamKey>,
}

impl<V: Vendor> EventNodes<V> {
    pub fn new(gpu: &'static Gpu<V>) -> Result<Self> {
        let event = gpu.enter_relaxed(|vendor| vendor.create_event(false))?;
        Ok(Self { gpu, event, copy_stream: gpu.event_stream()?, captures: Mutex::default() })
    }

    /// Runs `change` on the nodes of the capture that `stream` is in. If the lane is new to that
    /// capture, its nodes are added first, and the graph is also made to wait for `earlier`.
    unsafe fn change(
        &self,
        stream: RawStream,
        earlier: Option<RawEvent>,
        change: impl FnOnce(&V, &mut CaptureNodes) -> Result<()>,
    ) -> Result<()> {
        let captures = &mut *lock(&self.captures);
        self.gpu.enter_relaxed(|vendor| {
            // SAFETY: the caller passes a live stream.
            let (id, graph) = unsafe { vendor.capture_info(stream) }?;
            let known =
                captures.iter().position(|it| it.id == id).and_then(|at| captures.remove(at));
            let capture = match known {
                Some(capture) => capture,
                // SAFETY: the graph is being built, and the events are never destroyed.
                None => unsafe {
                    let events = earlier.into_iter().chain([self.event]);
                    let waits = events.map(|event| vendor.add_wait_node(graph, event));
                    let last = waits.collect::<Result<Vec<_>>>()?;
                    let record = vendor.add_record_node(graph, self.event)?;
                    last.iter().try_for_each(|&wait| vendor.add_edge(graph, wait, record))?;
                    CaptureNodes { id, graph, last, record, ordered_streams: Vec::new() }
                },
            };
            captures.truncate(MAX_CAPTURES - 1);
            captures.push_front(capture);
            change(vendor, &mut captures[0])
        })
    }
}

impl<V: Vendor> LaunchOrder for EventNodes<V> {
    fn event(&self) -> RawEvent {
        self.event
    }

    unsafe fn before_call(&self, stream: RawStream, earlier: Option<RawEvent>) -> Result<()> {
        let follow = |vendor: &V, capture: &mut CaptureNodes| {
            if capture.ordered_streams.contains(&stream_key(stream)) {
                return Ok(());
            }
            capture.ordered_streams.push(stream_key(stream));
            // SAFETY: the nodes are of the stream's graph.
            unsafe { vendor.add_capture_dependencies(stream, &capture.last) }
        };
        // SAFETY: the caller's promise.
        unsafe { self.change(stream, earlier, follow) }
    }

    unsafe fn after_call(&self, stream: RawStream) -> Result<()> {
        let move_record = |vendor: &V, capture: &mut CaptureNodes| {
            let CaptureNodes { graph, record, .. } = *capture;
            // SAFETY: the nodes are of the stream's graph.
            unsafe {
                let last = vendor.capture_dependencies(stream)?;
                capture.last.iter().try_for_each(|&old| vendor.remove_edge(graph, old, record))?;
                last.iter().try_for_each(|&new| vendor.add_edge(graph, new, record))?;
                capture.last = last;
            }
            capture.ordered_streams = vec![stream_key(stream)];
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.change(stream, None, move_record) }
    }

    unsafe fn copy_event(&self, copy: RawEvent) -> Result<()> {
        // SAFETY: the caller passes a live event; our event and the stream are never released.
        self.gpu.enter_relaxed(|vendor| unsafe {
            vendor.queue_wait(self.event, self.copy_stream)?;
            vendor.record_event(copy, self.copy_stream)
        })
    }
}
