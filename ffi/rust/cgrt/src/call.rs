//! The frame around a call that puts work on a stream, or waits for some.

use crate::tracker::{Access, Claim, Tracker};
use crate::{graph, Context, Element, Error, Matrix, MatrixMut, Result, Stream};
use cgrt_sys::{cgrt_context, cgrt_stream};
use std::any::Any;
use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::ptr::{null, null_mut};
use std::sync::{Arc, PoisonError, RwLockReadGuard};

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    static ENTERED: Cell<*mut cgrt_context> = const { Cell::new(null_mut()) };
}

pub(crate) type Panic = Box<dyn Any + Send>;

/// Runs the caller's code from C. The library holds locks there, so it may not be entered again.
pub(crate) fn run_callback<T>(callback: impl FnOnce() -> T) -> Result<T, Panic> {
    let before = IN_CALLBACK.with(|flag| flag.replace(true));
    let result = catch_unwind(AssertUnwindSafe(callback));
    IN_CALLBACK.with(|flag| flag.set(before));
    result
}

/// For a callback whose panic has nowhere to go. The panic hook has reported it.
pub(crate) fn run_lone_callback<T>(callback: impl FnOnce() -> T) -> Option<T> {
    // Dropping the payload could panic again.
    run_callback(callback).map_err(std::mem::forget).ok()
}

pub(crate) fn is_inside_a_call() -> bool {
    IN_CALLBACK.with(Cell::get) || !ENTERED.with(Cell::get).is_null()
}

/// Keeps other threads from capturing.
pub(crate) struct Entry<'a> {
    is_captured: bool,
    outer: *mut cgrt_context,
    /// Only the outermost entry has it: taking it twice deadlocks once a capture is waiting.
    _gate: Option<RwLockReadGuard<'a, ()>>,
}

impl<'a> Entry<'a> {
    fn new(context: &'a Context, name: &str) -> Result<Self> {
        if IN_CALLBACK.with(Cell::get) {
            return Err(Error::invalid(name, "a callback may not call the library"));
        }
        let is_captured = graph::is_recording(context);
        let outer = ENTERED.with(|entered| entered.replace(context.as_raw()));
        let enter = || {
            context
                .capture_gate()
                .read()
                .unwrap_or_else(PoisonError::into_inner)
        };
        let _gate = (!is_captured && outer != context.as_raw()).then(enter);
        Ok(Self {
            is_captured,
            outer,
            _gate,
        })
    }

    /// For a call that waits, allocates or uses the caller's memory, which a graph cannot repeat.
    pub fn uncaptured(context: &'a Context, name: &str) -> Result<Self> {
        let entry = Self::new(context, name)?;
        if entry.is_captured {
            return Err(Error::invalid(name, "a graph cannot capture this call"));
        }
        Ok(entry)
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        ENTERED.with(|entered| entered.set(self.outer));
    }
}

/// Orders the stream behind the earlier users of each array that the call names, and holds those
/// arrays until it is dropped, which must be after the work is queued.
pub(crate) struct Call<'a> {
    name: &'static str,
    stream: &'a Stream,
    claims: Vec<Claim>,
    entry: Entry<'a>,
}

impl<'a> Call<'a> {
    fn with(stream: &'a Stream, name: &'static str, entry: Entry<'a>) -> Self {
        let claims = Vec::new();
        Self {
            name,
            stream,
            claims,
            entry,
        }
    }

    pub fn capturable(stream: &'a Stream, name: &'static str) -> Result<Self> {
        let call = Self::with(stream, name, Entry::new(stream.context(), name)?);
        if call.is_captured() && !graph::records(stream) {
            let cause = "a graph takes the role streams, and the stream that it began on";
            return Err(Error::invalid(name, cause));
        }
        Ok(call)
    }

    pub fn uncaptured(stream: &'a Stream, name: &'static str) -> Result<Self> {
        Ok(Self::with(
            stream,
            name,
            Entry::uncaptured(stream.context(), name)?,
        ))
    }

    pub fn is_captured(&self) -> bool {
        self.entry.is_captured
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn stream(&self) -> *mut cgrt_stream {
        self.stream.as_raw()
    }

    pub fn claim(&mut self, tracker: &Arc<Tracker>, access: Access) -> Result<()> {
        if tracker.context() != self.stream.context() {
            let cause = "an argument belongs to another context than the stream";
            return Err(Error::invalid(self.name, cause));
        }
        if self.is_captured() {
            return graph::record_use(tracker, self.stream, access);
        }
        self.claims
            .push(tracker.claim_for_stream(self.name, self.stream, access)?);
        Ok(())
    }

    fn address<T: Element>(&mut self, matrix: Matrix<T>, access: Access) -> Result<*mut c_void> {
        if let Some(tracker) = matrix.tracker() {
            self.claim(tracker, access)?;
        }
        Ok(matrix.as_ptr().cast::<c_void>() as *mut _)
    }

    pub fn read<T: Element>(&mut self, matrix: Matrix<T>) -> Result<*const c_void> {
        Ok(self.address(matrix, Access::Read)?)
    }

    pub fn write<T: Element>(&mut self, matrix: &MatrixMut<T>) -> Result<*mut c_void> {
        self.address(matrix.as_matrix(), Access::Write)
    }

    pub fn read_if_given<T: Element>(
        &mut self,
        matrix: Option<Matrix<T>>,
    ) -> Result<*const c_void> {
        matrix.map_or(Ok(null()), |matrix| self.read(matrix))
    }

    pub fn write_if_given<T: Element>(
        &mut self,
        matrix: &Option<MatrixMut<T>>,
    ) -> Result<*mut c_void> {
        matrix
            .as_ref()
            .map_or(Ok(null_mut()), |matrix| self.write(matrix))
    }

    pub fn require_shape<T: Element>(
        &self,
        what: &str,
        matrix: Matrix<T>,
        shape: (usize, usize),
    ) -> Result<()> {
        let ((rows, columns), (needed_rows, needed_columns)) = (matrix.shape(), shape);
        if (rows, columns) == shape {
            return Ok(());
        }
        let cause =
            format!("{what} is {rows} x {columns}, but must be {needed_rows} x {needed_columns}");
        Err(Error::invalid(self.name, cause))
    }

    /// For an array that has no leading dimension, whatever its shape.
    pub fn require_packed<T: Element>(
        &self,
        what: &str,
        matrix: Matrix<T>,
        length: usize,
    ) -> Result<()> {
        let cause = if matrix.len() != length {
            format!("{what} has {} values, but must have {length}", matrix.len())
        } else if !matrix.is_packed() {
            format!("{what} has gaps between its rows; take whole rows")
        } else {
            return Ok(());
        };
        Err(Error::invalid(self.name, cause))
    }
}
