//! An agent's whole request: rank fusion under a filter, each space's scores, and MaxSim.

use crate::{median, message};
use cgrt::Condition::{AnyBits, GreaterOrEqual, NotEqual};
use cgrt::{
    AttributeType, Context, Filter, Hit, Index, Matrix, Metric, Placement, Query, Result, Schema,
    Space, SpaceScores, Transaction, Vectors,
};
use std::future::Future;
use std::os::raw::c_char;
use std::slice::from_raw_parts;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::Instant;

#[repr(u64)]
#[derive(Clone, Copy, PartialEq)]
#[allow(dead_code)]
enum Kind {
    Dense,
    Sparse,
    Tokens,
}

/// Some rows or a query in one space, as rust_cases.py lays them out.
#[repr(C)]
#[derive(Clone, Copy)]
struct Part {
    kind: Kind,
    dim: usize,
    rows: usize,
    /// Vectors, tokens or terms, in all.
    items: usize,
    values: usize,
    terms: usize,
    counts: usize,
    weight: f64,
}

/// A part's arrays outlive it.
impl Part {
    fn values(&self, each: usize) -> &'static [f32] {
        unsafe { from_raw_parts(self.values as _, self.items * each) }
    }

    fn on_device(&self) -> Vectors<'static> {
        unsafe { Matrix::from_raw(self.values as _, self.items, self.dim, self.dim) }.into()
    }

    fn terms(&self) -> &'static [u32] {
        unsafe { from_raw_parts(self.terms as _, self.items) }
    }

    fn counts(&self) -> &'static [usize] {
        unsafe { from_raw_parts(self.counts as _, self.rows) }
    }
}

/// Each is named by its number.
fn schema_of(parts: &[Part]) -> Schema {
    let space = |(number, part): (usize, &Part)| {
        let space = Space::new(&number.to_string(), part.dim);
        match part.kind {
            Kind::Sparse => space.sparse(true).metric(Metric::Dot),
            kind => space
                .tokens(kind == Kind::Tokens)
                .placement(Placement::Host),
        }
    };
    Schema::default()
        .spaces(parts.iter().enumerate().map(space).collect())
        .attribute("session")
        .attribute("flags")
        .typed_attribute("time", AttributeType::I64)
}

/// A row's attributes follow from its id, so that rust_cases.py knows which rows pass the filter.
fn add(index: &Index, parts: &[Part]) -> Result<()> {
    let first = index.info()?.next_id;
    let ids = Vec::from_iter(first..first + parts[0].rows as u64);
    let sessions = Vec::from_iter(ids.iter().map(|id| id % 97));
    let flags = Vec::from_iter(ids.iter().map(|id| u64::from(id % 19 == 1)));
    let mut change = Transaction::add(&ids)
        .attribute("session", &sessions)
        .attribute("flags", &flags)
        .attribute("time", &ids);
    for (part, Space { name, .. }) in parts.iter().zip(&index.schema().spaces) {
        change = match part.kind {
            Kind::Dense => change.vectors(name, part.on_device()),
            Kind::Sparse => change.terms(name, part.terms(), part.values(1), part.counts()),
            Kind::Tokens => change.tokens(name, part.on_device(), part.counts()),
        };
    }
    index.write(change).map(drop)
}

fn query_of<'a>(index: &'a Index, parts: &[Part]) -> Query<'a> {
    let ask = |query: Query<'a>, (part, Space { name, .. }): (&Part, &'a Space)| {
        let query = match part.kind {
            Kind::Dense => query.vectors(name, part.values(part.dim)),
            Kind::Sparse => query.terms(name, part.terms(), part.values(1), part.counts()),
            Kind::Tokens => query.tokens(name, part.values(part.dim), part.counts()),
        };
        query.weight(part.weight)
    };
    parts
        .iter()
        .zip(&index.schema().spaces)
        .fold(Query::default(), ask)
}

struct Answer {
    hits: Vec<Hit>,
    scores: SpaceScores,
    /// The places of `hits`, by their scores in the last space.
    order: Vec<usize>,
    fused_at: Instant,
}

async fn request(index: &Index, parts: Vec<Part>, depth: usize, k: usize) -> Result<Answer> {
    let moment = index.snapshot()?;
    let visible = !Filter::new("flags", AnyBits(1))
        & (Filter::new("session", NotEqual(3)) | Filter::new("time", GreaterOrEqual(500_000)));
    let fusion = query_of(index, &parts).matching(visible).fuse_ranks(depth);
    let hits = moment.query_async(&fusion, k).await?.remove(0);
    let fused_at = Instant::now();
    let score_and_rank = move |moment: &mut Index| {
        let ids = Vec::from_iter(hits.iter().map(|hit| hit.id));
        let scores = moment
            .score_each(&query_of(moment, &parts), &ids)?
            .remove(0);
        let (last, mut order) = (
            &scores[&(parts.len() - 1).to_string()],
            Vec::from_iter(0..ids.len()),
        );
        // A row with no tokens comes last.
        order.sort_by(|&a, &b| last[b].max(f32::MIN).total_cmp(&last[a].max(f32::MIN)));
        Ok(Answer {
            hits,
            scores,
            order,
            fused_at,
        })
    };
    moment.spawn(score_and_rank).await
}

struct WakeThread(std::thread::Thread);

impl Wake for WakeThread {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (waker, mut future) = (
        Waker::from(Arc::new(WakeThread(std::thread::current()))),
        Box::pin(future),
    );
    loop {
        match future
            .as_mut()
            .poll(&mut std::task::Context::from_waker(&waker))
        {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::park(),
        }
    }
}

/// Makes the index at the first call.
#[no_mangle]
unsafe extern "C" fn request_add(
    index: &mut Option<Box<Index>>,
    parts: *const Part,
    count: usize,
) -> *const c_char {
    let parts = from_raw_parts(parts, count);
    message((|| match index {
        Some(index) => add(index, parts),
        None => add(
            index.insert(Index::with_schema(&Context::new()?, &schema_of(parts))?.into()),
            parts,
        ),
    })())
}

/// Gives `k` ids as MaxSim ranks them, and their scores in each space and then their fused ones. The
/// figures are the median ms of the request and of its fusion, and the index's GiB on the device.
#[no_mangle]
unsafe extern "C" fn request_time(
    index: &Index,
    parts: *const Part,
    depth: usize,
    k: usize,
    ids: *mut u64,
    scores: *mut f32,
    figures: &mut [f64; 3],
) -> *const c_char {
    const REQUESTS: usize = 51;
    let spaces = &index.schema().spaces;
    let (parts, mut wholes, mut fusions) = (from_raw_parts(parts, spaces.len()), vec![], vec![]);
    message((|| {
        for _ in 0..REQUESTS {
            let start = Instant::now();
            let answer = block_on(request(index, parts.to_vec(), depth, k))?;
            wholes.push(start.elapsed().as_secs_f64() * 1e3);
            fusions.push((answer.fused_at - start).as_secs_f64() * 1e3);
            for (rank, &place) in answer.order.iter().enumerate() {
                *ids.add(rank) = answer.hits[place].id;
                let own = spaces.iter().map(|space| answer.scores[&space.name][place]);
                for (line, score) in own.chain([answer.hits[place].score]).enumerate() {
                    *scores.add(line * k + rank) = score;
                }
            }
        }
        let held = index.usage()?.device_bytes as f64 / f64::from(1 << 30);
        *figures = [median(wholes), median(fusions), held];
        Ok(())
    })())
}

#[no_mangle]
extern "C" fn request_close(_: Option<Box<Index>>) -> *const c_char {
    std::ptr::null()
}
