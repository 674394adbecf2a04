//! Implements [`Vendor`] for NVIDIA: the names of its libraries, and the driver's calls through
//! cudarc.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{from_mut, from_ref, null, null_mut};
use std::sync::LazyLock;

use ccl_core::{DeviceInfo, LibraryInfo, LinkKind, RawEvent, RawStream, Result};
use ccl_gpu::compiler::CompilerNames;
use ccl_gpu::discovery::{Folders, Search};
use ccl_gpu::vendor::{
    CaptureMode, Context, DeviceProperties, Graph, GraphDefinition, HostFn, IpcHandle, Kernel,
    LaunchConfig, Module, Node, Pool, PoolAccess, PoolProperties, copy_nodes, describe_gpu,
    device_error, output,
};
use ccl_gpu::{SharedObject, Vendor, ffi};
use cudarc::driver::sys::{
    self, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUevent_flags, CUresult, CUstream,
    CUstreamCaptureStatus,
};

/// The loaded CUDA driver. Having a value of this type proves that cudarc will find every function
/// that we call.
pub struct Cuda {
    driver: Driver,
    object: SharedObject,
}

ccl_gpu::functions! {
    /// The functions that cudarc declares only for some toolkits, or with enums that cannot hold
    /// every value. `cuDeviceGetUuid_v2` is as new as any function that we require, so a driver
    /// that has it has all the others.
    pub struct Driver;
    fn cuInit(u32) -> c_int;
    fn cuDriverGetVersion(*mut c_int) -> c_int;
    fn cuGetErrorString(c_int, *mut *const c_char) -> c_int;
    fn cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice) -> c_int;
    fn cuEventElapsedTime(*mut f32, CUevent, CUevent) -> c_int;
    fn cuThreadExchangeStreamCaptureMode(*mut CaptureMode) -> c_int;
    fn cuStreamBeginCapture_v2(CUstream, CaptureMode) -> c_int;
    fn cuStreamGetCaptureInfo_v2(
        CUstream, *mut c_int, *mut u64, *mut GraphDefinition, *mut *const Node, *mut usize
    ) -> c_int;
    fn cuStreamUpdateCaptureDependencies(CUstream, *mut Node, usize, c_uint) -> c_int;
    fn cuGraphAddEventWaitNode(*mut Node, GraphDefinition, *const Node, usize, CUevent) -> c_int;
    fn cuGraphAddEventRecordNode(*mut Node, GraphDefinition, *const Node, usize, CUevent) -> c_int;
    fn cuGraphAddDependencies(GraphDefinition, *const Node, *const Node, usize) -> c_int;
    fn cuGraphRemoveDependencies(GraphDefinition, *const Node, *const Node, usize) -> c_int;
    optional("holding a failed call's stream without a kernel", "11.7")
    fn cuStreamWaitValue64_v2(CUstream, CUdeviceptr, u64, c_uint) -> c_int;
}

const ADD_DEPENDENCIES: c_uint =
    sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_ADD_CAPTURE_DEPENDENCIES as c_uint;

const DRIVER: Search = Search {
    name: "the CUDA driver",
    variable: None,
    sonames: &["libcuda.so.1"],
    marker: "cuInit",
    folders: None,
    advice: "install the NVIDIA driver, or start the container with access to the GPUs",
};

const fn folders(wheels: &'static [&'static str]) -> Option<Folders> {
    Some(Folders { root_variables: &["CUDA_HOME", "CUDA_PATH"], root: "/usr/local/cuda", wheels })
}

const _: () = assert!(size_of::<PoolProperties>() == size_of::<sys::CUmemPoolProps>());
const _: () = assert!(size_of::<PoolAccess>() == size_of::<sys::CUmemAccessDesc>());

/// Calls the driver, through cudarc or through [`Driver`], and checks the status.
macro_rules! call {
    ($cuda:ident, sys::$function:ident($($argument:expr),*)) => {
        call!(@ $cuda, $function, sys::$function, $($argument),*)
    };
    ($cuda:ident, $function:ident($($argument:expr),*)) => {
        call!(@ $cuda, $function, $cuda.driver.$function, $($argument),*)
    };
    (@ $cuda:ident, $name:ident, $function:expr, $($argument:expr),*) => {{
        let function = $function;
        // SAFETY: results go to locals, and the contract of `Vendor` covers handles and memory.
        let status = unsafe { function($($argument),*) };
        $cuda.check(stringify!($name), status as c_int)
    }};
}

