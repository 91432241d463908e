"""An agent's whole request, from Rust (rust/src/request.rs), checked against float64."""

import ctypes
import time
from dataclasses import dataclass
from typing import Any

import torch
from gpu_retrieval import DEPTH, RRF_K, SLAB, SPACE_DIMS, WEIGHTS, cosines, error_of, in_each_space
from gpu_timing import limits, rows, stream
from harness import POINTER, U64, Library
from results import Result, checked
from rust_cases import call
from sparse_search import Rows, Vocabulary

DENSE, SPARSE, TOKENS = range(3)
VOCABULARY, ROW_TERMS, QUERY_TERMS = 30522, 235, 40
TOKEN_DIM, ROW_TOKENS, QUERY_TOKENS = 128, 128, 32
# One row in so many has tokens.
TOKEN_RARITY = 10
SHORTLIST = 100
# The token space only ranks the shortlist.
FUSED_WEIGHTS = [*WEIGHTS, 1.0, 0.5, 0.0]
MOST_DEVICE_GIB = 20


class Part(ctypes.Structure):
    _fields_ = (
        *((name, U64) for name in ("kind", "dim", "rows", "items", "values", "terms", "counts")),
        ("weight", ctypes.c_double),
    )


@dataclass
class Embeddings:
    """Of some rows, or of the query."""

    dense: list[Any]
    sparse: list[Rows]
    tokens: Any
    token_counts: Any

    def parts(self, device: str, weights: list[float] = FUSED_WEIGHTS) -> Any:
        """The vectors go to `device`, and the rest to the host."""
        spaces: list[tuple[int, int, Any, Any, Any]] = [
            *((DENSE, it.shape[1], it.to(device), None, None) for it in self.dense),
            *(
                (SPARSE, it.dim, it.weights.cpu(), it.terms.cpu(), it.offsets.diff().cpu())
                for it in self.sparse
            ),
            (TOKENS, TOKEN_DIM, self.tokens.to(device), None, self.token_counts),
        ]
        parts: Any = (Part * len(spaces))()
        parts.keeps = spaces
        for i, (kind, dim, *arrays) in enumerate(spaces):
            addresses = (0 if it is None else it.data_ptr() for it in arrays)
            parts[i] = Part(
                kind, dim, len(self.token_counts), len(arrays[0]), *addresses, weights[i]
            )
        torch.cuda.synchronize()
        return parts


def embed(vocabulary: Vocabulary, count: int, terms: int, tokens: int) -> Embeddings:
    token_counts = tokens * (torch.arange(count) % TOKEN_RARITY == 0)
    sparse = [vocabulary.rows(count, terms) for _ in range(2)]
    return Embeddings(
        in_each_space(count, 0), sparse, rows(int(token_counts.sum()), TOKEN_DIM), token_counts
    )


def exact_scores(query: Embeddings, stored: Embeddings) -> Any:
    """[space][row]. MaxSim is divided among the query's tokens."""
    lines = [cosines(*pair)[0] for pair in zip(query.dense, stored.dense, strict=True)]
    for asked, held in zip(query.sparse, stored.sparse, strict=True):
        lines.append(held.for_torch(torch.float64) @ asked.for_torch(torch.float64).to_dense()[0])
    max_sim = torch.full_like(lines[0], torch.nan)
    pairs = cosines(query.tokens, stored.tokens).view(QUERY_TOKENS, -1, ROW_TOKENS)
    max_sim[::TOKEN_RARITY] = pairs.amax(2).mean(0)
    return torch.stack([*lines, max_sim])


def error_of_answer(exact: Any, ids: Any, scores: Any) -> float:
    every = torch.arange(exact.shape[1], device=exact.device)
    passes = (every % 19 != 1) & ((every % 97 != 3) | (every >= 500_000))
    fused, ranks = torch.zeros_like(exact[0]), every[1 : DEPTH + 1].double()
    for weight, own in zip(FUSED_WEIGHTS[:-1], exact, strict=False):
        ranking = own.float().where(passes, -torch.inf).sort(descending=True, stable=True).indices
        fused[ranking[:DEPTH]] += weight / (RRF_K + ranks)
    scores[-2] /= QUERY_TOKENS
    # Far below any score, so that a NaN on one side only is an error.
    got, want = scores[:-1].nan_to_num(-9), exact[:, ids].nan_to_num(-9)
    if bool((got[-1].diff() > 0).any()):
        raise RuntimeError("the result is wrong: it is not ranked by MaxSim")
    best = scores[-1].sort(descending=True)
    fusion_error = error_of(fused[None], ids[best.indices][None], best.values[None])
    return max(fusion_error, float((got - want).abs().max()))


def whole_request(_: Library, size: int) -> Result:
    """Fifteen dense spaces and two sparse ones are fused, under a filter that most rows pass."""
    stream()
    vocabulary, index, exact = Vocabulary(VOCABULARY, "cuda"), POINTER(), []
    query, adding = embed(vocabulary, 1, QUERY_TERMS, QUERY_TOKENS), 0.0

    def ask(weights: list[float]) -> tuple[Any, ...]:
        ids, scores = torch.zeros(SHORTLIST).long(), torch.zeros(len(weights) + 1, SHORTLIST)
        figures, parts = (ctypes.c_double * 3)(), query.parts("cpu", weights)
        call("request_time", index, parts, DEPTH, SHORTLIST, ids, scores, figures)
        return ids.cuda(), scores.cuda(), *figures

    try:
        for first in range(0, size, SLAB):
            stored = embed(vocabulary, min(SLAB, size - first), ROW_TERMS, ROW_TOKENS)
            exact.append(exact_scores(query, stored))
            parts, begun = stored.parts("cuda"), time.perf_counter()
            call("request_add", ctypes.byref(index), parts, len(parts))
            adding += time.perf_counter() - begun
        ids, scores, ours, fusion, device_gib = ask(FUSED_WEIGHTS)
        more = {"fusion_ms": fusion, "dense_fusion_ms": ask([*WEIGHTS, 0, 0, 0])[3]}
    finally:
        call("request_close", index)
    if device_gib >= MOST_DEVICE_GIB:
        raise RuntimeError(f"the index holds {device_gib:.1f} GiB of the device")
    error = checked(error_of_answer(torch.cat(exact, 1), ids, scores))
    more |= {"device_GiB": device_gib, "adding_s": adding, "error": error}
    floor = size * sum(SPACE_DIMS) / limits()["bytes"] / 1e3
    return Result(ours, "ms", ours, None, "ms", floor / ours, more)
