"""What each row of an index holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _checks
from ._attributes import TYPES
from ._call import Call
from ._native import UINT32S, check, ffi, lib, sized, sized_array, text
from .errors import ArgumentError, wrong_type

METRICS = {"cosine": lib.CGRT_METRIC_COSINE, "dot": lib.CGRT_METRIC_DOT, "l2": lib.CGRT_METRIC_L2}
STORAGES = {
    "float32": lib.CGRT_DTYPE_F32,
    "float16": lib.CGRT_DTYPE_F16,
    "bfloat16": lib.CGRT_DTYPE_BF16,
}
PLACEMENTS = {"device": lib.CGRT_PLACEMENT_DEVICE, "host": lib.CGRT_PLACEMENT_HOST}
FLAGS = {
    "tokens": lib.CGRT_SPACE_TOKENS,
    "optional": lib.CGRT_SPACE_OPTIONAL,
    "sparse": lib.CGRT_SPACE_SPARSE,
}


@dataclass(frozen=True)
class Space:
    """One kind of vector in an index."""

    dim: int
    #: "cosine", "dot" or "l2", which is the squared distance.
    metric: str = "cosine"
    #: "float32", "float16" or "bfloat16".
    storage: str = "float32"
    #: "device" or "host"; None follows the index.
    rows: str | None = None
    #: A row holds a list of vectors, and is scored by MaxSim.
    tokens: bool = False
    #: A row may have no vector here.
    optional: bool = False
    #: A row holds a few of `dim` terms, each with a weight.
    sparse: bool = False


def _type_code(name: str, kind: Any) -> int:
    is_class = isinstance(kind, type) and kind in (int, float, np.uint64, np.int64, np.float64)
    if is_class or isinstance(kind, np.dtype):
        kind = np.dtype(kind).name
    return _checks.choice(f"the type of {name!r}", kind, TYPES).code


def build(call: Call, spaces: Mapping[str, Space], attributes: Any, rows: str) -> Any:
    """Returns a cgrt_index_schema that lasts as long as the call."""
    configs = call.hold(sized_array("space_config", len(spaces)))
    for config, (name, space) in zip(configs, spaces.items(), strict=True):
        config.name = call.text(_checks.c_text("a space's name", name))
        if not isinstance(space, Space):
            raise wrong_type("a space", space, "cgrt.Space")
        config.flags = sum(FLAGS[key] for key in FLAGS if _checks.flag(key, getattr(space, key)))
        most = lib.CGRT_INDEX_MAX_SPARSE_DIM if space.sparse else lib.CGRT_INDEX_MAX_DIM
        config.dim = _checks.whole("dim", space.dim, 1, most)
        config.metric = _checks.choice("metric", space.metric, METRICS)
        config.storage = _checks.choice("storage", space.storage, STORAGES)
        config.placement = _checks.choice(
            "rows", rows if space.rows is None else space.rows, PLACEMENTS
        )
    if isinstance(attributes, Mapping):
        typed = list(attributes.items())
    else:
        typed = [(name, "uint64") for name in _checks.sequence("attributes", attributes)]
    names = [call.text(_checks.c_text("an attribute's name", name)) for name, _ in typed]
    return sized(
        "index_schema",
        spaces=configs,
        space_count=len(spaces),
        attributes=call.hold(ffi.new("char *[]", names)),
        attribute_types=call.hold(ffi.new(UINT32S, [_type_code(*each) for each in typed])),
        attribute_count=len(typed),
    )


def describe(index: Any) -> tuple[dict[str, Space], dict[str, str]]:
    """A cgrt_index's spaces, and the types of its attributes."""

    def name_of(table: Mapping[str, int], value: int) -> str:
        return next(name for name in table if table[name] == value)

    schema = sized("index_schema")
    check(lib.cgrt_index_get_schema(index, schema))
    spaces = {
        text(config.name): Space(
            config.dim,
            name_of(METRICS, config.metric),
            name_of(STORAGES, config.storage),
            name_of(PLACEMENTS, config.placement),
            **{name: bool(config.flags & flag) for name, flag in FLAGS.items()},
        )
        for config in schema.spaces[0 : schema.space_count]
    }
    names, codes = {kind.code: name for name, kind in TYPES.items()}, schema.attribute_types
    return spaces, {
        text(schema.attributes[i]): names[codes[i]] if codes else "uint64"
        for i in range(schema.attribute_count)
    }


def space_name(spaces: Mapping[str, Space], name: object) -> str:
    """None names the only space, or else the unnamed one."""
    if name is None and (len(spaces) == 1 or "" in spaces):
        return "" if "" in spaces else next(iter(spaces))
    if isinstance(name, str) and name in spaces:
        return name
    problem = "name a space" if name is None else f"there is no space {name!r}"
    raise ArgumentError(f"{problem}; the index has {', '.join(map(repr, spaces))}")


def _is_sparse_by_default(spaces: Mapping[str, Space]) -> bool:
    return (len(spaces) == 1 or "" in spaces) and spaces[space_name(spaces, None)].sparse


def by_space(spaces: Mapping[str, Space], vectors: Any, is_query: bool = True) -> dict[str, Any]:
    """A dict is by space, unless it is one sparse vector. To a write, an empty one gives none."""
    if type(vectors) is dict and vectors and vectors.keys() <= spaces.keys():
        return vectors.copy()
    if isinstance(vectors, Mapping):
        has_terms = not isinstance(next(iter(vectors)), str) if vectors else is_query
        if not (has_terms and _is_sparse_by_default(spaces)):
            return {space_name(spaces, name): value for name, value in vectors.items()}
    return {space_name(spaces, None): vectors}
