//! What each rank tells the others about itself at bootstrap, and the checks that all make on that.

use std::collections::{HashMap, HashSet};

use ccl_core::{DeviceInfo, Error, ErrorKind, Ranks, Result, Setup, Tuning};
use serde::{Deserialize, Serialize};

use crate::api::sys::PROCESS;
use crate::api::vendor::{Capacity, Vendor};
use crate::comm::teardown::TeardownGuard;
use crate::device::GpuDevice;
use crate::runtime::gpu::Gpu;
use crate::sharing::PrivateCopy;

/// Where a rank runs.
#[derive(Serialize, Deserialize)]
pub(super) struct Seat {
    pub gpu: GpuIdentity,
    pub info: DeviceInfo,
    pub process: u64,
    /// Whether its process has a communicator in use whose teardown is put off.
    is_guarded: bool,
    share_devices: bool,
    tuning: Tuning,
    pub capacity: Capacity,
    /// The ranks that its earlier communicators had on the GPU.
    crowd: usize,
}

/// The UUID, with the host and the bus id for those AMD cards that all report the same one.
type GpuIdentity = (Option<[u8; 16]>, String, Option<String>);

impl Seat {
    pub fn of<V: Vendor>(device: &GpuDevice<V>, setup: &Setup) -> Result<Self> {
        let Gpu { vendor, ordinal, ref info, .. } = *device.gpu;
        Ok(Self {
            gpu: (
                info.uuid,
                ccl_store::link::boot_id().unwrap_or_default(),
                info.pci_bus_id.clone(),
            ),
            info: info.clone(),
            process: *PROCESS,
            is_guarded: TeardownGuard::any_active(),
            share_devices: setup.share_devices,
            tuning: setup.tuning,
            capacity: vendor.capacity(ordinal)?,
            crowd: device.copy.get().map_or(1, PrivateCopy::crowd),
        })
    }
}

/// Returns whether one of these ranks is known to share its process with another rank.
pub(super) fn has_thread_ranks(seats: &[&Seat]) -> bool {
    let mut processes = HashSet::new();
    seats.iter().any(|seat| seat.is_guarded || !processes.insert(seat.process))
}

/// Each rank's part of its GPU.
pub(super) fn shares(seats: &[Seat]) -> Vec<Capacity> {
    let mut crowds = HashMap::<_, usize>::new();
    seats.iter().for_each(|seat| *crowds.entry(&seat.gpu).or_default() += 1);
    let share = |Seat { gpu, capacity, crowd, .. }: &Seat| Capacity {
        processors: capacity.processors / crowds[gpu].max(*crowd),
        ..*capacity
    };
    seats.iter().map(share).collect()
}

/// Gives every rank the same error, if they could disagree on which way a call goes.
pub(super) fn refuse_other_tuning(seats: &[Seat]) -> Result<()> {
    let first = seats[0].tuning;
    let Some(other) = seats.iter().map(|seat| seat.tuning).find(|&other| other != first) else {
        return Ok(());
    };
    let ranks: Vec<_> = (0..seats.len()).filter(|&rank| seats[rank].tuning == other).collect();
    let message = format!(
        "all ranks need the same tuning, from code and from CCL_ variables alike: rank 0 has \
         {first}, against {other} on {}",
        Ranks(&ranks)
    );
    Err(Error::new(ErrorKind::Mismatch, message).with_ranks(ranks))
}

/// Gives every rank the same error, if any two are on one GPU without both having asked for that.
pub(super) fn refuse_unwanted_sharing(seats: &[Seat], visible: impl Fn() -> String) -> Result<()> {
    let mut users = HashMap::<_, Vec<_>>::new();
    for (rank, seat) in seats.iter().enumerate() {
        users.entry(&seat.gpu).or_default().push(rank);
    }
    let unwanted = |ranks: &Vec<usize>| ranks.iter().any(|&rank| !seats[rank].share_devices);
    let Some(ranks) = users.into_values().filter(|ranks| ranks.len() > 1 && unwanted(ranks)).min()
    else {
        return Ok(());
    };
    let Seat { info: DeviceInfo { name, .. }, gpu: (_, _, bus), .. } = &seats[ranks[0]];
    let message = format!(
        "{} are on the same GPU ({name} at {}); give each its own, or set `share_devices` or \
         CCL_SHARE_DEVICES=1 on all of them ({})",
        Ranks(&ranks),
        bus.as_deref().unwrap_or("an unknown address"),
        visible(),
    );
    Err(Error::invalid(message).with_ranks(ranks))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seat(host: &str, gpu: u8, share_devices: bool) -> Seat {
        let gpu = (Some([gpu; 16]), host.into(), Some("0000:3b:00.0".into()));
        let (tuning, capacity) = (Tuning::default(), Capacity { processors: 132, clusters: true });
        let (info, is_guarded) = (DeviceInfo::gpu("H100", [0; 16]), false);
        Seat { gpu, info, process: 0, is_guarded, share_devices, tuning, capacity, crowd: 1 }
    }

    #[test]
    fn ranks_divide_a_gpu_with_those_outside_the_communicator_too() {
        let mut seats =
            [seat("a", 1, true), seat("a", 1, true), seat("a", 2, true), seat("a", 3, true)];
        seats[3].crowd = 4;
        assert!(shares(&seats).iter().map(|share| share.processors).eq([66, 66, 132, 33]));
    }

    #[test]
    fn ranks_on_one_gpu_are_named_unless_all_of_them_share() {
        let seats = |last| [seat("a", 1, false), seat("a", 2, true), seat("a", 2, last)];
        assert_eq!(refuse_unwanted_sharing(&seats(true), String::new), Ok(()));
        let error = refuse_unwanted_sharing(&seats(false), String::new).unwrap_err();
        assert_eq!(error.ranks(), [1, 2]);
        assert!(error.to_string().starts_with("ranks 1, 2 are on the same GPU (H100 at 0000:3b"));
    }

    #[test]
    fn cards_without_a_uuid_on_different_hosts_do_not_collide() {
        assert_eq!(
            refuse_unwanted_sharing(&[seat("a", 0, false), seat("b", 0, false)], String::new),
            Ok(())
        );
    }
}
