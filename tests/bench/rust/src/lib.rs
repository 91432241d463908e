//! Does a job from Rust, for callers.py, which loads this as a library and times it.
//! Its functions are those of caller.c. An error is a C string.

mod own_kernel;
mod request;
mod sparse;

use cgrt::{
    knn, AttributeType, Backend, Condition, Context, ContextConfig, Dtype, Experts, Fusion, Hit,
    HitLists, Hopfield, HopfieldOptions, Index, Matrix, MatrixMut, Metric, Query, Result, Schema,
    Similarity, SimilarityOptions, Space, SpaceScores, Stream, StreamRole, Transaction, Vectors,
};
use std::cell::RefCell;
use std::ffi::CString;
use std::os::raw::c_char;
use std::slice::from_raw_parts;

#[repr(u64)]
#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Search,
    Score,
    Range,
    Sum,
    Ranks,
    MaxSim,
    Graph,
    Knn,
    Similarity,
    Hopfield,
    Fusion,
    Add,
    Upsert,
    Remove,
    Sparse,
    Groups,
    Expression,
    Each,
}

#[repr(u64)]
#[derive(Clone, Copy, PartialEq)]
pub enum Filter {
    None,
    Equal,
    Unequal,
    Among,
    Exclude,
}

/// shapes.py and job.py explain the fields. The arrays outlive the caller that is opened on them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Job {
    operation: Operation,
    rows: usize,
    dim: usize,
    queries: usize,
    k: usize,
    metric: usize,
    storage: usize,
    arrays: usize,
    filter: Filter,
    tenants: usize,
    listed: usize,
    own: usize,
    spaces: usize,
    depth: usize,
    row_tokens: usize,
    query_tokens: usize,
    handle: usize,
    offset: usize,
    real: usize,
    on_gpu: usize,
    width: usize,
    threshold: f64,
    beta: f64,
    stored: *const f32,
    asked: *const f32,
    gates: *const f32,
    ratings: *const f64,
    row_tenants: *const u64,
    lists: *const u64,
    ids: *mut u64,
    scores: *mut f32,
}

const TENANT: &str = "tenant";
const RATING: &str = "rating";
const METRICS: [Metric; 3] = [Metric::Cosine, Metric::Dot, Metric::L2];
/// For more, a program takes the calls that give flat arrays.
const MANY_HITS: usize = 10_000;

/// One of the matrices that lie end to end from `start`.
fn matrix(start: *const f32, number: usize, rows: usize, columns: usize) -> Matrix<'static, f32> {
    // SAFETY: the job's arrays have these shapes, and nothing else uses them meanwhile.
    unsafe { Matrix::from_raw(start.add(number * rows * columns), rows, columns, columns) }
}

impl Job {
    fn asked(&self, space: usize) -> Vectors<'static> {
        let asked = matrix(
            self.asked,
            space,
            self.queries * self.query_tokens,
            self.dim,
        );
        match self.arrays {
            // SAFETY: it is in host memory.
            0 => Vectors::Host(unsafe { from_raw_parts(asked.as_ptr(), asked.len()) }),
            _ => asked.into(),
        }
    }

    fn lists(&self, first: usize, count: usize) -> &'static [u64] {
        // SAFETY: the job has a list for each query that has its own, or for each write.
        unsafe { from_raw_parts(self.lists.add(first), count) }
    }

    fn output<T: cgrt::Element>(&self, start: *mut T) -> MatrixMut<'static, T> {
        // SAFETY: both outputs have this shape.
        unsafe { MatrixMut::from_raw(start, self.queries, self.width, self.width) }
    }

    fn experts(&self) -> Experts {
        Experts::new(&vec![self.dim; self.spaces])
    }

    /// A fusion's gates and weights.
    fn parameters(&self) -> (Matrix<'static, f32>, Matrix<'static, f32>) {
        (
            matrix(self.gates, 0, self.spaces, self.rows),
            matrix(self.stored, 0, self.spaces * self.dim, self.rows),
        )
    }
}

