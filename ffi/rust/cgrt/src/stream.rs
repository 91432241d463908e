//! Streams, and their native handles.

use crate::background::clean_up_later;
use crate::call::Call;
use crate::callback::{must_not_free, run_lone_callback};
use crate::error::check;
use crate::handle::{fetch, Handle};
use crate::{Context, Event, Result};
use cgrt_sys::*;
use std::any::Any;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

c_enum! {
    /// What a stream is for, which sets its priority.
    StreamRole {
        /// High priority.
        Embedding = CGRT_ROLE_EMBEDDING,
        /// High priority.
        Hopfield = CGRT_ROLE_HOPFIELD,
        /// High priority.
        Similarity = CGRT_ROLE_SIMILARITY,
        /// Normal priority.
        TransferH2D = CGRT_ROLE_TRANSFER_H2D,
        /// Normal priority.
        TransferD2H = CGRT_ROLE_TRANSFER_D2H,
        /// Normal priority.
        Graph = CGRT_ROLE_GRAPH,
        /// Normal priority.
        CuDnn = CGRT_ROLE_CUDNN,
        /// Low priority.
        General = CGRT_ROLE_GENERAL,
    }
}
display_by!(StreamRole, cgrt_role_get_name);

impl StreamRole {
    /// Every role.
    pub const ALL: [Self; CGRT_ROLE_COUNT as usize] = [
        Self::Embedding,
        Self::Hopfield,
        Self::Similarity,
        Self::TransferH2D,
        Self::TransferD2H,
        Self::Graph,
        Self::CuDnn,
        Self::General,
    ];

    /// -1 (high), 0 or 1 (low), whatever numbers the device uses for them.
    pub fn priority(self) -> i32 {
        // SAFETY: any role will do.
        unsafe { cgrt_role_get_priority(self as u32) }
    }
}

#[derive(Debug)]
struct Shared {
    handle: Arc<Handle<cgrt_stream>>,
    context: Context,
    /// Whose priority and partition it has. A borrowed stream counts as Similarity.
    role: StreamRole,
    /// After the handle, which must go first.
    _native_owner: NativeOwner,
}

#[derive(Debug)]
struct NativeOwner(Option<Box<dyn Any + Send + Sync>>);

impl Drop for NativeOwner {
    fn drop(&mut self) {
        // In a callback the handle goes later, so this follows it.
        if self.0.is_some() && must_not_free() {
            let owner = self.0.take();
            clean_up_later(move || drop(owner));
        }
    }
}

/// An in-order queue of work. Clones share it.
#[derive(Clone, Debug)]
pub struct Stream(Arc<Shared>);

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.as_raw() == other.as_raw()
    }
}

impl Eq for Stream {}

impl Context {
    /// The context's stream for a role.
    pub fn stream(&self, role: StreamRole) -> Result<Stream> {
        // SAFETY: the context is live.
        let handle =
            Handle::create(|made| unsafe { cgrt_stream_get(self.as_raw(), role as u32, made) })?;
        Ok(Stream::new(self, handle, role, None))
    }

    /// A new stream with a role's priority and partition, for work that should overlap the role's.
    pub fn create_stream(&self, role: StreamRole) -> Result<Stream> {
        // SAFETY: the context is live.
        let handle =
            Handle::create(|made| unsafe { cgrt_stream_create(self.as_raw(), role as u32, made) })?;
        Ok(Stream::new(self, handle, role, None))
    }

    /// Wraps a `cudaStream_t` or `CUstream` of the same GPU; null is the legacy default stream.
    ///
    /// Slices that were used on the stream keep it, so `owner`, such as cudarc's `Arc<CudaStream>`,
    /// is dropped only when the last of them has gone.
    ///
    /// # Safety
    /// `native` must be valid while `owner` lives, and must not be the per-thread stream. Only
    /// [`Graph::capture`](crate::Graph::capture) may capture it while this crate uses it.
    pub unsafe fn borrow_stream(
        &self,
        native: *mut c_void,
        owner: impl Any + Send + Sync,
    ) -> Result<Stream> {
        // SAFETY: as the caller promises.
        let handle =
            Handle::create(|made| unsafe { cgrt_stream_borrow(self.as_raw(), native, made) })?;
        Ok(Stream::new(
            self,
            handle,
            StreamRole::Similarity,
            Some(Box::new(owner)),
        ))
    }
}

type Callback = Box<dyn FnOnce() + Send>;

unsafe extern "C" fn call_back(data: *mut c_void) {
    // SAFETY: `queue_callback` boxed it, and the library calls this once.
    run_lone_callback(unsafe { Box::from_raw(data.cast::<Callback>()) });
}