impl Cuda {
    #[inline]
    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == CUresult::CUDA_SUCCESS as c_int {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: the function gives a static string, or null for an unknown status.
        let text = unsafe {
            (self.driver.cuGetErrorString)(status, &mut text);
            ffi::string(text)
        };
        Err(device_error(call, "CUDA", status, &text))
    }

    fn device(&self, ordinal: c_int) -> Result<CUdevice> {
        output(0, |device| call!(self, sys::cuDeviceGet(device, ordinal)))
    }

    fn attribute(&self, ordinal: c_int, which: CUdevice_attribute) -> Result<c_int> {
        let device = self.device(ordinal)?;
        output(0, |value| call!(self, sys::cuDeviceGetAttribute(value, which, device)))
    }
}

fn address(memory: *const u8) -> CUdeviceptr {
    memory.expose_provenance() as CUdeviceptr
}

fn pointer(address: CUdeviceptr) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

// SAFETY: each method is the driver's own function.
unsafe impl Vendor for Cuda {
    const NAME: &str = "nccl";
    const DEVICE_KIND: ccl_core::DeviceKind = ccl_core::DeviceKind::Cuda;
    const RUNTIME: Search = DRIVER;
    const COLLECTIVES: Search = Search {
        name: "NCCL",
        variable: Some("CCL_NCCL_LIBRARY"),
        sonames: &["libnccl.so.2", "libnccl.so"],
        marker: "ncclGetVersion",
        folders: folders(&["nvidia/nccl/lib"]),
        advice: "install it (pip's nvidia-nccl-cu12 or -cu13, conda's nccl, or libnccl2)",
    };
    const COMPILER: CompilerNames = CompilerNames {
        search: Search {
            name: "NVRTC",
            variable: None,
            sonames: &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", "libnvrtc.so"],
            marker: "nvrtcVersion",
            folders: folders(&["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"]),
            advice: "install the CUDA toolkit, or pip's nvidia-cuda-nvrtc",
        },
        alias: str::to_owned,
        builtins: "libnvrtc-builtins.so.",
    };
    const VISIBILITY: &[&str] = &["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"];
    const MAX_HW_QUEUES: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    const KERNELS_BY_DEFAULT: bool = true;

