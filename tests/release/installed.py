"""What the checks of an installed cgrt share. They find it through pkg-config."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))
from support import tap  # noqa: E402, F401

_scratch = tempfile.TemporaryDirectory()
SCRATCH = Path(_scratch.name)


def run(*words, text=None):
    return subprocess.run(
        list(map(str, words)), input=text, capture_output=True, text=True, cwd=SCRATCH, check=False
    )


def output(*words, text=None):
    result = run(*words, text=text)
    if result.returncode != 0:
        sys.exit(f"Bail out! {words[0]} failed: {result.stdout}{result.stderr}")
    return result.stdout


def pkg_config(*words):
    return output("pkg-config", *words).split()


INCLUDE = Path(*pkg_config("--variable=includedir", "cgrt"))
LIBDIR = Path(*pkg_config("--variable=libdir", "cgrt"))
PACKAGES = sorted(path.stem for path in LIBDIR.glob("pkgconfig/cgrt*.pc"))
CFLAGS = [*pkg_config("--cflags", *PACKAGES), "-DOMPI_SKIP_MPICXX"]
STRICT = ["-pedantic", "-Werror", "-Wall", "-Wextra"]


def check_syntax(source, *flags, compiler="cc", language="c"):
    return run(compiler, "-x", language, "-fsyntax-only", *flags, *CFLAGS, "-", text=source)


def declarations(folder):
    """Each function of libcgrt's headers in `folder`, by name."""
    headers = (folder / "cgrt" / header.name for header in (ROOT / "include/cgrt").glob("*.h"))
    text = "".join(header.read_text() for header in headers)
    found = re.finditer(r"^CGRT_API [^;(]*?(\w+)\([^;]*", text, re.M)
    return {match[1]: match[0] for match in found}
