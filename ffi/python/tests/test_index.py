"""Writing rows, reading them back, and an index's files."""

import copy
import pickle
from decimal import Decimal
from fractions import Fraction

import cgrt
import numpy as np
import pytest
from numpy.testing import assert_array_equal

BIG = 2**64 - 2


@pytest.fixture
def index(device):
    made = cgrt.Index(dim=2, metric="dot", attributes=["time"], device=device)
    made.add([BIG, 7, 3], [[1, 2], [3, 4], [5, 6]], attributes={"time": [BIG, 1, 2]}, mark=9)
    return made


def contents(index):
    ids = index.ids()
    times = index.get_attribute(ids, "time").tolist()
    return dict(zip(ids.tolist(), zip(index.get(ids).tolist(), times, strict=True), strict=True))


def test_writes(index):
    assert contents(index) == {3: ([5, 6], 2), 7: ([3, 4], 1), BIG: ([1, 2], BIG)}
    assert (len(index), index.mark, index.dim, index.attributes) == (3, 9, 2, ("time",))
    assert 7 in index and 8 not in index and -1 not in index and "7" not in index
    index.upsert([7, 8], np.eye(2), {"time": 5})
    index.replace(3, [9, 9])
    index.set_attributes([8], {"time": [6]})
    assert index.remove([BIG, 99], missing_ok=True, mark=10) == 1
    index.add([], [])
    index.optimize()
    assert contents(index) == {3: ([9, 9], 2), 7: ([1, 0], 5), 8: ([0, 1], 6)}
    assert index.mark == 10 and index.ids().tolist() == [3, 7, 8]
    assert index.get(3).shape == (2,) and index.get([[3, 7]]).shape == (1, 2, 2)
    assert index.stats()["device_bytes"] + index.stats()["host_bytes"] > 0


def test_stats_show_each_spaces_basis(device):
    count, rng = 15_000, np.random.default_rng(0)
    noise = rng.standard_normal((count, 256), np.float32)
    vectors = {
        "round": noise[:, :32],
        "tapering": noise * np.geomspace(1, 0.05, 256, dtype=np.float32),
        "clustered": noise[np.arange(count) % 9, :40] + 0.1 * noise[:, 40:80],
    }
    spaces = {name: cgrt.Space(rows.shape[1], storage="float16") for name, rows in vectors.items()}
    index = cgrt.Index(spaces=spaces, rows="host", device=device)
    index.add(np.arange(count), vectors)
    index.optimize()
    masks = [index.stats()[f"spaces_{x}"] for x in ("with_axes", "with_centres", "in_training")]
    assert masks == [0b010, 0b100, 0]


@pytest.mark.parametrize(
    "write, kind",
    [
        (lambda index: index.add([1, 7], np.eye(2)), ValueError),
        (lambda index: index.add([1, 1], np.eye(2)), ValueError),
        (lambda index: index.add([1, cgrt.NO_ID], np.eye(2)), ValueError),
        (lambda index: index.add([1, -1], np.eye(2)), ValueError),
        (lambda index: index.add(np.array([1.0, 2.0]), np.eye(2)), TypeError),
        (lambda index: index.add([1], np.eye(2)), ValueError),
        (lambda index: index.add([1, 2], [[1, 1], [1, np.nan]], mark=1), ValueError),
        (lambda index: index.add([1, 2], np.eye(2), {"time": [1]}), ValueError),
        (lambda index: index.add([1, 2], np.eye(2), {"colour": 1}), ValueError),
        (lambda index: index.replace([7, 8], np.eye(2)), KeyError),
        (lambda index: index.set_attributes([8], {"time": 1}), KeyError),
        (lambda index: index.remove([7, 8]), KeyError),
        (lambda index: index.get([8]), KeyError),
        (lambda index: index.get_attribute([8], "time"), KeyError),
    ],
)
def test_a_failed_call_changes_nothing(write, kind, index):
    before = contents(index)
    with pytest.raises(kind) as raised:
        write(index)
    assert isinstance(raised.value, cgrt.Error)
    assert contents(index) == before and index.mark == 9


def test_merge(index):
    other = cgrt.Index(2, "dot", attributes=["time"], device=index.device)
    other.add([7, 8], np.eye(2))
    with pytest.raises(ValueError):
        index.merge(other)
    index.merge(other, upsert=True)
    assert len(index) == 4 and contents(index)[7] == ([1, 0], 0)


def test_copies_hold_the_same(index, tmp_path):
    index.save(tmp_path / "x.index")
    assert index.to_bytes() == (tmp_path / "x.index").read_bytes()
    for other in [
        cgrt.Index.load(tmp_path / "x.index", rows="host", device=index.device),
        cgrt.Index.from_bytes(index.to_bytes(), device="cpu"),
        pickle.loads(pickle.dumps(index)),
        copy.deepcopy(index),
    ]:
        assert contents(other) == contents(index) and other.mark == 9
        assert other.search([1, 0], 1)[1] == [3]


def test_bad_files(index, tmp_path):
    with pytest.raises(FileNotFoundError, match="none.index"):
        cgrt.Index.load(tmp_path / "none.index")
    with pytest.raises(cgrt.FileError):
        index.save(tmp_path / "none/x.index")
    whole = index.to_bytes()
    for damaged in whole[:-3], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], b"":
        with pytest.raises(cgrt.FileError):
            cgrt.Index.from_bytes(damaged)


def test_the_command_searches_a_space_of_a_saved_index(command, tmp_path):
    memory = cgrt.Index(spaces={'a "b"': cgrt.Space(2), "é": cgrt.Space(3, "l2")})
    memory.add([5, 6], {'a "b"': np.eye(2), "é": np.eye(3)[1:]})
    memory.save(tmp_path / "x.index")
    assert_array_equal(memory.get([6])["é"], [[0, 0, 1]])
    np.save(tmp_path / "q.npy", [0, 0, 2])
    assert b"--space" in command("search", "x.index", "q.npy").stderr
    found = command("search", "x.index", "q.npy", "--space", "é", "-k1").stdout
    assert found.splitlines()[1] == b"0\t0\t6\t1"


def test_a_mask_is_not_taken_for_ids():
    index = cgrt.Index(1, attributes=["deleted"], device="cpu")
    index.add([0, 1, 2], [[1], [2], [3]], {"deleted": np.array([True, False, True])})
    for mask in [False, True, True], np.arange(3) > 0:
        for use in index.remove, index.get, cgrt.IdSet, lambda ids: index.search([1], among=ids):
            with pytest.raises(cgrt.ArgumentError, match="True or False"):
                use(mask)
    assert index.get_attribute(index.ids(), "deleted").tolist() == [1, 0, 1]


@pytest.mark.parametrize("ids", [range(9, 0, -4), range(2**63 - 1, 2**64 - 1, 2**62), range(5, 6)])
def test_ranges_and_exact_numbers(ids):
    index = cgrt.Index(2, device="cpu")
    index.add(ids, [[Decimal(i), Fraction(1, 2)] for i in range(len(ids))])
    assert index.get(list(ids)).tolist() == [[i, 0.5] for i in range(len(ids))]
    with pytest.raises(MemoryError):
        index.remove(range(2**58))
