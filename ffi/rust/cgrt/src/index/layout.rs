//! An index's spaces and attributes, as the library itself describes them.

use super::attribute::FoundAttribute;
use crate::background::lock;
use crate::error::check;
use crate::handle::{defaults, Handle};
use crate::{AttributeType, Dtype, Error, Metric, Placement, Result, Schema, Space};
use cgrt_sys::*;
use std::ffi::{CStr, CString};
use std::os::raw::c_char;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

/// Every layout that a handle has had. None is dropped before the handle, so each can be lent.
#[derive(Debug)]
pub(super) struct Layouts {
    all: Mutex<Vec<Arc<Layout>>>,
    /// One of them.
    latest: AtomicPtr<Layout>,
}

fn describe(index: &Handle<cgrt_index>) -> Result<cgrt_index_schema> {
    let mut raw = defaults();
    // SAFETY: the handle is live.
    check(unsafe { cgrt_index_get_schema(index.raw(), &mut raw) }).map(|()| raw)
}

impl Layouts {
    pub fn of(index: &Handle<cgrt_index>) -> Result<Self> {
        // SAFETY: it was just described.
        Ok(Self::starting_with(unsafe {
            Layout::read(&describe(index)?)
        }))
    }

    fn starting_with(layout: Arc<Layout>) -> Self {
        Self {
            latest: AtomicPtr::new(Arc::as_ptr(&layout) as *mut _),
            all: Mutex::new(vec![layout]),
        }
    }

    pub fn for_snapshot(&self) -> Self {
        Self::starting_with(lock(&self.all).last().expect("it has one").clone())
    }

    /// `index` is the handle that these belong to. Its schema only grows, so counts tell them apart.
    pub fn current(&self, index: &Handle<cgrt_index>) -> &Layout {
        // SAFETY: `all` keeps it.
        let latest = unsafe { &*self.latest.load(Ordering::Acquire) };
        let raw = match describe(index) {
            Ok(raw) if !latest.is(&raw) => raw,
            _ => return latest,
        };
        let mut all = lock(&self.all);
        let number = all.iter().position(|it| it.is(&raw)).unwrap_or_else(|| {
            // SAFETY: it was just described.
            all.push(unsafe { Layout::read(&raw) });
            all.len() - 1
        });
        let current = Arc::as_ptr(&all[number]);
        self.latest.store(current as *mut _, Ordering::Release);
        // SAFETY: `all` keeps it.
        unsafe { &*current }
    }
}

/// The library sizes its reads and writes by the space that it finds under a name. So a call gets
/// that name only from here, in the library's own bytes, together with the sizes to check against.
#[derive(Debug)]
pub(super) struct Layout {
    schema: Schema,
    space_names: Vec<CString>,
    attribute_names: Vec<CString>,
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
    fn is(&self, raw: &cgrt_index_schema) -> bool {
        self.space_names.len() as u64 == raw.space_count
            && self.attribute_names.len() as u64 == raw.attribute_count
    }

    /// # Safety
    /// `raw` must describe a live index.
    unsafe fn read(raw: &cgrt_index_schema) -> Arc<Self> {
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
                optional: space.flags & CGRT_SPACE_OPTIONAL != 0,
                sparse: space.flags & CGRT_SPACE_SPARSE != 0,
            });
            space_names.push(name);
        }
        let mut attribute_names = Vec::new();
        for number in 0..raw.attribute_count as usize {
            // SAFETY: the index owns the arrays and the names.
            let (name, kind) = unsafe {
                let kind =
                    (!raw.attribute_types.is_null()).then(|| *raw.attribute_types.add(number));
                (copy_name(*raw.attributes.add(number)), kind)
            };
            let kind = kind.map_or(AttributeType::U64, AttributeType::from_raw);
            schema = schema.typed_attribute(&name.to_string_lossy(), kind);
            attribute_names.push(name);
        }
        Arc::new(Self {
            schema,
            space_names,
            attribute_names,
        })
    }

    pub fn find_attribute(&self, call_name: &str, name: &str) -> Result<FoundAttribute<'_>> {
        let names = &self.schema.attributes;
        let number = names.iter().position(|it| it == name).ok_or_else(|| {
            let cause = format!("there is no attribute {name:?}; the index has {names:?}");
            Error::invalid(call_name, cause)
        })?;
        Ok(FoundAttribute {
            name: &names[number],
            c_name: self.attribute_names[number].as_ptr(),
            kind: self.schema.type_of(name),
        })
    }

    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// An empty name stands for the only space, or else the unnamed one.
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
