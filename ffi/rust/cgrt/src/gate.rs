//! Keeps other threads' calls out of a graph that one thread is capturing.

use crate::background::lock;
use crate::callback::{is_in_callback, refuse_in_callback};
use crate::{Error, ErrorCode, Result};
use std::cell::Cell;
use std::ptr::null;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// How long a waiting capture holds new calls back, at its first try and at most.
const FIRST_HOLD: Duration = Duration::from_millis(1);
const LONGEST_HOLD: Duration = Duration::from_millis(500);
/// A capture only records, so one that lasts this long is waiting for the caller.
const PATIENCE: Duration = Duration::from_secs(5);

thread_local! {
    /// The gate that this thread has passed, and the one that it has closed.
    static PASSED: Cell<*const Gate> = const { Cell::new(null()) };
    static CLOSED: Cell<*const Gate> = const { Cell::new(null()) };
}

#[derive(Debug, Default)]
struct State {
    calls: usize,
    /// A thread is capturing, or is waiting for the calls to leave.
    has_capture: bool,
    /// Counts the tries to close the gate.
    round: u64,
    /// Those of `calls` that passed in an earlier round.
    earlier_calls: usize,
    holds_new_calls: bool,
    closed_at: Option<Instant>,
}

/// One for each context. Calls pass it together, and a capture closes it.
#[derive(Debug, Default)]
pub(crate) struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

pub(crate) fn is_capturing() -> bool {
    !CLOSED.with(Cell::get).is_null()
}

pub(crate) fn refuse_nested_capture(name: &str) -> Result<()> {
    if is_in_callback() || is_capturing() || !PASSED.with(Cell::get).is_null() {
        let cause = "this thread is capturing already, or is inside another call";
        return Err(Error::invalid(name, cause));
    }
    Ok(())
}

impl Gate {
    fn is_closed_by_this_thread(&self) -> bool {
        std::ptr::eq(CLOSED.with(Cell::get), self)
    }

    fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State>,
        condition: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'a, State> {
        let woken = self.changed.wait_while(state, condition);
        woken.unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the round in which it passed.
    fn pass(&self, name: &str) -> Result<u64> {
        let mut state = lock(&self.state);
        loop {
            state = self.wait_while(state, |state| state.holds_new_calls);
            let closed_at = match state.closed_at {
                Some(closed_at) => closed_at,
                None => break,
            };
            let left = PATIENCE.checked_sub(closed_at.elapsed()).ok_or_else(|| {
                let cause = format!(
                    "another thread has been capturing a graph for {PATIENCE:?}; \
                     a capture must not wait for other threads' calls"
                );
                Error::new(ErrorCode::WouldBlock, name, cause)
            })?;
            let woken = self.changed.wait_timeout(state, left);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.calls += 1;
        Ok(state.round)
    }

    /// For a call that a graph can record.
    pub fn enter(&self, name: &str) -> Result<Entry<'_>> {
        refuse_in_callback(name)?;
        let is_captured = self.is_closed_by_this_thread();
        let outer = PASSED.with(Cell::get);
        let is_counted = !is_captured && !std::ptr::eq(outer, self);
        let round = is_counted.then(|| self.pass(name)).transpose()?;
        PASSED.with(|passed| passed.set(self));
        Ok(Entry {
            is_captured,
            outer,
            counted_in: round.map(|round| (self, round)),
        })
    }

    /// For a call that waits, allocates or uses the caller's memory, which a graph cannot repeat.
    pub fn enter_uncaptured(&self, name: &str) -> Result<Entry<'_>> {
        self.refuse_if_it_cannot_wait(name)?;
        self.enter(name)
    }

    /// All that a call needs if it touches no stream that a graph can capture.
    pub fn refuse_if_it_cannot_wait(&self, name: &str) -> Result<()> {
        refuse_in_callback(name)?;
        if self.is_closed_by_this_thread() {
            return Err(Error::invalid(name, "a graph cannot capture this call"));
        }
        Ok(())
    }

    /// Waits for the calls that have passed, and keeps out those of other threads. The caller has
    /// passed [`refuse_nested_capture`].
    pub fn close(&self) -> Closed<'_> {
        let mut state = self.wait_while(lock(&self.state), |state| state.has_capture);
        state.has_capture = true;
        let mut hold = FIRST_HOLD;
        // New calls go on while the earlier ones end, however long that takes. Only then are they
        // held back for a moment, since calls that always overlap would starve the capture.
        while state.calls > 0 {
            state.round += 1;
            state.earlier_calls = state.calls;
            state = self.wait_while(state, |state| state.earlier_calls > 0);
            state.holds_new_calls = true;
            (state, _) = (self.changed)
                .wait_timeout_while(state, hold, |state| state.calls > 0)
                .unwrap_or_else(PoisonError::into_inner);
            state.holds_new_calls = false;
            self.changed.notify_all();
            hold = LONGEST_HOLD.min(2 * hold);
        }
        state.closed_at = Some(Instant::now());
        CLOSED.with(|closed| closed.set(self));
        Closed(self)
    }
}

/// A call that has passed the gate.
pub(crate) struct Entry<'a> {
    /// This thread is capturing, so the call is recorded.
    pub is_captured: bool,
    outer: *const Gate,
    /// Only the outermost entry is counted: an inner one must not give way to a capture.
    counted_in: Option<(&'a Gate, u64)>,
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        PASSED.with(|passed| passed.set(self.outer));
        if let Some((gate, round)) = self.counted_in {
            let mut state = lock(&gate.state);
            state.calls -= 1;
            state.earlier_calls -= usize::from(round != state.round);
            if state.has_capture && state.earlier_calls == 0 {
                gate.changed.notify_all();
            }
        }
    }
}

/// Opens the gate again when dropped.
pub(crate) struct Closed<'a>(&'a Gate);

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        CLOSED.with(|closed| closed.set(null()));
        let mut state = lock(&self.0.state);
        (state.closed_at, state.has_capture) = (None, false);
        self.0.changed.notify_all();
    }
}