/// What is kept from call to call.
enum Held {
    Nothing,
    Index(Index),
    Similarity(Similarity),
    Hopfield(Hopfield),
    Fusion(Fusion),
}

pub struct Caller {
    job: Job,
    stream: Stream,
    held: Held,
    names: Vec<String>,
    token_counts: Vec<usize>,
    lists: Vec<&'static [u64]>,
    conditions: Vec<Condition<'static>>,
    writes: usize,
    hits: Vec<Vec<Hit>>,
    flat_hits: Option<HitLists>,
    scores: Vec<f32>,
    space_scores: Vec<SpaceScores>,
}

/// A program keeps its context, so it lasts from job to job.
fn context(on_gpu: usize) -> Result<Context> {
    thread_local!(static CONTEXTS: RefCell<[Option<Context>; 2]> = RefCell::default());
    CONTEXTS.with(|contexts| match &mut contexts.borrow_mut()[on_gpu] {
        Some(context) => Ok(context.clone()),
        none => {
            let config = ContextConfig::default().backend([Backend::Cpu, Backend::Cuda][on_gpu]);
            Ok(none.insert(Context::with_config(&config)?).clone())
        }
    })
}

fn filled_index(job: &Job, context: &Context, names: &[String]) -> Result<Index> {
    let has_tokens = job.operation == Operation::MaxSim;
    let (ids, counts) = (
        Vec::from_iter(0..job.rows as u64),
        vec![job.row_tokens; job.rows],
    );
    let (mut schema, mut write) = (Schema::default(), Transaction::add(&ids));
    for (number, name) in names.iter().enumerate() {
        let space = Space::new(name, job.dim)
            .metric(METRICS[job.metric])
            .storage([Dtype::F32, Dtype::F16, Dtype::Bf16][job.storage]);
        schema = schema.space(space.tokens(has_tokens));
        let rows = matrix(job.stored, number, job.rows * job.row_tokens, job.dim);
        write = if has_tokens {
            write.tokens(name, rows, &counts)
        } else {
            write.vectors(name, rows)
        };
    }
    if !job.row_tenants.is_null() {
        schema = schema.attribute(TENANT);
        // SAFETY: it has a value for each row.
        write = write.attribute(TENANT, unsafe { from_raw_parts(job.row_tenants, job.rows) });
    }
    if !job.ratings.is_null() {
        schema = schema.typed_attribute(RATING, AttributeType::F64);
        // SAFETY: it has a value for each row.
        write = write.typed_attribute(RATING, unsafe { from_raw_parts(job.ratings, job.rows) });
    }
    let index = Index::with_schema(context, &schema)?;
    index.write(write)?;
    // The CPU would otherwise train while it is timed.
    if job.real != 0 {
        index.optimize()?;
    }
    Ok(index)
}

/// That of rich_queries.py.
fn expression() -> cgrt::Filter<'static> {
    use cgrt::Condition::{Greater, In, Less};
    use cgrt::Filter;
    (Filter::new(TENANT, In(&[0u64, 1])) | Filter::new(RATING, Greater(0.9)))
        & !Filter::new(RATING, Less(0.1))
}

/// # Safety
/// Both arrays have room for `most`.
unsafe fn write_hits(
    hits: impl Iterator<Item = Hit>,
    most: usize,
    ids: *mut u64,
    scores: *mut f32,
) {
    for (place, hit) in hits.take(most).enumerate() {
        (*ids.add(place), *scores.add(place)) = (hit.id, hit.score);
    }
}

