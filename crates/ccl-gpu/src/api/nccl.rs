//! The C interface that NCCL and RCCL share, and how our dtypes and operators map onto it.

#![allow(missing_docs, nonstandard_style, reason = "the names are those of nccl.h")]

use std::ffi::{c_char, c_int, c_uint, c_void};

use ccl_core::{DType, RawStream, ReduceOp, scalar};

pub type ncclComm_t = *mut c_void;
pub type ncclWindow_t = *mut c_void;

crate::constants! {
    enum ncclResult_t { ncclSuccess = 0, ncclInProgress = 7 }
    enum ncclDataType_t {
        ncclInt8 = 0, ncclUint8 = 1, ncclInt32 = 2, ncclUint32 = 3, ncclInt64 = 4, ncclUint64 = 5,
        ncclFloat16 = 6, ncclFloat32 = 7, ncclFloat64 = 8, ncclBfloat16 = 9,
    }
    enum ncclRedOp_t { ncclSum = 0, ncclProd = 1, ncclMax = 2, ncclMin = 3, ncclAvg = 4 }
    enum ncclScalarResidence_t { ncclScalarDevice = 0, ncclScalarHostImmediate = 1 }
    const NCCL_UNIQUE_ID_BYTES: usize = 128;
    const NCCL_CONFIG_UNDEF_INT: c_int = c_int::MIN;
    const NCCL_WIN_COLL_SYMMETRIC: c_int = 1;
}

crate::structs! {
    struct ncclUniqueId { internal: [u8; NCCL_UNIQUE_ID_BYTES] }
    /// This is the layout of 2.26, which has the same size as that of 2.18. Later versions only add
    /// fields.
    struct ncclConfig_t {
        size: usize,
        magic: c_uint,
        version: c_uint,
        blocking: c_int,
        cgaClusterSize: c_int,
        minCTAs: c_int,
        maxCTAs: c_int,
        netName: *const c_char,
        splitShare: c_int,
        trafficClass: c_int,
    }
}

crate::functions! {
    /// The functions of NCCL or RCCL.
    pub struct Nccl;
    fn ncclGetVersion(*mut c_int) -> ncclResult_t;
    fn ncclGetErrorString(ncclResult_t) -> *const c_char;
    fn ncclGetUniqueId(*mut ncclUniqueId) -> ncclResult_t;
    fn ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> ncclResult_t;
    fn ncclCommDestroy(ncclComm_t) -> ncclResult_t;
    fn ncclCommAbort(ncclComm_t) -> ncclResult_t;
    fn ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t) -> ncclResult_t;
    fn ncclGroupStart() -> ncclResult_t;
    fn ncclGroupEnd() -> ncclResult_t;
    fn ncclAllReduce(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, RawStream
    ) -> ncclResult_t;
    fn ncclReduce(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t, RawStream
    ) -> ncclResult_t;
    fn ncclReduceScatter(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, RawStream
    ) -> ncclResult_t;
    fn ncclBroadcast(
        *const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, RawStream
    ) -> ncclResult_t;
    fn ncclAllGather(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, RawStream
    ) -> ncclResult_t;
    fn ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, RawStream) -> ncclResult_t;
    fn ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, RawStream) -> ncclResult_t;
    optional("pre-multiplied sums", "2.11")
    fn ncclRedOpCreatePreMulSum(
        *mut ncclRedOp_t, *mut c_void, ncclDataType_t, ncclScalarResidence_t, ncclComm_t
    ) -> ncclResult_t;
    optional("pre-multiplied sums", "2.11")
    fn ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) -> ncclResult_t;
    optional("detailed error messages", "2.13")
    fn ncclGetLastError(ncclComm_t) -> *const c_char;
    optional("aborting a call that is connecting to a peer", "2.14")
    fn ncclCommInitRankConfig(
        *mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut ncclConfig_t
    ) -> ncclResult_t;
    optional("aborting work that outlives its communicator", "2.14")
    fn ncclCommFinalize(ncclComm_t) -> ncclResult_t;
    optional("registered windows", "2.27")
    fn ncclMemAlloc(*mut *mut c_void, usize) -> ncclResult_t;
    optional("registered windows", "2.27")
    fn ncclMemFree(*mut c_void) -> ncclResult_t;
    optional("registered windows", "2.27")
    fn ncclCommWindowRegister(ncclComm_t, *mut c_void, usize, *mut ncclWindow_t, c_int) -> ncclResult_t;
    optional("registered windows", "2.27")
    fn ncclCommWindowDeregister(ncclComm_t, ncclWindow_t) -> ncclResult_t;
}

