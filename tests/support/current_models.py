"""Tiny models of the types that are served today, stored as their publishers store them.

A name is a key of `TYPES`, and then any of: `+stacked` for a layer's experts in two tensors, `+mtp` for a
multi-token-prediction layer, and `+fp8` for weights in FP8 blocks.
"""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from .checkpoints import read_json
from .families import model_class
from .models import character_tokenizer, edit_config

# Some keys here mean nothing to transformers, but the publishers' configs have them and vLLM has no default for them.
VOCABULARY, HIDDEN = 128, 128
_PLAIN = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 2, "max_position_embeddings": 64}
_PLAIN |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0}
_DENSE = _PLAIN | {"intermediate_size": 128}
_GQA = _DENSE | {"head_dim": 32}
_TOP_2 = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_QWEN_EXPERTS = _TOP_2 | {"num_experts": 4, "norm_topk_prob": True}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 128}
_DEEPSEEK_EXPERTS = _TOP_2 | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 32}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
_DEEPSEEK = _DENSE | _LATENT | _DEEPSEEK_EXPERTS | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_INDEXER = {"index_n_heads": 4, "index_head_dim": 128, "index_topk": 64}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = _HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
_SHORT_CONVOLUTION = {"layer_types": ["conv", "full_attention"], "conv_dim": HIDDEN, "block_dim": HIDDEN}
_SHARING = {"num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
_SHARING |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SQUARE_TOWER = _TOWER | {"image_size": 8, "patch_size": 4}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": HIDDEN}
_QWEN_TOWER |= {"num_position_embeddings": 4}


def _qwen_with_vision(text, sections, **tower):
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": sections, "mrope_interleaved": True}
    rope["partial_rotary_factor"] = sum(sections) / 16
    return {"text_config": text | {"rope_parameters": rope}, "vision_config": _QWEN_TOWER | tower}


def _gemma4(text):
    text = _GQA | _WINDOWED | {"global_head_dim": 64, "hidden_size_per_layer_input": 0} | text
    tower = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 16}
    return {"text_config": text, "vision_config": tower}


def _with_pixtral(model_type, text):
    tower = _SQUARE_TOWER | {"model_type": "pixtral", "head_dim": 16}
    return {"text_config": text | {"model_type": model_type}, "vision_config": tower, "tie_word_embeddings": False}


