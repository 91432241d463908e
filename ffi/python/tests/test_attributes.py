"""Typed attributes and nested conditions, against Python's own exact arithmetic."""

import copy
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import cgrt
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import RELATIONS, assert_hits, best, cosines

COUNT, QUERIES = 300, 3
STORED = {
    "uint64": [0, 1, 2, 7, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1],
    "int64": [-(2**63), 1 - 2**63, -(2**53) - 1, -7, -1, 0, 1, 2, 2**53 + 1, 2**63 - 1],
    "float64": [-math.inf, -1.5, -5e-324, 0.0, 0.1, 1.0, 2.0**53, 2.0**64, 1.7e308, math.inf],
}
BOUNDS = [*sum(STORED.values(), []), -0.0, 1.5, -0.5, 2**64, -(2**63) - 1, 10**400, -(10**400)]
BOUNDS += [Fraction(1, 10), Decimal("0.1"), Decimal(7), True, 2.0**63]
TESTS = {
    **RELATIONS,
    "in": lambda value, listed: value in listed,
    "not in": lambda value, listed: value not in listed,
}


@pytest.fixture
def table(device, rng):
    it = SimpleNamespace(ids=np.arange(COUNT), rows=rng.normal(size=(COUNT, 8)))
    it.queries = rng.normal(size=(QUERIES, 8))
    it.scores = cosines(it.queries, it.rows)
    it.columns = {
        name: [values[i] for i in rng.integers(0, len(values), COUNT)]
        for name, values in STORED.items()
    }
    it.index = cgrt.Index(8, attributes={name: name for name in STORED}, device=device)
    it.index.add(it.ids, it.rows, it.columns)
    return it


def draw(chance, columns, has_own, depth=0):
    """A condition, and the rows that it passes for each query."""
    word = chance.choice([*TESTS, *(["and", "or", "not"] * 2 if depth < 2 else [])])
    if word == "not":
        condition, passes = draw(chance, columns, has_own, depth + 1)
        return (word, condition), ~passes
    if word in ("and", "or"):
        inner = [draw(chance, columns, has_own, depth + 1) for _ in range(chance.randrange(3))]
        masks = np.array([mask for _, mask in inner], bool).reshape(-1, QUERIES, COUNT)
        return (word, [each for each, _ in inner]), masks.all(0) if word == "and" else masks.any(0)
    name, is_own = chance.choice(list(columns)), has_own and chance.random() < 0.6
    pool = chance.choice([BOUNDS, STORED[name]])
    values = [
        chance.sample(pool, chance.randrange(4)) if "in" in word else chance.choice(pool)
        for _ in range(QUERIES if is_own else 1)
    ]
    passes = [[TESTS[word](each, value) for each in columns[name]] for value in values]
    return (name, word, values if is_own else values[0]), np.broadcast_to(passes, (QUERIES, COUNT))


def test_conditions_are_exact_for_any_number(table):
    chance = random.Random(1)
    for _ in range(400):
        condition, passes = draw(chance, table.columns, False)
        assert_array_equal(table.index.ids([condition]), table.ids[passes[0]], str(condition))
        assert table.index.count(where=[condition]) == passes[0].sum()


def test_each_query_has_its_own_conditions(table):
    chance = random.Random(2)
    for _ in range(400):
        (first, one), (second, other) = (draw(chance, table.columns, True) for _ in range(2))
        found = table.index.search(table.queries, COUNT, where=[first, second])
        assert_hits(found, best(table.scores, table.ids, COUNT, one & other))


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("dtype", ["u8", "i8", ">i8", "i1", "f4", "f8", "g", "?"])
def test_bounds_may_be_arrays_of_any_type(name, dtype, table):
    numbers = {"u": [0, 2**53 + 1, 2**63], "i": [-7, 0, 2], "f": [-0.5, 0.1, 2.0**53]}
    own = np.array(numbers.get(np.dtype(dtype).kind, [1, 0, 1]), dtype)
    exact = [Fraction(*each.as_integer_ratio()) if dtype == "g" else each for each in own.tolist()]
    for word, given in ("==", own), ("<", own), ("<=", list(own)), ("in", own[:, None]):
        test = TESTS["==" if word == "in" else word]
        passes = [[test(each, value) for each in table.columns[name]] for value in exact]
        for value in given, list(given):
            found = table.index.search(table.queries, COUNT, where=[(name, word, value)])
            assert_hits(found, best(table.scores, table.ids, COUNT, np.array(passes)))


