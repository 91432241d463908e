//! An index as a live service uses it: transactions, files, and several threads.

use crate::model::*;
use crate::support::*;
use cgrt::*;
use std::io::{self, Read, Write};
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::sync_channel;

fn filled(rig: &Rig, ids: std::ops::Range<u64>, dice: &mut Dice) -> Result<(Index, Model)> {
    let index = Index::with_schema(&rig.gpu, &schema(Placement::Device))?;
    let mut model = Model::default();
    model.upsert(&index, &Vec::from_iter(ids), dice)?;
    Ok((index, model))
}

#[test]
fn random_writes_match_the_model_also_after_saving_and_merging() {
    on_each_backend(|rig| {
        let dice = &mut Dice(13);
        let (mut index, mut model) = filled(rig, 0..0, dice)?;
        assert_eq!(index.schema(), &schema(Placement::Device));
        for step in 0..60 {
            model.change(&index, 400, dice)?;
            if step % 20 == 7 {
                index = Index::from_bytes(&rig.gpu, &index.to_bytes()?, Default::default())?;
            }
            model.assert_is(&index)?;
        }
        let (source, newer) = filled(rig, 300..500, dice)?;
        assert_invalid(index.merge(&source, WriteMode::Add), "id");
        model.assert_is(&index)?;
        index.merge(&source, WriteMode::Upsert)?;
        newer.assert_is(&source)?;
        model.rows.extend(newer.rows);
        model.assert_is(&index)?;
        let usage = index.usage()?;
        assert!(usage.device_bytes + usage.host_bytes > 4 * 19 * model.rows.len() as u64);
        Ok(())
    });
}

#[test]
fn a_refused_write_names_the_cause_and_changes_nothing() {
    on_each_backend(|rig| {
        let dice = &mut Dice(2);
        let (index, model) = filled(rig, 0..10, dice)?;
        let mut batch = Batch::new(&[dice.row(1), dice.row(1)]);
        let add = || batch.transaction(WriteMode::Add, &[20, 21]).mark(9);
        let refuses = |transaction, text| assert_invalid(index.write(transaction), text);
        refuses(add().attribute("colour", &[1, 2]), "colour");
        refuses(add().attribute("session", &[1]), "2 ids, but 1 values");
        refuses(add().vectors("code", &[0.0; 16]), "code");
        refuses(add().vectors("a\0b", &[0.0; 16]), "no space");
        refuses(Transaction::add(&[20]).vectors("code", &[0.0; 8]), "text");
        refuses(
            batch.transaction(WriteMode::Add, &[20]),
            "1 ids, but 2 rows",
        );
        let stopped = index.write(add().progress(&|_, _| false));
        assert_fails(stopped, ErrorCode::Cancelled, "");
        let taken = index
            .write(batch.transaction(WriteMode::Add, &[20, 3]))
            .unwrap_err();
        assert!(
            !taken.is_missing_id() && taken.refused_row() == Some(1),
            "{taken:?}"
        );
        let missing = index.write(Transaction::remove(&[3, 4, 20])).unwrap_err();
        assert!(
            missing.is_missing_id() && missing.refused_row() == Some(2),
            "{missing:?}"
        );
        batch.vectors[CODE][9] = f32::NAN;
        let with_nan = index.write(batch.transaction(WriteMode::Upsert, &[3, 20]));
        assert_eq!(with_nan.unwrap_err().refused_row(), Some(1));
        model.assert_is(&index)
    });
}

#[test]
fn rows_are_read_into_the_callers_memory() {
    on_each_backend(|rig| {
        let schema = Schema::default().space(Space::new("only", 2).placement(Placement::Host));
        let index = Index::with_schema(&rig.gpu, &schema)?;
        let rows = rig.upload(&[1.0, 2.0, 3.0, 4.0]);
        index.write(Transaction::add(&[5, 6]).vectors("", rows.matrix(2)?))?;
        let (mut values, mut wide) = ([0.0; 4], rig.zeros(6));
        index.get_into("only", &[6, 5], &mut values)?;
        assert_eq!(values, [3.0, 4.0, 1.0, 2.0]);
        index.get_into_matrix("", &[6, 5], wide.matrix_mut(3)?.columns(1..)?)?;
        assert_eq!(rig.values(&wide), [0.0, 3.0, 4.0, 0.0, 1.0, 2.0]);
        assert_invalid(index.get_into("", &[6], &mut values), "must have 1 x 2");
        assert!(index
            .get_into("", &[6, 7], &mut values)
            .unwrap_err()
            .is_missing_id());
        assert_invalid(index.get_tokens("", &[5]), "token");
        Ok(())
    });
}

