#!/usr/bin/env python3
"""libcgrt-mpi and `cgrt-mpi`, on one to four ranks of this machine."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
from support import tap
from support.command import COMMAND, DATA, HERE, backends, has_data, run
from support.mpi import SETTINGS

MPI_COMMAND = f"{COMMAND}-mpi"
RANKS_PROGRAM = Path(os.environ.get("CGRT_TEST_PROGRAMS", "."), "mpi_ranks")
TAGS = "--ids", "ids.npy", "--attribute", "group=groups.npy"


def mpirun(ranks, *words, **variables):
    return subprocess.run(
        ["mpirun", "-n", str(ranks), *map(str, words)],
        capture_output=True,
        text=True,
        env=os.environ | SETTINGS | variables,
        timeout=300,
        check=False,
    )


def prints_the_same(ranks, backend, *words):
    alone = run("search", *words, backend=backend)
    together = mpirun(ranks, MPI_COMMAND, "search", *words, "--backend", backend)
    same = together.returncode == alone.returncode == 0 and together.stdout == alone.stdout
    notes = together.stderr.count("no hits") == alone.stderr.count("no hits")
    tap.ok(
        same and notes,
        f"{backend}: {ranks} ranks print what one does for {Path(words[0]).name}",
        together,
    )


def fails_once(name, result, *texts):
    lines = [line for line in result.stderr.splitlines() if line.startswith("cgrt-mpi: ")]
    clear = len(lines) == 1 and all(text in lines[0] for text in texts)
    tap.ok(result.returncode in (1, 2) and clear and "query" not in result.stdout, name, result)


def test_library(backend):
    for ranks in 1, 2, 3, 4:
        result = mpirun(ranks, RANKS_PROGRAM, CGRT_TEST_BACKEND=backend)
        lines = [line for line in result.stdout.splitlines() if line.startswith(("ok", "not ok"))]
        for line in lines:
            tap.ok(line.startswith("ok"), f"{ranks} ranks: {line.split(' - ', 1)[1]}", result)
        tap.ok(result.returncode == 0 and len(lines) >= 6, f"{backend}: {ranks} ranks end", result)


def make_files():
    rng = np.random.default_rng(5)
    corpus, queries = rng.integers(-2, 3, (1001, 6)), rng.normal(1, 1, (1030, 6))
    queries[3, 0] = np.nan
    np.save("corpus.npy", corpus)
    np.save("three.npy", corpus[:3])
    np.save("queries.npy", queries)
    run("index", "build", "corpus.npy", "-o", "half.index", "--metric", "l2", "--storage", "f16")
    run("index", "build", "three.npy", "-o", "three.index")
    np.save("units.npy", np.eye(3))
    np.save("ids.npy", rng.permutation(1001) + 5000)
    np.save("groups.npy", rng.integers(0, 5, 1001))
    np.savetxt("hidden.txt", np.arange(5000, 5300), "%d")
    run("index", "build", "corpus.npy", "-o", "tagged.index", *TAGS)


def test_command(backend):
    for ranks, metric in (1, "cosine"), (2, "dot"), (3, "l2"), (4, "cosine"):
        prints_the_same(ranks, backend, "corpus.npy", "queries.npy", "-k", 10, "--metric", metric)
    for corpus in "three.npy", "half.index", "three.index":
        prints_the_same(4, backend, corpus, "queries.npy")
    filters = "--where", "group in 1,3", "--exclude", "hidden.txt", "--threshold", 0.8
    prints_the_same(3, backend, "corpus.npy", "queries.npy", *TAGS, *filters)
    prints_the_same(3, backend, "tagged.index", "queries.npy", *filters, "--json", "--rows", "host")
    prints_the_same(2, backend, HERE / "data/version-1.index", "units.npy", "-k", 3000)
    words = "search", "three.index", "queries.npy", "--backend", backend
    result = mpirun(2, MPI_COMMAND, *words, "-o", "hits.tsv")
    same = Path("hits.tsv").read_text() == run(*words).stdout and not result.stdout
    tap.ok(same, f"{backend}: the first rank writes the file", result)
    if has_data(f"{backend}: SIFT on four ranks"):
        files = DATA / "sift/base_u8.npy", DATA / "sift/query.fvecs"
        prints_the_same(4, backend, *files, "-k", 100, "--metric", "l2")


def test_failures():
    search = MPI_COMMAND, "--backend", "cpu", "search"
    rows = np.ones((100, 6))
    rows[70, 1] = np.inf
    np.save("bad.npy", rows)
    result = mpirun(4, *search, "bad.npy", "queries.npy")
    fails_once("a bad row in one slice stops every rank", result, "rank 2", "bad.npy: row 70")
    damaged = bytearray(Path("half.index").read_bytes())
    damaged[-20] ^= 1
    Path("bad.index").write_bytes(damaged)
    result = mpirun(3, *search, "bad.index", "queries.npy")
    fails_once("so does damage in one slice of an index", result, "bad.index", "checksum")
    result = mpirun(2, *search, "none.npy", "queries.npy")
    fails_once("a missing file is named once", result, "none.npy")
    result = mpirun(
        1, *search, "corpus.npy", "queries.npy", ":", *search, "none.npy", "queries.npy"
    )
    fails_once("also if only one rank misses it", result, "rank 1", "none.npy")
    result = mpirun(2, *search, "corpus.npy")
    fails_once("and so is a wrong command line", result, "cgrt-mpi search CORPUS QUERIES")
    tap.ok(mpirun(2, MPI_COMMAND, "--help").stdout.count("Usage") == 1, "help is printed once")


if not RANKS_PROGRAM.exists() or not shutil.which("mpirun"):
    tap.skip_gpu("MPI", "this build has no MPI, or there is no mpirun")
    tap.done()
make_files()
for each in backends():
    test_library(each)
    test_command(each)
test_failures()
tap.done()
