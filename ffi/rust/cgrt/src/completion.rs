//! Futures that work on any executor.

use crate::background::{lock, Background};
use crate::{Context, Error, ErrorCode, Result, Stream};
use std::future::Future;
use std::panic::{catch_unwind, resume_unwind, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Waker};

/// A waker may run its task at once, and the thread of a stream's callback may not call CUDA. So
/// one thread wakes for all streams.
static WAKER: Background = Background::new("cgrt-waker", 1);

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
            if let Some(waker) = passed.deliver(()) {
                if let Err(wake) = WAKER.run(Box::new(|| waker.wake())) {
                    wake();
                }
            }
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

/// Calls on one of this crate's threads, so that the executor's are not blocked.
///
/// They start without being polled. If they panic, so does the task that awaits them.
#[derive(Debug)]
#[must_use = "the result is lost, and a search may not run"]
pub struct Task<T>(Arc<Mailbox<std::thread::Result<Result<T>>>>);

/// What becomes of calls whose [`Task`] is dropped before they start.
#[derive(PartialEq)]
pub(crate) enum IfDropped {
    Run,
    Skip,
}

impl<T: Send + 'static> Task<T> {
    pub(crate) fn spawn(
        name: &str,
        threads: &'static Background,
        if_dropped: IfDropped,
        calls: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Self {
        let outcome = Mailbox::new();
        let task = Self(outcome.clone());
        let job = move || {
            if if_dropped == IfDropped::Skip && Arc::strong_count(&outcome) == 1 {
                return;
            }
            if let Some(waker) = outcome.deliver(catch_unwind(AssertUnwindSafe(calls))) {
                waker.wake();
            }
        };
        if threads.run(Box::new(job)).is_err() {
            let cause = "the system cannot start another thread";
            let error = Error::new(ErrorCode::OutOfMemory, name, cause);
            task.0.deliver(Ok(Err(error)));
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
