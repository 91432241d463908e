//! The index: its handle, and which stream each call runs on.

mod callbacks;
mod file;
mod filter;
mod hits;
mod query;
mod read;
mod retrieval;
mod schema;
mod search;
mod vectors;
mod write;

pub use file::LoadOptions;
pub use filter::{Condition, IdSet, Ids};
pub use hits::{merge_hits, Hit, Neighbours};
pub use query::Query;
pub use read::{IndexUsage, Tokens};
pub use retrieval::SearchProfile;
pub use schema::{Placement, Schema, Space};
pub use search::SearchOptions;
pub use vectors::Vectors;
pub use write::{Transaction, WriteMode};

use crate::call::Call;
use crate::handle::{defaults, Handle};
use crate::tracker::{Owner, Tracker};
use crate::turns::Turns;
use crate::{Context, Dtype, Error, Result, Stream, StreamRole, Task};
use cgrt_sys::*;
use std::sync::Arc;

c_enum! {
    /// How a query and a row are compared.
    Metric {
        /// Higher is better. A zero vector scores 0.
        Cosine = CGRT_METRIC_COSINE,
        /// Higher is better.
        Dot = CGRT_METRIC_DOT,
        /// The squared distance; lower is better.
        L2 = CGRT_METRIC_L2,
    } else unknown
}

config! {
    /// How to make an [`Index`].
    IndexConfig {
        /// 1 to 65,536. It must be set.
        dim: usize = 0,
        /// Cosine by default.
        metric: Metric = Metric::Cosine,
        /// F32 by default. With F16, searches are exact for the rounded rows.
        storage: Dtype = Dtype::F32,
    }
}

report! {
    /// An index, or its file.
    IndexInfo from raw: cgrt_index_info {
        /// Rows.
        count: usize = raw.count as usize,
        /// Values in each; with several spaces, this and the next two describe the first.
        dim: usize = raw.dim as usize,
        /// Held on the device and the host; for a file, its size.
        bytes: u64,
        /// How rows are compared.
        metric: Metric = Metric::from_raw(raw.metric),
        /// How they are kept.
        storage: Dtype = Dtype::from_raw(raw.storage),
    }
}

/// Rows that stay on the device, by id, with exact top-k search.
///
/// Any threads may share one, or have clones of it, and one can [`write`](Self::write) while others
/// search. Each search sees a write wholly or not at all, and a write that fails changes nothing.
#[derive(Clone, Debug)]
pub struct Index {
    shared: Arc<Shared>,
    /// The library does not know of a graph's searches, so this waits for them.
    tracker: Arc<Tracker>,
    stream: Stream,
    /// The caller chose the stream, so even calls that block run on it.
    keeps_to_stream: bool,
}

#[derive(Debug)]
struct Shared {
    handle: Handle<cgrt_index>,
    schema: Schema,
    turns: Turns,
}

impl Owner for Arc<Shared> {
    fn frees_in_order(&self) -> bool {
        false
    }

    fn turns(&self) -> Option<&Turns> {
        Some(&self.turns)
    }
}

impl Index {
    /// An empty index with one space of fp32 rows.
    pub fn new(context: &Context, dim: usize, metric: Metric) -> Result<Self> {
        Self::with_config(context, &IndexConfig::default().dim(dim).metric(metric))
    }

    /// The same, as the config says.
    pub fn with_config(context: &Context, config: &IndexConfig) -> Result<Self> {
        let raw = cgrt_index_config {
            dim: config.dim as u64,
            metric: config.metric as u32,
            storage: config.storage as u32,
            ..defaults()
        };
        // SAFETY: the context is live.
        let handle =
            Handle::create(|made| unsafe { cgrt_index_create(context.as_raw(), &raw, made) })?;
        Self::own(context, handle)
    }

    /// An empty index with named spaces and attributes.
    pub fn with_schema(context: &Context, schema: &Schema) -> Result<Self> {
        Self::own(context, schema.create_index(context)?)
    }

    fn own(context: &Context, handle: Handle<cgrt_index>) -> Result<Self> {
        let shared = Arc::new(Shared {
            schema: Schema::of(&handle)?,
            handle,
            turns: Turns::default(),
        });
        Ok(Self {
            tracker: Tracker::new(context, shared.clone()),
            shared,
            stream: context.stream(StreamRole::Similarity)?,
            keeps_to_stream: false,
        })
    }

    /// A handle of the same index whose calls all run on `stream`.
    #[must_use]
    pub fn on_stream(&self, stream: &Stream) -> Self {
        Self {
            stream: stream.clone(),
            keeps_to_stream: true,
            ..self.clone()
        }
    }

    /// The stream that it queues searches on: Similarity, unless another was chosen.
    ///
    /// Unless one was, each call that blocks has a stream of that role to itself, so that threads
    /// overlap. A write, or a call that takes device memory, first waits for this one.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// For the calls that take vectors, but no name of a space.
    fn only_dense_space(&self, name: &str) -> Result<&Space> {
        match &self.schema().spaces[..] {
            [only] if !only.tokens => Ok(only),
            _ => {
                let cause = "this call is for an index of one dense space; \
                             use write(), query() or get_vectors(), which name theirs";
                Err(Error::invalid(name, cause))
            }
        }
    }

    /// Begins a call that returns only when its work is done.
    fn blocking_call(&self, name: &'static str) -> Result<Call<'_>> {
        if self.keeps_to_stream {
            Call::uncaptured(&self.stream, name)
        } else {
            Call::beside(&self.stream, name)
        }
    }

    /// Runs any blocking calls on one of this crate's threads, as a future for any executor.
    pub fn spawn<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&mut Index) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let mut index = self.clone();
        Task::spawn("Index::spawn", move || calls(&mut index))
    }

    /// The C handle, for [`sys`](crate::sys).
    pub fn as_raw(&self) -> *mut cgrt_index {
        self.shared.handle.raw()
    }

    /// Its spaces and attributes, which never change.
    pub fn schema(&self) -> &Schema {
        &self.shared.schema
    }

    /// Values in each row; with several spaces, in the first.
    pub fn dim(&self) -> usize {
        self.schema().spaces[0].dim
    }
}
