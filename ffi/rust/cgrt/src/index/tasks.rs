//! An index's calls as futures.

use super::hits::{require_no_nan, Lists};
use super::query::Detached;
use crate::call::Call;
use crate::callback::run_lone_callback;
use crate::completion::Promise;
use crate::error::check;
use crate::{Hit, Index, Query, Result, Stream, Task};
use cgrt_sys::*;
use std::ffi::c_void;
use std::ptr::null_mut;

/// A search in the library's queue, with all that it reads and writes.
struct Queued<T> {
    name: &'static str,
    promise: Promise<T>,
    found: Lists,
    may_not_be_finite: bool,
    convert: fn(Vec<Vec<Hit>>) -> T,
    /// What the library uses until it calls `finish`.
    borrowed: (Detached, Index, Stream),
}

unsafe extern "C" fn is_awaited<T>(_done: u64, _total: u64, data: *mut c_void) -> bool {
    // SAFETY: it lives until `finish`, which the library calls last.
    unsafe { &(*data.cast::<Queued<T>>()).promise }.is_awaited()
}

unsafe extern "C" fn finish<T>(error: *mut cgrt_error, data: *mut c_void) {
    // SAFETY: `queue_search` boxed it, and the library calls this once.
    let queued = unsafe { Box::from_raw(data.cast::<Queued<T>>()) };
    // As a callback, so that a last handle is not destroyed on the library's own thread.
    run_lone_callback(move || {
        let queued = *queued;
        // First, so that whoever is woken finds the index and its context free of this search.
        drop(queued.borrowed);
        let found = queued.found;
        let checked = if queued.may_not_be_finite {
            &found.scores[..]
        } else {
            &[]
        };
        let outcome = check(error).and_then(|()| require_no_nan(queued.name, checked, found.k));
        queued
            .promise
            .fulfil(outcome.map(|()| (queued.convert)(found.into_hits())));
    });
}

/// The futures work on any executor.
impl Index {
    /// [`search`](Self::search), as [`query_async`](Self::query_async) runs it.
    pub fn search_async(&self, query: &[f32], k: usize) -> Task<Vec<Hit>> {
        const NAME: &str = "Index::search_async";
        self.require_one_query(NAME, query)
            .and_then(|()| {
                self.queue_search(NAME, &Query::new(query), k, |mut it| it.swap_remove(0))
            })
            .unwrap_or_else(Task::failed)
    }

    /// [`query`](Self::query), as a future that needs no thread. The query is copied, and its
    /// vectors must be on the host.
    ///
    /// It waits for no stream and no write, and shares a scan with other searches where it can. If
    /// the future is dropped before the search starts, it never runs.
    pub fn query_async(&self, query: &Query, k: usize) -> Task<Vec<Vec<Hit>>> {
        self.queue_search("Index::query_async", query, k, |lists| lists)
            .unwrap_or_else(Task::failed)
    }

    fn queue_search<T: Send + 'static>(
        &self,
        name: &'static str,
        query: &Query,
        k: usize,
        convert: fn(Vec<Vec<Hit>>) -> T,
    ) -> Result<Task<T>> {
        // The stream gives only its priority and partition. A spare one cannot be in a capture.
        let mut call = Call::beside(&self.stream, name)?;
        let may_not_be_finite = query.may_not_be_finite();
        let (desc, query) = query.detach(&mut call, self.layout())?;
        let mut found = Lists::empty(name, desc.query_count as usize, k)?;
        let (ids, scores) = (found.ids.as_mut_ptr(), found.scores.as_mut_ptr());
        let (task, promise) = Task::promised();
        let queued = Box::into_raw(Box::new(Queued {
            name,
            promise,
            found,
            may_not_be_finite,
            convert,
            borrowed: (query, self.clone(), call.running_stream().clone()),
        }));
        let desc = cgrt_query_desc {
            k: k as u64,
            progress: Some(is_awaited::<T>),
            on_done: Some(finish::<T>),
            user_data: queued.cast(),
            ..desc
        };
        // SAFETY: the arrays have the shapes described, and `queued` keeps them until `finish`.
        let outcome = check(unsafe {
            cgrt_index_query(self.as_raw(), call.stream(), &desc, ids, scores, null_mut())
        });
        if outcome.is_err() {
            // SAFETY: it was not queued.
            drop(unsafe { Box::from_raw(queued) });
        }
        outcome.map(|()| task)
    }

    /// Runs any blocking calls, such as writes and saves, on a thread of their own. They run even
    /// if the future is dropped, so that no write is lost.
    pub fn spawn<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&mut Index) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let mut index = self.clone();
        Task::spawn("Index::spawn", move || calls(&mut index))
    }
}
