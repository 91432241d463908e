#!/usr/bin/env python3
"""Programs that were written for the last release, on today's installed library, crates and
Python package.

They come from an archive of that commit, so that a tarball or a shallow clone can check them too.
With --record, it writes the archive. abi.py compares the exports and the ABI.
"""

import lzma
import os
import re
import shutil
import sys
import tarfile

from installed import LIBDIR, ROOT, SCRATCH, output, pkg_config, run, tap
from manual import test_c_examples

COMMIT = "06f641a"
ARCHIVE = ROOT / "tests/release/cgrt-0.2.0-api.tar.xz"
ARCHIVED = [
    *("README.md", "docs", "ffi/abi", "ffi/rust", "include", ":!*.svg", ":!ffi/rust/*/tests/*"),
    *("ffi/python/tests/conftest.py", "ffi/python/tests/test_manual.py"),
]
CRATE = ROOT / "ffi/rust/cgrt"
MANIFEST = """[package]
name = "user"
version = "0.1.0"
edition = "2021"
[dependencies]
cgrt = {{ path = "{}", features = ["half", "serde"] }}
"""


def unpack_release():
    shutil.unpack_archive(ARCHIVE, SCRATCH / "release")
    return SCRATCH / "release"


def archive_commit(path):
    output("git", "-C", ROOT, "archive", "--output", path, COMMIT, *ARCHIVED)


def files_in(path):
    with tarfile.open(path) as archive:
        return {it.name: archive.extractfile(it).read() for it in archive if it.isfile()}


def test_archive():
    name = f"{ARCHIVE.name} holds the files of commit {COMMIT}"
    if run("git", "-C", ROOT, "cat-file", "-e", COMMIT + "^{commit}").returncode != 0:
        tap.skip(name, "this clone does not have that commit")
        return
    archive_commit(SCRATCH / "commit.tar")
    tap.ok(files_in(SCRATCH / "commit.tar") == files_in(ARCHIVE), name)


def pages_of(release):
    return release / "README.md", *sorted(release.glob("docs/*.md"))


def test_c(release):
    headers = {"its own": [f"-I{release}/include"], "today's": pkg_config("--cflags", "cgrt")}
    libraries = [*pkg_config("--libs", "cgrt"), "-lm"]
    for example, expected in ("demo", r"recalls:.*\n?.*house key"), ("pipeline", r"\w"):
        folder = release / "docs" / example
        for whose, flags in headers.items():
            output("cc", "-O1", *flags, *folder.glob("*.c"), "-o", example, *libraries)
            result = run(f"./{example}", *([folder] if example == "demo" else []))
            works = result.returncode == 0 and re.search(expected, result.stdout)
            tap.ok(works, f"the released {example} runs, built with {whose} headers", result)
    for page in pages_of(release):
        for whose, flags in headers.items():
            test_c_examples(page, f"the released {page.name}, with {whose} headers,", flags)


def cargo(subcommand, folder, *options):
    manifest = folder / "Cargo.toml"
    return run(ROOT / "build-aux/cargo", subcommand, "--manifest-path", manifest, *options)


def test_rust(release):
    user, examples = SCRATCH / "user", release / "ffi/rust/cgrt/examples"
    shutil.copytree(examples, user / "examples")
    (user / "src").mkdir()
    (user / "Cargo.toml").write_text(MANIFEST.format(CRATE))
    pages = (page for page in pages_of(release) if "```rust" in page.read_text())
    (user / "src/lib.rs").write_text("".join(f'#![doc = include_str!("{it}")]\n' for it in pages))
    result = cargo("test", user, "--doc")
    works = result.returncode == 0 and re.search(r"ok\. [1-9]\d* passed", result.stdout)
    tap.ok(works, "the released manual's Rust examples work on today's crate", result)
    for example in examples.glob("*.rs"):
        for whose, folder in ("today's", user), ("its own", examples.parent):
            result = cargo("run", folder, "--example", example.stem)
            tap.ok(
                result.returncode == 0, f"the released {example.name} runs on {whose} crate", result
            )


def test_python(release):
    """The release's own test of its manual, where ffi/python/check has installed the package."""
    tests = release / "ffi/python/tests/test_manual.py"
    result = run(ROOT / "build/python/bin/pytest", "--quiet", "-rs", tests, "-k", "examples")
    works = result.returncode == 0 and re.search(r"[1-9]\d* passed", result.stdout)
    tap.ok(works, "the released manual's Python and shell examples work", result.stdout)
    for reason in re.findall(r"^SKIPPED .*?: (.*)", result.stdout, re.M):
        tap.skip_gpu("a Python example of the released manual", reason)


if __name__ == "__main__":
    os.environ["LD_LIBRARY_PATH"] = str(LIBDIR)
    # In a shared folder, Cargo would take today's cgrt-sys for the released one.
    os.environ["CARGO_TARGET_DIR"] = str(SCRATCH / "target")
    if "--record" in sys.argv:
        archive_commit(SCRATCH / "commit.tar")
        ARCHIVE.write_bytes(lzma.compress((SCRATCH / "commit.tar").read_bytes()))
    released = unpack_release()
    test_archive()
    test_c(released)
    test_python(released)
    test_rust(released)
    tap.done()
