//! Futures that work on any executor.

use crate::background::{lock, Background};
use crate::{Context, Error, ErrorCode, Result, Stream};
use std::future::Future;
use std::panic::{catch_unwind, resume_unwind, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Waker};

/// A waker may run its task at once, and the thread of a stream's callback may not call CUDA. So
/// one thread wakes for all streams and searches.
static WAKER: Background = Background::new("cgrt-waker", 1);

fn wake_elsewhere(waker: Option<Waker>) {
    if let Some(Err(wake)) = waker.map(|waker| WAKER.run(Box::new(|| waker.wake()))) {
        wake();
    }
}

/// A value on its way to a future.
#[derive(Debug)]
struct Mailbox<T>(Mutex<(Option<T>, Option<Waker>)>);

impl<T> Mailbox<T> {
    fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new((None, None))))
    }

    /// Gives the waker to wake.
    fn deliver(&self, value: T) -> Option<Waker> {
        let (slot, waker) = &mut *lock(&self.0);
        *slot = Some(value);
        waker.take()
    }

    fn poll<R>(
        &self,
        task: &task::Context<'_>,
        collect: impl FnOnce(&mut Option<T>) -> Option<R>,
    ) -> Poll<R> {
        // Wakers are cloned and dropped outside the lock, which a stream may be waiting for.
        let waker = task.waker().clone();
        let mut state = lock(&self.0);
        if let Some(value) = collect(&mut state.0) {
            return Poll::Ready(value);
        }
        let earlier = state.1.replace(waker);
        drop(state);
        drop(earlier);
        Poll::Pending
    }
}

/// Ready when a stream has passed a point, with an error if the device has faulted. Dropping it
/// cancels nothing.
#[derive(Debug)]
#[must_use = "the work goes on, but nothing waits for it"]
pub struct StreamFuture {
    passed: Arc<Mailbox<()>>,
    context: Context,
}

impl Stream {
    /// A future for the work queued so far.
    pub fn completion(&self) -> Result<StreamFuture> {
        let passed = Mailbox::new();
        let future = StreamFuture {
            passed: passed.clone(),
            context: self.context().clone(),
        };
        let finish = move || {
            wake_elsewhere(passed.deliver(()));
        };
        self.queue_callback("Stream::completion", Box::new(finish))?;
        Ok(future)
    }
}

impl Future for StreamFuture {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        let passed = self.passed.poll(task, |passed| *passed);
        passed.map(|()| self.context.check_last_error())
    }
}

/// A search that the library has queued, or calls on one of this crate's threads.
///
/// They start without being polled. If they panic, so does the task that awaits them.
#[derive(Debug)]
#[must_use = "the result is lost, and a search may not run"]
pub struct Task<T>(Arc<Mailbox<std::thread::Result<Result<T>>>>);

/// The other end of a [`Task`].
pub(crate) struct Promise<T>(Task<T>);

impl<T> Promise<T> {
    /// Whether its task has not been dropped.
    pub fn is_awaited(&self) -> bool {
        Arc::strong_count(&self.0 .0) > 1
    }

    pub fn fulfil(self, result: Result<T>) {
        wake_elsewhere(self.0 .0.deliver(Ok(result)));
    }
}

impl<T: Send + 'static> Task<T> {
    pub(crate) fn promised() -> (Self, Promise<T>) {
        let outcome = Mailbox::new();
        (Self(outcome.clone()), Promise(Self(outcome)))
    }

    pub(crate) fn failed(error: Error) -> Self {
        let (task, promise) = Self::promised();
        promise.fulfil(Err(error));
        task
    }

    pub(crate) fn spawn(name: &str, calls: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        // These may wait for a writer's turn or for each other, so each gets a thread, within reason.
        static TASKS: Background = Background::new("cgrt-task", 256);
        let outcome = Mailbox::new();
        let task = Self(outcome.clone());
        let job = move || {
            if let Some(waker) = outcome.deliver(catch_unwind(AssertUnwindSafe(calls))) {
                waker.wake();
            }
        };
        if TASKS.run(Box::new(job)).is_err() {
            let cause = "the system cannot start another thread";
            return Self::failed(Error::new(ErrorCode::OutOfMemory, name, cause));
        }
        task
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<T>> {
        let outcome = self.0.poll(task, Option::take);
        outcome.map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}
