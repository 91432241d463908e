//! Stores two rows and finds the nearer one, through bindings that the build script generates.

#[allow(dead_code, non_camel_case_types)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/cgrt.rs"));
}

use std::ffi::CStr;
use std::mem::{size_of_val, zeroed};
use std::ptr::{null, null_mut};
use sys::*;

/// Takes what a call returned: null, or an error that the caller owns.
unsafe fn check(error: *mut cgrt_error) -> Result<(), String> {
    if error.is_null() {
        return Ok(());
    }
    let message = CStr::from_ptr(cgrt_error_get_message(error));
    let message = message.to_string_lossy().into_owned();
    cgrt_error_destroy(error);
    Err(message)
}

/// An opaque handle, with the function that destroys it. Handles may go in any order.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this owns the handle, and each destroy function takes null.
        unsafe { self.1(self.0) }
    }
}

fn nearest(query: [f32; 2]) -> Result<u64, String> {
    let mut gpu = Owned(null_mut(), cgrt_context_destroy);
    let mut stream = Owned(null_mut(), cgrt_stream_destroy);
    let mut index = Owned(null_mut(), cgrt_index_destroy);
    let (ids, rows) = ([10, 20], [1.0f32, 0.0, 1.0, 1.0]);
    let (mut id, mut score) = (0, 0.0);
    // SAFETY: the arrays have the sizes that the calls are told, and outlive the last wait.
    unsafe {
        check(cgrt_context_create(null(), &mut gpu.0))?;
        check(cgrt_stream_get(gpu.0, CGRT_ROLE_SIMILARITY, &mut stream.0))?;

        // Every config and descriptor gets its size and its defaults from an `_init` function.
        let mut config: cgrt_index_config = zeroed();
        cgrt_index_config_init(&mut config, size_of_val(&config) as u64);
        config.dim = 2;
        check(cgrt_index_create(gpu.0, &config, &mut index.0))?;
        let rows = rows.as_ptr().cast();
        check(cgrt_index_add(index.0, stream.0, 2, ids.as_ptr(), rows, 2))?;

        let mut search: cgrt_search_desc = zeroed();
        cgrt_search_desc_init(&mut search, size_of_val(&search) as u64);
        (search.query_count, search.k) = (1, 1);
        let (query, counts) = (query.as_ptr().cast(), null_mut());
        let queued = cgrt_index_search(
            index.0, stream.0, &search, query, &mut id, &mut score, counts,
        );
        check(queued).and(check(cgrt_stream_synchronize(stream.0)))?;
    }
    Ok(id)
}

fn main() -> Result<(), String> {
    println!("The nearest row is {}.", nearest([2.0, 3.0])?);
    Ok(())
}

#[test]
fn it_finds_the_nearer_row() {
    assert_eq!(nearest([2.0, 3.0]), Ok(20));
    assert_eq!(nearest([2.0, 0.1]), Ok(10));
}

#[test]
fn the_manual_shows_this_build_script() {
    let manual = include_str!("../../../../docs/rust.md");
    assert!(manual.contains(include_str!("../build.rs")));
}
