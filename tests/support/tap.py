"""Test Anything Protocol output for the tests that are written in Python."""

import os
import sys

_results = []


def ok(passed, name, detail=""):
    _results.append(bool(passed))
    print(f"{'' if passed else 'not '}ok {len(_results)} - {name}", flush=True)
    if not passed:
        for line in str(detail).splitlines()[-30:]:
            print(f"# {line}", flush=True)


def skip(what, reason):
    ok(True, f"{what} # SKIP {reason}")


def skip_gpu(what, reason):
    if os.environ.get("CGRT_REQUIRE_GPU") == "1":
        ok(False, f"{what} cannot run, and CGRT_REQUIRE_GPU is set: {reason}")
    else:
        skip(what, reason)


def done():
    print(f"1..{len(_results)}")
    sys.exit(0 if all(_results) else 1)
