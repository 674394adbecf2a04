//! Trees laid out as in the kernel's `Documentation/ABI/stable/sysfs-class-infiniband`.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;

struct Sysfs(tempfile::TempDir);

impl Sysfs {
    fn new() -> Self {
        let sysfs = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(sysfs.class()).unwrap();
        sysfs
    }

    fn class(&self) -> PathBuf {
        self.0.path().join("class/infiniband")
    }

    /// Makes an adapter's folder under its parent device, and the class's link to it.
    fn adapter(&self, parent: &str, name: &str) -> PathBuf {
        let place = format!("devices/{parent}/infiniband/{name}");
        fs::create_dir_all(self.0.path().join(&place)).unwrap();
        symlink(format!("../../{place}"), self.class().join(name)).unwrap();
        self.0.path().join(place)
    }

    fn list(&self) -> Vec<RdmaAdapter> {
        RdmaAdapter::list_in(&self.class())
    }
}

fn write(folder: &Path, files: &[(&str, &str)]) {
    fs::create_dir_all(folder).unwrap();
    for (name, line) in files {
        fs::write(folder.join(name), format!("{line}\n")).unwrap();
    }
}

fn port(adapter: &Path, number: u32, [state, physical, rate, layer]: [&str; 4]) {
    let files = [("state", state), ("phys_state", physical), ("rate", rate), ("link_layer", layer)];
    write(&adapter.join(format!("ports/{number}")), &files);
}

#[test]
fn an_adapter_is_read_through_the_links_of_its_class_and_its_device() {
    let sysfs = Sysfs::new();
    let folder = sysfs.adapter("pci0000:3a/0000:3b:00.0", "mlx5_0");
    symlink("../../../0000:3b:00.0", folder.join("device")).unwrap();
    let uevent = "DRIVER=mlx5_core\nPCI_ID=15B3:1021\nPCI_SLOT_NAME=0000:3b:00.0\nMODALIAS=pci:v0";
    write(&folder, &[("fw_ver", "28.39.1002"), ("device/uevent", uevent)]);
    port(&folder, 2, ["1: DOWN", "3: Disabled", "2.5 Gb/sec (1X)", "Ethernet"]);
    port(&folder, 1, ["4: ACTIVE", "5: LinkUp", "400 Gb/sec (4X NDR)", "InfiniBand"]);

    let expected = |number, state, physical: &str, rate, layer: &str| RdmaPort {
        number,
        state,
        physical_state: Some(physical.into()),
        gigabits_per_second: Some(rate),
        link_layer: Some(layer.into()),
    };
    let adapter = RdmaAdapter {
        name: "mlx5_0".into(),
        pci_bus_id: Some("0000:3b:00.0".into()),
        firmware: Some("28.39.1002".into()),
        ports: vec![
            expected(1, PortState::Active, "LinkUp", 400.0, "InfiniBand"),
            expected(2, PortState::Down, "Disabled", 2.5, "Ethernet"),
        ],
    };
    assert_eq!(sysfs.list(), [adapter]);
}

#[test]
fn every_state_is_told_apart() {
    use PortState::*;
    let sysfs = Sysfs::new();
    let folder = sysfs.adapter("virtual", "rxe0");
    for (number, name) in (0..).zip(["NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"]) {
        port(&folder, number, [&format!("{number}: {name}"), "", "", ""]);
    }
    let states: Vec<_> = sysfs.list()[0].ports.iter().map(|port| port.state).collect();
    assert_eq!(states, [Unknown, Down, Init, Armed, Active, ActiveDefer]);
}

#[test]
fn what_is_missing_unreadable_or_garbled_is_unknown_and_hides_nothing_else() {
    let sysfs = Sysfs::new();
    let folder = sysfs.adapter("virtual", "siw0");
    write(&folder, &[("fw_ver", "")]);
    write(&folder.join("ports/1"), &[("state", "4: ACTIVE"), ("link_layer", "Unknown")]);
    // Like an attribute whose driver returns an error, a folder opens but cannot be read.
    fs::create_dir(folder.join("ports/1/rate")).unwrap();
    port(&folder, 2, ["ACTIVE?", "", "fast", ""]);
    fs::write(folder.join("ports/2/link_layer"), b"\xff\xfe").unwrap();

    let bare = |number, state| RdmaPort {
        number,
        state,
        physical_state: None,
        gigabits_per_second: None,
        link_layer: None,
    };
    let ports = vec![bare(1, PortState::Active), bare(2, PortState::Unknown)];
    let adapter = RdmaAdapter { name: "siw0".into(), pci_bus_id: None, firmware: None, ports };
    assert_eq!(sysfs.list(), [adapter]);
}

#[test]
fn adapters_come_in_numeric_order_without_those_whose_links_dangle() {
    let sysfs = Sysfs::new();
    for name in ["mlx5_10", "mlx5_2", "mlx5_1"] {
        sysfs.adapter("virtual", name);
    }
    fs::remove_dir(sysfs.adapter("virtual", "mlx5_3")).unwrap();
    let names: Vec<_> = sysfs.list().into_iter().map(|adapter| adapter.name).collect();
    assert_eq!(names, ["mlx5_1", "mlx5_2", "mlx5_10"]);
}

#[test]
fn a_kernel_without_rdma_has_no_adapters() {
    let sysfs = Sysfs::new();
    fs::remove_dir(sysfs.class()).unwrap();
    assert_eq!(sysfs.list(), []);
}
