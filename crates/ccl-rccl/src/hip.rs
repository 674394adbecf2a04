//! Implements [`Vendor`] for AMD: the names of its libraries, and HIP's calls.
//!
//! HIP's memory pools are not used. In ROCm 6.3 and 7 their allocations can fail, crash, or read as
//! zeros after they were written, and only at times, so no self-test would tell.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null, null_mut, without_provenance_mut};
use std::sync::LazyLock;

use ccl_core::{DeviceInfo, LibraryInfo, LinkKind, RawEvent, RawStream, Result};
use ccl_gpu::compiler::CompilerNames;
use ccl_gpu::discovery::{Folders, Search};
use ccl_gpu::vendor::{
    CaptureMode, Context, DeviceProperties, Graph, GraphDefinition, HostFn, IpcHandle, Kernel,
    LaunchConfig, Module, Node, copy_nodes, describe_gpu, device_error, output,
};
use ccl_gpu::{SharedObject, Vendor, ffi};

use crate::api::{self, Runtime, hipError_t, hipIpcMemHandle_t, hipUUID};
use crate::hive;

/// The loaded HIP runtime.
pub struct Hip {
    runtime: Runtime,
    object: SharedObject,
}

const FOLDERS: Option<Folders> = Some(Folders {
    root_variables: &["ROCM_PATH", "ROCM_HOME", "HIP_PATH"],
    root: "/opt/rocm",
    wheels: &["torch/lib", "_rocm_sdk_core/lib", "_rocm_sdk_devel/lib"],
});

const RUNTIME: Search = Search {
    name: "the HIP runtime",
    variable: Some("CCL_HIP_LIBRARY"),
    sonames: &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"],
    marker: "hipGetDeviceCount",
    folders: FOLDERS,
    advice: "install ROCm 6 or 7",
};

/// Calls the runtime and checks the status.
macro_rules! call {
    ($hip:ident.$function:ident($($argument:expr),*)) => {{
        // SAFETY: results go to locals, and the contract of `Vendor` covers handles and memory.
        let status = unsafe { ($hip.runtime.$function)($($argument),*) };
        $hip.check(stringify!($function), status)
    }};
}

impl Hip {
    #[inline]
    fn check(&self, call: &str, status: hipError_t) -> Result<()> {
        if status == api::hipSuccess {
            return Ok(());
        }
        // SAFETY: the function returns a static string for any status.
        let text = unsafe { ffi::string((self.runtime.hipGetErrorString)(status)) };
        Err(device_error(call, "HIP", status.0, &text))
    }
}

// SAFETY: each method is HIP's counterpart of the CUDA driver's function.
unsafe impl Vendor for Hip {
    const NAME: &str = "rccl";
    const DEVICE_KIND: ccl_core::DeviceKind = ccl_core::DeviceKind::Rocm;
    const RUNTIME: Search = RUNTIME;
    const COLLECTIVES: Search = Search {
        name: "RCCL",
        variable: Some("CCL_RCCL_LIBRARY"),
        sonames: &["librccl.so.1", "librccl.so"],
        marker: "ncclGetVersion",
        folders: FOLDERS,
        advice: "install ROCm's rccl package",
    };
    const COMPILER: CompilerNames = CompilerNames {
        search: Search {
            name: "hiprtc",
            variable: None,
            sonames: &["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"],
            marker: "hiprtcVersion",
            ..RUNTIME
        },
        alias: |symbol| symbol.replace("nvrtc", "hiprtc").replace("CUBIN", "Code"),
        builtins: "libhiprtc-builtins.so.",
    };
    const VISIBILITY: &[&str] =
        &["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];
    const MAX_HW_QUEUES: (&str, &str) = ("GPU_MAX_HW_QUEUES", "16");
    const KERNELS_BY_DEFAULT: bool = false;

    fn get() -> Result<&'static Self> {
        static HIP: LazyLock<Result<Hip>> = LazyLock::new(|| {
            let object = RUNTIME.load(None)?;
            // SAFETY: the table follows hip_runtime_api.h, and `object` is never unloaded.
            let runtime = unsafe { Runtime::load(|symbol| object.symbol(symbol)) }
                .map_err(|symbol| object.missing_symbol(symbol, "ROCm 6"))?;
            Ok(Hip { runtime, object })
        });
        HIP.as_ref().map_err(Clone::clone)
    }

