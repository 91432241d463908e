//! Cosine similarity.

use crate::call::Call;
use crate::error::check;
use crate::handle::{defaults, Handle};
use crate::{Context, Matrix, MatrixMut, Result, Stream};
use cgrt_sys::*;

settings! {
    /// What a similarity call may also take.
    #[derive(Clone, Copy, Debug)]
    SimilarityOptions<'a> {
        /// Added to the product of the norms: 0. A zero vector scores 0 whatever it is.
        epsilon: f64 = 0.0,
    } optional {
        /// One for each query. Computing them costs next to nothing.
        query_norms: Matrix<'a, f32>,
        /// One for each corpus row. [`Similarity::run`] uses those of [`Similarity::with_norms`].
        corpus_norms: Matrix<'a, f32>,
    }
}

/// A prepared corpus: `scores[i][j]` is the cosine of query `i` and row `j`.
#[derive(Debug)]
pub struct Similarity {
    handle: Handle<cgrt_similarity>,
    shape: (usize, usize),
    _context: Context,
}

fn read_norms(
    call: &mut Call,
    what: &str,
    norms: Option<Matrix<f32>>,
    rows: usize,
) -> Result<*const f32> {
    if let Some(norms) = norms {
        call.require_packed(what, norms, rows)?;
    }
    Ok(call.read_if_given(norms)?.cast())
}

fn describe_corpus((rows, dim): (usize, usize)) -> cgrt_similarity_desc {
    cgrt_similarity_desc {
        corpus_count: rows as u64,
        dim: dim as u64,
        ..defaults()
    }
}

fn describe(
    call: &Call,
    corpus_shape: (usize, usize),
    queries: Matrix<f32>,
    scores: Matrix<f32>,
    epsilon: f64,
) -> Result<cgrt_similarity_desc> {
    let ((count, _), (rows, dim)) = (queries.shape(), corpus_shape);
    call.require_shape("queries", queries, (count, dim))?;
    call.require_shape("scores", scores, (count, rows))?;
    Ok(cgrt_similarity_desc {
        query_count: count as u64,
        query_ld: queries.ld(),
        score_ld: scores.ld(),
        epsilon,
        ..describe_corpus(corpus_shape)
    })
}

impl Similarity {
    /// Queues the scores of every query against every corpus row, with no handle.
    pub fn compute(
        stream: &Stream,
        queries: Matrix<f32>,
        corpus: Matrix<f32>,
        scores: MatrixMut<f32>,
        options: SimilarityOptions,
    ) -> Result<()> {
        let mut call = Call::capturable(stream, "Similarity::compute")?;
        let mut desc = describe(
            &call,
            corpus.shape(),
            queries,
            scores.as_matrix(),
            options.epsilon,
        )?;
        desc.corpus_ld = corpus.ld();
        let query_norms = read_norms(
            &mut call,
            "query_norms",
            options.query_norms,
            queries.shape().0,
        )?;
        let corpus_norms = read_norms(
            &mut call,
            "corpus_norms",
            options.corpus_norms,
            corpus.shape().0,
        )?;
        let (queries, corpus, scores) = (
            call.read(queries)?,
            call.read(corpus)?,
            call.write(&scores)?,
        );
        // SAFETY: the arrays have the shapes described, and are claimed for the stream.
        check(unsafe {
            cgrt_similarity_compute(
                call.stream(),
                &desc,
                queries,
                query_norms,
                corpus,
                corpus_norms,
                scores,
            )
        })
    }

    fn create(stream: &Stream, corpus: Matrix<f32>, norms: Option<Matrix<f32>>) -> Result<Self> {
        let mut call = Call::uncaptured(stream, "Similarity::new")?;
        let shape = corpus.shape();
        let desc = cgrt_similarity_desc {
            corpus_ld: corpus.ld(),
            ..describe_corpus(shape)
        };
        let norms = read_norms(&mut call, "norms", norms, shape.0)?;
        let corpus = call.read(corpus)?;
        // SAFETY: the arrays have the shapes described, and are claimed for the stream.
        Handle::create(|made| unsafe {
            cgrt_similarity_create(call.stream(), &desc, corpus, norms, made)
        })
        .map(|handle| Self {
            handle,
            shape,
            _context: stream.context().clone(),
        })
    }

    /// Copies and measures the corpus, and waits for that.
    pub fn new(stream: &Stream, corpus: Matrix<f32>) -> Result<Self> {
        Self::create(stream, corpus, None)
    }

    /// The same, with each row's norm given.
    pub fn with_norms(stream: &Stream, corpus: Matrix<f32>, norms: Matrix<f32>) -> Result<Self> {
        Self::create(stream, corpus, Some(norms))
    }

    /// Queues the scores of every query against the corpus.
    pub fn run(
        &self,
        stream: &Stream,
        queries: Matrix<f32>,
        scores: MatrixMut<f32>,
        options: SimilarityOptions,
    ) -> Result<()> {
        let mut call = Call::capturable(stream, "Similarity::run")?;
        if options.corpus_norms.is_some() {
            let cause = "a prepared corpus has its norms; give them to Similarity::with_norms";
            return Err(crate::Error::invalid(call.name(), cause));
        }
        let desc = describe(
            &call,
            self.shape,
            queries,
            scores.as_matrix(),
            options.epsilon,
        )?;
        let norms = read_norms(
            &mut call,
            "query_norms",
            options.query_norms,
            queries.shape().0,
        )?;
        let (queries, scores) = (call.read(queries)?, call.write(&scores)?);
        // SAFETY: the arrays have the shapes described, and are claimed for the stream.
        check(unsafe {
            cgrt_similarity_run(
                self.handle.raw(),
                call.stream(),
                &desc,
                queries,
                norms,
                scores,
            )
        })
    }
}
