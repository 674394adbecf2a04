//! What follows from the synchronising collectives, in which every rank waits for all: which rank
//! was late, and how clocks differ.
//!
//! Ranks finish such a call at about the same time. So the rank whose call is shortest began last,
//! which needs no common clock; and the ends show how far apart the hosts' clocks are.

use std::collections::HashMap;

use super::read::{Job, Slice};

/// How late one rank was.
#[derive(Clone, Default)]
pub struct Lateness<'a> {
    /// The number of calls in which the rank was the last to begin.
    pub last: usize,
    /// By how much the rank began after the first rank, summed over all calls.
    pub total_ns: i64,
    /// The rank's longest delay, and the call in which it happened.
    pub worst: Option<(i64, &'a Slice)>,
}

/// Returns the lateness of each of the job's ranks, and the number of calls that were compared.
pub fn lateness(job: &Job) -> (Vec<Lateness<'_>>, usize) {
    let (mut ranks, mut calls) = (vec![Lateness::default(); job.len()], 0);
    for_each_collective(job, |traced| {
        let longest = traced.iter().map(|(_, slice)| slice.duration_ns).max().unwrap_or(0);
        let shortest = traced.iter().map(|(_, slice)| slice.duration_ns).min().unwrap_or(0);
        for &(index, slice) in traced {
            let (rank, late) = (&mut ranks[index], longest - slice.duration_ns);
            rank.last += usize::from(late > 0 && slice.duration_ns == shortest);
            rank.total_ns = rank.total_ns.saturating_add(late);
            if late > rank.worst.map_or(0, |(worst, _)| worst) {
                rank.worst = Some((late, slice));
            }
        }
        calls += 1;
    });
    (ranks, calls)
}

/// Moves the slices of other hosts onto the clock of the first rank's host.
pub fn align_clocks(job: &mut Job) {
    let hosts: Vec<_> = job.iter().map(|rank| rank.header.host.clone()).collect();
    let end = |slice: &Slice| slice.start_ns + slice.duration_ns;
    let mut offsets = HashMap::<&str, Vec<i64>>::new();
    for_each_collective(job, |traced| {
        let Some((_, reference)) = traced.iter().find(|entry| hosts[entry.0] == hosts[0]) else {
            return;
        };
        for (index, slice) in traced.iter().filter(|entry| hosts[entry.0] != hosts[0]) {
            offsets.entry(&hosts[*index]).or_default().push(end(slice) - end(reference));
        }
    });
    offsets.values_mut().for_each(|offsets| offsets.sort_unstable());
    for rank in job {
        let offset =
            offsets.get(&*rank.header.host).map_or(0, |offsets| offsets[offsets.len() / 2]);
        for slice in &mut rank.slices {
            slice.start_ns = slice.start_ns.saturating_sub(offset);
        }
    }
}

/// Visits each synchronising collective that several ranks have traced, as each rank's index in
/// `job` and its slice.
fn for_each_collective<'a>(job: &'a Job, visit: impl FnMut(&[(usize, &'a Slice)])) {
    let call =
        |entry: &(usize, &'a Slice)| (entry.1.what.comm.as_ref().map(|it| &it.id), entry.1.seq);
    let slices = job.iter().enumerate().flat_map(|(index, rank)| {
        rank.slices.iter().filter(|slice| slice.what.joint).map(move |slice| (index, slice))
    });
    let mut traced: Vec<_> = slices.collect();
    traced.sort_by_key(call);
    traced.chunk_by(|a, b| call(a) == call(b)).filter(|traced| traced.len() > 1).for_each(visit);
}
