//! Registering memory that the program owns with the vendor's library.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use ccl_core::{Error, Health, RegistrationKind, Result};

use super::Communicator;
use crate::device::RawBuffer;

/// Memory that is [registered](Communicator::register) with a communicator. Dropping this leaves the
/// memory registered until the communicator is closed.
#[derive(Debug)]
#[must_use = "only `Communicator::deregister` ends the registration early"]
pub struct Registration {
    /// The backend's number for the registration, unless it had no use for the memory.
    id: Option<u64>,
    /// This identifies the communicator.
    health: Weak<Health>,
}

impl Communicator {
    /// Registers `memory` with the vendor's library, whose fastest kernels and transports need that.
    /// It does nothing on the CPU, with an old library, and between threads that share a GPU. An
    /// error of the library fails the communicator.
    ///
    /// A window must be memory from [`Device::registrable_zeros`](crate::Device::registrable_zeros).
    /// All ranks register their windows together and in the same order, and the rule of
    /// [`window`](Self::window) about offsets applies.
    ///
    /// ```
    /// use ccl::{AsBuffer, RegistrationKind};
    ///
    /// # ccl::launch().workers(2).threads(|comm| {
    /// let mut x = comm.device().registrable_zeros::<f32>(1024)?;
    /// // SAFETY: `x` outlives the registration.
    /// let window = unsafe { comm.register(x.as_raw(), RegistrationKind::Window) }?;
    /// comm.all_reduce(&mut x, ccl::ReduceOp::Sum)?;
    /// comm.synchronize()?;
    /// comm.deregister(window)
    /// # })?; Ok::<(), ccl::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// The memory stays alive until it is deregistered, or the communicator is closed. It is not
    /// deregistered while a call on it is queued, or a graph could replay one.
    pub unsafe fn register(
        &self,
        memory: RawBuffer<'_>,
        kind: RegistrationKind,
    ) -> Result<Registration> {
        self.refuse_inherited()?;
        self.require_healthy()?;
        memory.require_device(self.device(), "registered memory")?;
        let id = match memory.is_empty() || memory.is_host_slice() {
            true => None,
            // SAFETY: the caller's promise.
            false => unsafe { self.shared.backend.register(memory.span, kind) }?,
        };
        if id.is_some() && kind == RegistrationKind::Window {
            self.shared.has_windows.store(true, Ordering::Relaxed);
        }
        Ok(Registration { id, health: Arc::downgrade(&self.shared.health) })
    }

    /// Ends a registration with this communicator. It succeeds on a failed communicator too.
    pub fn deregister(&self, registration: Registration) -> Result<()> {
        self.refuse_inherited()?;
        if registration.health.as_ptr() != Arc::as_ptr(&self.shared.health) {
            return Err(Error::invalid("the memory is registered with another communicator"));
        }
        registration.id.map_or(Ok(()), |id| self.shared.backend.deregister(id))
    }
}
