//! Compiling sources side by side.

use crate::out_dir;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

/// One source, and the command that compiles it.
pub struct Job {
    command: Command,
    source: PathBuf,
    object: PathBuf,
}

impl Job {
    /// The object is named for the whole path under `root`, since folders share file names.
    pub fn new(mut compiler: Command, root: &Path, source: PathBuf) -> Self {
        let name = source.strip_prefix(root).expect("it was found there");
        let object = out_dir().join(name.to_string_lossy().replace('/', "-") + ".o");
        compiler.arg("-c").arg(&source).arg("-o").arg(&object);
        Self {
            command: compiler,
            source,
            object,
        }
    }

    fn run(mut self) -> Result<PathBuf, String> {
        match self.command.status() {
            Ok(status) if status.success() => Ok(self.object),
            _ => Err(format!("{} does not compile", self.source.display())),
        }
    }
}

/// Gives the objects, in a fixed order.
pub fn compile(jobs: Vec<Job>) -> Result<Vec<PathBuf>, String> {
    let threads = std::env::var("NUM_JOBS").map_or(1, |count| count.parse().unwrap_or(1));
    let waiting = Mutex::new(jobs.into_iter());
    let next = || waiting.lock().expect("nothing panics under it").next();
    let work = || {
        std::iter::from_fn(next)
            .map(Job::run)
            .collect::<Result<Vec<_>, _>>()
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        let mut objects = Vec::new();
        for worker in workers {
            objects.extend(worker.join().expect("it does not panic")?);
        }
        objects.sort();
        Ok(objects)
    })
}
