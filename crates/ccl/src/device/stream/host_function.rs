//! Host functions, which run inline, in the background, or at each launch of a graph.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{DType, Health, Result, Span, bail, ensure};

use crate::device::{
    Access, Device, HostBuffers, PendingOps, Progress, Stream, StreamMode, check_bools, unreported,
};
use crate::panic::panic_error;

/// One run of a host function, or of all the host functions in a launch. Their outputs depend on
/// it.
pub(crate) struct HostRun {
    /// The operations that must not have failed.
    inputs: PendingOps,
    health: Arc<Health>,
    progress: Arc<Progress>,
}

/// The run of a graph's launch that is under way, for the graph's host functions to find.
#[derive(Clone, Default)]
pub(crate) struct CurrentRun(Arc<Mutex<Option<Arc<HostRun>>>>);

impl Stream {
    /// Queues a function that runs on the host, and holds back later work until it returns. On a
    /// GPU the function must not call the vendor's API, and so not `ccl`'s. If it panics in the
    /// background, the next synchronisation returns that error. For a function that uses buffers or
    /// is to be part of a graph, see [`run_with`](Self::run_with).
    pub fn run(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        match self.mode()? {
            StreamMode::Inline(_) => work(),
            StreamMode::Deferred(..) => {
                let (mut pending, before) = (PendingOps::default(), self.unseen_on_host());
                self.queue_function(HostRun::new(self.device(), &mut pending), move || {
                    before.hold_host_reader();
                    work();
                    Ok(())
                })?;
                lock(&self.0.state).pending.merge(&pending);
            }
            StreamMode::Captured(_) => bail!(
                "a host function that runs once cannot be part of a graph; on the CPU, use run_with"
            ),
        }
        Ok(())
    }

