//! What searches find.

use crate::element::{filled, with_room};
use crate::error::check;
use crate::handle::defaults;
use crate::{Error, Metric, Result};
use cgrt_sys::*;

/// A row that a search found.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Hit {
    /// The id that it was added under.
    pub id: u64,
    /// By the index's metric.
    pub score: f32,
}

/// A row and its nearest others, in the neighbour graph.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Neighbours {
    /// The row.
    pub id: u64,
    /// Best first.
    pub hits: Vec<Hit>,
}

/// Lists of `k` hits in the library's form, on the host.
pub(super) struct Lists {
    pub ids: Vec<u64>,
    pub scores: Vec<f32>,
    pub k: usize,
}

fn require_k(name: &str, k: usize) -> Result<()> {
    if (1..=CGRT_SEARCH_MAX_K as usize).contains(&k) {
        return Ok(());
    }
    let cause = format!("k is {k}; it must be 1 to {CGRT_SEARCH_MAX_K}");
    Err(Error::invalid(name, cause))
}

impl Lists {
    pub fn empty(name: &str, count: usize, k: usize) -> Result<Self> {
        require_k(name, k)?;
        Ok(Self {
            ids: filled(name, count, k, u64::MAX)?,
            scores: filled(name, count, k, f32::NAN)?,
            k,
        })
    }

    /// Filling them first would fault every page on this thread, where a search uses many.
    ///
    /// # Safety
    /// If `search` succeeds, it must have written `count` x `k` ids and scores.
    pub unsafe fn written_by(
        name: &str,
        count: usize,
        k: usize,
        search: impl FnOnce(*mut u64, *mut f32) -> Result<()>,
    ) -> Result<Self> {
        require_k(name, k)?;
        let (mut ids, mut scores) = (with_room(name, count, k)?, with_room(name, count, k)?);
        search(ids.as_mut_ptr(), scores.as_mut_ptr())?;
        // SAFETY: as the caller promises.
        unsafe {
            ids.set_len(count * k);
            scores.set_len(count * k);
        }
        Ok(Self { ids, scores, k })
    }

    /// Without its padding.
    pub fn list(&self, number: usize) -> (&[u64], &[f32]) {
        let ids = &self.ids[number * self.k..][..self.k];
        let count = ids.partition_point(|&id| id != u64::MAX);
        (&ids[..count], &self.scores[number * self.k..][..count])
    }

    pub fn into_hits(self) -> Vec<Vec<Hit>> {
        let lists = (0..self.ids.len() / self.k).map(|number| self.list(number));
        lists.map(|list| paired(list).collect()).collect()
    }
}

pub(super) fn paired<'a>(
    (ids, scores): (&'a [u64], &'a [f32]),
) -> impl ExactSizeIterator<Item = Hit> + 'a {
    ids.iter()
        .zip(scores)
        .map(|(&id, &score)| Hit { id, score })
}

/// The library gives NaN scores to a query that is not finite. Each query has `each` scores.
pub(super) fn require_no_nan(name: &str, scores: &[f32], each: usize) -> Result<()> {
    match scores
        .iter()
        .step_by(each.max(1))
        .position(|it| it.is_nan())
    {
        Some(query) => {
            let cause = format!("query {query} has a NaN or an infinity");
            Err(Error::invalid(name, cause))
        }
        None => Ok(()),
    }
}

/// Merges what several indexes found for one query into what one index of all their rows would.
/// Each list is best first. A row that several hold, under one id, counts once.
pub fn merge_hits(lists: &[impl AsRef<[Hit]>], metric: Metric, k: usize) -> Result<Vec<Hit>> {
    const NAME: &str = "merge_hits";
    let list_count = lists.len().max(1);
    let mut given = Lists::empty(NAME, list_count, k)?;
    let mut merged = Lists::empty(NAME, 1, k)?;
    for (number, list) in lists.iter().enumerate() {
        for (place, hit) in (number * k..).zip(list.as_ref().iter().take(k)) {
            (given.ids[place], given.scores[place]) = (hit.id, hit.score);
        }
    }
    let desc = cgrt_merge_desc {
        list_count: list_count as u64,
        query_count: 1,
        k: k as u64,
        metric: metric as u32,
        ..defaults()
    };
    let (ids, scores) = (merged.ids.as_mut_ptr(), merged.scores.as_mut_ptr());
    // SAFETY: the arrays have the shapes described.
    check(unsafe {
        cgrt_search_merge(
            &desc,
            given.ids.as_ptr(),
            given.scores.as_ptr(),
            ids,
            scores,
            std::ptr::null_mut(),
        )
    })?;
    Ok(merged.into_hits().swap_remove(0))
}