_QWEN3_5_MOE = _PLAIN | {"head_dim": 32} | _DELTA_NET | _QWEN_EXPERTS | _SHARED_EXPERT
_LLAMA4_TOWER = {"intermediate_size": 128, "vision_output_dim": 32, "projector_input_dim": 32}
_LLAMA4_TOWER = _SQUARE_TOWER | _LLAMA4_TOWER | {"projector_output_dim": 32}
_DEEPSEEK_V4 = _PLAIN | _TOP_2 | _INDEXER | {"n_routed_experts": 4, "mlp_layer_types": ["hash_moe", "moe"]}
_DEEPSEEK_V4 |= {"num_key_value_heads": 1, "head_dim": 128, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2}
_DEEPSEEK_V4 |= {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"], "sliding_window": 8}
_DEEPSEEK_V4 |= {"num_hash_layers": 1, "compress_ratios": [4, 128], "topk_method": "noaux_tc"}
_DEEPSEEK_V4["expert_dtype"] = "fp8"  # with "fp4", vLLM's class for CPUs renames scales that the one for GPUs does not
_KIMI = {"text_config": _DEEPSEEK | {"model_type": "deepseek_v3"}, "tie_word_embeddings": False}
_KIMI |= {"vision_config": _TOWER | {"pos_emb_height": 2, "pos_emb_width": 2}, "projection_hidden_size": 32}
_KIMI_LINEAR = _DENSE | _LATENT | _HYBRID | {"q_lora_rank": None, "linear_head_dim": 32, "linear_num_heads": 4}
_KIMI_LINEAR |= {"mlp_layer_types": ["dense", "sparse"], "moe_intermediate_size": 128, "num_experts": 4}
_KIMI_LINEAR |= {"num_experts_per_token": 2, "first_k_dense_replace": 1, "mla_use_nope": True}
_KIMI_LINEAR["linear_attn_config"] = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 4, "head_dim": 32}
_KIMI_LINEAR["linear_attn_config"]["short_conv_kernel_size"] = 4
_NEMOTRON_H = {key: value for key, value in _GQA.items() if key != "num_hidden_layers"} | _TOP_2
_NEMOTRON_H |= {"mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 16, "n_groups": 1, "chunk_size": 16}
_NEMOTRON_H |= {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 128}
_GRANITE_H = _DENSE | _HYBRID | _LOCAL_EXPERTS | {"shared_intermediate_size": 128}
_GRANITE_H |= {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}

# name: model_type, settings
TYPES = {
    "qwen3": ("qwen3", _GQA),
    "qwen3-moe": ("qwen3_moe", _GQA | _QWEN_EXPERTS),
    "qwen3-next": ("qwen3_next", _GQA | _DELTA_NET | _QWEN_EXPERTS | _SHARED_EXPERT),
    "qwen3.5": ("qwen3_5", _qwen_with_vision(_GQA | _DELTA_NET, [2, 1, 1])),
    "qwen3.5-moe": ("qwen3_5_moe", _qwen_with_vision(_QWEN3_5_MOE, [2, 1, 1])),
    "qwen3-vl": ("qwen3_vl", _qwen_with_vision(_GQA, [6, 5, 5], deepstack_visual_indexes=[0])),
    "qwen3-vl-moe": ("qwen3_vl_moe", _qwen_with_vision(_GQA | _QWEN_EXPERTS, [6, 5, 5], deepstack_visual_indexes=[0])),
    "gemma3n": ("gemma3n_text", _GQA | _WINDOWED | _SHARING | {"activation_sparsity_pattern": [0.0] * 4}),
    "gemma4-e": ("gemma4", _gemma4(_SHARING)),
    "gemma4": ("gemma4", _gemma4({"attention_k_eq_v": True, "num_global_key_value_heads": 1})),
    "gemma4-moe": ("gemma4", _gemma4(_QWEN_EXPERTS | {"enable_moe_block": True, "top_k_experts": 2})),
    "llama4": (
        "llama4",
        {"text_config": _GQA | {"intermediate_size_mlp": 128, "num_local_experts": 4}, "vision_config": _LLAMA4_TOWER},
    ),
    "gpt-oss": ("gpt_oss", _GQA | _WINDOWED | _LOCAL_EXPERTS),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK),
    "deepseek-v3.2": ("deepseek_v32", _DEEPSEEK | _INDEXER),
    "deepseek-v4": ("deepseek_v4", _DEEPSEEK_V4),
    "kimi-k2.5": ("kimi_k25", _KIMI),
    "kimi-linear": ("kimi_linear", _KIMI_LINEAR),
    "glm-4.5": ("glm4_moe", _GQA | _DEEPSEEK_EXPERTS),
    "glm-5": ("glm_moe_dsa", _DEEPSEEK | _INDEXER),
    "minimax-m2": (
        "minimax_m2",
        _GQA
        | _LOCAL_EXPERTS
        | {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True},
    ),
    "nemotron-h": ("nemotron_h", _NEMOTRON_H),
    "granite-moe": ("granitemoe", _DENSE | _LOCAL_EXPERTS),
    "granite4-h": ("granitemoehybrid", _GRANITE_H),
    "mistral3": ("mistral3", _with_pixtral("mistral", _GQA | {"sliding_window": None})),
    "mistral4": ("mistral3", _with_pixtral("mistral4", _DEEPSEEK | {"qk_nope_head_dim": 16})),
    "olmo3": ("olmo3", _DENSE | _WINDOWED),
    "lfm2": ("lfm2", _DENSE | _SHORT_CONVOLUTION | {"block_auto_adjust_ff_dim": False}),
    "lfm2-moe": ("lfm2_moe", _DENSE | _SHORT_CONVOLUTION | _QWEN_EXPERTS | {"num_dense_layers": 1}),
    "embedder": ("qwen3", _GQA | {"tie_word_embeddings": True}),
    "reranker": ("qwen3", _GQA | {"num_labels": 1}),
}
AUTO_CLASSES = {"embedder": transformers.AutoModel, "reranker": transformers.AutoModelForSequenceClassification}
STORED_FORMS = [
    *("qwen3-moe+stacked", "qwen3.5-moe+stacked+mtp", "qwen3.5+mtp", "qwen3-next+mtp", "glm-4.5+mtp"),
    *("deepseek-v3+mtp+fp8", "minimax-m2+fp8"),
]
GENERATORS = [*(name for name in TYPES if name not in AUTO_CLASSES), *STORED_FORMS]
# transformers reads these names, but writes others.
_PUBLISHED_NAMES = {
    "deepseek-v4": {"model.": "", "embed_tokens": "embed", "hc_head.hc": "hc_head", "attn.norm": "attn.kv_norm"},
    "kimi-k2.5": {"model.blocks": "model.layers", "model.mm_projector": "mm_projector", "encoder.patch": "patch"},
    "kimi-linear": {"layers.0.block_sparse_moe": "layers.0.mlp"},
}
POOLING_FILES = {
    "modules.json": [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "1_Pooling/config.json": {"word_embedding_dimension": HIDDEN, "pooling_mode_lasttoken": True},
    "config_sentence_transformers.json": {"similarity_fn_name": "cosine"},
}


def settings_for(name, format):
    """What a user has to say to convert the model to that format, or to the one that it can have."""
    return {"format": "mxfp4" if name == "gpt-oss" else format, "dequantize": "+fp8" in name}


@torch.no_grad()
def save_current(name, folder, **changes):
    """Every parameter is random, and a few channels of each norm are large, so that no mistake can hide."""
    kind, *forms = name.split("+")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(TYPES[kind][0], **copy.deepcopy(TYPES[kind][1] | changes))
    model = AUTO_CLASSES[kind].from_config(config) if kind in AUTO_CLASSES else model_class(config)._from_config(config)
    for key, parameter in model.named_parameters():
        if parameter.ndim > 1 and parameter.is_floating_point():
            parameter.normal_(std=0.05)
        elif parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
            parameter[::50] += 2 * key.endswith("norm.weight")
    for table in (table for key, table in model.named_buffers() if key.endswith("tid2eid")):  # each token's experts
        table.copy_(torch.rand(len(table), 4).argsort()[:, :2])
    model.bfloat16().save_pretrained(folder, save_original_format="stacked" not in forms)
    tensors = load_file(folder / "model.safetensors", backend="pread")
    for saved, published in _PUBLISHED_NAMES.get(kind, {}).items():
        tensors = {key.replace(saved, published): tensor for key, tensor in tensors.items()}
    tensors = _with_mtp_layer(tensors, folder, kind) if "mtp" in forms else tensors
    tensors = _in_fp8_blocks(tensors, folder) if "fp8" in forms else tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for file, content in POOLING_FILES.items() if kind == "embedder" else ():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    if kind == "kimi-k2.5":
        edit_config(folder, architectures=["KimiK25ForConditionalGeneration"])  # transformers spells it otherwise
    character_tokenizer().save_pretrained(folder)
    return folder


def mtp_prefixes(folder):
    return ("mtp.", f"model.layers.{read_json(folder / 'config.json').get('num_hidden_layers')}.")


def _with_mtp_layer(tensors, folder, kind):
    """Qwen keeps it under `mtp`. DeepSeek and GLM number it as the layer after the last."""
    if kind.startswith("qwen"):
        layer, outer, joint = "mtp.layers.0.", "mtp.", "fc"
        norms = ("pre_fc_norm_hidden", "pre_fc_norm_embedding", "norm")
    else:
        layer, outer, joint, norms = (
            "model.layers.2.",
            "model.layers.2.",
            "eh_proj",
            ("hnorm", "enorm", "shared_head.norm"),
        )
        edit_config(folder, num_nextn_predict_layers=1)
        tensors[f"{outer}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{outer}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    added = {layer + key.partition(".layers.1.")[2]: t.flip(0) for key, t in tensors.items() if ".layers.1." in key}
    added |= {f"{outer}{norm}.weight": torch.rand(HIDDEN).bfloat16() for norm in norms}
    return tensors | added | {f"{outer}{joint}.weight": torch.randn(HIDDEN, 2 * HIDDEN).bfloat16()}


def _in_fp8_blocks(tensors, folder):
    for key in [key for key in tensors if re.search(r"(self_attn|mlp|experts)\.(.*proj.*|\d+\.w\d)\.weight", key)]:
        rows, columns = tensors[key].shape
        scale = (1 + float(torch.rand(()))) / 1024  # one for all blocks, since transformers misplaces a partial block
        tensors[f"{key}_scale_inv"] = torch.full((-(-rows // 128), -(-columns // 128)), scale)
        tensors[key] = (tensors[key].float() / scale).to(torch.float8_e4m3fn)
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    edit_config(folder, quantization_config=blocks)
    return tensors
