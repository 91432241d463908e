"""Groups, nested conditions and each space's scores for the sweep, from the host's memory.

`tenants` is the number of groups, or of the values that a condition's attribute takes.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from callers import open_caller
from harness import Library
from job import NO_SCORE, Answer, Job
from plain_ways import NumPy, Torch
from results import TOLERANCE
from shapes import LANGUAGES, Shape
from wall_clock import PEER_TOLERANCE, Timing, median_us, settle

Call = Callable[[], Any]


class Case:
    """Its job has the data. The rows have unit length, so a product gives their cosines."""

    def __init__(self, shape: Shape, backend: str, operation: str = "search") -> None:
        self.shape, self.job = shape, Job(replace(shape, operation=operation), backend)
        chance = torch.Generator().manual_seed(0)
        self.tenants = torch.randint(shape.tenants, (shape.rows,), generator=chance)
        self.ratings = torch.rand(shape.rows, generator=chance, dtype=torch.float64)
        self.job.shape = shape
        self.job.tenants, self.job.ratings = self.tenants.numpy(), self.ratings.numpy()
        self.asked = self.job.given(self.job.asked)
        cgrt: Any = importlib.import_module("cgrt")
        names = [str(space) for space in range(shape.spaces)]
        self.queries = dict(zip(names, self.asked, strict=True))
        self.index = cgrt.Index(
            spaces=dict.fromkeys(names, cgrt.Space(shape.dim)),
            attributes={"tenant": "uint64", "rating": "float64"},
            device=backend,
        )
        self.index.add(
            np.arange(shape.rows),
            dict(zip(names, self.job.stored, strict=True)),
            attributes={"tenant": self.tenants.numpy(), "rating": self.ratings.numpy()},
        )

    def ours(self) -> Call:
        raise NotImplementedError

    def plain(self, steps: Torch) -> Call:
        raise NotImplementedError

    def check(self, side: str, returned: Any, tolerance: float) -> float:
        return self.job.check(side, Answer(*returned), tolerance)


class Expression(Case):
    def _barred(self, tenants: Any, ratings: Any) -> Any:
        return ~(((tenants == 0) | (tenants == 1) | (ratings > 0.9)) & (ratings >= 0.1))

    def ours(self) -> Call:
        barred = self._barred(self.tenants, self.ratings).to(self.job.backend)
        self.job.exact.masked_fill_(barred, NO_SCORE)
        either = "or", [("tenant", "in", [0, 1]), ("rating", ">", 0.9)]
        where = [either, ("not", ("rating", "<", 0.1))]
        return functools.partial(self.index.search, self.asked[0], self.shape.k, where=where)

    def plain(self, steps: Torch) -> Call:
        columns = steps.keep(self.job.stored[0]).T
        attributes = steps.keep(self.tenants), steps.keep(self.ratings)

        def call() -> Any:
            scores = steps.take(self.asked[0]) @ columns
            steps.bar(scores, self._barred(*attributes))
            return steps.give(steps.best(scores, self.shape.k))

        return call


class Groups(Case):
    def _only_the_best(self, scores: Any, tenants: Any, others: float) -> Any:
        places = tenants.expand_as(scores)
        best = scores.new_full((len(scores), self.shape.tenants), -torch.inf)
        best.scatter_reduce_(1, places, scores, "amax")
        return scores.masked_fill_(scores < best.gather(1, places), others)

    def ours(self) -> Call:
        self._only_the_best(self.job.exact, self.tenants.to(self.job.backend), NO_SCORE)
        return functools.partial(self.index.search, self.asked[0], self.shape.k, group_by="tenant")

    def plain(self, steps: Torch) -> Call:
        """It is given each group's rows, repeated up to the size of the largest group."""
        order, sizes = self.tenants.argsort(), self.tenants.bincount()
        starts, sizes = (sizes.cumsum(0) - sizes)[sizes > 0, None], sizes[sizes > 0, None]
        members = steps.keep(order[starts + torch.arange(int(sizes.max())) % sizes])
        columns = steps.keep(self.job.stored[0]).T

        def call() -> Any:
            scores = steps.take(self.asked[0]) @ columns
            best, groups = steps.best(steps.amax(scores[:, members], 2), self.shape.k)
            rows = members[groups]
            own = steps.pick(scores, 1, rows.reshape(len(rows), -1)).reshape(rows.shape)
            return steps.give((best, steps.pick(rows, 2, own.argmax(2)[..., None])[..., 0]))

        return call


class EachSpace(Case):
    def __init__(self, shape: Shape, backend: str) -> None:
        super().__init__(shape, backend, "score")

    def ours(self) -> Call:
        return functools.partial(self.index.score_each, self.queries, self.job.lists[0])

    def plain(self, steps: Torch) -> Call:
        spaces = [steps.keep(rows) for rows in self.job.stored]

        def call() -> Any:
            ids, asked = steps.take(self.job.lists[0]), steps.take(self.asked)
            scores = [asked[i] @ steps.rows_at(rows, ids).T for i, rows in enumerate(spaces)]
            return steps.give((steps.join(scores),))[0].reshape(len(spaces), len(asked[0]), -1)

        return call

    def check(self, side: str, returned: Any, tolerance: float) -> float:
        job, errors = self.job, []
        if side in LANGUAGES[1:]:
            returned = returned[0].view(self.shape.queries, self.shape.spaces, -1).transpose(0, 1)
        for space, scores in enumerate(returned.values() if side == "python" else returned):
            rows = job.stored[space][torch.from_numpy(job.lists[0])].double()
            job.exact = job.asked[space][job.checked].double() @ rows.T
            errors.append(job.check(side, Answer(scores), tolerance))
        return max(errors)


CASES: dict[str, Callable[[Shape, str], Case]] = {
    "groups": Groups,
    "expression": Expression,
    "each": EachSpace,
}


def measure_rich_query(
    library: Library, shape: Shape, backend: str, languages: Sequence[str], seconds: float
) -> Timing:
    case, timing, answers = CASES[shape.operation](shape, backend), Timing(), {}

    def timed(call: Call) -> tuple[float, Any]:
        if backend == "cpu":
            settle()
        return median_us(call, seconds)[:2]

    for steps in Torch(case.job), *([NumPy(case.job)] if backend == "cpu" else []):
        timing.peers[steps.name], answers[steps.name] = timed(case.plain(steps))
    from_python = case.ours()
    for language in languages:
        if language == "python":
            timing.ours[language], answers[language] = timed(from_python)
            continue
        with contextlib.closing(open_caller(library, language, case.job)) as caller:
            timing.ours[language], returned = timed(caller.call)
            answer = caller.answer(returned)
            answers[language] = answer.scores, answer.ids
    for name in timing.peers:
        case.check(name, answers[name], PEER_TOLERANCE)
    timing.error = max(case.check(name, answers[name], TOLERANCE) for name in timing.ours)
    return timing
