"""What each row of an index holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import _checks
from ._device import Device
from ._native import check, ffi, handle, lib, sized, sized_array, text
from .errors import ArgumentError, wrong_type

METRICS = {"cosine": lib.CGRT_METRIC_COSINE, "dot": lib.CGRT_METRIC_DOT, "l2": lib.CGRT_METRIC_L2}
STORAGES = {
    "float32": lib.CGRT_DTYPE_F32,
    "float16": lib.CGRT_DTYPE_F16,
    "bfloat16": lib.CGRT_DTYPE_BF16,
}
PLACEMENTS = {"device": lib.CGRT_PLACEMENT_DEVICE, "host": lib.CGRT_PLACEMENT_HOST}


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


def create(device: Device, spaces: Mapping[str, Space], attributes: Any, rows: str) -> Any:
    """Returns a new cgrt_index."""
    configs = sized_array("space_config", len(spaces))
    names = [ffi.new("char[]", _checks.c_text("a space's name", name)) for name in spaces]
    for config, name, space in zip(configs, names, spaces.values(), strict=True):
        if not isinstance(space, Space):
            raise wrong_type("a space", space, "cgrt.Space")
        config.name = name
        config.dim = _checks.whole("dim", space.dim, 1, lib.CGRT_INDEX_MAX_DIM)
        config.metric = _checks.choice("metric", space.metric, METRICS)
        config.storage = _checks.choice("storage", space.storage, STORAGES)
        config.placement = _checks.choice(
            "rows", rows if space.rows is None else space.rows, PLACEMENTS
        )
        config.flags = lib.CGRT_SPACE_TOKENS if _checks.flag("tokens", space.tokens) else 0
    columns = [
        ffi.new("char[]", _checks.c_text("an attribute's name", name))
        for name in _checks.sequence("attributes", attributes)
    ]
    listed = ffi.new("char *[]", columns)
    counts = {"space_count": len(spaces), "attribute_count": len(columns)}
    schema = sized("index_schema", spaces=configs, attributes=listed, **counts)
    return handle("index", lib.cgrt_index_create_with_schema, device.context, schema)


def describe(index: Any) -> tuple[dict[str, Space], tuple[str, ...]]:
    """A cgrt_index's spaces and the names of its attributes."""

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
            bool(config.flags & lib.CGRT_SPACE_TOKENS),
        )
        for config in schema.spaces[0 : schema.space_count]
    }
    return spaces, tuple(text(schema.attributes[i]) for i in range(schema.attribute_count))


def space_name(spaces: Mapping[str, Space], name: object) -> str:
    """None names the only space."""
    if name is None and len(spaces) == 1:
        return next(iter(spaces))
    if isinstance(name, str) and name in spaces:
        return name
    problem = "name a space" if name is None else f"there is no space {name!r}"
    raise ArgumentError(f"{problem}; the index has {', '.join(map(repr, spaces))}")


def by_space(spaces: Mapping[str, Space], vectors: Any) -> dict[str, Any]:
    if not isinstance(vectors, Mapping):
        return {space_name(spaces, None): vectors}
    return {space_name(spaces, name): value for name, value in vectors.items()}
