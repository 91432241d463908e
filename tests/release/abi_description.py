"""libabigail's description of a library, cut down to what a caller can see."""

import re
from xml.etree import ElementTree

from installed import output

# Nothing that depends on where or how it was built.
OPTIONS = [
    *("--drop-undefined-syms", "--exported-interfaces-only", "--no-architecture"),
    *("--no-comp-dir-path", "--no-corpus-path", "--no-elf-needed", "--no-parameter-names"),
    *("--no-show-locs", "--type-id-style", "hash"),
]


def make_opaque(struct):
    name, key = struct.get("name"), struct.get("id")
    struct.clear()
    struct.attrib = {"name": name, "is-struct": "yes", "is-declaration-only": "yes", "id": key}


def types_used_by(functions, types):
    used, waiting = {}, list(functions)
    while waiting:
        for part in waiting.pop().iter():
            key = part.get("type-id")
            if key in types and key not in used:
                used[key] = types[key]
                waiting.append(types[key])
    return [used[key] for key in sorted(used)]


def describe(library, include):
    """abidw keeps private structs, and files them by source file; this does neither."""
    corpus = ElementTree.fromstring(output("abidw", *OPTIONS, library))
    headers = "".join(header.read_text() for header in include.glob("cgrt*/*.h"))
    public = re.findall(r"struct (\w+) \{", headers)
    for struct in corpus.iter("class-decl"):
        if struct.get("name") not in public:
            make_opaque(struct)
    units = corpus.findall("abi-instr")
    parts = [part for unit in units for part in unit]
    functions = {part.get("name"): part for part in parts if part.get("elf-symbol-id")}
    types = {part.get("id"): part for part in parts if part.get("id")}
    for unit in units:
        corpus.remove(unit)
    whole = ElementTree.SubElement(corpus, "abi-instr", units[0].attrib | {"path": "api"})
    whole.extend(types_used_by(functions.values(), types))
    whole.extend(functions[name] for name in sorted(functions))
    ElementTree.indent(corpus)
    return corpus


def see_through_typedefs(corpus):
    """A new name for the same type changes nothing for a caller, but abidiff would report it."""
    meanings = {it.get("id"): it.get("type-id") for it in corpus.iter("typedef-decl")}
    for part in corpus.iter():
        while part.get("type-id") in meanings:
            part.set("type-id", meanings[part.get("type-id")])
    return corpus


def may_grow(struct):
    """It starts with its size, or comes with a stride."""
    has_size = struct.find("data-member/var-decl[@name='struct_size']") is not None
    return has_size or struct.get("name") == "cgrt_completion"


def forget_growth(corpus, baseline):
    """Drops fields added at the end. abidiff's own suppression would hide other changes too."""
    released = {it.get("name"): it.get("size-in-bits") for it in baseline.iter("class-decl")}
    for struct in corpus.iter("class-decl"):
        size = may_grow(struct) and released.get(struct.get("name"))
        if size and int(struct.get("size-in-bits", 0)) > int(size):
            struct.set("size-in-bits", size)
            struct[:] = [it for it in struct if int(it.get("layout-offset-in-bits")) < int(size)]


def forget_functions(corpus, names):
    for parent in corpus.findall("elf-function-symbols") + corpus.findall("abi-instr"):
        parent[:] = [it for it in parent if it.get("name") not in names]


def read(path):
    return ElementTree.parse(path).getroot()


def write(corpus, path):
    text = ElementTree.tostring(corpus, encoding="unicode")
    path.write_text(text.replace('"', "'") + "\n")
