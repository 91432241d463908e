//! Who uses a piece of memory, so that the next user can wait for them.
//!
//! The borrow checker keeps calls apart, but their work outlives them. So each stream that has
//! touched the memory has a lane here. Once the memory has changed hands, each call also marks its
//! end with an event, and the next user waits for that rather than for the whole stream.

use crate::background::{clean_up_later, lock};
use crate::callback::{is_in_callback, must_not_free};
use crate::gate::is_capturing;
use crate::{Context, Error, ErrorCode, Event, Result, Stream};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

/// Beyond this, lanes that nobody must wait for are forgotten.
const MANY_LANES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}

/// What keeps the memory, and frees it when dropped.
pub(crate) trait Owner: Send + Sync {
    /// Told of each stream before its first use.
    fn add_stream(&self, _stream: &Stream) -> Result<()> {
        Ok(())
    }

    /// Whether its own drop lets the queued work finish first.
    fn frees_in_order(&self) -> bool {
        true
    }
}

#[derive(Clone)]
struct Lane {
    stream: Stream,
    /// The slices of one call share it, so it is recorded again only once the others have let go.
    end: Option<Arc<Event>>,
    /// An earlier `end`, which saves making an event.
    spare_end: Option<Arc<Event>>,
    /// `end` covers the lane's latest use.
    is_marked: bool,
    /// The latest write, or a read since.
    pending: Option<Access>,
}

impl Lane {
    fn conflicts_with(&self, access: Access) -> bool {
        matches!(self.pending, Some(pending) if pending.max(access) == Access::Write)
    }

    fn mark(&self) -> Option<&Event> {
        self.end.as_deref().filter(|_| self.is_marked)
    }

    /// `shared` is the end of the call, once one of its slices has recorded that.
    fn mark_end(&mut self, shared: &mut Option<Arc<Event>>) -> Result<()> {
        let is_ours_alone = |end: &Arc<Event>| Arc::strong_count(end) == 1;
        let mut kept = [self.end.take(), self.spare_end.take()];
        if shared.is_none() {
            let free = kept.iter_mut().find(|it| it.iter().any(is_ours_alone));
            let end = match free.and_then(Option::take) {
                Some(end) => end,
                None => Arc::new(Event::new(self.stream.context())?),
            };
            end.record_in_call(&self.stream)?;
            *shared = Some(end);
            self.spare_end = kept.into_iter().flatten().next();
        } else {
            self.spare_end = kept.into_iter().flatten().find(is_ours_alone);
        }
        self.end = shared.clone();
        Ok(())
    }

    fn wait_on_host(&self) -> Result<()> {
        self.mark()
            .map_or_else(|| self.stream.synchronize_in_call(), Event::synchronize)
    }
}

#[derive(Default)]
pub(crate) struct Lanes(Vec<Lane>);

impl Lanes {
    fn position(&self, stream: &Stream) -> Option<usize> {
        self.0.iter().position(|lane| lane.stream == *stream)
    }

    fn forget_uses(&mut self) {
        self.0.iter_mut().for_each(|lane| lane.pending = None);
    }

    /// Makes `stream` wait for the uses that conflict with its own, and notes that.
    pub fn order(&mut self, stream: &Stream, access: Access) -> Result<()> {
        let own = self.position(stream).unwrap_or_else(|| {
            if self.0.len() >= MANY_LANES {
                self.0.retain(|lane| lane.pending.is_some());
            }
            self.0.push(Lane {
                stream: stream.clone(),
                end: None,
                spare_end: None,
                is_marked: false,
                pending: None,
            });
            self.0.len() - 1
        });
        let is_behind_the_write = self.0[own].pending.is_some();
        if access == Access::Write || !is_behind_the_write {
            let others = self.0.iter().filter(|lane| lane.stream != *stream);
            for lane in others.filter(|lane| lane.conflicts_with(access)) {
                match lane.mark() {
                    Some(end) => stream.wait_event_in_call(end)?,
                    None => stream.wait_stream_in_call(&lane.stream)?,
                }
            }
        }
        if access == Access::Write {
            self.forget_uses();
        }
        let lane = &mut self.0[own];
        lane.pending = lane.pending.max(Some(access));
        lane.is_marked = false;
        Ok(())
    }
}

#[derive(Default)]
struct State {
    lanes: Lanes,
    host_has_waited: bool,
    /// A graph launch borrows nothing, so the claims are counted as in a `RefCell`.
    readers: usize,
    has_writer: bool,
    ended_claims: u64,
}

pub(crate) struct Tracker {
    state: Mutex<State>,
    owner: Option<Box<dyn Owner>>,
    context: Context,
}

/// The right to read or write, for one call or for one borrow by the host.
pub(crate) struct Claim {
    tracker: Arc<Tracker>,
    access: Access,
    stream: Option<*mut cgrt_sys::cgrt_stream>,
    /// The tracker's count when it was granted. None once it has ended.
    ended_before: Option<u64>,
}

// SAFETY: the pointer is only compared.
unsafe impl Send for Claim {}
// SAFETY: likewise.
unsafe impl Sync for Claim {}

