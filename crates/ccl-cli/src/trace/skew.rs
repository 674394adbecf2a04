//! What follows from the calls in which all ranks meet: who was late, and how clocks differ.
//!
//! Ranks finish such a call at about one time. So the rank whose call is shortest began last, and
//! that needs no common clock; and the ends show by how much the hosts' clocks are apart.

use std::collections::HashMap;

use super::read::{Job, Slice};

/// How late one rank was.
#[derive(Clone, Default)]
pub struct Lateness<'a> {
    /// In how many calls it was the last to begin.
    pub last: usize,
    /// By how much it began after the first rank, over all calls.
    pub total_ns: i64,
    /// The most that was, and in which call.
    pub worst: Option<(i64, &'a Slice)>,
}

/// The lateness of each of the job's files, and the number of calls that were compared.
pub fn lateness(job: &Job) -> (Vec<Lateness<'_>>, usize) {
    let (mut ranks, mut calls) = (vec![Lateness::default(); job.len()], 0);
    for_each_meeting(job, |sides| {
        let longest = sides.iter().map(|(_, slice)| slice.duration_ns).max().unwrap_or(0);
        let shortest = sides.iter().map(|(_, slice)| slice.duration_ns).min().unwrap_or(0);
        for &(index, slice) in sides {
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
    let mut leads = HashMap::<&str, Vec<i64>>::new();
    for_each_meeting(job, |sides| {
        let Some((_, home)) = sides.iter().find(|side| hosts[side.0] == hosts[0]) else { return };
        for (index, slice) in sides.iter().filter(|side| hosts[side.0] != hosts[0]) {
            leads.entry(&hosts[*index]).or_default().push(end(slice) - end(home));
        }
    });
    leads.values_mut().for_each(|leads| leads.sort_unstable());
    for rank in job {
        let lead = leads.get(&*rank.header.host).map_or(0, |leads| leads[leads.len() / 2]);
        for slice in &mut rank.slices {
            slice.start_ns = slice.start_ns.saturating_sub(lead);
        }
    }
}

/// Visits each such call that several files have, as each file's index and slice.
fn for_each_meeting<'a>(job: &'a Job, visit: impl FnMut(&[(usize, &'a Slice)])) {
    let call = |side: &(usize, &'a Slice)| (side.1.what.comm.as_ref().map(|it| &it.id), side.1.seq);
    let slices = job.iter().enumerate().flat_map(|(index, rank)| {
        rank.slices.iter().filter(|slice| slice.what.joint).map(move |slice| (index, slice))
    });
    let mut sides: Vec<_> = slices.collect();
    sides.sort_by_key(call);
    sides.chunk_by(|a, b| call(a) == call(b)).filter(|sides| sides.len() > 1).for_each(visit);
}
