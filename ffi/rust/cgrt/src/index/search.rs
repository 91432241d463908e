//! The short searches, for an index of one dense space.

use crate::{Error, Hit, Index, Query, Result, Vectors};

/// These are [`query`](Self::query) with no filter.
impl Index {
    /// The best `k` rows for one query.
    pub fn search(&self, query: &[f32], k: usize) -> Result<Vec<Hit>> {
        const NAME: &str = "Index::search";
        let (length, dim) = (query.len(), self.only_dense_space(NAME)?.dim);
        if length != dim {
            let cause = format!("the query has {length} values, but the index has {dim}");
            return Err(Error::invalid(NAME, cause));
        }
        Ok(self.best_rows(NAME, &Query::new(query), k)?.swap_remove(0))
    }

    /// The best `k` rows for each of many queries, at far less cost for each.
    pub fn search_batch<'a>(
        &self,
        queries: impl Into<Vectors<'a>>,
        k: usize,
    ) -> Result<Vec<Vec<Hit>>> {
        const NAME: &str = "Index::search_batch";
        self.only_dense_space(NAME)?;
        self.best_rows(NAME, &Query::new(queries), k)
    }
}
