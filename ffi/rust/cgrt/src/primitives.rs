//! Matrix product and softmax: cuBLAS and cuDNN on a GPU, and built in on the CPU.

use crate::call::Call;
use crate::error::check;
use crate::handle::{defaults, flag};
use crate::{Float, Matrix, MatrixMut, Result, Stream};
use cgrt_sys::*;
use std::ffi::c_void;

settings! {
    /// What [`gemm`] may also take.
    #[derive(Clone, Copy, Debug)]
    GemmOptions {
        /// 1 by default.
        alpha: f64 = 1.0,
        /// 0 by default, and then C is not read.
        beta: f64 = 0.0,
        /// A is given as k by m.
        transpose_a: bool = false,
        /// B is given as n by k.
        transpose_b: bool = false,
    }
}

/// Queues `C = alpha A B + beta C`, computed in fp32 and never in TF32.
pub fn gemm<T: Float>(
    stream: &Stream,
    a: Matrix<T>,
    b: Matrix<T>,
    c: MatrixMut<T>,
    options: GemmOptions,
) -> Result<()> {
    let mut call = Call::capturable(stream, "gemm")?;
    let turned = |(rows, columns), transposed| {
        if transposed {
            (columns, rows)
        } else {
            (rows, columns)
        }
    };
    let (m, k) = turned(a.shape(), options.transpose_a);
    let (_, n) = turned(b.shape(), options.transpose_b);
    call.require_shape("b", b, turned((k, n), options.transpose_b))?;
    call.require_shape("c", c.as_matrix(), (m, n))?;
    let desc = cgrt_gemm_desc {
        m: m as u64,
        n: n as u64,
        k: k as u64,
        a_ld: a.ld(),
        b_ld: b.ld(),
        c_ld: c.as_matrix().ld(),
        alpha: options.alpha,
        beta: options.beta,
        dtype: T::DTYPE as u32,
        flags: flag(options.transpose_a, CGRT_GEMM_TRANSPOSE_A)
            | flag(options.transpose_b, CGRT_GEMM_TRANSPOSE_B),
        ..defaults()
    };
    let (a, b, c) = (call.read(a)?, call.read(b)?, call.write(&c)?);
    // SAFETY: the arrays have the shapes described, and are claimed for the stream.
    check(unsafe { cgrt_gemm_compute(call.stream(), &desc, a, b, c) })
}

/// `input` has been claimed, or is `output`.
fn queue_softmax<T: Float>(mut call: Call, input: Matrix<T>, output: &MatrixMut<T>) -> Result<()> {
    call.require_shape("output", output.as_matrix(), input.shape())?;
    let desc = cgrt_softmax_desc {
        rows: input.shape().0 as u64,
        columns: input.shape().1 as u64,
        input_ld: input.ld(),
        output_ld: output.as_matrix().ld(),
        dtype: T::DTYPE as u32,
        ..defaults()
    };
    let (input, output) = (input.as_ptr().cast::<c_void>(), call.write(output)?);
    // SAFETY: the arrays have the shapes described, and are claimed for the stream.
    check(unsafe { cgrt_softmax_compute(call.stream(), &desc, input, output) })
}

/// Queues the softmax of each row.
pub fn softmax<T: Float>(stream: &Stream, input: Matrix<T>, output: MatrixMut<T>) -> Result<()> {
    let mut call = Call::capturable(stream, "softmax")?;
    call.read(input)?;
    queue_softmax(call, input, &output)
}

/// The same, over its input.
pub fn softmax_in_place<T: Float>(stream: &Stream, values: MatrixMut<T>) -> Result<()> {
    queue_softmax(
        Call::capturable(stream, "softmax_in_place")?,
        values.as_matrix(),
        &values,
    )
}
