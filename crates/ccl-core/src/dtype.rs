//! Element types, reduction operators, and which pairs of them are allowed.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The type of a buffer's elements. Any other type travels as [`DType::U8`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
// A whole word, so that views have no padding. Padding is copied by overlapping moves, and the
// processor stalls on each copy of such a copy.
#[repr(usize)]
pub enum DType {
    /// `i8`
    I8,
    /// `u8`
    U8,
    /// `i32`
    I32,
    /// `u32`
    U32,
    /// `i64`
    I64,
    /// `u64`
    U64,
    /// IEEE half precision
    F16,
    /// bfloat16
    BF16,
    /// `f32`
    F32,
    /// `f64`
    F64,
    /// A bool in one byte, which is 0 or 1
    Bool,
    /// OCP FP8 with 4 exponent bits, PyTorch's `float8_e4m3fn`
    F8E4M3,
    /// OCP FP8 with 5 exponent bits
    F8E5M2,
    /// The E4M3 encoding of AMD's gfx942
    F8E4M3Fnuz,
    /// The E5M2 encoding of AMD's gfx942
    F8E5M2Fnuz,
}

impl DType {
    /// The list of all dtypes, in which `dtype as usize` is a dtype's index.
    pub const ALL: &[Self] = {
        use DType::*;
        &[
            I8, U8, I32, U32, I64, U64, F16, BF16, F32, F64, Bool, F8E4M3, F8E5M2, F8E4M3Fnuz,
            F8E5M2Fnuz,
        ]
    };

    /// Returns the bytes in one element, which is also its alignment.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            _ => 1,
        }
    }

    /// Returns whether `op` can reduce this type. The answer is the same on every backend.
    #[inline]
    pub const fn supports(self, op: ReduceOp) -> bool {
        match op {
            ReduceOp::Avg | ReduceOp::PreMulSum => !matches!(self, Self::Bool),
            ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor => !self.is_float(),
            _ => true,
        }
    }

    /// Returns whether this is a floating-point type, which includes FP8.
    #[inline]
    pub const fn is_float(self) -> bool {
        use DType::*;
        !matches!(self, I8 | U8 | I32 | U32 | I64 | U64 | Bool)
    }

    /// Returns our name for the dtype, followed by the names in NumPy, PyTorch and nccl-tests.
    const fn names(self) -> &'static [&'static str] {
        match self {
            Self::I8 => &["i8", "int8"],
            Self::U8 => &["u8", "uint8"],
            Self::I32 => &["i32", "int32"],
            Self::U32 => &["u32", "uint32"],
            Self::I64 => &["i64", "int64"],
            Self::U64 => &["u64", "uint64"],
            Self::F16 => &["f16", "fp16", "float16", "half"],
            Self::BF16 => &["bf16", "bfloat16"],
            Self::F32 => &["f32", "fp32", "float32", "float"],
            Self::F64 => &["f64", "fp64", "float64", "double"],
            Self::Bool => &["bool"],
            Self::F8E4M3 => &["f8e4m3", "float8_e4m3fn"],
            Self::F8E5M2 => &["f8e5m2", "float8_e5m2"],
            Self::F8E4M3Fnuz => &["f8e4m3fnuz", "float8_e4m3fnuz"],
            Self::F8E5M2Fnuz => &["f8e5m2fnuz", "float8_e5m2fnuz"],
        }
    }
}

/// The operator with which a reduction combines the ranks' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap; for bool, OR.
    Sum,
    /// The product. Integers wrap; for bool, AND.
    Prod,
    /// The least value; for bool, AND.
    Min,
    /// The greatest value; for bool, OR.
    Max,
    /// The sum divided by the world size, towards zero for integers.
    Avg,
    /// The bitwise AND, of integers or bool.
    BitAnd,
    /// The bitwise OR, of integers or bool.
    BitOr,
    /// The bitwise XOR, of integers or bool.
    BitXor,
    /// The pre-multiplied sum: each rank's values are multiplied by that rank's factor, and the
    /// products are added. The operation must have a factor. Integers wrap.
    PreMulSum,
}

impl ReduceOp {
    /// The list of all operators, in which `op as usize` is an operator's index.
    pub const ALL: &[Self] = {
        use ReduceOp::*;
        &[Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor, PreMulSum]
    };

    const fn names(self) -> &'static [&'static str] {
        match self {
            Self::Sum => &["sum"],
            Self::Prod => &["prod", "product"],
            Self::Min => &["min"],
            Self::Max => &["max"],
            Self::Avg => &["avg", "mean"],
            Self::BitAnd => &["band", "bitand"],
            Self::BitOr => &["bor", "bitor"],
            Self::BitXor => &["bxor", "bitxor"],
            Self::PreMulSum => &["premul_sum", "premulsum", "mulsum"],
        }
    }
}

macro_rules! named {
    ($type:ty, $what:literal) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.names()[0])
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let name = text.trim().to_ascii_lowercase();
                let found = Self::ALL.iter().find(|x| x.names().contains(&name.as_str()));
                found.copied().ok_or_else(|| {
                    let known: Vec<_> = Self::ALL.iter().map(|x| x.names()[0]).collect();
                    let known = known.join(", ");
                    Error::invalid(format!("unknown {} {text:?}; use one of {known}", $what))
                })
            }
        }
    };
}
named!(DType, "dtype");
named!(ReduceOp, "reduction");

/// A Rust type that a buffer can hold. Implement it for a type of your own, such as another crate's FP8.
///
/// # Safety
///
/// The type has the size and alignment of [`Self::DTYPE`], no padding, and every bit pattern is
/// valid for it, except that a [`DType::Bool`] type may be limited to 0 and 1.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// The dtype that this type stands for.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        // SAFETY: this is the very type that the dtype describes.
        unsafe impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(i8: I8, u8: U8, i32: I32, u32: U32, i64: I64, u64: U64, bool: Bool);
elements!(f16: F16, bf16: BF16, f32: F32, f64: F64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lists_are_indexed_by_discriminant() {
        assert!(DType::ALL.iter().enumerate().all(|(i, &dtype)| dtype as usize == i));
        assert!(ReduceOp::ALL.iter().enumerate().all(|(i, &op)| op as usize == i));
    }

    #[test]
    fn names_are_read_as_people_type_them() {
        for &dtype in DType::ALL {
            assert_eq!(format!(" {dtype}\r\n").to_uppercase().parse(), Ok(dtype));
        }
        assert_eq!("BFloat16".parse(), Ok(DType::BF16));
        assert_eq!("Mean".parse(), Ok(ReduceOp::Avg));
        assert!("f8".parse::<DType>().unwrap_err().to_string().contains("f8e4m3, f8e5m2"));
    }
}
