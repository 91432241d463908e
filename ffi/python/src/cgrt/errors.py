"""What cgrt raises. Each class is an Error, and also the built-in one that fits."""


class Error(Exception):
    """Any failure of cgrt."""

    #: The C library's CGRT_ERROR_ code, or None for a failure that Python found.
    code: int | None = None


class ArgumentError(Error, ValueError):
    """An argument is wrong. Nothing was changed."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument is of a type that cannot stand there."""


class MissingIdError(Error, KeyError):
    """An id is not in the index, or a key is not in the collection."""

    def __str__(self) -> str:
        # KeyError would put the sentence in quotes.
        return Exception.__str__(self)


class OutOfMemoryError(Error, MemoryError):
    """The device or the host has too little memory."""


class DeviceError(Error, RuntimeError):
    """The device is absent or has failed."""


class UnsupportedError(Error, RuntimeError):
    """This build or this machine cannot do it, or a package for it is not installed."""


class ForkedError(Error, RuntimeError):
    """An index that was made before fork() was used in the child."""


class FileError(Error, OSError):
    """A file cannot be read or written, or a saved index is damaged."""

    def __reduce__(self) -> tuple[object, ...]:
        # OSError keeps errno only if that was its first argument.
        return type(self), self.args, {**vars(self), "errno": self.errno}


class ConflictError(FileError):
    """Another writer has changed the file since this index was loaded from it or saved to it."""


class MissingFileError(FileError, FileNotFoundError):
    """There is no such file or folder."""


class FormatError(Error, ValueError):
    """A file holds no vectors, is damaged, or can be read in more than one way."""


def wrong_type(name: str, value: object, wanted: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name} is of type {type(value).__name__}; use {wanted}")


def file_error(message: str, number: int | None) -> FileError:
    """The error for an errno value."""
    missing = isinstance(OSError(number, message), FileNotFoundError)
    error = (MissingFileError if missing else FileError)(message)
    error.errno = number
    return error
