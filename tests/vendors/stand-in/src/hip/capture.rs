//! Stream capture and graphs. A graph runs its nodes one by one, in the order of their capture. It
//! waits for its events before the work that follows them, and records them after the work before them.

use std::collections::BTreeSet;

use super::stream::{LEGACY, NULL};
use super::*;
use crate::entry::new_handle;

pub const GLOBAL: i32 = 0;
pub const RELAXED: i32 = 2;

pub(super) struct Capture {
    origin: Handle,
    thread: usize,
    mode: i32,
    valid: bool,
    graph: Graph,
    /// The places that were given out as nodes, each with the work up to it.
    places: HashMap<Handle, BTreeSet<usize>>,
    /// The last of them, which is lent to the caller.
    lent: Box<Handle>,
}

#[derive(Clone, Default)]
pub(super) struct Graph {
    work: Vec<Work>,
    event_nodes: BTreeMap<Handle, EventNode>,
}

#[derive(Clone)]
struct EventNode {
    event: Handle,
    records: bool,
    /// For each edge of a record, and each use of a wait, how much work comes before it.
    positions: Vec<usize>,
}

/// A place in a capture: the nodes that come before it.
#[derive(Clone)]
pub(super) struct Captured {
    capture: Handle,
    after: BTreeSet<usize>,
}

thread_local! {
    static MODE: Cell<i32> = const { Cell::new(GLOBAL) };
}

