"""The LlamaIndex store, against the filters of LlamaIndex's own."""

import itertools
import pickle

import cgrt
import pytest

pytest.importorskip("llama_index.core")

from cgrt.llama_index import CgrtVectorStore
from llama_index.core import MockEmbedding, StorageContext, VectorStoreIndex
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, VectorStoreQuery
from llama_index.core.vector_stores.utils import build_metadata_filter_fn

METADATA = [
    {"year": 2020, "title": "Tea Time", "tags": ["a", "b"], "doc_id": "mine"},
    {"year": 2021.5, "title": "tea", "tags": ["b"]},
    {"year": -3, "title": "", "tags": []},
    {"year": None},
    {},
]
NODES = [
    TextNode(
        id_=str(i),
        text=f"word{i}",
        metadata=metadata,
        embedding=[1, i + 1],
        relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=f"document {i // 2}")},
    )
    for i, metadata in enumerate(METADATA)
]
FILTERS = [
    MetadataFilter(key=key, operator=word, value=value)
    for key, words, value in [
        ("year", "== != < <= > >=", 2020),
        ("year", "in nin", [2020, -3]),
        ("title", "== text_match text_match_insensitive is_empty", "Tea"),
        ("tags", "contains is_empty", "a"),
        ("tags", "any all", ["a", "b"]),
        ("doc_id", "==", "mine"),
    ]
    for word in words.split()
]


@pytest.fixture
def store():
    store = CgrtVectorStore()
    store.add(NODES)
    return store


def found(store, **options):
    return store.query(VectorStoreQuery([1, 1], 9, **options)).ids


def test_filters_mean_what_they_do_in_its_own_store(store):
    groups = [[], *([each] for each in FILTERS), *map(list, itertools.pairwise(FILTERS))]
    for group, condition in itertools.product(groups, ["and", "or", "not"]):
        filters = MetadataFilters(filters=group, condition=condition)
        passes = build_metadata_filter_fn(lambda id: METADATA[int(id)], filters)
        want = [node.node_id for node in NODES if passes(node.node_id)]
        assert found(store, filters=filters) == want, filters
        nested = MetadataFilters(filters=[filters])
        assert [node.node_id for node in store.get_nodes(filters=nested)] == want


def test_nodes_are_chosen_and_deleted(store):
    assert found(store, doc_ids=["document 0"], node_ids=["1", "2"]) == ["1"]
    assert found(store, mode="text_search", query_str="word3") == ["3"]
    assert found(store, mode="hybrid", query_str="word3")[:2] == ["3", "0"]
    with pytest.raises(cgrt.ArgumentError, match="svm"):
        found(store, mode="svm")
    with pytest.raises(TypeError, match="'where'"):
        store.query(VectorStoreQuery([1, 1]), where={"year": 2020})
    store.delete("document 0")
    store.delete_nodes()
    store.delete_nodes(["2", "3"], MetadataFilters(filters=[FILTERS[2]]))
    assert found(store) == ["3", "4"]
    store.clear()
    assert found(store) == []


def test_an_index_is_built_and_opened_again(tmp_path):
    model, path = MockEmbedding(embed_dim=2), tmp_path / "store.db"
    context = StorageContext.from_defaults(vector_store=CgrtVectorStore(path))
    VectorStoreIndex(NODES, storage_context=context, embed_model=model)
    context.persist(tmp_path / "rest")
    again = VectorStoreIndex.from_vector_store(
        pickle.loads(pickle.dumps(CgrtVectorStore(path))), model
    )
    best, second = again.as_retriever(similarity_top_k=2).retrieve("anything")
    assert (best.score, second.node_id) == (pytest.approx(1), "1")
    assert best.node == NODES[0].model_copy(update={"embedding": None})
