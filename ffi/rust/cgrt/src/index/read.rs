//! Reading back what an index holds.

use super::layout::FoundSpace;
use crate::call::Call;
use crate::callback::refuse_in_lone_callback;
use crate::element::filled;
use crate::error::check;
use crate::handle::fetch;
use crate::{Error, Index, IndexInfo, MatrixMut, Number, Query, Result};
use cgrt_sys::*;
use std::ffi::c_void;
use std::ptr::null_mut;

report! {
    /// What an index holds.
    IndexUsage from raw: cgrt_index_usage {
        /// Bytes on its device.
        device_bytes: u64,
        /// Bytes on the host.
        host_bytes: u64,
        /// Addresses that are reserved for it, with or without memory behind them.
        address_bytes: u64,
        /// A bit for each space, in the schema's order, that has learnt axes from its rows. They
        /// make its searches faster, and never change a result.
        spaces_with_axes: u64,
        /// The same for centres.
        spaces_with_centres: u64,
        /// The same for those that have yet to learn either, or to find that they need neither.
        spaces_in_training: u64,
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

/// Some rows of a sparse space, in the form that [`Transaction::terms`](crate::Transaction::terms)
/// takes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Terms {
    /// All their terms, end to end. Those of a row rise.
    pub terms: Vec<u32>,
    /// One for each term.
    pub weights: Vec<f32>,
    /// How many terms each row has.
    pub counts: Vec<usize>,
}

/// `fill` is the library call that takes a capacity and room for so many ids, and gives their count.
fn list_ids(
    name: &str,
    guess: usize,
    fill: impl Fn(u64, *mut u64, &mut u64) -> *mut cgrt_error,
) -> Result<Vec<u64>> {
    let mut count = guess;
    loop {
        // With room to spare, since another thread may be adding rows.
        let mut ids = filled(name, count + count / 16 + 64, 1, 0)?;
        count = fetch(|count| fill(ids.len() as u64, ids.as_mut_ptr(), count))? as usize;
        if count <= ids.len() {
            ids.truncate(count);
            return Ok(ids);
        }
    }
}

/// Reads `rows` lists of tokens or terms, and gives them with their lengths. `fill` makes room for so
/// many items and calls the library, which writes an offset for each row, and one more.
fn read_lists<T>(
    name: &str,
    rows: usize,
    fill: impl Fn(usize, *mut u64) -> Result<T>,
) -> Result<(T, Vec<usize>)> {
    let (mut offsets, mut capacity) = (filled(name, rows + 1, 1, 0)?, 0);
    // The first round learns their number, which another thread's write can change again.
    loop {
        let items = fill(capacity, offsets.as_mut_ptr())?;
        if offsets[rows] as usize <= capacity {
            let counts = offsets.windows(2).map(|it| (it[1] - it[0]) as usize);
            return Ok((items, counts.collect()));
        }
        capacity = offsets[rows] as usize;
    }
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
        // SAFETY: there is room for that many.
        list_ids(
            call.name(),
            self.info()?.count,
            |capacity, ids, count| unsafe {
                cgrt_index_list_ids(self.as_raw(), call.stream(), capacity, ids, count)
            },
        )
    }

    /// Those that pass a [`Filter`](crate::Filter), or the filters of a query with no vectors.
    pub fn ids_where<'a>(&self, filter: impl Into<Query<'a>>) -> Result<Vec<u64>> {
        const USUALLY_ENOUGH: usize = 4096;
        let (mut call, filter) = (self.blocking_call("Index::ids_where")?, filter.into());
        let filter = filter.describe_filter(&mut call, self.layout())?;
        // SAFETY: the filter outlives the call, and there is room for that many.
        list_ids(call.name(), USUALLY_ENOUGH, |capacity, ids, count| unsafe {
            cgrt_index_select(
                self.as_raw(),
                call.stream(),
                &filter.desc,
                capacity,
                ids,
                count,
            )
        })
    }

    /// How many those are.
    pub fn count_where<'a>(&self, filter: impl Into<Query<'a>>) -> Result<usize> {
        let (mut call, filter) = (self.blocking_call("Index::count_where")?, filter.into());
        let filter = filter.describe_filter(&mut call, self.layout())?;
        // SAFETY: the filter outlives the call, which writes no id.
        let count = fetch(|count| unsafe {
            cgrt_index_select(
                self.as_raw(),
                call.stream(),
                &filter.desc,
                0,
                null_mut(),
                count,
            )
        })?;
        Ok(count as usize)
    }

    /// The rows that have these ids, one after the other, in an index of one space.
    pub fn get(&self, ids: &[u64]) -> Result<Vec<f32>> {
        self.only_dense_space("Index::get")?;
        self.get_vectors("", ids)
    }

    /// The same, in any dense space. A row that has no vector in an optional one gets NaNs.
    pub fn get_vectors(&self, space: &str, ids: &[u64]) -> Result<Vec<f32>> {
        const NAME: &str = "Index::get_vectors";
        let mut values = filled(
            NAME,
            ids.len(),
            self.layout().find(NAME, space)?.space.item_length(),
            0.0,
        )?;
        self.get_into(space, ids, &mut values).map(|()| values)
    }

    /// The same, into the caller's buffer, which must have just their size.
    pub fn get_into(&self, space: &str, ids: &[u64], values: &mut [f32]) -> Result<()> {
        let call = self.blocking_call("Index::get_into")?;
        let found = self.layout().find(call.name(), space)?;
        let (length, count, dim) = (values.len(), ids.len(), found.space.item_length());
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
        let (index, stream, count) = (self.as_raw(), call.stream(), ids.len() as u64);
        let (mut values, counts) = read_lists(call.name(), ids.len(), |capacity, offsets| {
            let mut values = filled(call.name(), capacity, space.dim, 0.0)?;
            let start = values.as_mut_ptr().cast();
            // SAFETY: there is room for `capacity` vectors, and for the offsets.
            check(unsafe {
                cgrt_index_get_tokens(
                    index,
                    stream,
                    c_name,
                    count,
                    ids.as_ptr(),
                    capacity as u64,
                    start,
                    offsets,
                )
            })
            .map(|()| values)
        })?;
        values.truncate(counts.iter().sum::<usize>() * space.dim);
        Ok(Tokens { values, counts })
    }

    /// Their terms, in a sparse space.
    pub fn get_terms(&self, space: &str, ids: &[u64]) -> Result<Terms> {
        let call = self.blocking_call("Index::get_terms")?;
        let (name, space) = (call.name(), self.layout().find(call.name(), space)?.c_name);
        let ((mut terms, mut weights), counts) =
            read_lists(name, ids.len(), |capacity, offsets| {
                let mut items = (
                    filled(name, capacity, 1, 0)?,
                    filled(name, capacity, 1, 0.0)?,
                );
                // SAFETY: there is room for `capacity` terms and weights, and for the offsets.
                check(unsafe {
                    cgrt_index_get_terms(
                        self.as_raw(),
                        call.stream(),
                        space,
                        ids.len() as u64,
                        ids.as_ptr(),
                        capacity as u64,
                        items.0.as_mut_ptr(),
                        items.1.as_mut_ptr(),
                        offsets,
                    )
                })
                .map(|()| items)
            })?;
        terms.truncate(counts.iter().sum());
        weights.truncate(terms.len());
        Ok(Terms {
            terms,
            weights,
            counts,
        })
    }

    /// One attribute of the rows that have these ids.
    pub fn get_attribute(&self, attribute: &str, ids: &[u64]) -> Result<Vec<u64>> {
        self.get_typed_attribute(attribute, ids)
    }

    /// The same, as numbers of any type.
    pub fn get_typed_attribute<T: Number>(&self, attribute: &str, ids: &[u64]) -> Result<Vec<T>> {
        let call = self.blocking_call("Index::get_attribute")?;
        let (found, count) = (
            self.layout().find_attribute(call.name(), attribute)?,
            ids.len() as u64,
        );
        let mut values = filled(call.name(), ids.len(), 1, 0)?;
        let (index, stream, start) = (self.as_raw(), call.stream(), values.as_mut_ptr());
        // SAFETY: there is room for a value for each id.
        check(unsafe {
            cgrt_index_get_attribute(index, stream, found.c_name, count, ids.as_ptr(), start)
        })?;
        values
            .into_iter()
            .map(|bits| found.read(call.name(), bits))
            .collect()
    }
}
