//! Describing a query.

use super::callbacks::{Callbacks, Hook, Progress};
use super::condition::Conditions;
use super::filter::{IdFilter, PerQuery};
use super::layout::{FoundSpace, Layout};
use super::vectors::{SpaceInput, SpaceRows};
use crate::call::Call;
use crate::handle::{defaults, flag};
use crate::{Condition, Error, Filter, IdSet, Ids, Result, Vectors};
use cgrt_sys::*;
use std::any::Any;

#[derive(Clone, Copy, Debug)]
struct SpaceQuery<'a> {
    name: &'a str,
    /// None where stored rows are the queries.
    input: Option<SpaceInput<'a>>,
    /// The space that those take their vectors from, if it is another.
    source: Option<&'a str>,
    weight: f64,
}

/// A batch of one or more queries: their vectors in each space, and the rows that they may find.
///
/// One space of weight 1 gives its metric's own scores. Otherwise a row scores the sum of
/// weight × score, where an L2 space counts as minus its distance. Where a space is named, `""`
/// stands for the only one.
///
/// ```
/// # use cgrt::{Condition, Query};
/// # let (text, code) = ([1.0; 4], [1.0; 8]);
/// let query = Query::default()
///     .vectors("text", &text).weight(0.7)
///     .vectors("code", &code).weight(0.3)
///     .filter("session", Condition::In(&[3, 4]))
///     .exclude(&[7]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "nothing is searched until it is given to an Index"]
pub struct Query<'a> {
    spaces: Vec<SpaceQuery<'a>>,
    ids: Option<&'a [u64]>,
    excludes_self: bool,
    filters: Vec<Filter<'a>>,
    group_by: Option<&'a str>,
    among: IdFilter<'a>,
    exclude: IdFilter<'a>,
    threshold: Option<f32>,
    fuses_ranks: bool,
    rank_depth: Option<usize>,
    rrf_k: Option<f64>,
    pub(super) progress: Option<Progress<'a>>,
}

impl<'a> Query<'a> {
    /// For an index of one space: a query for each of the vectors.
    pub fn new(vectors: impl Into<Vectors<'a>>) -> Self {
        Self::default().vectors("", vectors)
    }

    /// The stored rows with these ids are the queries. With several spaces, name those to search
    /// with [`space`](Self::space).
    pub fn by_ids(ids: &'a [u64]) -> Self {
        Self {
            ids: Some(ids),
            ..Self::default()
        }
    }

    fn with_space(mut self, name: &'a str, input: Option<SpaceInput<'a>>) -> Self {
        let weight = 1.0;
        self.spaces.push(SpaceQuery {
            name,
            input,
            source: None,
            weight,
        });
        self
    }

    /// Searches a dense space, with one vector for each query.
    pub fn vectors(self, space: &'a str, vectors: impl Into<Vectors<'a>>) -> Self {
        self.with_space(space, Some(SpaceInput::dense(vectors.into())))
    }

    /// Searches a token space by MaxSim. It takes all the queries' tokens end to end, and for each
    /// query, how many of them it has.
    pub fn tokens(
        self,
        space: &'a str,
        tokens: impl Into<Vectors<'a>>,
        counts: &'a [usize],
    ) -> Self {
        self.with_space(space, Some(SpaceInput::tokens(tokens.into(), counts)))
    }

    /// Searches a sparse space. It takes all the queries' terms and their weights end to end, and
    /// for each query, how many of them it has. A row that shares no term is no hit of the space.
    pub fn terms(
        self,
        space: &'a str,
        terms: &'a [u32],
        weights: &'a [f32],
        counts: &'a [usize],
    ) -> Self {
        self.with_space(space, Some(SpaceInput::sparse(terms, weights, counts)))
    }

    /// Searches a space with stored rows: after [`by_ids`](Self::by_ids), or for a neighbour graph.
    pub fn space(self, space: &'a str) -> Self {
        self.with_space(space, None)
    }

    /// The same, with the vectors that those rows have in `source`, a space of the same kind and
    /// dimension. A row that has none there finds nothing.
    pub fn space_from(self, space: &'a str, source: &'a str) -> Self {
        let mut query = self.space(space);
        query.spaces.last_mut().expect("it has one").source = Some(source);
        query
    }

