//! A long call holds up only what it would in C.

use crate::support::*;
use cgrt::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// An index of one row, a graph that searches it, and the slice that gets the best score.
fn searched_by_graph(rig: &Rig) -> Result<(Index, Graph, DeviceSlice<f32>)> {
    let index = Index::new(&rig.gpu, 1, Metric::Dot)?;
    index.add(&[7], &[2.0])?;
    let (query, mut ids, mut scores) = (rig.upload(&[1.0]), rig.zeros(1), rig.zeros(1));
    let graph = Graph::capture(&rig.stream, || {
        let query = Query::new(query.matrix(1)?);
        index.query_into(&query, ids.matrix_mut(1)?, scores.matrix_mut(1)?, None)
    })?;
    Ok((index, graph, scores))
}

#[test]
fn a_running_write_holds_up_no_launch_no_capture_and_no_cancellation() {
    on_each_backend(|rig| {
        let (index, graph, scores) = searched_by_graph(rig)?;
        let (graph, rows) = (std::sync::Mutex::new(graph), rig.upload(&[5.0]));
        let in_its_turn = || {
            elsewhere(|| {
                graph.lock().unwrap().launch(&rig.other)?;
                assert_eq!(rig.values(&scores), [2.0]);
                for change in [Transaction::optimize(), Transaction::remove(&[7])] {
                    let stopped = index.write(change.progress(&|_, _| false));
                    assert_fails(stopped, ErrorCode::Cancelled, "");
                }
                Graph::capture(&rig.stream, || Ok(()))
            });
            Ok(1)
        };
        let change = Transaction::replace(&[7]).vectors("", rows.matrix(1)?);
        index.write(change.log(&in_its_turn))?;
        graph.lock().unwrap().launch(&rig.other)?;
        assert_eq!(rig.values(&scores), [5.0]);
        Ok(())
    });
}

#[test]
fn writes_land_while_optimize_runs() {
    on_each_backend(|rig| {
        const ROWS: u64 = 60_000;
        let index = Index::new(&rig.gpu, 64, Metric::Dot)?;
        index.add(&Vec::from_iter(0..ROWS), &random(ROWS as usize * 64, 1))?;
        let (is_done, marks) = (AtomicBool::new(false), std::sync::Mutex::new(Vec::new()));
        let note_mark = |_, _| {
            // Long enough for the writer to ask for its turn.
            std::thread::sleep(Duration::from_millis(20));
            marks.lock().unwrap().push(index.mark().unwrap());
            true
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for mark in (1..).take_while(|_| !is_done.load(SeqCst)) {
                    index.write(Transaction::add(&[]).mark(mark)).unwrap();
                }
            });
            let optimized = index.write(Transaction::optimize().progress(&note_mark));
            is_done.store(true, SeqCst);
            optimized
        })?;
        let marks = marks.into_inner().unwrap();
        assert!(marks.first() < marks.last(), "{marks:?}");
        Ok(())
    });
}

#[test]
fn a_capture_waits_for_no_save_and_a_write_for_no_capture() {
    on_each_backend(|rig| {
        let ((index, _graph, _), file) = (searched_by_graph(rig)?, ScratchFile::new("captured"));
        let mut captures = 0;
        let mut capture = |_, _| {
            elsewhere(|| {
                Graph::capture(&rig.stream, || {
                    elsewhere(|| index.replace(&[7], &[3.0]));
                    Ok(())
                })
            });
            captures += 1;
            true
        };
        let options = SaveOptions::default().progress(&mut capture);
        index.on_stream(&rig.other).save_with(&file.0, options)?;
        assert!(captures > 0);
        assert_eq!(Index::load(&rig.gpu, &file.0)?.get(&[7])?, [2.0]);
        assert_eq!(index.get(&[7])?, [3.0]);
        Ok(())
    });
}

#[test]
fn calls_go_on_while_a_capture_waits_for_a_long_one() {
    on_each_backend(|rig| {
        let slice = rig.zeros::<u8>(1);
        std::thread::scope(|scope| {
            let capture = slice.with_ptr(&rig.stream, |_| {
                let capture = scope.spawn(|| Graph::capture(&rig.stream, || Ok(())));
                std::thread::sleep(Duration::from_millis(50));
                let start = Instant::now();
                for _ in 0..1000 {
                    elsewhere(|| rig.other.synchronize());
                    assert!(start.elapsed() < PATIENCE);
                }
                assert!(!capture.is_finished());
                capture
            })?;
            capture.join().unwrap().map(drop)
        })
    });
}

#[test]
fn calls_that_always_overlap_do_not_starve_a_capture() {
    on_each_backend(|rig| {
        let (slice, is_done, start) = (rig.zeros::<u8>(1), AtomicBool::new(false), Instant::now());
        let keep_calling = || {
            while !is_done.load(SeqCst) {
                let linger = |_| std::thread::sleep(Duration::from_millis(5));
                slice.with_ptr(&rig.stream, linger).unwrap();
                assert!(start.elapsed() < PATIENCE);
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..6 {
                scope.spawn(keep_calling);
                std::thread::sleep(Duration::from_millis(1));
            }
            let captured = Graph::capture(&rig.stream, || Ok(()));
            is_done.store(true, SeqCst);
            captured.map(drop)
        })
    });
}
