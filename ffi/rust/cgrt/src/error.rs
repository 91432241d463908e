//! Errors, from the library and from this crate's own checks.

use cgrt_sys::*;
use std::ffi::{CStr, CString};
use std::fmt::{self, Display};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The result of any call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

c_enum! {
    /// What went wrong.
    ErrorCode {
        /// An argument, a shape or a setting is wrong.
        InvalidArgument = CGRT_ERROR_INVALID_ARGUMENT,
        /// A pool, the device or the host is full.
        OutOfMemory = CGRT_ERROR_OUT_OF_MEMORY,
        /// There is no usable GPU.
        NoDevice = CGRT_ERROR_NO_DEVICE,
        /// The GPU or its driver failed.
        Device = CGRT_ERROR_DEVICE,
        /// A kernel failed to start, or faulted.
        Launch = CGRT_ERROR_LAUNCH,
        /// Waiting or capturing failed.
        Synchronization = CGRT_ERROR_SYNCHRONIZATION,
        /// This backend, device or kind of memory cannot do that.
        Unsupported = CGRT_ERROR_UNSUPPORTED,
        /// An optional library is not installed, or the build left it out.
        LibraryAbsent = CGRT_ERROR_LIBRARY_ABSENT,
        /// An optional library does not load.
        LibraryBroken = CGRT_ERROR_LIBRARY_BROKEN,
        /// A call into an optional library failed.
        LibraryCall = CGRT_ERROR_LIBRARY_CALL,
        /// Another process did not answer in time.
        Timeout = CGRT_ERROR_TIMEOUT,
        /// Something is still in use or full; try again later.
        WouldBlock = CGRT_ERROR_WOULD_BLOCK,
        /// A file or a socket failed, or a file is damaged.
        Io = CGRT_ERROR_IO,
        /// The handle was made before `fork()` and used in the child.
        Forked = CGRT_ERROR_FORKED,
        /// Anything else.
        Unknown = CGRT_ERROR_UNKNOWN,
        /// A progress callback stopped the call.
        Cancelled = CGRT_ERROR_CANCELLED,
        /// Another has changed the index's file since it was loaded or saved.
        Conflict = CGRT_ERROR_CONFLICT,
    } else Unknown
}

c_enum! {
    /// The broad kind of an error.
    Category {
        /// Too little memory. Recoverable.
        Memory = CGRT_CATEGORY_MEMORY,
        /// A kernel failed.
        Launch = CGRT_CATEGORY_LAUNCH,
        /// Waiting failed, or would be needed. Recoverable.
        Synchronization = CGRT_CATEGORY_SYNCHRONIZATION,
        /// The GPU is missing or failed.
        Device = CGRT_CATEGORY_DEVICE,
        /// The call was wrong.
        InvalidArgument = CGRT_CATEGORY_INVALID_ARGUMENT,
        /// cuDNN failed.
        CuDnn = CGRT_CATEGORY_CUDNN,
        /// A file, a socket or a peer failed.
        Io = CGRT_CATEGORY_IO,
        /// Anything else.
        Unknown = CGRT_CATEGORY_UNKNOWN,
    } else Unknown
}
display_by!(Category, cgrt_category_get_name);

impl Category {
    /// Of a `cudaError_t` or `CUresult`; `None` for success.
    pub fn from_cuda(code: i32) -> Option<Self> {
        // SAFETY: any number will do.
        let raw = unsafe { cgrt_category_from_cuda(code) };
        (raw != CGRT_CATEGORY_NONE).then(|| Self::from_raw(raw))
    }
}

c_enum! {
    /// Whose numbering a native code follows.
    Domain {
        /// There is no native code.
        None = CGRT_DOMAIN_NONE,
        /// `cudaError_t` or `CUresult`.
        Cuda = CGRT_DOMAIN_CUDA,
        /// `cublasStatus_t`.
        Cublas = CGRT_DOMAIN_CUBLAS,
        /// `cudnnStatus_t`.
        CuDnn = CGRT_DOMAIN_CUDNN,
        /// `errno`.
        Errno = CGRT_DOMAIN_ERRNO,
        /// `ucs_status_t`.
        Ucx = CGRT_DOMAIN_UCX,
        /// An MPI error code.
        Mpi = CGRT_DOMAIN_MPI,
    } else unknown
}

