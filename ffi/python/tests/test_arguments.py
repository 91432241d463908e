"""An argument is understood whole or refused, whichever library made it."""

import array
import collections
import copy
import errno
import pickle

import cgrt
import numpy as np
import pytest
from numpy.testing import assert_array_equal

BIG = 2**64 - 2


class Libraries:
    """A case that needs an absent library is skipped."""

    pa, pd, pl, torch = (
        property(lambda _, name=name: pytest.importorskip(name))
        for name in ("pyarrow", "pandas", "polars", "torch")
    )


lib = Libraries()


def objects(*items):
    column = np.empty(len(items), object)
    for i, item in enumerate(items):
        column[i] = item
    return column


@pytest.fixture
def index(device):
    made = cgrt.Index(2, "dot", attributes=["tenant"], device=device)
    made.add([0, 1, 5, BIG], [[1, 0], [0, 1], [2, 2], [3, 3]], {"tenant": [7, 8, 7, 8]})
    return made


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: lib.pa.array([False, True]), "True or False"),
        (lambda: lib.pa.chunked_array([[False], [True]]), "True or False"),
        (lambda: list(lib.pa.array([False, True])), "True or False"),
        (lambda: lib.pd.Series([False, True], dtype="boolean"), "True or False"),
        (lambda: lib.pd.Series([False, True], dtype="category"), "True or False"),
        (lambda: lib.pl.Series([False, True]), "True or False"),
        (lambda: list(lib.torch.tensor([False, True])), "True or False"),
        (lambda: [5, True], "True or False"),
        (lambda: objects(False, True), "True or False"),
        (lambda: (each for each in (False, True)), "True or False"),
        (lambda: {False, True}, "True or False"),
        (lambda: memoryview(np.array([False, True])), "True or False"),
        (lambda: True, "True or False"),
        (lambda: np.ma.array([0, 1], mask=[False, True]), r"\[1\] is missing"),
        (lambda: [0, np.ma.masked], r"\[1\] is missing"),
        (lambda: [0, None], r"\[1\] is missing"),
        (lambda: lib.pa.array([0, None]), r"\[1\] is missing"),
        (lambda: lib.pa.array([5, None]).dictionary_encode(), r"\[1\] is missing"),
        (lambda: lib.pd.Series([0, None], dtype="UInt64"), r"\[1\] is missing"),
        (lambda: lib.pl.Series([0, None]), r"\[1\] is missing"),
        (lambda: [0, 1.0], "whole numbers"),
        (lambda: lib.torch.tensor([1.0]), "whole numbers"),
        (lambda: [1 + 0j], "whole numbers"),
        (lambda: np.array([1], "M8[ns]"), "whole numbers"),
        (lambda: [np.timedelta64(1, "ns")], "whole numbers"),
        (lambda: ["1"], "whole numbers"),
        (lambda: b"\1", "whole numbers"),
        (lambda: collections.UserDict({1: 5}), "whole numbers"),
        (lambda: [1, 2**64], "0 to"),
        (lambda: np.array([1, -2]), "-2"),
        (lambda: [1, [5]], "shape"),
    ],
)
def test_what_is_not_a_list_of_ids_is_refused(make, cause, index):
    for use in (
        index.remove,
        index.get,
        index.search_by_id,
        cgrt.IdSet,
        lambda ids: index.score([1, 1], ids),
        lambda ids: index.search([1, 1], among=ids),
        lambda ids: index.search([1, 1], exclude=ids),
    ):
        with pytest.raises(cgrt.ArgumentError, match=cause):
            use(make())
    assert len(index) == 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: objects(1, BIG),
        lambda: [np.int8(1), np.uint64(BIG)],
        lambda: iter([1, BIG]),
        lambda: {1: 0, BIG: 0}.keys(),
        lambda: array.array("Q", [1, BIG]),
        lambda: np.ma.array([1, BIG], "u8"),
        lambda: np.array([BIG, 0, 1], ">u8")[::-2],
        lambda: lib.pd.Series([1, BIG], [9, 8], object),
        lambda: lib.pd.Series([1, BIG], dtype="UInt64"),
        lambda: lib.pa.array([0, 1, BIG], "uint64")[1:],
        lambda: list(lib.pa.array([1, BIG], "uint64")),
        lambda: lib.pl.Series([1, BIG], dtype=lib.pl.UInt64),
    ],
)
def test_ids_keep_every_digit(make, index):
    assert index.get(make()).tolist() == [[0, 1], [3, 3]]
    assert index.search([1, 1], 2, among=make())[1].tolist() == [BIG, 1]


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: [[1, 2], None], r"\[1\] is missing"),
        (lambda: [[1, 2], [3, None]], r"\[1\]\[1\] is missing"),
        (lambda: [[1, 2], [1, 2], [3]], r"\[2\] has the shape \(1,\)"),
        (lambda: np.ma.array(np.ones((2, 2), "f4"), mask=[[0, 0], [0, 1]]), r"\[1\]\[1\] is miss"),
        (lambda: [[1, 2], np.ma.array([3, 4], mask=[1, 0])], r"\[1\]\[0\] is missing"),
        (lambda: lib.pa.array([[1.0, 2.0], None]), r"\[1\] is missing"),
        (lambda: lib.pa.array([[1, 2], None], lib.pa.list_(lib.pa.int8(), 2)), r"\[1\].* missing"),
        (lambda: lib.pa.array([[1, 2], [3, None]]), r"\[1\]\[1\] is missing"),
        (lambda: lib.pd.Series([[1, 2], np.nan]), r"\[1\] has the shape"),
        (lambda: lib.pd.DataFrame([[1, 2], [3, None]], dtype="Int64"), r"\[1\]\[1\] is missing"),
        (lambda: lib.pl.Series([[1, 2], None], dtype=lib.pl.Array(int, 2)), r"\[1\].* missing"),
        (lambda: lib.pl.Series([[1, 2], [3, None]]), r"\[1\]\[1\] is missing"),
        (lambda: [[1, 2], objects(3, np.complex64(4j))], "complex"),
        (lambda: lib.torch.ones(2, 2, dtype=lib.torch.cfloat).conj(), "complex"),
        (lambda: lib.torch.eye(2).to_sparse(), "cannot be read"),
        (lambda: [[1, 2], ["3", "4"]], "real numbers"),
        (lambda: [[1, 2], [3, 1e39]], "too large"),
        (lambda: [[1, 2], [3, 10**39]], "too large"),
        (lambda: [[1, 2], [1e-60, 2e-60]], "too small"),
    ],
)
def test_a_bad_vector_is_refused_by_its_row(make, cause, index):
    for use in (
        index.search,
        lambda rows: index.upsert([0, 1], rows),
        lambda rows: cgrt.similarity(rows, [1, 1], device=index.device),
    ):
        with pytest.raises(cgrt.ArgumentError, match=cause):
            use(make())
    assert index.get([0, 1]).tolist() == [[1, 0], [0, 1]]


