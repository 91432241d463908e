"""PyTorch and CuPy arrays: read where they are, in their stream's order, and answered in kind."""

import importlib
import subprocess
import sys

import cgrt
import numpy as np
import pytest
from conftest import without_gpu
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_hits, best, cosines, max_sim, softmax

ROWS = np.random.default_rng(8).integers(-99, 99, (500, 24)).astype("f4") / 64
IDS = np.arange(500)
WANT = best(cosines(ROWS[:40], ROWS), IDS, 5)


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        without_gpu(f"{name} is not installed")


@pytest.fixture(params=["torch", "cupy"])
def to_gpu(request, gpu):
    library = module(request.param)
    return library.asarray if request.param == "cupy" else lambda x: library.as_tensor(x).cuda()


def host(array):
    return array.get() if hasattr(array, "get") else array.cpu().numpy()


def test_an_index_answers_in_kind(to_gpu, device):
    index, rows = cgrt.Index(24, device=device), to_gpu(ROWS)
    index.add(to_gpu(IDS), rows)
    assert_array_equal(index.get(IDS), ROWS)
    padded, transposed = to_gpu(np.hstack([ROWS, ROWS]))[:40, 24:], to_gpu(ROWS.T.copy()).T[:40]
    for queries in rows[:40], to_gpu(ROWS[:40].astype("f2")), padded, transposed:
        found = index.search(queries, 5)
        assert all(type(part) is type(rows) and part.device == rows.device for part in found)
        assert_hits([host(part) for part in found], WANT)
    assert host(index.search(rows[3], 1, among=found[1][3])[1]).tolist() == [3]
    assert host(index.range_search(rows[:2], 0.99)[2]).tolist() == [0, 1]
    assert_allclose(host(index.score(rows[:2], [4, 5])), cosines(ROWS[:2], ROWS[4:6]), 0, 1e-6)
    own = index.score(rows[:2], np.array([[0, -1], [-1, 1]]))
    assert_allclose(host(own), [[1, -np.inf], [-np.inf, 1]], 0, 1e-6)
    with pytest.raises(cgrt.ArgumentError, match="complex"):
        index.search(rows * 1j)


def test_any_cupy_layout(gpu):
    cupy = module("cupy")
    index = cgrt.Index(24)
    index.add(cupy.asarray(IDS[::-1])[::-1], cupy.asarray(ROWS[::-1])[::-1])
    assert_array_equal(index.get(IDS), ROWS)
    mirrored = cupy.asarray(ROWS[:40, ::-1])[:, ::-1]
    assert_hits([host(part) for part in index.search(mirrored, 5)], WANT)
    repeated = cupy.broadcast_to(cupy.asarray(ROWS[3]), (2, 24))
    assert host(index.search(repeated, 1)[1]).tolist() == [[3], [3]]
    with pytest.raises(cgrt.ArgumentError, match="cannot be read"):
        index.search(OnlyDLPack(cupy.asarray(ROWS)[::-1]))
    with pytest.raises(cgrt.ArgumentError, match="True or False"):
        index.remove(cupy.arange(2) > 0)


def test_signed_results_go_back_in(gpu):
    torch = module("torch")
    index, rows = cgrt.Index(24), torch.nn.Parameter(torch.as_tensor(ROWS).cuda())
    index.add(IDS, rows)
    ids = index.search(rows[3], 5, threshold=0.99)[1].long()
    assert ids.tolist() == [3, -1, -1, -1, -1]
    assert index.search(rows[3], 5, among=ids)[1].long().tolist() == ids.tolist()
    with pytest.raises(cgrt.ArgumentError, match="dense"):
        index.search(rows.detach().to_sparse())


def test_handles_and_one_shot_search(to_gpu):
    rows = to_gpu(ROWS)
    assert_hits([host(part) for part in cgrt.knn(rows[:40], rows, 5)], WANT)
    assert_allclose(host(cgrt.Similarity(rows)(rows[3])), cosines(ROWS[3:4], ROWS)[0], 0, 1e-5)
    want = softmax(0.1 * ROWS[:9].astype(float) @ ROWS.T, 1) @ ROWS
    assert_allclose(host(cgrt.Hopfield(ROWS)(rows[:9], 0.1)), want, 0, 1e-5)
    fusion = cgrt.Fusion(np.zeros((1, 24)), rows[:24], [24])
    assert_allclose(host(fusion(rows)), ROWS @ ROWS[:24], 0, 2e-4)
    assert_allclose(host(fusion(rows[5])), ROWS[5] @ ROWS[:24], 0, 2e-4)
    with pytest.raises(cgrt.ArgumentError, match="23 columns"):
        fusion(to_gpu(ROWS[:, :23].copy()))


