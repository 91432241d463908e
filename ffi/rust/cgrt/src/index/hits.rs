//! What searches find.

use crate::element::filled;
use crate::error::check;
use crate::handle::{defaults, Handle};
use crate::{Error, ErrorCode, Metric, Result};
use cgrt_sys::*;
use std::slice::from_raw_parts;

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

impl Lists {
    pub fn empty(name: &str, count: usize, k: usize) -> Result<Self> {
        if !(1..=CGRT_SEARCH_MAX_K as usize).contains(&k) {
            let cause = format!("k is {k}; it must be 1 to {CGRT_SEARCH_MAX_K}");
            return Err(Error::invalid(name, cause));
        }
        Ok(Self {
            ids: filled(name, count, k, u64::MAX)?,
            scores: filled(name, count, k, f32::NAN)?,
            k,
        })
    }

    pub fn into_hits(self) -> Vec<Vec<Hit>> {
        let without_padding = |(ids, scores): (&[u64], &[f32])| {
            let hits = ids
                .iter()
                .zip(scores)
                .map(|(&id, &score)| Hit { id, score });
            hits.take_while(|hit| hit.id != u64::MAX).collect()
        };
        self.ids
            .chunks(self.k)
            .zip(self.scores.chunks(self.k))
            .map(without_padding)
            .collect()
    }
}

/// The library gives NaN scores to a query that is not finite. Each query has `each` scores.
pub(super) fn require_no_nan(name: &str, scores: &[f32], each: usize) -> Result<()> {
    match scores.iter().position(|score| score.is_nan()) {
        Some(place) => {
            let cause = format!("query {} has a NaN or an infinity", place / each);
            Err(Error::invalid(name, cause))
        }
        None => Ok(()),
    }
}

/// Copies the library's lists of any length, each with the id of its row if it has one.
pub(super) fn copy_lists(name: &str, lists: &Handle<cgrt_hits>) -> Result<Vec<Neighbours>> {
    let mut info = defaults();
    // SAFETY: the handle is live.
    check(unsafe { cgrt_hits_get_info(lists.raw(), &mut info) })?;
    let copy_list = |number: usize| {
        // SAFETY: the handle owns arrays of these lengths. Empty ones, which may be null, are not
        // touched.
        unsafe {
            let limits = from_raw_parts(info.limits.add(number), 2);
            let (places, mut hits) = (limits[0] as usize..limits[1] as usize, Vec::new());
            hits.try_reserve_exact(places.len()).map_err(|_| {
                let total = *info.limits.add(info.query_count as usize);
                let cause = format!("the host has no room for {total} hits");
                Error::new(ErrorCode::OutOfMemory, name, cause)
            })?;
            hits.extend(places.map(|place| Hit {
                id: *info.ids.add(place),
                score: *info.scores.add(place),
            }));
            let has_ids = !info.query_ids.is_null();
            let id = if has_ids {
                *info.query_ids.add(number)
            } else {
                u64::MAX
            };
            Ok(Neighbours { id, hits })
        }
    };
    (0..info.query_count as usize).map(copy_list).collect()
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
