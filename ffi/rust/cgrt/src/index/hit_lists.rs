//! Many hits, left where the search put them.

use super::hits::{paired, Lists};
use crate::error::check;
use crate::handle::{defaults, Handle};
use crate::{Error, ErrorCode, Hit, Result};
use cgrt_sys::*;
use std::fmt;
use std::slice::from_raw_parts;

/// A list of hits for each query, in a few flat arrays. For a large result, making a `Vec` of each
/// list takes longer than the search does.
///
/// ```
/// use cgrt::{Context, Index, Metric, Query};
///
/// let index = Index::new(&Context::new()?, 1, Metric::Dot)?;
/// index.add(&[10, 20, 30], &[1.0, 2.0, 3.0])?;
/// let found = index.range_lists(&Query::new(&[1.0, 0.5]), 1.5)?;
/// assert_eq!(found.ids(0), [30, 20]);
/// assert_eq!(found.scores(1), [1.5]);
/// # Ok::<(), cgrt::Error>(())
/// ```
pub struct HitLists(Form);

enum Form {
    Padded(Lists),
    EndToEnd(LibraryLists),
}

struct LibraryLists {
    info: cgrt_hits_info,
    _owner: Handle<cgrt_hits>,
}

// SAFETY: `info` points only into the handle's arrays, which never change.
unsafe impl Send for LibraryLists {}
// SAFETY: as above.
unsafe impl Sync for LibraryLists {}

impl LibraryLists {
    /// # Safety
    /// It must be null, or an array of the handle with so many values.
    unsafe fn array<T>(&self, start: *const T, length: u64) -> &[T] {
        if start.is_null() {
            return &[];
        }
        // SAFETY: as the caller promises.
        unsafe { from_raw_parts(start, length as usize) }
    }

    fn list(&self, number: usize) -> (&[u64], &[f32]) {
        // SAFETY: the arrays have these lengths.
        unsafe {
            let limits = self.array(self.info.limits, self.info.query_count + 1);
            let (start, end) = (limits[number] as usize, limits[number + 1]);
            let ids = self.array(self.info.ids, end);
            (&ids[start..], &self.array(self.info.scores, end)[start..])
        }
    }
}

/// A list's number must be below [`len`](Self::len). Any other panics, as with a slice.
impl HitLists {
    pub(super) fn padded(lists: Lists) -> Self {
        Self(Form::Padded(lists))
    }

    pub(super) fn adopt(handle: Handle<cgrt_hits>) -> Result<Self> {
        let mut info = defaults();
        // SAFETY: the handle is live.
        check(unsafe { cgrt_hits_get_info(handle.raw(), &mut info) })?;
        Ok(Self(Form::EndToEnd(LibraryLists {
            info,
            _owner: handle,
        })))
    }

    /// The number of lists.
    pub fn len(&self) -> usize {
        match &self.0 {
            Form::Padded(lists) => lists.ids.len() / lists.k,
            Form::EndToEnd(lists) => lists.info.query_count as usize,
        }
    }

    /// Whether there were no queries.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn list(&self, number: usize) -> (&[u64], &[f32]) {
        match &self.0 {
            Form::Padded(lists) => lists.list(number),
            Form::EndToEnd(lists) => lists.list(number),
        }
    }

    /// The ids of a list, best first.
    pub fn ids(&self, list: usize) -> &[u64] {
        self.list(list).0
    }

    /// Their scores.
    pub fn scores(&self, list: usize) -> &[f32] {
        self.list(list).1
    }

    /// Both together.
    pub fn hits(&self, list: usize) -> impl ExactSizeIterator<Item = Hit> + '_ {
        paired(self.list(list))
    }

    /// For a neighbour graph, the row that each list belongs to. Otherwise it is empty.
    pub fn row_ids(&self) -> &[u64] {
        match &self.0 {
            Form::Padded(_) => &[],
            // SAFETY: it is null, or has an id for each list.
            Form::EndToEnd(it) => unsafe { it.array(it.info.query_ids, it.info.query_count) },
        }
    }

    pub(super) fn copy_of(&self, name: &str, list: usize) -> Result<Vec<Hit>> {
        let mut hits = Vec::new();
        hits.try_reserve_exact(self.ids(list).len()).map_err(|_| {
            let total: usize = (0..self.len()).map(|each| self.ids(each).len()).sum();
            let cause = format!("the host has no room for {total} hits");
            Error::new(ErrorCode::OutOfMemory, name, cause)
        })?;
        hits.extend(self.hits(list));
        Ok(hits)
    }
}

impl fmt::Debug for HitLists {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists = (0..self.len()).map(|list| Vec::from_iter(self.hits(list)));
        formatter.debug_list().entries(lists).finish()
    }
}
