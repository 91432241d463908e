//! Answering queries: top k, ranges, scores and the neighbour graph.

use super::callbacks::{ask_to_go_on, Callbacks};
use super::hits::{require_no_nan, Lists};
use crate::call::Call;
use crate::element::filled;
use crate::error::check;
use crate::handle::Handle;
use crate::tracker::Access;
use crate::{Error, Hit, HitLists, Index, MatrixMut, Neighbours, Query, Result, Vectors};
use cgrt_sys::*;
use std::collections::BTreeMap;
use std::ptr::null_mut;

report! {
    /// How searches have run, over the life of the index. Rank fusion counts a query for each space.
    SearchProfile from raw: cgrt_search_profile {
        /// Queries that scanned part of each code.
        coarse_queries: u64,
        /// Queries that scanned most or all of each code.
        fine_queries: u64,
        /// Queries that shared a product with the stored rows.
        product_queries: u64,
        /// Queries that scored every row in turn.
        direct_queries: u64,
        /// Rows that passed the filters, summed over queries.
        rows_searched: u64,
        /// Those that the scan kept.
        rows_kept: u64,
        /// Those that were then read in full.
        rows_read: u64,
        /// Those that were scored in float64.
        rows_in_float64: u64,
    }
}

/// One query's scores of some ids, in each space, by the name that the query gave it.
pub type SpaceScores = BTreeMap<String, Vec<f32>>;

/// Filters apply before ranking. Hits come best first, with ties to the lower id, in a list for each
/// query. A query with a NaN or an infinity is refused, by its number.
impl Index {
    /// The best `k` rows, or all that pass the filters if those are fewer.
    pub fn query(&self, query: &Query, k: usize) -> Result<Vec<Vec<Hit>>> {
        self.best_rows("Index::query", query, k)
    }

    /// The same in flat arrays, which is quicker for very many hits.
    pub fn query_lists(&self, query: &Query, k: usize) -> Result<HitLists> {
        self.best_lists("Index::query_lists", query, k)
            .map(HitLists::padded)
    }

    /// For a query on the host, the error also names the space.
    fn require_no_nan(&self, name: &str, query: &Query, scores: &[f32], each: usize) -> Result<()> {
        if !query.may_not_be_finite() {
            return Ok(());
        }
        require_no_nan(name, scores, each).map_err(|error| {
            query
                .require_finite(name, self.layout(), false)
                .err()
                .unwrap_or(error)
        })
    }

    pub(super) fn best_rows(
        &self,
        name: &'static str,
        given: &Query,
        k: usize,
    ) -> Result<Vec<Vec<Hit>>> {
        self.best_lists(name, given, k).map(Lists::into_hits)
    }

    fn best_lists(&self, name: &'static str, given: &Query, k: usize) -> Result<Lists> {
        let mut call = self.search_call(name)?;
        let mut query = given.describe(&mut call, self.layout())?;
        query.desc.k = k as u64;
        let search = |ids, scores| {
            query.run(name, |desc| {
                // SAFETY: the arrays have the shapes described. They outlive the wait, which also
                // follows a failure, since a part of the work may have been queued.
                let queued = check(unsafe {
                    cgrt_index_query(self.as_raw(), call.stream(), desc, ids, scores, null_mut())
                });
                queued.and(call.synchronize())
            })
        };
        // SAFETY: a search pads every list to k.
        let found = unsafe { Lists::written_by(name, query.desc.query_count as usize, k, search) }?;
        self.require_no_nan(name, given, &found.scores, k)?;
        Ok(found)
    }

