"""sentence-transformers and a transformers pipeline give the same answers with the manual's line.

`python -m tests.pytorch.libraries` downloads two trained models, so it is not part of the suite.
"""

import logging
from unittest import mock

import numpy as np
import torch

from tests.pytorch.architectures import Failing
from ulna import api

BATCHES = (
    ["A fine film.", "It was far too long, and I left before the end of it."],
    ["Dull.", "Bright and quick.", "Nothing happens twice."],
)


def compare(name, module, answer):
    expected = [answer(batch) for batch in BATCHES]
    module.compile(backend="ulna", dynamic=True, options={"specialize": False})
    with mock.patch.object(api, "load", wraps=api.load) as load:
        errors = [np.abs(answer(b) - x).max() for b, x in zip(BATCHES, expected, strict=True)]
    print(f"{name}: {load.call_count} graphs, largest difference {max(errors):.1e}", flush=True)
    assert load.call_count == 1 and max(errors) < 1e-4


def main():
    from sentence_transformers import SentenceTransformer
    from transformers import pipeline

    torch.set_num_threads(1)
    logging.getLogger("ulna.pytorch").addHandler(Failing())
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    compare("sentence-transformers", model, model.encode)
    pipe = pipeline(
        "sentiment-analysis", model="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )

    def scores(batch):
        return np.array([x["score"] for x in pipe(batch, batch_size=len(batch))])

    compare("pipeline", pipe.model, scores)


if __name__ == "__main__":
    main()