/// A failure. It shows as one line: the context, the cause and any way out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    code: ErrorCode,
    category: Category,
    domain: Domain,
    native_code: i32,
    recoverable: bool,
    fatal: bool,
    refused_row: Option<usize>,
    message: Box<str>,
    context: Box<str>,
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Consumes what a library call returned.
pub(crate) fn check(raw: *mut cgrt_error) -> Result<()> {
    if raw.is_null() {
        return Ok(());
    }
    // SAFETY: the caller of the library owns the error, and its strings live as long as it does.
    unsafe {
        let copy = |string| CStr::from_ptr(string).to_string_lossy().into();
        let error = Error {
            code: ErrorCode::from_raw(cgrt_error_get_code(raw)),
            category: Category::from_raw(cgrt_error_get_category(raw)),
            domain: Domain::from_raw(cgrt_error_get_native_domain(raw)),
            native_code: cgrt_error_get_native_code(raw),
            recoverable: cgrt_error_is_recoverable(raw),
            fatal: cgrt_error_is_fatal(raw),
            refused_row: None,
            message: copy(cgrt_error_get_message(raw)),
            context: copy(cgrt_error_get_context(raw)),
        };
        cgrt_error_destroy(raw);
        Err(error)
    }
}

pub(crate) fn c_path(context: &str, path: &Path) -> Result<CString> {
    c_string(context, "the path", path.as_os_str().as_bytes())
}

fn shown_in_c(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).expect("no NUL is left")
}

/// For a path or a name, which must arrive unchanged.
pub(crate) fn c_string(context: &str, name: &str, bytes: &[u8]) -> Result<CString> {
    CString::new(bytes).map_err(|_| Error::invalid(context, format_args!("{name} has a NUL byte")))
}

impl Error {
    /// An error of your own, with the message "context: cause".
    pub fn new(code: ErrorCode, context: &str, cause: impl Display) -> Self {
        Self::with_errno(code, None, context, cause)
    }

    pub(crate) fn from_io(context: &str, error: &std::io::Error) -> Self {
        let code = match error.kind() {
            std::io::ErrorKind::OutOfMemory => ErrorCode::OutOfMemory,
            _ => ErrorCode::Io,
        };
        Self::with_errno(code, error.raw_os_error(), context, error)
    }

    fn with_errno(code: ErrorCode, errno: Option<i32>, context: &str, cause: impl Display) -> Self {
        let (context, cause) = (shown_in_c(context), shown_in_c(cause));
        let (domain, native) = errno.map_or((CGRT_DOMAIN_NONE, 0), |it| (CGRT_DOMAIN_ERRNO, it));
        // SAFETY: the strings are copied.
        let raw = unsafe {
            cgrt_error_create(
                code as u32,
                domain,
                native,
                context.as_ptr(),
                cause.as_ptr(),
            )
        };
        check(raw).expect_err("no ErrorCode means success")
    }

    pub(crate) fn invalid(context: &str, cause: impl Display) -> Self {
        Self::new(ErrorCode::InvalidArgument, context, cause)
    }

    /// Turns a `cudaError_t` or `CUresult` from your own CUDA call into a result.
    pub fn check_cuda(code: i32, context: &str) -> Result<()> {
        let context = shown_in_c(context);
        // SAFETY: the string is copied.
        check(unsafe { cgrt_error_from_cuda(code, context.as_ptr()) })
    }

    /// What went wrong.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// The broad kind.
    pub fn category(&self) -> Category {
        self.category
    }

    /// The code that CUDA, the system or another library gave.
    pub fn native(&self) -> Option<(Domain, i32)> {
        (self.domain != Domain::None).then_some((self.domain, self.native_code))
    }

    /// Whether an id that had to be in the index was not.
    pub fn is_missing_id(&self) -> bool {
        let native_kind = std::io::Error::from_raw_os_error(self.native_code).kind();
        (self.code, self.domain) == (ErrorCode::InvalidArgument, Domain::Errno)
            && native_kind == std::io::ErrorKind::NotFound
    }

    /// For a failed [`Index::write`](crate::Index::write): the place, among its ids, of the row that
    /// was refused.
    pub fn refused_row(&self) -> Option<usize> {
        self.refused_row
    }

    pub(crate) fn with_refused_row(self, refused_row: Option<usize>) -> Self {
        Self {
            refused_row,
            ..self
        }
    }

    /// The whole line.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The function that failed.
    pub fn context(&self) -> &str {
        &self.context
    }

    /// Whether trying again can work: true for Memory and Synchronization, unless fatal.
    pub fn is_recoverable(&self) -> bool {
        self.recoverable
    }

    /// Whether the CUDA context is poisoned, so that only a new process can use the GPU.
    pub fn is_fatal(&self) -> bool {
        self.fatal
    }
}
