//! A memory for an AI agent, in small. Two threads store memories while two others recall them.
//! The index is saved on the way, and after a crash the file and the log bring all of it back.

use cgrt::{Condition, Context, Hit, Index, Metric, Query, Schema, Space, Transaction};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::Mutex;

const TEXT_DIM: usize = 96;
const CODE_DIM: usize = 48;
const TOKEN_DIM: usize = 32;
const MEMORIES: u64 = 500;
const SESSIONS: u64 = 4;
/// A bit of the attribute "flags".
const FORGOTTEN: u64 = 1;

/// What embedding models make of one text.
struct Embeddings {
    text: Vec<f32>,
    code: Vec<f32>,
    /// One vector for each word, end to end.
    words: Vec<f32>,
}

/// Stands in for the models: seeded values for each topic, blurred by `blur` times as much noise.
fn embed(topic: u64, blur: f32) -> Embeddings {
    let mut seed = topic.wrapping_mul(0x9E3779B97F4A7C15);
    let mut next = || {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        (seed >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    let mut values = |count| (0..count).map(|_| next() + blur * next()).collect();
    Embeddings {
        text: values(TEXT_DIM),
        code: values(CODE_DIM),
        words: values((3 + topic as usize % 6) * TOKEN_DIM),
    }
}

fn create(gpu: &Context) -> cgrt::Result<Index> {
    let schema = Schema::default()
        .space(Space::new("text", TEXT_DIM))
        .space(Space::new("code", CODE_DIM).metric(Metric::Dot))
        .space(Space::new("words", TOKEN_DIM).tokens(true))
        .attribute("session")
        .attribute("flags");
    Index::with_schema(gpu, &schema)
}

/// One change, as the agent's log keeps it.
#[derive(Clone, Copy)]
enum Entry {
    Remember(u64),
    /// Hides a memory from recall, and keeps its vectors.
    Forget(u64),
}

/// Stands in for a file or a database that outlives a crash.
type Log = Mutex<Vec<Entry>>;

/// `mark` runs in the writer's turn, and says how much of the log the index then holds.
fn apply(index: &Index, entry: Entry, mark: impl Fn() -> u64 + Sync) -> cgrt::Result<usize> {
    let mark = || Ok(mark());
    match entry {
        Entry::Remember(id) => {
            let memory = embed(id, 0.0);
            let (word_count, session) = ([memory.words.len() / TOKEN_DIM], [id % SESSIONS]);
            index.write(
                Transaction::add(&[id])
                    .vectors("text", &memory.text)
                    .vectors("code", &memory.code)
                    .tokens("words", &memory.words, &word_count)
                    .attribute("session", &session)
                    .log(&mark),
            )
        }
        Entry::Forget(id) => {
            let change = Transaction::replace(std::slice::from_ref(&id));
            index.write(change.attribute("flags", &[FORGOTTEN]).log(&mark))
        }
    }
}

/// Logs a change as it takes effect, so the log has the index's order however many threads write.
fn record(index: &Index, log: &Log, entry: Entry) -> cgrt::Result<()> {
    let append = || {
        let mut log = log.lock().expect("no writer has panicked");
        log.push(entry);
        log.len() as u64
    };
    apply(index, entry, append).map(drop)
}

/// Narrows a session's memories to 20 by rank fusion, and those to 3 by MaxSim.
fn recall(index: &Index, session: u64, cue: &Embeddings) -> cgrt::Result<Vec<Hit>> {
    // Both queries see the same moment, whatever is stored or forgotten between them.
    let index = index.snapshot()?;
    let visible = Query::default()
        .filter("session", Condition::Equal(session))
        .filter("flags", Condition::NoBits(FORGOTTEN));
    let fusion = (visible.fuse_ranks(None))
        .vectors("text", &cue.text)
        .weight(0.7)
        .vectors("code", &cue.code)
        .weight(0.3);
    let shortlist = Vec::from_iter(index.query(&fusion, 20)?[0].iter().map(|hit| hit.id));

    let word_count = [cue.words.len() / TOKEN_DIM];
    let rerank = Query::default()
        .tokens("words", &cue.words, &word_count)
        .among(&shortlist);
    Ok(index.query(&rerank, 3)?.remove(0))
}

fn is_recalled(index: &Index, id: u64) -> cgrt::Result<bool> {
    let hits = recall(index, id % SESSIONS, &embed(id, 0.7))?;
    assert!(hits.iter().all(|hit| hit.id % SESSIONS == id % SESSIONS));
    Ok(hits.first().map(|hit| hit.id) == Some(id))
}

/// Checks, until told to stop, that the newest memory can be recalled from a blurred cue.
fn keep_recalling(index: &Index, is_writing: &AtomicBool) -> cgrt::Result<usize> {
    let mut count = 0;
    while is_writing.load(Ordering::Relaxed) {
        if let Some(newest) = index.info()?.next_id.checked_sub(1) {
            assert!(is_recalled(index, newest)?);
            count += 1;
        }
    }
    Ok(count)
}

fn main() -> cgrt::Result<()> {
    let gpu = Context::new()?;
    println!("Running on {}", gpu.device_info()?.name);
    let index = create(&gpu)?;

    let log = Log::default();
    let path = std::env::temp_dir().join(format!("cgrt-memory-{}.index", std::process::id()));

    let store_every_other = |first: u64| {
        (first..MEMORIES).step_by(2).try_for_each(|id| {
            if id == MEMORIES / 2 {
                index.save(&path)?;
            }
            record(&index, &log, Entry::Remember(id))
        })
    };
    let is_writing = AtomicBool::new(true);
    std::thread::scope(|scope| {
        let readers = [(); 2].map(|()| scope.spawn(|| keep_recalling(&index, &is_writing)));
        let writers = [0, 1].map(|first| scope.spawn(move || store_every_other(first)));
        let written = writers.map(|writer| writer.join());
        is_writing.store(false, Ordering::Relaxed);
        for reader in readers {
            let count = reader.join().expect("a recall was wrong")?;
            println!("A thread made {count} recalls while memories were stored.");
        }
        written
            .into_iter()
            .try_for_each(|it| it.expect("a writer panicked"))
    })?;
    record(&index, &log, Entry::Forget(17))?;
    drop(index);

    // After a crash, the file's mark says where in the log to go on from.
    let index = Index::load(&gpu, &path)?;
    std::fs::remove_file(&path).expect("it was just loaded");
    let (log, saved) = (
        log.into_inner().expect("no writer has panicked"),
        index.mark()?,
    );
    println!("The file held {saved} of the log's {} entries.", log.len());
    for (mark, &entry) in (1..).zip(&log).skip(saved as usize) {
        apply(&index, entry, || mark)?;
    }
    for id in 0..MEMORIES {
        assert_eq!(is_recalled(&index, id)?, id != 17);
    }
    println!("All {MEMORIES} memories were recalled after a restart, except the forgotten one.");
    Ok(())
}
