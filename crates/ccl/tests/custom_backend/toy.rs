//! A backend written against `ccl-core` alone: threads that leave each other letters under a mutex.

use std::collections::{HashMap, VecDeque};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{alloc, ptr};

use ccl_core::{
    Backend, Call, Collectives, DType, Device, DeviceInfo, Error, ErrorKind, FailureListener,
    Health, Link, LinkKind, Op, RawEvent, RawStream, Rendezvous, Result, Setup, Span, scalar,
};

pub const CARDS: usize = 3;

/// The backend. Its devices are numbered cards, of which neighbours are joined by NVLink.
#[derive(Default)]
pub struct Post {
    office: Arc<Office>,
    communicators: AtomicU64,
    /// Each pair of cards whose link was asked for.
    pub questions: Arc<Mutex<Vec<(u8, u8)>>>,
}

#[derive(Default)]
struct Office {
    letters: Mutex<HashMap<Route, VecDeque<Vec<u8>>>>,
    delivered: Condvar,
}

/// The communicator, the sender, the receiver, and the tag unless it is a collective.
type Route = (u64, usize, usize, Option<u32>);

// SAFETY: its communicators work on the devices that it opens, and no other backend has its name.
unsafe impl Backend for Post {
    fn name(&self) -> &str {
        "post"
    }

    fn device_count(&self) -> Result<usize> {
        Ok(CARDS)
    }

    fn open(&self, ordinal: usize) -> Result<Arc<dyn Device>> {
        if ordinal >= CARDS {
            return Err(Error::invalid(format!("there are {CARDS} cards")));
        }
        let info = DeviceInfo::gpu(format!("card {ordinal}"), [ordinal as u8; 16]);
        Ok(Arc::new(Card { info, questions: self.questions.clone() }))
    }

    fn connect(
        &self,
        _: &Arc<dyn Device>,
        _: &Setup,
        rendezvous: &mut Rendezvous,
    ) -> Result<Arc<dyn Collectives>> {
        // The counter orders nothing.
        let id = rendezvous.all_gather(&self.communicators.fetch_add(1, Ordering::Relaxed))?[0];
        let (office, health) = (self.office.clone(), rendezvous.health().clone());
        health.subscribe(&office);
        let (rank, world_size) = (rendezvous.rank(), rendezvous.world_size());
        Ok(Arc::new(Endpoint { office, health, id, rank, world_size }))
    }
}

impl FailureListener for Office {
    fn on_failure(&self, _: &Error) {
        let _letters = self.letters.lock();
        self.delivered.notify_all();
    }
}

struct Endpoint {
    office: Arc<Office>,
    health: Arc<Health>,
    id: u64,
    rank: usize,
    world_size: usize,
}

