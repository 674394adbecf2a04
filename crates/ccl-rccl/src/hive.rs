//! Asks the kernel's driver, through sysfs, which GPUs xGMI joins. The driver also knows the GPUs
//! that HIP is told to hide.

use std::path::Path;

use ccl_core::{DeviceInfo, LinkKind};

/// Returns xGMI if the two GPUs are in one hive, which is AMD's word for the GPUs that xGMI joins.
/// `devices` has a folder for each PCI device.
pub(crate) fn link(devices: &Path, from: &DeviceInfo, to: &DeviceInfo) -> LinkKind {
    let hive = |info: &DeviceInfo| {
        let file = devices.join(info.pci_bus_id.as_ref()?).join("xgmi_hive_info/xgmi_hive_id");
        std::fs::read_to_string(file).ok().filter(|id| id.trim() != "0")
    };
    match (hive(from), hive(to)) {
        (Some(ours), Some(theirs)) if ours == theirs => LinkKind::Xgmi,
        _ => LinkKind::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gpus_of_one_hive_are_joined() {
        let devices = tempfile::tempdir().unwrap();
        let gpu = |bus: &str, hive: &str| {
            let folder = devices.path().join(bus).join("xgmi_hive_info");
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("xgmi_hive_id"), hive).unwrap();
            let mut info = DeviceInfo::gpu("MI300X", [0; 16]);
            info.pci_bus_id = Some(bus.into());
            info
        };
        let [a, b, c, d] = [gpu("a", "77\n"), gpu("b", "77\n"), gpu("c", "78\n"), gpu("d", "0\n")];
        let links = [(&a, &b), (&a, &c), (&d, &d)].map(|(x, y)| link(devices.path(), x, y));
        assert_eq!(links, [LinkKind::Xgmi, LinkKind::Unknown, LinkKind::Unknown]);
    }
}
