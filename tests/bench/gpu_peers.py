"""Other libraries' search on the GPU, where they are installed.

Each is given rows and queries that are on the device already, and leaves its results there.
"""

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import torch
from gpu_timing import clock_us, device_us

CAGRA_DEGREE = 64
# Its `itopk_size`: how many candidates a query keeps on its way through the graph.
CAGRA_WIDTHS = 32, 512


def empty_results(queries: Any, k: int) -> tuple[Any, Any]:
    scores = torch.empty(len(queries), k, device="cuda")
    return scores, torch.empty_like(scores, dtype=torch.int64)


def faiss_flat(corpus: Any, queries: Any, k: int) -> float:
    import faiss
    import faiss.contrib.torch_utils  # lets its indexes take tensors

    resources = faiss.StandardGpuResources()
    index = faiss.GpuIndexFlatIP(resources, corpus.shape[1])
    index.add(corpus)
    scores, ids = empty_results(queries, k)
    return clock_us(lambda: index.search(queries, k, scores, ids))


@functools.cache
def cuvs_resources() -> Any:
    import rmm
    from cuvs.common import Resources

    # Without a pool, each search would wait for cudaMalloc.
    rmm.mr.set_current_device_resource(rmm.mr.CudaAsyncMemoryResource())
    return Resources()


class Cagra:
    """cuVS's graph index, which is approximate. On unit rows, its distance ranks as cosine does."""

    def __init__(self, corpus: Any) -> None:
        self.cagra = importlib.import_module("cuvs.neighbors.cagra")
        self.resources = cuvs_resources()
        settings = self.cagra.IndexParams(graph_degree=CAGRA_DEGREE)
        # The first build loads and links its kernels.
        for rows in corpus[:20_000], corpus:
            torch.cuda.synchronize()
            begun = time.perf_counter()
            self.index = self.cagra.build(settings, rows, resources=self.resources)
            self.resources.sync()
            self.build_ms = (time.perf_counter() - begun) * 1e3

    def searcher(self, width: int, count: int, k: int) -> Callable[[Any], Any]:
        """The function waits for its ids, which its next call overwrites."""
        from pylibraft.common import device_ndarray

        settings = self.cagra.SearchParams(itopk_size=width)
        ids, distances = (device_ndarray.empty((count, k), it) for it in ("uint32", "float32"))
        torch.cuda.synchronize()

        def search(queries: Any) -> Any:
            arrays = queries, k, ids, distances
            self.cagra.search(settings, self.index, *arrays, resources=self.resources)
            self.resources.sync()
            return ids

        return search


def cuvs_brute_force(corpus: Any, queries: Any, k: int) -> float:
    from cuvs.neighbors import brute_force

    resources = cuvs_resources()
    torch.cuda.synchronize()
    index = brute_force.build(corpus, metric="inner_product", resources=resources)
    scores, ids = empty_results(queries, k)
    return clock_us(lambda: brute_force.search(index, queries, k, ids, scores, resources=resources))


def cuvs_in_fp16(corpus: Any, queries: Any, k: int) -> float:
    """Not exact."""
    return cuvs_brute_force(corpus.half(), queries.half(), k)


def pytorch_in_fp16(corpus: Any, queries: Any, k: int) -> float:
    """Not exact."""
    halves = queries.half(), corpus.half()
    return device_us(lambda: (halves[0] @ halves[1].T).topk(k))[0]


# By the name of the figure: the module that it needs, and what times it.
PEERS: dict[str, tuple[str, Callable[[Any, Any, int], float]]] = {
    "peer_fp16_us": ("torch", pytorch_in_fp16),
    "faiss_us": ("faiss", faiss_flat),
    "cuvs_us": ("cuvs", cuvs_brute_force),
    "cuvs_fp16_us": ("cuvs", cuvs_in_fp16),
}


def is_installed(module: str) -> bool:
    if not importlib.util.find_spec(module):
        return False
    # faiss-cpu has the same module name.
    return module != "faiss" or hasattr(importlib.import_module(module), "GpuIndexFlatIP")


def times(corpus: Any, queries: Any, k: int) -> dict[str, float]:
    installed = {name: timer for name, (module, timer) in PEERS.items() if is_installed(module)}
    if len(installed) > 1:
        torch.cuda.empty_cache()
    return {name: timer(corpus, queries, k) for name, timer in installed.items()}
