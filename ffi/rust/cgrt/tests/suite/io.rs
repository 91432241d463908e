use crate::support::*;
use cgrt::rdma::{Access, Node, NodeConfig};
use cgrt::*;
use std::fs::{self, File};
use std::time::Duration;

fn finish(ring: &Ring) -> Result<Completion> {
    ring.submit()?;
    Ok(ring.wait(1, Some(PATIENCE))?.remove(0))
}

#[test]
fn a_file_goes_into_a_buffer_that_a_kernel_reads_by_its_id() {
    on_each_backend(|rig| {
        let (rows, path) = (random(30 * 16, 1), ScratchFile::new("rows"));
        fs::write(
            &path.0,
            Vec::from_iter(rows.iter().flat_map(|value| value.to_ne_bytes())),
        )
        .unwrap();
        let file = RingFile::direct(&File::open(&path.0).unwrap())?;
        let buffer = Buffer::new(&rig.gpu, MemoryKind::Device, 30 * 64 + 10)?;
        let ring = Ring::new(&rig.gpu, 1)?;
        assert_invalid(ring.read(&buffer, 0..5000, &file, 0, 0), "");
        ring.read(&buffer, 0..buffer.info().size, &file, 0, 77)?;
        assert_fails(
            ring.read(&buffer, 0..1, &file, 0, 0),
            ErrorCode::WouldBlock,
            "",
        );
        assert!(ring.wait(1, Some(Duration::ZERO))?.is_empty());
        let done = finish(&ring)?;
        assert!(done.error.is_none() && (done.user_data, done.bytes) == (77, 30 * 64));
        assert_eq!(done.route.staged, rig.gpu.backend() == Backend::Cuda);
        buffer.sync_after_io()?;

        let id = buffer.id()?;
        let (opened, imported) = (
            Buffer::open(&rig.gpu, &id)?,
            Buffer::import(&rig.gpu, &buffer.export()?)?,
        );
        assert_eq!(Buffer::inspect(&id)?.size, buffer.info().size);
        assert_eq!(
            buffer.export_dmabuf().is_ok(),
            buffer.info().kind == MemoryKind::Device
        );
        buffer.unlink();
        assert_fails(Buffer::open(&rig.gpu, &id), ErrorCode::Io, "");
        drop(buffer);
        let mut scores = rig.zeros(30 * 30);
        Similarity::compute(
            &rig.stream,
            opened.matrix(16)?,
            imported.matrix(16)?,
            scores.matrix_mut(30)?,
            Default::default(),
        )?;
        assert_close(&rig.values(&scores), &cosines(&rows, &rows, 16));
        Ok(())
    });
}

#[test]
fn a_write_waits_for_the_stream_and_a_failure_is_in_the_completion() {
    on_each_backend(|rig| {
        let (path, ring) = (ScratchFile::new("written"), Ring::new(&rig.gpu, 4)?);
        let file = RingFile::new(&File::create(&path.0).unwrap())?;
        let config = BufferConfig::default()
            .size(8)
            .kind(MemoryKind::Pinned)
            .unlisted(true);
        let mut buffer = Buffer::with_config(&rig.gpu, &config)?;
        delay(&rig.stream);
        rig.stream.fill(buffer.matrix_mut(1)?, 5u8)?;
        ring.write(&buffer, 2..6, &file, 1, 0)?;
        assert!(finish(&ring)?.route.page_cache);
        assert_eq!(fs::read(&path.0).unwrap(), [0, 5, 5, 5, 5]);
        ring.read(&buffer, 0..1, &file, 0, 0)?;
        assert!(finish(&ring)?.error.is_some());

        let inside = (buffer.info().address + 1) as *mut _;
        let part = unsafe { Buffer::wrap(&rig.gpu, &config.size(4), inside) }?;
        assert_invalid(part.matrix::<f32>(1), "not aligned");
        delay(&rig.other);
        part.sync_before_io(&rig.other)?;
        assert!(rig.other.is_done()?);
        Ok(())
    });
}

#[test]
fn a_peer_puts_and_gets_within_its_rights() {
    on_each_backend(|rig| {
        let config = NodeConfig::default()
            .interfaces("lo".into())
            .transports("tcp".into());
        let here = match Node::new(&rig.gpu, &config) {
            Err(error) if error.code() == ErrorCode::LibraryAbsent && !gpu_is_required() => {
                eprintln!("skipped: {error}");
                return Ok(());
            }
            node => node?,
        };
        let there = Node::new(&rig.gpu, &config)?;
        let mut ours = Buffer::new(&rig.gpu, MemoryKind::Device, 8)?;
        let theirs = Buffer::new(&rig.gpu, MemoryKind::Device, 8)?;
        let [open, read_only] =
            [Access::ReadWrite, Access::Read].map(|it| there.register(&theirs, it).unwrap());
        let peer = here.connect(there.address()?)?;
        let (remote, readable) = (
            peer.open(&open.descriptor()?)?,
            peer.open(&read_only.descriptor()?)?,
        );
        assert_eq!((readable.size(), readable.access()), (8, Access::Read));
        assert!(peer.transports().contains("tcp"));
        assert_eq!(there.stats()?.evictions, 0);
        if let Err(reason) = here.check_gpudirect() {
            assert_eq!(reason.code(), ErrorCode::Unsupported);
        }

        let ring = Ring::new(&rig.gpu, 4)?;
        rig.stream
            .upload(ours.matrix_mut(1)?, &[1u8, 2, 3, 4, 0, 0, 0, 0])?;
        assert_invalid(ring.put(&ours, 0..4, &readable, 0, 0), "");
        ring.put(&ours, 0..4, &remote, 2, 0)?;
        assert_eq!(finish(&ring)?.bytes, 4);
        ring.get(&ours, 4..8, &readable, 1, 0)?;
        assert_eq!(finish(&ring)?.bytes, 4);
        assert_eq!(
            rig.stream.to_vec(ours.matrix::<u8>(1)?)?,
            [1, 2, 3, 4, 0, 1, 2, 3]
        );
        assert_invalid(here.connect(b"nonsense"), "");
        assert_invalid(
            Node::new(&rig.gpu, &config.interfaces("l\0o".into())),
            "NUL",
        );
        Ok(())
    });
}