def test_the_short_row_is_named_even_if_it_is_first(index):
    with pytest.raises(cgrt.ArgumentError, match=r"vectors\[0\] has the shape \(1,\)"):
        index.add([2, 3], [[1], [1, 2]])
    index.add([2], [[1, 1e-60]])


@pytest.mark.parametrize(
    "call",
    [
        lambda index: index.remove(1, 5),
        lambda index: index.remove([9], missing_ok="no"),
        lambda index: index.search([1, 1], True),
        lambda index: index.search([1, 1], np.ma.array(2, mask=True)),
        lambda index: index.search([1, 1], threshold=np.complex64(1 + 1j)),
        lambda index: index.search([1, 1], threshold=np.array("1")),
        lambda index: index.search([1, 1], where=[("tenant", "any_bits", 7.5)]),
        lambda index: index.search([1, 1], where=[("tenant", "==", {7})]),
        lambda index: index.search([1, 1], where=[("tenant", "in", [None])]),
        lambda index: index.search_by_id([[0], [1]]),
        lambda index: index.set_attributes([0], {"tenant": np.ma.array([1], mask=True)}),
    ],
)
def test_plain_arguments_are_not_misread(call, index):
    with pytest.raises(cgrt.ArgumentError):
        call(index)
    assert len(index) == 4 and True not in index and np.uint8(1) in index


