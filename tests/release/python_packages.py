#!/usr/bin/env python3
"""Installs cgrt as a Python user does, on a path with no compiler. Run build-wheel first."""

import os
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))
from support import tap  # noqa: E402

BUILT = ROOT / "build/wheel"
(WHEEL,) = BUILT.glob("dist/*.whl")
FATBIN_MAGIC, PTX, MACHINE_CODE = struct.pack("<I", 0xBA55ED50), 1, 2


def run(*words, **variables):
    """Returns the status and the output. The path has the new environment alone."""
    kept = {name: os.environ[name] for name in os.environ if not re.match("LD_|PYTHON|CGRT_", name)}
    done = subprocess.run(
        list(map(str, words)),
        env=kept | {"PATH": str(Path("venv/bin").resolve()), **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    return done.returncode, done.stdout


def expect(name, text, *words):
    status, output = run(*words)
    tap.ok(status == 0 and text in output, name, output)


def gpu_code_in(library):
    """The kind and the architecture of each entry of its first fatbin."""
    place = library.index(FATBIN_MAGIC + struct.pack("<HH", 1, 16)) + 16
    end = place + struct.unpack_from("<Q", library, place - 8)[0]
    while place < end:
        kind, header_bytes, body_bytes, architecture = struct.unpack_from(
            "<H2xIQ12xI", library, place
        )
        yield kind, architecture
        place += header_bytes + body_bytes


def test_wheel():
    tag = f"manylinux_2_28_{platform.machine()}"
    expect("auditwheel agrees with its tag", tag, BUILT / "tools/bin/auditwheel", "show", WHEEL)
    expect("it installs", "installed", "pip", "install", "--only-binary=:all:", WHEEL)
    (example,) = re.findall("^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    printed = "".join(re.findall("# prints (.*\n)", example))
    result = run("python", "-c", example)
    tap.ok(result == (0, printed), "the README's example runs", result[1])

    (package,) = Path("venv").resolve().glob("lib/*/site-packages/cgrt")
    (loader,) = BUILT.glob("tools/*/sysroot/lib64/ld-2.28.so")
    on_old_glibc = loader, "--library-path", loader.parent, package / "bin/cgrt"
    expect("the command's tests pass on glibc 2.28", "passed", *on_old_glibc, "selftest")
    found = set(gpu_code_in((package / "lib/libcgrt.so.0").read_bytes()))
    wanted = {(PTX, 80), *((MACHINE_CODE, each) for each in (80, 90, 100, 120))}
    tap.ok(found == wanted, "it has code for the default cards", found)


def test_missing_tools():
    def last_line(**variables):
        build = f"import os, hatchling.build as b; os.chdir({str(ROOT / 'ffi/python')!r}); "
        status, output = run("python", "-Bc", build + "b.build_wheel('.')", **variables)
        return output.splitlines()[-1] if status else "it was built"

    run("pip", "install", "hatchling")
    line = last_line()
    tap.ok("apt-get install g++ make autoconf automake libtool" in line, "no tools at all", line)
    line = last_line(PATH=f"{Path('venv/bin').resolve()}:/usr/bin:/bin", CC=shutil.which("false"))
    tap.ok("C compiler cannot create executables" in line, "a compiler that does not work", line)


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    venv.create("venv", with_pip=True)
    test_wheel()
    test_missing_tools()
    tap.done()
