use crate::support::*;
use cgrt::*;

#[test]
fn values_make_a_round_trip_through_every_kind() {
    on_each_backend(|rig| {
        let values = random(1 << 20, 1);
        for kind in [
            MemoryKind::Host,
            MemoryKind::Pinned,
            MemoryKind::Device,
            MemoryKind::Managed,
        ] {
            let mut slice = pool_of(&rig.gpu, kind).zeros(&rig.other, values.len())?;
            rig.stream.copy(&mut slice, &rig.upload(&values))?;
            assert_eq!(
                rig.stream.prefetch(&slice, MemoryKind::Host).is_ok(),
                kind == MemoryKind::Managed
            );
            assert!(rig.values(&slice) == values && slice.kind() == kind);
            assert_eq!(
                slice.host().map(|seen| *seen == values).ok(),
                (kind != MemoryKind::Device).then_some(true)
            );
            let info = rig.gpu.memory_info(Matrix::from(&slice).as_ptr())?;
            assert_eq!((info.kind, info.block.unwrap().len()), (kind, 4 << 20));
        }
        Ok(())
    });
}

#[test]
fn fills_take_any_value_and_stay_in_their_rows() {
    fn check<T: Element + PartialEq + std::fmt::Debug>(rig: &Rig, value: T) -> Result<()> {
        let (mut slice, zero) = (rig.zeros::<T>(6), T::default());
        rig.stream.fill(slice.matrix_mut(1)?.rows(1..=4)?, value)?;
        rig.stream.fill(slice.matrix_mut(2)?.rows(1..2)?, value)?;
        assert_eq!(rig.values(&slice), [zero, value, value, value, value, zero]);
        Ok(())
    }
    on_each_backend(|rig| {
        check(rig, 7u8)?;
        check(rig, 0x1234u16)?;
        check(rig, 1.5f32)?;
        check(rig, u64::MAX)?;
        check(rig, 1.5f64)
    });
}

#[test]
fn a_reused_block_comes_back_as_zeros_and_an_empty_one_works() {
    on_each_backend(|rig| {
        drop(rig.upload(&[9u32; 100]));
        assert_eq!(rig.values(&rig.zeros::<u32>(100)), [0; 100]);
        let mut empty = rig.pinned.zeros::<f32>(&rig.stream, 0)?;
        assert!(empty.is_empty() && empty.host_mut()?.is_empty() && rig.values(&empty).is_empty());
        Ok(())
    });
}

#[test]
fn wrong_sizes_and_views_are_refused() {
    on_each_backend(|rig| {
        let (source, mut slice) = (rig.zeros::<f32>(11), rig.zeros::<f32>(12));
        assert_invalid(
            rig.stream.copy(&mut slice, &source),
            "has 12 values, but must have 11",
        );
        assert_invalid(rig.stream.upload(&mut slice, &[0.0; 13]), "must have 13");
        assert_invalid(rig.stream.download(&mut [0.0; 3], &slice), "must have 3");
        assert_invalid(slice.matrix(5), "12 values are not whole rows of 5");
        assert_invalid(slice.matrix(0), "whole rows of 0");
        assert_invalid(slice.matrix(4)?.rows(2..4), "2..4 is not within 0..3");
        assert_invalid(slice.matrix(4)?.columns(..=usize::MAX), "not within 0..4");
        assert_invalid(slice.matrix(4)?.columns(1..3)?.reshape(3), "gaps");
        assert_invalid(
            rig.stream.fill(slice.matrix_mut(4)?.columns(1..)?, 1.0),
            "gaps",
        );
        let foreign = context_on(Backend::Cpu).stream(StreamRole::General)?;
        assert_invalid(foreign.to_vec(&slice), "another context");
        Ok(())
    });
}

#[test]
fn a_pool_keeps_its_limit_and_its_books() {
    on_each_backend(|rig| {
        let kept = rig.zeros::<u8>(40 << 20);
        for length in [10 << 20, usize::MAX] {
            let error = rig.pool.zeros::<f32>(&rig.stream, length).unwrap_err();
            assert!(error.code() == ErrorCode::OutOfMemory && error.is_recoverable());
        }
        let stats = rig.pool.stats()?;
        assert_eq!(
            (stats.requested_bytes, stats.failed_allocations),
            (40 << 20, 2)
        );
        let first = rig.pool.blocks()?[0];
        assert_eq!((first.state, first.bytes), (BlockState::Live, 40 << 20));
        drop(kept);
        rig.gpu.synchronize()?;
        rig.pool.trim(0)?;
        rig.gpu.trim()?;
        assert_eq!(
            rig.pool.stats()?.reserved_bytes + rig.gpu.scratch_stats()?.reserved_bytes,
            0
        );
        assert!(rig.pool.config()?.max_size == Some(64 << 20) && rig.pool.native().is_null());
        Ok(())
    });
    let resolved = PoolConfig::default().resolve(80 << 30).unwrap();
    assert_eq!(
        (resolved.max_size, resolved.release_threshold),
        (Some(24 << 30), 0.5)
    );
}

#[test]
fn a_slice_outlives_every_other_handle() {
    on_each_backend(|rig| {
        let gpu = context_on(rig.gpu.backend());
        let stream = gpu.stream(StreamRole::General)?;
        let mut slice = pool_of(&gpu, MemoryKind::Pinned).zeros(&stream, 4)?;
        delay(&stream);
        stream.fill(&mut slice, 5u32)?;
        drop((gpu, stream));
        assert_eq!(*slice.host()?, [5; 4]);
        Ok(())
    });
}

#[test]
fn a_registered_vector_stays_until_its_stream_has_read_it() {
    on_each_backend(|rig| {
        let values = random(1 << 20, 2);
        let registered = DeviceSlice::register(&rig.gpu, values.clone())?;
        let mut copy = rig.zeros(values.len());
        delay(&rig.stream);
        rig.stream.copy(&mut copy, &registered)?;
        drop(registered);
        assert!(rig.values(&copy) == values);
        let (error, _) = DeviceSlice::<f32>::register(&rig.gpu, Vec::new()).unwrap_err();
        assert_eq!(error.code(), ErrorCode::InvalidArgument);
        Ok(())
    });
}

#[test]
fn raw_pointers_and_streams_cross_both_ways() {
    on_each_backend(|rig| {
        let lender = context_on(rig.gpu.backend()).stream(StreamRole::Graph)?;
        let owner = std::sync::Arc::new(lender);
        let borrowed = unsafe { rig.gpu.borrow_stream(owner.native(), owner.clone()) }?;
        let mut slice = rig.zeros::<u32>(8);
        slice.with_mut_ptr(&borrowed, |start| {
            assert_invalid(
                Graph::capture(&rig.stream, || Ok(())),
                "inside another call",
            );
            delay(&borrowed);
            borrowed.fill(unsafe { MatrixMut::from_raw(start, 2, 4, 4) }, 3)
        })??;
        drop(borrowed);
        let read = |start| {
            rig.other
                .to_vec(unsafe { Matrix::from_raw(start, 1, 8, 8) })
        };
        assert_eq!(slice.with_ptr(&rig.other, read)??, [3; 8]);
        assert_eq!(std::sync::Arc::strong_count(&owner), 2);
        drop(slice);
        assert_eq!(std::sync::Arc::strong_count(&owner), 1);
        Ok(())
    });
}
