//! Searching an index of one space, with no filter but a list of ids.

use super::hits::Lists;
use super::vectors::Rows;
use crate::call::Call;
use crate::error::check;
use crate::handle::defaults;
use crate::tracker::Access;
use crate::{Error, Hit, Index, Matrix, MatrixMut, Result, Task, Vectors};
use cgrt_sys::*;

settings! {
    /// What [`Index::search_into`] may also take.
    #[derive(Debug)]
    SearchOptions<'a> {} optional {
        /// The only ids to search. Such a search waits for its stream, and cannot be captured.
        candidates: &'a [u64],
        /// Gets each query's number of hits.
        counts: MatrixMut<'a, u64>,
    }
}

/// Device memory for a search's results, checked and claimed for a call.
pub(super) struct Outputs {
    pub k: usize,
    pub ids: *mut u64,
    pub scores: *mut f32,
    pub counts: *mut u64,
}

/// The result points into `candidates`.
fn describe(queries: &Rows, k: usize, candidates: Option<&[u64]>) -> cgrt_search_desc {
    cgrt_search_desc {
        query_count: queries.count as u64,
        k: k as u64,
        query_ld: queries.ld,
        candidate_ids: candidates.map_or(std::ptr::null(), <[u64]>::as_ptr),
        candidate_count: candidates.map_or(0, |ids| ids.len() as u64),
        ..defaults()
    }
}

/// Hits come best first, with ties to the lower id. There are fewer than `k` if the index has fewer
/// rows, and none for a query with a NaN or an infinity, which [`query`](Self::query) refuses.
impl Index {
    /// The best `k` rows for one query.
    pub fn search(&self, query: &[f32], k: usize) -> Result<Vec<Hit>> {
        const NAME: &str = "Index::search";
        let (length, dim) = (query.len(), self.only_dense_space(NAME)?.dim);
        if length != dim {
            let cause = format!("the query has {length} values, but the index has {dim}");
            return Err(Error::invalid(NAME, cause));
        }
        Ok(self.find(NAME, query.into(), k, None)?.swap_remove(0))
    }

    /// The same, as a future for any executor. The query is copied.
    pub fn search_async(&self, query: &[f32], k: usize) -> Task<Vec<Hit>> {
        let query = query.to_vec();
        self.spawn(move |index| index.search(&query, k))
    }

    /// The best `k` rows for each of many queries, at far less cost for each.
    pub fn search_batch<'a>(
        &self,
        queries: impl Into<Vectors<'a>>,
        k: usize,
    ) -> Result<Vec<Vec<Hit>>> {
        self.find("Index::search_batch", queries.into(), k, None)
    }

    /// The same among `candidates` only, of which unknown ones are ignored.
    pub fn search_among<'a>(
        &self,
        queries: impl Into<Vectors<'a>>,
        k: usize,
        candidates: &[u64],
    ) -> Result<Vec<Vec<Hit>>> {
        self.find("Index::search_among", queries.into(), k, Some(candidates))
    }

    fn find(
        &self,
        name: &'static str,
        queries: Vectors,
        k: usize,
        candidates: Option<&[u64]>,
    ) -> Result<Vec<Vec<Hit>>> {
        let mut call = self.blocking_call(name)?;
        let dim = self.only_dense_space(name)?.dim;
        let queries = queries.read(&mut call, "queries", dim)?;
        let mut found = Lists::empty(name, queries.count, k)?;
        let desc = describe(&queries, k, candidates);
        let (ids, scores) = (found.ids.as_mut_ptr(), found.scores.as_mut_ptr());
        // SAFETY: the arrays have the shapes described. They outlive the wait below, which also
        // follows a failure, since a part of the work may have been queued.
        let queued = check(unsafe {
            cgrt_index_search(
                self.as_raw(),
                call.stream(),
                &desc,
                queries.start,
                ids,
                scores,
                std::ptr::null_mut(),
            )
        });
        queued.and(call.synchronize())?;
        Ok(found.into_hits())
    }

    /// Queues a search whose results stay on the device. `ids` and `scores` are queries by k, and
    /// are padded with `u64::MAX` and the metric's worst infinity.
    pub fn search_into(
        &self,
        queries: Matrix<f32>,
        ids: MatrixMut<u64>,
        scores: MatrixMut<f32>,
        options: SearchOptions,
    ) -> Result<()> {
        let mut call = Call::capturable(&self.stream, "Index::search_into")?;
        let dim = self.only_dense_space(call.name())?.dim;
        let queries = Vectors::Device(queries).read(&mut call, "queries", dim)?;
        let outputs = self.claim_outputs(&mut call, queries.count, ids, scores, options.counts)?;
        let desc = describe(&queries, outputs.k, options.candidates);
        // SAFETY: the arrays have the shapes described, and are claimed for the stream. The
        // candidates are read during the call.
        check(unsafe {
            cgrt_index_search(
                self.as_raw(),
                call.stream(),
                &desc,
                queries.start,
                outputs.ids,
                outputs.scores,
                outputs.counts,
            )
        })
    }

    /// Also makes a graph that captures the call keep the index.
    pub(super) fn claim_outputs(
        &self,
        call: &mut Call,
        query_count: usize,
        ids: MatrixMut<u64>,
        scores: MatrixMut<f32>,
        counts: Option<MatrixMut<u64>>,
    ) -> Result<Outputs> {
        let shape @ (_, k) = (query_count, ids.as_matrix().shape().1);
        call.require_shape("ids", ids.as_matrix(), shape)?;
        call.require_shape("scores", scores.as_matrix(), shape)?;
        call.require_packed("ids", ids.as_matrix(), query_count * k)?;
        call.require_packed("scores", scores.as_matrix(), query_count * k)?;
        if let Some(counts) = &counts {
            call.require_packed("counts", counts.as_matrix(), query_count)?;
        }
        if call.is_captured() {
            call.claim(&self.tracker, Access::Read)?;
        }
        Ok(Outputs {
            k,
            ids: call.write(&ids)?.cast(),
            scores: call.write(&scores)?.cast(),
            counts: call.write_if_given(&counts)?.cast(),
        })
    }
}
