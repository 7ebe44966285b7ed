"""Models of real shapes with random weights, written a tensor at a time. Run as: synthetic.py NAME FOLDER"""

import json
import sys
from pathlib import Path

# Hidden size, intermediate size, heads, KV heads, layers, vocabulary.
SHAPES = {
    "8B, 2 layers": (4096, 14336, 32, 8, 2, 128256),
    "8B": (4096, 14336, 32, 8, 32, 128256),
    "70B, 4 layers": (8192, 28672, 64, 8, 4, 128256),
    "405B, 2 layers": (16384, 53248, 128, 8, 2, 128256),
    "2.2 GB": (2048, 5632, 32, 4, 22, 32000),  # TinyLlama's
    "8 GB": (3072, 8192, 24, 8, 38, 32000),
    "30B-A3B, 1 layer": (2048, 768, 32, 4, 1, 151936),
    "4 layers": (768, 2048, 12, 4, 4, 32000),
    "40 layers": (768, 2048, 12, 4, 40, 32000),
}
EXPERTS = {"30B-A3B, 1 layer": 128}  # these are Qwen3-MoE models, and the others Llamas


def tensor_shapes(hidden, inner, heads, kv_heads, layers, vocabulary, experts):
    """A dictionary for each shard."""
    size = 128 if experts else hidden // heads
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
        "self_attn.q_proj": (heads * size, hidden),
        "self_attn.o_proj": (hidden, heads * size),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (kv_heads * size, hidden)),
    }
    for mlp in [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]:
        layer |= {
            f"{mlp}.gate_proj": (inner, hidden),
            f"{mlp}.up_proj": (inner, hidden),
            f"{mlp}.down_proj": (hidden, inner),
        }
    if experts:
        layer |= {"mlp.gate": (experts, hidden), "self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
    yield {"model.embed_tokens": (vocabulary, hidden)}
    for index in range(layers):
        yield {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    yield {"model.norm": (hidden,), "lm_head": (vocabulary, hidden)}


def save(name, folder):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    pool = (0.02 * torch.randn(2**24 + 1)).bfloat16()  # drawing every number would take longer than converting it

    def random(shape):
        if len(shape) == 1:
            return (0.3 * torch.randn(shape)).exp().bfloat16()
        count = shape[0] * shape[1]
        return pool.roll(int(torch.randint(len(pool), ()))).repeat(count // len(pool) + 1)[:count].view(shape).clone()

    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for number, shard in enumerate(tensor_shapes(*SHAPES[name], EXPERTS.get(name, 0))):
        tensors = {f"{module}.weight": random(shape) for module, shape in shard.items()}
        save_file(tensors, folder / f"model-{number:05}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"model-{number:05}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    keys = "hidden_size intermediate_size num_attention_heads num_key_value_heads num_hidden_layers vocab_size"
    config = dict(zip(keys.split(), SHAPES[name], strict=True))
    config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    if name in EXPERTS:
        config |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "head_dim": 128}
        config |= {"num_experts": EXPERTS[name], "num_experts_per_tok": 8, "moe_intermediate_size": SHAPES[name][1]}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))


if __name__ == "__main__":
    save(sys.argv[1], Path(sys.argv[2]))
