//! Typed memory, and the host's access to it.

use crate::call::Call;
use crate::error::check;
use crate::tracker::{Access, Claim, Owner, Tracker};
use crate::{Context, Element, Error, Matrix, MatrixMut, MemoryKind, Result, Stream};
use cgrt_sys::*;
use std::mem::size_of_val;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

/// Values in a [`Pool`](crate::Pool)'s kind of memory.
///
/// Each call that is given one waits, on the device, for the earlier work that conflicts with it.
/// One can be dropped at any time: its memory is reused once its streams have passed. A view
/// cannot outlive it:
///
/// ```compile_fail,E0505
/// # fn run(stream: &cgrt::Stream, slice: cgrt::DeviceSlice<f32>) -> cgrt::Result<Vec<f32>> {
/// let rows = slice.matrix(4)?;
/// drop(slice);
/// stream.to_vec(rows)
/// # }
/// ```
///
/// And its type is checked:
///
/// ```compile_fail,E0308
/// # fn run(stream: &cgrt::Stream, ids: cgrt::DeviceSlice<u64>) -> cgrt::Result<cgrt::Hopfield> {
/// cgrt::Hopfield::new(stream, ids.matrix(4)?)
/// # }
/// ```
#[derive(Debug)]
pub struct DeviceSlice<T> {
    pointer: *mut T,
    length: usize,
    kind: MemoryKind,
    tracker: Arc<Tracker>,
}

// SAFETY: it owns plain data, and the tracker orders every access.
unsafe impl<T: Element> Send for DeviceSlice<T> {}
// SAFETY: a shared one is only read.
unsafe impl<T: Element> Sync for DeviceSlice<T> {}

/// A vector that is pinned where it lies.
struct Registered<T> {
    values: Vec<T>,
    context: Context,
}

impl<T: Element> Owner for Registered<T> {
    fn frees_in_order(&self) -> bool {
        false
    }
}

impl<T> Drop for Registered<T> {
    fn drop(&mut self) {
        let start = self.values.as_mut_ptr().cast();
        // SAFETY: its tracker has waited for the streams. This fails only if the device has.
        let _ = check(unsafe { cgrt_memory_unregister(self.context.as_raw(), start) });
    }
}

impl<T: Element> DeviceSlice<T> {
    pub(crate) fn new(
        pointer: *mut T,
        length: usize,
        kind: MemoryKind,
        tracker: Arc<Tracker>,
    ) -> Self {
        Self {
            pointer,
            length,
            kind,
            tracker,
        }
    }

    /// Pins a vector where it lies, with no copy. Dropping this slice waits for its streams.
    ///
    /// It must not be empty. On failure the vector comes back.
    pub fn register(context: &Context, mut values: Vec<T>) -> Result<Self, (Error, Vec<T>)> {
        let (bytes, length) = (size_of_val(values.as_slice()) as u64, values.len());
        let start = values.as_mut_ptr();
        // SAFETY: the vector stays allocated until it is unregistered.
        let outcome = unsafe { cgrt_memory_register(context.as_raw(), start.cast(), bytes) };
        if let Err(error) = check(outcome) {
            return Err((error, values));
        }
        let owner = Registered {
            values,
            context: context.clone(),
        };
        Ok(Self::new(
            start,
            length,
            MemoryKind::Pinned,
            Tracker::new(context, owner),
        ))
    }

