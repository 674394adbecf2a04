//! Working out where tokens go: on the sender from its ids, and on the receiver from all counts.

use ccl_core::steps::{BadId, Label, Location, NONE, SUMMARY_HEAD, Slot, Step, Traffic};

use super::{table, table_mut};

/// Gives each choice of an expert a slot, and counts the traffic to each rank and expert.
pub(super) unsafe fn plan(step: &Step) {
    let ([ids, weights, locations, slots, traffic, summary, ..], shape) =
        (step.operands, &step.shape);
    // SAFETY: the module's contract.
    let (weights, locations, slots, traffic, summary) = unsafe {
        let inputs = (table::<f32>(weights), table::<Location>(locations));
        (inputs.0, inputs.1, table_mut::<Slot>(slots), table_mut(traffic), table_mut(summary))
    };
    // SAFETY: as above.
    let id_at = |index: usize| unsafe {
        if shape.id_bytes == 4 { table::<i32>(ids)[index].into() } else { table::<i64>(ids)[index] }
    };
    let (top_k, world) = (shape.top_k as usize, shape.world as usize);
    traffic.fill(Traffic::default());
    summary.fill(0u32);
    let (head, counts) = summary.split_at_mut(SUMMARY_HEAD);
    let mut bad = None;
    for (token, slots) in slots.chunks_mut(top_k).enumerate() {
        let traffic = &mut traffic[token / shape.chunk as usize * world..];
        for index in 0..top_k {
            let (id, weight) = (id_at(token * top_k + index), weights[token * top_k + index]);
            let label = Label { place: NONE, position: 0, back: 0 };
            let mut slot = Slot { rank: NONE, entry: 0, label, weight };
            let location = usize::try_from(id).ok().and_then(|id| locations.get(id));
            if let Some(&Location { rank, place }) = location {
                let (earlier, traffic) = (&slots[..index], &mut traffic[rank as usize]);
                traffic.tokens += u32::from(earlier.iter().all(|other| other.rank != rank));
                (slot.rank, slot.entry) = (rank, traffic.tokens - 1);
                if let Some(twin) = earlier.iter().find(|other| other.label.place == place) {
                    slot.label.back = twin.label.back;
                } else {
                    let count = &mut counts[place as usize];
                    slot.label = Label { place, position: *count, back: traffic.rows };
                    (*count, traffic.rows) = (*count + 1, traffic.rows + 1);
                }
            } else if id != -1 {
                bad.get_or_insert(BadId::new(token, id));
            }
            slots[index] = slot;
        }
    }
    let bad = bad.unwrap_or_default();
    head[0] = shape.tokens;
    head[1..].copy_from_slice(&bad.0);
    if let (Some(health), Err(error)) = (&step.health, bad.check(shape.rank as usize)) {
        health.fail(error);
    }
}

/// Lays out the rows of this rank's experts from all ranks' counts, and zeroes the padding.
pub(super) unsafe fn arrange(step: &Step) {
    let ([summaries, bases, counts, offsets, rows, scales, ..], shape) =
        (step.operands, &step.shape);
    // SAFETY: the module's contract.
    let (summaries, [bases, counts, offsets], padded) = unsafe {
        let padded = [(rows, shape.row_bytes), (scales, shape.scale_bytes)];
        let padded = padded.map(|(all, bytes)| (table_mut::<u8>(all), bytes as usize));
        (table::<u32>(summaries), [bases, counts, offsets].map(|it| table_mut::<u32>(it)), padded)
    };
    let (locals, mut padded, mut row) = (shape.locals as usize, padded, 0u32);
    for local in 0..locals {
        offsets[local] = row;
        for (rank, summary) in summaries.chunks(SUMMARY_HEAD + shape.experts as usize).enumerate() {
            bases[rank * locals + local] = row;
            let count = summary[SUMMARY_HEAD + shape.first as usize + local];
            row = row.saturating_add(count).min(shape.rows);
        }
        counts[local] = row - offsets[local];
        let end = row.next_multiple_of(shape.alignment).min(shape.rows);
        for (all, bytes) in &mut padded {
            all[row as usize * *bytes..end as usize * *bytes].fill(0);
        }
        row = end;
    }
    offsets[locals] = row;
}