/// Gives a few bytes at a time, and is interrupted in between.
struct Trickle<'a>(&'a [u8], bool);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1 = !self.1;
        if self.1 {
            return Err(io::ErrorKind::Interrupted.into());
        }
        Read::take(&mut self.0, 7).read(buffer)
    }
}

/// Calls a closure before it takes each piece.
struct Sink<F>(Vec<u8>, F);

impl<F: FnMut() -> io::Result<()>> Write for Sink<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1().and_then(|()| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn an_index_goes_through_readers_and_writers_whose_failures_come_back() {
    on_each_backend(|rig| {
        let (gpu, file) = (&rig.gpu, ScratchFile::new("written"));
        let (index, model) = filled(rig, 0..50, &mut Dice(4))?;
        let mut writer = FileWriter::create(&file.0)?;
        let length = index.save_to(&mut writer)?;
        assert!(!file.0.exists());
        writer.commit()?;
        drop(FileWriter::create(&file.0)?);
        let bytes = std::fs::read(&file.0).unwrap();
        assert_eq!(bytes.len() as u64, length);
        let mut route = Route::default();
        let options = LoadOptions::default().placement(Placement::Host);
        let on_host = Index::load_with(gpu, &file.0, options.route(&mut route))?;
        assert!(route.page_cache || route.cufile, "{route:?}");
        assert_eq!(on_host.schema(), &schema(Placement::Host));
        model.assert_is(&on_host)?;
        model.assert_is(&Index::load_from(
            gpu,
            Trickle(&bytes, false),
            Default::default(),
        )?)?;

        let cut_short = Index::load_from(gpu, &bytes[..bytes.len() - 1], Default::default());
        assert_fails(cut_short, ErrorCode::Io, "");
        assert_fails(
            Index::from_bytes(gpu, &[], Default::default()),
            ErrorCode::Io,
            "",
        );
        let stopped = Index::from_bytes(
            gpu,
            &bytes,
            LoadOptions::default().progress(&mut |_, _| false),
        );
        assert_fails(stopped, ErrorCode::Cancelled, "");
        let full = || Err(io::Error::new(io::ErrorKind::Other, "the bucket is full"));
        assert_fails(
            index.save_to(Sink(vec![], full)),
            ErrorCode::Io,
            "the bucket is full",
        );
        let panicking = || index.save_to(Sink(vec![], || std::panic::panic_any(17)));
        assert!(catch_unwind(AssertUnwindSafe(panicking))
            .unwrap_err()
            .is::<i32>());
        model.assert_is(&index)
    });
}

#[test]
fn a_save_holds_one_moment_and_blocks_neither_writes_nor_searches() {
    on_each_backend(|rig| {
        let dice = &mut Dice(6);
        let (index, mut model) = filled(rig, 0..200, dice)?;
        let (before, query) = (model.clone(), Query::default().vectors("code", &[0.5; 8]));
        let mut sink = Sink(vec![], || {
            assert_eq!(index.info().unwrap().count, model.rows.len());
            assert_invalid(index.query(&query, 1), "a callback may not");
            elsewhere(|| model.change(&index, 300, dice));
            assert_eq!(elsewhere(|| index.query(&query, 1))[0].len(), 1);
            Ok(())
        });
        index.save_to(&mut sink)?;
        before.assert_is(&Index::from_bytes(&rig.gpu, &sink.0, Default::default())?)?;
        assert!(before.rows != model.rows);
        model.assert_is(&index)
    });
}

#[test]
fn threads_search_a_shared_index_while_one_writes_it() {
    on_each_backend(|rig| {
        let (index, ids) = (Index::new(&rig.gpu, 1, Metric::Dot)?, Vec::from_iter(0..64));
        let satisfied_searchers = AtomicUsize::new(0);
        // Each goes on until it has seen many versions, so its searches did overlap the writes.
        let search = || {
            let (mut latest, mut versions) = (0.0, 0);
            eventually(|| {
                let hits = index.search(&[1.0], 100).unwrap();
                assert!(
                    hits.len() == 64 && hits[0].score == hits[63].score && hits[0].score >= latest
                );
                versions += usize::from(hits[0].score > latest);
                latest = hits[0].score;
                versions == 30
            });
            satisfied_searchers.fetch_add(1, SeqCst);
        };
        let write =
            |version: f32| index.write(Transaction::upsert(&ids).vectors("", &[version; 64]));
        write(0.0)?;
        std::thread::scope(|scope| {
            let searchers = [scope.spawn(search), scope.spawn(search)];
            let is_wanted = |_: &u32| !searchers.iter().all(|it| it.is_finished());
            (1..)
                .take_while(is_wanted)
                .try_for_each(|it| write(it as f32).map(drop))
        })?;
        assert_eq!(satisfied_searchers.into_inner(), 2);
        Ok(())
    });
}

#[test]
fn a_search_waits_for_no_other_indexs_search_and_for_no_capture() {
    on_each_backend(|rig| {
        let first = Index::new(&rig.gpu, 1, Metric::Dot)?;
        let second = Index::new(&rig.gpu, 1, Metric::Dot)?;
        first.add(&[1], &[1.0])?;
        second.add(&[2], &[1.0])?;
        let mut late_query = rig.zeros(1);
        // CUDA loads a kernel at its first use, and that waits for every stream.
        first.search_batch(late_query.matrix(1)?, 1)?;
        second.search(&[1.0], 1)?;
        let held = hold(&rig.other);
        rig.other.fill(&mut late_query, 1.0)?;
        let (tell, told) = sync_channel(1);
        std::thread::scope(|scope| {
            scope.spawn(|| tell.send(first.search_batch(late_query.matrix(1).unwrap(), 1)));
            std::thread::sleep(std::time::Duration::from_millis(50));
            assert_eq!(second.search(&[1.0], 1).unwrap()[0].id, 2);
            assert!(told.try_recv().is_err(), "the first search was not held");
            drop(held);
        });
        assert_eq!(told.recv().unwrap()?, [[Hit { id: 1, score: 1.0 }]]);
        Graph::capture(&rig.stream, || {
            assert_eq!(elsewhere(|| second.search(&[1.0], 1))[0].id, 2);
            Ok(())
        })
        .map(drop)
    });
}

#[test]
fn a_write_follows_the_searches_that_were_queued_before_it() {
    on_each_backend(|rig| {
        let index = Index::new(&rig.gpu, 1, Metric::Dot)?;
        index.add(&[1, 2], &[1.0, 2.0])?;
        let (query, mut ids, mut scores) = (rig.upload(&[1.0]), rig.zeros(1), rig.zeros(1));
        delay(index.stream());
        index.query_into(
            &Query::new(query.matrix(1)?),
            ids.matrix_mut(1)?,
            scores.matrix_mut(1)?,
            None,
        )?;
        index.remove(&[2])?;
        assert_eq!(rig.values(&ids), [2]);
        Ok(())
    });
}

#[test]
fn a_snapshot_shows_one_moment_to_every_call_and_outlives_its_index() {
    on_each_backend(|rig| {
        let dice = &mut Dice(8);
        let (index, mut model) = filled(rig, 0..200, dice)?;
        let (snapshot, before) = (index.snapshot()?, model.clone());
        let query = Query::default().vectors("code", &[0.5; 8]);
        let hits = index.query(&query, 200)?;
        (0..10).try_for_each(|_| model.change(&index, 300, dice))?;
        assert!(before.rows != model.rows && index.query(&query, 200)? != hits);
        assert_invalid(snapshot.remove(&[0]), "snapshot");
        drop(index);
        assert_eq!(snapshot.query(&query, 200)?, hits);
        before.assert_is(&snapshot)
    });
}