#[unsafe(no_mangle)]
pub extern "C" fn hipThreadExchangeStreamCaptureMode(mode: Out<i32>) -> Status {
    call("hipThreadExchangeStreamCaptureMode", || {
        let new = check_mode(mode.as_deref().copied().unwrap_or(-1))?;
        put(mode, MODE.replace(new))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamBeginCapture(stream: Handle, mode: i32) -> Status {
    call("hipStreamBeginCapture", || {
        check_mode(mode)?;
        let is_null = matches!(stream, NULL | LEGACY);
        require(!is_null, CAPTURE_UNSUPPORTED, "the null stream cannot be captured")?;
        let mut state = state();
        let (origin, capture) = (state.resolve(stream, DEVICE.get())?, new_handle());
        let stream = state.stream(origin)?;
        require(stream.capture.is_none(), ILLEGAL_STATE, "the stream is already capturing")?;
        stream.capture = Some(Captured { capture, after: BTreeSet::new() });
        let (graph, places, lent) = Default::default();
        let begun =
            Capture { origin, thread: this_thread(), mode, valid: true, graph, places, lent };
        state.captures.insert(capture, begun);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    call("hipStreamEndCapture", || {
        let mut state = state();
        let stream = state.resolve(stream, DEVICE.get())?;
        let end = state.streams[&stream].capture.clone();
        let end = end.ok_or(Failure::Misuse(ILLEGAL_STATE, "the stream is not capturing"))?;
        let Capture { origin, thread, mode, .. } = state.captures[&end.capture];
        require(origin == stream, CAPTURE_UNMATCHED, "the capture began on another stream")?;
        let may_end = mode == RELAXED || thread == this_thread();
        require(may_end, CAPTURE_WRONG_THREAD, "the capture began on another thread")?;

        let capture = state.captures.remove(&end.capture).unwrap();
        for stream in state.streams.values_mut() {
            stream.capture.take_if(|captured| captured.capture == end.capture);
        }
        require(capture.valid, CAPTURE_INVALIDATED, "an earlier error spoilt the capture")?;
        let joined = end.after.len() == capture.graph.work.len();
        require(joined, CAPTURE_UNJOINED, "a forked stream was not joined")?;
        state.graphs.insert(end.capture, capture.graph);
        put(graph, end.capture)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamIsCapturing(stream: Handle, status: Out<i32>) -> Status {
    call("hipStreamIsCapturing", || {
        let mut state = state();
        let stream = state.stream(stream)?;
        let capture = stream.capture.as_ref().map(|captured| captured.capture);
        put(status, capture.map_or(0, |capture| if state.captures[&capture].valid { 1 } else { 2 }))
    })
}

/// The graph's handle is the capture's id. One node stands for all the dependencies.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamGetCaptureInfo_v2(
    stream: Handle,
    status: Out<i32>,
    id: Out<Handle>,
    graph: Out<Handle>,
    nodes: Out<*const Handle>,
    count: Out<usize>,
) -> Status {
    call("hipStreamGetCaptureInfo_v2", || {
        let mut state = state();
        let Some(place) = state.stream(stream)?.capture.clone() else { return put(status, 0) };
        put(status, 1).and(put(id, place.capture)).and(put(graph, place.capture))?;
        let Some(nodes) = nodes else { return Ok(()) };
        let capture = state.captures.get_mut(&place.capture).unwrap();
        *capture.lent = new_handle();
        capture.places.insert(*capture.lent, place.after);
        *nodes = &raw const *capture.lent;
        put(count, 1)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipStreamUpdateCaptureDependencies(
    stream: Handle,
    nodes: *const Handle,
    count: usize,
    flags: u32,
) -> Status {
    call("hipStreamUpdateCaptureDependencies", || {
        require(flags == 0, NOT_SUPPORTED, "only adding is imitated")?;
        let state = &mut *state();
        let stream = state.resolve(stream, DEVICE.get())?;
        let place = state.streams.get_mut(&stream).unwrap().capture.as_mut();
        let place = place.ok_or(Failure::Misuse(ILLEGAL_STATE, "the stream is not capturing"))?;
        let Capture { graph, places, .. } = state.captures.get_mut(&place.capture).unwrap();
        // SAFETY: the caller passes that many nodes.
        for node in unsafe { std::slice::from_raw_parts(nodes, count) } {
            match graph.event_nodes.get_mut(node) {
                Some(wait) => wait.positions.push(graph.work.len()),
                None => place.after.extend(places.get(node).ok_or(NO_NODE)?),
            }
        }
        Ok(())
    })
}

/// Exports functions that add an event's node, with no dependencies, to a graph under capture.
macro_rules! event_nodes {
    ($($name:ident: $records:literal),*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(
            node: Out<Handle>,
            graph: Handle,
            _: usize,
            dependencies: usize,
            event: Handle,
        ) -> Status {
            call(stringify!($name), || {
                require(dependencies == 0, NOT_SUPPORTED, "only a root is imitated")?;
                let (handle, new) = (new_handle(), EventNode { event, records: $records, positions: vec![] });
                state().captures.get_mut(&graph).ok_or(NO_GRAPH)?.graph.event_nodes.insert(handle, new);
                put(node, handle)
            })
        }
    )*};
}
event_nodes!(hipGraphAddEventWaitNode: false, hipGraphAddEventRecordNode: true);

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphAddDependencies(
    graph: Handle,
    from: &Handle,
    to: &Handle,
    count: usize,
) -> Status {
    call("hipGraphAddDependencies", || {
        edit_edge(graph, (*from, *to, count), |positions, position| {
            positions.push(position);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphRemoveDependencies(
    graph: Handle,
    from: &Handle,
    to: &Handle,
    count: usize,
) -> Status {
    call("hipGraphRemoveDependencies", || {
        edit_edge(graph, (*from, *to, count), |positions, position| {
            let at = positions.iter().position(|&it| it == position);
            positions.remove(at.ok_or(Failure::Misuse(INVALID_VALUE, "there is no such edge"))?);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphInstantiateWithFlags(exec: Out<Handle>, graph: Handle, _: u64) -> Status {
    call("hipGraphInstantiateWithFlags", || {
        let nodes = state().graphs.get(&graph).ok_or(NO_GRAPH)?.clone();
        let handle = new_handle();
        state().executables.insert(handle, nodes);
        put(exec, handle)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphLaunch(exec: Handle, stream: Handle) -> Status {
    call("hipGraphLaunch", || {
        let mut state = state();
        let Graph { work, event_nodes } = state.executables.get(&exec).ok_or(NO_GRAPH)?.clone();
        let stream = state.resolve(stream, DEVICE.get())?;
        let position = |node: &EventNode| match node.records {
            true => node.positions.iter().max().copied().unwrap_or(0),
            false => node.positions.iter().min().copied().unwrap_or(work.len()),
        };
        let mut nodes =
            Vec::from_iter(event_nodes.values().map(|it| (position(it), it.records, it.event)));
        nodes.sort_unstable();
        let mut done = 0;
        let mut run_to = |state: &mut State, end: usize| {
            let part = work[std::mem::replace(&mut done, end)..end].to_vec();
            state.enqueue(stream, move || part.iter().for_each(|node| node()))
        };
        for (position, records, event) in nodes {
            run_to(&mut state, position)?;
            if records {
                state.record(event, stream)
            } else {
                state.wait_for_event(stream, event)
            }?;
        }
        run_to(&mut state, work.len())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphDestroy(graph: Handle) -> Status {
    call("hipGraphDestroy", || state().graphs.remove(&graph).map(drop).ok_or(NO_GRAPH))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphExecDestroy(exec: Handle) -> Status {
    call("hipGraphExecDestroy", || state().executables.remove(&exec).map(drop).ok_or(NO_GRAPH))
}

const NO_GRAPH: Failure = Failure::Misuse(INVALID_VALUE, "not a live graph");
const NO_NODE: Failure = Failure::Misuse(INVALID_VALUE, "not a node of the graph");

/// Gives `edit` the edges of a record node, and the position of the node that the edge comes from.
fn edit_edge(
    graph: Handle,
    (from, to, count): (Handle, Handle, usize),
    edit: impl FnOnce(&mut Vec<usize>, usize) -> Result,
) -> Result {
    require(count == 1, NOT_SUPPORTED, "only one edge at a time is imitated")?;
    let mut state = state();
    let Capture { graph, places, .. } = state.captures.get_mut(&graph).ok_or(NO_GRAPH)?;
    let position = match places.get(&from) {
        Some(before) => before.last().map_or(0, |last| last + 1),
        None => graph.event_nodes.get(&from).map(|_| 0).ok_or(NO_NODE)?,
    };
    let record = graph.event_nodes.get_mut(&to).filter(|node| node.records).ok_or(NO_NODE)?;
    edit(&mut record.positions, position)
}

fn check_mode(mode: i32) -> Result<i32> {
    require((GLOBAL..=RELAXED).contains(&mode), INVALID_VALUE, "unknown mode").map(|()| mode)
}

impl State {
    /// Adds a node to the capture that `stream` is in.
    pub(super) fn capture(&mut self, stream: Handle, work: Work) -> Result {
        let place = self.streams.get_mut(&stream).unwrap().capture.as_mut().unwrap();
        let capture = self.captures.get_mut(&place.capture).unwrap();
        require(capture.valid, CAPTURE_INVALIDATED, "an earlier error spoilt the capture")?;
        place.after.insert(capture.graph.work.len());
        capture.graph.work.push(work);
        Ok(())
    }

    /// Makes `stream` wait for a captured event, which draws it into the capture.
    pub(super) fn join_capture(&mut self, stream: Handle, point: Captured) -> Result {
        let open = self.captures.contains_key(&point.capture);
        require(open, CAPTURED_EVENT, "the event was recorded in a capture that has ended")?;
        let own = self.stream(stream)?.capture.get_or_insert_with(|| point.clone());
        if own.capture != point.capture {
            return Err(self.invalidate(&point, CAPTURE_MERGE, "two captures would merge"));
        }
        own.after.extend(point.after);
        Ok(())
    }

    pub(super) fn invalidate(
        &mut self,
        at: &Captured,
        status: Status,
        why: &'static str,
    ) -> Failure {
        self.captures.entry(at.capture).and_modify(|capture| capture.valid = false);
        Failure::Misuse(status, why)
    }

    /// Refuses a call that may synchronise, where the capture modes say so.
    pub(super) fn forbid_during_capture(&mut self) -> Result {
        let mut allowed = true;
        for capture in self.captures.values_mut().filter(|_| MODE.get() != RELAXED) {
            let own = capture.thread == this_thread() && capture.mode != RELAXED;
            if own || (capture.mode == GLOBAL && MODE.get() == GLOBAL) {
                (capture.valid, allowed) = (false, false);
            }
        }
        require(allowed, CAPTURE_UNSUPPORTED, "not allowed while a stream is capturing")
    }
}
