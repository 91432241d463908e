//! A memory for an AI agent, in small. Async callers store memories while others recall them, and
//! no call blocks the one thread that runs them all.
//!
//! Give it a path to keep the memories there. Kill it at any moment and start it again: it still
//! has every memory that it said it had stored.

use cgrt::Condition::{AnyBits, Equal, GreaterOrEqual};
use cgrt::{AttributeType, Context, Filter, Index, Metric, Query, Schema, Space, Transaction};
use std::collections::BTreeMap;
use std::future::Future;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

const TEXT_DIM: usize = 96;
const CODE_DIM: usize = 48;
const TOKEN_DIM: usize = 32;
const VOCABULARY: u32 = 30522;
const SESSIONS: u64 = 4;
const CALLERS: u64 = 8;
/// Bits of the attribute "flags".
const FORGOTTEN: u64 = 1;
const SHARED: u64 = 2;

/// What embedding models make of one text.
#[derive(Clone)]
struct Embeddings {
    text: Vec<f32>,
    /// Empty if the text has no code in it.
    code: Vec<f32>,
    /// The terms of a sparse model, such as SPLADE, and their weights.
    terms: Vec<u32>,
    weights: Vec<f32>,
    term_count: [usize; 1],
    /// One vector for each word, end to end.
    words: Vec<f32>,
    word_count: [usize; 1],
}

