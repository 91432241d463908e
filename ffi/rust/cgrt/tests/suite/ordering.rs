use crate::support::*;
use cgrt::*;
use std::future::Future;
use std::pin::Pin;
use std::sync::mpsc::{sync_channel, SyncSender};
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

#[test]
fn streams_wait_for_each_others_writes_and_reads() {
    on_each_backend(|rig| {
        let (mut shared, mut seen) = (rig.zeros::<u32>(64), rig.zeros::<u32>(64));
        // The second round goes by events, and the first by whole streams.
        for round in [10, 20] {
            delay(&rig.stream);
            rig.stream.fill(&mut shared, round)?;
            assert_eq!(rig.other.to_vec(&shared)?, [round; 64]);
            delay(&rig.other);
            rig.other.copy(&mut seen, &shared)?;
            rig.stream.fill(&mut shared, 1)?;
            assert_eq!(rig.values(&seen), [round; 64]);
        }
        Ok(())
    });
}

#[test]
fn the_host_waits_for_a_streams_writes_and_reads() {
    on_each_backend(|rig| {
        let mut pinned = rig.pinned.zeros::<u32>(&rig.stream, 64)?;
        let mut seen = rig.zeros::<u32>(64);
        for round in [10, 20] {
            delay(&rig.stream);
            rig.stream.fill(&mut pinned, round)?;
            assert_eq!(*pinned.host()?, [round; 64]);
            delay(&rig.other);
            rig.other.copy(&mut seen, &pinned)?;
            assert_eq!(pinned.host()?[0], round);
            pinned.host_mut()?.fill(1);
            assert_eq!(rig.values(&seen), [round; 64]);
        }
        Ok(())
    });
}

#[test]
fn a_slice_that_changes_hands_waits_for_no_later_work() {
    on_each_backend(|rig| {
        let mut pinned = rig.pinned.zeros::<u32>(&rig.stream, 64)?;
        drop(pinned.host()?);
        rig.stream.fill(&mut pinned, 3)?;
        let _held = hold(&rig.stream);
        assert_eq!(rig.other.to_vec(&pinned)?, [3; 64]);
        assert_eq!(*pinned.host_mut()?, [3; 64]);
        assert!(!rig.stream.is_done()?);
        Ok(())
    });
}

#[test]
fn a_dropped_slice_is_not_reused_while_another_stream_reads_it() {
    on_each_backend(|rig| {
        let (source, mut seen) = (rig.upload(&[7u32; 64]), rig.zeros::<u32>(64));
        delay(&rig.other);
        rig.other.copy(&mut seen, &source)?;
        drop(source);
        let _next = rig.upload(&[8u32; 64]);
        assert_eq!(rig.values(&seen), [7; 64]);
        Ok(())
    });
}

#[test]
fn random_copies_on_all_streams_match_running_them_in_turn() {
    on_each_backend(|rig| {
        let streams = StreamRole::ALL.map(|role| rig.gpu.stream(role).unwrap());
        let mut slices: Vec<_> = (0..5).map(|_| rig.zeros::<u32>(1 << 14)).collect();
        let mut model = [0; 5];
        let choices: Vec<_> = random(3000, 3)
            .iter()
            .map(|x| ((x + 0.5) * 2000.0) as usize)
            .collect();
        for (step, choice) in (1..).zip(choices.chunks(3)) {
            let (stream, turn) = (&streams[choice[0] % 8], choice[1] % 5);
            slices.rotate_left(turn);
            model.rotate_left(turn);
            let (first, rest) = slices.split_first_mut().unwrap();
            match choice[2] % 7 {
                from @ 0..=3 => {
                    stream.copy(first, &rest[from])?;
                    model[0] = model[from + 1];
                }
                4 | 5 => {
                    stream.fill(first, step)?;
                    model[0] = step;
                }
                _ => assert!(stream
                    .to_vec(&*first)?
                    .iter()
                    .all(|&value| value == model[0])),
            }
        }
        Ok(())
    });
}

#[test]
fn events_order_and_time_streams() {
    on_each_backend(|rig| {
        let (start, end) = (Event::timed(&rig.gpu)?, Event::timed(&rig.gpu)?);
        start.record(&rig.stream)?;
        let held = hold(&rig.stream);
        end.record(&rig.stream)?;
        rig.other.wait_event(&end)?;
        let third = rig.gpu.stream(StreamRole::Graph)?;
        third.wait_stream(&rig.other)?;
        std::thread::sleep(Duration::from_millis(30));
        assert!(!end.is_done()? && !third.is_done()? && !end.native().is_null());
        assert_fails(end.elapsed_since(&start), ErrorCode::WouldBlock, "");
        drop(held);
        third.synchronize()?;
        assert!(end.elapsed_since(&start)? > Duration::ZERO);
        Ok(())
    });
}

struct Bell(SyncSender<()>, Stream);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // An executor may run the task right here.
        self.1.synchronize().unwrap();
        self.0.send(()).unwrap();
    }
}

#[test]
fn a_future_wakes_its_latest_task_when_the_stream_has_passed() {
    on_each_backend(|rig| {
        let held = hold(&rig.stream);
        drop(rig.stream.completion()?);
        let mut future = rig.stream.completion()?;
        let mut poll = || {
            let (ring, rung) = sync_channel(1);
            let waker = Waker::from(Arc::new(Bell(ring, rig.stream.clone())));
            (
                Pin::new(&mut future).poll(&mut std::task::Context::from_waker(&waker)),
                rung,
            )
        };
        let ((first, earlier), (second, latest)) = (poll(), poll());
        assert!(first.is_pending() && second.is_pending() && latest.try_recv().is_err());
        drop(held);
        latest.recv_timeout(PATIENCE).unwrap();
        assert!(poll().0 == Poll::Ready(Ok(())) && earlier.try_recv().is_err());
        Ok(())
    });
}

#[test]
fn a_callback_may_panic_but_not_call_the_library() {
    on_each_backend(|rig| {
        let ((tell, told), stream) = (sync_channel(1), rig.stream.clone());
        rig.stream.add_callback(|| panic!("in a callback"))?;
        rig.stream
            .add_callback(move || tell.send(stream.synchronize()).unwrap())?;
        rig.stream.synchronize()?;
        assert_invalid(told.try_recv().unwrap(), "a callback may not");
        Ok(())
    });
}

#[test]
fn a_slice_waits_for_no_later_call_of_one_that_shared_a_call_with_it() {
    on_each_backend(|rig| {
        let source = rig.pool.upload(&rig.other, &[7u32])?;
        let mut outputs = [
            rig.pool.zeros(&rig.other, 1)?,
            rig.pool.zeros(&rig.other, 1)?,
        ];
        for _ in 0..3 {
            let [earlier, later] = &mut outputs;
            rig.stream.copy(&mut *later, &source)?;
            rig.stream.copy(&mut *earlier, &source)?;
            let held = hold(&rig.stream);
            rig.stream.copy(&mut *later, &source)?;
            rig.stream.copy(&mut *later, &source)?;
            assert_eq!(rig.other.to_vec(&*earlier)?, [7]);
            assert!(!rig.stream.is_done()?);
            drop(held);
            assert_eq!(rig.other.to_vec(&*later)?, [7]);
        }
        Ok(())
    });
}
