//! Streams, each a thread that runs its queue, and events.

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Instant;

use super::capture::Captured;
use super::*;
use crate::entry::{Watched, new_handle};

pub const NULL: Handle = 0;
pub const LEGACY: Handle = 1;
pub const PER_THREAD: Handle = 2;
pub const NON_BLOCKING: u32 = 1;

/// An item of a queue. A graph runs it once for each launch.
pub type Work = Arc<dyn Fn() + Send + Sync>;

/// A place in a stream's queue.
#[derive(Clone, Default)]
pub struct StreamPosition {
    done: Arc<Watched<u64>>,
    place: u64,
}

impl StreamPosition {
    pub fn wait(&self) {
        self.done.wait(|done| (*done >= self.place).then_some(()));
    }

    pub fn is_reached(&self) -> bool {
        self.done.read(|done| *done >= self.place)
    }

    fn query(&self) -> Result {
        if self.is_reached() { Ok(()) } else { Err(Failure::Status(NOT_READY)) }
    }
}

pub(super) struct Stream {
    pub device: i32,
    pub capture: Option<Captured>,
    /// Whether it is ordered against the null stream.
    blocking: bool,
    queue: Sender<Work>,
    end: StreamPosition,
}

pub(super) struct Event {
    device: i32,
    recorded: Option<Point>,
    /// The stream that it was last recorded on.
    stream: Option<Handle>,
    /// When a stream last got to it, if it is timed.
    time: Option<Arc<Mutex<Instant>>>,
}