    /// Of the space that was named last: finite and not negative, and 1 by default. With 0 the
    /// space is off.
    pub fn weight(mut self, weight: f64) -> Self {
        if self.spaces.is_empty() {
            self = self.space("");
        }
        self.spaces.last_mut().expect("it has one").weight = weight;
        self
    }

    /// Finds only rows whose attribute meets the condition. All that are given must hold.
    pub fn filter(self, attribute: &'a str, condition: Condition<'a>) -> Self {
        self.matching(Filter::new(attribute, condition))
    }

    /// The same, for conditions that nest, or that have numbers of other types.
    pub fn matching(mut self, filter: Filter<'a>) -> Self {
        self.filters.push(filter);
        self
    }

    /// Rows with one value of this attribute are a group. [`Index::query`](crate::Index::query)
    /// then gives the best row of each of the best k groups.
    pub fn group_by(mut self, attribute: &'a str) -> Self {
        self.group_by = Some(attribute);
        self
    }

    /// Finds only these ids: a list, a set, or one of each. Unknown ids are ignored.
    pub fn among(mut self, ids: impl Into<Ids<'a>>) -> Self {
        self.among.shared.push(ids.into());
        self
    }

    /// Never finds these ids: a list, a set, or one of each.
    pub fn exclude(mut self, ids: impl Into<Ids<'a>>) -> Self {
        self.exclude.shared.push(ids.into());
        self
    }

    /// [`filter`](Self::filter), with a condition for each query. They must be of one kind, such as
    /// all `Equal`.
    pub fn filter_each(self, attribute: &'a str, conditions: &'a [Condition<'a>]) -> Self {
        self.matching(Filter::each(attribute, conditions))
    }

    /// [`among`](Self::among), with a list for each query.
    pub fn among_each(mut self, lists: &[impl AsRef<[u64]>]) -> Self {
        self.among
            .of_each
            .push(PerQuery::new(lists.iter().map(AsRef::as_ref)));
        self
    }

    /// [`exclude`](Self::exclude), with a list for each query.
    pub fn exclude_each(mut self, lists: &[impl AsRef<[u64]>]) -> Self {
        self.exclude
            .of_each
            .push(PerQuery::new(lists.iter().map(AsRef::as_ref)));
        self
    }

    /// After [`by_ids`](Self::by_ids): a row is no hit of its own query.
    pub fn exclude_self(mut self) -> Self {
        self.excludes_self = true;
        self
    }

    /// Finds only hits at least this good: the least score or, for one L2 space, the largest distance.
    pub fn threshold(mut self, threshold: f32) -> Self {
        self.threshold = Some(threshold);
        self
    }

    /// Combines the spaces by rank instead: a row scores the sum of weight / (`rrf_k` + rank) over
    /// each space's best `depth` rows, with ranks from 1. `None` is the larger of k and 1,000.
    pub fn fuse_ranks(mut self, depth: impl Into<Option<usize>>) -> Self {
        (self.fuses_ranks, self.rank_depth) = (true, depth.into());
        self
    }

    /// For [`fuse_ranks`](Self::fuse_ranks): 60 by default.
    pub fn rrf_k(mut self, rrf_k: f64) -> Self {
        self.rrf_k = Some(rrf_k);
        self
    }

    /// Between the slices of a long call, `progress` is told how many queries are done, and how many
    /// there are. Returning false stops the call, with [`Cancelled`](crate::ErrorCode::Cancelled).
    pub fn progress(mut self, progress: &'a (dyn Fn(u64, u64) -> bool + Sync)) -> Self {
        self.progress = Some(Hook(progress));
        self
    }
}

/// With no vectors, for the calls that list, count and remove rows.
impl<'a> From<Filter<'a>> for Query<'a> {
    fn from(filter: Filter<'a>) -> Self {
        Self::default().matching(filter)
    }
}

impl<'a> From<&Filter<'a>> for Query<'a> {
    fn from(filter: &Filter<'a>) -> Self {
        filter.clone().into()
    }
}

/// A query in the library's form. The descriptor points into the rest of this, and into the query.
pub(super) struct Described<'q> {
    pub desc: cgrt_query_desc,
    spaces: Vec<cgrt_space_queries>,
    conditions: Conditions,
    inputs: Vec<SpaceRows>,
    query: &'q Query<'q>,
}

