#!/usr/bin/env python3
"""The installed libraries against the baseline in ffi/abi, and against that of the last release.

Usage: abi.py [--record] [OTHER_BUILD_OF_LIBCGRT...]. If all is well, --record adds what is new to
the baseline.
"""

import itertools
import re
import shutil
import sys

from abi_description import (
    describe,
    forget_functions,
    forget_growth,
    read,
    see_through_typedefs,
    write,
)
from installed import INCLUDE, LIBDIR, PACKAGES, ROOT, SCRATCH, declarations, output, run, tap
from released import unpack_release

BASELINE = ROOT / "ffi/abi"
CONSTANTS = BASELINE / "constants.txt"
# What the last release had, and NEWS says is gone. Empty this at the next release.
REMOVED = {"cgrt_index_get_search_stats", "cgrt_search_stats_init", "CGRT_INDEX_MAX_K"}
# The Rust crate has its own short forms of the general calls, and one fill, which is asynchronous.
SHORT_FORMS = {
    *(
        f"cgrt_index_{verb}"
        for verb in ("create", "config_init", "add", "replace", "remove", "get")
    ),
    *(
        f"cgrt_index_{verb}"
        for verb in ("search", "save", "load", "load_part", "merge", "optimize")
    ),
    *("cgrt_search_desc_init", "cgrt_memory_fill", "cgrt_memory_fill32"),
}
BREAKS = {
    "two fields swapped": (
        "index.h",
        r"(cgrt_metric metric;)(.*?)(cgrt_dtype storage;)",
        r"\3\2\1",
    ),
    "a field added in the middle": ("ring.h", r"uint64_t entries;", r"uint64_t new_one, entries;"),
    "a field of another type": ("hopfield.h", r"double beta;", r"uint64_t beta;"),
    "that, in a struct that also grew": ("ring.h", r"uint64_t entries;", r"double entries, more;"),
    "a field renamed": ("hopfield.h", r"double beta;", r"double gain;"),
    "a narrower argument": ("pool.h", r"uint64_t keep_bytes", r"uint32_t keep_bytes"),
    "a function removed": ("graph.h", r"CGRT_API void cgrt_graph_destroy.*?;", r""),
    "a constant removed": ("index.h", r"#define CGRT_INDEX_MAX_ROWS \d+", r""),
    "a constant changed": ("index.h", r"CGRT_METRIC_L2 2", r"CGRT_METRIC_L2 3"),
}
ADDITIONS = {
    "no change": ("ring.h", r"^", r""),
    "a field added at the end": ("ring.h", r"uint64_t entries;", r"uint64_t entries, new_one;"),
    "a new name for a field's type": (
        "ring.h",
        r"(CGRT_BEGIN_DECLS)(.*?)uint64_t entries;",
        r"\1 typedef uint64_t cgrt_count; \2 cgrt_count entries;",
    ),
    "a new function": ("graph.h", r"CGRT_END_DECLS", r"CGRT_API void cgrt_new(void);\n\g<0>"),
}


def constants(include):
    text = "".join(header.read_text() for header in sorted(include.glob("cgrt*/*.h")))
    return re.findall(r"^#define ((?!CGRT_VERSION)\w+ [-(\d]\S*)$", text, re.M)


def breaks_in(package, library, include, baseline=BASELINE):
    """What a program built against the baseline would notice; empty if nothing."""
    released, current = SCRATCH / "released.abi", SCRATCH / "current.abi"
    before, description = read(baseline / f"lib{package}.abi"), describe(library, include)
    forget_functions(before, REMOVED)
    forget_growth(description, before)
    write(see_through_typedefs(before), released)
    write(see_through_typedefs(description), current)
    result = run("abidiff", "--no-added-syms", "--harmless", released, current)
    known = (baseline / CONSTANTS.name).read_text().splitlines()
    changed = {line for line in known if line.split()[0] not in REMOVED} - set(constants(include))
    report = result.stdout + result.stderr if result.returncode != 0 else ""
    return report + "".join(f"no longer holds: {line}\n" for line in changed)


