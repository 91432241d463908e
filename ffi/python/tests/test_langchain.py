"""The LangChain store: its standard tests, and what they leave out."""

import asyncio
import pickle

import cgrt
import numpy as np
import pytest

pytest.importorskip("langchain_tests")

from cgrt.langchain import CgrtVectorStore
from langchain_core.embeddings import Embeddings
from langchain_tests.integration_tests import VectorStoreIntegrationTests


class TestStandard(VectorStoreIntegrationTests):
    @pytest.fixture(params=[None, "store.db"])
    def vectorstore(self, request, tmp_path):
        return CgrtVectorStore(self.get_embeddings(), request.param and tmp_path / request.param)


VECTORS = {"east": [1, 0], "nearly east": [0.96, 0.28], "north": [0, 1], "west": [-1, 0]}


class Compass(Embeddings):
    def embed_query(self, text):
        return VECTORS.get(text, [0.8, -0.6])

    def embed_documents(self, texts):
        return [VECTORS[text] for text in texts]


def filled(**options):
    metadata = [{"n": n, "side": text.split()[-1]} for n, text in enumerate(VECTORS)]
    return CgrtVectorStore.from_texts(list(VECTORS), Compass(), metadata, **options)


def numbers(documents):
    return [document.metadata["n"] for document in documents]


@pytest.mark.parametrize(
    "filter, want",
    [
        ({"side": "east"}, [0, 1]),
        ({"n": {"$gte": 1, "$lt": 3}}, [1, 2]),
        ({"$or": [{"n": 0}, {"side": {"$nin": ["east", "north"]}}]}, [0, 3]),
        ({"$not": {"side": "east", "n": 1}}, [0, 2, 3]),
        ([("n", ">", 2)], [3]),
    ],
)
def test_filters(filter, want):
    store = filled()
    assert numbers(store.as_retriever(search_kwargs={"filter": filter}).invoke("east")) == want
    store.delete(filter=filter)
    assert len(store.collection) == 4 - len(want)


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_relevance_is_the_cosine(metric):
    store = filled(metric=metric)
    found = store.similarity_search_with_relevance_scores("east")
    assert [score for _, score in found] == pytest.approx([1, 0.96, 0, 0])
    assert asyncio.run(store.asimilarity_search_with_relevance_scores("east")) == found


def test_words_and_diversity_change_the_order():
    store = filled()
    assert numbers(store.similarity_search("go west", 1)) == [0]
    assert numbers(store.similarity_search("go west", 1, hybrid=True)) == [3]
    assert numbers(store.max_marginal_relevance_search("east", 2, lambda_mult=0.1)) == [0, 3]


def test_a_store_sees_a_file_that_another_makes(tmp_path):
    early = CgrtVectorStore(Compass(), tmp_path / "store.db")
    assert early.similarity_search("east") == []
    filled(path=tmp_path / "store.db")
    with pytest.raises(cgrt.ArgumentError, match="either"):
        early.delete()
    assert numbers(early.similarity_search("north", 1)) == [2]


def test_a_mistake_shows_before_anything_is_embedded(tmp_path):
    for options, cause in ({"path": tmp_path / "a/b"}, "no folder"), ({"metric": "l1"}, "l1"):
        with pytest.raises(cgrt.Error, match=cause):
            CgrtVectorStore(None, **options)
    for options, cause in ({"ids": [7]}, "int"), ({"metadatas": [{"a": np.nan}]}, "nan"):
        with pytest.raises(cgrt.Error, match=cause):
            CgrtVectorStore(None).add_texts(["east"], **options)


def test_an_unknown_option_is_not_ignored():
    store = filled(ids=np.array([*"abcd"]))
    for kind in "similarity", "mmr", "similarity_score_threshold":
        options = {"where": [("n", "==", 3)], "score_threshold": 0.5 if "_" in kind else None}
        with pytest.raises(TypeError, match="'where'.*filter"):
            store.as_retriever(search_type=kind, search_kwargs=options).invoke("east")
    for call, first in (store.similarity_search_by_vector, [1, 0]), (store.delete, ["a"]):
        with pytest.raises(TypeError, match="'namespace'"):
            call(first, namespace="other")
    assert numbers(store.similarity_search("east", 1, fetch_k=50)) == [0]


def test_a_store_keeps_to_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = CgrtVectorStore(Compass(), "store.db")
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    store.add_texts(["north"], ids=["a"])
    assert cgrt.Collection(tmp_path / "store.db").keys() == ["a"]
    assert pickle.loads(pickle.dumps(store)).similarity_search("east")[0].id == "a"
    with pytest.raises(TypeError, match="give it a path"):
        pickle.dumps(filled())
