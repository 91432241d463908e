//! One search of rows that are in no index.

use super::hits::{require_no_nan, Lists};
use crate::call::Call;
use crate::error::check;
use crate::handle::defaults;
use crate::{Context, Error, Hit, Metric, Result, StreamRole, Vectors};
use cgrt_sys::*;

/// The best `k` of `rows` for each query, with no index to keep. A hit's id is its row's number.
///
/// It finds what an [`Index`](crate::Index) of those rows would.
///
/// ```
/// use cgrt::{knn, Context, Metric};
///
/// let rows = [1.0, 0.0, 0.0, 1.0, 1.0, 1.0];
/// let hits = knn(&Context::new()?, &[2.0, 3.0], &rows, 2, Metric::Cosine, 1)?;
/// assert_eq!(hits[0][0].id, 2);
/// # Ok::<(), cgrt::Error>(())
/// ```
pub fn knn<'a>(
    context: &Context,
    queries: impl Into<Vectors<'a>>,
    rows: impl Into<Vectors<'a>>,
    dim: usize,
    metric: Metric,
    k: usize,
) -> Result<Vec<Vec<Hit>>> {
    const NAME: &str = "knn";
    if dim == 0 {
        return Err(Error::invalid(
            NAME,
            "dim is 0; a vector has at least one value",
        ));
    }
    let stream = context.stream(StreamRole::Similarity)?;
    let mut call = Call::beside(&stream, NAME)?;
    let queries = queries.into().read(&mut call, dim, || "queries".into())?;
    let rows = rows.into().read(&mut call, dim, || "rows".into())?;
    let mut found = Lists::empty(NAME, queries.count, k)?;
    let desc = cgrt_knn_desc {
        query_count: queries.count as u64,
        row_count: rows.count as u64,
        dim: dim as u64,
        k: k as u64,
        query_ld: queries.ld,
        row_ld: rows.ld,
        metric: metric as u32,
        ..defaults()
    };
    let (ids, scores) = (found.ids.as_mut_ptr(), found.scores.as_mut_ptr());
    // SAFETY: the arrays have the shapes described, and the call is done on return.
    check(unsafe { cgrt_knn(call.stream(), &desc, queries.start, rows.start, ids, scores) })?;
    require_no_nan(NAME, &found.scores, k)?;
    Ok(found.into_hits())
}
