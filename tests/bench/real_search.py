"""Search on real embeddings, on the GPU, by the wall clock. The cases share one index."""

import functools
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import gpu_peers
import gpu_timing
import numpy as np
import real_data
import torch
from harness import Library, await_training
from results import Result, checked
from wall_clock import PEER_TOLERANCE, no_collection

K = 10
# Real queries differ in how well they prune, so a time is the mean of up to so many batches.
MOST_BATCHES = {1: 60, 64: 8, 1024: 1}
ROUNDS, PEER_ROUNDS = 7, 3
# Staging blocks are pinned as they are needed, so one call warms neither side.
WARM_UP_SECONDS = 0.05
# An approximate hit counts if its score is this near the k-th, since real rows have copies.
TIE = 1e-6
SMOKE_ROWS = 20_000


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def mean_us(
    call: Callable[[Any], Any], batches: Sequence[Any], rounds: int = ROUNDS
) -> tuple[float, list[Any]]:
    """The mean of each batch's median time, and what each returned. The batches take turns."""
    times = np.empty((rounds, len(batches)))
    returned: list[Any] = [None] * len(batches)
    with no_collection():
        call(batches[0])
        until = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < until:
            call(batches[0])
        for turn, number in np.ndindex(times.shape):
            begun = time.perf_counter()
            answer = call(batches[number])
            times[turn, number] = time.perf_counter() - begun
            returned[number] = answer
    return float(np.median(times, 0).mean()) * 1e6, returned


class Corpus:
    """The rows on the device, and the float64 answer to every query."""

    def __init__(self, library: Library) -> None:
        self.device = "cpu" if library.is_smoke_test else "cuda"
        if self.device == "cuda":
            gpu_timing.stream()
        stored = real_data.rows(SMOKE_ROWS if library.is_smoke_test else None)
        self.rows = torch.from_numpy(stored).to(self.device)
        self.ids = np.arange(len(stored), dtype=np.uint64)
        self.cgrt = importlib.import_module("cgrt")
        self.best: dict[str, Any] = {}

    def empty_index(self) -> Any:
        return self.cgrt.Index(dim=self.rows.shape[1], device=self.device)

    def fill(self, index: Any) -> None:
        index.add(self.ids, self.rows)
        await_training(lambda: index.stats()["spaces_in_training"])

    @functools.cached_property
    def index(self) -> Any:
        index = self.empty_index()
        self.fill(index)
        return index

    @functools.cached_property
    def graph(self) -> gpu_peers.Cagra:
        return gpu_peers.Cagra(self.rows)

    def batches(self, kind: str, count: int, on_device: bool = False) -> list[Any]:
        queries = real_data.queries(kind)
        if len(queries) < count and self.device != "cpu":
            raise RuntimeError(f"{count} queries are needed, but {kind} has {len(queries)}")
        firsts = range(0, max(len(queries) - count, 0) + 1, count)[: MOST_BATCHES[count]]
        parts = [queries[first : first + count] for first in firsts]
        return [torch.from_numpy(part).to(self.device) for part in parts] if on_device else parts

    def exact_scores(self, kind: str, ids: Sequence[Any]) -> tuple[Any, Any]:
        """For the first queries of the kind: the scores of these batches of ids, and the best."""
        unit = functools.partial(torch.nn.functional.normalize, dim=-1)
        queries = unit(torch.from_numpy(real_data.queries(kind)).to(self.device).double())
        if kind not in self.best:
            parts = [(queries @ unit(p.double()).T).topk(K).values for p in self.rows.split(65536)]
            self.best[kind] = torch.cat(parts, 1).topk(K).values
        found = torch.from_numpy(np.concatenate(ids).astype(np.int64)).to(self.device)
        rows = unit(self.rows[found.clamp(0, len(self.rows) - 1)].double())
        return (rows * queries[: len(found), None]).sum(2), self.best[kind][: len(found)]

    def error(self, kind: str, answers: Sequence[Any]) -> float:
        """The scores must be the best float64 ones, and those of their ids, which differ."""
        scores, ids = zip(*answers, strict=True)
        if any(len(set(hits)) < K for hits in np.concatenate(ids).tolist()):
            raise RuntimeError("a query has the same hit twice")
        own, best = self.exact_scores(kind, ids)
        given = torch.from_numpy(np.concatenate(scores)).to(self.device)
        return float(torch.maximum((given - own).abs(), (own - best).abs()).max())

    def recall(self, kind: str, ids: Sequence[Any]) -> float:
        own, best = self.exact_scores(kind, ids)
        return float((own >= best[:, -1:] - TIE).double().mean())


