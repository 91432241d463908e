//! Modern Hopfield retrieval.

use crate::call::Call;
use crate::error::check;
use crate::handle::{defaults, Handle};
use crate::{Context, Matrix, MatrixMut, Result, Stream};
use cgrt_sys::*;
use std::ffi::c_void;

settings! {
    /// What a Hopfield call may also take.
    #[derive(Debug)]
    HopfieldOptions<'a> {
        /// The inverse temperature: 1. There is no 1/sqrt(d).
        beta: f64 = 1.0,
        /// Updates to apply, each to the result of the one before: 1.
        steps: usize = 1,
    } optional {
        /// Gets the last step's weights: queries by patterns.
        attention: MatrixMut<'a, f32>,
        /// Gets the energy of the state that enters each step: queries by steps.
        energies: MatrixMut<'a, f32>,
    }
}

/// Prepared patterns: `attention = softmax(beta Q Pᵀ)`, and `output = attention P`.
#[derive(Debug)]
pub struct Hopfield {
    handle: Handle<cgrt_hopfield>,
    shape: (usize, usize),
    _context: Context,
}

/// A checked call's arguments, claimed for its stream.
struct Retrieval {
    desc: cgrt_hopfield_desc,
    queries: *const c_void,
    output: *mut c_void,
    attention: *mut c_void,
    energies: *mut f32,
}

fn describe_patterns((count, dim): (usize, usize)) -> cgrt_hopfield_desc {
    cgrt_hopfield_desc {
        pattern_count: count as u64,
        dim: dim as u64,
        ..defaults()
    }
}

fn prepare(
    call: &mut Call,
    pattern_shape: (usize, usize),
    queries: Matrix<f32>,
    output: &MatrixMut<f32>,
    options: &HopfieldOptions,
) -> Result<Retrieval> {
    let ((count, _), (patterns, dim)) = (queries.shape(), pattern_shape);
    call.require_shape("queries", queries, (count, dim))?;
    call.require_shape("output", output.as_matrix(), (count, dim))?;
    let mut desc = cgrt_hopfield_desc {
        query_count: count as u64,
        query_ld: queries.ld(),
        output_ld: output.as_matrix().ld(),
        steps: options.steps as u64,
        beta: options.beta,
        ..describe_patterns(pattern_shape)
    };
    if let Some(attention) = options.attention.as_ref().map(MatrixMut::as_matrix) {
        call.require_shape("attention", attention, (count, patterns))?;
        desc.attention_ld = attention.ld();
    }
    if let Some(energies) = options.energies.as_ref().map(MatrixMut::as_matrix) {
        call.require_packed("energies", energies, count.saturating_mul(options.steps))?;
    }
    Ok(Retrieval {
        desc,
        queries: call.read(queries)?,
        output: call.write(output)?,
        attention: call.write_if_given(&options.attention)?,
        energies: call.write_if_given(&options.energies)?.cast(),
    })
}

impl Hopfield {
    /// Queues a retrieval for each query, with no handle.
    pub fn compute(
        stream: &Stream,
        queries: Matrix<f32>,
        patterns: Matrix<f32>,
        output: MatrixMut<f32>,
        options: HopfieldOptions,
    ) -> Result<()> {
        let mut call = Call::capturable(stream, "Hopfield::compute")?;
        let mut job = prepare(&mut call, patterns.shape(), queries, &output, &options)?;
        job.desc.pattern_ld = patterns.ld();
        let patterns = call.read(patterns)?;
        // SAFETY: the arrays have the shapes described, and are claimed for the stream.
        check(unsafe {
            cgrt_hopfield_compute(
                call.stream(),
                &job.desc,
                job.queries,
                patterns,
                job.output,
                job.attention,
                job.energies,
            )
        })
    }

    /// Copies the patterns, and waits for that.
    pub fn new(stream: &Stream, patterns: Matrix<f32>) -> Result<Self> {
        let mut call = Call::uncaptured(stream, "Hopfield::new")?;
        let shape = patterns.shape();
        let desc = cgrt_hopfield_desc {
            pattern_ld: patterns.ld(),
            ..describe_patterns(shape)
        };
        let patterns = call.read(patterns)?;
        // SAFETY: the array has the shape described, and is claimed for the stream.
        Handle::create(|made| unsafe { cgrt_hopfield_create(call.stream(), &desc, patterns, made) })
            .map(|handle| Self {
                handle,
                shape,
                _context: stream.context().clone(),
            })
    }

    /// Queues a retrieval for each query.
    pub fn run(
        &self,
        stream: &Stream,
        queries: Matrix<f32>,
        output: MatrixMut<f32>,
        options: HopfieldOptions,
    ) -> Result<()> {
        let mut call = Call::capturable(stream, "Hopfield::run")?;
        let job = prepare(&mut call, self.shape, queries, &output, &options)?;
        // SAFETY: the arrays have the shapes described, and are claimed for the stream.
        check(unsafe {
            cgrt_hopfield_run(
                self.handle.raw(),
                call.stream(),
                &job.desc,
                job.queries,
                job.output,
                job.attention,
                job.energies,
            )
        })
    }
}
