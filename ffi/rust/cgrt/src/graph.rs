//! Graphs, and the record of what a capture uses.

use crate::call::{is_inside_a_call, Call};
use crate::error::check;
use crate::handle::Handle;
use crate::tracker::{Access, Lanes, Tracker};
use crate::{Context, Error, Result, Stream, StreamRole};
use cgrt_sys::*;
use std::cell::RefCell;
use std::panic::{catch_unwind, resume_unwind, AssertUnwindSafe};
use std::sync::{Arc, PoisonError};

const CAPTURE: &str = "Graph::capture";

struct Used {
    tracker: Arc<Tracker>,
    access: Access,
    /// Within the graph. Each launch is ordered against the tracker's own lanes.
    lanes: Lanes,
}

struct Recording {
    /// The first is where it began.
    streams: Vec<Stream>,
    used: Vec<Used>,
}

thread_local! {
    static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

fn with_recording<T>(action: impl FnOnce(&mut Recording) -> T) -> Option<T> {
    // A handle in another thread-local may be dropped after this one.
    RECORDING
        .try_with(|recording| recording.borrow_mut().as_mut().map(action))
        .ok()?
}

pub(crate) fn is_recording(context: &Context) -> bool {
    with_recording(|recording| recording.streams[0].context() == context) == Some(true)
}

pub(crate) fn records(stream: &Stream) -> bool {
    with_recording(|recording| recording.streams.contains(stream)) == Some(true)
}

pub(crate) fn record_use(tracker: &Arc<Tracker>, stream: &Stream, access: Access) -> Result<()> {
    let note = |Recording { used, .. }: &mut Recording| {
        let known = used
            .iter()
            .position(|used| Arc::ptr_eq(&used.tracker, tracker));
        let position = known.unwrap_or_else(|| {
            used.push(Used {
                tracker: tracker.clone(),
                access,
                lanes: Lanes::default(),
            });
            used.len() - 1
        });
        let used = &mut used[position];
        used.access = used.access.max(access);
        used.lanes.order(stream, access)
    };
    with_recording(note).expect("the call is being captured")
}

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
    /// returns. Calls that allocate, wait or take a host slice are refused.
    pub fn capture(stream: &Stream, calls: impl FnOnce() -> Result<()>) -> Result<Self> {
        if is_inside_a_call() || with_recording(|_| ()).is_some() {
            let cause = "this thread is capturing already, or is inside another call";
            return Err(Error::invalid(CAPTURE, cause));
        }
        let context = stream.context();
        let mut streams = vec![stream.clone()];
        for role in StreamRole::ALL {
            streams.extend(Some(context.stream(role)?).filter(|other| other != stream));
        }
        let others = &streams[1..];

        let gate = context
            .capture_gate()
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        // Memory that is dropped during the capture could not wait for these streams.
        streams.iter().try_for_each(Stream::synchronize_in_call)?;
        // SAFETY: the handle is live, and the gate keeps other threads' calls off the streams.
        check(unsafe { cgrt_graph_begin(stream.as_raw()) })?;
        let recording = Recording {
            streams: streams.clone(),
            used: Vec::new(),
        };
        RECORDING.with(|current| current.replace(Some(recording)));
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
        let recording = RECORDING.with(RefCell::take).expect("it was set above");
        drop(gate);

        outcome
            .unwrap_or_else(|panic| resume_unwind(panic))
            .and(joined)?;
        let used = recording
            .used
            .into_iter()
            .map(|used| (used.tracker, used.access));
        Ok(Self {
            handle: handle?,
            used: used.collect(),
            _context: context.clone(),
        })
    }

    /// Queues the recorded calls, on the slices as they are by then.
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
