//! Raw bindings to libcgrt. The C headers say who owns each handle, and which threads may use it.
//! The `cgrt` crate is the safe interface.
//!
//! The library is found through pkg-config, or else compiled from the bundled source and linked
//! statically. The features `cuda-13`, `cublas` and `cudnn` make those parts of it required.

#![allow(non_camel_case_types)]

#[cfg(feature = "bindgen")]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}
#[cfg(not(feature = "bindgen"))]
mod bindings;

pub use bindings::*;
