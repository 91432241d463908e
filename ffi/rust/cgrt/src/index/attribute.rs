//! The types of attributes, and numbers on their way to and from them.

use crate::{Error, Result};
use cgrt_sys::*;
use std::borrow::Cow;
use std::fmt;

c_enum! {
    /// What an attribute holds.
    AttributeType {
        /// The default.
        U64 = CGRT_ATTRIBUTE_UINT64,
        /// For numbers that may be negative.
        I64 = CGRT_ATTRIBUTE_INT64,
        /// Any but NaN. Minus zero is stored as zero.
        F64 = CGRT_ATTRIBUTE_FLOAT64,
    } else unknown
}

/// A number to store in an attribute, to compare one with, or to read one as.
///
/// It may be of another type than the attribute. It is then converted by value, and a call fails if
/// that would change it.
pub trait Number: sealed::Convert {}
impl<T: sealed::Convert> Number for T {}

mod sealed {
    use super::*;

    #[derive(Clone, Copy)]
    pub enum Exact {
        Whole(i128),
        Real(f64),
    }

    pub trait Convert: Copy + 'static {
        /// The type of attribute that holds all of these.
        const TYPE: AttributeType;
        /// As the library takes a value of that type.
        fn bits(self) -> u64;
        fn from_exact(number: Exact) -> Option<Self>;
    }
}
use sealed::{Convert, Exact};

macro_rules! whole_numbers {
    ($($kind:ty => $attribute:ident,)*) => {$(
        impl Convert for $kind {
            const TYPE: AttributeType = AttributeType::$attribute;

            #[allow(clippy::unnecessary_cast)]
            fn bits(self) -> u64 {
                self as u64
            }

            fn from_exact(number: Exact) -> Option<Self> {
                match number {
                    Exact::Whole(whole) => whole.try_into().ok(),
                    Exact::Real(real) if real.fract() == 0.0 => (real as i128).try_into().ok(),
                    Exact::Real(_) => None,
                }
            }
        }
    )*};
}
whole_numbers!(u32 => U64, u64 => U64, usize => U64, i32 => I64, i64 => I64,);

impl Convert for f64 {
    const TYPE: AttributeType = AttributeType::F64;

    fn bits(self) -> u64 {
        self.to_bits()
    }

    fn from_exact(number: Exact) -> Option<Self> {
        match number {
            Exact::Whole(whole) => Some(whole as f64).filter(|&real| real as i128 == whole),
            Exact::Real(real) => Some(real),
        }
    }
}

impl Convert for f32 {
    const TYPE: AttributeType = AttributeType::F64;

    fn bits(self) -> u64 {
        f64::from(self).to_bits()
    }

    fn from_exact(number: Exact) -> Option<Self> {
        let real = f64::from_exact(number)?;
        Some(real as f32).filter(|&narrow| f64::from(narrow) == real)
    }
}

impl fmt::Display for Exact {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(whole) => whole.fmt(formatter),
            Self::Real(real) => write!(formatter, "{real:?}"),
        }
    }
}

impl AttributeType {
    fn number(self, bits: u64) -> Exact {
        match self {
            Self::I64 => Exact::Whole((bits as i64).into()),
            Self::F64 => Exact::Real(f64::from_bits(bits)),
            Self::U64 | Self::Unknown => Exact::Whole(bits.into()),
        }
    }

    fn bits(self, number: Exact) -> Option<u64> {
        match self {
            Self::U64 => u64::from_exact(number),
            Self::I64 => i64::from_exact(number).map(Convert::bits),
            Self::F64 => f64::from_exact(number).map(Convert::bits),
            Self::Unknown => None,
        }
    }
}

/// Numbers of one type, in the library's form.
#[derive(Clone, Debug)]
pub(super) struct Numbers<'a> {
    pub kind: AttributeType,
    pub bits: Cow<'a, [u64]>,
}

impl<'a> Numbers<'a> {
    pub fn new<T: Number>(values: &'a [T]) -> Self {
        let bits = if std::alloc::Layout::new::<T>() == std::alloc::Layout::new::<u64>() {
            // SAFETY: a number of this size and alignment is its own bits.
            Cow::Borrowed(unsafe {
                std::slice::from_raw_parts(values.as_ptr().cast(), values.len())
            })
        } else {
            values.iter().map(|value| value.bits()).collect()
        };
        Self {
            kind: T::TYPE,
            bits,
        }
    }
}

/// An attribute of an index, and the name that makes the library use it.
#[derive(Clone, Copy)]
pub(super) struct FoundAttribute<'a> {
    pub name: &'a str,
    pub c_name: *const std::os::raw::c_char,
    pub kind: AttributeType,
}

impl FoundAttribute<'_> {
    /// One number of type `given`, as this attribute holds it.
    pub fn convert(self, call_name: &str, given: AttributeType, bits: u64) -> Result<u64> {
        let (number, Self { name, kind, .. }) = (given.number(bits), self);
        kind.bits(number).ok_or_else(|| {
            let cause = format!("attribute {name:?} is {kind:?}, which cannot hold {number}");
            Error::invalid(call_name, cause)
        })
    }

    pub fn convert_all<'n>(self, call_name: &str, numbers: &'n Numbers) -> Result<Cow<'n, [u64]>> {
        if numbers.kind == self.kind {
            return Ok(Cow::Borrowed(&numbers.bits));
        }
        let convert = |&bits| self.convert(call_name, numbers.kind, bits);
        numbers.bits.iter().map(convert).collect()
    }

    /// One of its own values, as the caller's type.
    pub fn read<T: Number>(self, call_name: &str, bits: u64) -> Result<T> {
        let (name, number) = (self.name, self.kind.number(bits));
        T::from_exact(number).ok_or_else(|| {
            let wanted = std::any::type_name::<T>();
            let cause = format!("attribute {name:?} has the value {number}, which is no {wanted}");
            Error::invalid(call_name, cause)
        })
    }
}
