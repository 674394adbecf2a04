//! The merged trace, in Chrome's JSON format: a process for each rank, a thread for each stream.

use std::collections::HashMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::read::{Job, Slice, start_of};

/// One of the rows in which a stream is shown. The slices of a row must nest, and a stream's spans
/// need not.
struct Row {
    tid: usize,
    /// The ends of the slices that are open, outermost first.
    ends: Vec<i64>,
}

pub fn write(jobs: &[Job], mut out: impl Write) -> io::Result<()> {
    let origin_ns = jobs.iter().filter_map(start_of).min().unwrap_or(0);
    let (mut separator, mut last_tid) = ("", 0);
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut emit =
        |event: Value| writeln!(out, "{}{event}", std::mem::replace(&mut separator, ","));
    for (pid, rank) in (1..).zip(jobs.iter().flatten()) {
        let header = &rank.header;
        let job = if jobs.len() > 1 { format!("job {}, ", header.job) } else { String::new() };
        let name = format!("{job}rank {} on {}, {}", header.rank, header.host, header.device);
        emit(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
        let mut tracks = HashMap::<&str, Vec<Row>>::new();
        for slice in &rank.slices {
            let rows = tracks.entry(&slice.what.track).or_default();
            let start = slice.start_ns.saturating_sub(origin_ns);
            let end = start.saturating_add(slice.duration_ns);
            let fitting = rows.iter_mut().position(|row| {
                while row.ends.pop_if(|open| *open <= start).is_some() {}
                row.ends.last().is_none_or(|&open| end <= open)
            });
            let index = fitting.unwrap_or(rows.len());
            if fitting.is_none() {
                last_tid += 1;
                let (tid, args) = (last_tid, json!({"name": slice.what.track}));
                rows.push(Row { tid, ends: Vec::new() });
                emit(
                    json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args}),
                )?;
            }
            rows[index].ends.push(end);
            emit(slice_event(slice, pid, rows[index].tid, start))?;
        }
    }
    out.write_all(b"]}\n")?;
    out.flush()
}

fn slice_event(slice: &Slice, pid: usize, tid: usize, start_ns: i64) -> Value {
    let what = &slice.what;
    let mut args = json!({"site": what.site});
    if let Some(comm) = &what.comm {
        (args["comm"], args["seq"]) = (json!(comm.name), json!(slice.seq));
    }
    if let Some(call) = &what.call {
        args["call"] = json!(call);
    }
    json!({
        "ph": "X",
        "name": what.name,
        "cat": if what.comm.is_some() { "ccl" } else { "span" },
        "pid": pid,
        "tid": tid,
        "ts": start_ns as f64 / 1e3,
        "dur": slice.duration_ns as f64 / 1e3,
        "args": args,
    })
}