/// Stands in for the models: seeded values for each topic, blurred by `blur` times as much noise.
fn embed(topic: u64, blur: f32) -> Embeddings {
    let mut seed = topic.wrapping_mul(0x9E3779B97F4A7C15);
    let mut next = || {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        (seed >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    let mut values = |count| Vec::from_iter((0..count).map(|_| next() + blur * next()));
    let (term_count, word_count) = (12, 3 + topic as usize % 6);
    let term = |place| (topic as u32 % VOCABULARY * 7 + place * place) % VOCABULARY;
    Embeddings {
        text: values(TEXT_DIM),
        code: values(if topic % 3 == 0 { 0 } else { CODE_DIM }),
        terms: (0..term_count as u32).map(term).collect(),
        weights: values(term_count).iter().map(|it| it.abs()).collect(),
        term_count: [term_count],
        words: values(word_count * TOKEN_DIM),
        word_count: [word_count],
    }
}

impl Embeddings {
    /// Asks each space that rank fusion weighs.
    fn query(&self) -> Query<'_> {
        let query = Query::default()
            .vectors("text", &self.text)
            .terms("terms", &self.terms, &self.weights, &self.term_count)
            .weight(0.5);
        match self.code.is_empty() {
            true => query,
            false => query.vectors("code", &self.code).weight(0.3),
        }
    }
}

/// A memory that was recalled, and its score in each space. One that it lacks is NaN.
#[derive(Debug)]
struct Recalled {
    id: u64,
    scores: BTreeMap<String, f32>,
}

/// An index and its file. Any number of callers may share it.
pub struct Memory {
    index: Index,
    path: PathBuf,
}

impl Memory {
    /// Blocks, so it is called before the executor starts.
    pub fn open(gpu: &Context, path: &Path) -> cgrt::Result<Self> {
        let schema = Schema::default()
            .space(Space::new("text", TEXT_DIM))
            .space(Space::new("code", CODE_DIM).optional(true))
            .space(
                Space::new("terms", VOCABULARY as usize)
                    .metric(Metric::Dot)
                    .sparse(true),
            )
            .space(Space::new("words", TOKEN_DIM).tokens(true))
            .attribute("session")
            .attribute("flags")
            .typed_attribute("time", AttributeType::I64);
        let index = match path.try_exists() {
            Ok(false) => Index::with_schema(gpu, &schema)?,
            _ => Index::load(gpu, path)?,
        };
        let path = path.to_owned();
        Ok(Self { index, path })
    }

    /// Makes a write on another thread. Once this is ready, the write is on the disk.
    async fn change(
        &self,
        write: impl FnOnce(&Index) -> cgrt::Result<usize> + Send + 'static,
    ) -> cgrt::Result<()> {
        let path = self.path.clone();
        let write_and_save = move |index: &mut Index| {
            write(index)?;
            index.save_changes(path)
        };
        self.index.spawn(write_and_save).await
    }

    async fn remember(&self, id: u64, session: u64, time: i64, it: Embeddings) -> cgrt::Result<()> {
        self.change(move |index| {
            index.write(
                Transaction::add(&[id])
                    .vectors("text", &it.text)
                    .optional_vectors("code", &it.code, &[!it.code.is_empty()])
                    .terms("terms", &it.terms, &it.weights, &it.term_count)
                    .tokens("words", &it.words, &it.word_count)
                    .attribute("session", &[session])
                    .typed_attribute("time", &[time]),
            )
        })
        .await
    }

    async fn set_flags(&self, id: u64, flags: u64) -> cgrt::Result<()> {
        self.change(move |index| {
            index.write(Transaction::replace(&[id]).attribute("flags", &[flags]))
        })
        .await
    }

    /// Narrows what a session may see to 20 memories by rank fusion, and those to 3 by MaxSim.
    async fn recall(
        &self,
        session: u64,
        since: i64,
        cue: Embeddings,
    ) -> cgrt::Result<Vec<Recalled>> {
        // Both steps see the same moment, whatever is stored or forgotten between them.
        let moment = self.index.snapshot()?;
        let visible = (Filter::new("session", Equal(session))
            | Filter::new("flags", AnyBits(SHARED)))
            & !Filter::new("flags", AnyBits(FORGOTTEN))
            & Filter::new("time", GreaterOrEqual(since));
        let fusion = cue.query().matching(visible).fuse_ranks(100);
        let best = moment.query_async(&fusion, 20).await?.remove(0);

        let score_shortlist = move |moment: &mut Index| {
            let ids = Vec::from_iter(best.iter().map(|hit| hit.id));
            let query = cue.query().tokens("words", &cue.words, &cue.word_count);
            let spaces = moment.score_each(&query, &ids)?.remove(0);
            Ok(Vec::from_iter(ids.iter().enumerate().map(
                |(place, &id)| {
                    Recalled {
                        id,
                        scores: spaces
                            .iter()
                            .map(|(name, it)| (name.clone(), it[place]))
                            .collect(),
                    }
                },
            )))
        };
        let mut recalled = moment.spawn(score_shortlist).await?;
        recalled.sort_by(|a, b| b.scores["words"].total_cmp(&a.scores["words"]));
        recalled.truncate(3);
        Ok(recalled)
    }

    /// Whether a blurred cue brings that memory back first.
    pub async fn recalls(&self, session: u64, id: u64) -> cgrt::Result<bool> {
        let recalled = self.recall(session, time_of(id), embed(id, 0.7)).await?;
        Ok(recalled.first().map(|best| best.id) == Some(id))
    }
}

fn time_of(id: u64) -> i64 {
    id as i64 - 100
}

struct WakeThread(std::thread::Thread);

impl Wake for WakeThread {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Stands in for an executor, such as Tokio: runs all the callers at once, on this thread.
fn run_all(
    callers: impl IntoIterator<Item = impl Future<Output = cgrt::Result<()>>>,
) -> cgrt::Result<()> {
    let waker = Waker::from(Arc::new(WakeThread(std::thread::current())));
    let mut waiting: Vec<Pin<Box<_>>> = callers.into_iter().map(Box::pin).collect();
    loop {
        for mut caller in std::mem::take(&mut waiting) {
            match caller
                .as_mut()
                .poll(&mut std::task::Context::from_waker(&waker))
            {
                Poll::Ready(outcome) => outcome?,
                Poll::Pending => waiting.push(caller),
            }
        }
        if waiting.is_empty() {
            return Ok(());
        }
        std::thread::park();
    }
}

/// Each caller stores its share of `count` new memories, and recalls each of them at once.
pub fn serve(memory: &Memory, count: u64, acknowledge: &dyn Fn(u64)) -> cgrt::Result<()> {
    let first = memory.index.info()?.next_id;
    run_all((0..CALLERS).map(|caller| async move {
        for id in (first + caller..first + count).step_by(CALLERS as usize) {
            memory
                .remember(id, id % SESSIONS, time_of(id), embed(id, 0.0))
                .await?;
            acknowledge(id);
            assert!(memory.recalls(id % SESSIONS, id).await?);
        }
        Ok(())
    }))
}

fn main() -> cgrt::Result<()> {
    let gpu = Context::new()?;
    println!("Running on {}", gpu.device_info()?.name);
    let kept = std::env::args_os().nth(1).map(PathBuf::from);
    let scratch = std::env::temp_dir().join(format!("cgrt-memory-{}.index", std::process::id()));
    let path = kept.as_ref().unwrap_or(&scratch);

    let memory = Memory::open(&gpu, path)?;
    let (held, first) = memory.index.info().map(|it| (it.count, it.next_id))?;
    println!("It starts with {held} memories.");
    let say_sometimes = |id| {
        if id % 50 == 0 {
            println!("Memory {id} is stored.");
        }
    };
    serve(&memory, 300, &say_sometimes)?;
    let (forgotten, shared) = (first, first + 1);
    run_all([
        memory.set_flags(forgotten, FORGOTTEN),
        memory.set_flags(shared, SHARED),
    ])?;

    // Nothing is saved on the way out, so this is also how it starts after a kill.
    drop(memory);
    let memory = &Memory::open(&gpu, path)?;
    run_all([async {
        let session = forgotten % SESSIONS;
        assert!(!memory.recalls(session, forgotten).await?);
        assert!(memory.recalls(session, shared).await?);
        assert!(!memory.recalls(session, first + 2).await?);
        let recalled = memory
            .recall(session, i64::MIN, embed(first + 4, 0.7))
            .await?;
        recalled.iter().for_each(|it| println!("{it:.2?}"));
        Ok(())
    }])?;
    println!(
        "After a restart it has {} memories.",
        memory.index.info()?.count
    );
    if kept.is_none() {
        std::fs::remove_file(path).expect("it was just loaded");
    }
    Ok(())
}
