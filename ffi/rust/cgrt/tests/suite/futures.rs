use crate::support::*;
use cgrt::*;
use std::future::Future;
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{sync_channel, SyncSender};
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};

struct Bell(SyncSender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.try_send(());
    }
}

/// An executor that polls again only when it is woken.
pub fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    let (ring, rung) = sync_channel(1);
    let (waker, mut future) = (Waker::from(Arc::new(Bell(ring))), Box::pin(future));
    loop {
        match future
            .as_mut()
            .poll(&mut std::task::Context::from_waker(&waker))
        {
            Poll::Ready(value) => return value,
            Poll::Pending => rung.recv_timeout(PATIENCE).expect("nothing woke it"),
        }
    }
}

#[test]
fn many_awaited_searches_find_what_blocking_ones_do() {
    on_each_backend(|rig| {
        let (index, queries) = (Index::new(&rig.gpu, 8, Metric::L2)?, random(40 * 8, 2));
        index.add(&Vec::from_iter(0..500), &random(500 * 8, 1))?;
        let want = index.search_batch(&queries, 5)?;
        let tasks = Vec::from_iter(queries.chunks(8).map(|query| index.search_async(query, 5)));
        drop(index.search_async(&queries[..8], 5));
        assert_invalid(
            block_on(index.search_async(&[f32::NAN; 8], 5)),
            "query 0 has a NaN",
        );
        assert_invalid(block_on(index.search_async(&queries[..8], 0)), "k is 0");
        assert_invalid(block_on(index.search_async(&[1.0], 5)), "has 1 values");
        drop(index);
        block_on(async {
            for (task, want) in tasks.into_iter().zip(want) {
                assert_eq!(task.await?, want);
            }
            Ok(())
        })
    });
}

#[test]
fn polling_a_search_never_blocks_and_a_panic_reaches_the_awaiter() {
    on_each_backend(|rig| {
        let index = Index::new(&rig.gpu, 1, Metric::Dot)?.on_stream(&rig.other);
        index.add(&[7], &[2.0])?;
        let held = hold(&rig.other);
        let mut task = index.spawn(|index| index.search(&[3.0], 1));
        let waker = Waker::from(Arc::new(Bell(sync_channel(1).0)));
        let polled = Pin::new(&mut task).poll(&mut std::task::Context::from_waker(&waker));
        assert!(polled.is_pending());
        drop(held);
        assert_eq!(block_on(task)?, [Hit { id: 7, score: 6.0 }]);

        let task = index.spawn::<()>(|_| std::panic::panic_any(17));
        let panic = catch_unwind(AssertUnwindSafe(|| block_on(task))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&17));
        Ok(())
    });
}

/// A task's calls, which end only when `count` of them have begun.
fn meet(arrived: &Arc<AtomicUsize>, count: usize) -> impl FnOnce(&mut Index) -> Result<()> {
    let arrived = arrived.clone();
    move |_| {
        arrived.fetch_add(1, SeqCst);
        eventually(|| arrived.load(SeqCst) >= count);
        Ok(())
    }
}

#[test]
fn a_search_waits_for_no_task() {
    on_each_backend(|rig| {
        let (index, arrived) = (Index::new(&rig.gpu, 1, Metric::Dot)?, Arc::default());
        index.add(&[7], &[2.0])?;
        index.search(&[1.0], 1)?;
        let tasks = Vec::from_iter((0..300).map(|_| index.spawn(meet(&arrived, 1000))));
        assert_eq!(block_on(index.search_async(&[3.0], 1))?[0].score, 6.0);
        arrived.store(1000, SeqCst);
        tasks.into_iter().try_for_each(block_on)
    });
}

#[test]
fn tasks_that_are_spawned_together_overlap() {
    on_each_backend(|rig| {
        let index = Index::new(&rig.gpu, 1, Metric::Dot)?;
        for count in [2; 400].into_iter().chain([40]) {
            let arrived = Arc::default();
            let tasks = Vec::from_iter((0..count).map(|_| index.spawn(meet(&arrived, count))));
            tasks.into_iter().try_for_each(block_on)?;
        }
        Ok(())
    });
}

#[test]
fn dropped_searches_that_have_not_started_never_run_but_dropped_writes_do() {
    on_each_backend(|rig| {
        let index = Index::new(&rig.gpu, 1, Metric::Dot)?;
        for id in 0..400 {
            drop(index.spawn(move |index| index.add(&[id], &[1.0])));
        }
        eventually(|| index.info().unwrap().count == 400);

        // Searches with so large a k run one after the other, so the dropped ones find a queue.
        index.add(&Vec::from_iter(400..200_000), &random(199_600, 1))?;
        let search = || index.search_async(&[1.0], 200);
        let long = index.query_async(&Query::new(&random(300, 2)), 200);
        (0..1000).for_each(|_| drop(search()));
        assert_eq!(block_on(search())?.len(), 200);
        assert_eq!(block_on(long)?.len(), 300);
        let searches = index.search_profile()?.rows_searched / 200_000;
        assert!((301..1301).contains(&searches), "{searches} ran");
        Ok(())
    });
}

#[test]
fn threads_and_streams_go_when_they_are_idle() {
    // The context's own workers start on demand, and stay with it.
    let thread_count = || {
        let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = threads.flat_map(|it| std::fs::read_to_string(it.path().join("comm")));
        names
            .filter(|name| name.starts_with("cgrt-") && name != "cgrt-worker\n")
            .count()
    };
    on_each_backend(|rig| {
        let index = Index::new(&rig.gpu, 1, Metric::Dot)?;
        index.add(&[7], &[2.0])?;
        let (query, before) = (Arc::new(rig.upload(&[1.0])), thread_count());
        index.search_batch(query.matrix(1)?, 1)?;
        // Each search takes a stream, and stays on it while the index's own is held.
        let (held, arrived) = (hold(index.stream()), Arc::new(AtomicUsize::new(0)));
        let tasks = Vec::from_iter((0..128).map(|_| {
            let (query, meet) = (query.clone(), meet(&arrived, 128));
            index.spawn(move |index| meet(index).and(index.search_batch(query.matrix(1)?, 1)))
        }));
        let least = if rig.gpu.backend() == Backend::Cpu {
            200
        } else {
            100
        };
        eventually(|| arrived.load(SeqCst) == 128 && thread_count() > least);
        drop(held);
        tasks
            .into_iter()
            .try_for_each(|it| block_on(it).map(drop))?;
        eventually(|| thread_count() <= before + 4);
        assert_eq!(block_on(index.search_async(&[3.0], 1))?[0].score, 6.0);
        Ok(())
    });
}