/// What an event stands for.
#[derive(Clone)]
enum Point {
    Queued(StreamPosition),
    Captured(Captured),
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetStreamPriorityRange(least: Out<i32>, most: Out<i32>) -> Status {
    call("hipDeviceGetStreamPriorityRange", || put(least, 1).and(put(most, -1)))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreateWithPriority(stream: Out<Handle>, flags: u32, _: i32) -> Status {
    call("hipStreamCreateWithPriority", || {
        require(flags <= NON_BLOCKING, INVALID_VALUE, "unknown flags")?;
        let has_queues = device::queues() >= entry::setting("STAND_IN_LEAST_QUEUES", 0);
        require(has_queues, OUT_OF_MEMORY, "the runtime started with too few hardware queues")?;
        put(stream, state().new_stream(DEVICE.get(), flags != NON_BLOCKING))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamDestroy(stream: Handle) -> Status {
    call("hipStreamDestroy", || state().streams.remove(&stream).map(drop).ok_or(NO_STREAM))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamQuery(stream: Handle) -> Status {
    call("hipStreamQuery", || end_of(stream)?.query())
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamSynchronize(stream: Handle) -> Status {
    call("hipStreamSynchronize", || end_of(stream).map(|end| end.wait()))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Status {
    call("hipStreamWaitEvent", || {
        require(flags == 0, INVALID_VALUE, "unknown flags")?;
        let mut state = state();
        let stream = state.resolve(stream, DEVICE.get())?;
        state.wait_for_event(stream, event)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipLaunchHostFunc(
    stream: Handle,
    function: Option<extern "C" fn(usize)>,
    data: usize,
) -> Status {
    call("hipLaunchHostFunc", || {
        let function = function.ok_or(Failure::Misuse(INVALID_VALUE, "a null function"))?;
        state().enqueue(stream, move || function(data))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventCreateWithFlags(event: Out<Handle>, flags: u32) -> Status {
    const BLOCKING_SYNC: u32 = 1;
    const NO_TIMING: u32 = 2;
    call("hipEventCreateWithFlags", || {
        require(flags <= BLOCKING_SYNC | NO_TIMING, INVALID_VALUE, "unknown flags")?;
        let handle = new_handle();
        let time = (flags & NO_TIMING == 0).then(|| Arc::new(Mutex::new(Instant::now())));
        state()
            .events
            .insert(handle, Event { device: DEVICE.get(), recorded: None, stream: None, time });
        put(event, handle)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventDestroy(event: Handle) -> Status {
    call("hipEventDestroy", || state().events.remove(&event).map(drop).ok_or(NO_EVENT))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventRecord(event: Handle, stream: Handle) -> Status {
    call("hipEventRecord", || {
        let mut state = state();
        let stream = state.resolve(stream, DEVICE.get())?;
        state.record(event, stream)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventQuery(event: Handle) -> Status {
    call("hipEventQuery", || position_of(event)?.query())
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventElapsedTime(ms: Out<f32>, start: Handle, end: Handle) -> Status {
    let time = |event| {
        // Unlike a query, this does not look at the event's stream.
        let point = state().events.get(&event).ok_or(NO_EVENT)?.recorded.clone();
        point.map(|point| state().observe(point, CAPTURED_EVENT)?.query()).transpose()?;
        match state().events.get(&event) {
            Some(Event { recorded: Some(_), time: Some(time), .. }) => Ok(*time.lock().unwrap()),
            Some(Event { time: Some(_), .. }) if start == end => {
                Err(Failure::Status(INVALID_HANDLE))
            }
            _ => Err(Failure::Misuse(INVALID_HANDLE, "the event is untimed or was not recorded")),
        }
    };
    call("hipEventElapsedTime", || put(ms, (time(end)? - time(start)?).as_secs_f32() * 1e3))
}

const NO_STREAM: Failure = Failure::Misuse(INVALID_HANDLE, "not a live stream");
const NO_EVENT: Failure = Failure::Misuse(INVALID_HANDLE, "not a live event");

fn end_of(stream: Handle) -> Result<StreamPosition> {
    let mut state = state();
    let stream = state.resolve(stream, DEVICE.get())?;
    let point = state.point(stream);
    state.observe(point, CAPTURE_UNSUPPORTED)
}

fn position_of(event: Handle) -> Result<StreamPosition> {
    let mut state = state();
    let event = state.events.get(&event).ok_or(NO_EVENT)?;
    // Unlike CUDA, HIP goes by what the event's stream is doing now.
    let capture = event.stream.and_then(|stream| state.streams.get(&stream)?.capture.clone());
    let point = capture.map(Point::Captured).or(event.recorded.clone());
    state.observe(point.unwrap_or(Point::Queued(StreamPosition::default())), CAPTURED_EVENT)
}

impl State {
    /// Turns the null and per-thread handles into those of the streams that they mean.
    pub(super) fn resolve(&mut self, handle: Handle, device: i32) -> Result<Handle> {
        let owner = match handle {
            NULL | LEGACY => None,
            PER_THREAD => Some(this_thread()),
            _ => return self.streams.get(&handle).map(|_| handle).ok_or(NO_STREAM),
        };
        if !self.default_streams.contains_key(&(device, owner)) {
            let stream = self.new_stream(device, true);
            self.default_streams.insert((device, owner), stream);
        }
        Ok(self.default_streams[&(device, owner)])
    }

    pub(super) fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        let handle = self.resolve(handle, DEVICE.get())?;
        Ok(self.streams.get_mut(&handle).unwrap())
    }

    pub(super) fn record(&mut self, event: Handle, stream: Handle) -> Result {
        let time = self.events.get(&event).ok_or(NO_EVENT)?.time.clone();
        if let Some(time) = time.filter(|_| self.streams[&stream].capture.is_none()) {
            self.enqueue(stream, move || *time.lock().unwrap() = Instant::now())?;
        }
        let (device, point) = (self.streams[&stream].device, self.point(stream));
        let event = self.events.get_mut(&event).ok_or(NO_EVENT)?;
        require(event.device == device, INVALID_HANDLE, "the event is of another device")?;
        (event.recorded, event.stream) = (Some(point), Some(stream));
        Ok(())
    }

    pub(super) fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Result {
        match self.events.get(&event).ok_or(NO_EVENT)?.recorded.clone() {
            Some(point) => self.wait_for(stream, point),
            None => Ok(()),
        }
    }

    pub(super) fn positions(&self, of: impl Fn(&Stream) -> bool) -> Vec<StreamPosition> {
        self.streams.values().filter(|stream| of(stream)).map(|stream| stream.end.clone()).collect()
    }

    pub(super) fn enqueue(
        &mut self,
        stream: Handle,
        work: impl Fn() + Send + Sync + 'static,
    ) -> Result {
        let stream = self.resolve(stream, DEVICE.get())?;
        self.launch(&[stream], Arc::new(work)).map(drop)
    }

    /// Runs `work` on the first stream, once all have got there; the others wait for its end.
    pub(super) fn launch(
        &mut self,
        streams: &[Handle],
        work: Work,
    ) -> Result<Option<StreamPosition>> {
        streams
            .iter()
            .try_for_each(|stream| self.streams.get(stream).map(drop).ok_or(NO_STREAM))?;
        let (&first, others) = streams.split_first().unwrap();
        for &other in others {
            let point = self.point(other);
            self.wait_for(first, point)?;
        }
        if self.streams[&first].capture.is_some() {
            self.capture(first, work)?;
        } else {
            self.order_against_null(first);
            self.push(first, work);
        }
        let end = self.point(first);
        others.iter().try_for_each(|&other| self.wait_for(other, end.clone()))?;
        Ok(if let Point::Queued(position) = end { Some(position) } else { None })
    }

    fn new_stream(&mut self, device: i32, blocking: bool) -> Handle {
        let (queue, works) = mpsc::channel::<Work>();
        let (handle, end) = (new_handle(), StreamPosition::default());
        let done = end.done.clone();
        thread::spawn(move || {
            ON_STREAM.set(true);
            for work in works {
                work();
                drop(work);
                done.update(|done| *done += 1);
            }
        });
        self.streams.insert(handle, Stream { device, capture: None, blocking, queue, end });
        handle
    }

    fn push(&mut self, stream: Handle, work: Work) {
        let stream = self.streams.get_mut(&stream).unwrap();
        stream.end.place += 1;
        stream.queue.send(work).unwrap();
    }

    fn push_wait(&mut self, stream: Handle, position: StreamPosition) {
        if !position.is_reached() && !Arc::ptr_eq(&position.done, &self.streams[&stream].end.done) {
            self.push(stream, Arc::new(move || position.wait()));
        }
    }

    /// The null stream and the blocking streams of its device wait for each other.
    fn order_against_null(&mut self, stream: Handle) {
        let Stream { device, blocking, .. } = self.streams[&stream];
        let positions = match self.default_streams.get(&(device, None)) {
            Some(&null) if null == stream => self.positions(|s| s.device == device && s.blocking),
            Some(null) if blocking => vec![self.streams[null].end.clone()],
            _ => return,
        };
        positions.into_iter().for_each(|position| self.push_wait(stream, position));
    }

    /// The present end of a stream.
    fn point(&mut self, stream: Handle) -> Point {
        if let Some(captured) = &self.streams[&stream].capture {
            return Point::Captured(captured.clone());
        }
        self.order_against_null(stream);
        Point::Queued(self.streams[&stream].end.clone())
    }

    fn wait_for(&mut self, stream: Handle, point: Point) -> Result {
        match (point, self.streams[&stream].capture.clone()) {
            (Point::Captured(point), _) => self.join_capture(stream, point),
            (Point::Queued(_), Some(own)) => {
                Err(self.invalidate(&own, CAPTURE_ISOLATION, "a capture waits for uncaptured work"))
            }
            (Point::Queued(position), None) => {
                self.push_wait(stream, position);
                Ok(())
            }
        }
    }

    /// Lets the host look at `point`.
    fn observe(&mut self, point: Point, if_captured: Status) -> Result<StreamPosition> {
        match point {
            Point::Queued(position) => self.forbid_during_capture().map(|()| position),
            Point::Captured(point) => {
                Err(self.invalidate(&point, if_captured, "the host looks at captured work"))
            }
        }
    }
}
