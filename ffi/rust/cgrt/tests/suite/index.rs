use crate::support::*;
use cgrt::*;
use std::panic::{catch_unwind, AssertUnwindSafe};

const DIM: usize = 33;
const ROWS: usize = 900;

fn filled_index(rig: &Rig) -> Result<(Index, Vec<f32>)> {
    let (index, corpus) = (
        Index::new(&rig.gpu, DIM, Metric::Cosine)?,
        random(ROWS * DIM, 1),
    );
    index.add(&Vec::from_iter(0..ROWS as u64), &corpus)?;
    Ok((index, corpus))
}

fn ids_of(hits: &[Hit]) -> Vec<u64> {
    hits.iter().map(|hit| hit.id).collect()
}

#[test]
fn every_way_to_search_matches_float64() {
    on_each_backend(|rig| {
        let ((index, corpus), queries) = (filled_index(rig)?, random(6 * DIM, 2));
        let found = index.search_batch(&queries, 7)?;
        for (hits, all) in found
            .iter()
            .zip(cosines(&queries, &corpus, DIM).chunks(ROWS))
        {
            let mut order = Vec::from_iter(0..ROWS as u64);
            order.sort_by(|&a, &b| all[b as usize].total_cmp(&all[a as usize]));
            assert_eq!(ids_of(hits), order[..7]);
            assert_close(&[hits[6].score], &[all[order[6] as usize]]);
        }
        assert_eq!(index.search(&queries[..DIM], 7)?, found[0]);
        let some = [found[0][3].id, 123_456, found[0][1].id];
        assert_eq!(
            index.query(&Query::new(&queries).among(&some), 7)?[0],
            [found[0][1], found[0][3]]
        );
        assert!(index.query(&Query::new(&queries).among(&[]), 7)?[0].is_empty());

        let queries = rig.upload(&queries);
        assert_eq!(index.search_batch(queries.matrix(DIM)?, 7)?, found);
        let (mut ids, mut scores, mut counts) = (rig.zeros(42), rig.zeros(42), rig.zeros(6));
        index.on_stream(&rig.other).query_into(
            &Query::new(queries.matrix(DIM)?),
            ids.matrix_mut(7)?,
            scores.matrix_mut(7)?,
            Some((&mut counts).into()),
        )?;
        assert_eq!(
            (rig.values(&ids), rig.values(&counts)),
            (ids_of(&found.concat()), vec![7; 6])
        );
        Ok(())
    });
}

#[test]
fn rows_are_replaced_and_removed_and_bad_input_changes_nothing() {
    on_each_backend(|rig| {
        let space = Space::new("", 2).metric(Metric::L2).storage(Dtype::Bf16);
        let index = Index::with_schema(&rig.gpu, &Schema::default().space(space))?;
        assert!(index.search(&[0.0; 2], 5)?.is_empty());
        assert_invalid(index.search(&[f32::INFINITY, 1.0], 5), "query 0 has a NaN");
        index.add(&[], &[])?;
        index.add(
            &[1, 2, 3],
            rig.upload(&[1.0, 0.0, 2.0, 0.0, 3.0, 0.0]).matrix(2)?,
        )?;
        index.replace(&[3], &[0.5, 0.0])?;
        index.remove(&[1])?;
        assert_invalid(index.add(&[4, 5], &[0.0; 2]), "2 ids, but 1 rows");
        assert_invalid(index.add(&[4], &[0.0; 3]), "not whole rows of 2");
        assert_invalid(index.add(&[4, 5], &[0.0, 0.0, f32::NAN, 0.0]), "row 1");
        assert_invalid(
            index.search(&[0.0; 4], 1),
            "has 4 values, but the index has 2",
        );
        assert_invalid(index.search(&[0.0; 2], 0), "k is 0");
        assert_invalid(index.search(&[0.0; 2], usize::MAX), "1 to 65536");
        assert_invalid(Index::new(&rig.gpu, 0, Metric::Dot), "dim");
        assert_eq!(
            index.search(&[0.0; 2], 5)?,
            [Hit { id: 3, score: 0.25 }, Hit { id: 2, score: 4.0 }]
        );
        assert_invalid(index.search(&[f32::NAN, 1.0], 5), "query 0 has a NaN");
        assert!(index.search_batch(&[], 5)?.is_empty());
        assert_eq!(index.get(&[2, 3])?, [2.0, 0.0, 0.5, 0.0]);
        assert!(index.contains(2)? && !index.contains(1)? && index.info()?.count == 2);
        Ok(())
    });
}

