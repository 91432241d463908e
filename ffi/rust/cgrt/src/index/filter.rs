//! The ids that a query searches among, or excludes.

use crate::call::Call;
use crate::handle::Handle;
use crate::{Context, Error, Result, StreamRole};
use cgrt_sys::*;
use std::ptr::{null, null_mut};
use std::sync::Arc;

/// Ids that stay on the device, for many queries to search among or to exclude. It never changes,
/// and fits any index of its context, however that index changes. Clones share it.
#[derive(Clone, Debug)]
pub struct IdSet {
    handle: Arc<Handle<cgrt_id_set>>,
    _context: Context,
}

impl IdSet {
    /// The ids may repeat.
    pub fn new(context: &Context, ids: &[u64]) -> Result<Self> {
        let stream = context.stream(StreamRole::Similarity)?;
        let (call, count) = (Call::beside(&stream, "IdSet::new")?, ids.len() as u64);
        Ok(Self {
            // SAFETY: there are that many ids, and the call is done on return.
            handle: Handle::create(|made| unsafe {
                cgrt_id_set_create(call.stream(), count, ids.as_ptr(), made)
            })?
            .into(),
            _context: context.clone(),
        })
    }
}

/// Ids for a query to search among or to exclude. Slices, arrays, vectors and sets convert into it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Ids<'a> {
    /// Sent to the device with each query.
    List(&'a [u64]),
    /// Already there.
    Set(&'a IdSet),
}

impl<'a, T: AsRef<[u64]> + ?Sized> From<&'a T> for Ids<'a> {
    fn from(ids: &'a T) -> Self {
        Self::List(ids.as_ref())
    }
}

impl<'a> From<&'a IdSet> for Ids<'a> {
    fn from(set: &'a IdSet) -> Self {
        Self::Set(set)
    }
}

/// A list of numbers for each query, end to end. The arrays stay where they are when it is moved.
#[derive(Clone, Debug)]
pub(super) struct PerQuery {
    values: Vec<u64>,
    offsets: Vec<u64>,
}

impl PerQuery {
    pub fn new<'a>(lists: impl Iterator<Item = &'a [u64]>) -> Self {
        let (mut values, mut offsets) = (Vec::new(), vec![0]);
        for list in lists {
            values.extend_from_slice(list);
            offsets.push(values.len() as u64);
        }
        Self { values, offsets }
    }

    /// Gives the values, their number and the offsets, which the library reads for each query.
    fn describe(
        &self,
        name: &str,
        what: &str,
        query_count: usize,
    ) -> Result<(*const u64, u64, *const u64)> {
        require_one_for_each_query(name, what, &self.offsets, query_count)?;
        Ok((
            self.values.as_ptr(),
            self.values.len() as u64,
            self.offsets.as_ptr(),
        ))
    }
}

/// `offsets` divides what the method `what`_each() was given.
pub(super) fn require_one_for_each_query(
    name: &str,
    what: &str,
    offsets: &[u64],
    query_count: usize,
) -> Result<()> {
    let count = offsets.len() - 1;
    if count != query_count {
        let cause = format!("there are {query_count} queries, but {what}_each() has {count}");
        return Err(Error::invalid(name, cause));
    }
    Ok(())
}

/// What a query was given to search among, or to exclude.
#[derive(Clone, Debug, Default)]
pub(super) struct IdFilter<'a> {
    pub shared: Vec<Ids<'a>>,
    pub of_each: Vec<PerQuery>,
}

impl IdFilter<'_> {
    /// Gives the list, its length, its offsets and the set. A second list or set is refused, so
    /// that none is lost.
    pub fn describe(
        &self,
        name: &str,
        what: &str,
        query_count: usize,
    ) -> Result<(*const u64, u64, *const u64, *mut cgrt_id_set)> {
        let (mut list, mut count, mut offsets, mut set) = (null(), 0, null(), null_mut());
        let (mut lists, mut sets) = (self.of_each.len(), 0);
        if let Some(of_each) = self.of_each.first() {
            (list, count, offsets) = of_each.describe(name, what, query_count)?;
        }
        for ids in &self.shared {
            match ids {
                Ids::List(ids) => {
                    (list, count, lists) = (ids.as_ptr(), ids.len() as u64, lists + 1)
                }
                Ids::Set(ids) => (set, sets) = (ids.handle.raw(), sets + 1),
            }
        }
        if lists > 1 || sets > 1 {
            let cause = format!("{what}() takes one list and one set at most; join them first");
            return Err(Error::invalid(name, cause));
        }
        Ok((list, count, offsets, set))
    }
}
