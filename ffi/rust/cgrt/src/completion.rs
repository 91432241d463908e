//! Awaiting a stream, on any executor.

use crate::{Context, Error, ErrorCode, Result, Stream};
use std::future::Future;
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::mpsc::{channel, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{self, Poll, Waker};

const NAME: &str = "Stream::completion";

#[derive(Debug, Default)]
struct Signal {
    is_done: bool,
    waker: Option<Waker>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A waker may run its task at once, and the thread of a stream's callback may not call CUDA. So
/// one thread wakes for all streams.
fn waking_thread() -> Result<Sender<Waker>> {
    static SENDER: Mutex<Option<Sender<Waker>>> = Mutex::new(None);
    let mut known = lock(&SENDER);
    if let Some(sender) = &*known {
        return Ok(sender.clone());
    }
    let (sender, wakers) = channel::<Waker>();
    let wake_all = move || {
        for waker in wakers {
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
    };
    let thread = std::thread::Builder::new().name("cgrt-waker".into());
    match thread.spawn(wake_all) {
        Ok(_) => Ok(known.insert(sender).clone()),
        Err(error) => Err(Error::new(ErrorCode::OutOfMemory, NAME, error)),
    }
}

/// Ready when a stream has passed a point, with an error if the device has faulted. Dropping it
/// cancels nothing.
#[derive(Debug)]
#[must_use = "the work goes on, but nothing waits for it"]
pub struct StreamFuture {
    signal: Arc<Mutex<Signal>>,
    context: Context,
}

impl Stream {
    /// A future for the work queued so far.
    pub fn completion(&self) -> Result<StreamFuture> {
        let sender = waking_thread()?;
        let signal = Arc::<Mutex<Signal>>::default();
        let future = StreamFuture {
            signal: signal.clone(),
            context: self.context().clone(),
        };
        let finish = move || {
            let mut signal = lock(&signal);
            signal.is_done = true;
            if let Some(waker) = signal.waker.take() {
                sender.send(waker).expect("the waking thread never ends");
            }
        };
        self.queue_callback(NAME, Box::new(finish))?;
        Ok(future)
    }
}

impl Future for StreamFuture {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        // Wakers are cloned and dropped outside the lock, which the stream may be waiting for.
        let waker = task.waker().clone();
        let mut signal = lock(&self.signal);
        if signal.is_done {
            drop(signal);
            return Poll::Ready(self.context.check_last_error());
        }
        let earlier = signal.waker.replace(waker);
        drop(signal);
        drop(earlier);
        Poll::Pending
    }
}
