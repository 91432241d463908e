//! No row is lost between writers, files and crashes.

use crate::model::*;
use crate::support::*;
use cgrt::*;
use std::sync::Mutex;

#[test]
fn a_save_over_anothers_changes_fails_unless_it_overwrites() {
    on_each_backend(|rig| {
        let (first, file) = (
            Index::new(&rig.gpu, 1, Metric::Dot)?,
            ScratchFile::new("shared"),
        );
        first.save(&file.0)?;
        let second = Index::load(&rig.gpu, &file.0)?;
        first.add(&[1], &[1.0])?;
        second.add(&[2], &[1.0])?;
        first.save(&file.0)?;
        assert_fails(second.save(&file.0), ErrorCode::Conflict, "");
        assert_eq!(Index::load(&rig.gpu, &file.0)?.ids()?, [1]);
        second.save_with(&file.0, SaveOptions::default().overwrite(true))?;
        assert_eq!(Index::load(&rig.gpu, &file.0)?.ids()?, [2]);
        Ok(())
    });
}

#[test]
fn writers_of_a_file_take_turns_under_its_lock() {
    on_each_backend(|rig| {
        let file = ScratchFile::new("locked");
        Index::new(&rig.gpu, 1, Metric::Dot)?.save(&file.0)?;
        let lock = FileLock::new(&file.0, || true)?;
        assert_fails(FileLock::new(&file.0, || false), ErrorCode::Cancelled, "");
        drop(lock);
        let add_one = |_| {
            let _turn = FileLock::new(&file.0, || true)?;
            let index = Index::load(&rig.gpu, &file.0)?;
            index.add(&[index.info()?.next_id], &[1.0])?;
            index.save(&file.0)
        };
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..5).try_for_each(add_one).unwrap());
            }
        });
        assert_eq!(
            Index::load(&rig.gpu, &file.0)?.ids()?,
            Vec::from_iter(0..15)
        );
        Ok(())
    });
}

#[test]
fn placement_is_kept_and_can_be_set_for_each_space() {
    on_each_backend(|rig| {
        use Placement::{Device, Host};
        let mut mixed = schema(Device);
        mixed.spaces[CODE].placement = Host;
        let bytes = Index::with_schema(&rig.gpu, &mixed)?.to_bytes()?;
        let loaded = |options| -> Result<Vec<Placement>> {
            let index = Index::from_bytes(&rig.gpu, &bytes, options)?;
            Ok(index
                .schema()
                .spaces
                .iter()
                .map(|it| it.placement)
                .collect())
        };
        let (options, only_text) = (LoadOptions::default, &[("text", Host)]);
        assert_eq!(loaded(options())?, [Device, Host, Device]);
        assert_eq!(
            loaded(options().placements(only_text))?,
            [Host, Host, Device]
        );
        assert_eq!(
            loaded(options().placements(only_text).placement(Device))?,
            [Host, Device, Device]
        );
        assert_invalid(loaded(options().placements(&[("txet", Host)])), "txet");
        Ok(())
    });
}

#[test]
fn every_save_beside_four_writers_holds_the_log_up_to_its_mark() {
    on_each_backend(|rig| {
        let (index, log) = (
            Index::new(&rig.gpu, 1, Metric::Dot)?,
            Mutex::new(Vec::new()),
        );
        let add = |id: u64| {
            let append = || {
                let mut log = log.lock().unwrap();
                log.push(id);
                Ok(log.len() as u64)
            };
            index.write(Transaction::add(&[id]).vectors("", &[1.0]).log(&append))
        };
        std::thread::scope(|scope| {
            let writers = [0, 1, 2, 3].map(|writer| {
                scope.spawn(move || {
                    (0..150)
                        .try_for_each(|it| add(4 * it + writer).map(drop))
                        .unwrap()
                })
            });
            while !writers.iter().all(|it| it.is_finished()) {
                let saved = Index::from_bytes(&rig.gpu, &index.to_bytes()?, Default::default())?;
                let mut logged = log.lock().unwrap()[..saved.mark()? as usize].to_vec();
                logged.sort_unstable();
                assert_eq!(saved.ids()?, logged);
            }
            Result::<()>::Ok(())
        })?;
        assert_invalid(add(0), "id");
        let full = || Err(std::io::Error::from_raw_os_error(28));
        let unlogged = index.write(Transaction::remove(&[0]).log(&full));
        assert_fails(unlogged, ErrorCode::Io, "No space");
        assert_eq!(
            (index.ids()?.len(), index.mark()?, log.lock().unwrap().len()),
            (600, 600, 600)
        );
        Ok(())
    });
}

/// zlib's CRC-32.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| (crc >> 1) ^ (0xEDB8_8320 * (crc & 1));
    let add = |crc: u32, &byte: &u8| (0..8).fold(crc ^ u32::from(byte), shift);
    (!bytes.iter().fold(!0, add)).to_le_bytes()
}

#[test]
fn a_name_that_is_not_utf8_never_stands_for_a_space_of_another_size() {
    on_each_backend(|rig| {
        let schema = Schema::default()
            .space(Space::new("e", 1))
            .space(Space::new("?", 4096));
        let (index, wide) = (Index::with_schema(&rig.gpu, &schema)?, random(4096, 1));
        index.write(
            Transaction::add(&[5])
                .vectors("e", &[9.0])
                .vectors("?", &wide),
        )?;
        // The first space's section has a head of 16 bytes, 16 of settings, the name and a checksum.
        let mut bytes = index.to_bytes()?;
        let start = bytes.windows(4).position(|tag| tag == b"SPAC").unwrap();
        let section = &mut bytes[start..start + 37];
        section[32] = 0xE9;
        let sum = checksum(&section[..33]);
        section[33..].copy_from_slice(&sum);

        let index = Index::from_bytes(&rig.gpu, &bytes, Default::default())?;
        let mut memory = vec![0.0; 4096];
        assert_invalid(
            index.get_into("?", &[5], &mut memory[..1]),
            "must have 1 x 4096",
        );
        assert_invalid(
            index.query(&Query::default().vectors("?", &memory[..1]), 1),
            "4096",
        );
        assert_eq!(memory, [0.0; 4096]);
        assert_eq!(index.get_vectors("?", &[5])?, wide);
        assert_eq!(
            index.get_vectors(&index.schema().spaces[0].name, &[5])?,
            [9.0]
        );
        Ok(())
    });
}