impl Caller {
    fn new(job: Job) -> Result<Self> {
        let context = context(job.on_gpu)?;
        let stream = context.stream(StreamRole::Similarity)?;
        let names = Vec::from_iter((0..job.spaces).map(|space| space.to_string()));
        let stored = matrix(job.stored, 0, job.rows, job.dim);
        let held = match job.operation {
            Operation::Similarity | Operation::Hopfield | Operation::Fusion if job.handle == 0 => {
                Held::Nothing
            }
            Operation::Knn => Held::Nothing,
            Operation::Similarity => Held::Similarity(Similarity::new(&stream, stored)?),
            Operation::Hopfield => Held::Hopfield(Hopfield::new(&stream, stored)?),
            Operation::Fusion => {
                let (gates, weights) = job.parameters();
                Held::Fusion(Fusion::new(&stream, job.experts(), gates, weights)?)
            }
            _ => Held::Index(filled_index(&job, &context, &names)?),
        };
        let list_count = if job.own == 1 { job.queries } else { 1 };
        let lists = Vec::from_iter(job.lists(0, list_count * job.listed).chunks(job.listed));
        let condition = if job.filter == Filter::Equal {
            Condition::Equal
        } else {
            Condition::NotEqual
        };
        Ok(Self {
            job,
            stream,
            held,
            names,
            token_counts: vec![job.query_tokens; job.queries],
            conditions: Vec::from_iter(lists.iter().map(|list| condition(list[0]))),
            lists,
            writes: 0,
            hits: Vec::new(),
            flat_hits: None,
            scores: Vec::new(),
            space_scores: Vec::new(),
        })
    }

