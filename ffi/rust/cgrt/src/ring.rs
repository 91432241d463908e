//! Queued I/O between buffers and files or peers.

use crate::element::filled;
use crate::error::check;
use crate::handle::{defaults, fetch, Handle};
use crate::rdma::Remote;
use crate::tracker::Access;
use crate::{Buffer, Context, Error, Result};
use cgrt_sys::*;
use std::io;
use std::mem::size_of;
use std::ops::Range;
use std::os::unix::io::{AsFd, AsRawFd};
use std::time::Duration;

/// An open file, for any rings. It has a descriptor of its own.
#[derive(Debug)]
pub struct RingFile(Handle<cgrt_file>);

impl RingFile {
    fn wrap(file: &impl AsFd, flags: cgrt_file_flags) -> Result<Self> {
        // SAFETY: the descriptor is open, and is duplicated.
        Handle::create(|made| unsafe { cgrt_file_wrap(file.as_fd().as_raw_fd(), flags, made) })
            .map(Self)
    }

    /// Through the page cache.
    pub fn new(file: &impl AsFd) -> Result<Self> {
        Self::wrap(file, 0)
    }

    /// With `O_DIRECT` wherever the file system and the alignment (4096 bytes) allow it.
    pub fn direct(file: &impl AsFd) -> Result<Self> {
        Self::wrap(file, CGRT_FILE_DIRECT)
    }
}

/// How a request's bytes travelled: all that applied to any of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// Through the page cache.
    pub page_cache: bool,
    /// With `O_DIRECT`.
    pub direct: bool,
    /// Through pinned blocks in this process.
    pub staged: bool,
    /// By UCX's own put or get.
    pub rdma: bool,
    /// By messages, which a thread of the peer copies to or from its region.
    pub peer_staged: bool,
    /// By cuFile, which stages the bytes itself unless the machine has [`DirectPath::Storage`].
    pub cufile: bool,
}

impl Route {
    pub(crate) fn from_raw(raw: cgrt_route) -> Self {
        let took = |way| raw & way != 0;
        Self {
            page_cache: took(CGRT_ROUTE_PAGE_CACHE),
            direct: took(CGRT_ROUTE_DIRECT),
            staged: took(CGRT_ROUTE_STAGED),
            rdma: took(CGRT_ROUTE_RDMA),
            peer_staged: took(CGRT_ROUTE_PEER_STAGED),
            cufile: took(CGRT_ROUTE_CUFILE),
        }
    }
}

c_enum! {
    /// A way to reach device memory with no copy through the host's.
    DirectPath {
        /// GPUDirect Storage, between a disk and the device. A file system may still refuse it.
        Storage = CGRT_DIRECT_STORAGE,
        /// GPUDirect RDMA, between a network card and the device.
        Rdma = CGRT_DIRECT_RDMA,
        /// Exporting a buffer as a dma-buf, for other drivers.
        DmaBuf = CGRT_DIRECT_DMABUF,
        /// Sharing a device buffer by descriptor, so that it outlives the process that made it.
        Sharing = CGRT_DIRECT_SHARING,
    }
}

impl Context {
    /// Succeeds if this machine has the path; otherwise the error says what it lacks.
    pub fn check_direct_path(&self, path: DirectPath) -> Result<()> {
        let _entry = self.gate().enter_uncaptured("Context::check_direct_path")?;
        // SAFETY: the handle is live.
        check(unsafe { cgrt_direct_path_check(self.as_raw(), path as u32) })
    }
}

/// A finished request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// As it was queued with.
    pub user_data: u64,
    /// Moved from the start of the range. Fewer than asked: the end of the file, or an error.
    pub bytes: u64,
    /// What stopped it. The rest of its destination is then unspecified.
    pub error: Option<io::Error>,
    /// How the bytes travelled.
    pub route: Route,
}

impl Completion {
    fn from_raw(raw: &cgrt_completion) -> Self {
        Self {
            user_data: raw.user_data,
            bytes: raw.bytes,
            error: (raw.error_number != 0).then(|| io::Error::from_raw_os_error(raw.error_number)),
            route: Route::from_raw(raw.route),
        }
    }
}

/// Requests that run side by side, in no order. Dropping it waits for those that were submitted,
/// and finishes the writes that were only queued.
///
/// Each request takes a range of a buffer's bytes, and an offset at the other end. Queueing one
/// first waits for the streams' work on the buffer; collect its completion before a stream uses
/// that range again. A full ring gives [`WouldBlock`](crate::ErrorCode::WouldBlock).
#[derive(Debug)]
pub struct Ring {
    handle: Handle<cgrt_ring>,
    entries: usize,
    _context: Context,
}