    /// Queues a query whose vectors and results are on the device. `ids` and `scores` are queries
    /// by k, and are padded with `u64::MAX` and the metric's worst infinity. `counts` gets each
    /// query's number of hits.
    ///
    /// Nothing waits, so a query that is not finite gets NaN scores. A graph can capture it unless
    /// it has a filter, ids, groups, or a space that is optional or not dense.
    pub fn query_into(
        &self,
        query: &Query,
        ids: MatrixMut<u64>,
        scores: MatrixMut<f32>,
        counts: Option<MatrixMut<u64>>,
    ) -> Result<()> {
        let mut call = Call::capturable(&self.stream, "Index::query_into")?;
        if query.inputs().any(|it| matches!(it, Vectors::Host(_))) {
            let cause = "a queued query takes its vectors as matrices; upload them, or use query()";
            return Err(Error::invalid(call.name(), cause));
        }
        let mut query = query.describe(&mut call, self.layout())?;
        let shape @ (query_count, k) = (query.desc.query_count as usize, ids.as_matrix().shape().1);
        call.require_shape("ids", ids.as_matrix(), shape)?;
        call.require_shape("scores", scores.as_matrix(), shape)?;
        call.require_packed("ids", ids.as_matrix(), query_count * k)?;
        call.require_packed("scores", scores.as_matrix(), query_count * k)?;
        if let Some(counts) = &counts {
            call.require_packed("counts", counts.as_matrix(), query_count)?;
        }
        if call.is_captured() {
            // So that the graph keeps the index.
            call.claim(&self.tracker, Access::Read)?;
        }
        query.desc.k = k as u64;
        query.desc.flags &= !CGRT_QUERY_HOST_ARRAYS;
        let (ids, scores) = (call.write(&ids)?.cast(), call.write(&scores)?.cast());
        let counts = call.write_if_given(&counts)?.cast();
        query.run(call.name(), |desc| {
            // SAFETY: the arrays have the shapes described, and are claimed for the stream. The
            // rest is read during the call.
            check(unsafe {
                cgrt_index_query(self.as_raw(), call.stream(), desc, ids, scores, counts)
            })
        })
    }

    /// Every row within `threshold`, however many. It takes the place of the query's own.
    pub fn range_query(&self, query: &Query, threshold: f32) -> Result<Vec<Vec<Hit>>> {
        const NAME: &str = "Index::range_query";
        let lists = self.rows_within(NAME, query, threshold)?;
        (0..lists.len()).map(|it| lists.copy_of(NAME, it)).collect()
    }

    /// The same in flat arrays, which is quicker for very many hits.
    pub fn range_lists(&self, query: &Query, threshold: f32) -> Result<HitLists> {
        self.rows_within("Index::range_lists", query, threshold)
    }

    fn rows_within(&self, name: &'static str, query: &Query, threshold: f32) -> Result<HitLists> {
        let query = query.clone().threshold(threshold);
        let lists = HitLists::adopt({
            let mut call = self.search_call(name)?;
            let query = query.describe(&mut call, self.layout())?;
            query.run(name, |desc| {
                // SAFETY: the arrays have the shapes described, and the call is done on return.
                Handle::create(|made| unsafe {
                    cgrt_index_range_query(self.as_raw(), call.stream(), desc, made)
                })
            })?
        })?;
        // An empty list does not tell a NaN from a query that is far from every row.
        if (0..lists.len()).any(|list| lists.ids(list).is_empty()) {
            query.require_finite(name, self.layout(), false)?;
            if query.has_device_inputs() {
                self.best_lists(name, &query, 1)?;
            }
        }
        Ok(lists)
    }

    /// The scores of stored rows, in the order of `ids`, for one query after the other. The query
    /// has no filter, threshold or rank fusion. A row with no vector gets the worst infinity.
    pub fn score(&self, query: &Query, ids: &[u64]) -> Result<Vec<f32>> {
        self.score_ids("Index::score", query, ids, None, false)
            .map(|(_, scores)| scores)
    }

    /// The same, where each query has `count` ids of its own. `u64::MAX` pads a shorter list, and
    /// gets the worst infinity.
    pub fn score_own(&self, query: &Query, ids: &[u64], count: usize) -> Result<Vec<f32>> {
        self.score_ids("Index::score_own", query, ids, Some(count), false)
            .map(|(_, scores)| scores)
    }

    /// For each query and each of its spaces, by name, that space's own scores of `ids`. Weights do
    /// not matter. A score is NaN where the id or its vector is missing.
    pub fn score_each(&self, query: &Query, ids: &[u64]) -> Result<Vec<SpaceScores>> {
        self.score_spaces("Index::score_each", query, ids, None)
    }

    /// The same, where each query has `count` ids of its own.
    pub fn score_each_own(
        &self,
        query: &Query,
        ids: &[u64],
        count: usize,
    ) -> Result<Vec<SpaceScores>> {
        self.score_spaces("Index::score_each_own", query, ids, Some(count))
    }

    fn score_spaces(
        &self,
        name: &'static str,
        query: &Query,
        ids: &[u64],
        own_count: Option<usize>,
    ) -> Result<Vec<SpaceScores>> {
        let (query_count, scores) = self.score_ids(name, query, ids, own_count, true)?;
        let (count, mut rest) = (own_count.unwrap_or(ids.len()), &scores[..]);
        let mut next_list = |space: &str| {
            let list;
            (list, rest) = rest.split_at(count);
            (space.to_owned(), list.to_vec())
        };
        let lists = (0..query_count).map(|_| query.space_names().map(&mut next_list).collect());
        Ok(lists.collect())
    }