// SAFETY: a call is done before `enqueue` returns, and writes only the parts of its output.
unsafe impl Collectives for Endpoint {
    fn admit(&self, calls: &[Call<'_>]) -> Result<()> {
        let supported = |call: &Call<'_>| {
            let signature = call.op.signature;
            ptr::addr_eq(call.comm, self)
                && (signature.reduce.is_none() || signature.dtype == DType::F32)
        };
        if !calls.iter().all(supported) {
            let message = "post reduces only f32, and batches only on one communicator";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    unsafe fn enqueue(&self, calls: &[Call<'_>]) -> Result<()> {
        // SAFETY: the caller passes valid calls.
        calls.iter().for_each(|call| unsafe { self.send(&call.op) });
        // SAFETY: as above.
        calls.iter().try_for_each(|call| unsafe { self.receive(&call.op) })
    }
}

impl Endpoint {
    /// The ranks that `op` exchanges letters with, and their tag. Even an empty letter is sent, so
    /// that a barrier waits.
    fn peers(&self, op: &Op<'_>, buffer: Span) -> (Vec<usize>, Option<u32>) {
        match op.signature.kind.is_point_to_point() {
            true => (Vec::from_iter((buffer.bytes > 0).then_some(op.signature.root)), Some(op.tag)),
            false => ((0..self.world_size).collect(), None),
        }
    }

    unsafe fn send(&self, op: &Op<'_>) {
        let (peers, tag) = self.peers(op, op.input);
        let mut letters = self.office.letters.lock().unwrap();
        for peer in peers {
            let part = op.input.part(op.sent_to(self.rank, peer));
            let mut letter = vec![0; part.bytes];
            // SAFETY: it lies within the input.
            unsafe { part.ptr.copy_to(letter.as_mut_ptr(), part.bytes) };
            letters.entry((self.id, self.rank, peer, tag)).or_default().push_back(letter);
        }
        self.office.delivered.notify_all();
    }

    unsafe fn receive(&self, op: &Op<'_>) -> Result<()> {
        let (peers, tag) = self.peers(op, op.output);
        let letters = peers.iter().map(|&peer| self.collect(peer, tag));
        let mut letters = letters.collect::<Result<Vec<_>>>()?;
        if let Some(reduce) = op.signature.reduce {
            let element = |index: usize| {
                let values = letters.iter().map(|l| f32::from_ne_bytes(l.as_chunks().0[index]));
                scalar::fold(reduce, values).unwrap().to_ne_bytes()
            };
            letters = vec![(0..op.output.bytes / 4).flat_map(element).collect()];
        }
        for (peer, letter) in peers.into_iter().zip(letters) {
            let part = op.output.part(op.received_from(self.rank, peer));
            if letter.len() != part.bytes {
                return Err(Error::new(ErrorKind::Mismatch, "sizes differ").with_ranks([peer]));
            }
            // SAFETY: it lies within the output.
            unsafe { part.ptr.copy_from(letter.as_ptr(), part.bytes) };
        }
        Ok(())
    }

    fn collect(&self, peer: usize, tag: Option<u32>) -> Result<Vec<u8>> {
        let (route, Office { letters, delivered }) =
            ((self.id, peer, self.rank, tag), &*self.office);
        let waiting = |letters: &mut HashMap<Route, VecDeque<_>>| {
            letters.entry(route).or_default().is_empty() && self.health.check().is_ok()
        };
        let wait =
            delivered.wait_timeout_while(letters.lock().unwrap(), self.health.timeout(), waiting);
        let letter = wait.unwrap().0.entry(route).or_default().pop_front();
        self.health.check()?;
        letter.ok_or_else(|| Error::new(ErrorKind::Timeout, "no letter came").with_ranks([peer]))
    }
}

struct Card {
    info: DeviceInfo,
    questions: Arc<Mutex<Vec<(u8, u8)>>>,
}

fn layout(bytes: usize) -> alloc::Layout {
    alloc::Layout::from_size_align(bytes, 64).unwrap()
}

// SAFETY: memory comes zeroed and aligned from the allocator. All work is done at once, so streams
// are in order and events are always complete.
unsafe impl Device for Card {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn link_to(&self, other: &DeviceInfo) -> Link {
        let [from, to] = [&self.info, other].map(|info| info.uuid.unwrap()[0]);
        self.questions.lock().unwrap().push((from, to));
        let mut link = Link::default();
        link.kind = if from.abs_diff(to) == 1 { LinkKind::NvLink } else { LinkKind::Pcie };
        link.peer_access = Some(from < to);
        link
    }

    fn alloc(&self, bytes: usize) -> Result<NonNull<u8>> {
        // SAFETY: `bytes` is not zero.
        let memory = unsafe { alloc::alloc_zeroed(layout(bytes)) };
        NonNull::new(memory).ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "the card is full"))
    }

    unsafe fn free(&self, memory: Span) {
        // SAFETY: it is exactly what `alloc` gave.
        unsafe { alloc::dealloc(memory.ptr, layout(memory.bytes)) }
    }

    unsafe fn upload(&self, from: &[u8], to: *mut u8) -> Result<()> {
        // SAFETY: the caller gives room for `from`.
        unsafe { to.copy_from(from.as_ptr(), from.len()) };
        Ok(())
    }

    unsafe fn download(&self, from: Span, to: *mut u8) -> Result<()> {
        // SAFETY: the caller passes live memory, which here is the host's.
        unsafe { to.copy_from(from.ptr, from.bytes) };
        Ok(())
    }

    unsafe fn copy(&self, from: Span, to: *mut u8, _: RawStream) -> Result<()> {
        // SAFETY: as above.
        unsafe { self.download(from, to) }
    }

    unsafe fn run_on_host(&self, work: Box<dyn FnOnce() + Send>, _: RawStream) -> Result<()> {
        work();
        Ok(())
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(ptr::dangling_mut()))
    }

    unsafe fn destroy_stream(&self, _: RawStream) {}

    fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(ptr::dangling_mut()))
    }

    unsafe fn destroy_event(&self, _: RawEvent) {}

    unsafe fn record_event(&self, _: RawEvent, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn queue_wait(&self, _: RawEvent, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn wait_event(&self, _: RawEvent, _: Duration) -> Result<bool> {
        Ok(true)
    }
}
