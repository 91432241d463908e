//! Streams that a blocking call has to itself, so that it waits for no other thread's work and no
//! graph can capture it.

use crate::background::{lock, Background, IDLE_TIME};
use crate::handle::Handle;
use crate::{Context, Result, Stream, StreamRole};
use cgrt_sys::cgrt_stream;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Instant;

/// Not a whole `Stream`, which would keep its context alive for ever.
#[derive(Debug)]
struct Unused {
    handle: Arc<Handle<cgrt_stream>>,
    role: StreamRole,
    since: Instant,
}

#[derive(Debug, Default)]
struct Shelf {
    /// The oldest first.
    streams: Vec<Unused>,
    is_being_thinned: bool,
}

/// A context's unused streams. On the CPU each is a thread, so all but one go when they are idle.
#[derive(Debug, Default)]
pub(crate) struct Spares {
    shelf: Mutex<Shelf>,
    destroying: Mutex<()>,
}

impl Spares {
    /// No idle stream is destroyed while the result lives.
    pub fn leave_alone(&self) -> MutexGuard<'_, ()> {
        lock(&self.destroying)
    }

    /// Returns whether some may still have to go.
    fn destroy_idle(&self) -> bool {
        let _destroying = lock(&self.destroying);
        let mut shelf = lock(&self.shelf);
        let but_the_newest = &shelf.streams[..shelf.streams.len().saturating_sub(1)];
        let count = but_the_newest.partition_point(|it| it.since.elapsed() >= IDLE_TIME);
        let idle = Vec::from_iter(shelf.streams.drain(..count));
        let has_more = shelf.streams.len() > 1;
        shelf.is_being_thinned = has_more;
        drop(shelf);
        drop(idle);
        has_more
    }
}

fn thin_out(spares: Weak<Spares>) {
    loop {
        std::thread::sleep(IDLE_TIME);
        if !matches!(spares.upgrade(), Some(spares) if spares.destroy_idle()) {
            return;
        }
    }
}

/// The context keeps it for the next call.
pub(crate) struct SpareStream(Stream);

impl SpareStream {
    pub fn take(context: &Context, role: StreamRole) -> Result<Self> {
        let mut shelf = lock(&context.spares().shelf);
        let newest = shelf.streams.iter().rposition(|it| it.role == role);
        let kept = newest.map(|place| shelf.streams.remove(place));
        drop(shelf);
        Ok(Self(match kept {
            Some(unused) => Stream::new(context, unused.handle, role, None),
            None => context.create_stream(role)?,
        }))
    }

    pub fn stream(&self) -> &Stream {
        &self.0
    }
}

impl Drop for SpareStream {
    fn drop(&mut self) {
        // A thread for each context that has streams to lose.
        static THINNERS: Background = Background::new("cgrt-thinner", usize::MAX);
        let spares = self.0.context().spares();
        let mut shelf = lock(&spares.shelf);
        shelf.streams.push(Unused {
            handle: self.0.handle().clone(),
            role: self.0.role(),
            since: Instant::now(),
        });
        if shelf.streams.len() > 1 && !shelf.is_being_thinned {
            let spares = Arc::downgrade(spares);
            shelf.is_being_thinned = THINNERS.run(Box::new(|| thin_out(spares))).is_ok();
        }
    }
}