    fn get() -> Result<&'static Self> {
        static CUDA: LazyLock<Result<Cuda>> = LazyLock::new(|| {
            let object = DRIVER.load(None)?;
            // SAFETY: the table follows cuda.h, and `object` is never unloaded.
            let driver = unsafe { Driver::load(|symbol| object.symbol(symbol)) }
                .map_err(|symbol| object.missing_symbol(symbol, "NVIDIA driver 470"))?;
            Ok(Cuda { driver, object })
        });
        CUDA.as_ref().map_err(Clone::clone)
    }

    fn library(&self) -> LibraryInfo {
        let version = output(0, |version| call!(self, cuDriverGetVersion(version))).unwrap_or(0);
        let version = format!("{}.{}", version / 1000, version % 1000 / 10);
        self.object.info("CUDA driver", version, Driver::FUNCTIONS)
    }

    // Devices

    fn device_count(&self) -> Result<usize> {
        match call!(self, cuInit(0)) {
            Err(error) if error.code() == Some(CUresult::CUDA_ERROR_NO_DEVICE as c_int) => {
                return Ok(0);
            }
            started => started?,
        }
        output(0, |count| call!(self, sys::cuDeviceGetCount(count))).map(|count| count as usize)
    }

    fn device_info(&self, ordinal: c_int) -> Result<DeviceInfo> {
        let (device, mut name, mut bus) = (self.device(ordinal)?, [0_u8; 256], [0_u8; 32]);
        call!(self, sys::cuDeviceGetName(name.as_mut_ptr().cast(), 256, device))?;
        call!(self, sys::cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 32, device))?;
        let uuid = output([0; 16], |uuid| call!(self, cuDeviceGetUuid_v2(uuid, device)))?;
        Ok(describe_gpu(&name, uuid, &bus))
    }

    fn can_access(&self, from: c_int, to: c_int) -> Result<bool> {
        let (from, to) = (self.device(from)?, self.device(to)?);
        Ok(output(0, |can| call!(self, sys::cuDeviceCanAccessPeer(can, from, to)))? != 0)
    }

    fn enable_access(&self, peer: c_int) -> Result<()> {
        let (peer, already) =
            (self.primary_context(peer)?, CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
        match call!(self, sys::cuCtxEnablePeerAccess(peer.0.cast(), 0)) {
            Err(error) if error.code() == Some(already as c_int) => Ok(()),
            enabled => enabled,
        }
    }

    fn device_properties(&self, ordinal: c_int) -> Result<DeviceProperties> {
        let get = |which| self.attribute(ordinal, which);
        Ok(DeviceProperties {
            processors: get(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            clusters: get(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? >= 9,
        })
    }

    fn link_kind(&self, from: (&DeviceInfo, c_int), to: (&DeviceInfo, Option<c_int>)) -> LinkKind {
        crate::nvml::link(from.0, to.0).unwrap_or_default()
    }

    // Contexts

    fn primary_context(&self, ordinal: c_int) -> Result<Context> {
        let device = self.device(ordinal)?;
        output(null_mut(), |context| call!(self, sys::cuDevicePrimaryCtxRetain(context, device)))
            .map(|context| Context(context.cast()))
    }

    #[inline]
    fn current_context(&self) -> Result<Context> {
        output(null_mut(), |context| call!(self, sys::cuCtxGetCurrent(context)))
            .map(|context| Context(context.cast()))
    }

    fn current_ordinal(&self) -> Result<c_int> {
        if self.current_context()?.0.is_null() {
            return Ok(0);
        }
        // A device's handle is its ordinal.
        output(0, |device| call!(self, sys::cuCtxGetDevice(device)))
    }

    #[inline]
    unsafe fn set_context(&self, context: Context) -> Result<()> {
        call!(self, sys::cuCtxSetCurrent(context.0.cast()))
    }

    // Memory

    fn malloc(&self, bytes: usize) -> Result<*mut u8> {
        output(0, |memory| call!(self, sys::cuMemAlloc_v2(memory, bytes))).map(pointer)
    }

    fn malloc_host(&self, bytes: usize) -> Result<*mut u8> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        Ok(output(null_mut(), |new| call!(self, sys::cuMemHostAlloc(new, bytes, flags)))?.cast())
    }

    unsafe fn register_host(&self, memory: *mut u8, bytes: usize) -> Result<*mut u8> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        call!(self, sys::cuMemHostRegister_v2(memory.cast(), bytes, flags))?;
        output(0, |at| call!(self, sys::cuMemHostGetDevicePointer_v2(at, memory.cast(), 0)))
            .map(pointer)
    }

    unsafe fn unregister_host(&self, memory: *mut u8) -> Result<()> {
        call!(self, sys::cuMemHostUnregister(memory.cast()))
    }

    unsafe fn free(&self, memory: *mut u8) -> Result<()> {
        call!(self, sys::cuMemFree_v2(address(memory)))
    }

    // Memory pools

    fn create_pool(&self, properties: &PoolProperties) -> Result<Pool> {
        let properties = from_ref(properties).cast();
        output(null_mut(), |pool| call!(self, sys::cuMemPoolCreate(pool, properties)))
            .map(|pool| Pool(pool.cast()))
    }

    unsafe fn set_pool_reserve(&self, pool: Pool, mut bytes: u64) -> Result<()> {
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let bytes = from_mut(&mut bytes).cast();
        call!(self, sys::cuMemPoolSetAttribute(pool.0.cast(), attribute, bytes))
    }

    unsafe fn share_pool(&self, pool: Pool, access: &PoolAccess) -> Result<()> {
        call!(self, sys::cuMemPoolSetAccess(pool.0.cast(), from_ref(access).cast(), 1))
    }

    unsafe fn alloc_async(&self, pool: Pool, bytes: usize, stream: RawStream) -> Result<*mut u8> {
        let (pool, stream) = (pool.0.cast(), stream.0.cast());
        output(0, |memory| call!(self, sys::cuMemAllocFromPoolAsync(memory, bytes, pool, stream)))
            .map(pointer)
    }

    unsafe fn free_async(&self, memory: *mut u8, stream: RawStream) -> Result<()> {
        call!(self, sys::cuMemFreeAsync(address(memory), stream.0.cast()))
    }

    // Fills and copies

    unsafe fn zero(&self, memory: *mut u8, bytes: usize, stream: RawStream) -> Result<()> {
        call!(self, sys::cuMemsetD8Async(address(memory), 0, bytes, stream.0.cast()))
    }

    unsafe fn fill(&self, memory: *mut u8, value: u32, count: usize, on: RawStream) -> Result<()> {
        call!(self, sys::cuMemsetD32Async(address(memory), value, count, on.0.cast()))
    }

    unsafe fn copy(&self, from: *const u8, to: *mut u8, bytes: usize, on: RawStream) -> Result<()> {
        call!(self, sys::cuMemcpyAsync(address(to), address(from), bytes, on.0.cast()))
    }

    // Streams

    fn priority_range(&self) -> Result<(c_int, c_int)> {
        output((0, 0), |(least, most)| call!(self, sys::cuCtxGetStreamPriorityRange(least, most)))
    }

    fn create_stream(&self, priority: c_int) -> Result<RawStream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        output(null_mut(), |new| call!(self, sys::cuStreamCreateWithPriority(new, flags, priority)))
            .map(|stream| RawStream(stream.cast()))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        call!(self, sys::cuStreamDestroy_v2(stream.0.cast()))
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        call!(self, sys::cuStreamSynchronize(stream.0.cast()))
    }

    unsafe fn call_host(&self, function: HostFn, data: *mut c_void, on: RawStream) -> Result<()> {
        call!(self, sys::cuLaunchHostFunc(on.0.cast(), Some(function), data))
    }

    #[inline]
    unsafe fn wait_value(&self, word: *mut u8, value: u64, stream: RawStream) -> Result<()> {
        const AT_LEAST: c_uint = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as c_uint;
        let Some(wait) = self.driver.cuStreamWaitValue64_v2 else {
            return Err(self.object.missing_symbol("cuStreamWaitValue64_v2", "NVIDIA driver 515"));
        };
        call!(@ self, cuStreamWaitValue64_v2, wait, stream.0.cast(), address(word), value, AT_LEAST)
    }

    // Events

    fn create_event(&self, timed: bool) -> Result<RawEvent> {
        use CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
        let flags = if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
        output(null_mut(), |event| call!(self, sys::cuEventCreate(event, flags as u32)))
            .map(|event| RawEvent(event.cast()))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        call!(self, sys::cuEventDestroy_v2(event.0.cast()))
    }

    #[inline]
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        call!(self, sys::cuEventRecord(event.0.cast(), stream.0.cast()))
    }

    unsafe fn queue_wait(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        call!(self, sys::cuStreamWaitEvent(stream.0.cast(), event.0.cast(), 0))
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the caller passes a live event.
        match unsafe { sys::cuEventQuery(event.0.cast()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => self.check("cuEventQuery", status as c_int).map(|()| true),
        }
    }

    unsafe fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Result<f32> {
        output(0.0, |ms| call!(self, cuEventElapsedTime(ms, start.0.cast(), end.0.cast())))
    }

    // Capturing and launching graphs

    fn swap_capture_mode(&self, mode: CaptureMode) -> Result<CaptureMode> {
        output(mode, |mode| call!(self, cuThreadExchangeStreamCaptureMode(mode)))
    }

    #[inline]
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        output(none, |status| call!(self, sys::cuStreamIsCapturing(stream.0.cast(), status)))
            .map(|status| status != none)
    }

    unsafe fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Result<()> {
        call!(self, cuStreamBeginCapture_v2(stream.0.cast(), mode))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<Graph> {
        let (mut graph, mut ready) = (null_mut(), null_mut());
        call!(self, sys::cuStreamEndCapture(stream.0.cast(), &mut graph))?;
        let made = call!(self, sys::cuGraphInstantiateWithFlags(&mut ready, graph, 0));
        made.and(call!(self, sys::cuGraphDestroy(graph))).map(|()| Graph(ready.cast()))
    }

    unsafe fn launch_graph(&self, graph: Graph, stream: RawStream) -> Result<()> {
        call!(self, sys::cuGraphLaunch(graph.0.cast(), stream.0.cast()))
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        call!(self, sys::cuGraphExecDestroy(graph.0.cast()))
    }

    // Editing a graph during its capture

    unsafe fn capture_info(&self, stream: RawStream) -> Result<(u64, GraphDefinition)> {
        output((0, GraphDefinition(null_mut())), |(id, graph)| {
            call!(
                self,
                cuStreamGetCaptureInfo_v2(
                    stream.0.cast(),
                    &mut 0,
                    id,
                    graph,
                    null_mut(),
                    null_mut()
                )
            )
        })
    }

    unsafe fn capture_dependencies(&self, stream: RawStream) -> Result<Vec<Node>> {
        let (id, graph) = (&mut 0, &mut GraphDefinition(null_mut()));
        let list = output((null(), 0), |(first, count)| {
            call!(self, cuStreamGetCaptureInfo_v2(stream.0.cast(), &mut 0, id, graph, first, count))
        })?;
        // SAFETY: the list lasts until the next call on the stream.
        Ok(unsafe { copy_nodes(list) })
    }

    unsafe fn add_capture_dependencies(&self, stream: RawStream, nodes: &[Node]) -> Result<()> {
        let (list, add) = (nodes.as_ptr().cast_mut(), ADD_DEPENDENCIES);
        call!(self, cuStreamUpdateCaptureDependencies(stream.0.cast(), list, nodes.len(), add))
    }

    unsafe fn add_wait_node(&self, graph: GraphDefinition, event: RawEvent) -> Result<Node> {
        output(Node(null_mut()), |node| {
            call!(self, cuGraphAddEventWaitNode(node, graph, null(), 0, event.0.cast()))
        })
    }

    unsafe fn add_record_node(&self, graph: GraphDefinition, event: RawEvent) -> Result<Node> {
        output(Node(null_mut()), |node| {
            call!(self, cuGraphAddEventRecordNode(node, graph, null(), 0, event.0.cast()))
        })
    }

    unsafe fn add_edge(&self, graph: GraphDefinition, from: Node, to: Node) -> Result<()> {
        call!(self, cuGraphAddDependencies(graph, &from, &to, 1))
    }

    unsafe fn remove_edge(&self, graph: GraphDefinition, from: Node, to: Node) -> Result<()> {
        call!(self, cuGraphRemoveDependencies(graph, &from, &to, 1))
    }

    // Memory between processes

    unsafe fn export_memory(&self, memory: *mut u8) -> Result<IpcHandle> {
        output([0; 64], |handle| {
            call!(self, sys::cuIpcGetMemHandle(handle.as_mut_ptr().cast(), address(memory)))
        })
    }

    unsafe fn import_memory(&self, handle: IpcHandle) -> Result<*mut u8> {
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as c_char) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        output(0, |memory| call!(self, sys::cuIpcOpenMemHandle_v2(memory, handle, flags)))
            .map(pointer)
    }

    unsafe fn close_memory(&self, memory: *mut u8) -> Result<()> {
        call!(self, sys::cuIpcCloseMemHandle(address(memory)))
    }

    // Kernels

    fn target_option(&self, ordinal: c_int) -> Result<Option<String>> {
        let get = |which| self.attribute(ordinal, which);
        let major = get(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Some(format!("--gpu-architecture=sm_{major}{minor}")))
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<Module> {
        output(null_mut(), |new| call!(self, sys::cuModuleLoadData(new, image.as_ptr().cast())))
            .map(|module| Module(module.cast()))
    }

    unsafe fn unload_module(&self, module: Module) -> Result<()> {
        call!(self, sys::cuModuleUnload(module.0.cast()))
    }

    unsafe fn kernel(&self, module: Module, name: &CStr) -> Result<Kernel> {
        let (module, name) = (module.0.cast(), name.as_ptr());
        output(null_mut(), |kernel| call!(self, sys::cuModuleGetFunction(kernel, module, name)))
            .map(|kernel| Kernel(kernel.cast()))
    }

    unsafe fn launch(
        &self,
        kernel: Kernel,
        LaunchConfig { blocks, threads, shared_bytes: shared }: LaunchConfig,
        arguments: &mut [*mut c_void],
        stream: RawStream,
    ) -> Result<()> {
        let (f, on, list) = (kernel.0.cast(), stream.0.cast(), arguments.as_mut_ptr());
        call!(
            self,
            sys::cuLaunchKernel(f, blocks, 1, 1, threads, 1, 1, shared, on, list, null_mut())
        )
    }
}
