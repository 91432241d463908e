//! The GPU layer of an application, as a crate such as `context-graph-cuda` has one: its own error
//! type, one pool, a stream for each role, a green context, and behind plain slices the library's
//! three kernels and one of its own. Copy it as a start.
//!
//! Where there is no GPU, all but its own kernel runs on the CPU.

use cgrt::{
    Category, Context, ContextConfig, ErrorCode, Experts, Fusion, Grid, Hopfield, HopfieldOptions,
    Kernel, Partitions, Pool, PoolConfig, Similarity, StreamRole,
};
use std::fmt;

/// Failures, sorted by what the application can do about them.
#[derive(Debug)]
pub enum GpuError {
    /// Free something, or send a smaller batch, and try again.
    OutOfMemory(cgrt::Error),
    /// The caller's mistake.
    BadInput(cgrt::Error),
    /// Only a new process can use the GPU.
    DeviceLost(cgrt::Error),
    /// It needs a GPU, or a newer one.
    Unsupported(cgrt::Error),
    /// Anything else.
    Other(cgrt::Error),
}

impl From<cgrt::Error> for GpuError {
    fn from(error: cgrt::Error) -> Self {
        match error.category() {
            _ if error.is_fatal() => Self::DeviceLost(error),
            _ if error.code() == ErrorCode::Unsupported => Self::Unsupported(error),
            Category::Memory => Self::OutOfMemory(error),
            Category::InvalidArgument => Self::BadInput(error),
            _ => Self::Other(error),
        }
    }
}

impl fmt::Display for GpuError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        use GpuError::*;
        let (OutOfMemory(error) | BadInput(error) | DeviceLost(error) | Unsupported(error)
        | Other(error)) = self;
        error.fmt(formatter)
    }
}

impl std::error::Error for GpuError {}

/// The result of every call of the layer.
pub type GpuResult<T> = Result<T, GpuError>;

/// One for the whole application. Any threads may share it.
pub struct Gpu {
    context: Context,
    pool: Pool,
}

impl Gpu {
    /// The pool holds `memory_limit` bytes at most.
    pub fn open(memory_limit: u64) -> GpuResult<Self> {
        // A green context is a set of SMs that only its own streams use. Queries get a quarter of
        // the card, so that embedding a large batch cannot delay them.
        let split = ContextConfig::default()
            .partitions(Partitions::Fractions(vec![0.25, 0.75]))
            .role_partitions(vec![
                (StreamRole::Similarity, 0),
                (StreamRole::Hopfield, 0),
                (StreamRole::Embedding, 1),
            ]);
        let context = Context::with_config(&split).or_else(|reason| {
            eprintln!("Every role shares the whole device: {reason}");
            Context::new()
        })?;
        let limits = PoolConfig::default().initial_size(0).max_size(memory_limit);
        let pool = Pool::with_config(&context, &limits)?;
        Ok(Self { context, pool })
    }

    /// Uploads on a stream of its own. A kernel on another stream waits for just this slice.
    fn upload(&self, values: &[f32]) -> cgrt::Result<cgrt::DeviceSlice<f32>> {
        let stream = self.context.stream(StreamRole::TransferH2D)?;
        self.pool.upload(&stream, values)
    }

    fn download(&self, slice: &cgrt::DeviceSlice<f32>) -> GpuResult<Vec<f32>> {
        let stream = self.context.stream(StreamRole::TransferD2H)?;
        Ok(stream.to_vec(slice)?)
    }

    /// The cosine of each query with each row of the corpus.
    pub fn cosines(&self, queries: &[f32], corpus: &[f32], dim: usize) -> GpuResult<Vec<f32>> {
        let stream = self.context.stream(StreamRole::Similarity)?;
        let (queries, corpus) = (self.upload(queries)?, self.upload(corpus)?);
        let (queries, corpus) = (queries.matrix(dim)?, corpus.matrix(dim)?);
        let (query_count, row_count) = (queries.shape().0, corpus.shape().0);
        let mut scores = self.pool.zeros(&stream, query_count * row_count)?;
        let output = scores.matrix_mut(row_count)?;
        Similarity::compute(&stream, queries, corpus, output, Default::default())?;
        self.download(&scores)
    }

    /// The blend of patterns that each cue recalls. A higher `beta` picks out the nearest.
    pub fn recall(
        &self,
        cues: &[f32],
        patterns: &[f32],
        dim: usize,
        beta: f64,
    ) -> GpuResult<Vec<f32>> {
        let stream = self.context.stream(StreamRole::Hopfield)?;
        let (cues, patterns) = (self.upload(cues)?, self.upload(patterns)?);
        let mut recalled = self.pool.zeros(&stream, cues.len())?;
        let (cues, patterns) = (cues.matrix(dim)?, patterns.matrix(dim)?);
        let options = HopfieldOptions::default().beta(beta);
        Hopfield::compute(&stream, cues, patterns, recalled.matrix_mut(dim)?, options)?;
        self.download(&recalled)
    }

