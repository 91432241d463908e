"""A LangChain vector store on a Collection. It needs the extra `langchain`."""

import asyncio
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore
from langchain_core.vectorstores.utils import maximal_marginal_relevance

from . import _checks, _metadata
from ._lazy_collection import LazyCollection, refuse_unknown
from ._types import Condition
from .collection import Collection, Hit, Record, checked_keys
from .errors import ArgumentError

#: A list of cgrt's conditions, or a dict such as {"lang": "en", "year": {"$gte": 2020}}.
Filter = Mapping[str, Any] | Iterable[Condition] | None
_OPERATORS = {"$eq": "==", "$ne": "!=", "$lt": "<", "$lte": "<=", "$gt": ">", "$gte": ">="}
_OPERATORS |= {"$in": "in", "$nin": "not in", "$contains": "contains"}


def _where(filter: Filter) -> Any:
    if not isinstance(filter, Mapping):
        return filter
    conditions: list[Any] = []
    for field, test in filter.items():
        if field in ("$and", "$or"):
            parts = [("and", _where(each)) for each in _checks.sequence(field, test)]
            conditions.append((field[1:], parts))
        elif field == "$not":
            conditions.append(("not", ("and", _where(test))))
        elif isinstance(test, Mapping) and any(str(word).startswith("$") for word in test):
            conditions += [
                (field, _checks.choice("an operator", word, _OPERATORS), value)
                for word, value in test.items()
            ]
        else:
            conditions.append((field, "==", test))
    return conditions


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    listed = [] if values is None else _checks.sequence(name, values)
    if listed and len(listed) != count:
        raise ArgumentError(f"there are {count} texts, but {len(listed)} {name}")
    return listed or [None] * count


def _document(found: Hit | Record) -> Document:
    return Document(id=found.key, page_content=found.text or "", metadata=found.metadata)


class CgrtVectorStore(VectorStore):  # type: ignore[misc, unused-ignore]
    """Documents in a Collection at `path`, or in memory. The other arguments are a Collection's.

    A search takes `filter`, and with hybrid=True it also matches the query's words.
    """

    def __init__(
        self,
        embedding: Embeddings,
        path: _checks.FilePath | None = None,
        *,
        metric: str | None = None,
        fields: Mapping[str, type] | None = None,
        device: str | None = None,
    ) -> None:
        self._embedding = embedding
        self._records = LazyCollection(path, metric, fields, device)

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **kwargs: Any,
    ) -> "CgrtVectorStore":
        store = cls(embedding, **kwargs)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    @property
    def collection(self) -> Collection | None:
        """None until the first document is added."""
        return self._records.open()

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        texts = _checks.sequence("texts", texts)
        given = _one_each("ids", ids, len(texts))
        keys = checked_keys([str(uuid.uuid4()) if key is None else key for key in given])
        metadata = _one_each("metadatas", metadatas, len(texts))
        # Embedding costs time and money, so what would be refused is refused first.
        _metadata.to_json("metadatas", metadata)
        if texts:
            vectors = self._embedding.embed_documents(texts)
            self._records.upsert(keys, vectors, texts, metadata)
        return keys

    def delete(self, ids: list[str] | None = None, filter: Filter = None, **kwargs: Any) -> bool:
        """Takes ids or a filter. With filter={} it deletes every document."""
        refuse_unknown(kwargs, "ids or filter")
        self._records.remove(ids, _where(filter))
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        return [_document(record) for record in self._records.get(ids)]

    def similarity_search_with_score(
        self, query: str, k: int = 4, filter: Filter = None, *, hybrid: bool = False, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        """The scores are the collection's, so for cosine higher is better."""
        # Other stores filter the best fetch_k. Here the filter comes first, which loses none.
        refuse_unknown(kwargs | {"fetch_k": None}, "k, filter and hybrid")
        vector, text = self._embedding.embed_query(query), query if hybrid else None
        hits = self._records.search(vector, k, where=_where(filter), text=text)
        return [(_document(hit), hit.score) for hit in hits]

    def similarity_search(
        self, query: str, k: int = 4, *args: Any, **kwargs: Any
    ) -> list[Document]:
        return [found for found, _ in self.similarity_search_with_score(query, k, *args, **kwargs)]

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, filter: Filter = None, **kwargs: Any
    ) -> list[Document]:
        refuse_unknown(kwargs | {"fetch_k": None}, "k and filter")
        return [_document(hit) for hit in self._records.search(embedding, k, where=_where(filter))]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        """For vectors of length 1, each metric gives their cosine, and 0 if that is negative."""
        is_distance = self.collection is not None and self.collection.metric == "l2"
        return lambda score: min(max(1 - score / 2 if is_distance else score, 0.0), 1.0)

    def _similarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        if kwargs.get("hybrid"):
            raise ArgumentError("a hybrid search scores ranks, which say nothing of relevance")
        return super()._similarity_search_with_relevance_scores(query, k, **kwargs)  # type: ignore[no-any-return, unused-ignore]

    async def _asimilarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        search = self._similarity_search_with_relevance_scores
        return await asyncio.to_thread(search, query, k, **kwargs)

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: list[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: Filter = None,
        **kwargs: Any,
    ) -> list[Document]:
        refuse_unknown(kwargs, "k, fetch_k, lambda_mult and filter")
        hits = self._records.search(embedding, max(k, fetch_k), where=_where(filter))
        records = self._records.get([hit.key for hit in hits])
        vectors = [record.vector for record in records]
        chosen = maximal_marginal_relevance(np.array(embedding), vectors, lambda_mult, k)
        return [_document(records[i]) for i in chosen]

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(
            vector, k, fetch_k, lambda_mult, **kwargs
        )
