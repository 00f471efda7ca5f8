"""Save a small model with random weights for each case, and the logits that transformers gives.

    python transformers_models.py FOLDER

It runs in an environment that has PyTorch and transformers, and does not import Ulna.
"""

import sys
from pathlib import Path

LENGTH = 40
COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
CASES = {
    "llama3": ("llama", {"rope_scaling": LLAMA3 | ORIGINAL, "tie_word_embeddings": True}),
    "llama-biases": ("llama", {"rope_scaling": LINEAR, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 8, "head_dim": 32}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2-yarn": ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_theta": 1e6}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": LINEAR, "final_logit_softcapping": 5.0},
    ),
    "phi3": ("phi3", {"sliding_window": 8}),
    "phi3-longrope": ("phi3", {"rope_scaling": LONGROPE, "partial_rotary_factor": 0.75} | ORIGINAL),
}


def save(name, folder):
    import numpy as np
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings = CASES[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**COMMON, **settings})
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        # The default weights are so small that a wrong rotation or a lost bias would not show.
        for key, weights in model.named_parameters():
            is_gain = "norm" in key and not model_type.startswith("gemma")
            weights.normal_(float(is_gain), 0.15)
        tokens = torch.randint(config.vocab_size, (1, LENGTH))
        logits = model(tokens).logits
    model.save_pretrained(folder, max_shard_size="150KB")
    np.savez(folder / "expected.npz", tokens=tokens[0].numpy(), logits=logits[0].numpy())


if __name__ == "__main__":
    for case in CASES:
        save(case, Path(sys.argv[1], case))
