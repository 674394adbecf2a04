//! The registry of backends, and how a name selects one.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use ccl_core::{DType, Error, ErrorKind, LibraryInfo, Mapping, ReduceOp, Result};
use cfg_if::cfg_if;

use crate::config;

/// A way to run collectives: `cpu`, `nccl`, `rccl`, or one of your own.
#[derive(Clone)]
pub struct Backend {
    pub(crate) raw: Arc<dyn ccl_core::Backend>,
    /// The library that was asked for by path, which process workers must load too.
    pub(crate) library: Option<PathBuf>,
    /// Whether another process can find it by its name.
    pub(crate) is_built_in: bool,
}

type Constructor = fn(Option<PathBuf>) -> Arc<dyn ccl_core::Backend>;

struct Entry {
    name: &'static str,
    /// The devices that it serves, and what other libraries call it.
    aliases: &'static [&'static str],
    constructor: Option<Constructor>,
    instance: OnceLock<Backend>,
}

/// In the order in which `auto` tries them.
static REGISTRY: [Entry; 3] = [
    Entry::new("nccl", &["cuda"], NCCL),
    Entry::new("rccl", &["rocm", "hip"], RCCL),
    Entry::new("cpu", &["gloo", "mps"], Some(|_| ccl_cpu::backend())),
];
cfg_if! {
    if #[cfg(feature = "nccl")] {
        const NCCL: Option<Constructor> = Some(ccl_nccl::backend);
    } else {
        const NCCL: Option<Constructor> = None;
    }
}
cfg_if! {
    if #[cfg(feature = "rccl")] {
        const RCCL: Option<Constructor> = Some(ccl_rccl::backend);
    } else {
        const RCCL: Option<Constructor> = None;
    }
}

impl Backend {
    /// The CPU backend, which is always there.
    pub fn cpu() -> Self {
        Self::built_in(|_| ccl_cpu::backend(), None)
    }

    /// The first of NCCL and RCCL that is built in and has a visible GPU, or else one whose driver
    /// is installed but does not start, or else the CPU. If that backend cannot work, using it
    /// gives an error that says why.
    pub fn auto() -> Self {
        let gpus = || Self::compiled().filter(|backend| backend.name() != "cpu");
        let working = gpus().find(|backend| backend.current_ordinal().is_ok());
        let broken = || gpus().find(|backend| backend.raw.has_broken_driver());
        working.or_else(broken).unwrap_or_else(Self::cpu)
    }

    /// The backend of that name, in any letter case: `auto`, `cpu`, `nccl` or `rccl`, or a kind of
    /// device, as in [`Device::open`](crate::Device::open). Whether it works here shows when it is first used.
    pub fn named(name: &str) -> Result<Self> {
        if name.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::auto());
        }
        Entry::find(name)?.instance()
    }

    /// The backend that `CCL_BACKEND` names, or else [`auto`](Self::auto).
    pub fn from_env() -> Result<Self> {
        let named = |name: String| Self::named(&name).map_err(|e| e.context("CCL_BACKEND"));
        config::var("CCL_BACKEND").map_or_else(|| Ok(Self::auto()), named)
    }

    /// `nccl` or `rccl` on the library at `path`, and no other.
    pub fn with_library(name: &str, path: impl AsRef<Path>) -> Result<Self> {
        let entry = Entry::find(name)?;
        if entry.name == "cpu" {
            return Err(Error::invalid("the cpu backend loads no library"));
        }
        Ok(Self::built_in(entry.constructor()?, Some(path.as_ref().to_owned())).for_environment())
    }

    /// A backend written against `ccl-core`. A launch can use it for threads, not processes.
    pub fn custom(backend: Arc<dyn ccl_core::Backend>) -> Self {
        Self { raw: backend, library: None, is_built_in: false }
    }

    /// The backends that were built in, whether or not they work here.
    pub fn compiled() -> impl Iterator<Item = Self> {
        REGISTRY.iter().filter_map(|entry| entry.instance().ok())
    }

    /// The backends that work here, best first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::compiled().filter(|backend| backend.device_count().is_ok())
    }

    /// Its name, in lower case.
    pub fn name(&self) -> &str {
        self.raw.name()
    }

    /// Returns the kind of its devices. Ask this, or [`supports`](Self::supports), rather than compare
    /// names, so that a backend from another crate works too.
    pub fn device_kind(&self) -> ccl_core::DeviceKind {
        self.raw.device_kind()
    }

    /// Returns whether the backend has an optional ability.
    ///
    /// ```
    /// assert!(ccl::Backend::cpu().supports(ccl::Capability::Tags));
    /// ```
    pub fn supports(&self, capability: ccl_core::Capability) -> bool {
        self.raw.supports(capability)
    }

    /// How many devices are visible, or why the backend does not work here. The CPU is one device.
    pub fn device_count(&self) -> Result<usize> {
        self.raw.device_count()
    }

    /// The ordinal that `cudaGetDevice` or `hipGetDevice` would give this thread; 0 on the CPU. It
    /// fails if no GPU is visible, but not for lack of NCCL or RCCL.
    pub fn current_ordinal(&self) -> Result<usize> {
        self.raw.current_ordinal()
    }

    /// Each vendor library that it uses, with its path and version, or why it cannot be loaded.
    pub fn libraries(&self) -> Vec<Result<LibraryInfo>> {
        self.raw.libraries()
    }

    /// What the vendor's library is told in order to reduce `dtype` with `op`, or with no `op` to
    /// move it. `None` if there is no such library, or the dtype does not support `op`.
    pub fn mapping(&self, dtype: DType, op: Option<ReduceOp>) -> Option<Mapping> {
        self.raw.mapping(dtype, op)
    }

    /// Readies every driver for sharing, since even choosing a backend may start them.
    pub(crate) fn prepare_drivers_for_sharing() {
        Self::compiled().for_each(|backend| backend.raw.prepare_driver_for_sharing());
    }

    /// Readies its driver if `CCL_SHARE_DEVICES` is set, before any use can start that.
    fn for_environment(self) -> Self {
        if config::share_devices(None) == Ok(true) {
            self.raw.prepare_driver_for_sharing();
        }
        self
    }

    fn built_in(constructor: Constructor, library: Option<PathBuf>) -> Self {
        Self { raw: constructor(library.clone()), library, is_built_in: true }
    }
}

/// Two backends are equal if they have one name, and so accept each other's handles.
impl PartialEq for Backend {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Backend {}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Entry {
    const fn new(
        name: &'static str,
        aliases: &'static [&'static str],
        constructor: Option<Constructor>,
    ) -> Self {
        Self { name, aliases, constructor, instance: OnceLock::new() }
    }

    fn find(name: &str) -> Result<&'static Self> {
        let wanted = name.trim().to_ascii_lowercase();
        let matches = |entry: &&Self| entry.name == wanted || entry.aliases.contains(&&*wanted);
        REGISTRY.iter().find(matches).ok_or_else(|| {
            let describe = |entry: &Self| format!("{} ({})", entry.name, entry.aliases.join(", "));
            let known = REGISTRY.each_ref().map(describe).join(", ");
            Error::invalid(format!("there is no backend for {name:?}; there are {known}"))
        })
    }

    fn constructor(&self) -> Result<Constructor> {
        self.constructor.ok_or_else(|| {
            let name = self.name;
            let message =
                format!("the {name} backend is not compiled in; build with `--features {name}`");
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    fn instance(&self) -> Result<Backend> {
        let constructor = self.constructor()?;
        let backend = self.instance.get_or_init(|| Backend::built_in(constructor, None));
        Ok(backend.clone().for_environment())
    }
}
