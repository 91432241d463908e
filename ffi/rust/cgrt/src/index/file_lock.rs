//! Taking turns at changing a file.

use super::callbacks::{ask_to_go_on, Callbacks};
use crate::callback::refuse_in_callback;
use crate::error::c_path;
use crate::handle::Handle;
use crate::Result;
use cgrt_sys::*;
use std::path::Path;

/// The turn to change a file, held from before a load until after the save.
///
/// This process's saves go through. Other processes' saves, and other locks of the file, wait until
/// it is dropped.
#[derive(Debug)]
#[must_use = "the turn ends when this is dropped"]
pub struct FileLock {
    _handle: Handle<cgrt_file_lock>,
}

impl FileLock {
    /// Waits for the turn, for as long as `keep_waiting` returns true. After that it fails with
    /// [`Cancelled`](crate::ErrorCode::Cancelled). The file need not exist.
    pub fn new(path: impl AsRef<Path>, mut keep_waiting: impl FnMut() -> bool) -> Result<Self> {
        const NAME: &str = "FileLock::new";
        refuse_in_callback(NAME)?;
        let path = c_path(NAME, path.as_ref())?;
        let _handle = Callbacks::with_progress(&mut |_, _| keep_waiting()).run(NAME, |data| {
            // SAFETY: the path and the callback outlive the call.
            Handle::create(|made| unsafe {
                cgrt_file_lock_create(path.as_ptr(), Some(ask_to_go_on), data, made)
            })
        })?;
        Ok(Self { _handle })
    }
}