def test_padding_is_taken_in_any_type(index):
    for padded in [5, -1], np.array([5, -1], "i4"), [5, cgrt.NO_ID]:
        for ids in padded, cgrt.IdSet(padded, device=index.device):
            assert index.search([1, 1], 2, among=ids)[1].tolist() == [5, cgrt.NO_ID]
            assert index.search([2, 1], 2, exclude=ids)[1].tolist() == [BIG, 0]
    assert index.remove([5, 5, cgrt.NO_ID], missing_ok=True) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: lib.pd.DataFrame(),
        lambda: lib.pd.DataFrame(columns=["x", "y"]),
        lambda: lib.pd.Series([], dtype=object),
        lambda: lib.pa.array([], lib.pa.list_(lib.pa.float32())),
        lambda: lib.pl.Series([], dtype=lib.pl.List(float)),
        lambda: np.array([]),
    ],
)
def test_an_empty_table_holds_no_rows(make, index):
    index.add(objects(), make(), {"tenant": objects()})
    assert len(index) == 4 and index.search(make(), 3)[1].shape == (0, 3)


@pytest.mark.parametrize(
    "column",
    [
        lambda rows: lib.pa.array(rows),
        lambda rows: lib.pa.chunked_array([[None, *rows]]).slice(1),
        lambda rows: lib.pa.array(rows).to_pandas().set_axis(range(9, 9 + len(rows))),
        lambda rows: lib.pl.Series(rows),
        lambda rows: objects(*rows),
    ],
)
def test_a_column_of_token_lists(column, device):
    rows = [[[1.0, 2.0], [3.0, 4.0]], [], [[5.0, 6.0]]]
    memory = cgrt.Index(spaces={"words": cgrt.Space(2, "dot", tokens=True)}, device=device)
    memory.add(range(3), column(rows))
    assert [tokens.tolist() for tokens in memory.get(range(3))] == rows
    assert memory.score(column(rows[::2]), [2]).tolist() == [[56], [61]]
    assert memory.score(column(rows[0]), [2]).tolist() == [56]
    with pytest.raises(cgrt.ArgumentError, match=r"\[1\] is missing"):
        memory.add([7, 8], column([rows[0], None]))


class Notes(cgrt.Index):
    __slots__ = ("__owner",)

    def __init__(self, title):
        super().__init__(2, device="cpu")
        self.title, self.__owner = title, title.upper()


@pytest.mark.parametrize("clone", [lambda it: pickle.loads(pickle.dumps(it)), copy.deepcopy])
def test_pickling_keeps_everything(clone, index, tmp_path):
    notes = Notes("mine")
    notes.add([4], [[1, 2]])
    again = clone(notes)
    assert (type(again), again.title, again._Notes__owner) == (Notes, "mine", "MINE")
    assert again.remove(4) == 1 and len(notes) == 1

    ids = np.array([1, 5], "u8")
    chosen = cgrt.IdSet(ids, device=index.device)
    ids[:] = 0
    assert index.search([1, 1], 2, among=clone(chosen))[1].tolist() == [5, 1]

    graph = index.knn_graph(1)
    assert_array_equal(clone(graph).row_ids, graph.row_ids)
    assert_array_equal(clone(graph)[1], graph[1])

    with pytest.raises(cgrt.MissingFileError) as raised:
        cgrt.Index.load(tmp_path / "none")
    error = clone(raised.value)
    assert (error.errno, error.code) == (errno.ENOENT, raised.value.code)
    assert str(error) == str(raised.value)
