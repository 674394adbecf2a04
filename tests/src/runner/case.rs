//! A case, and the cells of the matrix in which it appears.

use ccl::{Communicator, Result};

use super::{Session, Setting, Target};

/// Makes a [`Case`] that has the name of its function: a function of `&Communicator` that every
/// rank runs or, after `launcher`, a function of `&Setting` that starts workers itself.
#[macro_export]
macro_rules! case {
    (launcher $function:ident) => {
        $crate::runner::Case::new(stringify!($function), $crate::runner::Body::Launcher($function))
    };
    ($function:ident) => {
        $crate::runner::Case::new(stringify!($function), $crate::runner::Body::Ranks($function))
    };
}

/// One behaviour, which fails by returning an error or by panicking.
#[derive(Clone, Copy)]
#[must_use]
pub struct Case {
    pub(super) name: &'static str,
    pub(super) body: Body,
    pub(super) env: &'static [(&'static str, &'static str)],
    worlds: Option<&'static [usize]>,
    least_world: usize,
    session: Option<Session>,
    targets: Option<&'static [Target]>,
    cpu_only: Option<&'static str>,
}

/// What a case runs.
#[derive(Clone, Copy)]
pub enum Body {
    /// Runs on every rank, and leaves the communicator usable for the next case.
    Ranks(fn(&Communicator) -> Result<()>),
    /// Runs once, in a process of its own.
    Launcher(fn(&Setting) -> Result<()>),
}

impl Case {
    /// A case for every session kind and backend, with 1 to 4 ranks, and 8 on the CPU.
    pub fn new(name: &'static str, body: Body) -> Self {
        let (worlds, session, targets, cpu_only) = (None, None, None, None);
        Self { name, body, env: &[], worlds, least_world: 1, session, targets, cpu_only }
    }

    /// Lists it for exactly these world sizes.
    pub fn worlds(self, worlds: &'static [usize]) -> Self {
        Self { worlds: Some(worlds), ..self }
    }

    /// Lists it only where a rank has a peer.
    pub fn with_peers(self) -> Self {
        Self { least_world: 2, ..self }
    }

    /// Lists it only for the session kind that it is about.
    pub fn session(self, session: Session) -> Self {
        Self { session: Some(session), ..self }
    }

    /// Lists it only for the backends that it is about.
    pub fn targets(self, targets: &'static [Target]) -> Self {
        Self { targets: Some(targets), ..self }
    }

    /// Makes it a visible skip on the other backends, for this reason.
    pub fn cpu_only(self, reason: &'static str) -> Self {
        Self { cpu_only: Some(reason), ..self }
    }

    /// Sets variables for a launcher case.
    pub fn env(self, env: &'static [(&'static str, &'static str)]) -> Self {
        Self { env, ..self }
    }

    pub(super) fn is_listed(&self, session: Session, target: Target, world: usize) -> bool {
        let usual = world <= 4 || (world == 8 && target == Target::Cpu);
        self.worlds.map_or(usual && world >= self.least_world, |worlds| worlds.contains(&world))
            && self.session.is_none_or(|only| only == session)
            && self.targets.is_none_or(|only| only.contains(&target))
    }

    pub(super) fn reason_to_skip(&self, target: Target) -> Option<&'static str> {
        self.cpu_only.filter(|_| target != Target::Cpu)
    }
}
