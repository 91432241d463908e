"""The sections of an index file, as its documentation has them."""

import struct
import zlib

import numpy as np


def section(tag, number, body):
    content = tag + struct.pack("<IQ", number, len(body)) + body
    return content + struct.pack("<I", zlib.crc32(content))


def sectioned_file(count, sections, version=2):
    body = b"".join(sections)
    header = b"CGRTINDX" + struct.pack("<2I2QI", version, 0, 40 + len(body), count, 0)
    return header + struct.pack("<I", zlib.crc32(header)) + body


def plain_sections(ids, rows, metric=0):
    return [
        section(b"SPAC", 0, struct.pack("<4I", rows.shape[1], metric, rows.dtype == "<f2", 0)),
        section(b"MARK", 0, bytes(8)),
        section(b"KEYS", 0, np.array(ids, "<u8").tobytes()),
        section(b"VECS", 0, rows.tobytes()),
    ]
