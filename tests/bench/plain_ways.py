"""The plain ways to do a job without cgrt: in PyTorch and, on the CPU, in NumPy and faiss.

Each is given what its user could prepare: unit rows, their norms, spaces joined and weighted, and
gates folded in. Where there are several ways, all are timed and the fastest counts.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from job import RRF_K, Answer, Job, unit
from results import BETA
from shapes import KERNELS, WRITES

# The most scores that are held at once, and a number that stays in the caches.
SLAB_SCORES = {"cuda": (1 << 29, 1 << 23), "cpu": (1 << 25, 1 << 20)}


@dataclass
class Way:
    name: str
    call: Callable[[], Any]
    #: Turns what `call` returned into an answer. It is not timed.
    answer: Callable[[Any], Answer]


class Torch:
    """The steps that PyTorch and NumPy spell differently."""

    name = "torch"

    def __init__(self, job: Job) -> None:
        self.device = job.backend
        #: `take` brings a caller's array in, and `give` hands results back once they are done.
        self.take: Callable[[Any], Any] = torch.from_numpy
        self.give: Callable[[Any], Any] = lambda results: [it.numpy() for it in results]
        if job.shape.arrays == "device":
            self.take, self.give = lambda tensor: tensor, lambda results: results
            if job.backend == "cuda":
                wait = torch.cuda.current_stream().synchronize
                self.give = lambda results: wait() or results
        elif job.backend == "cuda":
            self.take = lambda array: torch.from_numpy(array).cuda()
            self.give = lambda results: [it.cpu().numpy() for it in results]

    join: Any = staticmethod(torch.cat)
    amax: Any = staticmethod(torch.amax)
    softmax: Any = staticmethod(torch.softmax)
    unit: Any = staticmethod(unit)
    pick: Any = staticmethod(torch.gather)

    def keep(self, tensor: Any) -> Any:
        return tensor.to(self.device)

    def rows_at(self, rows: Any, ids: Any) -> Any:
        return rows.index_select(0, ids) if ids.ndim == 1 else rows[ids]

    def best(self, scores: Any, k: int) -> Any:
        return scores.max(1, keepdim=True) if k == 1 else scores.topk(k)

    def product_plus(self, queries: Any, rows: Any, terms: Any) -> Any:
        return torch.addmm(terms, queries, rows.T)

    def bar(self, scores: Any, barred: Any) -> None:
        scores.masked_fill_(barred, -torch.inf)

    def bar_listed(self, scores: Any, ids: Any) -> None:
        scores.scatter_(1, ids.expand(len(scores), -1), -torch.inf)

    def places(self, truths: Any) -> Any:
        return truths.nonzero(as_tuple=True)

    def add_at(self, totals: Any, places: Any, terms: Any) -> None:
        totals.scatter_add_(1, places, terms.expand_as(places))

    zeros_like: Any = staticmethod(torch.zeros_like)


class NumPy(Torch):
    name = "numpy"

    def __init__(self, job: Job) -> None:
        self.take = self.give = lambda it: it

    join = staticmethod(np.concatenate)
    amax = staticmethod(np.max)
    zeros_like = staticmethod(np.zeros_like)

    def softmax(self, scores: Any, axis: int) -> Any:
        weights = np.exp(scores - scores.max(axis, keepdims=True))
        weights /= weights.sum(axis, keepdims=True)
        return weights

    def unit(self, vectors: Any) -> Any:
        return vectors / np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]

    def pick(self, values: Any, axis: int, places: Any) -> Any:
        return np.take_along_axis(values, places, axis)

    def keep(self, tensor: Any) -> Any:
        return tensor.numpy()

    def rows_at(self, rows: Any, ids: Any) -> Any:
        return rows.take(ids, 0)

    def best(self, scores: Any, k: int) -> Any:
        ids = scores.argmax(1)[:, None] if k == 1 else scores.argpartition(-k, 1)[:, -k:]
        lines = np.arange(len(scores))[:, None]
        ids = ids[lines, scores[lines, ids].argsort(1)[:, ::-1]]
        return scores[lines, ids], ids

    def product_plus(self, queries: Any, rows: Any, terms: Any) -> Any:
        scores = queries @ rows.T
        scores += terms
        return scores

    def bar(self, scores: Any, barred: Any) -> None:
        np.copyto(scores, -np.inf, where=barred)

    def bar_listed(self, scores: Any, ids: Any) -> None:
        np.put_along_axis(scores, ids, -np.inf, 1)

    def places(self, truths: Any) -> Any:
        return np.unravel_index(np.flatnonzero(truths), truths.shape)

    def add_at(self, totals: Any, places: Any, terms: Any) -> None:
        totals[np.arange(len(totals))[:, None], places] += terms


class Searcher:
    """Scores slabs of queries on all rows and masks them, or on the rows that it gathers first."""

    def __init__(self, job: Job, steps: Torch) -> None:
        self.job, self.shape, self.steps = job, job.shape, steps
        shape, stored, asked = job.shape, job.stored, job.asked
        if shape.metric == "cosine" and shape.storage != "float32":
            stored = unit(stored)
        if shape.operation == "sum":
            stored = torch.cat(list(stored), 1)[None]
            asked = torch.cat([w * q for w, q in zip(job.weights, asked, strict=True)], 1)[None]
        if shape.operation == "maxsim":
            stored = stored.view(1, -1, shape.row_tokens, shape.dim)
            asked = asked.view(1, -1, shape.query_tokens, shape.dim)
        self.rows = [job.given(it) if shape.is_one_shot else steps.keep(it) for it in stored]
        self.terms = steps.keep((stored[0] ** 2).sum(1) / -2) if shape.metric == "l2" else None
        lists = torch.from_numpy(job.lists).to(job.backend)
        self.lists = job.given(lists)
        self.tenants = None if job.tenants is None else steps.keep(torch.from_numpy(job.tenants))
        if shape.operation == "graph":
            self.asked, self.numbers = steps.keep(asked), steps.keep(torch.arange(shape.rows))
        else:
            self.asked = job.given(asked)
        ranks = RRF_K + torch.arange(1.0, shape.depth + 1)
        self.rank_terms = [steps.keep(weight / ranks) for weight in job.weights]

    def _scores(self, queries: Any, rows: Any, terms: Any, flipped: bool) -> Any:
        """For L2, half of a query's squared norm less half of the distance."""
        steps, count = self.steps, len(queries)
        if rows.ndim > queries.ndim:
            flat = rows.reshape(count, -1, rows.shape[-1])
            scores = flat @ queries.reshape(count, -1, rows.shape[-1]).swapaxes(1, 2)
            if queries.ndim == 3:
                return steps.amax(scores.reshape(*rows.shape[:3], -1), 2).sum(2)
            return scores[..., 0] if terms is None else scores[..., 0] + terms
        if queries.ndim == 2:
            return queries @ rows.T if terms is None else steps.product_plus(queries, rows, terms)
        asked, held = queries.reshape(-1, rows.shape[2]), rows.reshape(-1, rows.shape[2])
        if flipped:
            return steps.amax((held @ asked.T).reshape(*rows.shape[:2], count, -1), 1).sum(2).T
        return steps.amax((asked @ held.T).reshape(count, -1, *rows.shape[:2]), 3).sum(1)

    def _mask(self, scores: Any, lists: Any) -> None:
        kind = self.shape.filter
        if kind == "exclude":
            self.steps.bar_listed(scores, lists)
        elif kind in ("equal", "unequal") and self.shape.own:
            self.steps.bar(
                scores, self.tenants != lists if kind == "equal" else self.tenants == lists
            )
        elif kind in ("equal", "unequal"):
            self.steps.bar(scores, self.tenants != 0 if kind == "equal" else self.tenants == 0)

    def _fused(self, spaces: list[Any]) -> Any:
        steps, totals = self.steps, self.steps.zeros_like(spaces[0])
        depth = min(self.shape.depth, totals.shape[1])
        for scores, terms in zip(spaces, self.rank_terms, strict=True):
            best, places = steps.best(scores, depth)
            may_be_barred = self.shape.filter != "none"
            steps.add_at(
                totals, places, terms[:depth] * (best > -np.inf) if may_be_barred else terms
            )
        return totals

    def _reduced(self, queries: Any, scores: Any, ids: Any, first: int) -> Any:
        """`ids` are those of the columns, or None if the columns are all rows."""
        steps, operation = self.steps, self.shape.operation
        norms = (queries * queries).sum(1)[:, None] if self.shape.metric == "l2" else None
        if operation == "score":
            if ids is None:
                return scores
            return (scores if norms is None else norms - 2 * scores,)
        if operation == "range":
            scores = scores if norms is None else norms - 2 * scores
            limit = self.job.threshold
            lines, places = steps.places(scores >= limit if norms is None else scores <= limit)
            found = places if ids is None else ids[places] if ids.ndim == 1 else ids[lines, places]
            return lines + first if first else lines, scores[lines, places], found
        if operation == "graph":
            own = self.numbers[first : first + len(scores), None]
            steps.bar_listed(scores, own) if ids is None else steps.bar(scores, ids == own)
        best, places = steps.best(scores, min(self.shape.k, scores.shape[1]))
        if ids is not None:
            places = ids[places] if ids.ndim == 1 else steps.pick(ids, 1, places)
        return best if norms is None else norms - 2 * best, places

    def _stored(self) -> tuple[list[Any], Any]:
        if not self.shape.is_one_shot:
            return self.rows, self.terms
        rows = self.steps.take(self.rows[0])
        if self.shape.metric == "l2":
            return [rows], (rows * rows).sum(1) / -2
        return [self.steps.unit(rows) if self.shape.metric == "cosine" else rows], None

    def run(self, slab: int, gathers: bool, flipped: bool = False, told: Any = None) -> Any:
        """`told` has the rows that pass a condition, for a way that need not find them."""
        shape, steps = self.shape, self.steps
        asked = self.asked if shape.operation == "graph" else steps.take(self.asked)
        is_listed = shape.filter in ("among", "exclude") or shape.operation == "score"
        lists = steps.take(self.lists) if is_listed or shape.own else None
        (rows, terms), ids = self._stored(), None

        def gathered(ids: Any) -> tuple[list[Any], Any]:
            return [steps.rows_at(it, ids) for it in rows], None if terms is None else terms[ids]

        if gathers and not shape.own:
            ids = lists[0] if lists is not None else told
            ids = steps.places(self.tenants == 0)[0] if ids is None else ids
            rows, terms = gathered(ids)
        parts = []
        for first in range(0, shape.lines, slab):
            queries = asked if slab >= shape.lines else asked[:, first : first + slab]
            own = lists[first : first + slab] if shape.own and lists is not None else lists
            if gathers and shape.own and shape.filter == "equal":
                own = ids = steps.places(self.tenants == int(self.job.lists[first, 0]))[0]
            held, held_terms = gathered(own) if gathers and shape.own else (rows, terms)
            spaces = [
                self._scores(queries[i], it, held_terms, flipped) for i, it in enumerate(held)
            ]
            columns = ids
            if own is not None and is_listed and shape.filter != "exclude" and ids is None:
                columns = own if shape.own else own[0]
                if not gathers:
                    spaces = [
                        steps.pick(it, 1, own) if shape.own else it[:, columns] for it in spaces
                    ]
            elif not gathers:
                for scores in spaces:
                    self._mask(scores, own)
            scores = self._fused(spaces) if shape.operation == "ranks" else spaces[0]
            query = queries[0] if shape.metric == "l2" else None
            parts.append(self._reduced(query, scores, columns, first))
        joined = parts[0] if len(parts) == 1 else map(steps.join, zip(*parts, strict=True))
        return steps.give(tuple(joined))

    def _direct(self) -> Callable[[], Any]:
        """A plain search with no Python between its steps, since a small one would feel it."""
        take, give, best = self.steps.take, self.steps.give, self.steps.best
        queries, columns, k = self.asked[0], self.rows[0].T, self.shape.k
        return lambda: give(best(take(queries) @ columns, k))

    def _answer(self, results: Any) -> Answer:
        if self.shape.operation == "range":
            limits = np.searchsorted(results[0], np.arange(self.shape.lines + 1))
            return self.job.from_ranges(limits, results[1], results[2], sort=True)
        if self.shape.operation == "ranks":
            results[0][results[0] == 0] = -np.inf
        return Answer(*results)

    def ways(self, is_told: bool) -> Iterator[Way]:
        shape, (most, cached) = self.shape, SLAB_SCORES[self.job.backend]
        is_listed = shape.filter == "among" or shape.operation == "score"
        scanned = shape.rows * shape.row_tokens * shape.query_tokens * len(self.rows)
        plans: dict[str, tuple[Any, ...]] = {}
        # Scanning for a short list takes too long to be worth timing.
        if (
            not is_listed
            or shape.listed * (min(shape.queries, 200) if shape.own else 1) * 8 > shape.rows
        ):
            plans[""] = max(1, most // scanned), False
            if 1024 <= cached // scanned < shape.lines:
                plans["_small_slabs"] = cached // scanned, False
        if is_listed or (shape.filter == "equal" and not shape.own):
            each = (
                scanned // shape.rows * (shape.listed if is_listed else shape.rows // shape.tenants)
            )
            plans["_gather"] = max(1, most // (each * (shape.dim if shape.own else 1))), True
        # One query at a time pays if the queries read few rows in all, and each has k of them.
        is_narrow = shape.filter == "equal" and shape.own and shape.queries <= 2 * shape.tenants
        if is_narrow and np.bincount(self.job.tenants, minlength=shape.tenants).min() >= shape.k:
            plans["_gather_each"] = 1, True
        if shape.operation == "maxsim":
            plans |= {f"{name}_flipped": (*plan, True) for name, plan in plans.items()}
        if is_told:
            plans["_told"] = shape.lines, True, False, self.steps.places(self.tenants == 0)[0]
        calls = {name: functools.partial(self.run, *plan) for name, plan in plans.items()}
        is_plain = shape.operation in ("search", "sum") and shape.filter == "none"
        if is_plain and shape.metric != "l2" and plans[""][0] >= shape.lines:
            calls[""] = functools.partial(self._direct())
        for name, call in calls.items():
            yield Way(self.steps.name + name, call, self._answer)


def _kernel(job: Job, steps: Torch) -> Way:
    shape, take, give = job.shape, steps.take, steps.give
    queries, given = job.given(job.asked[0]), job.given(job.stored[0])
    held = steps.keep(job.folded.float() if shape.operation == "fusion" else job.stored[0])
    columns = held.T

    def recall(patterns: Any) -> Any:
        return steps.softmax((take(queries) * BETA) @ patterns.T, 1) @ patterns

    def fuse(gates: Any) -> Any:
        shares = steps.softmax(take(gates), 0)[:, None]
        inputs, weights = take(queries), take(given).reshape(shape.spaces, shape.dim, -1)
        if shape.queries >= shape.dim:
            return inputs @ (shares * weights).reshape(-1, shape.rows)
        by_expert = inputs.reshape(-1, shape.spaces, shape.dim).swapaxes(0, 1)
        return (by_expert @ weights * shares).sum(0)

    gates = job.given(job.gates) if shape.operation == "fusion" else None
    calls: dict[tuple[str, int], Callable[[], Any]] = {
        ("similarity", 0): lambda: give((steps.unit(take(queries)) @ steps.unit(take(given)).T,)),
        ("similarity", 1): lambda: give((steps.unit(take(queries)) @ columns,)),
        ("hopfield", 0): lambda: give((recall(take(given)),)),
        ("hopfield", 1): lambda: give((recall(held),)),
        ("fusion", 0): lambda: give((fuse(gates),)),
        ("fusion", 1): lambda: give((take(queries) @ held,)),
    }
    return Way(steps.name, calls[shape.operation, shape.handle], lambda it: Answer(*it))


def _faiss(job: Job) -> Iterator[Way]:
    """It has no attributes, and no filter for each query."""
    shape, faiss = job.shape, importlib.import_module("faiss")
    if shape.operation not in ("search", "range", "knn") or shape.own or job.tenants is not None:
        return
    metric = faiss.METRIC_L2 if shape.metric == "l2" else faiss.METRIC_INNER_PRODUCT
    queries = job.asked[0].numpy()
    rows = (unit(job.stored[0]) if shape.metric == "cosine" else job.stored[0]).numpy()
    flat = faiss.IndexFlat(shape.dim, metric)
    flat.add(rows)
    ask, extent = (
        (flat.range_search, job.threshold) if shape.operation == "range" else (flat.search, shape.k)
    )

    def filtered() -> Any:
        listed = faiss.IDSelectorBatch(job.lists[0])
        selector = listed if shape.filter == "among" else faiss.IDSelectorNot(listed)
        return ask(queries, extent, params=faiss.SearchParameters(sel=selector))

    def one_shot() -> Any:
        held = rows
        if shape.metric == "cosine":
            held = rows.copy()
            faiss.normalize_L2(held)
        return faiss.knn(queries, held, shape.k, metric)

    def answer(found: Any) -> Answer:
        return (
            job.from_ranges(found[0], found[1], found[2], True)
            if len(found) == 3
            else Answer(*found)
        )

    if shape.filter == "none":
        yield Way("faiss", one_shot if shape.is_one_shot else lambda: ask(queries, extent), answer)
    elif shape.queries <= 20:
        # With a selector it leaves BLAS, and a batch takes far longer than NumPy's.
        yield Way("faiss", filtered, answer)


def ways(job: Job, is_told: bool = False) -> Iterator[Way]:
    """With `is_told`, one way is also told which rows pass the condition. A write has none."""
    if job.shape.operation in WRITES:
        return
    has_numpy = job.backend == "cpu" and job.shape.arrays == "host"
    for steps in [Torch(job), NumPy(job)] if has_numpy else [Torch(job)]:
        if job.shape.operation in KERNELS:
            yield _kernel(job, steps)
        else:
            yield from Searcher(job, steps).ways(is_told)
    if has_numpy and importlib.util.find_spec("faiss"):
        yield from _faiss(job)