#[test]
fn a_clone_writes_while_another_thread_searches() {
    on_each_backend(|rig| {
        let index = Index::new(&rig.gpu, 1, Metric::Dot)?;
        let writer = index.on_stream(&rig.other);
        let writing = std::thread::spawn(move || {
            (0..50).try_for_each(|i| writer.add(&[2 * i, 2 * i + 1], &[1.0; 2]))
        });
        while !writing.is_finished() {
            assert_eq!(index.search(&[1.0], 100)?.len() % 2, 0);
        }
        writing.join().unwrap()?;
        assert_eq!(index.search(&[1.0], 100)?.len(), 100);
        Ok(())
    });
}

#[test]
fn a_saved_index_loads_whole_or_in_parts_that_merge() {
    on_each_backend(|rig| {
        let (file, query) = (ScratchFile::new("index"), random(DIM, 3));
        let (index, _) = filled_index(rig)?;
        let want = index.search(&query, 20)?;
        index.save(&file.0)?;
        assert_eq!(Index::load(&rig.gpu, &file.0)?.search(&query, 20)?, want);
        let mut last = (0, 0);
        assert_eq!(
            Index::inspect(&file.0, |done, total| last = (done, total))?.count,
            ROWS
        );
        assert_eq!(last, (ROWS as u64, ROWS as u64));

        let (mut lists, mut residues) = (vec![Vec::new()], 0);
        for part in 0..3 {
            let (options, mut residue) = (LoadOptions::default().part(part).parts(3), 0);
            let shard = Index::load_with(&rig.gpu, &file.0, options.residue(&mut residue))?;
            lists.push(shard.search(&query, 25)?);
            residues ^= residue;
        }
        assert_eq!(
            (merge_hits(&lists, Metric::Cosine, 20)?, residues),
            (want, 0)
        );
        assert!(merge_hits(&lists[..0], Metric::L2, 20)?.is_empty());
        assert_fails(
            Index::load(&rig.gpu, "/nonexistent/index"),
            ErrorCode::Io,
            "/nonexistent",
        );
        assert_invalid(index.save("a\0b"), "NUL");
        Ok(())
    });
}

#[test]
fn a_panic_in_a_progress_callback_comes_out_after_the_call() {
    on_each_backend(|rig| {
        let ((index, _), file) = (filled_index(rig)?, ScratchFile::new("panic"));
        let save = || {
            index.save_with(
                &file.0,
                SaveOptions::default().progress(&mut |_, _| {
                    assert_invalid(index.remove(&[0]), "a callback may not");
                    std::panic::panic_any(17);
                }),
            )
        };
        assert_eq!(
            catch_unwind(AssertUnwindSafe(save))
                .unwrap_err()
                .downcast_ref(),
            Some(&17)
        );
        index.remove(&[0])?;
        assert!(!file.0.exists());
        Ok(())
    });
}

#[test]
fn knn_searches_rows_that_are_in_no_index() {
    on_each_backend(|rig| {
        let (queries, rows) = (random(3 * 10, 1), random(200 * 10, 2));
        let search = |rows: Vectors, k| knn(&rig.gpu, &queries, rows, 10, Metric::Cosine, k);
        let lists = search((&rows).into(), 4)?;
        for (hits, scores) in lists.iter().zip(cosines(&queries, &rows, 10).chunks(200)) {
            let mut ranking = Vec::from_iter((0..).zip(scores.iter().copied()));
            ranking.sort_by(|a, b| b.1.total_cmp(&a.1));
            crate::model::assert_best(hits, &ranking, 4, 1.0);
        }
        let padded = rows.chunks(10).flat_map(|row| [row, &[f32::NAN]].concat());
        let (padded, mut wide) = (rig.upload(&Vec::from_iter(padded)), rig.zeros(200 * 11));
        delay(&rig.other);
        rig.other.copy(&mut wide, &padded)?;
        assert_eq!(
            (
                lists.len(),
                search(wide.matrix(11)?.columns(..10)?.into(), 4)?
            ),
            (3, lists)
        );
        assert_eq!(search((&rows[..20]).into(), 4)?[0].len(), 2);
        assert_eq!(search((&[]).into(), 4)?, [[], [], []]);
        assert_invalid(search((&rows[..15]).into(), 4), "rows has 15 values");
        assert_invalid(search((&[f32::NAN; 10]).into(), 4), "row 0");
        assert_invalid(
            knn(&rig.gpu, &[f32::NAN], &[1.0], 1, Metric::Dot, 1),
            "query 0",
        );
        assert_invalid(knn(&rig.gpu, &[], &[], 0, Metric::Dot, 1), "dim is 0");
        Ok(())
    });
}
