//! The parts of DLPack 1.x that we read and write.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use ccl::{DType, DeviceKind};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};
use pyo3::{ffi, intern};

use crate::error::{Result, invalid};

/// `DLTensor`.
#[repr(C)]
pub struct Tensor {
    data: *mut c_void,
    pub device: Device,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLDevice`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Device {
    pub kind: i32,
    pub ordinal: i32,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

/// `DLPackExchangeAPI`: C functions with which a library shows its arrays, in place of `__dlpack__`.
#[repr(C)]
pub struct Exchange {
    version: [u32; 2],
    older_and_owning: [*const c_void; 4],
    view: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

/// The allocation that `export` makes. A pointer to it is a pointer to its first field.
#[repr(C)]
struct Exported {
    managed: Versioned,
    _shape_and_strides: Vec<i64>,
    _keep_alive: Box<dyn Send>,
}

/// Each dtype's `DLDataTypeCode`.
const CODES: [(DType, u8); 15] = {
    use DType::*;
    [
        (F32, 2),
        (BF16, 4),
        (F16, 2),
        (F64, 2),
        (I8, 0),
        (I32, 0),
        (I64, 0),
        (U8, 1),
        (U32, 1),
        (U64, 1),
        (Bool, 6),
        (F8E4M3, 10),
        (F8E4M3Fnuz, 11),
        (F8E5M2, 12),
        (F8E5M2Fnuz, 13),
    ]
};
const VERSIONED: &CStr = c"dltensor_versioned";

/// The flags that say that writes are forbidden, or would go to a copy.
const UNWRITABLE: u64 = 0b11;

/// Passes `read` the tensor in a capsule from `__dlpack__`, and whether it may be written. The
/// capsule is not consumed, and so keeps the memory alive for as long as it lives.
pub fn open<T>(capsule: &Bound<PyAny>, read: impl FnOnce(&Tensor, bool) -> Result<T>) -> Result<T> {
    let Ok(versioned) = contents(capsule, VERSIONED) else {
        // SAFETY: a capsule of this name holds a `DLManagedTensor`, which begins with the tensor.
        return read(unsafe { &*contents(capsule, c"dltensor")?.cast() }, true);
    };
    // SAFETY: in every version, a capsule of this name begins with the version.
    let major = unsafe { *versioned.cast::<u32>() };
    if major != 1 {
        return invalid(format!("the array is exported as DLPack {major}, not 1"));
    }
    // SAFETY: this is the layout of version 1.
    let Versioned { flags, tensor, .. } = unsafe { &*versioned.cast() };
    read(tensor, flags & UNWRITABLE == 0)
}

/// Makes a capsule for `__dlpack__` to return, for row-major memory that `keep_alive` owns.
pub fn export<'py>(
    py: Python<'py>,
    (address, device): (usize, Device),
    dtype: DType,
    shape: &[usize],
    keep_alive: Box<dyn Send>,
) -> Result<Bound<'py, PyAny>> {
    unsafe extern "C" fn delete(managed: *mut Versioned) {
        // SAFETY: it is the box made below, which DLPack has deleted once.
        drop(unsafe { Box::from_raw(managed.cast::<Exported>()) });
    }
    unsafe extern "C" fn delete_unless_taken(capsule: *mut ffi::PyObject) {
        // SAFETY: Python passes the live capsule. A consumer that takes the tensor renames it.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
                delete(ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast());
            }
        }
    }
    let Some(&(_, code)) = CODES.iter().find(|(known, _)| *known == dtype) else {
        return invalid(format!("DLPack has no {dtype}"));
    };
    let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product());
    let numbers: Vec<_> = shape.iter().copied().chain(strides).map(|it| it as i64).collect();
    let tensor = Tensor {
        data: ptr::with_exposed_provenance_mut(if shape.contains(&0) { 0 } else { address }),
        device,
        ndim: shape.len() as i32,
        code,
        bits: 8 * dtype.size() as u8,
        lanes: 1,
        shape: numbers.as_ptr(),
        strides: numbers[shape.len()..].as_ptr(),
        byte_offset: 0,
    };
    let (manager, deleter) = (ptr::null_mut(), Some(delete as _));
    let managed = Versioned { version: [1, 1], manager, deleter, flags: 0, tensor };
    let exported = Exported { managed, _shape_and_strides: numbers, _keep_alive: keep_alive };
    let exported = Box::into_raw(Box::new(exported));
    // SAFETY: the GIL is held, the name is static, and the result is a new reference or null.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(exported.cast(), VERSIONED.as_ptr(), Some(delete_unless_taken));
        Ok(Bound::from_owned_ptr_or_err(py, capsule)?)
    }
}

impl Exchange {
    /// Returns the table of an array type, if it has one that can give views of its arrays.
    pub fn of(class: &Bound<PyType>) -> Option<&'static Self> {
        let capsule = class.getattr(intern!(class.py(), "__dlpack_c_exchange_api__")).ok()?;
        let table = contents(&capsule, c"dlpack_exchange_api").ok()?;
        // SAFETY: the table begins with its version, and lives as long as the process.
        let table: &Self = unsafe { (*table.cast::<u32>() == 1).then(|| &*table.cast())? };
        table.view.map(|_| table)
    }

    /// Passes `read` a view of `array`, which is of the type that has this table.
    pub fn view<T>(
        &self,
        array: &Bound<PyAny>,
        read: impl FnOnce(&Tensor) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: zeros are a valid tensor, the GIL is held, and the object is alive.
        let (status, tensor) = unsafe {
            let mut tensor = std::mem::zeroed();
            (self.view.map_or(-1, |view| view(array.as_ptr(), &mut tensor)), tensor)
        };
        if status == 0 { read(&tensor) } else { Err(PyErr::fetch(array.py()).into()) }
    }

    /// Returns the library's current stream on `device`.
    pub fn current_stream(&self, py: Python, device: Device) -> PyResult<usize> {
        let mut stream = ptr::null_mut();
        // SAFETY: the GIL is held, and the last argument may be written.
        match unsafe { (self.current_stream)(device.kind, device.ordinal, &mut stream) } {
            0 => Ok(stream.expose_provenance()),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

impl Tensor {
    pub fn address(&self) -> usize {
        self.data.expose_provenance().wrapping_add(self.byte_offset as usize)
    }

    pub fn item_bytes(&self) -> Result<usize> {
        match usize::from(self.bits) * usize::from(self.lanes) {
            bits if bits.is_multiple_of(8) => Ok(bits / 8),
            bits => invalid(format!("the array has elements of {bits} bits; view it as bytes")),
        }
    }

    pub fn dtype(&self) -> Option<DType> {
        let is_it = |&&(dtype, code): &&(DType, u8)| {
            (code, 8 * dtype.size(), 1) == (self.code, self.bits.into(), self.lanes)
        };
        CODES.iter().find(is_it).map(|&(dtype, _)| dtype)
    }

    /// Returns the number of elements, if they lie in row-major order without gaps.
    pub fn contiguous_len(&self) -> Option<usize> {
        let (mut len, mut is_dense) = (1i64, true);
        for axis in (0..self.ndim.max(0) as usize).rev() {
            // SAFETY: both lists have `ndim` entries; strides may be absent, meaning row-major.
            let (extent, stride) = unsafe {
                (*self.shape.add(axis), (!self.strides.is_null()).then(|| *self.strides.add(axis)))
            };
            is_dense &= extent == 1 || stride.is_none_or(|stride| stride == len);
            len = len.saturating_mul(extent);
        }
        (is_dense || len == 0).then_some(len as usize)
    }
}

impl Device {
    pub const HOST: Self = Self { kind: 1, ordinal: 0 };

    pub fn of(device: &ccl::Device) -> Self {
        let kind = match device.backend().device_kind() {
            DeviceKind::Cuda => 2,
            DeviceKind::Rocm => 10,
            _ => return Self::HOST,
        };
        Self { kind, ordinal: device.ordinal() as i32 }
    }

    /// Returns the kind of device that works on this memory. Pinned memory is the host's, and
    /// managed memory is the GPU's.
    pub fn device_kind(self) -> Option<DeviceKind> {
        match self.kind {
            1 | 3 | 11 => Some(DeviceKind::Cpu),
            2 | 13 => Some(DeviceKind::Cuda),
            10 => Some(DeviceKind::Rocm),
            _ => None,
        }
    }
}

fn contents(capsule: &Bound<PyAny>, name: &CStr) -> PyResult<*mut c_void> {
    Ok(capsule.cast::<PyCapsule>()?.pointer_checked(Some(name))?.as_ptr())
}
