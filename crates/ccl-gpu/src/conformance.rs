//! The test program of each vendor crate, which checks its [`Vendor`] on a real device.
//!
//! Without a device the tests are skipped, unless `CCL_TEST_REQUIRE` lists the backend.

use std::io::{Read, Write};
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ccl_core::{Device, ErrorKind, LinkKind, RawStream, Result, Span};
use libtest_mimic::{Arguments, Completion, Trial};

use crate::api::compiler::Compiler;
use crate::api::vendor::{CaptureMode, IpcHandle, Vendor};
use crate::backend::backend;
use crate::runtime::gpu::Gpu;
use crate::runtime::poll;

const BYTES: usize = 4099;
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
/// The variable that makes the program act as the child process of the IPC test.
const IMPORTER: &str = "CCL_TEST_IMPORTER";

/// Runs the tests that the command line selects.
pub fn main<V: Vendor>() -> ExitCode {
    if std::env::var_os(IMPORTER).is_some() {
        Fixture::<V>::open()
            .and_then(|fixture| fixture.reverse_imported_memory())
            .expect("the importer");
        return ExitCode::SUCCESS;
    }
    // A stream that a test holds back must not share a hardware queue with one that it waits for.
    backend::<V>(None).prepare_sharing();
    let required = std::env::var("CCL_TEST_REQUIRE").unwrap_or_default();
    let required = required.split(',').any(|name| name.trim().eq_ignore_ascii_case(V::NAME));
    let trial = |name: &str, test: fn(&Fixture<V>) -> Result<()>| {
        Trial::ignorable_test(format!("{}::{name}", V::NAME), move || {
            let result = match Fixture::open() {
                Err(error) if required => return Err(error.into()),
                fixture => fixture.and_then(|fixture| test(&fixture)),
            };
            match result {
                Err(e) if e.kind() == ErrorKind::Unavailable => Ok(Completion::ignored_with(e)),
                result => result.map(|()| Completion::Completed).map_err(Into::into),
            }
        })
    };
    macro_rules! trials {
        ($($test:ident),*) => { vec![$(trial(stringify!($test), Fixture::$test)),*] };
    }
    let trials = trials![
        devices_are_described_and_counted,
        the_callers_context_is_left_alone,
        memory_starts_zeroed_and_keeps_what_is_copied,
        running_out_of_memory_is_an_error,
        events_order_streams_while_memory_calls_go_on,
        timed_events_measure_an_urgent_stream,
        a_graph_replays_and_other_threads_do_not_break_its_capture,
        another_process_writes_exported_memory,
        a_compiled_kernel_runs
    ];
    // A global capture forbids calls that the other tests make.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// GPU 0 with a stream and two buffers. A test's handles and memory are live until its last line,
/// which is all that the `unsafe` calls below need.
struct Fixture<V: Vendor> {
    device: Arc<dyn Device>,
    gpu: &'static Gpu<V>,
    stream: RawStream,
    a: Span,
    b: Span,
}

/// Makes an `unsafe` call on a [`Fixture`]'s handles, and ends the test if it fails.
macro_rules! call {
    ($call:expr) => {{
        // SAFETY: see `Fixture`.
        let result = unsafe { $call };
        result?
    }};
}

fn pattern(seed: usize) -> Vec<u8> {
    (0..BYTES).map(|i| ((i * 7 + seed) % 251) as u8).collect()
}

impl<V: Vendor> Fixture<V> {
    fn devices_are_described_and_counted(&self) -> Result<()> {
        let (backend, info) = (backend::<V>(None), self.device.info());
        assert!(!info.name.is_empty() && info.uuid.is_some() && !info.host_memory, "{info:?}");
        assert!(info.pci_bus_id.as_ref().is_some_and(|id| id.contains(':')), "{info:?}");
        assert_eq!(self.device.link_to(info).kind, LinkKind::Same);
        let count = backend.device_count()?;
        for ordinal in 1..count {
            let link = self.device.link_to(backend.open(ordinal)?.info());
            assert!(link.kind != LinkKind::Same && link.peer_access.is_some(), "{link:?}");
        }
        let error = backend.open(count).err().expect("one past the last").to_string();
        assert!(error.contains(&format!(": {count} GPU")) && error.contains(V::VISIBILITY[0]));
        for library in backend.libraries().into_iter().take(2) {
            assert!(library?.path.is_file());
        }
        Ok(())
    }

    fn the_callers_context_is_left_alone(&self) -> Result<()> {
        let (vendor, backend) = (self.gpu.vendor, backend::<V>(None));
        let before = vendor.current_context()?;
        let last = backend.open(backend.device_count()? - 1)?;
        let memory = Span { ptr: last.alloc(1)?.as_ptr(), bytes: 1 };
        // SAFETY: the memory was just allocated.
        unsafe { last.free(memory) };
        assert_eq!(vendor.current_context()?, before);
        assert_eq!(vendor.swap_capture_mode(CaptureMode::GLOBAL)?, CaptureMode::GLOBAL);
        Ok(())
    }

    fn memory_starts_zeroed_and_keeps_what_is_copied(&self) -> Result<()> {
        // The second round gets the memory that the first one dirtied.
        for seed in 0..2 {
            let memory = Span { ptr: self.device.alloc(BYTES)?.as_ptr(), bytes: BYTES };
            assert_eq!(memory.ptr.addr() % 64, 0);
            assert_eq!(self.read(memory)?, [0; BYTES]);
            call!(self.device.upload(&pattern(seed), self.a.ptr));
            call!(self.device.copy(self.a, memory.ptr, self.stream));
            assert_eq!(self.read(memory)?, pattern(seed));
            // SAFETY: reading waited for the copy.
            unsafe { self.device.free(memory) };
        }
        Ok(())
    }

    fn running_out_of_memory_is_an_error(&self) -> Result<()> {
        let error = self.device.alloc(1 << 46).expect_err("64 TiB");
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        self.memory_starts_zeroed_and_keeps_what_is_copied()
    }

    fn events_order_streams_while_memory_calls_go_on(&self) -> Result<()> {
        let device = &self.device;
        let (held, event) = (device.create_stream()?, device.create_event()?);
        assert!(call!(device.wait_event(event, Duration::ZERO)), "a new event is complete");
        let (release, released) = mpsc::channel();
        let hold = move || released.recv_timeout(WAIT_TIMEOUT).unwrap_or_default();
        call!(device.run_on_host(Box::new(hold), held));
        call!(device.record_event(event, held));
        call!(device.queue_wait(event, self.stream));
        call!(device.copy(self.a, self.b.ptr, self.stream));

        call!(device.upload(&pattern(1), self.a.ptr));
        let extra = Span { ptr: device.alloc(1)?.as_ptr(), bytes: 1 };
        // SAFETY: the memory was just allocated.
        unsafe { device.free(extra) };
        assert!(!call!(device.wait_event(event, Duration::from_millis(20))), "it is held");
        release.send(()).expect("the host function is waiting");
        assert_eq!(self.read(self.b)?, pattern(1));
        // SAFETY: the event and the stream are not used again.
        unsafe {
            device.destroy_event(event);
            device.destroy_stream(held);
        }
        Ok(())
    }

    fn timed_events_measure_an_urgent_stream(&self) -> Result<()> {
        self.gpu.enter(|vendor| {
            let (least, most) = vendor.priority_range()?;
            assert!(most <= 0 && 0 <= least, "priorities {least} to {most}");
            let stream = vendor.create_stream(most)?;
            let (start, end) = (vendor.create_event(true)?, vendor.create_event(true)?);
            let pause = || std::thread::sleep(Duration::from_millis(20));
            call!(vendor.record_event(start, stream));
            call!(vendor.synchronize(stream));
            call!(self.device.run_on_host(Box::new(pause), stream));
            call!(vendor.record_event(end, stream));
            assert!(call!(self.device.wait_event(end, WAIT_TIMEOUT)));
            let ms = call!(vendor.elapsed_ms(start, end));
            assert!(ms >= 19.0, "a pause of 20 ms took {ms}");
            call!(vendor.destroy_event(start).and(vendor.destroy_event(end)));
            call!(vendor.destroy_stream(stream));
            Ok(())
        })
    }

    fn a_graph_replays_and_other_threads_do_not_break_its_capture(&self) -> Result<()> {
        self.gpu.enter(|vendor| {
            let stream = vendor.create_stream(0)?;
            call!(vendor.begin_capture(stream, CaptureMode::GLOBAL));
            assert!(call!(self.device.is_capturing(stream)));
            call!(self.device.copy(self.a, self.b.ptr, stream));
            let other = || Self::open()?.memory_starts_zeroed_and_keeps_what_is_copied();
            std::thread::spawn(other).join().expect("the other thread")?;
            let graph = call!(vendor.end_capture(stream));
            assert!(!call!(self.device.is_capturing(stream)));
            for seed in 0..2 {
                call!(self.device.upload(&pattern(seed), self.a.ptr));
                call!(vendor.launch_graph(graph, self.stream));
                assert_eq!(self.read(self.b)?, pattern(seed));
            }
            call!(vendor.destroy_graph(graph).and(vendor.destroy_stream(stream)));
            Ok(())
        })
    }

    fn another_process_writes_exported_memory(&self) -> Result<()> {
        self.gpu.enter(|vendor| {
            let memory = Span { ptr: vendor.malloc(BYTES)?, bytes: BYTES };
            call!(self.device.upload(&pattern(3), memory.ptr));
            let handle = call!(vendor.export_memory(memory.ptr));
            let mut command = Command::new(std::env::current_exe()?);
            let mut child = command.env(IMPORTER, "1").stdin(Stdio::piped()).spawn()?;
            child.stdin.take().expect("it is piped").write_all(&handle)?;
            if !poll(WAIT_TIMEOUT, || Ok(child.try_wait()?.is_some()))? {
                child.kill()?;
            }
            assert!(child.wait()?.success());
            assert!(self.read(memory)?.into_iter().rev().eq(pattern(3)));
            call!(vendor.free(memory.ptr));
            Ok(())
        })
    }

    fn reverse_imported_memory(&self) -> Result<()> {
        let mut handle: IpcHandle = [0; _];
        std::io::stdin().read_exact(&mut handle)?;
        self.gpu.enter(|vendor| {
            let memory = Span { ptr: call!(vendor.import_memory(handle)), bytes: BYTES };
            let mut bytes = self.read(memory)?;
            bytes.reverse();
            call!(self.device.upload(&bytes, memory.ptr));
            call!(vendor.close_memory(memory.ptr));
            Ok(())
        })
    }

    fn a_compiled_kernel_runs(&self) -> Result<()> {
        const SOURCE: &str = r#"
            struct Arguments { unsigned char* bytes; unsigned count, amount; };
            extern "C" __global__ void add(Arguments a) {
                unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
                if (i < a.count) a.bytes[i] += a.amount;
            }"#;
        #[repr(C)]
        struct Arguments(*mut u8, u32, u32);
        let compiler = Compiler::load(&V::COMPILER)?;
        self.gpu.enter(|vendor| {
            let options = Vec::from_iter(vendor.target_option(self.gpu.ordinal)?);
            let error = compiler.compile("int x = undeclared;", &options).expect_err("bad source");
            assert!(error.to_string().contains("undeclared"), "{error}");

            let image = compiler.compile(SOURCE, &options)?;
            let module = call!(vendor.load_module(&image));
            let kernel = call!(vendor.kernel(module, c"add"));
            call!(self.device.upload(&pattern(4), self.a.ptr));
            let arguments = Arguments(self.a.ptr, BYTES as u32, 5);
            call!(vendor.launch(kernel, (BYTES.div_ceil(128), 128), arguments, self.stream));
            assert!(self.read(self.a)?.into_iter().eq(pattern(4).into_iter().map(|byte| byte + 5)));
            call!(vendor.unload_module(module));
            Ok(())
        })
    }

    fn open() -> Result<Self> {
        let device = backend::<V>(None).open(0)?;
        let buffer = || device.alloc(BYTES).map(|ptr| Span { ptr: ptr.as_ptr(), bytes: BYTES });
        let (a, b, stream) = (buffer()?, buffer()?, device.create_stream()?);
        Ok(Self { device, gpu: Gpu::get(V::get()?, 0)?, stream, a, b })
    }

    /// Returns the contents of `memory` once the work on the stream is done.
    fn read(&self, memory: Span) -> Result<Vec<u8>> {
        let (event, mut bytes) = (self.device.create_event()?, vec![0; memory.bytes]);
        call!(self.device.record_event(event, self.stream));
        assert!(call!(self.device.wait_event(event, WAIT_TIMEOUT)), "the stream is stuck");
        // SAFETY: the event is not used again.
        unsafe { self.device.destroy_event(event) };
        call!(self.device.download(memory, bytes.as_mut_ptr()));
        Ok(bytes)
    }
}

impl<V: Vendor> Drop for Fixture<V> {
    fn drop(&mut self) {
        // SAFETY: the stream is not used again. The buffers are leaked, as a failed test may have
        // work queued.
        unsafe { self.device.destroy_stream(self.stream) };
    }
}