impl Stream {
    pub(crate) fn new(
        context: &Context,
        handle: impl Into<Arc<Handle<cgrt_stream>>>,
        role: StreamRole,
        owner: Option<Box<dyn Any + Send + Sync>>,
    ) -> Self {
        Self(Arc::new(Shared {
            handle: handle.into(),
            context: context.clone(),
            role,
            _native_owner: NativeOwner(owner),
        }))
    }

    pub(crate) fn handle(&self) -> &Arc<Handle<cgrt_stream>> {
        &self.0.handle
    }

    pub(crate) fn role(&self) -> StreamRole {
        self.0.role
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The C handle, for [`sys`](crate::sys).
    pub fn as_raw(&self) -> *mut cgrt_stream {
        self.0.handle.raw()
    }

    /// The `cudaStream_t`, which is also a `CUstream`; an opaque value on the CPU.
    pub fn native(&self) -> *mut c_void {
        // SAFETY: the handle is live.
        unsafe { cgrt_stream_get_native(self.as_raw()) }
    }

    /// A `cublasHandle_t` bound to the stream, for one thread at a time. Do not destroy it.
    pub fn cublas(&self) -> Result<*mut c_void> {
        let mut handle = null_mut();
        // SAFETY: the handle is live.
        check(unsafe { cgrt_stream_get_cublas(self.as_raw(), &mut handle) }).map(|()| handle)
    }

    /// Likewise, a `cudnnHandle_t`.
    pub fn cudnn(&self) -> Result<*mut c_void> {
        let mut handle = null_mut();
        // SAFETY: the handle is live.
        check(unsafe { cgrt_stream_get_cudnn(self.as_raw(), &mut handle) }).map(|()| handle)
    }

    /// In the device's own numbers, where lower runs first.
    pub fn priority(&self) -> Result<i32> {
        // SAFETY: the handle is live.
        fetch(|priority| unsafe { cgrt_stream_get_priority(self.as_raw(), priority) })
    }

    /// The SMs or worker threads that a kernel gets now, by partition and power state.
    pub fn sm_count(&self) -> Result<u64> {
        // SAFETY: the handle is live.
        fetch(|count| unsafe { cgrt_stream_get_sm_count(self.as_raw(), count) })
    }

    /// Makes later work wait for what `other` holds now. Slices need no such call.
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        let _call = Call::capturable(self, "Stream::wait_stream")?;
        self.wait_stream_in_call(other)
    }

    /// Makes later work wait for the event's latest record, if there is one.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        let _call = Call::capturable(self, "Stream::wait_event")?;
        self.wait_event_in_call(event)
    }

    /// Blocks until all queued work has finished.
    pub fn synchronize(&self) -> Result<()> {
        let _call = Call::uncaptured(self, "Stream::synchronize")?;
        self.synchronize_in_call()
    }

    /// Whether all queued work has finished.
    pub fn is_done(&self) -> Result<bool> {
        let call = Call::uncaptured(self, "Stream::is_done")?;
        // SAFETY: the handle is live.
        fetch(|done| unsafe { cgrt_stream_query(call.stream(), done) })
    }

    /// Runs `callback` once the work queued so far has ended; later work waits until it returns.
    ///
    /// In it, this crate's calls that queue work or wait give an error, and a handle that it drops
    /// is destroyed a moment later, on another thread. A panic ends only the callback.
    pub fn add_callback(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        // On a thread of its own, since CUDA may not be called from the one that it lends.
        let run_apart = || {
            let thread = std::thread::spawn(|| run_lone_callback(callback));
            thread.join().expect("it catches panics");
        };
        self.queue_callback("Stream::add_callback", Box::new(run_apart))
    }

    pub(crate) fn queue_callback(&self, name: &'static str, callback: Callback) -> Result<()> {
        let call = Call::uncaptured(self, name)?;
        let data = Box::into_raw(Box::new(callback));
        // SAFETY: outside a capture the callback runs once, and then frees `data`.
        let result =
            check(unsafe { cgrt_stream_add_callback(call.stream(), Some(call_back), data.cast()) });
        drop(call);
        if result.is_err() {
            // SAFETY: it was not queued.
            drop(unsafe { Box::from_raw(data) });
        }
        result
    }

    pub(crate) fn wait_stream_in_call(&self, other: &Stream) -> Result<()> {
        // SAFETY: the handles are live.
        check(unsafe { cgrt_stream_wait_stream(self.as_raw(), other.as_raw()) })
    }

    pub(crate) fn wait_event_in_call(&self, event: &Event) -> Result<()> {
        // SAFETY: the handles are live.
        check(unsafe { cgrt_stream_wait_event(self.as_raw(), event.as_raw()) })
    }

    pub(crate) fn synchronize_in_call(&self) -> Result<()> {
        // SAFETY: the handle is live.
        check(unsafe { cgrt_stream_synchronize(self.as_raw()) })
    }
}
