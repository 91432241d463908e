#!/usr/bin/env python3
"""Writes NAME.fbin beside each NAME.txt: one all-MiniLM-L6-v2 embedding for each line.

Needs `pip install huggingface_hub numpy onnxruntime 'tokenizers<1'`. The model is by the
Sentence-Transformers project, under the Apache 2.0 licence; this is its ONNX export.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH = 64


def embed(sentences: list[str]) -> Any:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    tokens = [np.array(tokenizer.encode(sentence).ids) for sentence in sentences]
    tokens = [ids[ids != 0] for ids in tokens]  # without the tokenizer's own padding
    lengths = np.array([len(ids) for ids in tokens])
    rows = np.empty((len(sentences), 384), "<f4")
    # Sentences of one length go together, so that no batch needs padding.
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for batch in np.split(alike, range(BATCH, len(alike), BATCH)):
            ids = np.array([tokens[i] for i in batch], np.int64)
            feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            rows[batch] = model.run(None, feed)[0].mean(axis=1)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def main() -> None:
    for text in [Path(name) for name in sys.argv[1:]] or Path(__file__).parent.glob("*.txt"):
        rows = embed(text.read_text().splitlines())
        text.with_suffix(".fbin").write_bytes(
            np.array(rows.shape, "<u4").tobytes() + rows.tobytes()
        )


if __name__ == "__main__":
    main()
