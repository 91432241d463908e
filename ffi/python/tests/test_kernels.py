"""The kernels against NumPy in float64, on arrays of every layout."""

import cgrt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import cosines, softmax


def unaligned(rows):
    return np.frombuffer(b"x" + rows.astype("f4").tobytes(), "f4", offset=1).reshape(rows.shape)


def as_objects(rows):
    column = np.empty(len(rows), object)
    column[:] = list(rows)
    return column


class OnlyDLPack:
    def __init__(self, rows):
        self.rows = rows

    def __dlpack__(self, **options):
        return self.rows.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.rows.__dlpack_device__()


LAYOUTS = {
    "list": lambda rows: rows.tolist(),
    "int8": lambda rows: rows.astype("i1"),
    "float16": lambda rows: rows.astype("f2"),
    "long double": lambda rows: rows.astype(np.longdouble),
    "big-endian": lambda rows: rows.astype(">f4"),
    "Fortran": lambda rows: np.asfortranarray(rows, "f4"),
    "padded": lambda rows: np.hstack([rows, rows], dtype="f4")[:, : rows.shape[1]],
    "every other": lambda rows: np.repeat(rows.astype("f4"), 2, 1)[:, ::2],
    "backwards": lambda rows: rows[::-1].astype("f4")[::-1],
    "unaligned": unaligned,
    "objects": as_objects,
    "DLPack": OnlyDLPack,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_similarity_takes_any_layout(layout, device, rng):
    queries, corpus = rng.integers(-9, 9, (5, 7)), rng.integers(-9, 9, (11, 7))
    scores = cgrt.similarity(LAYOUTS[layout](queries), LAYOUTS[layout](corpus), device=device)
    assert scores.dtype == np.float32
    assert_allclose(scores, cosines(queries, corpus), 0, 1e-5)


def test_shapes_follow_the_queries(device, rng):
    queries, corpus = rng.normal(size=(5000, 9)), rng.normal(size=(13, 9))
    assert_allclose(
        cgrt.similarity(queries, corpus, device=device), cosines(queries, corpus), 0, 1e-5
    )
    assert cgrt.similarity(queries[0], corpus, device=device).shape == (13,)
    assert cgrt.similarity(queries[:0], corpus, device=device).shape == (0, 13)
    assert cgrt.similarity(queries[:2], corpus[:0], device=device).shape == (2, 0)
    repeated = np.broadcast_to(queries[0].astype("f4"), (3, 9))
    assert_allclose(
        cgrt.similarity(repeated, corpus, device=device), cosines(repeated, corpus), 0, 1e-5
    )


def test_hopfield(device, rng):
    queries, patterns = rng.normal(0, 0.3, (300, 16)), rng.normal(0, 0.3, (40, 16))
    once = softmax(8 * queries @ patterns.T, 1) @ patterns
    assert_allclose(cgrt.hopfield(queries, patterns, beta=8, device=device), once, 0, 1e-5)
    states, weights = cgrt.hopfield(queries, patterns, 8, steps=2, attention=True, device=device)
    assert_allclose(weights, softmax(8 * once @ patterns.T, 1), 0, 1e-5)
    assert_allclose(states, softmax(8 * once @ patterns.T, 1) @ patterns, 0, 1e-5)


def test_fuse(device, rng):
    inputs, gates, weights = (rng.normal(0, 0.3, shape) for shape in [(300, 30), (3, 9), (30, 9)])
    want = inputs @ (np.repeat(softmax(gates, 0), [16, 4, 10], 0) * weights)
    assert_allclose(cgrt.fuse(inputs, gates, weights, [16, 4, 10], device=device), want, 0, 1e-5)


def test_a_handle_keeps_its_own_copy(device, rng):
    queries, rows, gates = (
        rng.normal(0, 0.3, size).astype("f4") for size in [(5, 8), (8, 8), (2, 8)]
    )
    given = rows.copy()
    similarity, hopfield = (
        cgrt.Similarity(given, device=device),
        cgrt.Hopfield(given, device=device),
    )
    fusion = cgrt.Fusion(gates, given, [3, 5], device=device)
    given[:] = np.nan
    weights = softmax(8 * queries.astype(float) @ rows.T, 1)
    assert_allclose(similarity(queries), cosines(queries, rows), 0, 1e-5)
    assert_allclose(hopfield(queries, beta=8), weights @ rows, 0, 1e-5)
    assert_allclose(hopfield(queries[2], 8, attention=True)[1], weights[2], 0, 1e-5)
    folded = np.repeat(softmax(gates.astype(float), 0), [3, 5], 0) * rows
    assert_allclose(fusion(queries), queries @ folded, 0, 1e-5)
    for handle in similarity, hopfield, fusion:
        with pytest.raises(cgrt.ArgumentError, match="7 columns"):
            handle(queries[:, 1:])


def test_a_call_owes_nothing_to_the_last_of_its_shape(device, rng):
    beta = np.array(1.0)
    for turn in range(4):
        queries, rows = (rng.normal(0, 0.3, (n, 6)).astype("f4") for n in (3 + turn // 3, 6))
        beta[()] = turn - 1
        want = softmax(beta * (queries.astype(float) @ rows.T), 1) @ rows
        for given in beta, float(beta):
            assert_allclose(cgrt.hopfield(queries, rows, given, device=device), want, 0, 1e-5)
        gates, dims = rows[:2], [1 + turn, 5 - turn]
        folded = np.repeat(softmax(gates.astype(float), 0), dims, 0) * rows
        fused = cgrt.fuse(queries, gates, rows, dims, device=device)
        assert_allclose(fused, queries @ folded, 0, 1e-5)
    cgrt.hopfield(queries, rows, steps=1, device=device)
    with pytest.raises(cgrt.ArgumentError, match="steps"):
        cgrt.hopfield(queries, rows, steps=True, device=device)


def test_a_batch_in_slices(device, rng, monkeypatch):
    monkeypatch.setattr("cgrt._kernel_calls.CPU_SLICE_COST", 1)
    monkeypatch.setattr("cgrt._kernel_calls.GPU_SLICE_COST", 1)
    queries, patterns = rng.normal(0, 0.3, (70, 9)).astype("f4")[:, :5], rng.normal(0, 0.3, (7, 5))
    states, weights = cgrt.hopfield(queries, patterns, attention=True, device=device)
    assert_allclose(weights, softmax(queries @ patterns.T, 1), 0, 1e-5)
    assert_allclose(states, softmax(queries @ patterns.T, 1) @ patterns, 0, 1e-5)


ONES = np.ones((2, 3))


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: cgrt.similarity(ONES, ONES.T), "3 columns but corpus has 2"),
        (lambda: cgrt.similarity([[1], [1, 2]], ONES), "queries cannot be read"),
        (lambda: cgrt.similarity(ONES * 1j, ONES), "complex"),
        (lambda: cgrt.similarity(ONES * 1e300, ONES), "too large"),
        (lambda: cgrt.similarity(ONES[None], ONES), "3 dimensions"),
        (lambda: cgrt.similarity(None, ONES), "NoneType"),
        (lambda: cgrt.similarity(ONES, ONES, device="tpu"), "'tpu'"),
        (lambda: cgrt.hopfield(ONES, ONES, float("nan")), "beta"),
        (lambda: cgrt.hopfield(ONES, ONES, steps=0), "steps is 0"),
        (lambda: cgrt.hopfield(ONES, ONES[:0]), "pattern"),
        (lambda: cgrt.fuse(ONES, ONES, ONES, [1, 2]), "weights has 2 rows"),
        (lambda: cgrt.fuse(ONES, ONES, ONES.T @ ONES, [3]), "gates has 2 rows"),
    ],
)
def test_a_bad_argument_is_a_value_error(call, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        call()
    assert isinstance(raised.value, cgrt.Error)
