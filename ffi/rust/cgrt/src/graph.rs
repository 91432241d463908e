//! Graphs.

use crate::call::Call;
use crate::error::check;
use crate::gate::refuse_nested_capture;
use crate::handle::Handle;
use crate::tracker::{Access, Tracker};
use crate::{recording, Context, Result, Stream, StreamRole};
use cgrt_sys::*;
use std::panic::{catch_unwind, resume_unwind, AssertUnwindSafe};
use std::sync::Arc;

/// Calls that one launch repeats. It keeps every slice, kernel and index that they use.
#[derive(Debug)]
pub struct Graph {
    handle: Handle<cgrt_graph>,
    used: Vec<(Arc<Tracker>, Access)>,
    _context: Context,
}

impl Graph {
    /// Records the calls that `calls` makes, on `stream` and the role streams, without running them.
    ///
    /// It first waits for those streams, and other threads' calls on the context wait until it
    /// returns; after five seconds they fail with [`WouldBlock`](crate::ErrorCode::WouldBlock).
    /// Calls that allocate, wait or take a host slice are refused.
    pub fn capture(stream: &Stream, calls: impl FnOnce() -> Result<()>) -> Result<Self> {
        let context = stream.context();
        refuse_nested_capture("Graph::capture")?;
        let mut streams = vec![stream.clone()];
        for role in StreamRole::ALL {
            streams.extend(Some(context.stream(role)?).filter(|other| other != stream));
        }
        let others = &streams[1..];

        // Long work is waited for while other threads can still call.
        streams.iter().try_for_each(Stream::synchronize)?;
        let gate = context.gate().close();
        // Memory that is dropped during the capture could not wait for these streams.
        streams.iter().try_for_each(Stream::synchronize_in_call)?;
        // SAFETY: the handle is live, and the gate keeps other threads' calls off the streams.
        check(unsafe { cgrt_graph_begin(stream.as_raw()) })?;
        recording::begin(streams.clone());
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            others
                .iter()
                .try_for_each(|other| other.wait_stream_in_call(stream))?;
            calls()
        }));
        let joined = others
            .iter()
            .try_for_each(|other| stream.wait_stream_in_call(other));
        // SAFETY: the handle is live.
        let handle = Handle::create(|made| unsafe { cgrt_graph_end(stream.as_raw(), made) });
        let used = recording::end();
        drop(gate);

        outcome
            .unwrap_or_else(|panic| resume_unwind(panic))
            .and(joined)?;
        Ok(Self {
            handle: handle?,
            used,
            _context: context.clone(),
        })
    }

    /// Queues the recorded calls, on the slices as they are by then.
    ///
    /// A search in it sees every write that has returned, and none that begins after this call.
    ///
    /// Fails with [`WouldBlock`](crate::ErrorCode::WouldBlock) while the host, or a call on another
    /// thread, has one of them in a way that conflicts.
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        let mut call = Call::uncaptured(stream, "Graph::launch")?;
        for (tracker, access) in &self.used {
            call.claim(tracker, *access)?;
        }
        // SAFETY: all that the graph uses is alive, and claimed for this stream.
        check(unsafe { cgrt_graph_launch(self.handle.raw(), call.stream()) })
    }
}