def test_each_call_of_a_handle_has_a_result_of_its_own(to_gpu):
    rows, similarity = to_gpu(ROWS), cgrt.Similarity(ROWS)
    parts = [slice(first, first + 3 + first // 5) for first in range(9)]
    results = [similarity(rows[part]) for part in parts]
    for part, result in zip(parts, results, strict=True):
        assert_allclose(host(result), cosines(ROWS[part], ROWS), 0, 1e-5)


def test_a_result_owes_nothing_to_earlier_inference_mode(gpu):
    torch = module("torch")
    rows, similarity = torch.as_tensor(ROWS).cuda(), cgrt.Similarity(ROWS)
    with torch.inference_mode():
        assert all(similarity(rows[:2]).is_inference() for _ in range(4))
    assert not similarity(rows[:2]).is_inference()


def test_kernels_and_tokens(to_gpu):
    rows = to_gpu(ROWS)
    assert_allclose(host(cgrt.similarity(rows[:9], ROWS)), cosines(ROWS[:9], ROWS), 0, 1e-5)
    want = softmax(0.1 * ROWS[:9].astype(float) @ ROWS.T, 1) @ ROWS
    assert_allclose(host(cgrt.hopfield(rows[:9], rows, 0.1)), want, 0, 1e-5)
    fused = cgrt.fuse(rows, np.zeros((1, 24)), rows[:24], [24])
    assert_allclose(host(fused), ROWS @ ROWS[:24], 0, 2e-4)
    memory = cgrt.Index(spaces={"words": cgrt.Space(24, tokens=True)})
    memory.add(range(10), [rows[i * i : i * i + i + 1] for i in range(10)])
    want = max_sim([ROWS[:3]], [ROWS[i * i : i * i + i + 1] for i in range(10)])
    assert_allclose(host(memory.score([rows[:3]], range(10))), want, 0, 1e-4)


def test_a_search_joins_the_current_stream_without_a_copy(gpu):
    torch = module("torch")
    index, source = cgrt.Index(24), torch.as_tensor(ROWS[:40]).cuda()
    index.add(IDS, ROWS)
    queries, side = torch.zeros_like(source), torch.cuda.Stream()
    with torch.cuda.stream(side):
        index.search(queries, 5)[0].clone()
        torch.cuda.synchronize()
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.cuda._sleep(2_000_000_000)
        queries.copy_(source)
        found = index.search(queries, 5)
        assert not side.query(), "the call waited"
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 2
        assert_hits([host(part) for part in found], WANT)


def test_a_stream_that_pytorch_does_not_own_may_be_destroyed(gpu):
    torch, cupy = module("torch"), module("cupy")
    index, queries = cgrt.Index(24), torch.as_tensor(ROWS[:40]).cuda()
    index.add(IDS, ROWS)
    for _ in range(3):
        native = cupy.cuda.runtime.streamCreate()
        with torch.cuda.stream(torch.cuda.ExternalStream(native)):
            assert_hits([host(part) for part in index.search(queries, 5)], WANT)
        assert native not in index._device.lasting_streams
        cupy.cuda.runtime.streamDestroy(native)
    for _ in range(2):
        assert_hits([host(part) for part in index.search(queries, 5)], WANT)


def test_cupy_and_torch_in_one_call_keep_their_order(gpu):
    torch, cupy = module("torch"), module("cupy")
    queries, source = torch.zeros(9, 24).cuda(), torch.as_tensor(ROWS[:9]).cuda()
    torch.cuda._sleep(200_000_000)
    queries.copy_(source)
    with cupy.cuda.Stream(non_blocking=True):
        scores = cgrt.similarity(cupy.asarray(ROWS), queries)
        assert_allclose(scores.get(), cosines(ROWS, ROWS[:9]), 0, 1e-5)


def test_torch_on_the_host():
    torch = module("torch")
    index, rows = cgrt.Index(24), torch.tensor(ROWS, requires_grad=True)
    index.add(torch.arange(500), rows.bfloat16())
    assert_hits([part.numpy() for part in index.search(rows[:40], 5)], WANT)


class OnlyDLPack:
    """An array of a library that cgrt does not know."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_any_dlpack_array_on_the_gpu(to_gpu):
    index = cgrt.Index(24)
    index.add(IDS, OnlyDLPack(to_gpu(ROWS)))
    assert_hits(index.search(OnlyDLPack(to_gpu(ROWS[:40])), 5), WANT)


def test_any_dlpack_array_on_the_host():
    index = cgrt.Index(24, device="cpu")
    index.add(OnlyDLPack(IDS), OnlyDLPack(ROWS))
    assert_hits(index.search(OnlyDLPack(ROWS[:40]), 5), WANT)


def test_a_cupy_search_joins_the_current_stream(gpu):
    torch, cupy = module("torch"), module("cupy")
    index, source, side = cgrt.Index(24), cupy.asarray(ROWS[:40]), torch.cuda.Stream()
    index.add(IDS, ROWS)
    queries = cupy.zeros_like(source)
    with torch.cuda.stream(side), cupy.cuda.ExternalStream(side.cuda_stream):
        queries[:] = index.search(queries, 24)[0]
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        queries[:] = source
        assert_hits([host(part) for part in index.search(queries, 5)], WANT)


WITH_OUR_POOL = """
import cgrt, torch
cgrt.use_in_torch()
rows = torch.eye(4, device="cuda")
index = cgrt.Index(4)
index.add(range(4), rows)
assert index.search(rows, 1)[1].long().flatten().tolist() == [0, 1, 2, 3]
"""


def test_torch_allocates_from_a_pool(gpu):
    module("torch")
    subprocess.run([sys.executable, "-c", WITH_OUR_POOL], check=True)
