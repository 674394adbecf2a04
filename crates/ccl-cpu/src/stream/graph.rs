//! CPU graphs: the work that streams were given during a capture, kept so that it can run again.

use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{Error, Result, ensure};

use super::{Latch, StreamThread};

/// One stream's part in a capture.
#[derive(Clone)]
pub(crate) struct Branch {
    /// The work captured so far, or `None` once the capture has ended.
    plan: Arc<Mutex<Option<Plan>>>,
    index: usize,
}

/// What a [`RawGraph`](ccl_core::RawGraph) points to.
pub(crate) struct Graph {
    plan: Plan,
    /// A thread for each branch but the first, since a call on one may wait for a call on another.
    helpers: Vec<StreamThread>,
}

struct Plan {
    branches: Vec<Vec<Node>>,
    latches: usize,
}

/// One thing that a branch does: run work, open a latch, or wait for a latch.
enum Node {
    Run(Box<dyn Fn() + Send + Sync>),
    Open(usize),
    Await(usize),
}

impl Branch {
    /// Begins a capture, and returns its first branch.
    pub fn begin() -> Self {
        let plan = Plan { branches: vec![Vec::new()], latches: 0 };
        Self { plan: Arc::new(Mutex::new(Some(plan))), index: 0 }
    }

    /// Adds another branch to this capture.
    pub fn fork(&self) -> Result<Self> {
        self.edit(|plan| {
            plan.branches.push(Vec::new());
            Self { plan: self.plan.clone(), index: plan.branches.len() - 1 }
        })
    }

    pub fn is_open(&self) -> bool {
        lock(&self.plan).is_some()
    }

    pub fn run(&self, work: impl Fn() + Send + Sync + 'static) -> Result<()> {
        self.edit(|plan| plan.branches[self.index].push(Node::Run(Box::new(work))))
    }

    /// Adds a latch that opens when a launch has got this far, and returns its number.
    pub fn record(&self) -> Result<usize> {
        self.edit(|plan| {
            plan.branches[self.index].push(Node::Open(plan.latches));
            plan.latches += 1;
            plan.latches - 1
        })
    }

    /// Makes this branch wait for a latch of `other`.
    pub fn stream_wait(&self, other: &Self, latch: usize) -> Result<()> {
        ensure!(Arc::ptr_eq(&self.plan, &other.plan), "one capture cannot wait for another");
        self.edit(|plan| plan.branches[self.index].push(Node::Await(latch)))
    }

    pub fn end(&self) -> Result<Graph> {
        let plan = lock(&self.plan).take().ok_or_else(ended)?;
        let helpers =
            plan.branches[1..].iter().map(|_| StreamThread::start()).collect::<Result<_>>()?;
        Ok(Graph { plan, helpers })
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Plan) -> T) -> Result<T> {
        lock(&self.plan).as_mut().map(edit).ok_or_else(ended)
    }
}

impl Graph {
    /// Runs the first branch on this thread. It ends by waiting for the others.
    pub fn run(self: &Arc<Self>) {
        if self.plan.latches == 0 {
            return self.run_branch(0, &[]);
        }
        let latches: Arc<[Latch]> = (0..self.plan.latches).map(|_| Latch::default()).collect();
        for (index, helper) in self.helpers.iter().enumerate() {
            let (graph, latches) = (self.clone(), latches.clone());
            helper.queue(Box::new(move || graph.run_branch(index + 1, &latches)));
        }
        self.run_branch(0, &latches);
    }

    fn run_branch(&self, index: usize, latches: &[Latch]) {
        for node in &self.plan.branches[index] {
            match node {
                Node::Run(work) => work(),
                Node::Open(latch) => latches[*latch].open(),
                Node::Await(latch) => latches[*latch].wait_forever(),
            }
        }
    }
}

fn ended() -> Error {
    Error::invalid("the capture has ended")
}
