//! Reading back what an index holds.

use super::layout::FoundSpace;
use super::schema::Names;
use crate::call::Call;
use crate::callback::refuse_in_lone_callback;
use crate::element::filled;
use crate::error::check;
use crate::handle::fetch;
use crate::{Error, Index, IndexInfo, MatrixMut, Result};
use cgrt_sys::*;
use std::ffi::c_void;

report! {
    /// What an index holds, in bytes.
    IndexUsage from raw: cgrt_index_usage {
        /// On its device.
        device_bytes: u64,
        /// On the host.
        host_bytes: u64,
        /// Addresses that are reserved for it, with or without memory behind them.
        address_bytes: u64,
    }
}

/// Some rows of a token space, in the form that [`Transaction::tokens`](crate::Transaction::tokens)
/// takes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tokens {
    /// All their vectors, end to end.
    pub values: Vec<f32>,
    /// How many vectors each row has.
    pub counts: Vec<usize>,
}

/// Every id that these calls take must be in the index. Where a space is named, `""` stands for the
/// only one.
impl Index {
    /// Its size and settings.
    pub fn info(&self) -> Result<IndexInfo> {
        refuse_in_lone_callback("Index::info")?;
        // SAFETY: the handle is live.
        IndexInfo::read(|info| unsafe { cgrt_index_get_info(self.as_raw(), info) })
    }

    /// Its memory. This never waits for a write or a save.
    pub fn usage(&self) -> Result<IndexUsage> {
        refuse_in_lone_callback("Index::usage")?;
        // SAFETY: the handle is live.
        IndexUsage::read(|usage| unsafe { cgrt_index_get_usage(self.as_raw(), usage) })
    }

    /// Whether it has a row with that id.
    pub fn contains(&self, id: u64) -> Result<bool> {
        refuse_in_lone_callback("Index::contains")?;
        // SAFETY: the handle is live.
        fetch(|found| unsafe { cgrt_index_contains(self.as_raw(), id, found) })
    }

    /// The number that a write last set, or 0. It is saved with the rows, so a caller who keeps a
    /// log can tell from it where a file stands.
    pub fn mark(&self) -> Result<u64> {
        refuse_in_lone_callback("Index::mark")?;
        // SAFETY: the handle is live.
        fetch(|mark| unsafe { cgrt_index_get_mark(self.as_raw(), mark) })
    }

    /// Its ids at one moment, in rising order.
    pub fn ids(&self) -> Result<Vec<u64>> {
        let call = self.blocking_call("Index::ids")?;
        let mut count = self.info()?.count;
        loop {
            // With room to spare, since another thread may be adding rows.
            let mut ids = filled(call.name(), count + count / 16 + 64, 1, 0)?;
            let (capacity, start) = (ids.len() as u64, ids.as_mut_ptr());
            // SAFETY: there is room for that many.
            let listed: u64 = fetch(|count| unsafe {
                cgrt_index_list_ids(self.as_raw(), call.stream(), capacity, start, count)
            })?;
            count = listed as usize;
            if count <= ids.len() {
                ids.truncate(count);
                return Ok(ids);
            }
        }
    }

    /// The rows that have these ids, one after the other, in an index of one space.
    pub fn get(&self, ids: &[u64]) -> Result<Vec<f32>> {
        self.only_dense_space("Index::get")?;
        self.get_vectors("", ids)
    }

    /// The same, in any dense space.
    pub fn get_vectors(&self, space: &str, ids: &[u64]) -> Result<Vec<f32>> {
        const NAME: &str = "Index::get_vectors";
        let mut values = filled(
            NAME,
            ids.len(),
            self.layout().find(NAME, space)?.space.dim,
            0.0,
        )?;
        self.get_into(space, ids, &mut values).map(|()| values)
    }

    /// The same, into the caller's buffer, which must have just their size.
    pub fn get_into(&self, space: &str, ids: &[u64], values: &mut [f32]) -> Result<()> {
        let call = self.blocking_call("Index::get_into")?;
        let found = self.layout().find(call.name(), space)?;
        let (length, count, dim) = (values.len(), ids.len(), found.space.dim);
        if count.checked_mul(dim) != Some(length) {
            let cause = format!("the buffer has {length} values, but must have {count} x {dim}");
            return Err(Error::invalid(call.name(), cause));
        }
        // SAFETY: that was checked.
        unsafe { self.copy_vectors(&call, found, ids, values.as_mut_ptr().cast(), CGRT_AUTO) }
    }

    /// The same, into device memory.
    pub fn get_into_matrix(&self, space: &str, ids: &[u64], rows: MatrixMut<f32>) -> Result<()> {
        let mut call = self.blocking_call("Index::get_into_matrix")?;
        let found = self.layout().find(call.name(), space)?;
        call.require_shape("rows", rows.as_matrix(), (ids.len(), found.space.dim))?;
        let start = call.write(&rows)?;
        // SAFETY: the shape was checked, and the matrix is claimed for the stream.
        unsafe { self.copy_vectors(&call, found, ids, start, rows.as_matrix().ld()) }
    }

    /// # Safety
    /// `start` must have room for a row of that space for each id.
    unsafe fn copy_vectors(
        &self,
        call: &Call,
        space: FoundSpace,
        ids: &[u64],
        start: *mut c_void,
        ld: u64,
    ) -> Result<()> {
        let (space, count) = (space.c_name, ids.len() as u64);
        let (index, stream) = (self.as_raw(), call.stream());
        // SAFETY: as the caller promises, and the call is done on return.
        check(unsafe {
            cgrt_index_get_vectors(index, stream, space, count, ids.as_ptr(), start, ld)
        })
    }

    /// The tokens of the rows that have these ids.
    pub fn get_tokens(&self, space: &str, ids: &[u64]) -> Result<Tokens> {
        let call = self.blocking_call("Index::get_tokens")?;
        let FoundSpace { space, c_name } = self.layout().find(call.name(), space)?;
        let mut offsets = filled(call.name(), ids.len() + 1, 1, 0)?;
        let mut capacity = 0;
        // The first round learns their number, which another thread's write can raise again.
        loop {
            let mut values = filled(call.name(), capacity, space.dim, 0.0)?;
            // SAFETY: there is room for `capacity` vectors, and for one offset more than ids.
            check(unsafe {
                cgrt_index_get_tokens(
                    self.as_raw(),
                    call.stream(),
                    c_name,
                    ids.len() as u64,
                    ids.as_ptr(),
                    capacity as u64,
                    values.as_mut_ptr().cast(),
                    offsets.as_mut_ptr(),
                )
            })?;
            let total = offsets[ids.len()] as usize;
            if total <= capacity {
                values.truncate(total * space.dim);
                let counts = offsets
                    .windows(2)
                    .map(|it| (it[1] - it[0]) as usize)
                    .collect();
                return Ok(Tokens { values, counts });
            }
            capacity = total;
        }
    }

    /// One attribute of the rows that have these ids.
    pub fn get_attribute(&self, attribute: &str, ids: &[u64]) -> Result<Vec<u64>> {
        let (call, mut names) = (
            self.blocking_call("Index::get_attribute")?,
            Names::default(),
        );
        let (name, count) = (names.keep(call.name(), attribute)?, ids.len() as u64);
        let mut values = filled(call.name(), ids.len(), 1, 0)?;
        let (index, stream, start) = (self.as_raw(), call.stream(), values.as_mut_ptr());
        // SAFETY: there is room for a value for each id.
        check(unsafe {
            cgrt_index_get_attribute(index, stream, name, count, ids.as_ptr(), start)
        })?;
        Ok(values)
    }
}
