//! Does a job from Rust, for callers.py, which loads this as a library and times it.
//! Its functions are those of caller.c. An error is a C string.

mod own_kernel;
mod request;

use cgrt::{
    Backend, Condition, Context, ContextConfig, Dtype, Experts, Fusion, Hit, Hopfield,
    HopfieldOptions, Index, Matrix, MatrixMut, Metric, Query, Result, Schema, Similarity,
    SimilarityOptions, Space, Stream, StreamRole, Transaction, Vectors,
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
    on_gpu: usize,
    width: usize,
    threshold: f64,
    beta: f64,
    stored: *const f32,
    asked: *const f32,
    gates: *const f32,
    row_tenants: *const u64,
    lists: *const u64,
    ids: *mut u64,
    scores: *mut f32,
}

const TENANT: &str = "tenant";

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
    scores: Vec<f32>,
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
            .metric([Metric::Cosine, Metric::Dot, Metric::L2][job.metric])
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
    let index = Index::with_schema(context, &schema)?;
    index.write(write)?;
    Ok(index)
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
            scores: Vec::new(),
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
        if job.operation == Operation::Ranks {
            query = query.fuse_ranks(job.depth);
        }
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

    fn call(&mut self) -> Result<()> {
        let (job, index) = match &self.held {
            Held::Index(index) => (&self.job, index),
            _ => return self.run_kernel(),
        };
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
            Operation::Range => {
                self.hits = index.range_query(&self.query(), job.threshold as f32)?
            }
            Operation::Graph => {
                let lines = index.neighbour_graph(&self.query(), job.k, |_, _| true)?;
                self.hits = Vec::from_iter(lines.into_iter().map(|line| line.hits));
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
        job.scores
            .copy_from(self.scores.as_ptr(), self.scores.len());
        for (line, hits) in self.hits.iter().enumerate() {
            for (place, hit) in (line * job.width..).zip(hits).take(job.width) {
                (*job.ids.add(place), *job.scores.add(place)) = (hit.id, hit.score);
            }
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
