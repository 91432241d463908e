//! Raw bindings to libcgrt. The C headers say who owns each handle, and which threads may use it.

#![no_std]
#![allow(non_camel_case_types)]

mod bindings;

pub use bindings::*;
