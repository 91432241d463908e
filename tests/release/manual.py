#!/usr/bin/env python3
"""The manual's C examples and links. Its Rust examples are the crate's doc tests.

Every block runs: as a program, as the body of a function, or as a function that example_driver.c
calls. It must print what its "prints" comments say or, if it is a function, what PRINTED does.
"""

import os
import re

from installed import CFLAGS, LIBDIR, PACKAGES, ROOT, SCRATCH, STRICT, pkg_config, run, tap
from support.mpi import SETTINGS

INCLUDES = "#include <cgrt/cgrt.h>\n#include <inttypes.h>\n#include <stdio.h>\n"
AROUND_BODY = """static cgrt_error *example(void) {{ {} return NULL; }}
int main(void) {{
    cgrt_error *error = example();
    return fputs(cgrt_error_get_message(error), stderr) < 0 || error;
}}
"""
DRIVER = ROOT / "tests/release/example_driver.c"
# As patterns. The driver's rows are 40, 20, 30 and 10, from the nearest to its query on.
# A function that is not listed need only succeed.
PRINTED = {
    "best_of_each_session": r"hit 40\n",
    "link_rows": r"2 hits, first 20\n3 hits, first 40\n2 hits, first 40\n3 hits, first 20\n",
    "print_close_rows": r"query 0 finds id 40\nquery 0 finds id 20\nquery 0 finds id 30\n",
    "print_share_read": r"read [1-4] of 4 rows\n",
    "rerank": r"hit 30\nhit 10\n",
    "search_across": r"hit 20\nhit 30\nhit 10\n",
    "search_all": r"hit 40\nhit 20\nhit 30\nhit 10\n",
    "search_among": r"hit 20\nhit 30\nhit 10\n",
    "search_nested": r"hit 40\nhit 20\nhit 30\nhit 10\n",
    "search_shortlists": r"hit 10\nhit 20\n",
    "search_text_and_code": r"hit 40\nhit 20\nhit 30\nhit 10\n",
}


def as_program(code):
    """The whole source, and a pattern of what it prints."""
    printed = re.escape("".join(re.findall(r"// prints (.*\n)", code)))
    if "int main(" in code:
        return code, printed
    functions = re.findall(r"^cgrt_error \*(\w+)\(([^{]*)\)\n\{$", code, re.M)
    if not functions:
        return AROUND_BODY.format(code), printed
    name, parameters = functions[-1]
    names = re.findall(r"(\w+)(?:\[\w*\])?(?:,|$)", parameters)
    call = f"#define CALL {name}({', '.join(f'given.{it}' for it in names)})\n"
    spaces = f"#define SPACE_COUNT {3 if '.space = ' in code else 1}\n"
    return code + call + spaces + DRIVER.read_text(), PRINTED.get(name, printed + ".*")


def test_example(name, code, flags):
    if "cgrt_mpi" in code and "cgrt-mpi" not in PACKAGES:
        tap.skip(name, "cgrt was built without MPI")
        return
    source, printed = as_program(code)
    (SCRATCH / "example.c").write_text(INCLUDES + source)
    words = [*STRICT, *flags, *CFLAGS, "example.c", *pkg_config("--libs", *PACKAGES)]
    result = run("cc", "-std=c11", "-o", "example", *words)
    if result.returncode == 0:
        os.environ.update(SETTINGS)
        result = run(*(["mpirun", "-n", "1"] if "cgrt_mpi" in code else []), "./example")
    is_quiet = not result.stderr or "stderr" in code
    works = result.returncode == 0 and is_quiet and re.fullmatch(printed, result.stdout, re.S)
    tap.ok(works, name, result)


def test_c_examples(page, title, flags=()):
    for number, code in enumerate(
        re.findall(r"^```c\n(.*?)^```", page.read_text(), re.M | re.S), 1
    ):
        test_example(f"C example {number} of {title} works", code, flags)


def test_first_command():
    """With nothing but `make install`: no Python package of cgrt's, and no settings."""
    script = re.search(r"^```sh\n(.*?)^```", (ROOT / "docs/command.md").read_text(), re.M | re.S)[1]
    path = f"PATH={LIBDIR.parent}/bin:/usr/bin:/bin"
    result = run("env", "-i", path, f"LD_LIBRARY_PATH={LIBDIR}", "sh", "-ec", script)
    ids = [line.split()[2] for line in result.stdout.splitlines()]
    tap.ok(result.returncode == 0 and ids == ["id", "0", "2"], "the first command works", result)


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


def test_links(page):
    links = re.findall(r"\]\((?!http)([^)]+)", re.sub(r"`[^`\n]*`", "", without_code_blocks(page)))
    broken = [link for link in links if not leads_somewhere(page, link)]
    tap.ok(not broken, f"the links of {page.name} lead somewhere", broken)


def test_rust_examples_are_doc_tests(pages):
    included = (ROOT / "ffi/rust/cgrt/src/lib.rs").read_text()
    with_rust = [str(page.relative_to(ROOT)) for page in pages if "```rust" in page.read_text()]
    left_out = [page for page in with_rust if f'/{page}"' not in included]
    tap.ok(with_rust and not left_out, "the crate's lib.rs tests every page with Rust", left_out)


if __name__ == "__main__":
    manual = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
    for page in manual:
        test_c_examples(page, page.name)
        test_links(page)
    test_first_command()
    test_rust_examples_are_doc_tests(manual)
    tap.done()
