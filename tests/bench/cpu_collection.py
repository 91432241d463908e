"""cgrt.Collection beside Chroma, LanceDB and Qdrant's local mode, each in a folder on the disk."""

import functools
import importlib
import itertools
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from harness import Library
from results import Result, checked

ROWS = int(os.environ.get("CGRT_BENCH_COLLECTION_ROWS", 100_000))
DIM, BATCH, K, LANGUAGES, SEARCH_SECONDS = 384, 1000, 10, 10, 2
#: A store that fills within this factor of the fastest peer is filled so many times.
CLOSE, FILLS = 3, 5


class Batch(NamedTuple):
    keys: list[str]
    vectors: Any
    texts: list[str]
    metadata: list[dict[str, Any]]


#: Takes a vector and a language, and returns (key, text, metadata) for each hit.
Search = Callable[[Any, str], list[Any]]


def ours(folder: str, batches: list[Batch]) -> Search:
    cgrt = importlib.import_module("cgrt")
    notes = cgrt.Collection(f"{folder}/notes.db", DIM, fields={"lang": str}, device="cpu")
    for batch in batches:
        notes.upsert(*batch)
    return lambda vector, lang: notes.search(vector, K, where=[("lang", "==", lang)])


def chroma(folder: str, batches: list[Batch]) -> Search:
    import chromadb

    client = chromadb.PersistentClient(folder, chromadb.Settings(anonymized_telemetry=False))
    options = {"embedding_function": None, "metadata": {"hnsw:space": "cosine"}}
    notes = client.create_collection("notes", **options)
    for keys, vectors, texts, metadata in batches:
        notes.add(keys, vectors, metadata, texts)

    def search(vector: Any, lang: str) -> list[Any]:
        found = notes.query([vector], n_results=K, where={"lang": lang})
        return [*zip(found["ids"][0], found["documents"][0], found["metadatas"][0], strict=True)]

    return search


def lance(folder: str, batches: list[Batch], has_indexes: bool = False) -> Search:
    import lancedb
    import pyarrow as pa

    database, notes = lancedb.connect(folder), None
    for keys, vectors, texts, metadata in batches:
        table = pa.Table.from_pylist(metadata).append_column("key", [keys])
        table = table.append_column("text", [texts])
        table = table.append_column(
            "vector", pa.FixedSizeListArray.from_arrays(vectors.ravel(), DIM)
        )
        if notes is None:
            notes = database.create_table("notes", table)
        else:
            notes.add(table)
    assert notes is not None
    if has_indexes:
        notes.optimize()
        notes.create_index("cosine", index_type="IVF_SQ")
        notes.create_scalar_index("lang", index_type="BITMAP")

    def search(vector: Any, lang: str) -> list[Any]:
        query = notes.search(vector).distance_type("cosine").where(f"lang = '{lang}'").limit(K)
        found = query.select(["key", "text", "lang", "year", "_distance"]).to_list()
        return [(hit["key"], hit["text"], hit) for hit in found]

    return search


def qdrant(folder: str, batches: list[Batch]) -> Search:
    from qdrant_client import QdrantClient, models

    client = QdrantClient(path=folder)
    client.create_collection("notes", models.VectorParams(size=DIM, distance="Cosine"))
    for keys, vectors, texts, metadata in batches:
        payloads = [each | {"text": text} for each, text in zip(metadata, texts, strict=True)]
        points = models.Batch(ids=[*map(int, keys)], vectors=vectors.tolist(), payloads=payloads)
        client.upsert("notes", points)

    def search(vector: Any, lang: str) -> list[Any]:
        condition = models.FieldCondition(key="lang", match=models.MatchValue(value=lang))
        only = models.Filter(must=[condition])
        found = client.query_points("notes", vector, query_filter=only, limit=K).points
        return [(str(hit.id), hit.payload["text"], hit.payload) for hit in found]

    return search


STORES: dict[str, Callable[[str, list[Batch]], Search]] = {
    "cgrt": ours,
    "Chroma": chroma,
    "LanceDB": lance,
    "LanceDB with indexes": functools.partial(lance, has_indexes=True),
    "Qdrant": qdrant,
}


class Timing(NamedTuple):
    #: Up to the end of the first search, so that no store can put work off.
    add_seconds: float
    search_us: float
    recall: float


def _batches(vectors: Any, rng: Any) -> list[Batch]:
    """Texts of 30 words, whose frequencies follow Zipf's law."""
    chances = 1 / np.arange(1, 30_001)
    words = rng.choice(len(chances), (ROWS, 30), p=chances / chances.sum())
    columns: tuple[Any, ...] = (
        [str(row) for row in range(ROWS)],
        vectors,
        [" ".join(f"w{word}" for word in text) for text in words.tolist()],
        [{"lang": f"l{row % LANGUAGES}", "year": 2000 + row % 27} for row in range(ROWS)],
    )
    return [Batch(*(each[i : i + BATCH] for each in columns)) for i in range(0, ROWS, BATCH)]


def _time(
    fill: Callable[[str, list[Batch]], Search], batches: Any, queries: Any, best: Any
) -> Timing:
    # Not in /tmp, where a sync may be free.
    with tempfile.TemporaryDirectory(dir=".") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        begun = time.perf_counter()
        search = fill(folder, batches)
        search(queries[0], "l0")
        filled = time.perf_counter()
        times, recalls = [], []
        for i in itertools.cycle(range(LANGUAGES)):
            asked = time.perf_counter()
            hits = search(queries[i], f"l{i}")
            times.append(time.perf_counter() - asked)
            recalls.append(np.isin(best[i], [int(hit[0]) for hit in hits]).mean())
            if len(times) >= LANGUAGES and asked > filled + SEARCH_SECONDS:
                break
        del search
    return Timing(filled - begun, statistics.median(times) * 1e6, np.mean(recalls))


@functools.cache
def _timings() -> dict[str, Timing]:
    rng = np.random.default_rng(1)
    vectors, queries = (rng.standard_normal((n, DIM), np.float32) for n in (ROWS, LANGUAGES))
    batches = _batches(vectors, rng)
    scores = vectors @ queries.T.astype(float) / np.linalg.norm(vectors, axis=1)[:, None]
    best = [i + LANGUAGES * np.argsort(-scores[i::LANGUAGES, i])[:K] for i in range(LANGUAGES)]
    for module in "cgrt.collection", "chromadb", "lancedb", "qdrant_client":
        importlib.import_module(module)
    timings = {name: _time(fill, batches, queries, best) for name, fill in STORES.items()}
    cut = CLOSE * min(timings[name].add_seconds for name in STORES if name != "cgrt")
    for name in [name for name in STORES if timings[name].add_seconds <= cut] * (FILLS - 1):
        again = _time(STORES[name], batches, queries, best)
        timings[name] = Timing(*map(min, timings[name], again))
    checked(1 - timings["cgrt"].recall)
    return timings


def _speed_up(measure: str, unit: str) -> Result:
    mine, *peers = (getattr(timing, measure) for timing in _timings().values())
    notes = [
        f"{name}: {getattr(timing, measure):.4g} {unit}, recall {timing.recall:.2f}"
        for name, timing in _timings().items()
    ]
    return Result(min(peers) / mine, "speed-up", mine, min(peers), unit, notes=notes)


def search(_: Library) -> Result:
    return _speed_up("search_us", "us")


def add(_: Library) -> Result:
    return _speed_up("add_seconds", "s")
