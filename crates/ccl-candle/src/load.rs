//! Converts a rank's device and its checkpoint shards to candle's types.

use candle_core::{DType, Device, Tensor};
use ccl::{Communicator, DeviceKind};
use ccl_weights::{Shard, StoredType};

use crate::error::{Result, unsupported};

/// Opens this rank's device in candle. Open it once: candle treats each result as another device.
pub fn device(comm: &Communicator) -> Result<Device> {
    let device = comm.device();
    match device.backend().device_kind() {
        _ if device.info().host_memory => Ok(Device::Cpu),
        DeviceKind::Cuda if cfg!(feature = "cuda") => Ok(Device::new_cuda(device.ordinal())?),
        DeviceKind::Cuda => {
            Err(unsupported(format!("{device} needs the cuda feature of ccl-candle")))
        }
        _ => Err(unsupported(format!("candle does not run on {device}; use the cpu backend"))),
    }
}

/// Copies a shard to `device`, in the dtype that it was stored in.
pub fn tensor(shard: &Shard, device: &Device) -> Result<Tensor> {
    let dtype = match shard.dtype() {
        StoredType::U8 => DType::U8,
        StoredType::U32 => DType::U32,
        StoredType::I16 => DType::I16,
        StoredType::I32 => DType::I32,
        StoredType::I64 => DType::I64,
        StoredType::F8E4M3 => DType::F8E4M3,
        StoredType::F16 => DType::F16,
        StoredType::BF16 => DType::BF16,
        StoredType::F32 => DType::F32,
        StoredType::F64 => DType::F64,
        _ => return Err(unsupported(format!("candle cannot compute with {shard:?}"))),
    };
    Ok(Tensor::from_raw_buffer(shard.bytes(), dtype, shard.shape(), device)?)
}
