//! Threads of this crate, for work that must not run on the thread that asks for it.

use std::collections::LinkedList;
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A thread or a spare stream that has had no work for this long goes.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(1);

/// None of this crate's locks guards state that a panic can leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) type Job = Box<dyn FnOnce() + Send>;

struct Queue {
    jobs: LinkedList<Job>,
    threads: usize,
    busy_threads: usize,
}

/// Threads that start when they are needed, take jobs in order, and end when they are idle.
pub(crate) struct Background {
    name: &'static str,
    most_threads: usize,
    queue: Mutex<Queue>,
    has_job: Condvar,
}

impl Background {
    pub const fn new(name: &'static str, most_threads: usize) -> Self {
        Self {
            name,
            most_threads,
            queue: Mutex::new(Queue {
                jobs: LinkedList::new(),
                threads: 0,
                busy_threads: 0,
            }),
            has_job: Condvar::new(),
        }
    }

    /// Gives the job back if there is no thread, and the system will not start one.
    pub fn run(&'static self, job: Job) -> Result<(), Job> {
        let mut queue = lock(&self.queue);
        let has_free_thread = queue.threads > queue.busy_threads + queue.jobs.len();
        if !has_free_thread && queue.threads < self.most_threads {
            let builder = std::thread::Builder::new().name(self.name.into());
            queue.threads += usize::from(builder.spawn(|| self.work()).is_ok());
        }
        if queue.threads == 0 {
            return Err(job);
        }
        queue.jobs.push_back(job);
        drop(queue);
        self.has_job.notify_one();
        Ok(())
    }

    fn work(&self) {
        let mut queue = lock(&self.queue);
        loop {
            (queue, _) = (self.has_job)
                .wait_timeout_while(queue, IDLE_TIME, |queue| queue.jobs.is_empty())
                .unwrap_or_else(PoisonError::into_inner);
            let job = match queue.jobs.pop_front() {
                Some(job) => job,
                None => break,
            };
            queue.busy_threads += 1;
            drop(queue);
            // The panic hook has reported a panic, and dropping its payload could panic again.
            std::mem::forget(catch_unwind(AssertUnwindSafe(job)));
            queue = lock(&self.queue);
            queue.busy_threads -= 1;
        }
        queue.threads -= 1;
    }
}

/// Runs a clean-up that may wait, for a thread that may not. Clean-ups keep their order.
pub(crate) fn clean_up_later(clean_up: impl FnOnce() + Send + 'static) {
    static CLEANER: Background = Background::new("cgrt-cleaner", 1);
    // With no thread to be had, a leak is better than a deadlock.
    std::mem::forget(CLEANER.run(Box::new(clean_up)));
}
