//! Gated fusion of several experts' embeddings.

use crate::call::Call;
use crate::error::check;
use crate::handle::{defaults, Handle};
use crate::tracker::{Access, Owner, Tracker};
use crate::{Matrix, MatrixMut, Result, Stream};
use cgrt_sys::*;
use std::sync::Arc;

/// The experts' sizes, and how their values lie. Padding is never read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Experts {
    dims: Vec<u64>,
    input_stride: Option<usize>,
    weight_stride: Option<usize>,
}

impl Experts {
    /// Packed: an input row has the sum of `dims` values, and the weights have that many rows.
    pub fn new(dims: &[usize]) -> Self {
        let dims = dims.iter().map(|&dim| dim as u64).collect();
        Self {
            dims,
            input_stride: None,
            weight_stride: None,
        }
    }

    /// Each expert's input starts `max_dim` values after the one before.
    #[must_use]
    pub fn padded_input(self, max_dim: usize) -> Self {
        Self {
            input_stride: Some(max_dim),
            ..self
        }
    }

    /// Each expert's weights start `rows` rows after the one before.
    #[must_use]
    pub fn padded_weights(self, rows: usize) -> Self {
        Self {
            weight_stride: Some(rows),
            ..self
        }
    }

    fn extent(&self, stride: Option<usize>) -> usize {
        let packed = || {
            self.dims
                .iter()
                .fold(0, |sum: usize, &dim| sum.saturating_add(dim as usize))
        };
        stride.map_or_else(packed, |stride| stride.saturating_mul(self.dims.len()))
    }

    /// The result points into `self`.
    fn describe(&self, output_dim: usize) -> cgrt_fusion_desc {
        cgrt_fusion_desc {
            expert_count: self.dims.len() as u64,
            expert_dims: self.dims.as_ptr(),
            output_dim: output_dim as u64,
            input_expert_stride: self.input_stride.map_or(CGRT_AUTO, |it| it as u64),
            weight_expert_stride: self.weight_stride.map_or(CGRT_AUTO, |it| it as u64),
            ..defaults()
        }
    }

    fn add_parameters(
        &self,
        call: &Call,
        desc: &mut cgrt_fusion_desc,
        gates: Option<Matrix<f32>>,
        weights: Option<Matrix<f32>>,
    ) -> Result<()> {
        let output_dim = desc.output_dim as usize;
        if let Some(gates) = gates {
            call.require_shape("gates", gates, (self.dims.len(), output_dim))?;
            desc.gate_ld = gates.ld();
        }
        if let Some(weights) = weights {
            call.require_shape(
                "weights",
                weights,
                (self.extent(self.weight_stride), output_dim),
            )?;
            desc.weight_ld = weights.ld();
        }
        Ok(())
    }

    fn add_batch(
        &self,
        call: &Call,
        desc: &mut cgrt_fusion_desc,
        input: Matrix<f32>,
        output: Matrix<f32>,
    ) -> Result<()> {
        let (batch, _) = input.shape();
        call.require_shape("input", input, (batch, self.extent(self.input_stride)))?;
        call.require_shape("output", output, (batch, desc.output_dim as usize))?;
        (desc.batch, desc.input_ld, desc.output_ld) = (batch as u64, input.ld(), output.ld());
        Ok(())
    }
}

/// Weights with their gates folded in: `output[b][o]` is the sum over experts `m` of
/// `softmax_m(gates[m][o]) * input[b][m] · weights[m][..][o]`.
#[derive(Debug)]
pub struct Fusion {
    handle: Arc<Handle<cgrt_fusion>>,
    /// Orders updates against runs on other streams.
    tracker: Arc<Tracker>,
    experts: Experts,
    output_dim: usize,
}

impl Owner for Arc<Handle<cgrt_fusion>> {}

impl Fusion {
    /// Queues a fusion with no handle, for weights that change every time.
    pub fn compute(
        stream: &Stream,
        experts: &Experts,
        input: Matrix<f32>,
        gates: Matrix<f32>,
        weights: Matrix<f32>,
        output: MatrixMut<f32>,
    ) -> Result<()> {
        let mut call = Call::capturable(stream, "Fusion::compute")?;
        let mut desc = experts.describe(weights.shape().1);
        experts.add_parameters(&call, &mut desc, Some(gates), Some(weights))?;
        experts.add_batch(&call, &mut desc, input, output.as_matrix())?;
        let (gates, weights) = (call.read(gates)?, call.read(weights)?);
        let (input, output) = (call.read(input)?, call.write(&output)?);
        // SAFETY: the arrays have the shapes described, and are claimed for the stream.
        check(unsafe { cgrt_fusion_compute(call.stream(), &desc, input, gates, weights, output) })
    }

    /// Copies and folds the gates, one row for each expert, and the weights; and waits for that.
    pub fn new(
        stream: &Stream,
        experts: Experts,
        gates: Matrix<f32>,
        weights: Matrix<f32>,
    ) -> Result<Self> {
        let mut call = Call::uncaptured(stream, "Fusion::new")?;
        let (_, output_dim) = weights.shape();
        let mut desc = experts.describe(output_dim);
        experts.add_parameters(&call, &mut desc, Some(gates), Some(weights))?;
        let (gates, weights) = (call.read(gates)?, call.read(weights)?);
        // SAFETY: the arrays have the shapes described, and are claimed for the stream.
        let handle = Arc::new(Handle::create(|made| unsafe {
            cgrt_fusion_create(call.stream(), &desc, gates, weights, made)
        })?);
        let tracker = Tracker::new(stream.context(), handle.clone());
        Ok(Self {
            handle,
            tracker,
            experts,
            output_dim,
        })
    }

    /// Queues a change of the gates, the weights or both.
    pub fn update(
        &mut self,
        stream: &Stream,
        gates: Option<Matrix<f32>>,
        weights: Option<Matrix<f32>>,
    ) -> Result<()> {
        let mut call = Call::capturable(stream, "Fusion::update")?;
        let mut desc = self.experts.describe(self.output_dim);
        self.experts
            .add_parameters(&call, &mut desc, gates, weights)?;
        call.claim(&self.tracker, Access::Write)?;
        let (gates, weights) = (call.read_if_given(gates)?, call.read_if_given(weights)?);
        // SAFETY: the arrays have the shapes described; they and the handle are claimed.
        check(unsafe {
            cgrt_fusion_update(self.handle.raw(), call.stream(), &desc, gates, weights)
        })
    }

    /// Queues the fusion of each input row.
    pub fn run(&self, stream: &Stream, input: Matrix<f32>, output: MatrixMut<f32>) -> Result<()> {
        let mut call = Call::capturable(stream, "Fusion::run")?;
        let mut desc = self.experts.describe(self.output_dim);
        self.experts
            .add_batch(&call, &mut desc, input, output.as_matrix())?;
        call.claim(&self.tracker, Access::Read)?;
        let (input, output) = (call.read(input)?, call.write(&output)?);
        // SAFETY: the arrays have the shapes described; they and the handle are claimed.
        check(unsafe { cgrt_fusion_run(self.handle.raw(), call.stream(), &desc, input, output) })
    }
}