def breaks_after(header, pattern, replacement):
    """Edits a copy of the headers, and checks a library of empty functions that follows them."""
    include, library, exports = SCRATCH / "include", SCRATCH / "edited.so", SCRATCH / "edited.map"
    shutil.copytree(INCLUDE, include, dirs_exist_ok=True)
    path = include / "cgrt" / header
    edited, count = re.subn(pattern, replacement, path.read_text(), count=1, flags=re.S)
    assert count == 1, pattern
    path.write_text(edited)
    exports.write_text((ROOT / "ffi/cgrt.map").read_text().replace("global:", "global: cgrt_new;"))
    bodies = "".join(f"{it} {{ __builtin_trap(); }}\n" for it in declarations(include).values())
    (SCRATCH / "edited.c").write_text("#include <cgrt/cgrt.h>\n" + bodies)
    link = f"-Wl,-soname,libcgrt.so.0,--version-script={exports},--undefined-version"
    output("cc", "-g", "-shared", "-fPIC", f"-I{include}", link, "edited.c", "-o", library)
    return breaks_in("cgrt", library, include)


def exports_of(library):
    rows = (line.split() for line in output("nm", "-D", "--defined-only", library).splitlines())
    return {name.split("@")[0] for _, kind, name in rows if kind != "A"}


def called_by_c_tests():
    """What the compiler left for the linker to find, so that no comment or dead code counts."""
    objects = [
        built
        for source in ROOT.glob("tests/*/*.c")
        for pattern in (f"{source.stem}.o", f"*-{source.stem}.o")
        for built in (ROOT / "build/tests" / source.parent.name).rglob(pattern)
    ]
    return set(output("nm", "--undefined-only", "--just-symbols", *objects).split())


def named_by_rust():
    code = "".join(path.read_text() for path in ROOT.glob("ffi/rust/cgrt/src/**/*.rs"))
    return set(re.findall(r"\bcgrt_\w+", re.sub(r'//.*|"[^"\n]*"', "", code)))


def test_exports(other_builds):
    declared = set(declarations(INCLUDE))
    for library in LIBDIR / "libcgrt.so", *other_builds:
        differing = exports_of(library) ^ declared
        tap.ok(not differing, f"{library} exports what the headers declare", differing)
    kept = REMOVED & (declared | {line.split()[0] for line in constants(INCLUDE)})
    tap.ok(not kept, "what is listed as removed is gone", kept)
    untested = declared - called_by_c_tests()
    tap.ok(not untested, "the C tests call every export", untested)
    unwrapped = declared - named_by_rust() - SHORT_FORMS
    tap.ok(not unwrapped, "the Rust crate covers every export", unwrapped)


def record():
    CONSTANTS.write_text("".join(f"{line}\n" for line in constants(INCLUDE)))
    for package in PACKAGES:
        write(describe(LIBDIR / f"lib{package}.so", INCLUDE), BASELINE / f"lib{package}.abi")


def main():
    is_whole = True
    baselines = {"recorded": BASELINE, "released": unpack_release() / "ffi/abi"}
    for package, (kind, baseline) in itertools.product(PACKAGES, baselines.items()):
        report = breaks_in(package, LIBDIR / f"lib{package}.so", INCLUDE, baseline)
        tap.ok(not report, f"lib{package} keeps its {kind} exports and ABI", report)
        is_whole &= not report
    if is_whole and "--record" in sys.argv:
        record()
    for name, edit in BREAKS.items():
        tap.ok(breaks_after(*edit), f"the check catches {name}")
    for name, edit in ADDITIONS.items():
        report = breaks_after(*edit)
        tap.ok(not report, f"the check allows {name}", report)
    test_exports(ROOT / word for word in sys.argv[1:] if word != "--record")
    tap.done()


if __name__ == "__main__":
    main()