type Queue<T> = unsafe extern "C" fn(
    *mut cgrt_ring,
    *mut cgrt_buffer,
    u64,
    *mut T,
    u64,
    u64,
    u64,
) -> *mut cgrt_error;

/// One of the four kinds of request, and what it does to the buffer.
struct Operation<T>(&'static str, Queue<T>, Access);

impl Ring {
    /// It holds `entries` requests, from being queued until they are collected.
    pub fn new(context: &Context, entries: usize) -> Result<Self> {
        let config = cgrt_ring_config {
            entries: entries as u64,
            ..defaults()
        };
        // SAFETY: the context is live.
        let handle =
            Handle::create(|made| unsafe { cgrt_ring_create(context.as_raw(), &config, made) })?;
        Ok(Self {
            handle,
            entries,
            _context: context.clone(),
        })
    }

    fn queue<T>(
        &self,
        Operation(name, queue, access): Operation<T>,
        buffer: &Buffer,
        range: Range<u64>,
        (other, offset): (*mut T, u64),
        user_data: u64,
    ) -> Result<()> {
        let bytes = range.end.checked_sub(range.start);
        let bytes =
            bytes.ok_or_else(|| Error::invalid(name, format_args!("{range:?} is reversed")))?;
        buffer.tracker.wait(name, access)?;
        // SAFETY: the handles are live; the library checks the range, and keeps what it uses.
        check(unsafe {
            queue(
                self.handle.raw(),
                buffer.as_raw(),
                range.start,
                other,
                offset,
                bytes,
                user_data,
            )
        })
    }

    /// Queues a read from a file.
    pub fn read(
        &self,
        buffer: &Buffer,
        range: Range<u64>,
        file: &RingFile,
        offset: u64,
        user_data: u64,
    ) -> Result<()> {
        let read = Operation("Ring::read", cgrt_ring_read, Access::Write);
        self.queue(read, buffer, range, (file.0.raw(), offset), user_data)
    }

    /// Queues a write to a file.
    pub fn write(
        &self,
        buffer: &Buffer,
        range: Range<u64>,
        file: &RingFile,
        offset: u64,
        user_data: u64,
    ) -> Result<()> {
        let write = Operation("Ring::write", cgrt_ring_write, Access::Read);
        self.queue(write, buffer, range, (file.0.raw(), offset), user_data)
    }

    /// Queues a read from a peer's region.
    pub fn get(
        &self,
        buffer: &Buffer,
        range: Range<u64>,
        remote: &Remote,
        offset: u64,
        user_data: u64,
    ) -> Result<()> {
        let get = Operation("Ring::get", cgrt_ring_get, Access::Write);
        self.queue(get, buffer, range, (remote.raw(), offset), user_data)
    }

    /// Queues a write to a peer's region. It is complete when the bytes are in the peer's memory.
    pub fn put(
        &self,
        buffer: &Buffer,
        range: Range<u64>,
        remote: &Remote,
        offset: u64,
        user_data: u64,
    ) -> Result<()> {
        let put = Operation("Ring::put", cgrt_ring_put, Access::Read);
        self.queue(put, buffer, range, (remote.raw(), offset), user_data)
    }

    /// Starts everything that is queued, and does not wait.
    pub fn submit(&self) -> Result<()> {
        // SAFETY: the handle is live.
        check(unsafe { cgrt_ring_submit(self.handle.raw()) })
    }

    /// Collects completions, waiting until there are `min_count` or the time is up. It submits
    /// nothing, and may leave some for the next call.
    pub fn wait(&self, min_count: usize, timeout: Option<Duration>) -> Result<Vec<Completion>> {
        const USUAL_BATCH: usize = 256;
        let room = min_count.max(USUAL_BATCH).min(self.entries);
        let blank = cgrt_completion {
            user_data: 0,
            bytes: 0,
            error_number: 0,
            route: 0,
        };
        let mut done = filled("Ring::wait", room, 1, blank)?;
        let timeout = timeout
            .map_or(u128::MAX, |it| it.as_micros())
            .min(CGRT_NO_TIMEOUT.into()) as u64;
        let (stride, start) = (size_of::<cgrt_completion>() as u64, done.as_mut_ptr());
        // SAFETY: the handle is live, and there is room for that many.
        let count: u64 = fetch(|count| unsafe {
            cgrt_ring_wait(
                self.handle.raw(),
                min_count as u64,
                room as u64,
                timeout,
                stride,
                start,
                count,
            )
        })?;
        Ok(done[..count as usize]
            .iter()
            .map(Completion::from_raw)
            .collect())
    }
}
