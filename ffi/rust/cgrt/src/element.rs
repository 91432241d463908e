//! The types that device memory can hold.

use crate::{Error, ErrorCode, Result};
use cgrt_sys::*;

/// Plain data that may be copied byte by byte.
///
/// # Safety
/// Every bit pattern must be valid. The type must have a size, no padding, and an alignment of 256
/// at most.
pub unsafe trait Element: Copy + Default + Send + Sync + 'static {}

macro_rules! elements {
    ($($kind:ty),*) => {
        // SAFETY: these are plain numbers.
        $(unsafe impl Element for $kind {})*
    };
}
elements!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);
#[cfg(feature = "half")]
elements!(half::f16, half::bf16);

c_enum! {
    /// An element type, as the library names it.
    Dtype {
        /// IEEE single precision.
        F32 = CGRT_DTYPE_F32,
        /// IEEE half precision.
        F16 = CGRT_DTYPE_F16,
        /// bfloat16.
        Bf16 = CGRT_DTYPE_BF16,
        /// Eight bits, four of them the exponent. No call takes it.
        F8E4M3 = CGRT_DTYPE_F8_E4M3,
    } else unknown
}

/// What [`gemm`](crate::gemm) and [`softmax`](crate::softmax) take: `f32`, and with the feature
/// `half` that crate's `f16` and `bf16`.
///
/// # Safety
/// The type must have the size of its `DTYPE`.
pub unsafe trait Float: Element {
    /// The library's name for it.
    const DTYPE: Dtype;
}

macro_rules! float {
    ($kind:ty, $dtype:ident) => {
        // SAFETY: it is that type.
        unsafe impl Float for $kind {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    };
}
float!(f32, F32);
#[cfg(feature = "half")]
float!(half::f16, F16);
#[cfg(feature = "half")]
float!(half::bf16, Bf16);

/// `rows` × `columns` copies of `value`. A size that cannot be had is an error, not an abort.
pub(crate) fn filled<T: Clone>(
    context: &str,
    rows: usize,
    columns: usize,
    value: T,
) -> Result<Vec<T>> {
    let mut values = with_room(context, rows, columns)?;
    values.resize(rows * columns, value);
    Ok(values)
}

/// The same, but empty.
pub(crate) fn with_room<T>(context: &str, rows: usize, columns: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    if values
        .try_reserve_exact(rows.saturating_mul(columns))
        .is_err()
    {
        let cause = format!("the host has no room for {rows} x {columns} values");
        return Err(Error::new(ErrorCode::OutOfMemory, context, cause));
    }
    Ok(values)
}
