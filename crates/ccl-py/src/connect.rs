//! Setting up a communicator.

use std::time::{Duration, Instant};

use ccl::store::Secret;
use ccl::{AbortHandle, Backend, Communicator, CommunicatorBuilder, Device, UniqueId};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::call::whole;
use crate::comm::Comm;
use crate::error::{Raised, Result, invalid};
use crate::{fork, store, wait};

/// A timeout, from a number of seconds or a `timedelta`.
#[derive(Clone, Copy)]
pub struct Seconds(Duration);

/// The keywords of `ccl.connect`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options<'py> {
    rank: Option<Bound<'py, PyAny>>,
    world_size: Option<Bound<'py, PyAny>>,
    backend: Option<String>,
    device: Option<String>,
    name: Option<String>,
    timeout: Option<Bound<'py, PyAny>>,
    secret: Option<String>,
    share_devices: Option<bool>,
    reproducible: bool,
}

#[pyfunction]
pub fn connect(at: &Bound<PyAny>, options: Options) -> Result<Comm> {
    ccl::call_sites::hide(file!());
    let count = |what, it: &Option<_>| it.as_ref().map(|it| whole::<usize>(what, it)).transpose();
    let rank = count("a rank", &options.rank)?;
    let world_size = count("a world size", &options.world_size)?;
    let abort = AbortHandle::default();
    let mut builder = Communicator::builder().aborted_by(&abort).reproducible(options.reproducible);
    let timeout =
        options.timeout.map(|it| it.extract::<Seconds>()).transpose()?.map(Duration::from);
    builder = with(builder, timeout, CommunicatorBuilder::timeout);
    builder = with(builder, rank, CommunicatorBuilder::rank);
    builder = with(builder, world_size, CommunicatorBuilder::world_size);
    builder = with(builder, options.name, CommunicatorBuilder::name);
    builder = with(builder, options.share_devices, CommunicatorBuilder::share_devices);
    builder = with(builder, secret(options.secret)?, CommunicatorBuilder::secret);
    let backend = options.backend.as_deref().map(Backend::named).transpose()?;
    let device = options.device.as_deref().map(Device::open).transpose()?;
    if let (Some(backend), Some(device)) = (&backend, &device)
        && backend.name() != device.backend().name()
    {
        return invalid(format!("{device} is no device of the {backend:?} backend"));
    }
    builder = with(builder, backend, CommunicatorBuilder::backend);
    builder = with(builder, device.as_ref(), CommunicatorBuilder::device);

    let join: Box<dyn FnOnce() -> _ + Send> = if let Ok(url) = at.extract::<String>() {
        Box::new(move || builder.connect_url(&url))
    } else if let Some((rank, world_size)) = rank.zip(world_size) {
        if let Ok(id) = at.cast::<PyBytes>() {
            let id = UniqueId::from_bytes(id.as_bytes())?;
            Box::new(move || builder.connect_id(&id, rank, world_size))
        } else {
            let store = store::named_by(at)?;
            Box::new(move || builder.connect_store(store, rank, world_size))
        }
    } else {
        return invalid("with a store or an id, pass rank and world_size");
    };
    fork::admit_communicator()?;
    let comm = wait::abandonable(at.py(), join);
    comm.map(Comm::from).inspect_err(|error| {
        if let Raised::Python(_) = error {
            abort.abort("interrupted by a signal");
        }
    })
}

#[pyfunction]
pub fn unique_id() -> Result<Vec<u8>> {
    Ok(UniqueId::new()?.to_bytes().into())
}

#[pyfunction]
pub fn backends(py: Python) -> Vec<String> {
    py.detach(|| Backend::available().map(|backend| backend.name().to_owned()).collect())
}

pub fn secret(text: Option<String>) -> Result<Option<Secret>> {
    Ok(text.as_deref().map(Secret::new).transpose()?)
}

impl Seconds {
    /// Longer timeouts mean this one, which every clock can add.
    const LONGEST: f64 = 1e9;

    /// When a wait ends that begins now, and has `timeout` or else `CCL_TIMEOUT`.
    pub fn deadline(timeout: Option<Self>) -> Result<Instant> {
        Ok(Instant::now() + timeout.map_or_else(ccl::run::timeout, |it| Ok(it.0))?)
    }
}

impl From<Seconds> for Duration {
    fn from(seconds: Seconds) -> Self {
        seconds.0
    }
}

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        let seconds: f64 = match object.getattr_opt("total_seconds")? {
            Some(total) => total.call0()?.extract()?,
            None => object.extract()?,
        };
        if seconds > 0.0 {
            return Ok(Self(Duration::from_secs_f64(seconds.min(Self::LONGEST))));
        }
        Ok(invalid(format!("a timeout is a positive number of seconds, not {seconds}"))?)
    }
}

fn with<T>(
    builder: CommunicatorBuilder,
    choice: Option<T>,
    set: impl FnOnce(CommunicatorBuilder, T) -> CommunicatorBuilder,
) -> CommunicatorBuilder {
    if let Some(choice) = choice { set(builder, choice) } else { builder }
}
