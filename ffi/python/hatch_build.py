"""Puts the C library into a wheel, and its source into a source package.

CGRT_CONFIGURE holds options for the library's configure script, such as --with-cuda-arch=120.
CGRT_PREFIX names an installed library of the same version to take in place of compiling one.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

HERE = Path(__file__).resolve().parent
PACKED = HERE / "library"
SOURCE = PACKED if PACKED.exists() else HERE.parent.parent
#: Where `make install` puts each file that the wheel takes, and its place in the wheel.
INSTALLED = {
    "bin/cgrt": "cgrt/bin/cgrt",
    "lib/libcgrt.so.0": "cgrt/lib/libcgrt.so.0",
    "lib/libcgrt-torch.so.0": "cgrt/lib/libcgrt-torch.so.0",
    "share/cgrt/cgrt/declarations.h": "cgrt/declarations.h",
    "share/cgrt/cgrt_torch.py": "cgrt_torch.py",
}
#: The "error: in FOLDER" of configure only leads up to the cause.
CAUSE = r"error: (?!in )|: (command )?not found"
#: Unpacking changes the times of files, which must not make them be generated again.
NO_AUTOTOOLS = ["ACLOCAL=:", "AUTOCONF=:", "AUTOHEADER=:", "AUTOMAKE=:"]


def require_programs(configure_options: Sequence[str]) -> None:
    """Exits, since a traceback would bury the message."""
    given = [each[3:] for each in configure_options if each.startswith("CC=")]
    compiler = given[-1] if given else os.environ.get("CC") or shutil.which("cc") or "gcc"
    packages = {shlex.split(compiler)[0]: "g++", "make": "make"}
    if SOURCE != PACKED:
        packages |= {"autoconf": "autoconf", "automake": "automake", "libtoolize": "libtool"}
    if missing := [program for program in packages if not shutil.which(program)]:
        sys.exit(
            f"building cgrt needs {', '.join(missing)}; on Debian or Ubuntu: "
            f"apt-get install {' '.join(packages[program] for program in missing)}"
        )


def run(folder: Path, *words: str) -> str:
    """Shows the output and returns it. After a failure, the last line repeats the first error."""
    lines = []
    with subprocess.Popen(
        words, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        causes = [line for line in lines if re.search(CAUSE, line)] or lines[-1:]
        sys.exit(f"building cgrt failed: {''.join(causes[:1]).strip()}")
    return "".join(lines)


def configured_copy(folder: Path, *options: str) -> Path:
    """A copy, so that the user's tree is left as it is."""
    copy = folder / "source"
    products = "build", "target", "__pycache__", "*.cache", "*.o", "*.lo", "*.la", "Makefile"
    ignored = shutil.ignore_patterns(*products, ".*")

    def ignore(parent: str, names: list[str]) -> set[str]:
        # Only the topmost folder named build is a product.
        return ignored(parent, names) - (set() if Path(parent) == SOURCE else {"build"})

    require_programs(options)
    shutil.copytree(SOURCE, copy, symlinks=True, ignore=ignore)
    if SOURCE != PACKED:
        run(copy, "autoreconf", "-i")
    # pip hides the warning that configure gives, and the GPU would go unused.
    if "with this host compiler" in run(copy, "sh", "configure", "--without-mpi", *options):
        sys.exit(
            "building cgrt with CUDA needs a g++ that nvcc accepts; "
            "for the CPU alone, set CGRT_CONFIGURE=--without-cuda"
        )
    return copy


def make(folder: Path, *words: str) -> None:
    run(folder, "make", f"-j{len(os.sched_getaffinity(0))}", *NO_AUTOTOOLS, *words)


def installed_prefix(folder: Path) -> Path:
    if given := os.environ.get("CGRT_PREFIX"):
        return Path(given)
    options = shlex.split(os.environ.get("CGRT_CONFIGURE", ""))
    # With a system prefix, libtool writes no path of this machine into the files.
    places = "--prefix=/usr", "--libdir=/usr/lib"
    source = configured_copy(folder, "--disable-static", *options, *places)
    make(source, "install-strip", f"DESTDIR={folder}")
    return folder / "usr"


class Version(MetadataHookInterface):  # type: ignore[misc]
    def update(self, metadata: dict[str, Any]) -> None:
        header = (SOURCE / "include/cgrt/base.h").read_text()
        metadata["version"] = ".".join(re.findall(r"#define CGRT_VERSION_\w+ (\d+)", header))


class Library(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("cgrt cannot be installed as editable; leave out -e")
        self.scratch = tempfile.TemporaryDirectory()
        folder = Path(self.scratch.name)
        if self.target_name == "sdist":
            make(configured_copy(folder, "--without-cuda"), "distdir", "distdir=../library")
            # The crates are of no use here, and hold the source a second time.
            shutil.rmtree(folder / "library/ffi/rust")
            build_data["force_include"][str(folder / "library")] = "library"
            return
        prefix = installed_prefix(folder)
        for installed, packed in INSTALLED.items():
            build_data["force_include"][str((prefix / installed).resolve(strict=True))] = packed
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"\W", "_", sysconfig.get_platform())

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
