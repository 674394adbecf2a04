//! Rank 0's output: rows on stdout, as a table or as JSON, and progress on stderr.

use std::fs::File;
use std::io::{self, Write};

use ccl::{Communicator, Error, Path, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::collective::Case;
use super::measure::Measured;
use super::{MemoryKind, Session, Sweep};
use crate::tell;

pub struct Report<'a> {
    comm: &'a Communicator,
    sweep: &'a Sweep,
    stdout: File,
    /// It draws only on a terminal, and only between rows, so that it takes no core from a rank.
    progress: ProgressBar,
}

#[derive(Serialize)]
struct Row<'a> {
    collective: &'static str,
    backend: &'a str,
    device: &'a str,
    session: Session,
    ranks: usize,
    memory: MemoryKind,
    in_place: bool,
    graph: bool,
    path: Option<String>,
    dtype: String,
    op: Option<String>,
    bytes: usize,
    time_us: f64,
    algbw_gbps: f64,
    busbw_gbps: f64,
    wrong: u64,
}

const HEADINGS: &str = "collective      dtype       op    place         bytes     time µs  algbw GB/s  busbw GB/s  wrong";

impl<'a> Report<'a> {
    pub fn start(comm: &'a Communicator, sweep: &'a Sweep, share_a_gpu: bool) -> Result<Self> {
        if share_a_gpu {
            tell(
                "note: ranks share a GPU, so no link is crossed; the vendor's path goes over \
                 loopback sockets there, and its times are no baseline",
            );
        }
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}");
        let progress = ProgressBar::new(sweep.cases.len() as u64)
            .with_style(style.map_err(Error::other)?)
            .with_finish(ProgressFinish::AndClear);
        let mut report = Self { comm, sweep, stdout: sweep.stdout.open()?, progress };
        if !sweep.json {
            let (device, ranks) = (comm.device(), comm.world_size());
            let (backend, model) = (device.backend().name(), &device.info().name);
            let (session, memory) = (name(sweep.session), name(sweep.memory));
            let graph = if sweep.method.graph { ", in graphs" } else { "" };
            let title = format!("{backend} ({model}), {ranks} × {session}, {memory} memory{graph}");
            let path = if device.info().host_memory { "" } else { "  path" };
            report.print(&format!("{title}\n{HEADINGS}{path}"))?;
        }
        Ok(report)
    }

    /// Shows which case is running.
    pub fn begin(&self, case: &Case) {
        self.progress.set_message(case.to_string());
        self.progress.inc(1);
    }

    /// Prints a row, and says whether anybody is still reading.
    pub fn row(&mut self, case: &Case, path: Option<Path>, measured: &Measured) -> Result<bool> {
        let (device, ranks) = (self.comm.device(), self.comm.world_size());
        let algbw_gbps = case.bytes() as f64 / measured.seconds / 1e9;
        let row = Row {
            collective: case.collective.name(),
            backend: device.backend().name(),
            device: &device.info().name,
            session: self.sweep.session,
            ranks,
            memory: self.sweep.memory,
            in_place: case.in_place,
            graph: self.sweep.method.graph,
            path: path.map(|path| path.to_string()),
            dtype: case.dtype.to_string(),
            op: case.op.map(|op| op.to_string()),
            bytes: case.bytes(),
            time_us: measured.seconds * 1e6,
            algbw_gbps,
            busbw_gbps: algbw_gbps * case.collective.bus_factor(ranks),
            wrong: measured.wrong,
        };
        let line = match self.sweep.json {
            true => serde_json::to_string(&row).map_err(Error::other)?,
            false => row.in_columns(),
        };
        self.print(&line)
    }

    fn print(&mut self, line: &str) -> Result<bool> {
        match self.progress.suspend(|| self.stdout.write_all(format!("{line}\n").as_bytes())) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            Err(error) => Err(Error::io("writing to stdout", error)),
        }
    }
}

impl Row<'_> {
    fn in_columns(&self) -> String {
        let Self { collective, dtype, bytes, time_us, algbw_gbps, busbw_gbps, wrong, .. } = self;
        let (op, place) =
            (self.op.as_deref().unwrap_or("-"), if self.in_place { "in" } else { "out" });
        let path = self.path.as_ref().map_or(String::new(), |path| format!("  {path}"));
        format!(
            "{collective:<15} {dtype:<11} {op:<5} {place:<5} {bytes:>13} {time_us:>11.2} \
             {algbw_gbps:>11.2} {busbw_gbps:>11.2} {wrong:>6}{path}"
        )
    }
}

/// What the command line calls a choice.
fn name(choice: impl clap::ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
