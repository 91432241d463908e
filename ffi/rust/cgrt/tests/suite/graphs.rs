use crate::support::*;
use cgrt::*;
use std::panic::{catch_unwind, AssertUnwindSafe};

#[test]
fn a_graph_replays_across_streams_and_keeps_what_it_uses() {
    on_each_backend(|rig| {
        let corpus = random(300 * 24, 1);
        let mut input = rig.pinned.zeros::<f32>(&rig.stream, 2 * 24)?;
        let mut ids = rig.pinned.zeros::<u64>(&rig.stream, 2)?;
        let mut scores = rig.zeros(2 * 300);
        let mut graph = {
            let (mut queries, mut best) = (rig.zeros(2 * 24), rig.zeros(2));
            let similarity = Similarity::new(&rig.stream, rig.upload(&corpus).matrix(24)?)?;
            let index = Index::new(&rig.gpu, 24, Metric::Cosine)?;
            index.add(&Vec::from_iter(0..300), &corpus)?;
            let uploading = rig.gpu.stream(StreamRole::TransferH2D)?;
            Graph::capture(&rig.other, || {
                uploading.copy(&mut queries, &input)?;
                let queries = queries.matrix(24)?;
                similarity.run(
                    &rig.other,
                    queries,
                    scores.matrix_mut(300)?,
                    Default::default(),
                )?;
                index.query_into(
                    &Query::new(queries),
                    ids.matrix_mut(1)?,
                    best.matrix_mut(1)?,
                    None,
                )
            })?
        };
        assert_eq!(rig.values(&scores), [0.0; 600]);
        let _takes_any_freed_block = rig.upload(&[f32::NAN; 48]);
        for (first, stream) in [(5, &rig.stream), (100, &rig.other)] {
            let queries = &corpus[first * 24..][..2 * 24];
            input.host_mut()?.copy_from_slice(queries);
            delay(stream);
            graph.launch(stream)?;
            assert_eq!(*ids.host()?, [first as u64, first as u64 + 1]);
            assert_close(&rig.values(&scores), &cosines(queries, &corpus, 24));
        }
        input.host_mut()?.copy_from_slice(&corpus[..2 * 24]);
        delay(&rig.other);
        graph.launch(&rig.other)?;
        drop(graph);
        assert_eq!(*ids.host()?, [0, 1]);
        Ok(())
    });
}

#[test]
fn a_launch_is_refused_while_the_host_has_its_memory() {
    on_each_backend(|rig| {
        let mut from = rig.pinned.upload(&rig.stream, &[1u8])?;
        let mut to = rig.pinned.zeros(&rig.stream, 1)?;
        let mut graph = Graph::capture(&rig.stream, || rig.stream.copy(&mut to, &from))?;
        let written = from.host_mut()?;
        assert_fails(
            graph.launch(&rig.stream),
            ErrorCode::WouldBlock,
            "borrowed by the host",
        );
        drop(written);
        let read = to.host()?;
        assert_fails(
            graph.launch(&rig.stream),
            ErrorCode::WouldBlock,
            "borrowed by the host",
        );
        drop(read);
        let _only_read = from.host()?;
        graph.launch(&rig.stream)?;
        assert_eq!(*to.host()?, [1]);
        Ok(())
    });
}

#[test]
fn a_capture_refuses_what_it_cannot_repeat_and_survives_a_panic() {
    on_each_backend(|rig| {
        let mut slice = rig.pinned.zeros::<u32>(&rig.stream, 1)?;
        let foreign = unsafe { rig.gpu.borrow_stream(std::ptr::null_mut(), ()) }?;
        let failed = Graph::capture(&rig.stream, || {
            assert_invalid(rig.pool.zeros::<u8>(&rig.stream, 1), "cannot capture");
            assert_invalid(rig.other.upload(&mut slice, &[1]), "cannot capture");
            assert_invalid(slice.host().map(drop), "cannot capture");
            assert_invalid(rig.stream.completion(), "cannot capture");
            assert_invalid(foreign.fill(&mut slice, 1), "role streams");
            assert_invalid(Graph::capture(&rig.other, || Ok(())), "capturing already");
            rig.stream.synchronize()
        });
        assert_invalid(failed, "Stream::synchronize");
        let capture = || Graph::capture(&rig.stream, || panic!("in a capture"));
        assert!(catch_unwind(AssertUnwindSafe(capture)).is_err());
        rig.other.fill(&mut slice, 4)?;
        assert_eq!(rig.values(&slice), [4]);
        Ok(())
    });
}

#[test]
fn another_threads_calls_are_never_captured() {
    on_each_backend(|rig| {
        let mut slice = rig.zeros::<u32>(16);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for round in 0..300u32 {
                    assert_eq!(rig.values(&rig.upload(&[round; 16])), [round; 16]);
                }
            });
            (0..100).try_for_each(|round| {
                Graph::capture(&rig.stream, || rig.other.fill(&mut slice, round))?
                    .launch(&rig.stream)?;
                assert_eq!(rig.values(&slice), [round; 16]);
                Ok(())
            })
        })
    });
}

#[test]
fn launches_and_writes_of_an_index_are_ordered() {
    on_each_backend(|rig| {
        let index = Index::new(&rig.gpu, 1, Metric::Dot)?;
        index.add(&[0, 1], &[0.0; 2])?;
        let (query, mut ids) = (rig.upload(&[1.0]), rig.zeros(2));
        let mut scores = rig.zeros(2);
        let mut graph = Graph::capture(&rig.stream, || {
            let (ids, scores) = (ids.matrix_mut(2)?, scores.matrix_mut(2)?);
            index.query_into(&Query::new(query.matrix(1)?), ids, scores, None)
        })?;
        let launching = rig.gpu.stream(StreamRole::Graph)?;
        delay(&launching);
        graph.launch(&launching)?;
        index.replace(&[0, 1], &[1.0; 2])?;
        assert_eq!(rig.values(&scores), [0.0; 2], "the write overtook");

        let writer = index.on_stream(&rig.other);
        let writing = std::thread::spawn(move || {
            (2..200).try_for_each(|value| writer.replace(&[0, 1], &[value as f32; 2]))
        });
        let mut latest = 0.0;
        while latest < 199.0 {
            let has_ended = writing.is_finished();
            graph.launch(&launching)?;
            let seen = rig.values(&scores);
            assert!(seen[0] == seen[1] && seen[0] >= latest, "{seen:?}");
            assert!(!has_ended || seen[0] == 199.0);
            assert_eq!(rig.values(&ids), [0, 1]);
            latest = seen[0];
        }
        writing.join().unwrap()
    });
}