    fn query(&self) -> Query<'_> {
        let (job, mut query) = (&self.job, Query::default());
        for (number, name) in self.names.iter().enumerate() {
            query = match job.operation {
                Operation::Graph => query.space(name),
                Operation::MaxSim => query.tokens(name, job.asked(number), &self.token_counts),
                _ => query.vectors(name, job.asked(number)),
            }
            .weight(1.0 / (1 + number) as f64);
        }
        query = match job.operation {
            Operation::Ranks => query.fuse_ranks(job.depth),
            Operation::Groups => query.group_by(TENANT),
            Operation::Expression => query.matching(expression()),
            _ => query,
        };
        match (job.filter, job.own == 1) {
            (Filter::None, _) => query,
            (Filter::Among, false) => query.among(self.lists[0]),
            (Filter::Among, true) => query.among_each(&self.lists),
            (Filter::Exclude, false) => query.exclude(self.lists[0]),
            (Filter::Exclude, true) => query.exclude_each(&self.lists),
            (_, false) => query.filter(TENANT, self.conditions[0]),
            (_, true) => query.filter_each(TENANT, &self.conditions),
        }
    }

    fn run_kernel(&self) -> Result<()> {
        let (job, stream) = (&self.job, &self.stream);
        let asked = matrix(job.asked, 0, job.queries, job.spaces * job.dim);
        let (stored, output) = (
            matrix(job.stored, 0, job.rows, job.dim),
            job.output(job.scores),
        );
        let (plain, beta) = (
            SimilarityOptions::default(),
            HopfieldOptions::default().beta(job.beta),
        );
        match (&self.held, job.operation) {
            (Held::Similarity(it), _) => it.run(stream, asked, output, plain),
            (Held::Hopfield(it), _) => it.run(stream, asked, output, beta),
            (Held::Fusion(it), _) => it.run(stream, asked, output),
            (_, Operation::Similarity) => Similarity::compute(stream, asked, stored, output, plain),
            (_, Operation::Hopfield) => Hopfield::compute(stream, asked, stored, output, beta),
            _ => {
                let (gates, weights) = job.parameters();
                Fusion::compute(stream, &job.experts(), asked, gates, weights, output)
            }
        }?;
        stream.synchronize()
    }

    fn search_without_index(&mut self) -> Result<()> {
        let (job, metric) = (&self.job, METRICS[self.job.metric]);
        // SAFETY: they are in host memory.
        let rows = unsafe { from_raw_parts(job.stored, job.rows * job.dim) };
        self.hits = knn(
            self.stream.context(),
            job.asked(0),
            rows,
            job.dim,
            metric,
            job.k,
        )?;
        Ok(())
    }

    fn call(&mut self) -> Result<()> {
        // As in the other languages, the last results go first.
        (self.hits, self.flat_hits, self.scores) = Default::default();
        let (job, index) = match &self.held {
            Held::Index(index) => (&self.job, index),
            _ if self.job.operation == Operation::Knn => return self.search_without_index(),
            _ => return self.run_kernel(),
        };
        let lines = if job.operation == Operation::Graph {
            job.rows
        } else {
            job.queries
        };
        let has_many_hits = lines * job.k > MANY_HITS;
        match job.operation {
            Operation::Add | Operation::Upsert | Operation::Remove => {
                let ids = job.lists(self.writes * job.queries, job.queries);
                self.writes += 1;
                index.write(match job.operation {
                    Operation::Add => Transaction::add(ids).vectors("", job.asked(0)),
                    Operation::Upsert => Transaction::upsert(ids).vectors("", job.asked(0)),
                    _ => Transaction::remove(ids),
                })?;
            }
            Operation::Score if job.own == 1 => {
                let ids = job.lists(0, job.queries * job.listed);
                self.scores = index.score_own(&self.query(), ids, job.listed)?;
            }
            Operation::Score => self.scores = index.score(&self.query(), self.lists[0])?,
            Operation::Each => {
                self.space_scores = index.score_each(&self.query(), self.lists[0])?
            }
            Operation::Range if has_many_hits => {
                self.flat_hits = Some(index.range_lists(&self.query(), job.threshold as f32)?)
            }
            Operation::Graph if has_many_hits => {
                self.flat_hits = Some(index.neighbour_lists(&self.query(), job.k, |_, _| true)?)
            }
            Operation::Range => {
                self.hits = index.range_query(&self.query(), job.threshold as f32)?
            }
            Operation::Graph => {
                let lines = index.neighbour_graph(&self.query(), job.k, |_, _| true)?;
                self.hits = Vec::from_iter(lines.into_iter().map(|line| line.hits));
            }
            _ if job.arrays == 0 && has_many_hits => {
                self.flat_hits = Some(index.query_lists(&self.query(), job.k)?)
            }
            _ if job.arrays == 0 => self.hits = index.query(&self.query(), job.k)?,
            _ => {
                index.query_into(
                    &self.query(),
                    job.output(job.ids),
                    job.output(job.scores),
                    None,
                )?;
                index.stream().synchronize()?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// The job's outputs are in host memory, if a call has left results here.
    unsafe fn report(&self) -> Result<()> {
        let job = &self.job;
        if let (Held::Index(index), 1..) = (&self.held, self.writes) {
            *job.ids = index.info()?.count as u64;
        }
        let by_space = self.space_scores.iter();
        let lists = by_space.flat_map(|scores| self.names.iter().map(move |name| &scores[name]));
        for (place, score) in lists.flatten().chain(&self.scores).enumerate() {
            *job.scores.add(place) = *score;
        }
        let write_line = |line: usize, hits: &mut dyn Iterator<Item = Hit>| {
            let first = line * job.width;
            write_hits(hits, job.width, job.ids.add(first), job.scores.add(first));
        };
        for (line, hits) in self.hits.iter().enumerate() {
            write_line(line, &mut hits.iter().copied());
        }
        if let Some(lists) = &self.flat_hits {
            (0..lists.len()).for_each(|line| write_line(line, &mut lists.hits(line)));
        }
        Ok(())
    }
}

fn message(result: Result<()>) -> *const c_char {
    result.map_or_else(
        |error| {
            CString::new(error.to_string())
                .unwrap_or_default()
                .into_raw() as _
        },
        |()| std::ptr::null(),
    )
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[no_mangle]
extern "C" fn caller_open(job: &Job, made: &mut Option<Box<Caller>>) -> *const c_char {
    message(Caller::new(*job).map(|caller| *made = Some(Box::new(caller))))
}

#[no_mangle]
extern "C" fn caller_call(caller: &mut Caller) -> *const c_char {
    message(caller.call())
}

#[no_mangle]
unsafe extern "C" fn caller_report(caller: &Caller) -> *const c_char {
    message(caller.report())
}

#[no_mangle]
extern "C" fn caller_close(_: Option<Box<Caller>>) {}

#[no_mangle]
extern "C" fn caller_explain(error: *const c_char) -> *const c_char {
    error
}
