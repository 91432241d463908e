#!/usr/bin/env python3
"""`cgrt selftest --json`, on each backend."""

import json

from support import tap
from support.command import backends, run

PATHS = {"cpu": {"cpu"}, "cuda": {"hopper", "mma", "portable", "library"}}
SUBJECTS = "similarity", "hopfield", "fusion", "search", "pool", "transfer"

for backend in backends():
    result = run("selftest", "--json", backend=backend)
    report = json.loads(result.stdout)
    checks = report["checks"]
    failed = [check for check in checks if check["result"] == "FAILED"]
    passed = [check for check in checks if check["result"] == "ok"]
    tap.ok(
        result.returncode == 0 and not failed and report["passed"] == len(passed),
        f"{backend}: every check passes",
        failed,
    )
    tap.ok(
        {check["path"] for check in checks} == PATHS[backend] | {None}
        and all(any(subject in check["check"] for check in passed) for subject in SUBJECTS),
        f"{backend}: they cover every path and subject",
    )
    tap.ok(
        all(check["error"] <= 1e-5 and check["microseconds"] > 0 for check in passed),
        f"{backend}: each has its error and its time",
    )
tap.done()
