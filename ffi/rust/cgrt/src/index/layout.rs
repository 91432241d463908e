//! An index's spaces, as the library itself describes them.

use crate::error::check;
use crate::handle::{defaults, Handle};
use crate::{Dtype, Error, Metric, Placement, Result, Schema, Space};
use cgrt_sys::*;
use std::ffi::{CStr, CString};
use std::os::raw::c_char;

/// The library sizes its reads and writes by the space that it finds under a name. So a call gets
/// that name only from here, in the library's own bytes, together with the sizes to check against.
#[derive(Debug)]
pub(super) struct Layout {
    schema: Schema,
    space_names: Vec<CString>,
}

/// A space of an index, and the name that makes the library use that very space.
#[derive(Clone, Copy)]
pub(super) struct FoundSpace<'a> {
    pub space: &'a Space,
    pub c_name: *const c_char,
}

/// # Safety
/// `name` must be null or a string.
unsafe fn copy_name(name: *const c_char) -> CString {
    if name.is_null() {
        return CString::default();
    }
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(name) }.into()
}

impl Layout {
    pub fn of(index: &Handle<cgrt_index>) -> Result<Self> {
        let mut raw = defaults();
        // SAFETY: the handle is live.
        check(unsafe { cgrt_index_get_schema(index.raw(), &mut raw) })?;
        let (mut schema, mut space_names) = (Schema::default(), Vec::new());
        for number in 0..raw.space_count {
            // SAFETY: the index owns the array and the names. A newer library's spaces are longer
            // than this crate's, so they are stepped through by their own size.
            let (space, name) = unsafe {
                let offset = number * (*raw.spaces).struct_size;
                let space: &cgrt_space_config = &*raw.spaces.cast::<u8>().add(offset as _).cast();
                (space, copy_name(space.name))
            };
            schema.spaces.push(Space {
                name: name.to_string_lossy().into(),
                dim: space.dim as usize,
                metric: Metric::from_raw(space.metric),
                storage: Dtype::from_raw(space.storage),
                placement: Placement::from_raw(space.placement),
                tokens: space.flags & CGRT_SPACE_TOKENS != 0,
            });
            space_names.push(name);
        }
        for number in 0..raw.attribute_count as usize {
            // SAFETY: the index owns the array and the names.
            let name = unsafe { copy_name(*raw.attributes.add(number)) };
            schema.attributes.push(name.to_string_lossy().into());
        }
        Ok(Self {
            schema,
            space_names,
        })
    }

    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// An empty name stands for the only space.
    pub fn find(&self, call_name: &str, name: &str) -> Result<FoundSpace<'_>> {
        let spaces = &self.schema.spaces;
        let is_meant = |space: &Space| space.name == name || (name.is_empty() && spaces.len() == 1);
        let number = spaces.iter().position(is_meant).ok_or_else(|| {
            let names = Vec::from_iter(spaces.iter().map(|space| &space.name));
            let cause = match name {
                "" => format!("name one of the index's spaces: {names:?}"),
                _ => format!("there is no space {name:?}; the index has {names:?}"),
            };
            Error::invalid(call_name, cause)
        })?;
        Ok(FoundSpace {
            space: &spaces[number],
            c_name: self.space_names[number].as_ptr(),
        })
    }
}
