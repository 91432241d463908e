#!/usr/bin/env python3
"""The subcommands of `cgrt`, against NumPy in float64."""

import gzip
import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from support import tap
from support.command import DATA, backends, close, cosines, has_data, refuses, run, table

rng = np.random.default_rng(2)
FUSE = ["fuse", "x.npy", "--gates", "gates.npy", "--weights", "weights.npy"]

# Peak requested bytes, and PyTorch's peak reserved over that with expandable segments.
TRACES = {
    "gpt2-train": (15_498_116_156, 1.004),
    "gpt2-generate": (4_161_009_181, 1.081),
    "bert-embed": (2_491_451_332, 1.275),
}


def saved(path, *shape):
    np.save(path, rng.normal(0.1, 0.2, shape).astype(np.float32))
    return np.load(path).astype(np.float64)


def softmax(scores, axis):
    weights = np.exp(scores - scores.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def test_kernels(backend):
    queries, corpus = saved("q.npy", 21, 40), saved("c.npy", 33, 40)
    printed = table(run("similarity", "q.npy", "c.npy", backend=backend))
    quiet = run("similarity", "-o", "s.npy", "q.npy", "c.npy", backend=backend)
    same = np.array_equal(np.load("s.npy"), printed.astype(np.float32)) and not quiet.stdout
    tap.ok(close(printed, cosines(queries, corpus)) and same, f"{backend}: similarity", quiet)

    words = ["hopfield", "c.npy", "q.npy", "--beta=3", "--steps", 2, "--attention", "a.npy"]
    printed = table(run(*words, backend=backend))
    attention = softmax(3 * softmax(3 * queries @ corpus.T, 1) @ corpus @ corpus.T, 1)
    right = close(printed, attention @ corpus) and close(np.load("a.npy"), attention)
    tap.ok(right, f"{backend}: hopfield")

    x, gates, weights = saved("x.npy", 7, 30), saved("gates.npy", 3, 9), saved("weights.npy", 30, 9)
    want = x @ (np.repeat(softmax(gates, 0), [16, 4, 10], axis=0) * weights)
    tap.ok(close(table(run(*FUSE, "--dims", "16,4,10", backend=backend)), want), f"{backend}: fuse")

    info = json.loads(run("info", "--json", backend=backend).stdout)
    tap.ok(info["backend"] == backend and info["fallback_reason"] is None, f"{backend}: info", info)
    if backend == "cpu":
        features = "gpudirect_storage", "gpudirect_rdma", "dma_buf", "shared_descriptors"
        tap.ok(
            all(info[name].startswith("no: ") for name in features), "cpu: no GPU features", info
        )
    if has_data(f"{backend}: ada-002 embeddings"):
        path = DATA / "embeddings/products_ada002.npy"
        got = table(run("similarity", path, path, backend=backend))
        tap.ok(close(got, cosines(np.load(path), np.load(path))), f"{backend}: ada-002 embeddings")


def test_command_line():
    hidden = dict(os.environ, CUDA_VISIBLE_DEVICES="", CGRT_FALLBACK="host")
    result = run("info", "--json", backend="auto", env=hidden)
    reason = json.loads(result.stdout)["fallback_reason"]
    tap.ok(reason and reason in result.stderr, "a fallback tells and logs its reason", result)
    tap.ok(re.fullmatch(r"cgrt \d+\.\d+\.\d+\n", run("--version").stdout), "--version")
    tap.ok("cgrt similarity QUERIES CORPUS" in run("--help").stdout, "--help")
    refuses("an unknown command", ["frobnicate"], "frobnicate")
    refuses("an unknown option", ["info", "--fast"], "--fast")
    refuses("an unknown letter", ["info", "-zk1"], "-z")
    refuses("a value for a switch", ["info", "--json=1"], "--json takes no value")
    refuses("a missing value", ["search", "c.npy", "q.npy", "-k"], "-k needs a value")
    spellings = ["-k", "2"], ["-k2"], ["-k=2"]
    lines = {run("search", "c.npy", *k, "q.npy").stdout.count("\n") for k in spellings}
    tap.ok(lines == {1 + 2 * 21}, "-k 2, -k2 and -k=2 are the same", lines)
    refuses("a missing argument", ["similarity", "q.npy"], "takes 2 files")
    refuses("a missing beta", ["hopfield", "c.npy", "q.npy"], "needs --beta")
    refuses("a beta of nan", ["hopfield", "c.npy", "q.npy", "--beta", "nan"], "finite")
    refuses("a wrong sum of dims", [*FUSE, "--dims", "16,4,11"], "x.npy", "adds up to 31")
    refuses("a wrong expert count", [*FUSE, "--dims", "16,14"], "gates.npy", "2 experts")
    refuses("a bad list of dims", [*FUSE, "--dims", "16,,14"], "commas")
    refuses("an unwritable output", ["similarity", "q.npy", "c.npy", "-o", "no/s.npy"], "no/s.npy")

    before = Path("s.npy").read_bytes()
    failing = ["hopfield", "c.npy", "q.npy", "--beta", "1e300", "-o", "s.npy"]
    refuses("a beta past float32", failing, "beta")
    tap.ok(Path("s.npy").read_bytes() == before, "a failure leaves an older output whole")
    with open("/dev/full", "w") as full:
        result = run("similarity", "q.npy", "c.npy", stdout=full)
    tap.ok(result.returncode == 1 and "No space" in result.stderr, "a full disk is an error")
    np.save("none.npy", np.zeros((0, 40)))
    run("similarity", "none.npy", "c.npy", "-o", "s.npy")
    tap.ok(np.load("s.npy").shape == (0, 33), "no queries give an empty result")


def peaks(*words, **options):
    result = run("replay", *words, "--json", **options)
    return json.loads(result.stdout) if result.returncode == 0 else {"error": result.stderr}


def test_trace_files():
    plain = "op,id,bytes\nalloc,0,3000000\nalloc,1,100\nfree,0,3000000\nalloc,0,5000000\n"
    for name, text in [
        ("a plain trace", plain),
        ("a byte-order mark and CRLF", "\ufeff" + plain.replace("\n", "\r\n")),
        ("semicolons and blank rows", plain.replace(",", "; ").replace("\n", "\n;;\n")),
        ("no header, and no last line end", plain[12:-1].replace("free,0,3000000", "free,0")),
        ("sizes as floats", plain.replace("5000000", "5.0E6").replace(",100", ",100.0")),
        ("a named separator", "sep=|\n" + plain.replace(",", "|").replace("100", "1,00e+02")),
        ("other columns", 'Bytes,note,"OP",id\n5000000,"a, b",Alloc,0x7f\n100,,alloc,0x80\n'),
    ]:
        Path("t.csv").write_bytes(text.encode())
        tap.ok(peaks("t.csv").get("peak_requested") == 5000100, name, peaks("t.csv"))
    result = run("replay", "-", "--svg", "t.svg", input=plain)
    lines = ElementTree.parse("t.svg").findall("{http://www.w3.org/2000/svg}polyline")
    tap.ok("peak_reserved\t" in result.stdout and len(lines) == 2, "a plot of both peaks")
    for name, text, words in [
        ("a double free", plain + "free,1,\nfree,1,\n", ["line 7", "not allocated"]),
        ("an id in use", plain + "alloc,1,5\n", ["line 6", "since line 3"]),
        ("a negative size", plain + "alloc,2,-5\n", ["line 6", '"-5"']),
        ("a thousands separator", plain + "alloc,2,1,024\n", ["line 6", "4 fields"]),
        ("part of a byte", plain + "alloc,2,1.55e1\n", ["line 6", '"1.55e1"']),
        ("one or a thousand", plain + "alloc,2,1.000\n", ["line 6", '"1.000"']),
        ("a size past 64 bits", plain + "alloc,2,2e19\n", ["line 6", "2^64"]),
        ("an unknown op", plain + "grow,2,5\n", ["line 6", "alloc or free"]),
        ("a trace over its limit", plain + "alloc,2,9000000\n", ["line 6", "limit"]),
    ]:
        Path("t.csv").write_text(text)
        refuses(name, ["replay", "t.csv", "--limit", 10000000, "--svg", "u.svg"], "t.csv", *words)


def test_recorded_traces(backend):
    for name, (requested, pytorch_ratio) in TRACES.items():
        Path("t.csv").write_bytes(gzip.decompress((DATA / f"traces/{name}.csv.gz").read_bytes()))
        free = peaks("t.csv", backend=backend)
        tight = free.get("peak_requested") == requested and free["ratio"] <= pytorch_ratio + 0.01
        tap.ok(tight, f"{backend}: {name} reserves {free.get('ratio')} times its peak", free)
        limit = int(requested * 1.05)
        limited = peaks("t.csv", "--limit", limit, backend=backend)
        fits = limited.get("peak_reserved", limit + 1) <= limit
        tap.ok(fits, f"{backend}: {name} completes within 1.05 times", limited)


def test_bench_memory(backend):
    result = run("bench", "memory", backend=backend)
    rows = [line for line in result.stdout.splitlines() if line.startswith("  ")]
    figures = {line[:30].strip(): line[30:].split() for line in rows}
    timed = len(rows) == 21 and all(float(f) > 0 for line in rows[:14] for f in line[30:].split())
    timed = timed and 1 <= float(figures["mixed sizes, best fit"][2]) < 1.5
    before, live, _, trimmed = map(int, figures.get("growth", [1] * 4))
    tap.ok(timed and before == trimmed == 0 < live, f"{backend}: bench memory", result)


for each in backends():
    test_bench_memory(each)
    test_kernels(each)
    if has_data(f"{each}: recorded traces"):
        test_recorded_traces(each)
test_command_line()
test_trace_files()
tap.done()
