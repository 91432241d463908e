//! Vectors on their way into an index, and the checks of their shapes.

use super::schema::Space;
use crate::call::Call;
use crate::{Error, Matrix, Result};
use cgrt_sys::*;
use std::ffi::c_void;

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
    fn read(self, call: &mut Call, space: &Space) -> Result<Rows> {
        let dim = space.dim;
        match self {
            Self::Host(values) if values.len() % dim == 0 => Ok(Rows {
                start: values.as_ptr().cast(),
                count: values.len() / dim,
                ld: CGRT_AUTO,
            }),
            Self::Host(values) => {
                let (what, length) = (input_of(space), values.len());
                let cause =
                    format!("{what} has {length} values, which are not whole rows of {dim}");
                Err(Error::invalid(call.name(), cause))
            }
            Self::Device(matrix) => {
                let (count, _) = matrix.shape();
                if matrix.shape() != (count, dim) {
                    call.require_shape(&input_of(space), matrix, (count, dim))?;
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
    pub vectors: Vectors<'a>,
    /// For a token space: how many of the vectors belong to each row or query.
    pub token_counts: Option<&'a [usize]>,
}

/// The same, checked and claimed for a call.
pub(super) struct SpaceRows {
    pub vectors: Rows,
    /// Empty for a dense space.
    token_offsets: Vec<u64>,
}

impl<'a> SpaceInput<'a> {
    pub fn dense(vectors: Vectors<'a>) -> Self {
        Self {
            vectors,
            token_counts: None,
        }
    }

    pub fn tokens(vectors: Vectors<'a>, counts: &'a [usize]) -> Self {
        Self {
            vectors,
            token_counts: Some(counts),
        }
    }

    pub fn read(self, call: &mut Call, space: &Space) -> Result<SpaceRows> {
        let vectors = self.vectors.read(call, space)?;
        let mut token_offsets = Vec::new();
        let mut total = 0u64;
        if let Some(counts) = self.token_counts {
            token_offsets.push(0);
            for &count in counts {
                total = total.saturating_add(count as u64);
                token_offsets.push(total);
            }
        }
        let fault = match (self.token_counts, space.tokens) {
            (None, true) => "needs counts of tokens; use tokens()".into(),
            (Some(_), false) => "is one vector a row; use vectors()".into(),
            (Some(_), true) if total != vectors.count as u64 => {
                format!(
                    "has {} tokens, but its counts add up to {total}",
                    vectors.count
                )
            }
            _ => {
                return Ok(SpaceRows {
                    vectors,
                    token_offsets,
                })
            }
        };
        let cause = format!("{} {fault}", input_of(space));
        Err(Error::invalid(call.name(), cause))
    }

    /// Checks queries that are on the host, once they have been [`read`](Self::read).
    pub fn require_finite(self, name: &str, space: &Space) -> Result<()> {
        let place = match self.vectors {
            Vectors::Host(values) => values.iter().position(|value| !value.is_finite()),
            Vectors::Device(_) => None,
        };
        let vector = match place {
            Some(place) => place / space.dim,
            None => return Ok(()),
        };
        let number = self.token_counts.map_or(vector, |counts| {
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
            return std::ptr::null();
        }
        self.token_offsets.as_ptr()
    }
}
