//! GPU kernels of the caller's own.

use crate::call::Call;
use crate::error::{c_string, check};
use crate::handle::{defaults, Handle};
use crate::{Context, DeviceSlice, Element, Matrix, MatrixMut, Result, Stream};
use cgrt_sys::*;
use std::ffi::c_void;
use std::mem::size_of;

settings! {
    /// The shape of a launch.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    Grid {
        /// Along x, y and z: 1 each by default.
        blocks: [usize; 3] = [1; 3],
        /// Of each block, along x, y and z: 1 each by default.
        threads: [usize; 3] = [1; 3],
        /// Dynamic shared memory for each block, up to all that the device has.
        shared_bytes: usize = 0,
    }
}

impl Grid {
    /// So many blocks of so many threads, along x.
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self::default()
            .blocks([blocks, 1, 1])
            .threads([threads, 1, 1])
    }

    /// The fewest blocks of `threads` that have a thread for each of `items`, and at least one.
    pub fn covering(items: usize, threads: usize) -> Self {
        Self::new(items.saturating_sub(1) / threads.max(1) + 1, threads)
    }
}

mod sealed {
    use super::*;

    /// A launch's arguments in the library's form, with their arrays claimed for its stream.
    pub struct List<'a> {
        pub(super) call: Call<'a>,
        pub(super) addresses: Vec<*const c_void>,
        pub(super) sizes: Vec<u64>,
    }

    impl List<'_> {
        pub(super) fn push_value<T>(&mut self, value: &T) -> Result<()> {
            self.addresses.push((value as *const T).cast());
            self.sizes.push(size_of::<T>() as u64);
            Ok(())
        }

        pub(super) fn push_array(&mut self, address: *const c_void) -> Result<()> {
            self.addresses.push(address);
            self.sizes.push(CGRT_ARGUMENT_ARRAY.into());
            Ok(())
        }
    }

    pub trait Listed {
        /// The list may point to `self`.
        fn add_to(&self, list: &mut List) -> Result<()>;
    }
}
use sealed::{List, Listed};

/// What [`Kernel::launch`] passes: one of these, or a tuple of them. Tuples may nest.
///
/// | Argument | The kernel gets |
/// |---|---|
/// | `&DeviceSlice<T>`, `Matrix<T>` | a `const T *` |
/// | `&mut DeviceSlice<T>`, `MatrixMut<T>` | a `T *` |
/// | a raw pointer | that address; you order its uses |
/// | an [`Element`], `usize`, `isize` or `bool` | a copy |
pub trait Arguments: Listed {}
impl<T: Listed> Arguments for T {}

macro_rules! listed {
    ($(<$($generic:ident $(: $bound:ident)?),*> $kind:ty => |$it:ident, $list:ident| $add:expr;)*) => {
        $(impl<$($generic $(: $bound)?),*> Listed for $kind {
            fn add_to(&self, $list: &mut List) -> Result<()> {
                let $it = self;
                $add
            }
        })*
    };
}

listed! {
    <T: Element> T => |value, list| list.push_value(value);
    <> usize => |value, list| list.push_value(value);
    <> isize => |value, list| list.push_value(value);
    <> bool => |value, list| list.push_value(value);
    <T> *const T => |pointer, list| list.push_array(pointer.cast());
    <T> *mut T => |pointer, list| list.push_array(pointer.cast::<c_void>());
    <T: Element> Matrix<'_, T> => |matrix, list| {
        let address = list.call.read(*matrix)?;
        // An empty view may point past the end of its slice.
        list.push_array(if matrix.is_empty() { std::ptr::null() } else { address })
    };
    <T: Element> MatrixMut<'_, T> => |matrix, list| {
        let (address, is_empty) = (list.call.write(matrix)?, matrix.as_matrix().is_empty());
        list.push_array(if is_empty { std::ptr::null() } else { address })
    };
    <T: Element> &DeviceSlice<T> => |slice, list| Matrix::from(*slice).add_to(list);
    <T: Element> &mut DeviceSlice<T> => |slice, list| {
        MatrixMut::exclusive(Matrix::from(&**slice)).add_to(list)
    };
    <> () => |_nothing, _list| Ok(());
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Listed, $($rest: Listed),*> Listed for ($first, $($rest),*) {
            #[allow(non_snake_case)]
            fn add_to(&self, list: &mut List) -> Result<()> {
                let ($first, $($rest),*) = self;
                $first.add_to(list)?;
                $($rest.add_to(list)?;)*
                Ok(())
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H I J K L M N O P);

/// A `__global__` function of your own. It is launched like the library's kernels: after the
/// earlier uses of its slices, within its stream's partition, and counted by the power states.
///
/// It can be dropped at any time; its queued launches and its graphs still run. A slice cannot be
/// both read and written through two arguments:
///
/// ```compile_fail,E0502
/// # fn run(add: &cgrt::Kernel, stream: &cgrt::Stream, mut values: cgrt::DeviceSlice<f32>) {
/// unsafe { add.launch(stream, cgrt::Grid::new(1, 32), (&values, &mut values)) };
/// # }
/// ```
#[derive(Debug)]
pub struct Kernel {
    handle: Handle<cgrt_kernel>,
    _context: Context,
}

impl Kernel {
    /// Loads the function `name` from PTX, a cubin or a fatbin. On the CPU backend, this fails with
    /// [`Unsupported`](crate::ErrorCode::Unsupported).
    pub fn load(context: &Context, image: impl AsRef<[u8]>, name: &str) -> Result<Self> {
        const NAME: &str = "Kernel::load";
        context.gate().refuse_if_it_cannot_wait(NAME)?;
        let (image, name) = (image.as_ref(), c_string(NAME, "the name", name.as_bytes())?);
        let (start, bytes) = (image.as_ptr().cast(), image.len() as u64);
        Ok(Self {
            // SAFETY: the image has that many bytes, and both it and the name are copied.
            handle: Handle::create(|made| unsafe {
                cgrt_kernel_create(context.as_raw(), start, bytes, name.as_ptr(), made)
            })?,
            _context: context.clone(),
        })
    }

    /// Queues the kernel. A graph can capture this. The wrong number or size of arguments is an
    /// error, and so is a grid that does not fit.
    ///
    /// # Safety
    /// The arguments must have the types that the kernel takes. It must stay within their arrays,
    /// and write only those that are given as mutable.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        grid: Grid,
        arguments: impl Arguments,
    ) -> Result<()> {
        let mut list = List {
            call: Call::capturable(stream, "Kernel::launch")?,
            addresses: Vec::with_capacity(16),
            sizes: Vec::with_capacity(16),
        };
        arguments.add_to(&mut list)?;
        let desc = cgrt_launch_desc {
            blocks: grid.blocks.map(|count| count as u64),
            threads: grid.threads.map(|count| count as u64),
            shared_bytes: grid.shared_bytes as u64,
            argument_count: list.sizes.len() as u64,
            arguments: list.addresses.as_ptr(),
            argument_sizes: list.sizes.as_ptr(),
            ..defaults()
        };
        // SAFETY: the values outlive the call, and the arrays are claimed for the stream. The
        // caller answers for the kernel.
        check(unsafe { cgrt_kernel_launch(self.handle.raw(), list.call.stream(), &desc) })
    }
}
