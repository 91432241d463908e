"""Damaged and hostile files are read or refused, within a cap on memory, disk and time."""

import gzip
import io
import json
import os
import random
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np

READ_ALL = """
import resource, sys
import cgrt, h5py, ijson
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + (256 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120,) * 2)
import cgrt.formats
cgrt.formats.MOST_UNPACKED_BYTES = 1 << 20
for path in sys.argv[1:]:
    try:
        print("read", cgrt.read_vectors(path).shape)
    except cgrt.FormatError as error:
        print(type(error.__cause__).__name__, ascii(str(error)))
"""


def outcomes(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    words = [sys.executable, "-W", "error", "-c", READ_ALL, *files]
    return subprocess.check_output(words, cwd=folder, text=True).splitlines()


def npy(shape):
    file = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


def test_files_past_the_limits_are_refused(tmp_path):
    padded, unwritten = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(padded, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy((2, 2)) + bytes(8 << 20))
    with h5py.File(unwritten, "w") as file:
        file.create_dataset("x", (10**12, 4), "f4", chunks=(8, 4))[0] = 1
    cases = {
        "digits.json": (b"[[" + b"1" * 4301 + b"]]", "4000 digits"),
        "split.json": (b" " * 63000 + b"[[" + b"1" * 4301 + b"]]", "4000 digits"),
        "exponent.json": (b"[[1e" + b"9" * 30 + b"]]", "damaged"),
        "lists.json": (b"[" * 100_000, "64 deep"),
        "objects.json": (b'{"a":' * 100_000, "64 deep"),
        "cell.csv": (b'a,"' + b"1" * 100_000 + b'x"', "no numbers"),
        "long-list.csv": (b'a,"[' + b"1," * 2**20 + b'1]"', "1 to 1048576"),
        "many-rows.bin": (b"1000000000000 1000\n\0\0", "truncated"),
        "empty-rows.npy": (npy((10**15, 0)), "0 values"),
        "empty-rows.bin": (b"1000000000000000 0\n\0\0\0\0", "0 values"),
        "padded.npz": (padded.getvalue(), "8388608 bytes"),
        "unwritten.h5": (unwritten.getvalue(), "never written"),
        "bomb.gz": (gzip.compress(bytes(8 << 20)), "unpacks to more"),
        "twice.gz": (gzip.compress(gzip.compress(b"1,2")), "twice"),
    }
    found = outcomes(tmp_path, {name: content for name, (content, _) in cases.items()})
    for line, (_, cause) in zip(found, cases.values(), strict=True):
        assert cause in line


def test_mutated_files_are_read_or_refused(tmp_path):
    rows = (np.arange(12, dtype="<f4").reshape(4, 3) - 5.5) / 4
    lists = rows.tolist()
    seeds = [
        ("csv", "id,text,v\n" + "".join(f'{i},a,"{row}"\n' for i, row in enumerate(lists))),
        ("csv", "sep=;\n# note\nx0;x1\n0,5;1,5\n2,5;-3e2\n"),
        ("txt", "4 3\n" + "".join(f"a {x} {y} {z}\n" for x, y, z in lists)),
        ("json", json.dumps({"data": [{"id": 1, "v": row, "m": {"a": []}} for row in lists]})),
        ("json", json.dumps({i: {"v": str(row)} for i, row in enumerate(lists)})),
        ("jsonl", "".join(json.dumps({"v": row, "s": {"0": 0.5}}) + "\n" for row in lists)),
        ("json", json.dumps({f"w{i}": lists[i % 4] for i in range(18)})),
        ("tsv", "title\n\t\t\n\t0\t1\n" + "".join(f"{i}\t{i}.5\t-2\n" for i in range(9))),
        ("fvecs", b"".join(struct.pack("<i", 3) + row.tobytes() for row in rows)),
        ("bin", struct.pack("<2I", 4, 3) + rows.tobytes()),
        ("bin", b"4 3\n" + b"".join(b"a " + row.tobytes() for row in rows)),
    ]
    pieces = [bytes([byte]) for byte in b'\0\xff\n\r\t ,;"#[]{}:.-09e'] + [b"", b"9" * 30, b"null"]
    chance = random.Random(1)
    files = {}
    for number in range(200 if os.environ.get("CGRT_TEST_QUICK") else 2000):
        suffix, seed = chance.choice(seeds)
        content = bytearray(seed.encode() if isinstance(seed, str) else seed)
        for _ in range(chance.randint(1, 4)):
            at = chance.randint(0, len(content))
            content[at : at + chance.choice([0, 1, 1, 9])] = chance.choice(pieces)
        files[f"{number}.{suffix}"] = content
    found = outcomes(tmp_path, files)
    assert len(found) == len(files)
    # Any other cause, such as an IndexError, is a slip in a reader.
    expected = "read", "NoneType", "IncompleteJSONError", "JSONError", "Unicode", "InvalidOperation"
    assert [line for line in found if not line.startswith(expected)] == []