@functools.cache
def corpus_of(library: Library) -> Corpus:
    return Corpus(library)


@functools.cache
def pytorch_us(corpus: Corpus, count: int) -> float:
    """Its time does not depend on the queries."""

    def call(queries: Any) -> Any:
        found = (torch.from_numpy(queries).to(corpus.device) @ corpus.rows.T).topk(K)
        return [part.cpu().numpy() for part in found]

    kind = real_data.KINDS[0]
    elapsed, answers = mean_us(call, corpus.batches(kind, count)[:8], PEER_ROUNDS)
    if not corpus.error(kind, answers) <= PEER_TOLERANCE:
        raise RuntimeError("PyTorch's result is wrong")
    return elapsed


@functools.cache
def cagra_figures(corpus: Corpus, kind: str, count: int) -> dict[str, float]:
    """With queries and results on the device."""
    figures = {"cagra_build_ms": corpus.graph.build_ms}
    batches = corpus.batches(kind, count, on_device=True)
    for width in gpu_peers.CAGRA_WIDTHS:
        search = corpus.graph.searcher(width, len(batches[0]), K)
        figures[f"cagra_{width}_us"] = mean_us(search, batches, PEER_ROUNDS)[0]
        ids = [search(batch).copy_to_host() for batch in batches]
        figures[f"cagra_{width}_recall"] = corpus.recall(kind, ids)
    return figures


def one_kind(corpus: Corpus, kind: str, count: int, on_device: bool) -> Result:
    index = corpus.index

    def from_tensors(queries: Any) -> Any:
        answer = index.search(queries, K)
        wait()
        return answer

    before = index.stats()
    call = from_tensors if on_device else functools.partial(index.search, k=K)
    ours, answers = mean_us(call, corpus.batches(kind, count, on_device))
    counted = {name: value - before[name] for name, value in index.stats().items()}
    if on_device:
        answers = [[part.cpu().numpy() for part in answer] for answer in answers]
    asked = sum(value for name, value in counted.items() if name.endswith("_queries"))
    more = {"error": checked(corpus.error(kind, answers)), "corpus_rows": len(corpus.rows)}
    more |= {stage: counted[f"rows_{stage}"] / asked for stage in ("kept", "read")}
    if gpu_peers.is_installed("cuvs"):
        more |= cagra_figures(corpus, kind, count)
    peer = more["cagra_32_us"] if on_device else pytorch_us(corpus, count)
    return Result(peer / ours, "speed-up", ours, peer, more=more)


def worst_kind(corpus: Corpus, kinds: Sequence[str], count: int, on_device: bool) -> Result:
    results = {kind: one_kind(corpus, kind, count, on_device) for kind in kinds}
    worst = min(results.values(), key=lambda result: result.value)
    each: dict[str, float] = {}
    for kind, result in results.items() if len(kinds) > 1 else ():
        each |= {kind: result.value, f"{kind}_us": result.ours}
        each |= {
            f"{kind}_{name}": value
            for name, value in result.more.items()
            if name not in ("error", "corpus_rows", "cagra_build_ms")
        }
    worst.more |= each | {"error": max(result.more["error"] for result in results.values())}
    return worst


def search(library: Library, count: int, *kinds: str) -> Result:
    """From NumPy to NumPy, beside PyTorch."""
    corpus = corpus_of(library)
    result = worst_kind(corpus, kinds or real_data.KINDS, count, on_device=False)
    if corpus.device == "cuda" and (not kinds or real_data.KINDS[0] in kinds):
        queries = corpus.batches(real_data.KINDS[0], count, on_device=True)[0]
        result.more |= gpu_peers.times(corpus.rows, queries, K)
    return result


def beside_cagra(library: Library, count: int) -> Result:
    return worst_kind(corpus_of(library), real_data.KINDS, count, on_device=True)


def build(library: Library) -> Result:
    """From a tensor on the device, until the space is trained. The median of three."""
    corpus, kind = corpus_of(library), real_data.KINDS[0]
    totals = []
    for _ in range(3):
        index = corpus.empty_index()
        wait()
        begun = time.perf_counter()
        corpus.fill(index)
        totals.append((time.perf_counter() - begun) * 1e3)
        error = checked(corpus.error(kind, [index.search(corpus.batches(kind, 64)[0], K)]))
        has_axes = index.stats()["spaces_with_axes"]
        del index
    total = statistics.median(totals)
    more = {"error": error, "has_axes": has_axes, "first_ms": totals[0]}
    peer = corpus.graph.build_ms if gpu_peers.is_installed("cuvs") else None
    return Result(total, "ms", total, peer, "ms", more=more)
