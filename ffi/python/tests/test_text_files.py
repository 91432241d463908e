"""Tables as people save them give the same rows, or a message that says what is in doubt."""

import itertools

import cgrt
import numpy as np
import pytest

ROWS = (np.random.default_rng(5).integers(-999, 999, (12, 5)) / 100 + 0.0025).astype(np.float32)
CELLS = [[f"{value:.4f}" for value in row] for row in ROWS]
WORDS = [",", ".", '"', "the", "#", "7", "nan", "null", "é", "a", "b", "c"]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "rows.txt").write_bytes(text.encode())
        return cgrt.read_vectors(tmp_path / "rows.txt", **options)

    return read


def joined(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


def led_by(labels, rows=CELLS):
    return [[label, *row] for label, row in zip(labels, rows, strict=True)]


TABLES = {
    "plain": CELLS,
    "header": [list("abcde"), *CELLS],
    "numbers for a header": [range(5), *CELLS],
    "row numbers": led_by(range(12)),
    "row numbers under numbers": [["", *range(5)], *led_by(range(12))],
    "row names with no heading": [list("abcde"), *led_by("abcdefghijkl")],
    "words": led_by("abcdefghijkl"),
    "ids": [["doc_id", *"abcde"], *led_by(range(90, 0, -8))],
    "numbered names": [["year", *(f"x{i}" for i in range(5))], *led_by([2020] * 12)],
    "a class at the end": [[*"abcde", "label"], *([*row, 3] for row in CELLS)],
    "names out of order": [["x4", "x3", "x2", "x1", "x0"], *(row[::-1] for row in CELLS)],
    "row numbers as fractions": led_by(f"{i}.0" for i in range(12)),
    "a title": [["Embeddings 2024"], [], list("abcde"), *CELLS],
    "a title and empty cells": [["Embeddings", *[""] * 4], [""] * 5, *CELLS],
    "a title above words": [["Word vectors"], *led_by("abcdefghijkl")],
    "units": [list("abcde"), ["m", "m", "(kg)", "-", "s"], *CELLS],
    "dashes under ids": [["id", *"abcde"], ["-"] * 6, *led_by(range(90, 0, -8))],
    "empty cells among ids": [*led_by(range(12))[:5], [""] * 6, *led_by(range(12))[5:]],
    "a comment": [["# made by run 3"], *CELLS],
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_reads_the_same_however_it_is_saved(name, read):
    for separator, mark, end in itertools.product(
        [",", ";", "\t", " ", ", "], ".,", ["\n", "\r\n\r\n"]
    ):
        is_unreadable = mark in separator or (separator == " " and "under" in name)
        if not is_unreadable:
            text = joined(TABLES[name], separator, end).replace(".", mark)
            for start in "", "\ufeff":
                np.testing.assert_array_equal(read(start + text), ROWS, text)


@pytest.mark.parametrize(
    "text",
    [
        joined(led_by(WORDS), " "),
        joined(led_by(WORDS), "\t"),
        joined(led_by([*WORDS[:-2], "\x01", "\x85"]), " "),
        joined(led_by([*WORDS[:-1], ". . ."]), " "),
        "12 5\n" + joined(led_by(range(30, 42)), " ", " \n"),
        "sep=;\n" + joined(CELLS, ";", ";\r"),
        joined([[f'"{cell.replace(".", ",")}"' for cell in row] for row in CELLS]),
        "text,vector\n" + "".join(f'"two\nlines, 1, 2","[{", ".join(row)}]"\n' for row in CELLS),
        "".join(f'7,"[{" ".join(row[:3])}\n {" ".join(row[3:])}]"\n' for row in CELLS),
        "".join(f'a,"[{" , ".join(row)}]"\n' for row in CELLS),
        "".join(f"word\t{','.join(row)}\n" for row in CELLS),
        "".join(f"1|{{{','.join(row)}}}\n" for row in CELLS),
    ],
)
def test_word_lists_and_columns_of_lists(text, read):
    np.testing.assert_array_equal(read(text), ROWS)


def test_whole_numbers_beside_fractions_are_in_doubt(read):
    text = joined(led_by([5, 3, 8] * 4))
    with pytest.raises(cgrt.FormatError, match="column 1 .* labels or data.*'2:6'.*'1:6'"):
        read(text)
    np.testing.assert_array_equal(read(text, select="2:6"), ROWS)
    np.testing.assert_array_equal(read(text, dim=5), ROWS)
    assert read(text, select="1:6")[:3, 0].tolist() == [5, 3, 8]
    assert read("4,9\n7,7\n0,2\n").tolist() == [[4, 9], [7, 7], [0, 2]]
    assert read("0.5,2.5,0.25").tolist() == [[0.5, 2.5, 0.25]]


def test_labels_among_whole_numbers_are_in_doubt(read, rng):
    pixels, classes = rng.integers(0, 256, (60, 6)), rng.integers(0, 10, 60)
    np.testing.assert_array_equal(read(joined(pixels)), pixels)
    for columns, data in (
        ([classes, pixels], "2:7"),
        ([pixels, classes], "1:6"),
        ([np.arange(60) * 3 + 70, pixels], "2:7"),
    ):
        with pytest.raises(cgrt.FormatError, match=f"labels or data.*'{data}'"):
            read(joined(np.column_stack(columns)))


@pytest.mark.parametrize(
    "text, cause",
    [
        (joined([*CELLS, CELLS[0][:4]]), "line 13 has 4 fields"),
        (joined([CELLS[0][:4], *CELLS]), "line 1 has 4 fields"),
        (joined([*CELLS, [*CELLS[0], 1]]), "line 13 has 6 fields"),
        (joined([["N/A", *CELLS[0][1:]], *CELLS]), 'line 1: "N/A"'),
        (joined([*CELLS, [1, "", 1, 1, 1]]), 'line 13: ""'),
        (joined([*CELLS, ["Total", 1, 1, 1, 1]]), 'line 13: "Total"'),
        (joined([["#DIV/0!", *CELLS[0][1:]], *CELLS]), 'line 1: "#DIV/0!"'),
        (joined(led_by([*"abcdefghijk", "Total"])), "looks like a total"),
        ('// note\n{"v": [0.5, 0.75, 0.25]}\n', "line 1 may be a title"),
        ("(0.5),0.25\n0.5,0.75\n", r'line 1: "\(0.5\)"'),
        ("0.5,x,0.25\n", "stands among the numbers"),
        ("1,234;5,678\n2,345;6,789\n", "decimals or thousands"),
        ("0,5;0,25\n1.234;0,75\n", "thousands|decimal comma"),
        ("0,9,9\n1,7,7\n2,5,5\n", "labels or data"),
        ("0,1,2,3\n9,7,7,4\n", "header or data"),
        ('a,"[0.5 ... 0.25]"\n', r'"\.\.\." is not a number'),
        ("a,[0.5,0.75,0.25]\n", "not in quotes"),
        ("13 5\n" + joined(led_by(WORDS), " "), "gives 13 rows, but 12"),
        ("only words\nhere\n", "no array or column"),
    ],
)
def test_a_doubtful_table_is_refused(text, cause, read):
    with pytest.raises(cgrt.FormatError, match=cause):
        read(text)
