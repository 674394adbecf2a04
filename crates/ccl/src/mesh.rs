//! A communicator's ranks as a grid, with a communicator along each axis.

use ccl_core::{Error, ErrorKind, Result, ensure};
use itertools::Itertools;

use crate::comm::Communicator;

/// The communicators of one rank in a grid such as dp × pp × tp.
///
/// The last axis varies fastest, so its groups are neighbouring ranks, which usually share a host.
/// A rank's coordinate on an axis is its rank in that axis's communicator.
///
/// ```
/// let places = ccl::launch().backend(ccl::Backend::cpu()).workers(4).threads(|world| {
///     let mesh = ccl::Mesh::new(world, &[("dp", 2), ("tp", 2)])?;
///     Ok((mesh.axis("dp")?.rank(), mesh.axis("tp")?.rank()))
/// })?;
/// assert_eq!(places, [(0, 0), (0, 1), (1, 0), (1, 1)]);
/// # Ok::<(), ccl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Mesh {
    axes: Vec<Communicator>,
}

impl Mesh {
    /// Splits `comm` along `axes`, each a name and a size. Every rank calls this with the same
    /// axes, whose sizes multiply to the world size.
    #[track_caller]
    pub fn new(comm: &Communicator, axes: &[(&str, usize)]) -> Result<Self> {
        // Comparing comes first, so that all ranks refuse a shape or none does.
        let shapes = comm.all_gather_values(&describe(axes))?;
        let shape = &shapes[0];
        if let Some(rank) = shapes.iter().position(|other| other != shape) {
            let message =
                format!("rank {rank} has the mesh {}, but rank 0 has {shape}", shapes[rank]);
            return Err(Error::new(ErrorKind::Mismatch, message).with_ranks([rank, 0]));
        }
        let (rank, mut stride) = (comm.rank(), comm.world_size());
        let ranks = axes.iter().try_fold(1usize, |ranks, axis| ranks.checked_mul(axis.1));
        ensure!(ranks == Some(stride), "the mesh {shape} does not have {stride} ranks");
        let mut names = axes.iter().map(|axis| axis.0);
        ensure!(names.all_unique(), "the mesh {shape} has two axes of one name");
        let mut mesh = Self { axes: Vec::new() };
        for &(name, size) in axes {
            stride /= size;
            let first_of_group = rank - rank / stride % size * stride;
            mesh.axes.extend(comm.split_as(name, first_of_group)?);
        }
        Ok(mesh)
    }

    /// Returns the communicator of the ranks that differ from this rank only on the axis `name`.
    pub fn axis(&self, name: &str) -> Result<&Communicator> {
        self.axes.iter().find(|axis| axis.name() == name).ok_or_else(|| {
            let axes = self.axes.iter().map(|axis| (axis.name(), axis.world_size())).collect_vec();
            Error::invalid(format!("the mesh {} has no axis {name:?}", describe(&axes)))
        })
    }

    /// Returns the communicators of all axes, in order. Each communicator has the name of its axis.
    pub fn axes(&self) -> &[Communicator] {
        &self.axes
    }
}

fn describe(axes: &[(&str, usize)]) -> String {
    format!("[{}]", axes.iter().map(|(name, size)| format!("{name}={size}")).join(" × "))
}
