"""Embed sentences with MiniLM, and rank them by how near they are in meaning to the first.

    pip install '.[hub]' 'tokenizers>=1'
    python examples/embed.py "A cat naps." "Shares fell today." "The kitten is asleep."

The first run downloads the model, which is 90 MB.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import ulna

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
SENTENCES = (
    "A cat is sleeping on the sofa.",
    "The central bank raised interest rates.",
    "The kitten naps on the couch.",
    "A dog runs through the park.",
)


class Embedder:
    def __init__(self, model: str) -> None:
        self.model = ulna.load(model)
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        tokenizer.truncation, tokenizer.padding = Truncation(MOST_TOKENS), Padding()
        self.tokenizer = tokenizer.compile()

    def __call__(self, sentences: list[str]) -> np.ndarray:
        """A vector of length 1 for each sentence. Any batch and any length may come."""
        encodings = self.tokenizer.encode_batch(sentences)
        tokens = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        outputs = self.model.run(
            {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
        )
        sums = (outputs["last_hidden_state"] * mask[..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=list(SENTENCES))
    parser.add_argument("--model", default=f"hf://{REPOSITORY}/onnx/model.onnx")
    arguments = parser.parse_args()

    vectors = Embedder(arguments.model)(arguments.sentences)
    similarities = vectors @ vectors[0]
    for n in np.argsort(-similarities):
        print(f"{similarities[n]:6.3f}  {arguments.sentences[n]}")


if __name__ == "__main__":
    main()
