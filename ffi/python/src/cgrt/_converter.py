"""cgrt-convert, which the cgrt command runs for the formats that it does not read itself."""

import io
import os
import signal
import sys
from typing import Any

import numpy as np

from ._progress import Progress
from .errors import Error, FormatError
from .formats import read_blocks
from .formats.cells import is_number
from .formats.source import Source

FLAGS = {"false": "0", "true": "1"}


def npy_header(rows: int, columns: int) -> bytes:
    """NumPy pads it so that the count of rows can change in place."""
    header = io.BytesIO()
    fields = {"descr": np.dtype("f4").str, "fortran_order": False, "shape": (rows, columns)}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def write_npy(source: Source, path: str) -> int:
    rows = columns = 0
    with open(path, "wb") as file, Progress("converting") as progress:
        file.write(npy_header(rows, columns))
        for block in read_blocks(source):
            file.write(block.data)
            rows, columns = rows + len(block), block.shape[1]
            progress.show(rows)
        file.seek(0)
        file.write(npy_header(rows, columns))
    return rows


def write_list(name: str, values: Any, rows: int, path: str) -> None:
    """Writes a number a line, for the command's reader of lists, which knows the wanted type."""
    if len(values) != rows or (rows and all(value is None for value in values)):
        raise FormatError(f'"{name}" is neither a file nor a column with a value for each row')
    with open(path, "w") as file:
        for row, value in enumerate(values):
            if isinstance(value, float) and 2**53 < abs(value) < float("inf"):
                value = f"{value:.17e}"
            text = FLAGS.get(str(value).lower(), str(value))
            if not is_number(text):
                raise FormatError(f'row {row} has {text[:40]!r} in "{name}", which is no number')
            print(text, file=file)


def convert(source: Source, output: str, ids_output: str, outputs: list[tuple[str, str]]) -> None:
    rows = write_npy(source, output)
    for name, path in outputs:
        write_list(name, source.columns[name], rows, path)
    if ids_output and source.ids is not None:
        write_list("ids", source.ids, rows, ids_output)


def main() -> int:
    """Takes IN OUT SELECT DIM SHARED IDS_OUT [COLUMN OUT]..., of which the last four may be empty.

    Standard output gets the file's own metric, or the cause of a failure.
    """
    if len(sys.argv) < 7 or len(sys.argv) % 2 == 0:
        print("cgrt-convert is run by cgrt; use: cgrt convert IN -o OUT.npy", file=sys.stderr)
        return 2
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    path, output, select, dim, shared, ids_output, *rest = sys.argv[1:]
    columns: dict[str, list[Any]] = {name: [] for name in rest[::2]}
    try:
        if dim and not dim.isdecimal():
            raise FormatError(f'--dim is "{dim}"; use a whole number')
        width = int(dim) if dim else None
        source = Source(path, select or None, width, "--{} {}", bool(shared), columns)
        convert(source, output, ids_output, list(zip(rest[::2], rest[1::2], strict=True)))
    except Error as error:
        cause = str(error)
    except OSError as error:
        cause = f"its rows cannot be written to a temporary file: {error.strerror}; set TMPDIR"
    else:
        print(source.metric, end="")
        return 0
    os.write(sys.stdout.fileno(), " ".join(cause.splitlines()).encode(errors="replace"))
    return 1


if __name__ == "__main__":
    sys.exit(main())
