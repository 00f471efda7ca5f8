"""Programs for the clients' environment. Each is a function here, which prints JSON."""

import json
import os
import sys

import numpy as np

import ulna


def with_numba(path):
    """Each of the two compiles before, after and beside the other, on the one LLVM."""
    from concurrent.futures import ThreadPoolExecutor

    import numba

    def jitted(scale):
        return numba.njit(lambda x: x * np.float32(scale))(np.ones((1, 1, 28, 28), np.float32))

    def scores(image):
        (found,) = ulna.load(path, backends=["cpu"], cache_dir=False).run(image).values()
        return found.tolist()

    first = scores(jitted(1))
    with ThreadPoolExecutor(1) as pool:
        image = pool.submit(jitted, 2)
        again = scores(np.ones((1, 1, 28, 28), np.float32))
    return [first, again, scores(image.result())]


def on_ray(path, folder):
    # Without clustering, Ray takes the loopback address for its own, and looks for no other.
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        ULNA_CACHE_DIR=f"{folder}/cache",
    )
    import ray
    import ray._private.node

    from ulna.ray import Predictor

    class Watched(Predictor):
        def __call__(self, batch):
            found = super().__call__(batch)
            facts = [os.getpid(), self.model.compilations]
            return found | {"facts": np.tile(facts, (len(batch["id"]), 1))}

    # Even with no dashboard and no reporting, this process would ask which cloud it is on.
    assert hasattr(ray._private.node.Node, "start_api_server")
    ray._private.node.Node.start_api_server = lambda *arguments, **keywords: None
    ray.init(
        address="local",
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
    )
    try:
        rows = [{"id": n, "image": np.full((1, 28, 28), n / 8, np.float32)} for n in range(12)]
        results = ray.data.from_items(rows, override_num_blocks=3).map_batches(
            Watched,
            fn_constructor_kwargs={"model": path, "inputs": ["image"], "cache_dir": False},
            compute=ray.data.ActorPoolStrategy(size=1),
            batch_size=4,
        )
        listed = [{k: np.asarray(x).tolist() for k, x in row.items()} for row in results.take_all()]
        return {"rows": listed, "addresses": [node["NodeManagerAddress"] for node in ray.nodes()]}
    finally:
        ray.shutdown()


def with_optimum(folder):
    """A small Llama, exported and then run by optimum, and the same model run by PyTorch."""
    import torch
    import transformers
    from optimum.onnxruntime import ORTModelForCausalLM

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
        eos_token_id=None,
        pad_token_id=0,
    )
    original = transformers.LlamaForCausalLM(config).eval()
    original.save_pretrained(folder)
    exported = ORTModelForCausalLM.from_pretrained(folder, export=True)
    prompts = torch.tensor([[5, 17, 42, 8], [0, 0, 63, 9]])

    def generate(model):
        done = model.generate(
            prompts,
            attention_mask=(prompts > 0).long(),
            max_new_tokens=6,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"tokens": done.sequences.tolist(), "logits": torch.stack(done.logits).tolist()}

    runs = []
    for use_io_binding in (False, True):
        exported.use_io_binding = use_io_binding
        runs.append(generate(exported))
    backends = sorted({layer.backend for layer in exported.session.ulna_model.placement})
    return {"expected": generate(original), "runs": runs, "backends": backends}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
