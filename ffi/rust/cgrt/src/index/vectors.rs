//! Vectors on their way into an index, and the checks of their shapes.

use super::schema::Space;
use crate::call::Call;
use crate::{Error, Matrix, Result};
use cgrt_sys::*;
use std::ffi::c_void;
use std::ptr::null;

/// Rows or queries for an index. Slices, arrays, vectors and matrices all convert into it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Vectors<'a> {
    /// One row after the other.
    Host(&'a [f32]),
    /// A matrix with the index's dimension.
    Device(Matrix<'a, f32>),
}

impl<'a, T: AsRef<[f32]> + ?Sized> From<&'a T> for Vectors<'a> {
    fn from(values: &'a T) -> Self {
        Self::Host(values.as_ref())
    }
}

impl<'a> From<Matrix<'a, f32>> for Vectors<'a> {
    fn from(matrix: Matrix<'a, f32>) -> Self {
        Self::Device(matrix)
    }
}

/// Vectors that have been checked, and claimed for a call.
pub(super) struct Rows {
    pub start: *const c_void,
    pub count: usize,
    pub ld: u64,
}

/// For a message.
fn input_of(space: &Space) -> String {
    format!("the input{}", space.in_words())
}

impl Vectors<'_> {
    /// `dim` is not 0, and `what` names them in a message.
    pub(super) fn read(
        self,
        call: &mut Call,
        dim: usize,
        what: impl Fn() -> String,
    ) -> Result<Rows> {
        match self {
            Self::Host(values) if values.len() % dim == 0 => Ok(Rows {
                start: values.as_ptr().cast(),
                count: values.len() / dim,
                ld: CGRT_AUTO,
            }),
            Self::Host(values) => {
                let (what, length) = (what(), values.len());
                let cause =
                    format!("{what} has {length} values, which are not whole rows of {dim}");
                Err(Error::invalid(call.name(), cause))
            }
            Self::Device(matrix) => {
                let (count, _) = matrix.shape();
                if matrix.shape() != (count, dim) {
                    call.require_shape(&what(), matrix, (count, dim))?;
                }
                Ok(Rows {
                    start: call.read(matrix)?,
                    count,
                    ld: matrix.ld(),
                })
            }
        }
    }
}

/// What a write or a query gives for one space.
#[derive(Clone, Copy, Debug)]
pub(super) struct SpaceInput<'a> {
    /// For a sparse space, the weights.
    pub vectors: Vectors<'a>,
    /// Unless the space is dense: how many of the tokens or terms belong to each row or query.
    counts: Option<&'a [usize]>,
    pub terms: Option<&'a [u32]>,
    pub present: Option<&'a [bool]>,
}

/// The same, checked and claimed for a call.
pub(super) struct SpaceRows {
    pub vectors: Rows,
    /// Empty for a dense space.
    token_offsets: Vec<u64>,
    pub terms: *const u32,
    pub present: *const bool,
}

impl<'a> SpaceInput<'a> {
    pub fn dense(vectors: Vectors<'a>) -> Self {
        Self {
            vectors,
            counts: None,
            terms: None,
            present: None,
        }
    }

    pub fn optional(vectors: Vectors<'a>, present: &'a [bool]) -> Self {
        Self {
            present: Some(present),
            ..Self::dense(vectors)
        }
    }

    pub fn tokens(vectors: Vectors<'a>, counts: &'a [usize]) -> Self {
        Self {
            counts: Some(counts),
            ..Self::dense(vectors)
        }
    }

    pub fn sparse(terms: &'a [u32], weights: &'a [f32], counts: &'a [usize]) -> Self {
        Self {
            terms: Some(terms),
            ..Self::tokens(Vectors::Host(weights), counts)
        }
    }

    fn wrong_kind(self, space: &Space) -> Option<String> {
        let needed = match space {
            Space { sparse: true, .. } => "needs terms with weights; use terms()",
            Space { tokens: true, .. } => "needs counts of tokens; use tokens()",
            _ => "is one vector a row; use vectors()",
        };
        let is_right =
            self.terms.is_some() == space.sparse && self.counts.is_none() == space.is_dense();
        (!is_right).then(|| needed.into())
    }

    /// `count` is that of the vectors, tokens or weights, and `total` what the counts add up to.
    fn wrong_length(self, count: usize, total: Option<&u64>) -> Option<String> {
        let items = self.terms.map_or("tokens", |_| "weights");
        match (
            self.terms.map(<[_]>::len),
            self.present.map(<[_]>::len),
            total,
        ) {
            (Some(terms), ..) if terms != count => {
                Some(format!("has {terms} terms, but {count} weights"))
            }
            (_, Some(flags), _) if flags != count => Some(format!(
                "has {count} vectors, but says of {flags} whether they are present"
            )),
            (.., Some(&total)) if total != count as u64 => Some(format!(
                "has {count} {items}, but its counts add up to {total}"
            )),
            _ => None,
        }
    }

    pub fn read(self, call: &mut Call, space: &Space) -> Result<SpaceRows> {
        let name = call.name();
        let refuse = |fault| Err(Error::invalid(name, format!("{} {fault}", input_of(space))));
        if let Some(fault) = self.wrong_kind(space) {
            return refuse(fault);
        }
        let vectors = match (self.vectors, self.present) {
            (Vectors::Host([]), Some(present)) if !present.contains(&true) => Rows {
                start: null(),
                count: present.len(),
                ld: CGRT_AUTO,
            },
            _ => self
                .vectors
                .read(call, space.item_length(), || input_of(space))?,
        };
        let mut token_offsets = Vec::from_iter(self.counts.map(|_| 0));
        let mut total = 0u64;
        for &count in self.counts.unwrap_or_default() {
            total = total.saturating_add(count as u64);
            token_offsets.push(total);
        }
        if let Some(fault) = self.wrong_length(vectors.count, token_offsets.last()) {
            return refuse(fault);
        }
        Ok(SpaceRows {
            vectors,
            token_offsets,
            terms: self.terms.map_or(null(), <[_]>::as_ptr),
            present: self.present.map_or(null(), <[_]>::as_ptr),
        })
    }

    /// Checks queries that are on the host, once they have been [`read`](Self::read).
    pub fn require_finite(self, name: &str, space: &Space) -> Result<()> {
        let place = match self.vectors {
            Vectors::Host(values) => values.iter().position(|value| !value.is_finite()),
            Vectors::Device(_) => None,
        };
        let vector = match place {
            Some(place) => place / space.item_length(),
            None => return Ok(()),
        };
        let number = self.counts.map_or(vector, |counts| {
            let ends = counts.iter().scan(0, |end, count| {
                *end += count;
                Some(*end)
            });
            ends.take_while(|&end| end <= vector).count()
        });
        let cause = format!(
            "query {number} has a NaN or an infinity{}",
            space.in_words()
        );
        Err(Error::invalid(name, cause))
    }
}

impl SpaceRows {
    /// Of rows or queries.
    pub fn count(&self) -> usize {
        self.token_offsets
            .len()
            .checked_sub(1)
            .unwrap_or(self.vectors.count)
    }

    /// It stays valid when this is moved.
    pub fn token_offsets(&self) -> *const u64 {
        if self.token_offsets.is_empty() {
            return null();
        }
        self.token_offsets.as_ptr()
    }
}
