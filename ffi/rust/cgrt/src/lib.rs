//! Exact vector search, and similarity, Hopfield and fusion kernels, on a GPU or else on the CPU.
//!
//! ```
//! use cgrt::{Context, Index, Metric};
//!
//! let gpu = Context::new()?;
//! let index = Index::new(&gpu, 2, Metric::Cosine)?;
//! index.add(&[10, 20, 30], &[1.0, 0.0, 0.0, 1.0, 1.0, 1.0])?;
//! assert_eq!(index.search(&[2.0, 3.0], 1)?[0].id, 30);
//! # Ok::<(), cgrt::Error>(())
//! ```
//!
//! Kernels run on a [`Stream`], on [`Matrix`] views of the [`DeviceSlice`]s that a [`Pool`] gives.
//! A slice remembers which streams use it, so other streams and the host wait for just that work,
//! and dropping it frees it in stream order. Every handle is `Send` and `Sync`, and keeps its
//! context alive.

#![warn(missing_docs, unsafe_op_in_unsafe_fn)]
#![warn(clippy::undocumented_unsafe_blocks)]

#[macro_use]
mod macros;

mod background;
mod buffer;
mod call;
mod callback;
mod completion;
mod context;
mod device;
mod element;
mod error;
mod event;
mod file_writer;
mod fusion;
mod gate;
mod graph;
mod handle;
mod hopfield;
mod index;
mod kernel;
pub mod log;
mod matrix;
mod memory;
mod pool;
mod power;
mod pressure;
mod primitives;
pub mod rdma;
mod recording;
mod ring;
mod similarity;
mod slice;
mod spare;
mod stream;
mod tracker;

pub use buffer::{Buffer, BufferConfig, BufferId, BufferInfo, BufferToken};
pub use cgrt_sys as sys;
pub use completion::{StreamFuture, Task};
pub use context::{Backend, Context, ContextConfig, Fallback, KernelPath, Partitions};
pub use device::{Device, DeviceInfo, Vendor};
pub use element::{Dtype, Element, Float};
pub use error::{Category, Domain, Error, ErrorCode, Result};
pub use event::Event;
pub use file_writer::FileWriter;
pub use fusion::{Experts, Fusion};
pub use graph::Graph;
pub use hopfield::{Hopfield, HopfieldOptions};
pub use index::*;
pub use kernel::{Arguments, Grid, Kernel};
pub use matrix::{Matrix, MatrixMut};
pub use memory::{MemoryInfo, MemoryKind};
pub use pool::{BlockInfo, BlockState, Pool, PoolConfig, PoolMode, PoolStats, PoolStrategy};
pub use power::{PowerConfig, PowerMetrics, PowerState, RunningKernel};
pub use pressure::MemoryUsage;
pub use primitives::{gemm, softmax, softmax_in_place, GemmOptions};
pub use ring::{Completion, DirectPath, Ring, RingFile, Route};
pub use similarity::{Similarity, SimilarityOptions};
pub use slice::{DeviceSlice, HostMut, HostRef};
pub use stream::{Stream, StreamRole};

/// The version of the library in use, such as "0.3.0".
pub fn version() -> &'static str {
    // SAFETY: the string is static.
    unsafe { handle::text(sys::cgrt_version()) }
}

#[cfg(doctest)]
#[doc = include_str!("../../../../README.md")]
#[doc = include_str!("../../../../docs/own-kernels.md")]
#[doc = include_str!("../../../../docs/rust.md")]
#[doc = include_str!("../../../../docs/rust-memory.md")]
struct Manual;
