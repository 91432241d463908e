//! The frame around a call that puts work on a stream, or waits for some.

use crate::gate::Entry;
use crate::spare::SpareStream;
use crate::tracker::{Access, Claim, Tracker};
use crate::{recording, Element, Error, Matrix, MatrixMut, Result, Stream};
use cgrt_sys::cgrt_stream;
use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

/// Orders the stream behind the earlier users of each array that the call names, and holds those
/// arrays until it is dropped, which must be after the work is queued.
pub(crate) struct Call<'a> {
    name: &'static str,
    stream: &'a Stream,
    claims: Vec<Claim>,
    /// Where the work runs instead of `stream`. After the claims, which may mark their end on it.
    spare: Option<SpareStream>,
    /// A call on a spare stream passes the gate only for the moments in which it touches others.
    entry: Option<Entry<'a>>,
    follows_stream: bool,
    is_synchronized: bool,
}

impl<'a> Call<'a> {
    fn with(stream: &'a Stream, name: &'static str, entry: Option<Entry<'a>>) -> Self {
        Self {
            name,
            stream,
            claims: Vec::new(),
            spare: None,
            entry,
            follows_stream: false,
            is_synchronized: false,
        }
    }

    /// For a call that blocks until its work is done. It runs on a stream of its own, with the
    /// role of `stream`.
    pub fn beside(stream: &'a Stream, name: &'static str) -> Result<Self> {
        stream.context().gate().refuse_if_it_cannot_wait(name)?;
        let mut call = Self::with(stream, name, None);
        call.spare = Some(SpareStream::take(stream.context(), stream.role())?);
        Ok(call)
    }

    pub fn capturable(stream: &'a Stream, name: &'static str) -> Result<Self> {
        let call = Self::with(stream, name, Some(stream.context().gate().enter(name)?));
        if call.is_captured() && !recording::takes(stream) {
            let cause = "a graph takes the role streams, and the stream that it began on";
            return Err(Error::invalid(name, cause));
        }
        Ok(call)
    }

    pub fn uncaptured(stream: &'a Stream, name: &'static str) -> Result<Self> {
        let entry = stream.context().gate().enter_uncaptured(name)?;
        Ok(Self::with(stream, name, Some(entry)))
    }

    pub fn is_captured(&self) -> bool {
        matches!(&self.entry, Some(entry) if entry.is_captured)
    }

    pub fn running_stream(&self) -> &Stream {
        self.spare.as_ref().map_or(self.stream, SpareStream::stream)
    }

    /// Puts a call on a spare stream behind the work of the stream that it was given.
    pub fn follow_queued_work(&mut self) -> Result<()> {
        if let (Some(spare), false) = (&self.spare, self.follows_stream) {
            let _entry = self.stream.context().gate().enter(self.name)?;
            spare.stream().wait_stream_in_call(self.stream)?;
            self.follows_stream = true;
        }
        Ok(())
    }

    /// Comes after all of the call's work has been queued.
    pub fn synchronize(&mut self) -> Result<()> {
        self.running_stream().synchronize_in_call()?;
        self.is_synchronized = true;
        Ok(())
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn stream(&self) -> *mut cgrt_stream {
        self.running_stream().as_raw()
    }

    pub fn claim(&mut self, tracker: &Arc<Tracker>, access: Access) -> Result<()> {
        if tracker.context() != self.stream.context() {
            let cause = "an argument belongs to another context than the stream";
            return Err(Error::invalid(self.name, cause));
        }
        if self.is_captured() {
            return recording::note_use(tracker, self.stream, access);
        }
        self.claims
            .push(tracker.claim_for_stream(self.name, self.running_stream(), access)?);
        Ok(())
    }

    fn address<T: Element>(&mut self, matrix: Matrix<T>, access: Access) -> Result<*mut c_void> {
        let gate = self.stream.context().gate();
        let entry = self.entry.is_none().then(|| gate.enter(self.name));
        let _entry = entry.transpose()?;
        // Only the order of that stream guards memory which no tracker knows.
        self.follow_queued_work()?;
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

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let has_claims_on_spare = self.spare.is_some() && !self.claims.is_empty();
        if has_claims_on_spare && (self.is_synchronized || self.synchronize().is_ok()) {
            self.claims.iter().for_each(Claim::forget_stream);
        }
        let mut mark = None;
        self.claims
            .iter_mut()
            .for_each(|claim| claim.end(&mut mark));
    }
}