impl Tracker {
    pub fn new(context: &Context, owner: impl Owner + 'static) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            owner: Some(Box::new(owner)),
            context: context.clone(),
        })
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Whether a stream has used it since the host last wrote it.
    pub fn has_pending_work(&self) -> bool {
        let state = self.state();
        state.lanes.0.iter().any(|lane| lane.pending.is_some())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn state_if_free(&self, name: &str, access: Access) -> Result<MutexGuard<'_, State>> {
        let state = self.state();
        if state.has_writer || (access == Access::Write && state.readers > 0) {
            let cause = "a graph's memory is borrowed by the host, or in use on another thread";
            return Err(Error::new(ErrorCode::WouldBlock, name, cause));
        }
        Ok(state)
    }

    fn grant(
        self: &Arc<Self>,
        state: &mut State,
        access: Access,
        stream: Option<&Stream>,
    ) -> Claim {
        match access {
            Access::Read => state.readers += 1,
            Access::Write => state.has_writer = true,
        }
        Claim {
            tracker: self.clone(),
            access,
            stream: stream.map(Stream::as_raw),
            ended_before: Some(state.ended_claims),
        }
    }

    pub fn claim_for_stream(
        self: &Arc<Self>,
        name: &str,
        stream: &Stream,
        access: Access,
    ) -> Result<Claim> {
        let mut state = self.state_if_free(name, access)?;
        if let (None, Some(owner)) = (state.lanes.position(stream), &self.owner) {
            owner.add_stream(stream)?;
        }
        state.lanes.order(stream, access)?;
        Ok(self.grant(&mut state, access, Some(stream)))
    }

    pub fn claim_for_host(self: &Arc<Self>, name: &str, access: Access) -> Result<Claim> {
        let claim = self.grant(&mut *self.state_if_free(name, access)?, access, None);
        self.wait(name, access)?;
        // The claim has kept out any new use of the kind that was waited for.
        for lane in &mut self.state().lanes.0 {
            if lane.conflicts_with(access) {
                lane.pending = (access == Access::Read).then_some(Access::Read);
            }
        }
        Ok(claim)
    }

    /// Blocks until the reads that were queued before have ended, and keeps no new one out.
    pub fn wait_for_earlier_reads(&self, name: &str) -> Result<()> {
        if !self.has_pending_work() {
            return Ok(());
        }
        let ended_claims = self.state().ended_claims;
        self.wait(name, Access::Write)?;
        let mut state = self.state();
        if state.readers == 0 && state.ended_claims == ended_claims {
            state.lanes.forget_uses();
        }
        Ok(())
    }

    /// Blocks until the uses that conflict with `access` have ended.
    pub fn wait(&self, name: &str, access: Access) -> Result<()> {
        let _entry = self.context.gate().enter_uncaptured(name)?;
        let mut state = self.state();
        state.host_has_waited = true;
        let conflicting = state
            .lanes
            .0
            .iter()
            .filter(|lane| lane.conflicts_with(access));
        let lanes: Vec<_> = conflicting.cloned().collect();
        drop(state);
        lanes.iter().try_for_each(Lane::wait_on_host)
    }
}

impl Claim {
    /// Its stream has ended all its work, so nobody must wait for that stream or keep it alive.
    pub fn forget_stream(&self) {
        let lanes = &mut self.tracker.state().lanes.0;
        lanes.retain(|lane| Some(lane.stream.as_raw()) != self.stream);
    }

    /// What dropping it does. The claims of one call pass one `mark`, and so record one event.
    pub fn end(&mut self, mark: &mut Option<Arc<Event>>) {
        let ended_before = match self.ended_before.take() {
            Some(count) => count,
            None => return,
        };
        let mut state = self.tracker.state();
        match self.access {
            Access::Read => state.readers -= 1,
            Access::Write => state.has_writer = false,
        }
        if state.ended_claims != ended_before {
            // Another thread's read may have been queued after the mark, which must cover it too.
            *mark = None;
        }
        state.ended_claims += 1;
        if state.host_has_waited || state.lanes.0.len() > 1 {
            let is_ours = |lane: &&mut Lane| Some(lane.stream.as_raw()) == self.stream;
            if let Some(lane) = state.lanes.0.iter_mut().find(is_ours) {
                // Without a mark, the next user waits for the whole stream.
                lane.is_marked = lane.mark_end(mark).is_ok();
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.end(&mut None);
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let frees_at_once = matches!(&self.owner, Some(owner) if !owner.frees_in_order());
        let must_wait = frees_at_once && self.has_pending_work();
        if must_not_free() || (frees_at_once && is_capturing()) || (must_wait && is_in_callback()) {
            let moved = Self {
                state: std::mem::take(&mut self.state),
                owner: self.owner.take(),
                context: self.context.clone(),
            };
            return clean_up_later(move || drop(moved));
        }
        // Memory that a stream may still be using can only be leaked.
        if must_wait && matches!(self.wait("drop", Access::Write), Err(error) if !error.is_fatal())
        {
            std::mem::forget(self.owner.take());
        }
        // Before the lanes, which may hold the last reference to a borrowed stream.
        self.owner = None;
    }
}

impl fmt::Debug for Tracker {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tracker").finish_non_exhaustive()
    }
}
