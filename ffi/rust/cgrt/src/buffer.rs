//! Memory that other processes can open.

use crate::call::Call;
use crate::error::check;
use crate::handle::{defaults, fetch, flag, Handle};
use crate::tracker::{Access, Owner, Tracker};
use crate::{
    Context, Device, Element, Error, Fallback, Matrix, MatrixMut, MemoryKind, Result, Stream,
    Vendor,
};
use cgrt_sys::*;
use std::ffi::c_void;
use std::mem::{align_of, size_of};
use std::os::unix::io::{FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::sync::Arc;

/// What another process of the same user opens a buffer by.
pub type BufferId = [u8; CGRT_BUFFER_ID_BYTES as usize];

/// The same, for a buffer that need not be listed.
pub type BufferToken = [u8; CGRT_BUFFER_TOKEN_BYTES as usize];

config! {
    /// How to make a [`Buffer`].
    BufferConfig {
        /// In bytes, at least 1. It must be set.
        size: u64 = 0,
        /// Device memory by default.
        kind: MemoryKind = MemoryKind::Device,
        /// Nobody can open it by id, even after [`Buffer::id`]. A token still works.
        unlisted: bool = false,
    } optional {
        /// Random by default.
        id: BufferId,
        /// For host and pinned memory: the NUMA node to prefer.
        numa_node: u16,
        /// For device memory on the CPU backend. By default, as the context did when it fell back.
        fallback: Fallback,
    }
}

impl BufferConfig {
    /// The result points into `self`.
    fn to_raw(&self) -> cgrt_buffer_config {
        cgrt_buffer_config {
            size: self.size,
            id: self.id.as_ref().map_or(null(), |id| id.as_ptr()),
            kind: self.kind as u32,
            numa_node: self.numa_node.map_or(CGRT_ANY_NODE, i32::from),
            fallback: self.fallback.map_or(CGRT_FALLBACK_AUTO, |it| it as u32),
            flags: flag(self.unlisted, CGRT_BUFFER_UNLISTED),
            ..defaults()
        }
    }
}

report! {
    /// Where a buffer really is.
    BufferInfo from raw: cgrt_buffer_info {
        /// In this process; 0 from [`Buffer::inspect`].
        address: usize = raw.address as usize,
        /// In bytes.
        size: u64,
        /// Always Host on the CPU backend.
        kind: MemoryKind = MemoryKind::from_raw(raw.kind),
        /// Who made its device.
        vendor: Vendor = Vendor::from_raw(raw.vendor),
        /// Its GPU.
        device: Option<Device> = Device::from_raw(raw.device),
        /// If one was asked for, and the system allows placement.
        numa_node: Option<u16> = raw.numa_node.try_into().ok(),
    }
}

/// Host or device memory that other processes open by id, and that a [`Ring`](crate::Ring) fills.
///
/// Its views are ordered like a slice's, but nothing orders them against other processes or
/// against I/O in flight. Since those may write at any time, it lends no `&[T]`: copy with
/// [`Stream::upload`] and [`Stream::download`].
#[derive(Debug)]
pub struct Buffer {
    handle: Arc<Handle<cgrt_buffer>>,
    pub(crate) tracker: Arc<Tracker>,
    info: BufferInfo,
}

impl Owner for Arc<Handle<cgrt_buffer>> {}

impl Buffer {
    fn own(
        context: &Context,
        create: impl FnOnce(&mut *mut cgrt_buffer) -> *mut cgrt_error,
    ) -> Result<Self> {
        let handle = Arc::new(Handle::create(create)?);
        // SAFETY: the handle is live.
        let info = BufferInfo::read(|info| unsafe { cgrt_buffer_get_info(handle.raw(), info) })?;
        Ok(Self {
            tracker: Tracker::new(context, handle.clone()),
            handle,
            info,
        })
    }

    /// `size` bytes of zeros.
    pub fn new(context: &Context, kind: MemoryKind, size: u64) -> Result<Self> {
        Self::with_config(context, &BufferConfig::default().kind(kind).size(size))
    }

    /// Zeros, as the config says.
    pub fn with_config(context: &Context, config: &BufferConfig) -> Result<Self> {
        // SAFETY: the context is live, and the config outlives the call.
        Self::own(context, |made| unsafe {
            cgrt_buffer_create(context.as_raw(), &config.to_raw(), made)
        })
    }

    /// Takes memory of your own, of any kind, by the config's `size`, `id` and `unlisted`.
    ///
    /// # Safety
    /// The memory must outlive the buffer, the graphs, rings and regions that use it, and its use by
    /// other processes. No Rust reference to it may exist meanwhile.
    pub unsafe fn wrap(
        context: &Context,
        config: &BufferConfig,
        pointer: *mut c_void,
    ) -> Result<Self> {
        // SAFETY: as the caller promises.
        Self::own(context, |made| unsafe {
            cgrt_buffer_wrap(context.as_raw(), &config.to_raw(), pointer, made)
        })
    }

    /// Maps the buffer that has this id, with no copy. The memory then outlives its maker.
    pub fn open(context: &Context, id: &BufferId) -> Result<Self> {
        // SAFETY: the context is live, and the id has its size.
        Self::own(context, |made| unsafe {
            cgrt_buffer_open(context.as_raw(), id.as_ptr(), made)
        })
    }

    /// The same, by a token.
    pub fn import(context: &Context, token: &BufferToken) -> Result<Self> {
        // SAFETY: the context is live, and the token has its size.
        Self::own(context, |made| unsafe {
            cgrt_buffer_import(context.as_raw(), token.as_ptr(), made)
        })
    }

    /// Describes the buffer that has this id, without mapping it.
    pub fn inspect(id: &BufferId) -> Result<BufferInfo> {
        // SAFETY: the id has its size.
        BufferInfo::read(|info| unsafe { cgrt_buffer_inspect(id.as_ptr(), info) })
    }

    /// The C handle, for [`sys`](crate::sys).
    pub fn as_raw(&self) -> *mut cgrt_buffer {
        self.handle.raw()
    }

    /// Where it is.
    pub fn info(&self) -> &BufferInfo {
        &self.info
    }

    /// What other processes open it by. They cannot see a random id until this is first called.
    /// It fails, with the reason, for memory that cannot be shared.
    pub fn id(&self) -> Result<BufferId> {
        // SAFETY: the handle is live, and the id has its size.
        fetch(|id: &mut BufferId| unsafe { cgrt_buffer_get_id(self.as_raw(), id.as_mut_ptr()) })
    }

    /// A token that works until this handle is unlinked or dropped.
    pub fn export(&self) -> Result<BufferToken> {
        let mut token = [0; CGRT_BUFFER_TOKEN_BYTES as usize];
        // SAFETY: the handle is live, and the token has its size.
        check(unsafe { cgrt_buffer_export(self.as_raw(), token.as_mut_ptr()) })?;
        Ok(token)
    }

    /// A dma-buf of the whole pages around a device buffer, and the buffer's offset in it.
    pub fn export_dmabuf(&self) -> Result<(OwnedFd, u64)> {
        // SAFETY: the handle is live, and the caller of the library owns the descriptor.
        unsafe {
            let (descriptor, offset) = fetch(|(descriptor, offset): &mut (i32, u64)| {
                cgrt_buffer_export_dmabuf(self.as_raw(), descriptor, offset)
            })?;
            Ok((OwnedFd::from_raw_fd(descriptor), offset))
        }
    }

    /// Withdraws its id and token. Those who opened it keep it.
    pub fn unlink(&self) {
        // SAFETY: the handle is live.
        unsafe { cgrt_buffer_unlink(self.as_raw()) }
    }

    /// As rows of `columns` values, to read. Bytes after the last whole row are left out.
    pub fn matrix<T: Element>(&self, columns: usize) -> Result<Matrix<'_, T>> {
        let BufferInfo { address, size, .. } = self.info;
        if address % align_of::<T>() != 0 {
            return Err(Error::invalid(
                "Buffer::matrix",
                "the buffer is not aligned for the type",
            ));
        }
        let length = size as usize / size_of::<T>();
        let whole_rows = length - length.checked_rem(columns).unwrap_or(0);
        Matrix::tracked(address as *mut T, whole_rows, &self.tracker).reshape(columns)
    }

    /// The same, to write.
    pub fn matrix_mut<T: Element>(&mut self, columns: usize) -> Result<MatrixMut<'_, T>> {
        self.matrix(columns).map(MatrixMut::exclusive)
    }

    /// Waits for this crate's work on it, and for all on `stream`, so that another process or a
    /// device can have it. A ring waits for the former by itself.
    pub fn sync_before_io(&self, stream: &Stream) -> Result<()> {
        const NAME: &str = "Buffer::sync_before_io";
        self.tracker.wait(NAME, Access::Write)?;
        let call = Call::uncaptured(stream, NAME)?;
        // SAFETY: the handles are live.
        check(unsafe { cgrt_buffer_sync(self.as_raw(), call.stream(), CGRT_SYNC_BEFORE_IO) })
    }

    /// Makes what finished I/O has written visible to later kernels.
    pub fn sync_after_io(&self) -> Result<()> {
        let _entry = self
            .tracker
            .context()
            .gate()
            .enter_uncaptured("Buffer::sync_after_io")?;
        // SAFETY: the handle is live.
        check(unsafe { cgrt_buffer_sync(self.as_raw(), null_mut(), CGRT_SYNC_AFTER_IO) })
    }
}
