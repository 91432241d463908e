//! What each row of an index holds.

use crate::error::c_string;
use crate::handle::{defaults, flag, Handle};
use crate::{AttributeType, Context, Dtype, Error, Metric, Result};
use cgrt_sys::*;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::raw::c_char;

c_enum! {
    /// Where a space keeps its rows. The small codes that a search scans are always on the device.
    Placement {
        /// On the device.
        Device = CGRT_PLACEMENT_DEVICE,
        /// On the host, so that the device holds about a quarter of the bytes.
        Host = CGRT_PLACEMENT_HOST,
    } else unknown
}

config! {
    /// One kind of vector, such as one model's embeddings.
    Space {
        /// It has no control character. An index with one space needs no name for it.
        name: String = String::new(),
        /// Values in each vector or, if it is sparse, the size of the vocabulary. It must be set.
        dim: usize = 0,
        /// Cosine by default.
        metric: Metric = Metric::Cosine,
        /// F32 by default. With F16 or Bf16, searches are exact for the rounded rows.
        storage: Dtype = Dtype::F32,
        /// The device by default.
        placement: Placement = Placement::Device,
        /// A row holds a list of vectors, which may be empty, instead of one, and is scored by MaxSim: the sum, over
        /// the query's tokens, of each one's best score among the row's.
        tokens: bool = false,
        /// A row may have no vector here. It is then no hit of this space, nor of a sum that weights it.
        optional: bool = false,
        /// A row holds a list of terms with weights, which may be empty. The metric is dot or cosine.
        sparse: bool = false,
    }
}

impl Space {
    /// With the defaults for the rest.
    pub fn new(name: &str, dim: usize) -> Self {
        Self::default().name(name.into()).dim(dim)
    }

    pub(super) fn is_dense(&self) -> bool {
        !self.tokens && !self.sparse
    }

    /// The values in one vector, one token or one term.
    pub(super) fn item_length(&self) -> usize {
        if self.sparse {
            1
        } else {
            self.dim
        }
    }

    /// For the end of a phrase in a message.
    pub(super) fn in_words(&self) -> String {
        match self.name.as_str() {
            "" => String::new(),
            name => format!(" in space {name:?}"),
        }
    }
}

config! {
    /// The spaces and attributes of an [`Index`](crate::Index).
    Schema {
        /// At least one, with distinct names.
        spaces: Vec<Space> = Vec::new(),
        /// The names of columns of numbers, which queries can filter and group by.
        attributes: Vec<String> = Vec::new(),
        /// The types of those that are not `u64`, by name.
        attribute_types: BTreeMap<String, AttributeType> = BTreeMap::new(),
    }
}

/// Keeps the names that a C descriptor points to.
#[derive(Default)]
pub(super) struct Names(Vec<CString>);

impl Names {
    pub fn keep(&mut self, call_name: &str, name: &str) -> Result<*const c_char> {
        let name = c_string(call_name, "a name", name.as_bytes())?;
        self.0.push(name);
        Ok(self.0[self.0.len() - 1].as_ptr())
    }
}

impl Schema {
    /// Adds a space.
    #[must_use]
    pub fn space(mut self, space: Space) -> Self {
        self.spaces.push(space);
        self
    }

    /// Adds an attribute of `u64`.
    #[must_use]
    pub fn attribute(mut self, name: &str) -> Self {
        self.attributes.push(name.into());
        self
    }

    /// Adds an attribute of any type.
    #[must_use]
    pub fn typed_attribute(mut self, name: &str, kind: AttributeType) -> Self {
        if kind != AttributeType::U64 {
            self.attribute_types.insert(name.into(), kind);
        }
        self.attribute(name)
    }

    pub(super) fn type_of(&self, attribute: &str) -> AttributeType {
        let kind = self.attribute_types.get(attribute);
        kind.copied().unwrap_or(AttributeType::U64)
    }

    pub(super) fn create_index(&self, context: &Context) -> Result<Handle<cgrt_index>> {
        self.with_raw("Index::with_schema", |raw| {
            // SAFETY: the context is live, and the schema outlives the call.
            Handle::create(|made| unsafe {
                cgrt_index_create_with_schema(context.as_raw(), raw, made)
            })
        })
    }

    /// Lends `call` the schema in the library's form.
    pub(super) fn with_raw<T>(
        &self,
        call_name: &str,
        call: impl FnOnce(&cgrt_index_schema) -> Result<T>,
    ) -> Result<T> {
        if let Some(name) = self
            .attribute_types
            .keys()
            .find(|it| !self.attributes.contains(it))
        {
            let cause = format!("attribute_types has {name:?}, which is not among the attributes");
            return Err(Error::invalid(call_name, cause));
        }
        let mut names = Names::default();
        let mut spaces = Vec::new();
        for space in &self.spaces {
            spaces.push(cgrt_space_config {
                name: names.keep(call_name, &space.name)?,
                dim: space.dim as u64,
                metric: space.metric as u32,
                storage: space.storage as u32,
                placement: space.placement as u32,
                flags: flag(space.tokens, CGRT_SPACE_TOKENS)
                    | flag(space.optional, CGRT_SPACE_OPTIONAL)
                    | flag(space.sparse, CGRT_SPACE_SPARSE),
                ..defaults()
            });
        }
        let attributes = self
            .attributes
            .iter()
            .map(|name| names.keep(call_name, name));
        let attributes = attributes.collect::<Result<Vec<_>>>()?;
        let types = Vec::from_iter(self.attributes.iter().map(|name| self.type_of(name) as u32));
        call(&cgrt_index_schema {
            spaces: spaces.as_ptr(),
            space_count: spaces.len() as u64,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as u64,
            attribute_types: types.as_ptr(),
            ..defaults()
        })
    }
}
