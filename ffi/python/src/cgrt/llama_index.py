"""A LlamaIndex vector store on a Collection. It needs the extra `llama-index`."""

from collections.abc import Mapping, Sequence
from typing import Any

from llama_index.core.bridge.pydantic import PrivateAttr
from llama_index.core.schema import BaseNode, MetadataMode, TextNode
from llama_index.core.vector_stores.types import (
    BasePydanticVectorStore,
    MetadataFilter,
    MetadataFilters,
    VectorStoreQuery,
    VectorStoreQueryMode,
    VectorStoreQueryResult,
)
from llama_index.core.vector_stores.utils import metadata_dict_to_node, node_to_metadata_dict

from . import _checks
from ._lazy_collection import LazyCollection, refuse_unknown
from .collection import Collection, Hit, Record
from .errors import UnsupportedError

#: Whether each mode uses the query's vector, and whether it uses its words.
_MODES = {
    "default": (True, False),
    "hybrid": (True, True),
    "text_search": (False, True),
    "sparse": (False, True),
}
_SOURCE = "_node_source"
_WORDS = {"text_match": "contains", "text_match_insensitive": "icontains"}


def _condition(given: MetadataFilter | MetadataFilters) -> Any:
    if isinstance(given, MetadataFilters):
        word = given.condition.value if given.condition and given.filters else "and"
        parts = [_condition(each) for each in given.filters]
        return ("not", ("or", parts)) if word == "not" else (word, parts)
    field, word, value = given.key, given.operator.value, given.value
    listed = value if isinstance(value, list) else [value]
    # In LlamaIndex's own store, a missing field passes these three.
    if word == "is_empty":
        return "not", (field, "not in", [None, "", []])
    if word in ("!=", "nin"):
        return "not", (field, "in", listed if word == "nin" else [value])
    if word in ("any", "all"):
        return "or" if word == "any" else "and", [(field, "contains", each) for each in listed]
    return field, _WORDS.get(word, word), listed if word == "in" else value


def _where(filters: MetadataFilters | None) -> list[Any]:
    return [] if filters is None else [_condition(filters)]


def _metadata_of(node: BaseNode) -> dict[str, Any]:
    """LlamaIndex adds fields such as "doc_id", which must not hide the user's own."""
    own = node.model_dump(mode="json", include={"metadata"})["metadata"]
    stored = node_to_metadata_dict(node, remove_text=isinstance(node, TextNode))
    hidden = {name: own[name] for name in own if not name.startswith("_node_")}
    return {**stored, **hidden, _SOURCE: node.ref_doc_id}


def _node(found: Hit | Record) -> BaseNode:
    node = metadata_dict_to_node(found.metadata)
    if isinstance(node, TextNode):
        node.set_content(found.text or "")
    return node


class CgrtVectorStore(BasePydanticVectorStore):  # type: ignore[misc, unused-ignore]
    """Nodes in a Collection at `path`, or in memory. The other arguments are a Collection's."""

    stores_text: bool = True
    _records: LazyCollection = PrivateAttr()

    def __init__(
        self,
        path: _checks.FilePath | None = None,
        *,
        metric: str | None = None,
        fields: Mapping[str, type] | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__(stores_text=True)
        self._records = LazyCollection(path, metric, fields, device)

    @classmethod
    def class_name(cls) -> str:
        return "CgrtVectorStore"

    @property
    def client(self) -> Collection | None:
        """None until the first node is added."""
        return self._records.open()

    def add(self, nodes: Sequence[BaseNode], **kwargs: Any) -> list[str]:
        keys = [node.node_id for node in nodes]
        self._records.upsert(
            keys,
            [node.get_embedding() for node in nodes],
            [node.get_content(MetadataMode.NONE) for node in nodes],
            [_metadata_of(node) for node in nodes],
        )
        return keys

    def delete(self, ref_doc_id: str, **delete_kwargs: Any) -> None:
        self._records.remove(where=[(_SOURCE, "==", ref_doc_id)])

    def _keys(self, node_ids: list[str] | None, filters: MetadataFilters | None) -> list[str]:
        if node_ids is not None and filters is None:
            return node_ids
        passing = self._records.keys(_where(filters))
        return passing if node_ids is None else [*filter(set(passing).__contains__, node_ids)]

    def get_nodes(
        self, node_ids: list[str] | None = None, filters: MetadataFilters | None = None
    ) -> list[BaseNode]:
        return [_node(record) for record in self._records.get(self._keys(node_ids, filters))]

    def delete_nodes(
        self,
        node_ids: list[str] | None = None,
        filters: MetadataFilters | None = None,
        **delete_kwargs: Any,
    ) -> None:
        """With neither ids nor filters it deletes nothing: `clear` deletes all."""
        if node_ids is not None:
            self._records.remove(self._keys(node_ids, filters))
        elif filters is not None:
            self._records.remove(where=_where(filters))

    def clear(self) -> None:
        self._records.remove(where=[])

    def persist(self, persist_path: str, fs: Any = None) -> None:
        """A store with a path has every write there already."""
        if self._records.path is None:
            raise UnsupportedError("this store is in memory; make it with a path to keep it")

    def query(self, query: VectorStoreQuery, **kwargs: Any) -> VectorStoreQueryResult:
        refuse_unknown(kwargs, "the query's filters")
        mode = VectorStoreQueryMode(query.mode).value
        has_vector, has_words = _checks.choice("the query's mode", mode, _MODES)
        if has_vector and has_words and query.alpha in (0, 1):
            has_vector, has_words = query.alpha == 1, query.alpha == 0
        elif has_vector and has_words and query.alpha not in (None, 0.5):
            raise UnsupportedError("a hybrid query weighs both ranks alike; leave alpha out")
        where = _where(query.filters)
        if query.doc_ids:
            where.append((_SOURCE, "in", query.doc_ids))
        hits = self._records.search(
            query.query_embedding if has_vector else None,
            (mode == "hybrid" and query.hybrid_top_k) or query.similarity_top_k,
            where=where,
            text=query.query_str if has_words else None,
            # A retriever gives an empty list when it means all.
            among=query.node_ids or None,
        )
        is_distance = not has_words and self.client is not None and self.client.metric == "l2"
        scores = [1 / (1 + hit.score) if is_distance else hit.score for hit in hits]
        return VectorStoreQueryResult([*map(_node, hits)], scores, [hit.key for hit in hits])
