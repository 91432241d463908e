"""Does a job with cgrt, from Python, from C (caller.c) or from Rust (rust/src/lib.rs)."""

import ctypes
import functools
import importlib
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from harness import POINTER, U64, Library, argument
from host_costs import HERE, output_of
from job import Answer, Job
from results import BETA
from shapes import CHOICES, KERNELS, LANGUAGES, WRITES, Shape


class Caller:
    #: Does the job once, and returns when its results are there.
    call: Callable[[], Any]

    def answer(self, returned: Any) -> Answer:
        raise NotImplementedError

    def row_count(self) -> int:
        raise NotImplementedError

    def keep_asking(self, query: int, until: float, ends: Any) -> None:
        """Asks one query alone until that monotonic time, and notes when each answer came."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class PythonCaller(Caller):
    def __init__(self, job: Job) -> None:
        self.job, self.shape = job, job.shape
        self.cgrt: Any = importlib.import_module("cgrt")
        self.index: Any = None
        self.asked: Any = job.given(job.asked) if job.shape.operation != "graph" else None
        self.lone_answers: dict[int, Any] = {}
        if job.shape.operation in (*KERNELS, "knn"):
            call = self._without_index()
        else:
            self._fill_index()
            call = self._writer() if job.shape.operation in WRITES else self._reader()
        self.call = call
        if job.backend == "cuda" and job.shape.arrays == "device":
            wait = torch.cuda.current_stream().synchronize
            self.call = lambda: (call(), wait())[0]

    def _by_space(self, vectors: Any, tokens: int) -> Any:
        if self.shape.operation == "maxsim":
            return {"0": vectors[0].reshape(-1, tokens, self.shape.dim)}
        return {str(i): it for i, it in enumerate(vectors)} if len(vectors) > 1 else vectors[0]

    def _fill_index(self) -> None:
        job, shape = self.job, self.shape
        space = self.cgrt.Space(
            shape.dim, shape.metric, storage=shape.storage, tokens=shape.operation == "maxsim"
        )
        attributes = {} if job.tenants is None else {"tenant": job.tenants}
        spaces = {str(i): space for i in range(shape.spaces)}
        self.index = self.cgrt.Index(spaces=spaces, attributes=list(attributes), device=job.backend)
        rows = self._by_space(job.stored, shape.row_tokens)
        self.index.add(np.arange(shape.rows), rows, attributes=attributes or None)
        # The CPU would otherwise train while it is timed.
        if shape.real != "no":
            self.index.optimize()

    def _without_index(self) -> Callable[[], Any]:
        job, shape, cgrt = self.job, self.shape, self.cgrt
        queries, stored = self.asked[0], job.given(job.stored[0])
        options: dict[str, Any] = {"beta": BETA} if shape.operation == "hopfield" else {}
        held = [stored]
        if shape.operation == "knn":
            options = {"k": shape.k, "metric": shape.metric}
        if shape.operation == "fusion":
            held = [job.given(job.gates), stored, [shape.dim] * shape.spaces]
        device = {"device": job.backend} if shape.arrays == "host" else {}
        if shape.handle:
            handle = getattr(cgrt, shape.operation.title())(*held, **device)
            return functools.partial(handle, queries, **options)
        function = getattr(cgrt, "fuse" if shape.operation == "fusion" else shape.operation)
        return functools.partial(function, queries, *held, **options, **device)

    def _writer(self) -> Callable[[], Any]:
        write, ids = getattr(self.index, self.shape.operation), iter(self.job.lists)
        rows = [] if self.shape.operation == "remove" else [self.asked[0]]
        return lambda: write(next(ids), *rows)

    def _filter(self, lists: Any) -> dict[str, Any]:
        """`lists` is one line for all queries, or a line for each."""
        kind = self.shape.filter
        if kind in ("equal", "unequal"):
            value = int(lists[0]) if lists.ndim == 1 else lists[:, 0].copy()
            return {"where": [("tenant", "==" if kind == "equal" else "!=", value)]}
        return {} if kind == "none" else {kind: lists}

    def _reader(self) -> Callable[[], Any]:
        job, shape, index = self.job, self.shape, self.index
        lists = job.lists if shape.own else job.lists[0]
        options = self._filter(lists)
        if shape.operation == "graph":
            return functools.partial(index.knn_graph, shape.k, **options)
        queries = self._by_space(self.asked, shape.query_tokens)
        if shape.operation == "score":
            return functools.partial(index.score, queries, lists)
        if shape.operation == "range":
            return functools.partial(index.range_search, queries, job.threshold, **options)
        if shape.spaces > 1:
            options["weights"] = dict(zip(queries, job.weights, strict=True))
        if shape.operation == "ranks":
            options |= {"fuse": "rrf", "depth": shape.depth}
        return functools.partial(index.search, queries, shape.k, **options)

    def answer(self, returned: Any) -> Answer:
        if self.lone_answers:
            lines = [self.lone_answers[query] for query in range(self.shape.queries)]
            return Answer(*map(np.stack, zip(*lines, strict=True)))
        if self.shape.operation == "range":
            return self.job.from_ranges(*returned)
        is_one_array = self.shape.operation in (*KERNELS, "score")
        return Answer(returned) if is_one_array else Answer(*returned)

    def row_count(self) -> int:
        return len(self.index)

    def keep_asking(self, query: int, until: float, ends: Any) -> None:
        options = self._filter(self.job.lists[query if self.shape.own else 0])
        search, vector, k = self.index.search, self.asked[0][query], self.shape.k
        for place in range(len(ends)):
            self.lone_answers[query] = search(vector, k, **options)
            ends[place] = end = time.monotonic()
            if end >= until:
                return

    def close(self) -> None:
        del self.call, self.index


class NativeJob(ctypes.Structure):
    _fields_ = [
        *((field.name, U64) for field in fields(Shape)),
        *((name, U64) for name in ("on_gpu", "width")),
        *((name, ctypes.c_double) for name in ("threshold", "beta")),
        *((name, POINTER) for name in ("stored", "asked", "gates", "ratings", "row_tenants")),
        *((name, POINTER) for name in ("lists", "ids", "scores")),
    ]


def _address(values: Any) -> int | None:
    if values is None:
        return None
    return int(values.ctypes.data if isinstance(values, np.ndarray) else values.data_ptr())


def _fail(code: Any, error: int) -> NoReturn:
    code.caller_explain.restype = ctypes.c_char_p
    raise RuntimeError(code.caller_explain(POINTER(error)).decode())


def invoke(code: Any, function: Any, *arguments: Any) -> None:
    function.restype = POINTER
    if error := function(*map(argument, arguments)):
        _fail(code, error)


class NativeCaller(Caller):
    def __init__(self, code: Any, job: Job) -> None:
        self.code, self.job, shape = code, job, job.shape
        # A graph's lists come to the host, whatever its peer does.
        is_on_host = shape.arrays == "host" or shape.operation in ("graph", *WRITES)
        size, device = (shape.lines, job.width), "cpu" if is_on_host else job.backend
        if shape.operation == "each":
            size = shape.lines, shape.spaces * job.width
        self.ids = torch.full(size, -1, device=device)
        self.scores = torch.full(size, torch.nan, device=device)
        self.asked = None if shape.operation == "graph" else job.given(job.asked)
        values = [(field.name, getattr(shape, field.name)) for field in fields(shape)]
        numbers = [CHOICES[name].index(it) if name in CHOICES else it for name, it in values]
        gates = job.gates if shape.operation == "fusion" else None
        self.stored = job.given(job.stored) if shape.operation == "knn" else job.stored
        inputs = self.stored, self.asked, gates, job.ratings, job.tenants, job.lists
        arrays = *inputs, self.ids, self.scores
        settings = job.backend == "cuda", job.width, job.threshold, BETA
        job.wait()
        self.state = POINTER()
        native = NativeJob(*numbers, *settings, *map(_address, arrays))
        try:
            invoke(code, code.caller_open, native, ctypes.byref(self.state))
        except RuntimeError:
            self.close()
            raise
        code.caller_call.restype = POINTER
        call, state = code.caller_call, self.state
        self.call = lambda: (error := call(state)) and _fail(code, error)

    def answer(self, returned: Any) -> Answer:
        invoke(self.code, self.code.caller_report, self.state)
        is_one_array = self.job.shape.operation in (*KERNELS, "score", "each")
        return Answer(self.scores, None if is_one_array else self.ids)

    def row_count(self) -> int:
        return int(self.answer(None).ids[0, 0])

    def keep_asking(self, query: int, until: float, ends: Any) -> None:
        arguments = self.state, query, np.array([until]), len(ends), ends
        invoke(self.code, self.code.caller_keep_asking, *arguments)

    def close(self) -> None:
        self.code.caller_close(self.state)


@functools.cache
def _c_code(prefix: Path) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O2", "-shared", "-fPIC", f"-I{prefix}/include", prefix / "lib/libcgrt.so.0"
        output_of(
            os.environ.get("CC", "cc"), HERE / "caller.c", *flags, "-o", f"{folder}/caller.so"
        )
        return ctypes.CDLL(f"{folder}/caller.so")


def rust_code() -> Any:
    return ctypes.CDLL(os.path.abspath(os.environ["CGRT_BENCH_RUST"]))


def languages_of(shape: Shape, backend: str) -> list[str]:
    """Those that have such a call. Rust needs CGRT_BENCH_RUST, the path of its built caller."""
    if shape.operation in KERNELS and backend == "cuda" and shape.arrays == "host":
        return ["python"]
    # In Rust, the results of these always come to the host.
    is_in_rust = shape.operation not in ("score", "knn") or shape.arrays == "host"
    return list(LANGUAGES[: 3 if is_in_rust and os.environ.get("CGRT_BENCH_RUST") else 2])


def open_caller(library: Library, language: str, job: Job) -> Caller:
    if language == "python":
        return PythonCaller(job)
    if language == "c":
        return NativeCaller(_c_code(library.prefix), job)
    return NativeCaller(rust_code(), job)