    /// Gives the number of queries, and their scores.
    fn score_ids(
        &self,
        name: &'static str,
        given: &Query,
        ids: &[u64],
        own_count: Option<usize>,
        in_each_space: bool,
    ) -> Result<(usize, Vec<f32>)> {
        let mut call = self.search_call(name)?;
        let mut query = given.describe(&mut call, self.layout())?;
        let (query_count, count) = (
            query.desc.query_count as usize,
            own_count.unwrap_or(ids.len()),
        );
        if own_count.is_some() {
            if query_count.checked_mul(count) != Some(ids.len()) {
                let length = ids.len();
                let cause =
                    format!("there are {length} ids, but there must be {query_count} x {count}");
                return Err(Error::invalid(name, cause));
            }
            query.desc.flags |= CGRT_QUERY_OWN_IDS;
        }
        let mut lists = query_count;
        if in_each_space {
            if query.desc.space_count == 0 {
                return Err(Error::invalid(
                    name,
                    "name the spaces to score, with space()",
                ));
            }
            query.desc.flags |= CGRT_QUERY_EACH_SPACE;
            lists = lists.saturating_mul(query.desc.space_count as usize);
        }
        let mut scores = filled(name, lists, count, 0.0)?;
        let (ids, start) = (ids.as_ptr(), scores.as_mut_ptr());
        query.run(name, |desc| {
            // SAFETY: the arrays have the shapes described, and outlive the wait.
            let queued = check(unsafe {
                cgrt_index_score(self.as_raw(), call.stream(), desc, count as u64, ids, start)
            });
            queued.and(call.synchronize())
        })?;
        if !in_each_space {
            self.require_no_nan(name, given, &scores, count)?;
        } else if scores.iter().any(|score| score.is_nan()) {
            given.require_finite(name, self.layout(), true)?;
        }
        Ok((query_count, scores))
    }

    /// Each row's best `k` among the others, by rising id.
    ///
    /// The query gives spaces, filters and a threshold, but no vectors: for one space,
    /// `Query::default()` will do. `progress` is told how many rows are done, and how many there
    /// are. Returning false stops the call, with [`Cancelled`](crate::ErrorCode::Cancelled).
    pub fn neighbour_graph(
        &self,
        query: &Query,
        k: usize,
        progress: impl FnMut(u64, u64) -> bool,
    ) -> Result<Vec<Neighbours>> {
        const NAME: &str = "Index::neighbour_graph";
        let lists = self.link_rows(NAME, query, k, progress)?;
        let line = |(list, &id)| {
            let hits = lists.copy_of(NAME, list)?;
            Ok(Neighbours { id, hits })
        };
        lists.row_ids().iter().enumerate().map(line).collect()
    }

    /// The same in flat arrays, which is quicker for very many hits.
    pub fn neighbour_lists(
        &self,
        query: &Query,
        k: usize,
        progress: impl FnMut(u64, u64) -> bool,
    ) -> Result<HitLists> {
        self.link_rows("Index::neighbour_lists", query, k, progress)
    }

    fn link_rows(
        &self,
        name: &'static str,
        query: &Query,
        k: usize,
        mut progress: impl FnMut(u64, u64) -> bool,
    ) -> Result<HitLists> {
        let mut go_on = |done, total| {
            progress(done, total) && query.progress.iter().all(|hook| hook.0(done, total))
        };
        let lists = Callbacks::with_progress(&mut go_on).run(name, |data| {
            let mut call = self.blocking_call(name)?;
            let mut query = query.describe(&mut call, self.layout())?;
            query.desc.k = k as u64;
            let (index, stream) = (self.as_raw(), call.stream());
            // SAFETY: all of them outlive the call, which is done on return.
            Handle::create(|made| unsafe {
                cgrt_index_neighbour_graph(
                    index,
                    stream,
                    &query.desc,
                    Some(ask_to_go_on),
                    data,
                    made,
                )
            })
        })?;
        HitLists::adopt(lists)
    }

    /// Waits for queued searches, and tells which plans ran and how many rows each stage kept.
    pub fn search_profile(&self) -> Result<SearchProfile> {
        let call = Call::uncaptured(&self.stream, "Index::search_profile")?;
        // SAFETY: the handles are live.
        SearchProfile::read(|profile| unsafe {
            cgrt_index_get_search_profile(self.as_raw(), call.stream(), profile)
        })
    }
}