    /// Prepares a model's weights once, for many calls of [`Fuser::fuse`].
    pub fn fuser(
        &self,
        expert_dims: &[usize],
        gates: &[f32],
        weights: &[f32],
        output_dim: usize,
    ) -> GpuResult<Fuser<'_>> {
        let stream = self.context.stream(StreamRole::Embedding)?;
        let (gates, weights) = (self.upload(gates)?, self.upload(weights)?);
        let (gates, weights) = (gates.matrix(output_dim)?, weights.matrix(output_dim)?);
        Ok(Fuser {
            gpu: self,
            fusion: Fusion::new(&stream, Experts::new(expert_dims), gates, weights)?,
            input_dim: expert_dims.iter().sum(),
            output_dim,
        })
    }

    /// Loads the application's own kernel once, for many calls of [`Decay::apply`].
    pub fn decay(&self, half_life: f32) -> GpuResult<Decay<'_>> {
        Ok(Decay {
            gpu: self,
            kernel: Kernel::load(&self.context, include_str!("decay.ptx"), "decay")?,
            half_life,
        })
    }
}

/// Makes old memories score less.
pub struct Decay<'a> {
    gpu: &'a Gpu,
    kernel: Kernel,
    half_life: f32,
}

impl Decay<'_> {
    /// Halves each memory's score for every half-life of its age.
    pub fn apply(&self, scores_and_ages: &[(f32, f32)]) -> GpuResult<Vec<f32>> {
        let stream = self.gpu.context.stream(StreamRole::Similarity)?;
        let (scores, ages): (Vec<_>, Vec<_>) = scores_and_ages.iter().copied().unzip();
        let (scores, ages) = (self.gpu.upload(&scores)?, self.gpu.upload(&ages)?);
        let count = scores.len();
        let mut decayed = self.gpu.pool.zeros(&stream, count)?;
        let arguments = (&scores, &ages, &mut decayed, self.half_life, count);
        // SAFETY: these are the kernel's types, and each slice has `count` values.
        unsafe {
            self.kernel
                .launch(&stream, Grid::covering(count, 256), arguments)?
        };
        self.gpu.download(&decayed)
    }
}

/// Turns several experts' embeddings of one text into one vector.
pub struct Fuser<'a> {
    gpu: &'a Gpu,
    fusion: Fusion,
    input_dim: usize,
    output_dim: usize,
}

impl Fuser<'_> {
    /// Each row of `embeddings` has the experts' values side by side.
    pub fn fuse(&self, embeddings: &[f32]) -> GpuResult<Vec<f32>> {
        let stream = self.gpu.context.stream(StreamRole::Embedding)?;
        let input = self.gpu.upload(embeddings)?;
        let input = input.matrix(self.input_dim)?;
        let length = input.shape().0 * self.output_dim;
        let mut fused = self.gpu.pool.zeros(&stream, length)?;
        let output = fused.matrix_mut(self.output_dim)?;
        self.fusion.run(&stream, input, output)?;
        self.gpu.download(&fused)
    }
}

fn assert_close(got: &[f32], want: &[f32]) {
    let is_close = got.iter().zip(want).all(|(a, b)| (a - b).abs() <= 1e-5);
    assert!(got.len() == want.len() && is_close, "{got:?}");
}

fn main() -> GpuResult<()> {
    let gpu = Gpu::open(64 << 20)?;
    println!("Running on {}", gpu.context.device_info()?.name);
    for role in [StreamRole::Similarity, StreamRole::Embedding] {
        let sm_count = gpu.context.stream(role)?.sm_count()?;
        println!("{role} has {sm_count} SMs or worker threads");
    }

    let axes = [1.0, 0.0, 0.0, 1.0];
    assert_close(&gpu.cosines(&[3.0, 4.0], &axes, 2)?, &[0.6, 0.8]);
    assert_close(&gpu.recall(&[0.9, 0.2], &axes, 2, 50.0)?, &[1.0, 0.0]);
    let fuser = gpu.fuser(&[1, 1], &[0.0; 4], &axes, 2)?;
    assert_close(&fuser.fuse(&[2.0, 6.0])?, &[1.0, 3.0]);
    match gpu.decay(10.0) {
        Err(GpuError::Unsupported(reason)) => println!("Scores do not decay: {reason}"),
        decay => assert_close(&decay?.apply(&[(0.8, 0.0), (0.8, 20.0)])?, &[0.8, 0.2]),
    }

    let ragged = gpu.cosines(&[1.0; 3], &axes, 2);
    assert!(matches!(ragged, Err(GpuError::BadInput(_))));
    // These scores would take 256 MiB. The pool refuses them, and goes on working.
    let too_large = gpu.cosines(&[1.0; 8192], &[1.0; 8192], 1);
    assert!(matches!(too_large, Err(GpuError::OutOfMemory(_))));
    assert_close(&gpu.cosines(&[2.0], &[5.0], 1)?, &[1.0]);
    println!("Every kernel that ran gave the right values.");
    Ok(())
}
