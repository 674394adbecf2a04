//! A backend written against `ccl-core` alone: threads that leave each other payloads under a
//! mutex.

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

pub const DEVICES: usize = 3;

/// The backend. Devices with neighbouring ordinals are joined by NVLink.
#[derive(Default)]
pub struct Toy {
    mailboxes: Arc<Mailboxes>,
    communicators: AtomicU64,
    /// Each pair of devices whose link was asked for.
    pub link_queries: Arc<Mutex<Vec<(u8, u8)>>>,
}

#[derive(Default)]
struct Mailboxes {
    payloads: Mutex<HashMap<MailboxKey, VecDeque<Vec<u8>>>>,
    delivered: Condvar,
}

/// The communicator, the sender, the receiver, and the tag unless it is a collective.
type MailboxKey = (u64, usize, usize, Option<u32>);

// SAFETY: its communicators work on the devices that it opens, and no other backend has its name.
unsafe impl Backend for Toy {
    fn name(&self) -> &str {
        "toy"
    }

    fn device_count(&self) -> Result<usize> {
        Ok(DEVICES)
    }

    fn open(&self, ordinal: usize) -> Result<Arc<dyn Device>> {
        if ordinal >= DEVICES {
            return Err(Error::invalid(format!("there are {DEVICES} devices")));
        }
        let info = DeviceInfo::gpu(format!("toy device {ordinal}"), [ordinal as u8; 16]);
        Ok(Arc::new(ToyDevice { info, link_queries: self.link_queries.clone() }))
    }

    fn connect(
        &self,
        _: &Arc<dyn Device>,
        _: &Setup,
        rendezvous: &mut Rendezvous,
    ) -> Result<Arc<dyn Collectives>> {
        // The counter orders nothing.
        let id = rendezvous.all_gather(&self.communicators.fetch_add(1, Ordering::Relaxed))?[0];
        let (mailboxes, health) = (self.mailboxes.clone(), rendezvous.health().clone());
        health.subscribe(&mailboxes);
        let (rank, world_size) = (rendezvous.rank(), rendezvous.world_size());
        Ok(Arc::new(Endpoint { mailboxes, health, id, rank, world_size }))
    }
}

impl FailureListener for Mailboxes {
    fn on_failure(&self, _: &Error) {
        let _letters = self.payloads.lock();
        self.delivered.notify_all();
    }
}

struct Endpoint {
    mailboxes: Arc<Mailboxes>,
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
            let message = "toy reduces only f32, and batches only on one communicator";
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
    /// Returns the ranks that `op` exchanges payloads with, and their tag. Even an empty payload is
    /// sent, so that a barrier waits.
    fn peers(&self, op: &Op<'_>, buffer: Span) -> (Vec<usize>, Option<u32>) {
        match op.signature.kind.is_point_to_point() {
            true => (Vec::from_iter((buffer.bytes > 0).then_some(op.signature.root)), Some(op.tag)),
            false => ((0..self.world_size).collect(), None),
        }
    }

    unsafe fn send(&self, op: &Op<'_>) {
        let (peers, tag) = self.peers(op, op.input);
        let mut payloads = self.mailboxes.payloads.lock().unwrap();
        for peer in peers {
            let part = op.input.part(op.sent_to(self.rank, peer));
            let mut payload = vec![0; part.bytes];
            // SAFETY: it lies within the input.
            unsafe { part.ptr.copy_to(payload.as_mut_ptr(), part.bytes) };
            payloads.entry((self.id, self.rank, peer, tag)).or_default().push_back(payload);
        }
        self.mailboxes.delivered.notify_all();
    }

    unsafe fn receive(&self, op: &Op<'_>) -> Result<()> {
        let (peers, tag) = self.peers(op, op.output);
        let payloads = peers.iter().map(|&peer| self.collect(peer, tag));
        let mut payloads = payloads.collect::<Result<Vec<_>>>()?;
        if let Some(reduce) = op.signature.reduce {
            let element = |index: usize| {
                let values = payloads.iter().map(|l| f32::from_ne_bytes(l.as_chunks().0[index]));
                scalar::fold(reduce, values).unwrap().to_ne_bytes()
            };
            payloads = vec![(0..op.output.bytes / 4).flat_map(element).collect()];
        }
        for (peer, payload) in peers.into_iter().zip(payloads) {
            let part = op.output.part(op.received_from(self.rank, peer));
            if payload.len() != part.bytes {
                return Err(Error::new(ErrorKind::Mismatch, "sizes differ").with_ranks([peer]));
            }
            // SAFETY: it lies within the output.
            unsafe { part.ptr.copy_from(payload.as_ptr(), part.bytes) };
        }
        Ok(())
    }

    fn collect(&self, peer: usize, tag: Option<u32>) -> Result<Vec<u8>> {
        let (key, Mailboxes { payloads, delivered }) =
            ((self.id, peer, self.rank, tag), &*self.mailboxes);
        let waiting = |payloads: &mut HashMap<MailboxKey, VecDeque<_>>| {
            payloads.entry(key).or_default().is_empty() && self.health.check().is_ok()
        };
        let wait =
            delivered.wait_timeout_while(payloads.lock().unwrap(), self.health.timeout(), waiting);
        let payload = wait.unwrap().0.entry(key).or_default().pop_front();
        self.health.check()?;
        payload.ok_or_else(|| Error::new(ErrorKind::Timeout, "no payload came").with_ranks([peer]))
    }
}

struct ToyDevice {
    info: DeviceInfo,
    link_queries: Arc<Mutex<Vec<(u8, u8)>>>,
}

fn layout(bytes: usize) -> alloc::Layout {
    alloc::Layout::from_size_align(bytes, 64).unwrap()
}

// SAFETY: memory comes zeroed and aligned from the allocator. All work is done at once, so streams
// are in order and events are always complete.
unsafe impl Device for ToyDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn link_to(&self, other: &DeviceInfo) -> Link {
        let [from, to] = [&self.info, other].map(|info| info.uuid.unwrap()[0]);
        self.link_queries.lock().unwrap().push((from, to));
        let mut link = Link::default();
        link.kind = if from.abs_diff(to) == 1 { LinkKind::NvLink } else { LinkKind::Pcie };
        link.peer_access = Some(from < to);
        link
    }

    fn alloc(&self, bytes: usize) -> Result<NonNull<u8>> {
        // SAFETY: `bytes` is not zero.
        let memory = unsafe { alloc::alloc_zeroed(layout(bytes)) };
        NonNull::new(memory).ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "the device is full"))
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
