//! Conversions from the handle types of the vendors' Rust bindings.

#[cfg(feature = "nccl")]
mod cudarc {
    use std::sync::Arc;

    use ccl_core::{DType, DeviceKind, Element, RawEvent, RawStream, Result, ensure};
    use ccl_nccl::cudarc::driver::{
        CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
        SyncOnDrop,
    };

    use crate::device::{
        AsBuffer, AsBufferMut, Device, ForeignBuffer, Owner, RawBuffer, RawBufferMut, Stream,
    };

    impl Stream {
        /// Wraps a stream of cudarc, and keeps it alive. The stream must be in the primary context
        /// of `device`.
        ///
        /// The result cannot be part of a [`capture`](Self::capture), whose graph could not keep
        /// alive the slices of cudarc's calls; for that, use [`from_raw`](Self::from_raw). A
        /// capture that cudarc begins on the stream is yours, as described there: like cudarc's own
        /// calls, ours do not keep a `CudaSlice` alive for that graph.
        pub fn from_cudarc(device: &Device, stream: &Arc<CudaStream>) -> Result<Self> {
            let (backend, ordinal) = (backend_of(stream), stream.context().ordinal());
            let (kind, ours) = (kind_of(stream), Some(device.backend().device_kind()));
            let is_here = kind == ours && ordinal == device.ordinal();
            ensure!(is_here, "the stream is on {backend}:{ordinal}, not on {device}");
            let raw = RawStream(stream.cu_stream().cast());
            Ok(Self::new(device, raw, Some(Box::new(stream.clone()))))
        }
    }

    fn kind_of(stream: &CudaStream) -> Option<DeviceKind> {
        stream.context().is_primary().then_some(DeviceKind::Cuda)
    }

    fn backend_of(stream: &CudaStream) -> &'static &'static str {
        if stream.context().is_primary() { &"nccl" } else { &"a non-primary context of nccl" }
    }

    /// Views a slice of cudarc. Asking cudarc for the pointer has made `stream` wait for earlier
    /// use, and has given the event that cudarc would record after our work. We record it instead,
    /// once that work is queued.
    fn view<'a, T: Element>(
        stream: &CudaStream,
        len: usize,
        (address, mut after): (u64, SyncOnDrop),
    ) -> RawBuffer<'a> {
        let event = match &mut after {
            SyncOnDrop::Record(record) => record.take().map(|(event, _)| event.cu_event().cast()),
            SyncOnDrop::Sync(_) => None,
        };
        let foreign = ForeignBuffer {
            kind: kind_of(stream),
            backend: backend_of(stream),
            ordinal: stream.context().ordinal() as u32,
            stream: RawStream(stream.cu_stream().cast()),
            event: RawEvent(event.unwrap_or_default()),
        };
        RawBuffer::of(address as *mut T, len, Owner::Foreign(foreign))
    }

    macro_rules! readable {
        ($($type:ty),*) => {$(
            impl<T: Element> AsBuffer for $type {
                fn as_raw(&self) -> RawBuffer<'_> {
                    let stream = DeviceSlice::stream(self);
                    view::<T>(stream, self.len(), self.device_ptr(stream))
                }
            }
        )*};
    }
    readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);

    macro_rules! writable {
        ($($type:ty),*) => {$(
            impl<T: Element> AsBufferMut for $type {
                fn as_raw_mut(&mut self) -> RawBufferMut<'_> {
                    // Any byte may arrive, and cudarc would download it as a bool unchecked.
                    const {
                        let is_bool = matches!(T::DTYPE, DType::Bool);
                        assert!(!is_bool, "cudarc's bools cannot be written; use u8");
                    }
                    let stream = DeviceSlice::stream(self).clone();
                    RawBufferMut(view::<T>(&stream, self.len(), self.device_ptr_mut(&stream)))
                }
            }
        )*};
    }
    writable!(CudaSlice<T>, CudaViewMut<'_, T>);
}

#[cfg(feature = "hip-sys")]
impl super::Stream {
    /// Borrows a stream of the hip-sys crate.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn from_hip_sys(
        device: &super::Device,
        stream: ccl_rccl::hip_sys::hiprt::hipStream_t,
    ) -> Self {
        // SAFETY: the caller's contract.
        unsafe { Self::from_raw(device, stream.cast()) }
    }
}