impl Described<'_> {
    /// `call` is the library call that takes the descriptor, with the query's progress closure.
    pub fn run<T>(
        &self,
        name: &str,
        call: impl FnOnce(&cgrt_query_desc) -> Result<T>,
    ) -> Result<T> {
        Callbacks::default().run_with(&self.query.progress, name, |progress, user_data| {
            call(&cgrt_query_desc {
                progress,
                user_data,
                ..self.desc
            })
        })
    }
}

impl Query<'_> {
    pub(super) fn inputs(&self) -> impl Iterator<Item = Vectors<'_>> {
        self.spaces
            .iter()
            .filter_map(|space| Some(space.input?.vectors))
    }

    pub(super) fn has_device_inputs(&self) -> bool {
        self.inputs().any(|it| matches!(it, Vectors::Device(_)))
    }

    /// Stored rows are finite, so for them a NaN score only says that a row has no vector.
    pub(super) fn may_not_be_finite(&self) -> bool {
        self.ids.is_none()
    }

    pub(super) fn space_names(&self) -> impl Iterator<Item = &str> {
        self.spaces.iter().map(|space| space.name)
    }

    /// Names the first query on the host that is not finite, in a space that is on or, with
    /// `in_each_space`, in any. It reads every value, so it is for results that give cause.
    pub(super) fn require_finite(
        &self,
        name: &str,
        layout: &Layout,
        in_each_space: bool,
    ) -> Result<()> {
        for given in self
            .spaces
            .iter()
            .filter(|it| in_each_space || it.weight != 0.0)
        {
            if let Some(input) = given.input {
                input.require_finite(name, layout.find(name, given.name)?.space)?;
            }
        }
        Ok(())
    }

    fn combination(&self, name: &str) -> Result<cgrt_combination> {
        match (self.fuses_ranks, self.rrf_k) {
            (true, _) => Ok(CGRT_COMBINE_RANKS),
            (false, Some(_)) => Err(Error::invalid(name, "rrf_k() needs fuse_ranks()")),
            (false, None) => Ok(CGRT_COMBINE_AUTO),
        }
    }

    /// For a call that takes a filter alone. Anything else is refused, so that none is lost.
    pub(super) fn describe_filter(
        &self,
        call: &mut Call,
        layout: &Layout,
    ) -> Result<Described<'_>> {
        if !self.spaces.is_empty()
            || self.ids.is_some()
            || self.threshold.is_some()
            || self.group_by.is_some()
        {
            let cause =
                "this call takes only conditions, among() and exclude(), and searches nothing";
            return Err(Error::invalid(call.name(), cause));
        }
        self.describe(call, layout)
    }

    /// Checks the vectors' shapes, and claims them for the call.
    pub(super) fn describe(&self, call: &mut Call, layout: &Layout) -> Result<Described<'_>> {
        let name = call.name();
        let (mut spaces, mut inputs) = (Vec::new(), Vec::new());
        let mut query_count = self.ids.map(<[u64]>::len);
        for given in &self.spaces {
            let FoundSpace { space, c_name } = layout.find(name, given.name)?;
            let mut raw = cgrt_space_queries {
                space: c_name,
                weight: given.weight,
                ..defaults()
            };
            if let Some(source) = given.source {
                raw.from_space = layout.find(name, source)?.c_name;
            }
            if let Some(input) = given.input {
                let rows = input.read(call, space)?;
                let (count, earlier) = (rows.count(), *query_count.get_or_insert(rows.count()));
                if count != earlier {
                    let space = &space.name;
                    let cause =
                        format!("there are {earlier} queries, but {count} for space {space:?}");
                    return Err(Error::invalid(name, cause));
                }
                (raw.values, raw.ld) = (rows.vectors.start, rows.vectors.ld);
                (raw.token_offsets, raw.terms) = (rows.token_offsets(), rows.terms);
                inputs.push(rows);
            }
            spaces.push(raw);
        }
        let query_count = query_count.unwrap_or(0);
        let conditions = Conditions::new(name, &self.filters, layout, query_count)?;

        let mut desc = cgrt_query_desc {
            query_count: query_count as u64,
            query_ids: self.ids.map_or(std::ptr::null(), <[u64]>::as_ptr),
            spaces: spaces.as_ptr(),
            space_count: spaces.len() as u64,
            conditions: conditions.raw.as_ptr(),
            condition_count: conditions.raw.len() as u64,
            combination: self.combination(name)?,
            flags: flag(self.threshold.is_some(), CGRT_QUERY_THRESHOLD)
                | flag(self.excludes_self, CGRT_QUERY_EXCLUDE_SELF)
                | flag(!self.has_device_inputs(), CGRT_QUERY_HOST_ARRAYS),
            ..defaults()
        };
        (
            desc.among_ids,
            desc.among_count,
            desc.among_offsets,
            desc.among_set,
        ) = self.among.describe(name, "among", query_count)?;
        (
            desc.exclude_ids,
            desc.exclude_count,
            desc.exclude_offsets,
            desc.exclude_set,
        ) = self.exclude.describe(name, "exclude", query_count)?;
        if let Some(attribute) = self.group_by {
            desc.group_by = layout.find_attribute(name, attribute)?.c_name;
        }
        desc.threshold = self.threshold.unwrap_or(desc.threshold);
        desc.depth = self.rank_depth.map_or(desc.depth, |depth| depth as u64);
        desc.rrf_k = self.rrf_k.unwrap_or(desc.rrf_k);
        Ok(Described {
            desc,
            spaces,
            conditions,
            inputs,
            query: self,
        })
    }
}

