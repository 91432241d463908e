//! Calls and drops in places where the library is waiting for the caller.

use crate::support::*;
use cgrt::*;
use std::sync::mpsc::sync_channel;
use std::sync::Arc;

#[test]
fn a_stream_callback_may_drop_the_last_handle_of_anything() {
    on_each_backend(|rig| {
        let mut gpu = context_on(rig.gpu.backend());
        let native_owner = Arc::new(());
        let (tell, told) = sync_channel(1);
        {
            let stream = gpu.stream(StreamRole::Similarity)?;
            let borrowed =
                unsafe { gpu.borrow_stream(std::ptr::null_mut(), native_owner.clone()) }?;
            let pool = pool_of(&gpu, MemoryKind::Device);
            let index = Index::new(&gpu, 1, Metric::Dot)?;
            index.add(&[7], &[1.0])?;
            let query = DeviceSlice::register(&gpu, vec![1.0])?;
            let (mut ids, mut scores) = (pool.zeros(&stream, 1)?, pool.zeros(&stream, 1)?);
            let (give, given) = sync_channel::<Box<dyn Send>>(1);
            stream.add_callback(move || {
                drop(given.recv().unwrap());
                tell.send(()).unwrap();
            })?;
            // Queued behind the callback, so each drop has work to wait for.
            let (found, best) = (ids.matrix_mut(1)?, scores.matrix_mut(1)?);
            index.query_into(&Query::new(query.matrix(1)?), found, best, None)?;
            let everything = (index, query, ids, scores, pool, borrowed, stream);
            give.send(Box::new(everything)).unwrap();
        }
        told.recv_timeout(PATIENCE).expect("a drop deadlocked");
        // Only a context that nothing else holds can be configured, so nothing was leaked.
        eventually(|| gpu.configure_power(&PowerConfig::default()).is_ok());
        eventually(|| Arc::strong_count(&native_owner) == 1);
        Ok(())
    });
}

#[test]
fn a_stream_callback_gets_an_error_from_calls_that_wait() {
    on_each_backend(|rig| {
        let (index, event) = (Index::new(&rig.gpu, 1, Metric::Dot)?, Event::new(&rig.gpu)?);
        let ((tell, told), pool) = (sync_channel(1), rig.pool.clone());
        rig.stream.add_callback(move || {
            let search = index.search(&[1.0], 1).map(drop);
            tell.send([search, event.synchronize(), pool.trim(0)])
                .unwrap();
        })?;
        for result in told.recv_timeout(PATIENCE).unwrap() {
            assert_invalid(result, "a callback may not");
        }
        Ok(())
    });
}

#[test]
fn a_capture_may_describe_an_index_and_drop_it_but_not_write_it() {
    on_each_backend(|rig| {
        let mut gpu = context_on(rig.gpu.backend());
        let stream = gpu.stream(StreamRole::Similarity)?;
        let index = Index::new(&gpu, 1, Metric::Dot)?;
        index.add(&[7], &[1.0])?;
        index.search(&[1.0], 1)?;
        let mut pinned = DeviceSlice::register(&gpu, vec![0u32])?;
        stream.fill(&mut pinned, 1)?;
        Graph::capture(&stream, move || {
            assert!(index.contains(7)? && index.info()?.count == 1);
            assert_invalid(index.remove(&[7]), "cannot capture");
            assert_invalid(index.search(&[1.0], 1), "cannot capture");
            drop((index, pinned));
            Ok(())
        })?;
        drop(stream);
        eventually(|| gpu.configure_power(&PowerConfig::default()).is_ok());
        Ok(())
    });
}

#[test]
fn a_capture_that_waits_for_another_threads_call_ends_with_an_error() {
    // The wait is in this crate alone, so one backend shows it.
    let stream = context_on(Backend::Cpu).stream(StreamRole::Graph).unwrap();
    let other = stream.clone();
    let captured = Graph::capture(&stream, || {
        std::thread::spawn(move || other.synchronize())
            .join()
            .unwrap()
    });
    assert_fails(captured, ErrorCode::WouldBlock, "has been capturing");
    stream.synchronize().unwrap();
}
