//! Changing an index.

use super::attribute::Numbers;
use super::callbacks::{self, Callbacks, Hook, Progress};
use super::layout::FoundSpace;
use super::vectors::SpaceInput;
use crate::handle::{defaults, fetch, flag};
use crate::{AttributeType, Error, Index, Number, Query, Result, Schema, Space, Vectors};
use cgrt_sys::*;
use std::ffi::c_void;
use std::io;
use std::ptr::{null, null_mut};

c_enum! {
    /// What a write does with its ids.
    WriteMode {
        /// Every id is new. Each dense space that is not optional must be given; the rest is empty or 0.
        Add = CGRT_WRITE_ADD,
        /// Every id is present. What is left out keeps its value, so attributes can be set alone.
        Replace = CGRT_WRITE_REPLACE,
        /// Adds the ids that are new, and replaces the others.
        Upsert = CGRT_WRITE_UPSERT,
        /// Every id is present, and goes.
        Remove = CGRT_WRITE_REMOVE,
    }
}

/// One change to an index, which [`Index::write`] makes wholly or not at all.
///
/// The ids must be distinct and below `u64::MAX`, and the values finite. Where a space is named,
/// `""` stands for the only one.
#[derive(Clone, Debug)]
#[must_use = "nothing changes until it is given to Index::write"]
pub struct Transaction<'a> {
    mode: cgrt_write_mode,
    /// For a merge, in place of ids and values.
    source: Option<&'a Index>,
    additions: Option<&'a Schema>,
    filter: Option<Box<Query<'a>>>,
    ids: &'a [u64],
    spaces: Vec<(&'a str, SpaceInput<'a>)>,
    attributes: Vec<(&'a str, Numbers<'a>)>,
    mark: Option<u64>,
    ignores_missing: bool,
    progress: Option<Progress<'a>>,
    log: Option<Hook<'a, dyn Fn() -> io::Result<u64> + Sync + 'a>>,
}

impl<'a> Transaction<'a> {
    /// With no vectors or attributes yet.
    pub fn new(mode: WriteMode, ids: &'a [u64]) -> Self {
        Self::with_mode(mode as u32, ids)
    }

    fn with_mode(mode: cgrt_write_mode, ids: &'a [u64]) -> Self {
        Self {
            mode,
            source: None,
            additions: None,
            filter: None,
            ids,
            spaces: Vec::new(),
            attributes: Vec::new(),
            mark: None,
            ignores_missing: false,
            progress: None,
            log: None,
        }
    }

    /// With [`WriteMode::Add`].
    pub fn add(ids: &'a [u64]) -> Self {
        Self::new(WriteMode::Add, ids)
    }

    /// With [`WriteMode::Replace`].
    pub fn replace(ids: &'a [u64]) -> Self {
        Self::new(WriteMode::Replace, ids)
    }

    /// With [`WriteMode::Upsert`].
    pub fn upsert(ids: &'a [u64]) -> Self {
        Self::new(WriteMode::Upsert, ids)
    }

    /// With [`WriteMode::Remove`].
    pub fn remove(ids: &'a [u64]) -> Self {
        Self::new(WriteMode::Remove, ids)
    }

    /// Removes the rows that pass a [`Filter`](crate::Filter), or the filters of a query with no
    /// vectors. No other write comes between the test and the removal.
    pub fn remove_where(filter: impl Into<Query<'a>>) -> Self {
        Self {
            filter: Some(Box::new(filter.into())),
            ..Self::remove(&[])
        }
    }

    /// Writes every row of `source`, with `Add` or `Upsert`. The two indexes must have one context,
    /// and this one must have each space and attribute of `source`.
    pub fn merge(source: &'a Index, mode: WriteMode) -> Self {
        Self {
            source: Some(source),
            ..Self::new(mode, &[])
        }
    }

    /// Recodes and compacts now; otherwise each write does a slice of that. No result changes, and
    /// other writes go on beside it. It takes nothing but [`progress`](Self::progress).
    pub fn optimize() -> Self {
        Self::with_mode(CGRT_WRITE_OPTIMIZE, &[])
    }

    /// Adds attributes, and named spaces that are optional, sparse or of tokens. The rows that are
    /// there get the value 0, and no vectors.
    pub fn grow(additions: &'a Schema) -> Self {
        Self {
            additions: Some(additions),
            ..Self::with_mode(CGRT_WRITE_GROW, &[])
        }
    }

    /// One vector for each id.
    pub fn vectors(mut self, space: &'a str, vectors: impl Into<Vectors<'a>>) -> Self {
        self.spaces.push((space, SpaceInput::dense(vectors.into())));
        self
    }

