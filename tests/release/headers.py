#!/usr/bin/env python3
"""The installed headers: each alone, through bindgen and cbindgen, and their warnings."""

import re

from installed import INCLUDE, ROOT, SCRATCH, STRICT, check_syntax, declarations, output, tap

UMBRELLA = "#include <cgrt/cgrt.h>\n#include <stddef.h>\n"


def test_each_alone():
    headers = sorted(INCLUDE.glob("cgrt*/*.h"))
    for compiler in "gcc", "clang":
        for language, standard in ("c", "c99"), ("c", "c11"), ("c++", "c++17"):
            flags, how = [f"-std={standard}", *STRICT], {"compiler": compiler, "language": language}
            errors = [check_syntax(f'#include "{h}"\n', *flags, **how).stderr for h in headers]
            name = f"each of {len(headers)} headers compiles alone as {standard} with {compiler}"
            tap.ok(headers and not any(errors), name, "".join(errors))
    result = check_syntax(UMBRELLA, "-Wpadded", "-Werror")
    tap.ok(result.returncode == 0, "no struct has implicit padding", result.stderr)


def after_round_trip(*item_types):
    config = SCRATCH / "cbindgen.toml"
    everything = re.findall(r"pub (?:struct|type) (\w+)", BINDINGS.read_text())
    config.write_text(
        f'language = "C"\nno_includes = true\nstyle = "type"\n'
        f"[export]\nitem_types = {list(item_types)}\ninclude = {everything}\n"
    )
    return output("cbindgen", "--quiet", "--config", config, BINDINGS)


def assertion(condition):
    return f'_Static_assert({condition}, "{condition}");\n'


def compare_struct(name, body):
    source = f"typedef struct {{{body}}} again_{name};\n"
    source += assertion(f"sizeof({name}) == sizeof(again_{name})")
    for field in re.findall(r"(\w+)(?:\[\w+\])?;", body):
        types = (f"__typeof__((({each} *)0)->{field})" for each in (name, f"again_{name}"))
        source += assertion(f"offsetof({name}, {field}) == offsetof(again_{name}, {field})")
        source += assertion(f"__builtin_types_compatible_p({', '.join(types)})")
    return source


def check_round_trip(what, found, wanted, source):
    result = check_syntax(UMBRELLA + source, "-std=c11", "-Werror")
    lost = set(wanted) - set(found)
    name = f"all {len(wanted)} {what} come back compatible from bindgen and cbindgen"
    tap.ok(wanted and not lost and result.returncode == 0, name, f"{result.stderr}lost: {lost}")


def test_round_trip():
    ours = output("cc", "-E", "-dD", f"-I{INCLUDE}", "-", text=UMBRELLA)
    # Declared a second time, each must have the same type.
    functions, typedefs = after_round_trip("functions"), after_round_trip("typedefs")
    check_round_trip(
        "functions", re.findall(r"(\w+)\(", functions), declarations(INCLUDE), functions
    )
    plain_types = re.findall(r"typedef (?:uint32_t |\w+ \(\*)(cgrt_\w+)", ours)
    check_round_trip("typedefs", re.findall(r"\w+", typedefs), plain_types, typedefs)

    structs = re.findall(r"typedef struct \{(.*?)\} (\w+);", after_round_trip("structs"), re.S)
    bodies = {name: body for body, name in structs if "_unused" not in body}
    source = "".join(compare_struct(*struct) for struct in bodies.items())
    check_round_trip("structs", bodies, re.findall(r"struct (cgrt_\w+) \{", ours), source)

    values = dict(re.findall(r"#define (\w+) (\S+)", after_round_trip("constants")))
    source = "".join(assertion(f"{name} == {value}") for name, value in values.items())
    check_round_trip("constants", values, re.findall(r"#define (CGRT_\w+) [-(\d]", ours), source)


def test_deprecations():
    header = INCLUDE / "cgrt-usrbio/hf3fs_usrbio_gdr.h"
    names = re.findall(r"(hf3fs_\w+)\(", header.read_text())
    uses = "".join(f"(void){name};" for name in names)
    result = check_syntax(f'#include "{header}"\nvoid f(void) {{ {uses} }}')
    warned = re.findall(r"(hf3fs_\w+)\W+is deprecated: use hf3fs_", result.stderr)
    name = "each of the ten deprecated calls warns, and names its replacement"
    tap.ok(len(names) == 10 and warned == names and result.returncode == 0, name, result.stderr)


# bindgen's output; cgrt-sys has the test that it is current.
BINDINGS = ROOT / "ffi/rust/cgrt-sys/src/bindings.rs"
test_each_alone()
test_round_trip()
test_deprecations()
tap.done()
