"""A shape's data, and the float64 answer against which every way of doing the job is checked."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import real_data
import torch
from results import BETA, TOLERANCE
from shapes import KERNELS, WRITES, Shape

torch.backends.cuda.matmul.allow_tf32 = False
CHECKED_LINES = 32
RRF_K = 60
MOST_WRITES = 300
# Stands for minus infinity where scores are subtracted.
NO_SCORE = -1e9


@dataclass
class Answer:
    """Arrays or tensors, with a line for each query. An id of all ones pads a line."""

    scores: Any
    ids: Any = None


def unit(vectors: Any) -> Any:
    return torch.nn.functional.normalize(vectors, dim=-1)


class Job:
    def __init__(self, shape: Shape, backend: str) -> None:
        self.shape, self.backend = shape, backend
        self._generator = torch.Generator(backend).manual_seed(shape.rows)
        self._direction = self._normal(shape.spaces, 1, shape.dim)
        #: [space][row and token][value], on the device. Every side gets the same rounded values.
        self.stored = self._vectors(shape.rows * shape.row_tokens, real_data.rows)
        if shape.metric != "cosine":
            self.stored *= 1 + 0.1 * self._normal(*self.stored.shape[:2], 1)
        if shape.storage != "float32":
            self.stored.copy_(self.stored.to(getattr(torch, shape.storage)))
        #: [space][query and token][value], on the device.
        self.asked = self._vectors(
            shape.queries * shape.query_tokens, lambda count: real_data.queries(shape.real)[:count]
        )
        if shape.operation == "graph":
            self.asked = unit(self.stored) if shape.metric == "cosine" else self.stored
        if shape.operation == "fusion":
            self.gates = self._normal(shape.spaces, shape.rows)
            self.stored = self.stored.transpose(1, 2).reshape(1, -1, shape.rows).contiguous()
            self.asked = self.asked.transpose(0, 1).reshape(1, shape.queries, -1).contiguous()
        self.weights = [1 / (1 + space) for space in range(shape.spaces)]
        self.sign = -1 if shape.metric == "l2" else 1
        count = min(shape.lines, CHECKED_LINES)
        self.checked = torch.linspace(0, shape.lines - 1, count, dtype=torch.float64).long()
        #: Each row's attribute, if a condition tests it.
        self.tenants: Any = None
        #: A second attribute, for an expression.
        self.ratings: Any = None
        #: A line of ids, or of one tenant: for all queries, for each, or for each write in turn.
        self.lists = self._lists()
        self.threshold = 0.0
        self.width = shape.k
        if shape.operation not in WRITES:
            self._expect()
        self.wait()

    def wait(self) -> None:
        if self.backend == "cuda":
            torch.cuda.synchronize()

    def given(self, tensor: Any) -> Any:
        """As the caller holds it."""
        return tensor if self.shape.arrays == "device" else tensor.cpu().numpy()

    def _normal(self, *size: int) -> Any:
        return torch.randn(size, generator=self._generator, device=self.backend)

    def _vectors(self, count: int, read_real: Callable[[int], Any]) -> Any:
        spaces, dim = self.shape.spaces, self.shape.dim
        if self.shape.real != "no":
            real = torch.from_numpy(read_real(count)).to(self.backend)[:, : spaces * dim]
            if real.shape != (count, spaces * dim):
                raise ValueError(f"the real data has no {count} vectors of {spaces * dim} values")
            return unit(real.unflatten(1, (spaces, dim)).transpose(0, 1)).contiguous()
        values = self._normal(self.shape.spaces, count, self.shape.dim)
        values.add_(self._direction, alpha=self.shape.offset)
        return values.div_(values.norm(dim=2, keepdim=True))

    def _lists(self) -> Any:
        shape, chance = self.shape, np.random.default_rng(0)
        lines = shape.queries if shape.own else 1
        if shape.operation == "add":
            return shape.rows + np.arange(MOST_WRITES * shape.queries).reshape(MOST_WRITES, -1)
        if shape.filter in ("equal", "unequal"):
            self.tenants = chance.integers(shape.tenants, size=shape.rows)
            return np.arange(lines)[:, None] % shape.tenants
        if shape.filter == "none" and shape.operation not in ("score", *WRITES):
            return np.zeros((1, 1), np.int64)
        order = torch.randperm(shape.rows, generator=self._generator, device=self.backend).cpu()
        if shape.operation in WRITES:
            calls = min(MOST_WRITES, shape.rows // 2 // shape.queries)
            return order.numpy()[: calls * shape.queries].reshape(calls, -1)
        starts = chance.integers(shape.rows, size=(lines, 1))
        return order.numpy()[(starts + np.arange(shape.listed)) % shape.rows]

    def _scores_in(self, space: int) -> Any:
        """[checked line][row], where more is better."""
        shape = self.shape
        queries = self.asked[space].view(-1, shape.query_tokens, shape.dim)[self.checked]
        queries = queries.flatten(0, 1).double()
        parts = []
        for slab in self.stored[space].split(shape.row_tokens * (1 + 200_000 // shape.row_tokens)):
            rows = slab.double()
            if shape.metric == "cosine":
                scores = unit(queries) @ unit(rows).T
            elif shape.metric == "dot":
                scores = queries @ rows.T
            else:
                scores = 2 * queries @ rows.T - (queries**2).sum(1)[:, None] - (rows**2).sum(1)
            by_token = scores.view(len(self.checked), shape.query_tokens, -1, shape.row_tokens)
            parts.append(by_token.amax(3).sum(1))
        return torch.cat(parts, 1)

    def _checked_lists(self) -> Any:
        lists = torch.from_numpy(self.lists).expand(self.shape.lines, -1)
        return lists[self.checked].to(self.backend)

    def _barred(self, scores: Any) -> Any:
        kind, barred = self.shape.filter, torch.zeros_like(scores, dtype=torch.bool)
        if kind == "exclude":
            # An exclusion that is ignored must show, so it holds the best row.
            lines = self.checked.numpy() if self.shape.own else np.zeros(1, np.int64)
            self.lists[lines, 0] = scores.argmax(1).cpu().numpy()[: len(lines)]
        if kind in ("among", "exclude"):
            barred.scatter_(1, self._checked_lists(), True)
        elif kind != "none":
            barred = torch.from_numpy(self.tenants).to(self.backend) == self._checked_lists()
        if kind in ("among", "equal"):
            barred = ~barred
        if self.shape.operation == "graph":
            barred[torch.arange(len(barred)), self.checked] = True
        return barred

    def _fused_ranks(self, spaces: list[Any], barred: Any) -> Any:
        """Ranks go by scores in fp32, and ties to the lower id."""
        fused = torch.zeros_like(spaces[0])
        for weight, scores in zip(self.weights, spaces, strict=True):
            allowed = scores.float().masked_fill(barred, NO_SCORE)
            best = allowed.sort(dim=1, descending=True, stable=True).indices[:, : self.shape.depth]
            ranks = torch.arange(1, best.shape[1] + 1, device=self.backend).double()
            fused.scatter_add_(1, best, (weight / (RRF_K + ranks)).expand_as(best))
        return fused.masked_fill(fused == 0, NO_SCORE)

    @functools.cached_property
    def folded(self) -> Any:
        """A fusion's weights with its gates in them, in float64."""
        shares = self.gates.double().softmax(0).repeat_interleave(self.shape.dim, 0)
        return shares * self.stored[0]

    def _expect(self) -> None:
        operation = self.shape.operation
        if operation == "fusion":
            self.exact = self.asked[0][self.checked].double() @ self.folded
        elif operation == "hopfield":
            patterns, queries = self.stored[0].double(), self.asked[0][self.checked].double()
            self.exact = (BETA * queries @ patterns.T).softmax(1) @ patterns
        elif operation == "similarity":
            self.exact = self._scores_in(0)
        elif operation == "score":
            self.exact = self.sign * self._scores_in(0).gather(1, self._checked_lists())
        else:
            self._expect_hits()
            return
        self.width = self.exact.shape[1]

    def _expect_hits(self) -> None:
        spaces = [self._scores_in(space) for space in range(self.shape.spaces)]
        scores: Any = sum(weight * own for weight, own in zip(self.weights, spaces, strict=True))
        barred = self._barred(scores)
        if self.shape.operation == "ranks":
            scores = self._fused_ranks(spaces, barred)
        self.exact, self.floor = scores.masked_fill(barred, NO_SCORE), NO_SCORE
        if self.shape.operation == "range":
            passing = scores[~barred]
            best = passing.topk(min(len(passing), self.shape.k * len(scores))).values
            self.floor = float(best[-1].float())
            self.threshold = self.sign * self.floor
            self.width = int((self.exact >= self.floor).sum(1).max()) + 8

    def _checked_lines(self, values: Any, padding: float) -> Any:
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(values)
        if values.dtype == torch.uint64:
            values = values.view(torch.int64)
        lines = values.reshape(self.shape.lines, -1)[self.checked].to(self.backend)
        return torch.nn.functional.pad(lines, (0, self.width - lines.shape[1]), value=padding)

    def error(self, answer: Answer) -> float:
        """Hits must have their ids' float64 scores, and those must be the best, in order."""
        scores = self._checked_lines(answer.scores, 0)
        if answer.ids is None:
            scale = self.exact.abs().amax(1) if self.shape.operation in KERNELS[1:] else 1
            return float(((scores - self.exact).abs().amax(1) / scale).max())
        ids = self._checked_lines(answer.ids, -1)
        if int(ids.min()) < -1 or int(ids.max()) >= self.shape.rows:
            return np.inf
        is_hit = (ids >= 0) & (scores != -self.sign * torch.inf)
        own = self.exact.gather(1, ids.clamp(min=0)).masked_fill(~is_hit, NO_SCORE)
        best = self.exact.topk(min(self.width, self.shape.rows)).values
        best = torch.nn.functional.pad(best, (0, self.width - best.shape[1]), value=NO_SCORE)
        misplaced = own.clamp(min=self.floor) - best.clamp(min=self.floor)
        misscored = (self.sign * scores - own).masked_fill(~is_hit, 0)
        return (
            float(torch.maximum(misplaced.abs(), misscored.abs()).max()) / self.shape.query_tokens
        )

    def check(self, side: str, answer: Answer, tolerance: float = TOLERANCE) -> float:
        if not (error := self.error(answer)) <= tolerance:
            raise RuntimeError(f"{side} is wrong: its error against float64 is {error:.2e}")
        return error

    def from_ranges(self, limits: Any, scores: Any, ids: Any, sort: bool = False) -> Answer:
        """Lists of any length as padded lines. Only the checked ones are filled."""
        size = self.shape.lines, self.width
        answer = Answer(np.zeros(size, np.float32), np.full(size, -1))
        for line in self.checked.tolist():
            places = np.arange(int(limits[line]), int(limits[line + 1]))
            if sort:
                places = places[np.argsort(-self.sign * scores[places])]
            places = places[: self.width]
            answer.scores[line, : len(places)] = scores[places]
            answer.ids[line, : len(places)] = ids[places]
        return answer