    /// For an optional space: a vector for each id, and whether the row has it. One that has not
    /// loses any that it had, and its values are not read. If none has, `vectors` may be empty.
    pub fn optional_vectors(
        mut self,
        space: &'a str,
        vectors: impl Into<Vectors<'a>>,
        present: &'a [bool],
    ) -> Self {
        self.spaces
            .push((space, SpaceInput::optional(vectors.into(), present)));
        self
    }

    /// For a sparse space: all the rows' terms and their weights end to end, and for each id, how
    /// many of them it has. A row's terms are distinct, in any order.
    pub fn terms(
        mut self,
        space: &'a str,
        terms: &'a [u32],
        weights: &'a [f32],
        counts: &'a [usize],
    ) -> Self {
        self.spaces
            .push((space, SpaceInput::sparse(terms, weights, counts)));
        self
    }

    /// All the rows' tokens end to end, and for each id, how many of them it has.
    pub fn tokens(
        mut self,
        space: &'a str,
        tokens: impl Into<Vectors<'a>>,
        counts: &'a [usize],
    ) -> Self {
        self.spaces
            .push((space, SpaceInput::tokens(tokens.into(), counts)));
        self
    }

    /// One value for each id.
    pub fn attribute(self, attribute: &'a str, values: &'a [u64]) -> Self {
        self.typed_attribute(attribute, values)
    }

    /// The same, for numbers of any type.
    pub fn typed_attribute<T: Number>(mut self, attribute: &'a str, values: &'a [T]) -> Self {
        self.attributes.push((attribute, Numbers::new(values)));
        self
    }

    /// Also sets [`Index::mark`], even with no ids. To number writes from several threads, use
    /// [`log`](Self::log).
    pub fn mark(mut self, mark: u64) -> Self {
        self.mark = Some(mark);
        self
    }

    /// `append` adds the write to a log of your own, and gives the new [`Index::mark`].
    ///
    /// It runs in the writer's turn, once nothing can refuse the write. So the log has the writes in
    /// the order in which they took effect, however many threads write. If it fails, so does the
    /// write, and nothing changes.
    pub fn log(mut self, append: &'a (dyn Fn() -> io::Result<u64> + Sync)) -> Self {
        self.log = Some(Hook(append));
        self
    }

    /// A replacement or a removal skips ids that are not in the index, instead of failing.
    pub fn ignore_missing(mut self) -> Self {
        self.ignores_missing = true;
        self
    }

    /// `progress` is told how much of the work is done, and how much there is. Returning false
    /// stops the write with [`Cancelled`](crate::ErrorCode::Cancelled), and nothing changes.
    pub fn progress(mut self, progress: &'a (dyn Fn(u64, u64) -> bool + Sync)) -> Self {
        self.progress = Some(Hook(progress));
        self
    }
}

/// `what` is what there should be one of for each id.
fn require_one_for_each(
    name: &str,
    ids: &[u64],
    count: usize,
    what: impl FnOnce() -> String,
) -> Result<()> {
    if count == ids.len() {
        return Ok(());
    }
    let cause = format!("there are {} ids, but {count} {}", ids.len(), what());
    Err(Error::invalid(name, cause))
}

/// Each write is done on return. Writers take turns, and searches and saves go on beside them.
impl Index {
    /// Makes the change, and gives the number of ids that were not skipped.
    ///
    /// [`Error::is_missing_id`] tells whether it failed for an id that had to be present.
    pub fn write(&self, transaction: Transaction) -> Result<usize> {
        self.write_as("Index::write", &transaction)
    }

    fn write_as(&self, name: &'static str, transaction: &Transaction) -> Result<usize> {
        let callbacks = Callbacks {
            log: transaction.log.as_ref().map(|hook| hook.0 as _),
            ..Callbacks::default()
        };
        callbacks.run_with(&transaction.progress, name, |progress, data| {
            self.commit(name, transaction, progress, data)
        })
    }