impl ncclConfig_t {
    /// Returns the library's default configuration, with blocking calls.
    pub(crate) fn blocking() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21800,
            blocking: 1,
            cgaClusterSize: NCCL_CONFIG_UNDEF_INT,
            minCTAs: NCCL_CONFIG_UNDEF_INT,
            maxCTAs: NCCL_CONFIG_UNDEF_INT,
            netName: std::ptr::null(),
            splitShare: NCCL_CONFIG_UNDEF_INT,
            // NCCL 2.26 reads this field whatever `version` says.
            trafficClass: NCCL_CONFIG_UNDEF_INT,
        }
    }
}

/// The dtype of all data that is moved and not reduced. So it does not matter that RCCL has two
/// meanings for FP8.
pub(crate) const BYTES: ncclDataType_t = ncclUint8;

/// Returns the library's dtype for reducing `dtype`.
///
/// There is none for FP8. Only some versions reduce it, on some GPUs, and they round at each step, which
/// with so few digits leaves little of a sum.
#[inline]
pub(crate) fn data_type(dtype: DType) -> Option<ncclDataType_t> {
    Some(match dtype {
        DType::I8 => ncclInt8,
        DType::U8 | DType::Bool => ncclUint8,
        DType::I32 => ncclInt32,
        DType::U32 => ncclUint32,
        DType::I64 => ncclInt64,
        DType::U64 => ncclUint64,
        DType::F16 => ncclFloat16,
        DType::BF16 => ncclBfloat16,
        DType::F32 => ncclFloat32,
        DType::F64 => ncclFloat64,
        _ => return None,
    })
}

/// Returns the library's dtype and built-in operator for reducing `dtype` with `op`, if it has them.
#[inline]
pub(crate) fn reduction(dtype: DType, op: ReduceOp) -> Option<(ncclDataType_t, ncclRedOp_t)> {
    let vendor_op = match if dtype == DType::Bool { scalar::bool_op(op) } else { op } {
        _ if !dtype.supports(op) => return None,
        ReduceOp::Sum => ncclSum,
        ReduceOp::Prod => ncclProd,
        ReduceOp::Min => ncclMin,
        ReduceOp::Max => ncclMax,
        ReduceOp::Avg => ncclAvg,
        _ => return None,
    };
    Some((data_type(dtype)?, vendor_op))
}

/// Returns whether the library reduces `dtype` with `op`, by a built-in operator or by one that is made
/// for the call.
#[inline]
pub(crate) fn has_reduction(dtype: DType, op: ReduceOp) -> bool {
    match op {
        ReduceOp::PreMulSum => dtype.supports(op) && data_type(dtype).is_some(),
        _ => reduction(dtype, op).is_some(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_has_every_supported_pair_but_fp8_and_the_bitwise_ones() {
        use ReduceOp::{BitAnd, BitOr, BitXor};
        for &dtype in DType::ALL {
            for &op in ReduceOp::ALL {
                let is_ours = dtype.is_float() && dtype.size() == 1
                    || op == BitXor
                    || matches!(op, BitAnd | BitOr) && dtype != DType::Bool;
                assert_eq!(
                    has_reduction(dtype, op),
                    dtype.supports(op) && !is_ours,
                    "{dtype} {op}"
                );
            }
        }
    }

    #[test]
    fn a_bool_sum_cannot_exceed_one() {
        assert_eq!(reduction(DType::Bool, ReduceOp::Sum), Some((ncclUint8, ncclMax)));
    }
}
