//! Asks NVML, the driver's management library, which GPUs NVLink joins.

#![allow(missing_docs, nonstandard_style, reason = "the names are those of nvml.h")]

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use ccl_core::{DeviceInfo, LinkKind};
use ccl_gpu::discovery::Search;

pub type nvmlDevice_t = *mut c_void;

ccl_gpu::constants! {
    enum nvmlReturn_t { NVML_SUCCESS = 0 }
    enum nvmlGpuP2PCapsIndex_t { NVML_P2P_CAPS_INDEX_NVLINK = 2 }
    enum nvmlGpuP2PStatus_t { NVML_P2P_STATUS_OK = 0 }
}

ccl_gpu::functions! {
    /// The functions of NVML.
    pub struct Nvml;
    fn nvmlInit_v2() -> nvmlReturn_t;
    fn nvmlDeviceGetHandleByUUID(*const c_char, *mut nvmlDevice_t) -> nvmlReturn_t;
    fn nvmlDeviceGetP2PStatus(
        nvmlDevice_t, nvmlDevice_t, nvmlGpuP2PCapsIndex_t, *mut nvmlGpuP2PStatus_t
    ) -> nvmlReturn_t;
}

const SEARCH: Search = Search {
    name: "NVML",
    variable: None,
    sonames: &["libnvidia-ml.so.1"],
    marker: "nvmlInit_v2",
    folders: None,
    advice: "install the NVIDIA driver",
};

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| {
    let object = SEARCH.load(None).ok()?;
    // SAFETY: the table follows nvml.h, and `object` is never unloaded.
    let nvml = unsafe { Nvml::load(|symbol| object.symbol(symbol)) }.ok()?;
    // SAFETY: the function takes no arguments, and may be called more than once.
    (unsafe { (nvml.nvmlInit_v2)() } == NVML_SUCCESS).then_some(nvml)
});

/// Returns the kind of link between two GPUs, if NVML knows both. NVML also sees the GPUs that
/// `CUDA_VISIBLE_DEVICES` hides.
pub(crate) fn link(from: &DeviceInfo, to: &DeviceInfo) -> Option<LinkKind> {
    let nvml = NVML.as_ref()?;
    let find = |info: &DeviceInfo| {
        let (name, mut device) = (CString::new(uuid_text(info.uuid?)).ok()?, null_mut());
        // SAFETY: the function reads a C string and writes a handle.
        let status = unsafe { (nvml.nvmlDeviceGetHandleByUUID)(name.as_ptr(), &mut device) };
        (status == NVML_SUCCESS).then_some(device)
    };
    let (from, to, mut state) = (find(from)?, find(to)?, NVML_P2P_STATUS_OK);
    // SAFETY: the handles came from NVML, which is never shut down.
    let status =
        unsafe { (nvml.nvmlDeviceGetP2PStatus)(from, to, NVML_P2P_CAPS_INDEX_NVLINK, &mut state) };
    let kind = if state == NVML_P2P_STATUS_OK { LinkKind::NvLink } else { LinkKind::Pcie };
    (status == NVML_SUCCESS).then_some(kind)
}

fn uuid_text(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_uuid_is_spelled_as_nvidia_smi_spells_it() {
        let uuid = std::array::from_fn(|i| i as u8 * 17);
        assert_eq!(super::uuid_text(uuid), "GPU-00112233-4455-6677-8899-aabbccddeeff");
    }
}