    /// Queues `function`, which the host calls with a slice for each of `buffers`: `&[T]` for a
    /// shared buffer, and `&mut [T]` for one that is borrowed mutably. In a capture the function
    /// becomes part of the graph, and is called at each launch. Only the CPU supports this.
    ///
    /// The function is ordered against other work on the buffers as a call is. It is not called if
    /// a buffer holds the output of queued work that has failed. Reading its outputs then returns
    /// that error, or [`ErrorKind::Panic`](crate::ErrorKind::Panic) if it panics, and a
    /// communicator that would send them on fails.
    ///
    /// ```
    /// # ccl::launch().backend(ccl::Backend::cpu()).workers(2).threads(|comm| {
    /// let (mut x, mut y) = (comm.device().upload(&[1, 2])?, comm.device().zeros::<i32>(2)?);
    /// let graph = comm.capture(|comm| {
    ///     comm.all_reduce(&mut x, ccl::ReduceOp::Sum)?;
    ///     comm.stream().run_with((&x, &mut y), |(x, y)| {
    ///         y.iter_mut().zip(x).for_each(|(y, x)| *y = x * x);
    ///     })
    /// })?;
    /// graph.launch()?;
    /// assert_eq!(y.to_vec()?, [4, 16]);
    /// # Ok(()) })?; Ok::<(), ccl::Error>(())
    /// ```
    pub fn run_with<B: HostBuffers>(
        &self,
        buffers: B,
        mut function: impl FnMut(B::Slices<'_>) + Send + 'static,
    ) -> Result<()> {
        let device = self.device();
        ensure!(
            device.is_host(),
            Unsupported,
            "a host function cannot use memory on {device}; queue a kernel on stream.as_raw(), \
             or outside a capture use to_vec and copy_from_slice"
        );
        let mut list = Vec::new();
        buffers.list(&mut list);
        list.iter().try_for_each(|(buffer, _)| buffer.require_device(device, "buffer"))?;
        let spans = Vec::from_iter(list.iter().map(|(buffer, _)| buffer.span));
        let bools = list.iter().filter(|(buffer, _)| buffer.dtype() == DType::Bool);
        let bools = Vec::<Span>::from_iter(bools.map(|(buffer, _)| buffer.span));
        // SAFETY: the function is ordered against other work on the buffers, which tracking or the
        // graph keeps alive. They were borrowed together, so none that is written overlaps another.
        let work = move || unsafe {
            bools.iter().try_for_each(|&span| check_bools(span))?;
            function(B::slices(&mut spans.iter()));
            Ok(())
        };
        // The function can read what it writes.
        let access = |writes| if writes { Access::Update } else { Access::Read };
        let operands = list.iter().map(|&(buffer, writes)| (buffer, access(writes)));
        let submit = |mode: StreamMode, pending: &mut PendingOps| match mode {
            StreamMode::Inline(_) => HostRun::new(device, pending).run_once(work),
            StreamMode::Deferred(..) => self.queue_function(HostRun::new(device, pending), work),
            StreamMode::Captured(_) => self.capture_function(work),
        };
        self.track(operands, submit).map(drop)
    }

    /// Queues `work` as the only function of `run`.
    fn queue_function(
        &self,
        run: Arc<HostRun>,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let once = Box::new(move || drop(run.run_once(work)));
        // SAFETY: the stream is alive, and the function does not unwind.
        self.without_capture(|| unsafe { self.device().raw().run_on_host(once, self.0.raw) })
    }

    fn capture_function(&self, work: impl FnMut() -> Result<()> + Send + 'static) -> Result<()> {
        let Some(capture) = self.our_capture() else {
            bail!("a host function needs a graph of ccl's; use stream.capture");
        };
        let current =
            capture.with_resources(|it| it.host_functions.get_or_insert_default().clone());
        let work = Mutex::new(work);
        let each_launch = Box::new(move || {
            let run = lock(&current.0).clone();
            if let Some(run) = run {
                // The launch's own calls are among the inputs, and not all of them are complete.
                run.call(PendingOps::check, || lock(&work)());
            }
        });
        // SAFETY: the stream is alive and is being captured, and the function does not unwind.
        unsafe {
            self.device().raw().capture_on_host(each_launch, StreamMode::Captured(self).raw())
        }
    }
}

impl HostRun {
    /// Makes a run whose inputs depend on `pending`, and adds the run to `pending`.
    pub fn new(device: &Device, pending: &mut PendingOps) -> Arc<Self> {
        let (inputs, health) = (pending.clone(), Health::new(device.timeout()));
        let progress = Progress::new(health.clone(), Arc::default(), None);
        pending.add(&progress, 0);
        Arc::new(Self { inputs, health, progress })
    }

    /// Calls `work` as the run's only function, and returns the run's outcome. A panic in `work`, or
    /// in dropping it, is caught.
    fn run_once(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.call(PendingOps::wait_verified, work);
        self.finish()
    }

    /// Calls `work`, unless the run has failed or `verify` finds that an input has.
    fn call(&self, verify: fn(&PendingOps) -> Result<()>, work: impl FnOnce() -> Result<()>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.health.check()?;
            unreported(|| verify(&self.inputs))?;
            work()
        }));
        let panicked = |panic: Box<_>| Err(panic_error(&*panic).context("a host function"));
        if let Err(error) = outcome.unwrap_or_else(panicked) {
            self.progress.fail_dependents(&self.health.fail(error));
        }
    }

    fn finish(&self) -> Result<()> {
        self.health.check().map(|()| self.progress.mark_verified(0))
    }
}

impl CurrentRun {
    /// Calls `launch`, which gives `mode` a graph, and makes `run` current while that graph runs.
    ///
    /// # Safety
    ///
    /// `mode` is of `device`, is not being captured, and is ordered after the graph's last launch.
    pub unsafe fn around(
        &self,
        run: Arc<HostRun>,
        (device, mode): (&Device, StreamMode),
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (current, started) = (self.clone(), run.clone());
        let begin = Box::new(move || *lock(&current.0) = Some(started));
        // SAFETY: the caller's contract, and the function does not unwind.
        unsafe { device.raw().run_on_host(begin, mode.raw()) }?;
        launch()?;
        // SAFETY: as above.
        unsafe { device.raw().run_on_host(Box::new(move || drop(run.finish())), mode.raw()) }
    }
}
