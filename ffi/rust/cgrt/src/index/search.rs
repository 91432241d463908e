//! The short searches, for an index of one dense space.

use crate::{Error, Hit, Index, Query, Result, Vectors};

/// These are [`query`](Self::query) with no filter.
impl Index {
    pub(super) fn require_one_query(&self, name: &str, query: &[f32]) -> Result<()> {
        let (length, dim) = (query.len(), self.only_dense_space(name)?.dim);
        if length != dim {
            let cause = format!("the query has {length} values, but the index has {dim}");
            return Err(Error::invalid(name, cause));
        }
        Ok(())
    }

    /// The best `k` rows for one query.
    pub fn search(&self, query: &[f32], k: usize) -> Result<Vec<Hit>> {
        const NAME: &str = "Index::search";
        self.require_one_query(NAME, query)?;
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
