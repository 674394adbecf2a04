//! The text that `ccl trace` prints for a job.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use ccl::MAX_WORLD_SIZE;
use ccl_core::Ranks;

use super::read::Job;
use super::skew;

/// A table ends after this many rows, which are the rows with the most time.
const ROWS: usize = 30;

pub fn of(job: &Job) -> String {
    let header = &job[0].header;
    let (name, world_size) = (escape(&header.job), header.world_size);
    let mut lines = vec![format!("job {name}, {} of {world_size} ranks", job.len())];
    let has_file = |rank: &usize| job.binary_search_by_key(rank, |it| it.header.rank).is_ok();
    let missing: Vec<_> = (0..world_size.min(MAX_WORLD_SIZE)).filter(|r| !has_file(r)).collect();
    if !missing.is_empty() {
        lines.push(format!("no file of {}", Ranks(&missing)));
    }
    for rank in job.iter().filter(|rank| rank.dropped > 0) {
        lines.push(format!("rank {} dropped {} slices", rank.header.rank, rank.dropped));
    }
    lines.extend(times_table(job));
    lines.extend(lateness_table(job));
    lines.join("\n") + "\n"
}

fn times_table(job: &Job) -> Vec<String> {
    let mut operations = BTreeMap::<_, Vec<i64>>::new();
    for slice in job.iter().flat_map(|rank| &rank.slices) {
        let operation = (&slice.what.name, slice.what.comm.as_ref().map(|comm| &comm.name));
        operations.entry(operation).or_default().push(slice.duration_ns);
    }
    let rows = operations.into_iter().map(|((name, comm), mut durations)| {
        durations.sort_unstable();
        let (count, total) =
            (durations.len(), durations.iter().copied().fold(0, i64::saturating_add));
        let [sum, mean, median, longest] =
            [total, total / count as i64, durations[count / 2], durations[count - 1]].map(time);
        let what = match comm {
            Some(comm) => format!("{} on {comm:?}", escape(name)),
            None => format!("span {name:?}"),
        };
        (total, format!("{count:>9} {sum:>10} {mean:>10} {median:>10} {longest:>10}  {what}"))
    });
    table("    count      total       mean     median    longest  operation, over all ranks", rows)
}

fn lateness_table(job: &Job) -> Vec<String> {
    let (lateness, calls) = skew::lateness(job);
    if calls == 0 {
        return vec![String::new(), "no call shows who was late".to_owned()];
    }
    let rows = job.iter().zip(lateness).map(|(rank, late)| {
        let worst = late.worst.map_or_else(String::new, |(by, slice)| {
            let (what, seq) = (&slice.what, slice.seq.unwrap_or(0));
            let comm = what.comm.as_ref().map_or("", |comm| &comm.name);
            let (name, site) = (escape(&what.name), ccl_core::at_site(escape(&what.site)));
            format!(" {:>10}  {name} #{seq} on {comm:?}{site}", time(by))
        });
        let (rank, last) = (rank.header.rank, format!("{} of {calls}", late.last));
        (late.total_ns, format!("{rank:>9} {last:>21} {:>10}{worst}", time(late.total_ns)))
    });
    table("     rank        last to arrive    late by    at most  in", rows)
}

fn table(headings: &str, rows: impl Iterator<Item = (i64, String)>) -> Vec<String> {
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|(weight, _)| Reverse(*weight));
    let more = (rows.len() > ROWS).then(|| format!("and {} more", rows.len() - ROWS));
    let rows = rows.into_iter().take(ROWS).map(|(_, row)| row);
    [String::new(), headings.to_owned()].into_iter().chain(rows).chain(more).collect()
}

fn time(ns: i64) -> String {
    format!("{:.1?}", Duration::from_nanos(ns.unsigned_abs()))
}

/// Escapes the characters that a terminal would act on, in text from a file.
fn escape(text: &str) -> impl std::fmt::Display {
    text.escape_debug()
}