def test_a_condition_that_can_change_is_read_each_time(table):
    value, listed = np.array(1), {"a": 1}
    values = listed.values()
    for number in 1, 2:
        value[...] = listed["a"] = number
        want = table.columns["int64"].count(number)
        assert table.index.count([("int64", "==", value)]) == want
        assert table.index.count([("int64", "in", values)]) == want
    assert sum(table.index.count([("int64", "==", i)]) for i in range(-1500, 1500)) == sum(
        abs(each) < 1500 for each in table.columns["int64"]
    )


def test_a_condition_that_holds_itself_is_refused(table):
    condition = ["not", None]
    condition[1] = condition
    with pytest.raises(cgrt.ArgumentError, match="too deeply"):
        table.index.count([condition])


def test_values_and_types_come_back(table):
    index = table.index
    for again in index, index.snapshot(), pickle.loads(pickle.dumps(index)), copy.copy(index):
        assert again.attribute_types == {name: name for name in STORED}
        for name, column in table.columns.items():
            got = again.get_attribute(table.ids, name)
            assert (got.dtype, got.tolist()) == (name, column)


@pytest.mark.parametrize(
    "name, value",
    [
        ("uint64", -1),
        ("uint64", np.array([-1])),
        ("int64", 2**63),
        ("int64", np.array([2**63], "u8")),
        ("int64", 0.5),
        ("float64", 2**53 + 1),
        ("float64", [2**53 + 1]),
        ("float64", np.array([2**63 - 1])),
        ("float64", 10**400),
        ("float64", Decimal("0.1")),
        ("float64", math.nan),
        ("float64", [None]),
        ("float64", "1"),
    ],
)
def test_a_value_that_would_change_is_refused(name, value, table):
    with pytest.raises(cgrt.ArgumentError, match=name):
        table.index.set_attributes([0], {name: value})
    assert table.index.get_attribute(0, name) == table.columns[name][0]


def test_rows_are_removed_by_a_filter(table):
    index, is_negative = table.index, np.array(table.columns["int64"]) < 0
    for arguments in {}, {"ids": [1], "where": []}, {"where": [("int64", "<", [0, 1])]}:
        with pytest.raises(cgrt.ArgumentError):
            index.remove(**arguments)
    assert index.remove(where=[("int64", "<", -0.5)], mark=3) == is_negative.sum()
    assert_array_equal(index.ids(), table.ids[~is_negative])
    assert_array_equal(index.ids(among=range(9), exclude=[0]), table.ids[1:9][~is_negative[1:9]])
    assert (index.mark, index.count()) == (3, len(index))


@pytest.mark.parametrize("name", STORED)
def test_groups_give_their_best_rows(name, table):
    groups, allowed = np.array(table.columns[name], name), table.ids % 3 > 0
    scores = np.where(allowed, table.scores, -2)
    is_best = scores == np.where(groups == groups[:, None], scores[:, None], -2).max(2)
    for k in 4, 20:
        found = table.index.search(table.queries, k, group_by=name, among=table.ids[allowed])
        assert_hits(found, best(scores, table.ids, k, is_best))
    _, ids = table.index.search_by_id(0, 10, group_by=name, exclude_self=False)
    assert ids[0] == 0 and len(set(groups[ids])) == 10


def test_threads_add_attributes(table):
    index, before = table.index, table.index.snapshot()

    def add(number):
        index.add_attribute(f"a{number}", "int64")
        index.set_attributes([number], {f"a{number}": -1})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(16)))
    assert (len(index.attributes), len(before.attributes)) == (19, 3)
    assert [index.ids([(f"a{i}", "<", 0)]).tolist() for i in range(16)] == [[i] for i in range(16)]
    for arguments, cause in (("a1",), "a1"), (("b", "int8"), "int8"), ((5,), "str"):
        with pytest.raises(cgrt.ArgumentError, match=cause):
            index.add_attribute(*arguments)