    fn library(&self) -> LibraryInfo {
        let version = match output(0, |version| call!(self.hipRuntimeGetVersion(version))) {
            Ok(n) => format!("{}.{}.{}", n / 10_000_000, n / 100_000 % 100, n % 100_000),
            Err(_) => "unknown".into(),
        };
        self.object.info("HIP runtime", version, Runtime::FUNCTIONS)
    }

    // Devices

    fn device_count(&self) -> Result<usize> {
        match output(0, |count| call!(self.hipGetDeviceCount(count))) {
            Err(error) if error.code() == Some(api::hipErrorNoDevice.0) => Ok(0),
            count => Ok(count? as usize),
        }
    }

    fn device_info(&self, ordinal: c_int) -> Result<DeviceInfo> {
        let device = output(0, |device| call!(self.hipDeviceGet(device, ordinal)))?;
        let (mut name, mut uuid, mut bus) = ([0_u8; 256], hipUUID { bytes: [0; 16] }, [0_u8; 32]);
        call!(self.hipDeviceGetName(name.as_mut_ptr().cast(), 256, device))?;
        call!(self.hipDeviceGetUuid(&mut uuid, device))?;
        call!(self.hipDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 32, ordinal))?;
        Ok(describe_gpu(&name, uuid.bytes, &bus))
    }

    fn can_access(&self, from: c_int, to: c_int) -> Result<bool> {
        Ok(output(0, |can| call!(self.hipDeviceCanAccessPeer(can, from, to)))? != 0)
    }

    fn enable_access(&self, peer: c_int) -> Result<()> {
        let enabled = call!(self.hipDeviceEnablePeerAccess(peer, 0));
        // This clears the status, which the program's next `hipGetLastError` would otherwise get.
        let _ = call!(self.hipGetLastError());
        let already = Some(api::hipErrorPeerAccessAlreadyEnabled.0);
        enabled.or_else(|error| if error.code() == already { Ok(()) } else { Err(error) })
    }

    fn device_properties(&self, ordinal: c_int) -> Result<DeviceProperties> {
        let which = api::hipDeviceAttributeMultiprocessorCount;
        let count = output(0, |count| call!(self.hipDeviceGetAttribute(count, which, ordinal)))?;
        Ok(DeviceProperties { processors: count as usize, clusters: false })
    }

    fn link_kind(&self, from: (&DeviceInfo, c_int), to: (&DeviceInfo, Option<c_int>)) -> LinkKind {
        let (from, Some(to)) = (from.1, to.1) else {
            return hive::link("/sys/bus/pci/devices".as_ref(), from.0, to.0);
        };
        match output(0, |kind| call!(self.hipExtGetLinkTypeAndHopCount(from, to, kind, &mut 0))) {
            Ok(api::HSA_AMD_LINK_INFO_TYPE_XGMI) => LinkKind::Xgmi,
            Ok(api::HSA_AMD_LINK_INFO_TYPE_PCIE) => LinkKind::Pcie,
            _ => LinkKind::Unknown,
        }
    }

    // Contexts

    #[inline]
    fn primary_context(&self, ordinal: c_int) -> Result<Context> {
        Ok(Context(without_provenance_mut(ordinal as usize)))
    }

    #[inline]
    fn current_context(&self) -> Result<Context> {
        self.primary_context(self.current_ordinal()?)
    }

    #[inline]
    fn current_ordinal(&self) -> Result<c_int> {
        output(0, |ordinal| call!(self.hipGetDevice(ordinal)))
    }

    #[inline]
    unsafe fn set_context(&self, context: Context) -> Result<()> {
        call!(self.hipSetDevice(context.0.addr() as c_int))
    }

    // Memory

    fn malloc(&self, bytes: usize) -> Result<*mut u8> {
        Ok(output(null_mut(), |memory| call!(self.hipMalloc(memory, bytes)))?.cast())
    }

    /// Ordinary memory is coherent between devices only from one kernel to the next.
    fn malloc_shared(&self, bytes: usize) -> Result<*mut u8> {
        let flags = api::hipDeviceMallocUncached;
        Ok(output(null_mut(), |new| call!(self.hipExtMallocWithFlags(new, bytes, flags)))?.cast())
    }

    fn malloc_host(&self, bytes: usize) -> Result<*mut u8> {
        let flags =
            api::hipHostMallocPortable | api::hipHostMallocMapped | api::hipHostMallocCoherent;
        Ok(output(null_mut(), |new| call!(self.hipHostMalloc(new, bytes, flags)))?.cast())
    }

    unsafe fn register_host(&self, memory: *mut u8, bytes: usize) -> Result<*mut u8> {
        let flags = api::hipHostRegisterPortable | api::hipHostRegisterMapped;
        call!(self.hipHostRegister(memory.cast(), bytes, flags))?;
        Ok(output(null_mut(), |at| call!(self.hipHostGetDevicePointer(at, memory.cast(), 0)))?
            .cast())
    }

    unsafe fn unregister_host(&self, memory: *mut u8) -> Result<()> {
        call!(self.hipHostUnregister(memory.cast()))
    }

    unsafe fn free(&self, memory: *mut u8) -> Result<()> {
        call!(self.hipFree(memory.cast()))
    }

    // Fills and copies

    unsafe fn zero(&self, memory: *mut u8, bytes: usize, stream: RawStream) -> Result<()> {
        call!(self.hipMemsetAsync(memory.cast(), 0, bytes, stream))
    }

    unsafe fn fill(&self, memory: *mut u8, value: u32, count: usize, on: RawStream) -> Result<()> {
        call!(self.hipMemsetD32Async(memory.cast(), value as c_int, count, on))
    }

    unsafe fn copy(&self, from: *const u8, to: *mut u8, bytes: usize, on: RawStream) -> Result<()> {
        call!(self.hipMemcpyAsync(to.cast(), from.cast(), bytes, api::hipMemcpyDefault, on))
    }

    // Streams

    fn priority_range(&self) -> Result<(c_int, c_int)> {
        output((0, 0), |(least, most)| call!(self.hipDeviceGetStreamPriorityRange(least, most)))
    }

    fn create_stream(&self, priority: c_int) -> Result<RawStream> {
        let flags = api::hipStreamNonBlocking;
        output(RawStream::NULL, |new| call!(self.hipStreamCreateWithPriority(new, flags, priority)))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        call!(self.hipStreamDestroy(stream))
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        call!(self.hipStreamSynchronize(stream))
    }

    unsafe fn call_host(&self, function: HostFn, data: *mut c_void, on: RawStream) -> Result<()> {
        call!(self.hipLaunchHostFunc(on, function, data))
    }

    // Events

    /// Every event is timed, because `is_complete` needs that. HIP takes the time for any event
    /// anyway.
    fn create_event(&self, _timed: bool) -> Result<RawEvent> {
        let flags = api::hipEventDefault;
        output(RawEvent(null_mut()), |event| call!(self.hipEventCreateWithFlags(event, flags)))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call!(self.hipEventDestroy(event))
    }

    #[inline]
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        call!(self.hipEventRecord(event, stream))
    }

    unsafe fn queue_wait(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        call!(self.hipStreamWaitEvent(stream, event, 0))
    }

    /// `hipEventQuery` ruins a capture of the stream that the event was recorded on, even one that
    /// began later. The time from an event to itself gives the same answer, and looks at no stream.
    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the caller passes a live event, and the result goes to a local.
        match unsafe { (self.runtime.hipEventElapsedTime)(&mut 0.0, event, event) } {
            api::hipErrorNotReady => Ok(false),
            // The event has never been recorded. The status is cleared, so that the program's next
            // `hipGetLastError` does not get it.
            api::hipErrorInvalidHandle => {
                let _ = call!(self.hipGetLastError());
                Ok(true)
            }
            status => self.check("hipEventElapsedTime", status).map(|()| true),
        }
    }

    unsafe fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Result<f32> {
        output(0.0, |ms| call!(self.hipEventElapsedTime(ms, start, end)))
    }

    // Capturing and launching graphs

    fn swap_capture_mode(&self, mode: CaptureMode) -> Result<CaptureMode> {
        output(mode, |mode| call!(self.hipThreadExchangeStreamCaptureMode(mode)))
    }

    #[inline]
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let none = api::hipStreamCaptureStatusNone;
        Ok(output(none, |status| call!(self.hipStreamIsCapturing(stream, status)))? != none)
    }

    unsafe fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Result<()> {
        call!(self.hipStreamBeginCapture(stream, mode))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<Graph> {
        let (mut graph, mut ready) = (GraphDefinition(null_mut()), Graph(null_mut()));
        call!(self.hipStreamEndCapture(stream, &mut graph))?;
        let made = call!(self.hipGraphInstantiateWithFlags(&mut ready, graph, 0));
        made.and(call!(self.hipGraphDestroy(graph))).map(|()| ready)
    }

    unsafe fn launch_graph(&self, graph: Graph, stream: RawStream) -> Result<()> {
        call!(self.hipGraphLaunch(graph, stream))
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        call!(self.hipGraphExecDestroy(graph))
    }

    // Editing a graph during its capture

    unsafe fn capture_info(&self, stream: RawStream) -> Result<(u64, GraphDefinition)> {
        output((0, GraphDefinition(null_mut())), |(id, graph)| {
            call!(self.hipStreamGetCaptureInfo_v2(
                stream,
                &mut Default::default(),
                id,
                graph,
                null_mut(),
                null_mut()
            ))
        })
    }

    unsafe fn capture_dependencies(&self, stream: RawStream) -> Result<Vec<Node>> {
        let (id, graph) = (&mut 0, &mut GraphDefinition(null_mut()));
        let list = output((null(), 0), |(first, count)| {
            call!(self.hipStreamGetCaptureInfo_v2(
                stream,
                &mut Default::default(),
                id,
                graph,
                first,
                count
            ))
        })?;
        // SAFETY: the list lasts until the next call on the stream.
        Ok(unsafe { copy_nodes(list) })
    }

    unsafe fn add_capture_dependencies(&self, stream: RawStream, nodes: &[Node]) -> Result<()> {
        let (list, add) = (nodes.as_ptr().cast_mut(), api::hipStreamAddCaptureDependencies);
        call!(self.hipStreamUpdateCaptureDependencies(stream, list, nodes.len(), add))
    }

    unsafe fn add_wait_node(&self, graph: GraphDefinition, event: RawEvent) -> Result<Node> {
        output(Node(null_mut()), |node| {
            call!(self.hipGraphAddEventWaitNode(node, graph, null(), 0, event))
        })
    }

    unsafe fn add_record_node(&self, graph: GraphDefinition, event: RawEvent) -> Result<Node> {
        output(Node(null_mut()), |node| {
            call!(self.hipGraphAddEventRecordNode(node, graph, null(), 0, event))
        })
    }

    unsafe fn add_edge(&self, graph: GraphDefinition, from: Node, to: Node) -> Result<()> {
        call!(self.hipGraphAddDependencies(graph, &from, &to, 1))
    }

    unsafe fn remove_edge(&self, graph: GraphDefinition, from: Node, to: Node) -> Result<()> {
        call!(self.hipGraphRemoveDependencies(graph, &from, &to, 1))
    }

    // Memory between processes

    unsafe fn export_memory(&self, memory: *mut u8) -> Result<IpcHandle> {
        let mut handle = hipIpcMemHandle_t { reserved: [0; 64] };
        call!(self.hipIpcGetMemHandle(&mut handle, memory.cast())).map(|()| handle.reserved)
    }

    unsafe fn import_memory(&self, reserved: IpcHandle) -> Result<*mut u8> {
        let (handle, flags) = (hipIpcMemHandle_t { reserved }, api::hipIpcMemLazyEnablePeerAccess);
        Ok(output(null_mut(), |new| call!(self.hipIpcOpenMemHandle(new, handle, flags)))?.cast())
    }

    unsafe fn close_memory(&self, memory: *mut u8) -> Result<()> {
        call!(self.hipIpcCloseMemHandle(memory.cast()))
    }

    // Kernels

    /// hiprtc targets the current device, whose architecture only a versioned struct would tell us.
    fn target_option(&self, _ordinal: c_int) -> Result<Option<String>> {
        Ok(None)
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<Module> {
        output(Module(null_mut()), |new| call!(self.hipModuleLoadData(new, image.as_ptr().cast())))
    }

    unsafe fn unload_module(&self, module: Module) -> Result<()> {
        call!(self.hipModuleUnload(module))
    }

    unsafe fn kernel(&self, module: Module, name: &CStr) -> Result<Kernel> {
        output(Kernel(null_mut()), |new| {
            call!(self.hipModuleGetFunction(new, module, name.as_ptr()))
        })
    }

    unsafe fn launch(
        &self,
        f: Kernel,
        LaunchConfig { blocks, threads, shared_bytes: shared }: LaunchConfig,
        arguments: &mut [*mut c_void],
        on: RawStream,
    ) -> Result<()> {
        let (list, extra) = (arguments.as_mut_ptr(), null_mut());
        call!(self.hipModuleLaunchKernel(f, blocks, 1, 1, threads, 1, 1, shared, on, list, extra))
    }
}
