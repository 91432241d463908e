//! Conditions on attributes, and how they combine.

use super::attribute::Numbers;
use super::filter::require_one_for_each_query;
use super::layout::Layout;
use crate::handle::defaults;
use crate::{AttributeType, Error, Number, Result};
use cgrt_sys::*;
use std::borrow::Cow;
use std::ops::{BitAnd, BitOr, Not};

/// A test on one attribute of a row. An attribute that was never set is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition<'a, T = u64> {
    /// `==`
    Equal(T),
    /// `!=`
    NotEqual(T),
    /// `<`
    Less(T),
    /// `<=`
    LessOrEqual(T),
    /// `>`
    Greater(T),
    /// `>=`
    GreaterOrEqual(T),
    /// It is one of these.
    In(&'a [T]),
    /// It has all of these bits.
    AllBits(T),
    /// It has at least one of these bits.
    AnyBits(T),
    /// It has none of these bits.
    NoBits(T),
    /// It is none of these.
    NotIn(&'a [T]),
}

impl<T> Condition<'_, T> {
    /// The comparison, its flags and its values, of which there is one unless it has a list.
    fn parts(&self) -> ((cgrt_comparison, u32), &[T]) {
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
            Self::In(values) => return ((CGRT_IN, 0), values),
            Self::NotIn(values) => return ((CGRT_IN, CGRT_CONDITION_NOT), values),
        };
        ((comparison, 0), std::slice::from_ref(value))
    }
}

#[derive(Clone, Debug)]
enum Operand<'a> {
    /// How many expressions an "and" or an "or" joins.
    Joined(u64),
    One(AttributeType, u64),
    List(Numbers<'a>),
    /// The values of all the queries, and where each one's start.
    OfEach(Numbers<'a>, Vec<u64>),
    /// The queries' conditions are of several kinds, which the call refuses.
    Mixed,
}

#[derive(Clone, Debug)]
struct Entry<'a> {
    attribute: &'a str,
    comparison: cgrt_comparison,
    flags: u32,
    operand: Operand<'a>,
}

/// Conditions on attributes of any type, which combine with `&`, `|` and `!`.
///
/// ```
/// use cgrt::{Condition::*, Filter, Query};
///
/// let is_old = Filter::new("time", Less(-5));
/// let is_poor = Filter::new("rating", LessOrEqual(3.5));
/// let query = Query::new(&[1.0, 0.0])
///     .matching((is_old | !is_poor) & Filter::new("doc", NotIn(&[1, 2])));
/// ```
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is given to a query or an index"]
pub struct Filter<'a> {
    /// One expression, in prefix order.
    entries: Vec<Entry<'a>>,
}

impl<'a> Filter<'a> {
    fn of(attribute: &'a str, (comparison, flags): (u32, u32), operand: Operand<'a>) -> Self {
        let entries = vec![Entry {
            attribute,
            comparison,
            flags,
            operand,
        }];
        Self { entries }
    }

    /// Passes the rows whose attribute meets the condition.
    pub fn new<T: Number>(attribute: &'a str, condition: Condition<'a, T>) -> Self {
        let (test, values) = condition.parts();
        let operand = match condition {
            Condition::In(list) | Condition::NotIn(list) => Operand::List(Numbers::new(list)),
            _ => Operand::One(T::TYPE, values[0].bits()),
        };
        Self::of(attribute, test, operand)
    }

    /// The same, with a condition for each query. They must be of one kind, such as all `Equal`.
    pub fn each<T: Number>(attribute: &'a str, conditions: &[Condition<T>]) -> Self {
        let test = conditions
            .first()
            .map_or((CGRT_EQUAL, 0), |it| it.parts().0);
        let (mut bits, mut offsets) = (Vec::new(), vec![0]);
        for (own_test, values) in conditions.iter().map(Condition::parts) {
            if own_test != test {
                return Self::of(attribute, test, Operand::Mixed);
            }
            bits.extend(values.iter().map(|value| value.bits()));
            offsets.push(bits.len() as u64);
        }
        let (kind, bits) = (T::TYPE, bits.into());
        Self::of(
            attribute,
            test,
            Operand::OfEach(Numbers { kind, bits }, offsets),
        )
    }

