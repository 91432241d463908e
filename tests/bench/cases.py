"""The scoreboard's cases, by name."""

import importlib.util
import os
from typing import Any

import hard_data
from results import shape_name


def shapes(name: str, function: str, *sizes: tuple[int, int]) -> dict[str, tuple[Any, ...]]:
    return {f"{name}-{shape_name(*size)}": (function, *size) for size in sizes}


K, M = 1000, 1_000_000
# A module's function and its arguments. Modules load on use, so the CPU cases need no PyTorch.
CASES: dict[str, tuple[Any, ...]] = {
    **{
        f"call-{n}x{size}k": ("calls.speed_up", f"search queries={n} rows={size * K}")
        for n, size in ((1, 1), (1, 10), (1, 100), (32, 10))
    },
    **{f"call-{n}x1M": ("calls.speed_up", f"search queries={n} rows={M}") for n in (1, 1024)},
    "call-tensor-1x1k": ("calls.speed_up", "search rows=1000 arrays=device"),
    "call-tensor-kernels": (
        "calls.speed_up",
        "similarity rows=1000 dim=1536 arrays=device",
        "hopfield rows=1000 dim=1536 arrays=device",
        "fusion queries=64 spaces=4 dim=384 rows=768 handle=1 arrays=device",
    ),
    "threads-32x1M": ("calls.threads", "c", f"search queries=32 rows={M}"),
    "threads-32x1M-python": ("calls.threads", "python", f"search queries=32 rows={M}"),
    "own-filter-64x1M": ("calls.own_filters", f"search queries=64 rows={M}"),
    "one-tenant-1x1M": ("calls.told_speed_up", f"search rows={M} filter=equal tenants=1000"),
    "assign-1Mx1024": (
        "calls.speed_up",
        f"search queries={M} rows=1024 dim=128 k=1 arrays=device",
        f"search queries={M} rows=256 dim=768 k=1 arrays=device",
    ),
    "score-10k": (
        "calls.speed_up",
        *(f"score queries={n} rows={M} dim=768 listed=10000" for n in (1, 256)),
    ),
    "range-256x1M": ("calls.speed_up", f"range queries=256 rows={M} dim=768 k=5000"),
    "search-16x1M-k10000": (
        "calls.speed_up",
        f"search queries=16 rows={M} dim=768 k=10000 arrays=device",
    ),
    "rerank-1x100": (
        "calls.speed_up",
        "maxsim rows=10000 dim=128 row_tokens=128 query_tokens=32 filter=among listed=100",
    ),
    "knn-graph-100k-k200": ("calls.speed_up", "graph rows=100000 dim=768 k=200 arrays=device"),
    "sparse-1x1M": ("sparse_search.speed_up", "cuda", M),
    "group-by-1x1M": ("gpu_groups.over_plain", M),
    "cold-calls": ("cold_calls.slowest",),
    "sweep-worst": ("sweep_cases.on_gpu",),
    **shapes(
        "similarity", "gpu_kernels.similarity", (K, K), (64, 100 * K), (1024, 100 * K), (1, M)
    ),
    "similarity-1024x100k-portable": ("gpu_kernels.similarity", 1024, 100 * K, "portable"),
    "similarity-1024x100k-library": ("gpu_kernels.similarity", 1024, 100 * K, "library"),
    "similarity-1024x100k-mma": ("gpu_kernels.similarity", 1024, 100 * K, "mma"),
    "similarity-64x100k-mma": ("gpu_kernels.similarity", 64, 100 * K, "mma"),
    "similarity-enqueue": ("host_costs.enqueue", "similarity"),
    **shapes(
        "hopfield",
        "gpu_kernels.hopfield",
        (1, 1024),
        (1, 10 * K),
        (1, M),
        (64, 10 * K),
        (1024, 10 * K),
    ),
    **{f"fuse-{batch}": ("gpu_kernels.fuse", batch) for batch in (1, 64, 1024)},
    "hopfield-1024x10k-mma": ("gpu_kernels.hopfield", 1024, 10 * K, "mma"),
    "fuse-1024-mma": ("gpu_kernels.fuse", 1024, "mma"),
    "hopfield-fuse-enqueue": ("host_costs.enqueue", "hopfield", "fuse"),
    **shapes("search", "gpu_search.search", (1, M), (64, M), (1024, M)),
    "search-64x1M-portable": ("gpu_search.search", 64, M, 10, "portable"),
    **{f"search-{n}x1M-k{k}": ("gpu_search.search", n, M, k) for n in (1, 64) for k in (100, K)},
    "search-1024x1M-k100": ("gpu_search.search", 1024, M, 100),
    "search-1024x1M-mma": ("gpu_search.search", 1024, M, 10, "mma"),
    **shapes("search-hard", "gpu_search.hard", (1, M), (64, M), (1024, M)),
    "search-tight-64": ("gpu_search.hard", 64, M, ("tight-topics",)),
    "search-near-copies-64": ("gpu_search.hard", 64, M, hard_data.NEAR_COPIES),
    "search-4000x4000-k100": ("gpu_search.host_to_host", 4000, 4000, 100, 384),
    "search-growth": ("gpu_search.growth",),
    "index-memory": ("gpu_search.memory",),
    "index-host-rows-memory": ("service_gpu.host_rows_memory",),
    "index-small-bytes": ("service_gpu.small_bytes",),
    "search-during-save": ("service_gpu.search_during_save",),
    "add-pause": ("service_gpu.add_pause",),
    "upsert-one": ("service_gpu.upsert_one",),
    "index-load": ("service_gpu.load",),
    **{f"filter-{n}x1M": ("gpu_retrieval.conditions", n) for n in (1, 64)},
    "filter-1pct-1x1M": ("gpu_retrieval.selective",),
    "exclude-one-1x1M": ("gpu_retrieval.exclude_one",),
    "among-100k-1x1M": ("gpu_retrieval.among", 100 * K),
    "spaces-sum-200k": ("gpu_retrieval.weighted_sum", 200 * K),
    "spaces-rrf-200k": ("gpu_retrieval.rank_fusion", 200 * K),
    "spaces-rrf-1M": ("gpu_retrieval.rank_fusion_on_host", M),
    "maxsim-32x10k": ("gpu_retrieval.max_sim", 10 * K, "f32"),
    "maxsim-32x10k-f16": ("gpu_retrieval.max_sim", 10 * K, "f16"),
    "knn-graph-100k": ("gpu_retrieval.neighbour_graph", 100 * K),
    "request-1M": ("request.whole_request", M),
    "own-kernel-enqueue": ("rust_cases.own_kernel",),
    "stream-overlap": ("gpu_streams.overlap",),
    "mixed-utilisation": ("gpu_streams.mixed",),
    "partition-latency": ("gpu_streams.partition_latency",),
    "throttled-power": ("gpu_streams.throttled",),
    "throttled-power-default": ("gpu_streams.throttled_default",),
    "energy-per-query": ("gpu_streams.energy",),
    "driver-pool-alloc": ("host_costs.driver_pool",),
    "pool-pair": ("host_costs.pool_pair",),
    "pool-pair-65536-holes": ("host_costs.pool_holes",),
    "pool-training": ("host_costs.training",),
    "copy-pinned": ("host_costs.copy_pinned",),
    "copy-pageable-h2d": ("host_costs.copy_pageable", "h2d"),
    "copy-pageable-d2h": ("host_costs.copy_pageable", "d2h"),
    "file-to-gpu": ("gpu_files.file_to_gpu",),
    "rdma-put-shm": ("cpu_cluster.put",),
    **{f"merge-{lists}-shards": ("cpu_cluster.merge", lists) for lists in (4, 128)},
    **shapes("cpu-similarity", "cpu_kernels.similarity", (K, K)),
    **shapes("cpu-hopfield", "cpu_kernels.hopfield", (1, 10 * K), (64, 10 * K)),
    **{f"cpu-fuse-{batch}": ("cpu_kernels.fuse", batch) for batch in (1, 64)},
    **shapes("cpu-search", "cpu_search.search", (1, 100 * K), (64, 100 * K)),
    **{
        f"cpu-among-{ids}-ids": ("cpu_retrieval.among", 400 * K, ids)
        for ids in ("close", "scattered")
    },
    **shapes("cpu-search-hard", "cpu_search.hard", (1, 100 * K), (64, 100 * K)),
    "cpu-search-4000x4000-k100": ("cpu_search.search", 4000, 4000, 100, 384),
    "cpu-sparse-1x200k": ("sparse_search.speed_up", "cpu", 200 * K),
    "cpu-add-pause": ("service.cpu_add_pause",),
    "cpu-sweep-worst": ("sweep_cases.on_cpu",),
    **{f"cpu-collection-{call}": (f"cpu_collection.{call}",) for call in ("search", "add")},
    "cpu-add-one": ("cpu_python.add_one",),
    "save-changes-1": ("cpu_saves.save_one_change", 500 * K),
    "python-search-overhead": ("cpu_python.overhead",),
    "cpu-python-search-1x1000": ("cpu_python.search", K),
}
if os.environ.get("CGRT_BENCH_EMBEDDINGS"):
    CASES["real-1x1M"] = "real_search.search", 1, "left_out"
    CASES |= {f"real-1x1M-{kind}": ("real_search.search", 1, kind) for kind in ("asked", "foreign")}
    CASES |= {f"real-{n}x1M": ("real_search.search", n) for n in (64, 1024)}
    if importlib.util.find_spec("cuvs"):
        CASES["real-1024x1M-cagra"] = "real_search.beside_cagra", 1024
    CASES["index-build-1M"] = ("real_search.build",)
    CASES |= {f"search-host-rows-{n}x1M": ("gpu_search.host_rows", n) for n in (1, 64)}
    CASES["cpu-search-real-1x100k"] = "cpu_search.real", 1, 100 * K
    CASES["cpu-load-real"] = "cpu_search.load_real", 100 * K
    CASES["search-real-text"] = "cpu_search.real_text", "cuda"
    CASES["cpu-search-real-text"] = "cpu_search.real_text", "cpu"
