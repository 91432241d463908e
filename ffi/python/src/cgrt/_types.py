"""The types of arguments and results."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ids = NDArray[np.uint64]
#: (name, comparison, value), ("not", condition), ("and", conditions) or ("or", conditions).
Condition = tuple[str, str, Any] | tuple[str, Any]
Where = Iterable[Condition] | None
#: For each space to search, the one that stored rows take their vectors from.
Sources = Mapping[str, str] | Iterable[str] | None
Weights = Mapping[str, float] | None
Attributes = Mapping[str, Any] | None


class _TorchTensor(Protocol):
    def data_ptr(self) -> int: ...


#: A call that is given PyTorch's tensors returns them too.
Tensor = TypeVar("Tensor", bound=_TorchTensor)


class RangeOptions(TypedDict, total=False):
    where: Where
    among: Any
    exclude: Any
    weights: Weights


class SearchOptions(RangeOptions, total=False):
    threshold: float | None
    fuse: str | None
    depth: int | None
    rrf_k: float
    group_by: str | None


class Graph(tuple[Floats, Ids]):
    """The pair `(scores, ids)` of each row's neighbours."""

    #: The id that each line belongs to, in rising order.
    row_ids: Ids
