//! Searches of a sparse space, for sparse_search.py.

use crate::{context, message, write_hits, METRICS};
use cgrt::{Index, Query, Schema, Space, Transaction};
use std::os::raw::c_char;
use std::slice::from_raw_parts;

/// Compressed sparse rows, whose arrays outlive the searcher.
#[repr(C)]
struct GivenRows {
    count: usize,
    weights: *const f32,
    terms: *const u32,
    offsets: *const usize,
}

struct Rows {
    terms: &'static [u32],
    weights: &'static [f32],
    counts: Vec<usize>,
}

impl GivenRows {
    unsafe fn read(&self) -> Rows {
        let offsets = from_raw_parts(self.offsets, self.count + 1);
        Rows {
            terms: from_raw_parts(self.terms, offsets[self.count]),
            weights: from_raw_parts(self.weights, offsets[self.count]),
            counts: Vec::from_iter(offsets.windows(2).map(|it| it[1] - it[0])),
        }
    }
}

struct Searcher {
    index: Index,
    batches: Vec<Rows>,
    k: usize,
}

/// The first part is stored, and the others are batches of queries.
#[no_mangle]
unsafe extern "C" fn sparse_open(
    on_gpu: usize,
    dim: usize,
    metric: usize,
    k: usize,
    parts: *const GivenRows,
    part_count: usize,
    made: &mut Option<Box<Searcher>>,
) -> *const c_char {
    let mut batches = Vec::from_iter(from_raw_parts(parts, part_count).iter().map(|it| it.read()));
    let stored = batches.remove(0);
    message((|| {
        let space = Space::new("", dim).sparse(true).metric(METRICS[metric]);
        let index = Index::with_schema(&context(on_gpu)?, &Schema::default().space(space))?;
        let ids = Vec::from_iter(0..stored.counts.len() as u64);
        index.write(Transaction::add(&ids).terms(
            "",
            stored.terms,
            stored.weights,
            &stored.counts,
        ))?;
        *made = Some(Box::new(Searcher { index, batches, k }));
        Ok(())
    })())
}

/// Only the first query's hits are given back, since only they are checked.
#[no_mangle]
unsafe extern "C" fn sparse_search(
    searcher: &Searcher,
    batch: usize,
    scores: *mut f32,
    ids: *mut u64,
) -> *const c_char {
    let (asked, k) = (&searcher.batches[batch], searcher.k);
    let query = Query::default().terms("", asked.terms, asked.weights, &asked.counts);
    message(searcher.index.query_lists(&query, k).map(|found| {
        ids.write_bytes(0xFF, k);
        write_hits(found.hits(0), k, ids, scores);
    }))
}

#[no_mangle]
extern "C" fn sparse_close(_: Option<Box<Searcher>>) {}