    /// How many values it has.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Where it lies.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// As rows of `columns` values, to read.
    pub fn matrix(&self, columns: usize) -> Result<Matrix<'_, T>> {
        Matrix::from(self).reshape(columns)
    }

    /// The same, to write.
    pub fn matrix_mut(&mut self, columns: usize) -> Result<MatrixMut<'_, T>> {
        MatrixMut::from(self).reshape(columns)
    }

    /// Lends its address to `enqueue`, for work of your own on `stream` that reads it. That work is
    /// then tracked like this crate's. Such a call cannot be captured.
    pub fn with_ptr<R>(&self, stream: &Stream, enqueue: impl FnOnce(*const T) -> R) -> Result<R> {
        let _claim = self.claim_for_own_work("DeviceSlice::with_ptr", stream, Access::Read)?;
        Ok(enqueue(self.pointer))
    }

    /// The same, for work that writes it.
    pub fn with_mut_ptr<R>(
        &mut self,
        stream: &Stream,
        enqueue: impl FnOnce(*mut T) -> R,
    ) -> Result<R> {
        let _claim = self.claim_for_own_work("DeviceSlice::with_mut_ptr", stream, Access::Write)?;
        Ok(enqueue(self.pointer))
    }

    fn claim_for_own_work<'a>(
        &self,
        name: &'static str,
        stream: &'a Stream,
        access: Access,
    ) -> Result<Call<'a>> {
        let mut call = Call::uncaptured(stream, name)?;
        call.claim(&self.tracker, access)?;
        Ok(call)
    }

    fn claim_for_host(&self, name: &str, access: Access) -> Result<(*mut T, Claim)> {
        if self.kind == MemoryKind::Device {
            let cause = "the host cannot reach device memory; download it, or use a pinned pool";
            return Err(Error::invalid(name, cause));
        }
        let start = NonNull::new(self.pointer).unwrap_or_else(NonNull::dangling);
        Ok((start.as_ptr(), self.tracker.claim_for_host(name, access)?))
    }

    /// Waits for the work that writes it, and lends its values. Not for device memory.
    pub fn host(&self) -> Result<HostRef<'_, T>> {
        let (start, _claim) = self.claim_for_host("DeviceSlice::host", Access::Read)?;
        // SAFETY: the values were written, and the claim keeps every writer out.
        let values = NonNull::from(unsafe { std::slice::from_raw_parts(start, self.length) });
        Ok(HostRef {
            values,
            _claim,
            _slice: self,
        })
    }

    /// Waits for all work that uses it, and lends its values to change. Not for device memory.
    ///
    /// No stream can be given the slice meanwhile:
    ///
    /// ```compile_fail,E0502
    /// # fn run(stream: &cgrt::Stream, mut pinned: cgrt::DeviceSlice<f32>,
    /// #        mut on_device: cgrt::DeviceSlice<f32>) -> cgrt::Result<()> {
    /// let mut values = pinned.host_mut()?;
    /// stream.copy(&mut on_device, &pinned)?;
    /// values[0] = 1.0;
    /// # Ok(()) }
    /// ```
    pub fn host_mut(&mut self) -> Result<HostMut<'_, T>> {
        let (start, _claim) = self.claim_for_host("DeviceSlice::host_mut", Access::Write)?;
        // SAFETY: the values were written, and the claim keeps everyone else out.
        let values = NonNull::from(unsafe { std::slice::from_raw_parts_mut(start, self.length) });
        Ok(HostMut(HostRef {
            values,
            _claim,
            _slice: self,
        }))
    }
}

/// So that `?` works on [`DeviceSlice::register`].
impl<T> From<(Error, Vec<T>)> for Error {
    fn from((error, _): (Error, Vec<T>)) -> Self {
        error
    }
}

impl<'a, T: Element> From<&'a DeviceSlice<T>> for Matrix<'a, T> {
    fn from(slice: &'a DeviceSlice<T>) -> Self {
        Self::tracked(slice.pointer, slice.length, &slice.tracker)
    }
}

impl<'a, T: Element> From<&'a mut DeviceSlice<T>> for MatrixMut<'a, T> {
    fn from(slice: &'a mut DeviceSlice<T>) -> Self {
        Self::exclusive(Matrix::from(&*slice))
    }
}

/// A slice's values, while no stream may write them.
pub struct HostRef<'a, T> {
    /// Not a reference, which would have to stay valid a moment longer than the claim.
    values: NonNull<[T]>,
    _claim: Claim,
    _slice: &'a DeviceSlice<T>,
}

// SAFETY: it is a borrow of plain data.
unsafe impl<T: Element> Send for HostRef<'_, T> {}
// SAFETY: likewise.
unsafe impl<T: Element> Sync for HostRef<'_, T> {}

/// A slice's values, while no stream may use them.
pub struct HostMut<'a, T: Element>(HostRef<'a, T>);

impl<T> Deref for HostRef<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the claim is held.
        unsafe { self.values.as_ref() }
    }
}

impl<T: Element> Deref for HostMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Element> DerefMut for HostMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the claim is held, and is the only one.
        unsafe { self.0.values.as_mut() }
    }
}
