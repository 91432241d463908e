"""The C library, bound by cffi from its own headers. A call into it releases the GIL."""

import errno
import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import _cffi_backend
import cffi

from . import errors

LIBRARY = "libcgrt.so.0"
_package = Path(__file__).parent

#: cffi's parser takes locks that a forked child may inherit, so it is used only while importing.
parser: Any = cffi.FFI()
# The build writes this file: the public headers, after the preprocessor.
parser.cdef((_package / "declarations.h").read_text())
# A wheel holds its own library. The copy that `make install` makes uses the loader's.
_held = _package / "lib" / LIBRARY
_library = parser.dlopen(str(_held) if _held.exists() else LIBRARY)
lib: Any = SimpleNamespace(**{name: getattr(_library, name) for name in dir(_library)})

_backend: Any = _cffi_backend
#: The compiled half of cffi, which is faster and takes no lock. It knows only C's own type names.
ffi: Any = _backend.FFI()
NULL = ffi.NULL
FLOATS, CHARS = map(ffi.typeof, ("float[]", "char[]"))
UINT32S, UINT64S = map(ffi.typeof, ("uint32_t[]", "uint64_t[]"))
ADDRESS, FLOAT_POINTER, UINT64_POINTER = map(ffi.typeof, ("void *", "float *", "uint64_t *"))


def text(pointer: Any) -> str:
    return bytes(ffi.string(pointer)).decode(errors="replace") if pointer else ""


def uint64s(packed: Any) -> Any:
    """A pointer that keeps its array of 8-byte values alive. It is not NULL, even if empty."""
    return ffi.from_buffer(UINT64S, packed) if packed.size else ffi.new(UINT64S, 1)


__version__: str = text(lib.cgrt_version())

_ERRORS = {
    lib.CGRT_ERROR_INVALID_ARGUMENT: errors.ArgumentError,
    lib.CGRT_ERROR_OUT_OF_MEMORY: errors.OutOfMemoryError,
    lib.CGRT_ERROR_NO_DEVICE: errors.DeviceError,
    lib.CGRT_ERROR_DEVICE: errors.DeviceError,
    lib.CGRT_ERROR_LAUNCH: errors.DeviceError,
    lib.CGRT_ERROR_SYNCHRONIZATION: errors.DeviceError,
    lib.CGRT_ERROR_UNSUPPORTED: errors.UnsupportedError,
    lib.CGRT_ERROR_LIBRARY_ABSENT: errors.UnsupportedError,
    lib.CGRT_ERROR_CONFLICT: errors.ConflictError,
}
_FORKED = (
    "this object was made before fork(), and does not work in the child; "
    "make or load it again there, or start workers with the spawn method"
)


def check(error: Any, late_error: Any = NULL) -> None:
    """Takes what a C call returned, and then the wait for it. Raises the first that is not NULL."""
    if error:
        lib.cgrt_error_destroy(late_error)
    elif not (error := late_error):
        return
    code = lib.cgrt_error_get_code(error)
    has_errno = lib.cgrt_error_get_native_domain(error) == lib.CGRT_DOMAIN_ERRNO
    number = lib.cgrt_error_get_native_code(error) if has_errno else None
    context = text(lib.cgrt_error_get_context(error))
    message = text(lib.cgrt_error_get_message(error)).removeprefix(f"{context}: ")
    lib.cgrt_error_destroy(error)
    raised: errors.Error
    if code == lib.CGRT_ERROR_IO:
        raised = errors.file_error(message, number)
    elif code == lib.CGRT_ERROR_INVALID_ARGUMENT and number == errno.ENOENT:
        raised = errors.MissingIdError(message)
    elif code == lib.CGRT_ERROR_FORKED:
        raised = errors.ForkedError(_FORKED)
    else:
        raised = _ERRORS.get(code, errors.Error)(message)
    raised.code = code
    raise raised


@functools.cache
def _struct(name: str) -> tuple[Any, Any, Any]:
    """For struct cgrt_NAME: the types of a pointer and of an array, and one with the defaults."""
    initialise = getattr(lib, f"cgrt_{name}_init")
    pointer = ffi.typeof(initialise).args[0]
    defaults = ffi.new(pointer)
    initialise(defaults, ffi.sizeof(pointer.item))
    return pointer, _backend.new_array_type(pointer, None), defaults[0]


def sized(name: str, /, **fields: Any) -> Any:
    """A pointer to a new struct cgrt_NAME, with its defaults and then these fields."""
    pointer, _, defaults = _struct(name)
    struct = ffi.new(pointer, defaults)
    for field in fields:
        setattr(struct, field, fields[field])
    return struct


def array_type(name: str) -> Any:
    return _struct(name)[1]


def sized_array(name: str, count: int) -> Any:
    _, array, defaults = _struct(name)
    return ffi.new(array, [defaults] * count)


def copier(struct: Any) -> Any:
    """A function that returns a pointer to a new copy of the struct, as quickly as cffi can."""
    return functools.partial(ffi.new, ffi.typeof(struct), struct[0])


@functools.cache
def _last_parameter(function: Any) -> Any:
    return ffi.typeof(function).args[-1]


def place_for(function: Any) -> Any:
    """Room for the value that a function gives through its last parameter."""
    return ffi.new(_last_parameter(function))


def output(function: Any, *arguments: Any) -> Any:
    """Calls a function whose last parameter receives a value, and returns that."""
    place = place_for(function)
    check(function(*arguments, place))
    return place[0]


def owned(kind: str, made: Any) -> Any:
    """A handle of type cgrt_KIND, which is destroyed when Python drops it."""
    return ffi.gc(made, getattr(lib, f"cgrt_{kind}_destroy"))


def handle(kind: str, function: Any, *arguments: Any) -> Any:
    return owned(kind, output(function, *arguments))