    fn commit(
        &self,
        name: &'static str,
        transaction: &Transaction,
        progress: cgrt_progress_hook,
        user_data: *mut c_void,
    ) -> Result<usize> {
        let (ids, layout) = (transaction.ids, self.layout());
        let mut call = self.blocking_call(name)?;
        // A launch searches the index as it is when it runs, so the write must not overtake it.
        if transaction.mode != CGRT_WRITE_OPTIMIZE {
            self.tracker.wait_for_earlier_reads(name)?;
        }
        let (mut inputs, mut spaces, mut attributes) = (Vec::new(), Vec::new(), Vec::new());
        for &(space, input) in &transaction.spaces {
            let FoundSpace { space, c_name } = layout.find(name, space)?;
            let rows = input.read(&mut call, space)?;
            let what = || format!("rows of {}{}", space.dim, space.in_words());
            require_one_for_each(name, ids, rows.count(), what)?;
            spaces.push(cgrt_space_rows {
                space: c_name,
                values: rows.vectors.start,
                ld: rows.vectors.ld,
                token_offsets: rows.token_offsets(),
                present: rows.present,
                terms: rows.terms,
                ..defaults()
            });
            inputs.push(rows);
        }
        let mut columns = Vec::new();
        for (attribute, numbers) in &transaction.attributes {
            require_one_for_each(name, ids, numbers.bits.len(), || {
                format!("values of {attribute:?}")
            })?;
            let found = layout.find_attribute(name, attribute)?;
            let values = found.convert_all(name, numbers)?;
            attributes.push(cgrt_attribute_values {
                attribute: found.c_name,
                values: values.as_ptr(),
                ..defaults()
            });
            columns.push(values);
        }
        let filter = transaction
            .filter
            .as_ref()
            .map(|it| it.describe_filter(&mut call, layout));
        let filter = filter.transpose()?;
        let mut refused_row = u64::MAX;
        let desc = cgrt_write_desc {
            progress,
            before_commit: transaction.log.as_ref().and(Some(callbacks::log)),
            user_data,
            source: transaction.source.map_or(null_mut(), Index::as_raw),
            filter: filter.as_ref().map_or(null(), |it| &it.desc),
            refused_row: &mut refused_row,
            count: ids.len() as u64,
            ids: ids.as_ptr(),
            spaces: spaces.as_ptr(),
            space_count: spaces.len() as u64,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as u64,
            mark: transaction.mark.unwrap_or(0),
            mode: transaction.mode,
            flags: flag(transaction.mark.is_some(), CGRT_WRITE_SET_MARK)
                | flag(transaction.ignores_missing, CGRT_WRITE_IGNORE_MISSING),
            ..defaults()
        };
        let write = |additions| {
            let desc = cgrt_write_desc { additions, ..desc };
            // SAFETY: every array has an entry for each id, and the write is done on return.
            fetch(|changed| unsafe {
                cgrt_index_write(self.as_raw(), call.stream(), &desc, changed)
            })
        };
        let changed = match transaction.additions {
            Some(additions) => additions.with_raw(name, |raw| write(raw)),
            None => write(null()),
        };
        changed
            .map(|changed: u64| changed as usize)
            .map_err(|error| {
                error.with_refused_row((refused_row != u64::MAX).then_some(refused_row as usize))
            })
    }

    fn write_only_space(&self, name: &'static str, change: Transaction) -> Result<()> {
        self.only_dense_space(name)?;
        self.write_as(name, &change).map(drop)
    }

    /// Adds a row for each id, in an index of one space.
    pub fn add<'a>(&self, ids: &[u64], vectors: impl Into<Vectors<'a>>) -> Result<()> {
        self.write_only_space(
            "Index::add",
            Transaction::add(ids).vectors("", vectors.into()),
        )
    }

    /// Replaces the rows that have these ids, in an index of one space.
    pub fn replace<'a>(&self, ids: &[u64], vectors: impl Into<Vectors<'a>>) -> Result<()> {
        self.write_only_space(
            "Index::replace",
            Transaction::replace(ids).vectors("", vectors.into()),
        )
    }

    /// Removes the rows that have these ids, which must all be there.
    pub fn remove(&self, ids: &[u64]) -> Result<()> {
        self.write_as("Index::remove", &Transaction::remove(ids))
            .map(drop)
    }

    /// Writes [`Transaction::remove_where`], and gives the number of rows that went.
    pub fn remove_where<'a>(&self, filter: impl Into<Query<'a>>) -> Result<usize> {
        self.write_as("Index::remove_where", &Transaction::remove_where(filter))
    }

    /// Writes [`Transaction::merge`].
    pub fn merge(&self, source: &Index, mode: WriteMode) -> Result<()> {
        self.write_as("Index::merge", &Transaction::merge(source, mode))
            .map(drop)
    }

    /// Writes [`Transaction::grow`], for one space.
    pub fn add_space(&self, space: Space) -> Result<()> {
        let additions = Schema::default().space(space);
        self.write_as("Index::add_space", &Transaction::grow(&additions))
            .map(drop)
    }

    /// Writes [`Transaction::grow`], for one attribute.
    pub fn add_attribute(&self, name: &str, kind: AttributeType) -> Result<()> {
        let additions = Schema::default().typed_attribute(name, kind);
        self.write_as("Index::add_attribute", &Transaction::grow(&additions))
            .map(drop)
    }

    /// Writes [`Transaction::optimize`].
    pub fn optimize(&self) -> Result<()> {
        self.write_as("Index::optimize", &Transaction::optimize())
            .map(drop)
    }
}
