//! An index's calls as futures.

use crate::background::Background;
use crate::completion::IfDropped;
use crate::{Hit, Index, Result, Task};

/// Enough at once to fill a device; further ones queue.
static SEARCHES: Background = Background::new("cgrt-search", 16);
/// A search on a stream that the caller chose waits for the work on it, so these are kept apart.
static SEARCHES_ON_STREAMS: Background = Background::new("cgrt-on-stream", 16);
/// These may wait for a writer's turn or for each other, so each gets a thread, within reason.
static TASKS: Background = Background::new("cgrt-task", 256);

/// The futures work on any executor.
impl Index {
    /// [`search`](Self::search), by [`spawn_search`](Self::spawn_search). The query is copied.
    pub fn search_async(&self, query: &[f32], k: usize) -> Task<Vec<Hit>> {
        let query = query.to_vec();
        self.spawn_search(move |index| index.search(&query, k))
    }

    /// Runs queries on the threads that this crate keeps for searches. If the future is dropped
    /// before they start, they never run.
    pub fn spawn_search<T: Send + 'static>(
        &self,
        search: impl FnOnce(&Index) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let threads = if self.keeps_to_stream {
            &SEARCHES_ON_STREAMS
        } else {
            &SEARCHES
        };
        let index = self.clone();
        Task::spawn("Index::spawn_search", threads, IfDropped::Skip, move || {
            search(&index)
        })
    }

    /// Runs any blocking calls, such as writes and saves, on a thread of their own. They run even
    /// if the future is dropped, so that no write is lost.
    pub fn spawn<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&mut Index) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let mut index = self.clone();
        Task::spawn("Index::spawn", &TASKS, IfDropped::Run, move || {
            calls(&mut index)
        })
    }
}
