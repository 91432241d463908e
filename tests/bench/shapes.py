"""One call as a user makes it, described in a line of text, and how the sweep draws such calls."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import real_data

SEARCHES = "search", "score", "range", "sum", "ranks", "maxsim", "graph", "knn"
KERNELS = "similarity", "hopfield", "fusion"
WRITES = "add", "upsert", "remove"
RICH_QUERIES = "groups", "expression", "each"
OPERATIONS = (*SEARCHES, *KERNELS, *WRITES, "sparse", *RICH_QUERIES)
LANGUAGES = "python", "c", "rust"
FILTERS = "equal", "unequal", "among", "exclude"
CHOICES = {
    "operation": OPERATIONS,
    "metric": ("cosine", "dot", "l2"),
    "storage": ("float32", "float16", "bfloat16"),
    "arrays": ("host", "device"),
    "filter": ("none", *FILTERS),
    "real": ("no", *real_data.KINDS),
}


@dataclass(frozen=True)
class Shape:
    """Its text is the operation, then `name=value` for each field that is not at its default."""

    operation: str
    #: Stored rows or patterns. For fusion, the width of the output.
    rows: int = 1000
    dim: int = 384
    #: For a write, the rows of each call.
    queries: int = 1
    #: For a range, the mean number of hits.
    k: int = 10
    metric: str = "cosine"
    storage: str = "float32"
    #: Where the queries are and the results go: NumPy's memory, or the device's.
    arrays: str = "host"
    #: "equal" and "unequal" test an attribute that has one of `tenants` values at random.
    filter: str = "none"
    tenants: int = 1
    #: The ids in a list to score, to search among or to exclude.
    listed: int = 1
    #: 1 if each query has a condition or a list of its own.
    own: int = 0
    #: Of a sum or a rank fusion; or the experts of a fusion.
    spaces: int = 1
    depth: int = 100
    #: Or the mean numbers of terms, if it is sparse.
    row_tokens: int = 1
    query_tokens: int = 1
    #: 1 if a kernel's stored side is prepared before the call.
    handle: int = 0
    #: 0 gives zero-mean rows, and 2 a median cosine of 0.8.
    offset: int = 0
    #: Or a kind of real query, on the real rows. The spaces take their columns one after another.
    real: str = "no"

    def __str__(self) -> str:
        values = [(field, getattr(self, field.name)) for field in fields(self)[1:]]
        changed = [f"{field.name}={value}" for field, value in values if value != field.default]
        return " ".join([self.operation, *changed])

    @classmethod
    def parse(cls, text: str) -> "Shape":
        operation, *words = text.split() or [""]
        given: dict[str, Any] = {"operation": operation}
        for name, _, value in (word.partition("=") for word in words):
            if name not in cls.__dataclass_fields__:
                raise ValueError(f"a shape has no field {name!r}")
            given[name] = value if name in CHOICES else int(value)
        for name, choices in CHOICES.items():
            if given.get(name, choices[0]) not in choices:
                raise ValueError(f"{name} is {given[name]!r}, not one of {', '.join(choices)}")
        return cls(**given)

    @property
    def lines(self) -> int:
        """Of the result."""
        return self.rows if self.operation == "graph" else self.queries

    @property
    def is_one_shot(self) -> bool:
        return self.operation == "knn" or (self.operation in KERNELS and not self.handle)

    def fits(self, limits: "Limits") -> bool:
        if self.operation == "sparse":
            # Drawing a term takes longer than a value, and the plain ways make the queries dense.
            terms, width = self.rows * self.row_tokens, max(self.rows, self.dim)
            return 16 * max(terms, self.queries * max(width, terms // 16)) <= limits.values
        stored = self.rows * self.row_tokens * self.spaces * self.dim
        asked = self.lines * self.query_tokens * self.spaces * self.dim
        if self.operation in WRITES:
            return stored <= limits.values and asked <= limits.results
        read = self.listed if self.operation == "score" else self.rows
        pairs = self.lines * self.query_tokens * read * self.row_tokens * self.spaces
        widths = {"score": self.listed, "similarity": self.rows, "fusion": self.rows}
        results = self.lines * max(widths.get(self.operation, self.k), self.own * self.listed)
        gathered = self.own * self.lines * self.listed * self.row_tokens * self.spaces * self.dim
        uploaded = asked + self.is_one_shot * stored if self.arrays == "host" else 0
        return (
            max(stored, asked, pairs, gathered) <= limits.values
            and pairs * self.dim <= limits.products
            and max(results, uploaded // 4) <= limits.results
        )

    def shrunk(self, limits: "Limits") -> "Shape":
        """With fewer rows and queries, until it fits."""
        shape = self
        while not shape.fits(limits):
            name = "rows" if shape.rows > shape.queries else "queries"
            halved: dict[str, Any] = {name: getattr(shape, name) // 2}
            shape = replace(shape, **halved)
            shape = replace(shape, k=min(shape.k, shape.rows), listed=min(shape.listed, shape.rows))
        return shape


@dataclass(frozen=True)
class Limits:
    """They keep one call of the plain way to some tens of milliseconds."""

    values: float
    products: float
    results: float


LIMITS = {"cuda": Limits(1e9, 6e11, 1e7), "cpu": Limits(4e7, 3e9, 2e6)}
SMOKE_LIMITS = Limits(2e6, 1e8, 2e5)
USUAL_DIMS = 64, 128, 256, 384, 512, 768, 1024, 1536, 3072


def _between(chance: random.Random, least: int, most: int) -> int:
    """Each order of magnitude is as likely as another."""
    return round(math.exp(chance.uniform(math.log(least), math.log(max(least, most)))))


def _filter(chance: random.Random, operation: str, rows: int, queries: int) -> dict[str, Any]:
    kind = chance.choice(FILTERS)
    own = int(queries > 1 and operation != "graph" and chance.random() < 0.5)
    if kind in ("equal", "unequal"):
        return {"filter": kind, "own": own, "tenants": _between(chance, 2, min(1000, rows // 20))}
    listed = _between(chance, 10 if kind == "among" else 1, min(100_000, rows // 2))
    return {"filter": kind, "own": own, "listed": listed}


def _draw_sparse(chance: random.Random, rows: int, queries: int) -> Shape:
    """As SPLADE gives them, or as BM25 does with hashed words."""
    dim, row_terms, query_terms = chance.choice(((30522, 400, 100), (1 << 20, 100, 10)))
    return Shape(
        "sparse",
        rows=rows,
        dim=dim,
        queries=queries,
        k=min(rows // 2, chance.choice((1, 10, 10, 100, 1000))),
        metric=chance.choice(CHOICES["metric"][:2]),
        row_tokens=_between(chance, row_terms // 8, row_terms),
        query_tokens=_between(chance, query_terms // 8, query_terms),
    )


def _draw_rich_query(chance: random.Random, operation: str, rows: int, queries: int) -> Shape:
    shape = Shape(operation, rows, chance.choice(USUAL_DIMS), queries, offset=chance.choice((0, 2)))
    if operation == "each":
        listed = _between(chance, 1, min(rows, 1000))
        return replace(shape, spaces=_between(chance, 2, 15), listed=listed)
    if operation == "groups":
        tenants = _between(chance, 20, rows // 5)
        return replace(shape, tenants=tenants, k=min(tenants // 2, chance.choice((1, 10, 10, 100))))
    return replace(shape, tenants=_between(chance, 3, 1000), k=chance.choice((1, 10, 10, 50)))


def _draw(chance: random.Random, operation: str, backend: str) -> Shape:
    rows = _between(chance, 100, 100_000 if operation == "maxsim" else 4_000_000)
    queries = 1 if chance.random() < 0.35 else _between(chance, 2, chance.choice((256, 100_000)))
    if operation in RICH_QUERIES:
        return _draw_rich_query(chance, operation, rows, queries)
    if operation == "sparse":
        return _draw_sparse(chance, rows, queries)
    drawn: dict[str, Any] = {
        "rows": rows,
        "dim": chance.choice(USUAL_DIMS) if chance.random() < 0.75 else _between(chance, 8, 2048),
        "queries": 1 if operation == "graph" else queries,
        "offset": chance.choice((0, 2)),
    }
    device_share = 0.7 if operation in KERNELS else 0.3
    if backend == "cuda" and operation not in ("range", "graph") and chance.random() < device_share:
        drawn["arrays"] = "device"
    if operation in KERNELS:
        drawn["handle"] = chance.randrange(2)
        if operation == "fusion":
            drawn |= {"rows": chance.choice(USUAL_DIMS), "spaces": chance.randint(2, 12)}
        return Shape(operation, **drawn)
    is_combined = operation in ("sum", "ranks", "maxsim")
    drawn["metric"] = chance.choice(CHOICES["metric"][: 2 if is_combined else 3])
    if operation != "knn":
        drawn["storage"] = chance.choices(CHOICES["storage"], (4, 1, 1))[0]
    if operation in WRITES:
        drawn["queries"] = min(queries, rows // 20)
        return Shape(operation, **drawn)
    if operation == "score":
        listed = _between(chance, 1, min(rows, 100_000))
        return Shape(operation, listed=listed, own=chance.randrange(min(queries, 2)), **drawn)
    usual_k = chance.choice((1, 10, 10, 100))
    drawn["k"] = min(rows // 2, usual_k if chance.random() < 0.6 else _between(chance, 1, 10_000))
    if operation in ("sum", "ranks"):
        drawn["spaces"] = _between(chance, 2, 15)
    if operation == "ranks":
        drawn["depth"] = min(rows, max(drawn["k"], chance.choice((100, 1000))))
    if operation == "maxsim":
        drawn["dim"] = chance.choice((48, 64, 96, 128, 128, 128))
        drawn |= {"row_tokens": _between(chance, 4, 512), "query_tokens": _between(chance, 4, 64)}
    if operation != "knn" and chance.random() < 0.5:
        drawn |= _filter(chance, operation, rows, queries)
    return Shape(operation, **drawn)


def draw(seed: int, backend: str, limits: Limits, operations: list[str]) -> Iterator[Shape]:
    """Endless. The operations take turns, and one that is listed twice gets two."""
    chance = random.Random(seed)
    for operation in itertools.cycle(operations):
        while not (shape := _draw(chance, operation, backend)).fits(limits):
            pass
        yield shape
