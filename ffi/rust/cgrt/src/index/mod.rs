//! The index: its handle, and which stream each call runs on.

mod attribute;
mod callbacks;
mod condition;
mod file;
mod file_lock;
mod filter;
mod hit_lists;
mod hits;
mod knn;
mod layout;
mod query;
mod read;
mod retrieval;
mod schema;
mod search;
mod tasks;
mod vectors;
mod write;

pub use attribute::{AttributeType, Number};
pub use condition::{Condition, Filter};
pub use file::{LoadOptions, SaveOptions};
pub use file_lock::FileLock;
pub use filter::{IdSet, Ids};
pub use hit_lists::HitLists;
pub use hits::{merge_hits, Hit, Neighbours};
pub use knn::knn;
pub use query::Query;
pub use read::{IndexUsage, Terms, Tokens};
pub use retrieval::{SearchProfile, SpaceScores};
pub use schema::{Placement, Schema, Space};
pub use vectors::Vectors;
pub use write::{Transaction, WriteMode};

use crate::call::Call;
use crate::callback::refuse_in_lone_callback;
use crate::handle::Handle;
use crate::tracker::{Owner, Tracker};
use crate::{Context, Dtype, Error, Result, Stream, StreamRole};
use cgrt_sys::*;
use layout::{Layout, Layouts};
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
        /// 1 more than the largest id that it ever held, or 0. Number new rows from here.
        next_id: u64,
    }
}

/// Rows that stay on the device, by id, with exact top-k search.
///
/// Any threads may share one, or have clones of it, and [`write`](Self::write) while others search.
/// Each call sees a write wholly or not at all, and a write that fails changes nothing.
#[derive(Clone, Debug)]
pub struct Index {
    shared: Arc<Shared>,
    /// Knows the launches of graphs that search it, which later writes and the last drop follow.
    tracker: Arc<Tracker>,
    stream: Stream,
    /// The caller chose the stream, so every call follows the work on it.
    keeps_to_stream: bool,
}

#[derive(Debug)]
struct Shared {
    handle: Handle<cgrt_index>,
    layouts: Layouts,
}

impl Owner for Arc<Shared> {
    fn frees_in_order(&self) -> bool {
        false
    }
}

impl Index {
    /// An empty index with one space of fp32 rows.
    pub fn new(context: &Context, dim: usize, metric: Metric) -> Result<Self> {
        let space = Space::new("", dim).metric(metric);
        Self::with_schema(context, &Schema::default().space(space))
    }

    /// An empty index with named spaces and attributes.
    pub fn with_schema(context: &Context, schema: &Schema) -> Result<Self> {
        Self::own(context, schema.create_index(context)?)
    }

    fn own(context: &Context, handle: Handle<cgrt_index>) -> Result<Self> {
        let layouts = Layouts::of(&handle)?;
        let stream = context.stream(StreamRole::Similarity)?;
        Ok(Self::around(Shared { handle, layouts }, stream, false))
    }

    fn around(shared: Shared, stream: Stream, keeps_to_stream: bool) -> Self {
        let shared = Arc::new(shared);
        Self {
            tracker: Tracker::new(stream.context(), shared.clone()),
            shared,
            stream,
            keeps_to_stream,
        }
    }

    /// The index as it is now, for several calls that must see one moment. It costs no copy.
    ///
    /// Every call that reads takes it, and writes fail. It keeps the rows that are removed or
    /// replaced later, until it is dropped.
    pub fn snapshot(&self) -> Result<Self> {
        refuse_in_lone_callback("Index::snapshot")?;
        // SAFETY: the handle is live.
        let handle = Handle::create(|made| unsafe { cgrt_index_snapshot(self.as_raw(), made) })?;
        let layouts = self.shared.layouts.for_snapshot();
        Ok(Self::around(
            Shared { handle, layouts },
            self.stream.clone(),
            self.keeps_to_stream,
        ))
    }

    /// A handle of the same index whose searches run on `stream`. Its other calls follow the work
    /// on `stream`, with the priority and partition of its role.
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
    /// overlap. A call that takes device memory first waits for this one.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// For the calls that take vectors, but no name of a space.
    fn only_dense_space(&self, name: &str) -> Result<&Space> {
        match self.layout().find(name, "") {
            Ok(found) if found.space.is_dense() => Ok(found.space),
            _ => {
                let cause = "this call is for an index of one dense space; \
                             use write(), query() or get_vectors(), which name theirs";
                Err(Error::invalid(name, cause))
            }
        }
    }

    /// Begins a call that returns only when its work is done. However long that takes, it holds up
    /// no stream of the caller's, and no capture.
    fn blocking_call(&self, name: &'static str) -> Result<Call<'_>> {
        let mut call = Call::beside(&self.stream, name)?;
        if self.keeps_to_stream {
            call.follow_queued_work()?;
        }
        Ok(call)
    }

    /// The same for a search, which runs on the caller's stream if there is one.
    fn search_call(&self, name: &'static str) -> Result<Call<'_>> {
        if self.keeps_to_stream {
            Call::uncaptured(&self.stream, name)
        } else {
            self.blocking_call(name)
        }
    }

    fn layout(&self) -> &Layout {
        self.shared.layouts.current(&self.shared.handle)
    }

    /// The C handle, for [`sys`](crate::sys).
    pub fn as_raw(&self) -> *mut cgrt_index {
        self.shared.handle.raw()
    }

    /// Its spaces and attributes, as they are now. Any that are added later come after these.
    pub fn schema(&self) -> &Schema {
        self.layout().schema()
    }

    /// Values in each row; with several spaces, in the first.
    pub fn dim(&self) -> usize {
        self.schema().spaces[0].dim
    }
}
