//! Borrowed views of device memory, with a shape.

use crate::tracker::Tracker;
use crate::{Element, Error, Result};
use std::marker::PhantomData;
use std::mem::size_of;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

/// Row-major values that a call reads. A whole [`DeviceSlice`](crate::DeviceSlice) converts into
/// one of a single column.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a, T> {
    pointer: *mut T,
    rows: usize,
    columns: usize,
    stride: usize,
    tracker: Option<&'a Arc<Tracker>>,
}

// SAFETY: it is a shared borrow of plain data, which it never dereferences.
unsafe impl<T: Element> Send for Matrix<'_, T> {}
// SAFETY: likewise.
unsafe impl<T: Element> Sync for Matrix<'_, T> {}

/// Row-major values that a call writes.
///
/// So a call cannot read what it writes:
///
/// ```compile_fail,E0502
/// # fn run(stream: &cgrt::Stream, mut square: cgrt::DeviceSlice<f32>) -> cgrt::Result<()> {
/// let input = square.matrix(4)?;
/// cgrt::gemm(stream, input, input, square.matrix_mut(4)?, Default::default())
/// # }
/// ```
#[derive(Debug)]
pub struct MatrixMut<'a, T> {
    matrix: Matrix<'a, T>,
    exclusive: PhantomData<&'a mut T>,
}

fn within(name: &str, range: impl RangeBounds<usize>, length: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => length,
    };
    if start > end || end > length {
        return Err(Error::invalid(
            name,
            format_args!("{start}..{end} is not within 0..{length}"),
        ));
    }
    Ok(start..end)
}

impl<'a, T: Element> Matrix<'a, T> {
    /// A column of the values that `tracker` keeps.
    pub(crate) fn tracked(pointer: *mut T, length: usize, tracker: &'a Arc<Tracker>) -> Self {
        Self {
            pointer,
            rows: length,
            columns: 1,
            stride: 1,
            tracker: Some(tracker),
        }
    }

    /// Memory of your own, such as a tensor's, with rows `stride` values apart.
    ///
    /// # Safety
    /// It must hold that many values, and stay allocated and unchanged until all work that is given
    /// the matrix has ended, graphs included. You order that work against the memory's other users.
    pub unsafe fn from_raw(pointer: *const T, rows: usize, columns: usize, stride: usize) -> Self {
        Self {
            pointer: pointer as *mut T,
            rows,
            columns,
            stride,
            tracker: None,
        }
    }

    pub(crate) fn tracker(&self) -> Option<&'a Arc<Tracker>> {
        self.tracker
    }

    /// The address of the first value.
    pub fn as_ptr(&self) -> *const T {
        self.pointer
    }

    /// Rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    /// The distance between rows, in values.
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// Rows times columns.
    pub fn len(&self) -> usize {
        self.rows.saturating_mul(self.columns)
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.stride == self.columns || self.rows <= 1 || self.is_empty()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.len().saturating_mul(size_of::<T>()) as u64
    }

    pub(crate) fn ld(&self) -> u64 {
        self.stride as u64
    }

    /// The same values in rows of another length. It must have no gaps between its rows.
    pub fn reshape(self, columns: usize) -> Result<Self> {
        let length = self.len();
        let cause = if length.checked_rem(columns) != Some(0) {
            format!("{length} values are not whole rows of {columns}")
        } else if !self.is_packed() {
            "it has gaps between its rows".into()
        } else {
            return Ok(Self {
                rows: length / columns,
                columns,
                stride: columns,
                ..self
            });
        };
        Err(Error::invalid("Matrix::reshape", cause))
    }

    /// Some of its rows.
    pub fn rows(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within("Matrix::rows", range, self.rows)?;
        let pointer = self.pointer.wrapping_add(range.start * self.stride);
        Ok(Self {
            pointer,
            rows: range.len(),
            ..self
        })
    }

    /// Some of its columns.
    pub fn columns(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within("Matrix::columns", range, self.columns)?;
        let pointer = self.pointer.wrapping_add(range.start);
        Ok(Self {
            pointer,
            columns: range.len(),
            ..self
        })
    }
}

impl<'a, T: Element> MatrixMut<'a, T> {
    /// The caller has borrowed the memory mutably for `'a`.
    pub(crate) fn exclusive(matrix: Matrix<'a, T>) -> Self {
        Self {
            matrix,
            exclusive: PhantomData,
        }
    }

    /// Memory of your own, with rows `stride` values apart.
    ///
    /// # Safety
    /// As for [`Matrix::from_raw`]; and nothing else may read it until that work has ended.
    pub unsafe fn from_raw(pointer: *mut T, rows: usize, columns: usize, stride: usize) -> Self {
        // SAFETY: as the caller promises.
        Self::exclusive(unsafe { Matrix::from_raw(pointer, rows, columns, stride) })
    }

    /// For reading, and for its shape.
    pub fn as_matrix(&self) -> Matrix<'_, T> {
        self.matrix
    }

    /// Lends it to one call, so that it can be used again.
    pub fn reborrow(&mut self) -> MatrixMut<'_, T> {
        MatrixMut::exclusive(self.matrix)
    }

    /// As [`Matrix::reshape`].
    pub fn reshape(self, columns: usize) -> Result<Self> {
        self.matrix.reshape(columns).map(Self::exclusive)
    }

    /// Some of its rows.
    pub fn rows(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.matrix.rows(range).map(Self::exclusive)
    }

    /// Some of its columns.
    pub fn columns(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.matrix.columns(range).map(Self::exclusive)
    }
}
