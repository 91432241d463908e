#[allow(dead_code)]
#[path = "../../examples/memory.rs"]
mod example;

use crate::futures::block_on;
use crate::support::*;
use cgrt::*;
use example::Memory;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

const TEST: &str = "memory_example::it_keeps_what_it_acknowledged_when_it_is_killed";
/// Makes this test the process that is killed.
const CHILD: &str = "CGRT_TEST_MEMORY_FILE";

/// Kills the example once it has acknowledged `count` memories, and gives all that it did.
fn run_until_killed(backend: Backend, file: &ScratchFile, count: usize) -> Vec<u64> {
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args([TEST, "--exact", "--nocapture"])
        .env("CGRT_BACKEND", backend.to_string())
        .env(CHILD, &file.0)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut ids = lines.filter_map(|line| line.unwrap().split_once("stored ")?.1.parse().ok());
    let mut acknowledged = Vec::from_iter(ids.by_ref().take(count));
    child.kill().unwrap();
    acknowledged.extend(ids);
    assert_eq!(child.wait().unwrap().code(), None, "it ended by itself");
    acknowledged
}

#[test]
fn it_keeps_what_it_acknowledged_when_it_is_killed() -> Result<()> {
    if let Some(path) = std::env::var_os(CHILD) {
        let memory = Memory::open(&Context::new()?, path.as_ref())?;
        return example::serve(&memory, 10_000, &|id| println!("stored {id}"));
    }
    on_each_backend(|rig| {
        let (file, mut acknowledged) = (ScratchFile::new("killed.index"), Vec::new());
        for count in [1, 20, 60] {
            acknowledged.extend(run_until_killed(rig.gpu.backend(), &file, count));
            let memory = Memory::open(&rig.gpu, &file.0)?;
            for &id in &acknowledged {
                assert!(block_on(memory.recalls(id % 4, id))?, "{id} is lost");
            }
        }
        assert!(acknowledged.len() >= 81);
        Ok(())
    });
    Ok(())
}