    /// Passes the rows that all of them pass; with none, every row.
    pub fn all(filters: impl IntoIterator<Item = Self>) -> Self {
        Self::join(CGRT_AND, filters)
    }

    /// Passes the rows that any of them passes; with none, no row.
    pub fn any(filters: impl IntoIterator<Item = Self>) -> Self {
        Self::join(CGRT_OR, filters)
    }

    fn join(junction: cgrt_comparison, filters: impl IntoIterator<Item = Self>) -> Self {
        let (mut joined, mut count) = (Self::of("", (junction, 0), Operand::Joined(0)), 0);
        for filter in filters {
            let (own_count, entries) = filter.joined_by(junction);
            count += own_count;
            joined.entries.extend_from_slice(entries);
        }
        joined.entries[0].operand = Operand::Joined(count);
        joined
    }

    /// Itself as expressions that `junction` joins: how many, and their entries.
    fn joined_by(&self, junction: cgrt_comparison) -> (u64, &[Entry<'a>]) {
        let root = &self.entries[0];
        match root.operand {
            Operand::Joined(count) if (root.comparison, root.flags) == (junction, 0) => {
                (count, &self.entries[1..])
            }
            _ => (1, &self.entries),
        }
    }
}

impl BitAnd for Filter<'_> {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self::all([self, other])
    }
}

impl BitOr for Filter<'_> {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self::any([self, other])
    }
}

impl Not for Filter<'_> {
    type Output = Self;

    fn not(mut self) -> Self {
        self.entries[0].flags ^= CGRT_CONDITION_NOT;
        self
    }
}

/// Filters in the library's form. They point into `lists`, the layout and the filters.
#[derive(Default)]
pub(super) struct Conditions {
    pub raw: Vec<cgrt_condition>,
    lists: Vec<Vec<u64>>,
}

impl Conditions {
    pub fn new(name: &str, filters: &[Filter], layout: &Layout, queries: usize) -> Result<Self> {
        let mut conditions = Self::default();
        for entry in filters.iter().flat_map(|it| it.joined_by(CGRT_AND).1) {
            let raw = conditions.describe(name, entry, layout, queries)?;
            conditions.raw.push(raw);
        }
        Ok(conditions)
    }

    fn keep(&mut self, list: Vec<u64>) -> *const u64 {
        self.lists.push(list);
        self.lists[self.lists.len() - 1].as_ptr()
    }

    fn describe(
        &mut self,
        name: &str,
        entry: &Entry,
        layout: &Layout,
        query_count: usize,
    ) -> Result<cgrt_condition> {
        let mut raw = cgrt_condition {
            comparison: entry.comparison,
            flags: entry.flags,
            ..defaults()
        };
        let mut find = || {
            let found = layout.find_attribute(name, entry.attribute)?;
            raw.attribute = found.c_name;
            Ok::<_, Error>(found)
        };
        match &entry.operand {
            Operand::Joined(count) => raw.value = *count,
            Operand::One(kind, bits) => raw.value = find()?.convert(name, *kind, *bits)?,
            Operand::List(numbers) => {
                raw.values = match find()?.convert_all(name, numbers)? {
                    Cow::Borrowed(list) => list.as_ptr(),
                    Cow::Owned(list) => self.keep(list),
                };
                raw.value_count = numbers.bits.len() as u64;
            }
            Operand::OfEach(numbers, offsets) => {
                require_one_for_each_query(name, "filter", offsets, query_count)?;
                let values = self.keep(find()?.convert_all(name, numbers)?.into_owned());
                if entry.comparison == CGRT_IN {
                    (raw.values, raw.value_count) = (values, numbers.bits.len() as u64);
                    raw.value_offsets = self.keep(offsets.clone());
                } else {
                    raw.query_values = values;
                }
            }
            Operand::Mixed => {
                let attribute = entry.attribute;
                let cause =
                    format!("the queries have conditions of several kinds for {attribute:?}");
                return Err(Error::invalid(name, cause));
            }
        }
        Ok(raw)
    }
}
