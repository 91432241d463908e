//! The caller's closures, reader and writer, as the library calls them.

use crate::callback::{run_callback, Panic};
use crate::{Error, Result};
use cgrt_sys::cgrt_progress_hook;
use std::ffi::c_void;
use std::fmt;
use std::io::{self, Read, Write};

/// Linux's number for an input or output error. The caller gets the real cause instead.
const EIO: i32 = 5;

/// A closure of the caller's, in a description that can be copied, shown and shared.
pub(super) struct Hook<'a, F: ?Sized>(pub &'a F);

impl<F: ?Sized> Clone for Hook<'_, F> {
    fn clone(&self) -> Self {
        Self(self.0)
    }
}

impl<F: ?Sized> fmt::Debug for Hook<'_, F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Hook")
    }
}

pub(super) type Progress<'a> = Hook<'a, dyn Fn(u64, u64) -> bool + Sync + 'a>;

#[derive(Default)]
pub(super) struct Callbacks<'a> {
    /// Returns whether to go on.
    pub progress: Option<&'a mut dyn FnMut(u64, u64) -> bool>,
    pub log: Option<&'a dyn Fn() -> io::Result<u64>>,
    pub reader: Option<&'a mut dyn Read>,
    pub writer: Option<&'a mut dyn Write>,
    pub failure: Option<Failure>,
}

pub(super) enum Failure {
    Panic(Panic),
    Io(io::Error),
}

impl<'a> Callbacks<'a> {
    /// [`run`](Self::run), with a description's progress closure. `call` also gets the function to
    /// give the library, which is none if there is no closure.
    pub fn run_with<T>(
        self,
        progress: &Option<Progress>,
        name: &str,
        call: impl FnOnce(cgrt_progress_hook, *mut c_void) -> Result<T>,
    ) -> Result<T> {
        let mut closure = progress.as_ref().map(|hook| hook.0);
        let callbacks = Callbacks {
            progress: closure.as_mut().map(|closure| closure as _),
            log: self.log,
            ..Callbacks::default()
        };
        callbacks.run(name, |data| {
            call(progress.as_ref().and(Some(ask_to_go_on)), data)
        })
    }

    pub fn with_progress(progress: &'a mut dyn FnMut(u64, u64) -> bool) -> Self {
        Self {
            progress: Some(progress),
            ..Self::default()
        }
    }

    /// `call` gets the user data for the functions below. A panic in a callback goes on once it
    /// has returned.
    pub fn run<T>(mut self, name: &str, call: impl FnOnce(*mut c_void) -> Result<T>) -> Result<T> {
        let result = call(std::ptr::addr_of_mut!(self).cast());
        match self.failure {
            None => result,
            Some(Failure::Panic(panic)) => std::panic::resume_unwind(panic),
            Some(Failure::Io(error)) => Err(Error::from_io(name, &error)),
        }
    }
}

/// Gives `None` if this callback or an earlier one has failed.
///
/// # Safety
/// `data` must come from [`Callbacks::run`], on its thread.
unsafe fn call_back<T>(
    data: *mut c_void,
    action: impl FnOnce(&mut Callbacks) -> io::Result<T>,
) -> Option<T> {
    // SAFETY: as the caller promises.
    let callbacks = unsafe { &mut *data.cast::<Callbacks>() };
    if callbacks.failure.is_none() {
        callbacks.failure = Some(match run_callback(|| action(callbacks)) {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => Failure::Io(error),
            Err(panic) => Failure::Panic(panic),
        });
    }
    None
}

pub(super) unsafe extern "C" fn ask_to_go_on(done: u64, total: u64, data: *mut c_void) -> bool {
    let ask = |callbacks: &mut Callbacks| match &mut callbacks.progress {
        Some(progress) => Ok(progress(done, total)),
        None => Ok(true),
    };
    // SAFETY: the library passes the user data on, on the calling thread.
    unsafe { call_back(data, ask) == Some(true) }
}

pub(super) unsafe extern "C" fn report(done: u64, total: u64, data: *mut c_void) {
    // SAFETY: as there.
    unsafe { ask_to_go_on(done, total, data) };
}

pub(super) unsafe extern "C" fn log(mark: *mut u64, data: *mut c_void) -> bool {
    // SAFETY: the library passes the user data on, on the calling thread, and a place for the mark.
    unsafe {
        let place = call_back(data, |it| it.log.expect("it was set")());
        place.map(|place| *mark = place).is_some()
    }
}

pub(super) unsafe extern "C" fn write(bytes: *const c_void, count: u64, data: *mut c_void) -> i32 {
    if count == 0 {
        return 0;
    }
    // SAFETY: the library lends that many bytes, and passes the user data on.
    let written = unsafe {
        let bytes = std::slice::from_raw_parts(bytes.cast(), count as usize);
        call_back(data, |it| {
            it.writer.as_mut().expect("it was set").write_all(bytes)
        })
    };
    written.map_or(EIO, |()| 0)
}

pub(super) unsafe extern "C" fn read(
    bytes: *mut c_void,
    capacity: u64,
    count: *mut u64,
    data: *mut c_void,
) -> i32 {
    // A reader may look at its buffer, so that is cleared; the limit keeps short reads cheap.
    let capacity = capacity.min(64 << 10) as usize;
    // SAFETY: the library lends that many bytes.
    let buffer = unsafe {
        bytes.cast::<u8>().write_bytes(0, capacity);
        std::slice::from_raw_parts_mut(bytes.cast(), capacity)
    };
    let fill = |callbacks: &mut Callbacks| loop {
        match callbacks.reader.as_mut().expect("it was set").read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => break result.map(|length| buffer[..length].len()),
        }
    };
    // SAFETY: the library passes the user data on, and a place for the count.
    unsafe {
        call_back(data, fill).map_or(EIO, |length| {
            *count = length as u64;
            0
        })
    }
}