/// All that a descriptor points to, with nothing borrowed.
#[derive(Default)]
pub(super) struct Detached(Vec<Box<dyn Any>>);

impl Detached {
    fn keep(&mut self, value: impl Any) {
        self.0.push(Box::new(value));
    }

    /// Points `array` at a copy of itself, unless it is null.
    ///
    /// # Safety
    /// It must be null or have `length` values.
    unsafe fn copy<T: Copy + 'static>(&mut self, array: &mut *const T, length: u64) {
        if !array.is_null() {
            // SAFETY: as the caller promises.
            let copy = unsafe { std::slice::from_raw_parts(*array, length as usize) }.to_vec();
            *array = copy.as_ptr();
            self.keep(copy);
        }
    }
}

impl Query<'_> {
    /// [`describe`](Self::describe), for a search that outlives the query. The caller keeps the index.
    pub(super) fn detach(
        &self,
        call: &mut Call,
        layout: &Layout,
    ) -> Result<(cgrt_query_desc, Detached)> {
        if self.progress.is_some() || self.has_device_inputs() {
            let cause = "a future takes vectors on the host, and no progress(); drop it to stop it";
            return Err(Error::invalid(call.name(), cause));
        }
        let Described {
            mut desc,
            mut spaces,
            mut conditions,
            inputs,
            ..
        } = self.describe(call, layout)?;
        let mut kept = Detached::default();
        for (raw, given) in spaces.iter_mut().zip(&self.spaces) {
            if let Some(Vectors::Host(values)) = given.input.map(|input| input.vectors) {
                let values = values.to_vec();
                raw.values = values.as_ptr().cast();
                kept.keep(values);
            }
            if let Some(terms) = given.input.and_then(|input| input.terms) {
                // SAFETY: it points at those terms.
                unsafe { kept.copy(&mut raw.terms, terms.len() as u64) };
            }
        }
        // SAFETY: `describe` has pointed each at that many values, which are still there.
        unsafe {
            for condition in &mut conditions.raw {
                kept.copy(&mut condition.values, condition.value_count);
            }
            kept.copy(&mut desc.query_ids, desc.query_count);
            kept.copy(&mut desc.among_ids, desc.among_count);
            kept.copy(&mut desc.among_offsets, desc.query_count + 1);
            kept.copy(&mut desc.exclude_ids, desc.exclude_count);
            kept.copy(&mut desc.exclude_offsets, desc.query_count + 1);
        }
        for ids in self.among.shared.iter().chain(&self.exclude.shared) {
            if let Ids::Set(set) = ids {
                kept.keep(IdSet::clone(set));
            }
        }
        (desc.spaces, desc.conditions) = (spaces.as_ptr(), conditions.raw.as_ptr());
        kept.keep((spaces, conditions, inputs));
        Ok((desc, kept))
    }
}
