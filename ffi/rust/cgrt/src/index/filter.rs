//! Which rows a query may find.

use super::schema::Names;
use crate::call::Call;
use crate::handle::{defaults, Handle};
use crate::{Context, Error, Result, StreamRole};
use cgrt_sys::*;
use std::ptr::{null, null_mut};
use std::sync::Arc;

/// A test on one attribute of a row. An attribute that was never set is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition<'a> {
    /// `==`
    Equal(u64),
    /// `!=`
    NotEqual(u64),
    /// `<`
    Less(u64),
    /// `<=`
    LessOrEqual(u64),
    /// `>`
    Greater(u64),
    /// `>=`
    GreaterOrEqual(u64),
    /// It is one of these.
    In(&'a [u64]),
    /// It has all of these bits.
    AllBits(u64),
    /// It has at least one of these bits.
    AnyBits(u64),
    /// It has none of these bits.
    NoBits(u64),
}

impl Condition<'_> {
    /// The comparison and its values, of which there is one unless it is `In`.
    fn parts(&self) -> (cgrt_comparison, &[u64]) {
        let (comparison, value) = match self {
            Self::Equal(value) => (CGRT_EQUAL, value),
            Self::NotEqual(value) => (CGRT_NOT_EQUAL, value),
            Self::Less(value) => (CGRT_LESS, value),
            Self::LessOrEqual(value) => (CGRT_LESS_OR_EQUAL, value),
            Self::Greater(value) => (CGRT_GREATER, value),
            Self::GreaterOrEqual(value) => (CGRT_GREATER_OR_EQUAL, value),
            Self::AllBits(bits) => (CGRT_ALL_BITS, bits),
            Self::AnyBits(bits) => (CGRT_ANY_BITS, bits),
            Self::NoBits(bits) => (CGRT_NO_BITS, bits),
            Self::In(values) => return (CGRT_IN, values),
        };
        (comparison, std::slice::from_ref(value))
    }

    /// The result points into `names` and into this condition's list.
    pub(super) fn describe(
        self,
        name: &str,
        attribute: &str,
        names: &mut Names,
    ) -> Result<cgrt_condition> {
        let (comparison, values) = self.parts();
        let mut raw = cgrt_condition {
            attribute: names.keep(name, attribute)?,
            comparison,
            ..defaults()
        };
        match self {
            Self::In(values) => {
                (raw.values, raw.value_count) = (values.as_ptr(), values.len() as u64)
            }
            _ => raw.value = values[0],
        }
        Ok(raw)
    }
}

/// Ids that stay on the device, for many queries to search among or to exclude. It never changes,
/// and fits any index of its context, however that index changes. Clones share it.
#[derive(Clone, Debug)]
pub struct IdSet {
    handle: Arc<Handle<cgrt_id_set>>,
    _context: Context,
}

impl IdSet {
    /// The ids may repeat.
    pub fn new(context: &Context, ids: &[u64]) -> Result<Self> {
        let stream = context.stream(StreamRole::Similarity)?;
        let (call, count) = (Call::beside(&stream, "IdSet::new")?, ids.len() as u64);
        Ok(Self {
            // SAFETY: there are that many ids, and the call is done on return.
            handle: Handle::create(|made| unsafe {
                cgrt_id_set_create(call.stream(), count, ids.as_ptr(), made)
            })?
            .into(),
            _context: context.clone(),
        })
    }
}

/// Ids for a query to search among or to exclude. Slices, arrays, vectors and sets convert into it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Ids<'a> {
    /// Sent to the device with each query.
    List(&'a [u64]),
    /// Already there.
    Set(&'a IdSet),
}

impl<'a, T: AsRef<[u64]> + ?Sized> From<&'a T> for Ids<'a> {
    fn from(ids: &'a T) -> Self {
        Self::List(ids.as_ref())
    }
}

impl<'a> From<&'a IdSet> for Ids<'a> {
    fn from(set: &'a IdSet) -> Self {
        Self::Set(set)
    }
}

/// A list of numbers for each query, end to end. The arrays stay where they are when it is moved.
#[derive(Clone, Debug)]
pub(super) struct PerQuery {
    values: Vec<u64>,
    offsets: Vec<u64>,
}

impl PerQuery {
    pub fn new<'a>(lists: impl Iterator<Item = &'a [u64]>) -> Self {
        let (mut values, mut offsets) = (Vec::new(), vec![0]);
        for list in lists {
            values.extend_from_slice(list);
            offsets.push(values.len() as u64);
        }
        Self { values, offsets }
    }

    /// Gives the values, their number and the offsets, which the library reads for each query.
    fn describe(
        &self,
        name: &str,
        what: &str,
        query_count: usize,
    ) -> Result<(*const u64, u64, *const u64)> {
        let count = self.offsets.len() - 1;
        if count != query_count {
            let cause = format!("there are {query_count} queries, but {what}_each() has {count}");
            return Err(Error::invalid(name, cause));
        }
        Ok((
            self.values.as_ptr(),
            self.values.len() as u64,
            self.offsets.as_ptr(),
        ))
    }
}

/// One condition for each query, as the library's one. It points into the other result and `names`.
pub(super) fn describe_each(
    name: &str,
    attribute: &str,
    conditions: &[Condition],
    query_count: usize,
    names: &mut Names,
) -> Result<(cgrt_condition, PerQuery)> {
    let comparison = conditions.first().map_or(CGRT_EQUAL, |it| it.parts().0);
    if conditions.iter().any(|it| it.parts().0 != comparison) {
        let cause = format!("filter_each() has conditions of several kinds for {attribute:?}");
        return Err(Error::invalid(name, cause));
    }
    let lists = PerQuery::new(conditions.iter().map(|it| it.parts().1));
    let (values, value_count, offsets) = lists.describe(name, "filter", query_count)?;
    let mut raw = cgrt_condition {
        attribute: names.keep(name, attribute)?,
        comparison,
        ..defaults()
    };
    if comparison == CGRT_IN {
        (raw.values, raw.value_count, raw.value_offsets) = (values, value_count, offsets);
    } else {
        raw.query_values = values;
    }
    Ok((raw, lists))
}

/// What a query was given to search among, or to exclude.
#[derive(Clone, Debug, Default)]
pub(super) struct IdFilter<'a> {
    pub shared: Vec<Ids<'a>>,
    pub of_each: Vec<PerQuery>,
}

impl IdFilter<'_> {
    /// Gives the list, its length, its offsets and the set. A second list or set is refused, so
    /// that none is lost.
    pub fn describe(
        &self,
        name: &str,
        what: &str,
        query_count: usize,
    ) -> Result<(*const u64, u64, *const u64, *mut cgrt_id_set)> {
        let (mut list, mut count, mut offsets, mut set) = (null(), 0, null(), null_mut());
        let (mut lists, mut sets) = (self.of_each.len(), 0);
        if let Some(of_each) = self.of_each.first() {
            (list, count, offsets) = of_each.describe(name, what, query_count)?;
        }
        for ids in &self.shared {
            match ids {
                Ids::List(ids) => {
                    (list, count, lists) = (ids.as_ptr(), ids.len() as u64, lists + 1)
                }
                Ids::Set(ids) => (set, sets) = (ids.handle.raw(), sets + 1),
            }
        }
        if lists > 1 || sets > 1 {
            let cause = format!("{what}() takes one list and one set at most; join them first");
            return Err(Error::invalid(name, cause));
        }
        Ok((list, count, offsets, set))
    }
}
