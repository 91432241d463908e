//! Kinds of memory, and transfers between them.

use crate::call::Call;
use crate::element::filled;
use crate::error::check;
use crate::{Context, Device, Element, Matrix, MatrixMut, Result, Stream, Vendor};
use cgrt_sys::*;
use std::mem::{size_of, size_of_val};
use std::ops::Range;

c_enum! {
    /// Where memory lies. On the CPU backend every kind is ordinary RAM.
    MemoryKind {
        /// Nothing that this process or its GPUs can read.
        Unknown = CGRT_MEMORY_UNKNOWN,
        /// Pageable host memory, which GPU kernels cannot reach.
        Host = CGRT_MEMORY_HOST,
        /// Page-locked host memory, mapped into the device.
        Pinned = CGRT_MEMORY_PINNED,
        /// The GPU's own.
        Device = CGRT_MEMORY_DEVICE,
        /// Moved between host and device on demand.
        Managed = CGRT_MEMORY_MANAGED,
    } else Unknown
}

report! {
    /// What lies at an address.
    MemoryInfo from raw: cgrt_memory_info {
        /// Its kind.
        kind: MemoryKind = MemoryKind::from_raw(raw.kind),
        /// Who made its device.
        vendor: Vendor = Vendor::from_raw(raw.vendor),
        /// Its GPU.
        device: Option<Device> = Device::from_raw(raw.device),
        /// The address that a kernel uses, if kernels can reach it.
        device_address: Option<usize> = Some(raw.device_pointer as usize).filter(|&it| it != 0),
        /// The pool block, buffer or registered range around it.
        block: Option<Range<usize>> =
            (raw.size > 0).then(|| raw.base as usize..raw.base as usize + raw.size as usize),
    }
}

impl Context {
    /// Describes any address, whoever allocated it.
    pub fn memory_info<T>(&self, pointer: *const T) -> Result<MemoryInfo> {
        let address = pointer.cast();
        // SAFETY: the address is looked up, and never read.
        MemoryInfo::read(|info| unsafe { cgrt_memory_query(self.as_raw(), address, info) })
    }
}

/// The four bytes that repeat to give `value`, if there are such.
fn pattern_of<T: Element>(value: &T) -> Option<[u8; 4]> {
    // SAFETY: an element has no padding.
    let bytes =
        unsafe { std::slice::from_raw_parts((value as *const T).cast::<u8>(), size_of::<T>()) };
    let pattern = std::array::from_fn(|i| bytes[i % bytes.len()]);
    let repeats = (0..bytes.len() * 4).all(|i| bytes[i % bytes.len()] == pattern[i % 4]);
    repeats.then_some(pattern)
}

/// Transfers take whole slices, or matrices with no gaps between their rows. The destination
/// comes first.
impl Stream {
    /// Queues a copy between any two kinds of memory.
    pub fn copy<'a, T: Element>(
        &self,
        destination: impl Into<MatrixMut<'a, T>>,
        source: impl Into<Matrix<'a, T>>,
    ) -> Result<()> {
        let (destination, source) = (destination.into(), source.into());
        let mut call = Call::capturable(self, "Stream::copy")?;
        call.require_packed("the source", source, source.len())?;
        call.require_packed("the destination", destination.as_matrix(), source.len())?;
        let (to, from) = (call.write(&destination)?, call.read(source)?);
        // SAFETY: both have that size, and are claimed for the stream.
        check(unsafe { cgrt_memory_copy_async(call.stream(), to, from, source.bytes()) })
    }

    /// Copies from the host, and waits for that.
    pub fn upload<'a, T: Element>(
        &self,
        destination: impl Into<MatrixMut<'a, T>>,
        source: &[T],
    ) -> Result<()> {
        let destination = destination.into();
        let mut call = Call::uncaptured(self, "Stream::upload")?;
        call.require_packed("the destination", destination.as_matrix(), source.len())?;
        let (to, from) = (call.write(&destination)?, source.as_ptr().cast());
        // SAFETY: both have that size, and the copy is done on return.
        check(unsafe { cgrt_memory_copy(call.stream(), to, from, size_of_val(source) as u64) })
    }

    /// Copies to the host, and waits for that.
    pub fn download<'a, T: Element>(
        &self,
        destination: &mut [T],
        source: impl Into<Matrix<'a, T>>,
    ) -> Result<()> {
        let source = source.into();
        let mut call = Call::uncaptured(self, "Stream::download")?;
        call.require_packed("the source", source, destination.len())?;
        let (to, from) = (destination.as_mut_ptr().cast(), call.read(source)?);
        // SAFETY: both have that size, and the copy is done on return.
        check(unsafe { cgrt_memory_copy(call.stream(), to, from, source.bytes()) })
    }

    /// Downloads into a new vector.
    pub fn to_vec<'a, T: Element>(&self, source: impl Into<Matrix<'a, T>>) -> Result<Vec<T>> {
        let source = source.into();
        let mut values = filled("Stream::to_vec", source.len(), 1, T::default())?;
        self.download(&mut values, source)?;
        Ok(values)
    }

    /// Queues a fill, for zero and for any value of one or four bytes. Others may be uploaded.
    pub fn fill<'a, T: Element>(
        &self,
        destination: impl Into<MatrixMut<'a, T>>,
        value: T,
    ) -> Result<()> {
        const NAME: &str = "Stream::fill";
        let destination = destination.into();
        let matrix = destination.as_matrix();
        let (length, bytes) = (matrix.len(), matrix.bytes());
        let in_words = (matrix.as_ptr() as u64 | bytes) % 4 == 0;
        let is_one_byte = |pattern: &[u8; 4]| *pattern == [pattern[0]; 4];
        let pattern = match pattern_of(&value).filter(|it| in_words || is_one_byte(it)) {
            Some(pattern) => pattern,
            None => return self.upload(destination, &filled(NAME, length, 1, value)?),
        };
        let mut call = Call::capturable(self, NAME)?;
        call.require_packed("the destination", matrix, length)?;
        let (to, word) = (call.write(&destination)?, u32::from_ne_bytes(pattern));
        // SAFETY: it has that size, and is claimed for the stream.
        check(unsafe {
            if is_one_byte(&pattern) {
                cgrt_memory_fill_async(call.stream(), to, pattern[0], bytes)
            } else {
                cgrt_memory_fill32_async(call.stream(), to, word, bytes / 4)
            }
        })
    }

    /// Moves managed memory, in stream order, towards the device or the host.
    pub fn prefetch<'a, T: Element>(
        &self,
        managed: impl Into<Matrix<'a, T>>,
        towards: MemoryKind,
    ) -> Result<()> {
        let managed = managed.into();
        let mut call = Call::capturable(self, "Stream::prefetch")?;
        call.require_packed("the memory", managed, managed.len())?;
        let start = call.read(managed)?;
        // SAFETY: it has that size, and is claimed for the stream.
        check(unsafe {
            cgrt_memory_prefetch(call.stream(), start, managed.bytes(), towards as u32)
        })
    }
}
