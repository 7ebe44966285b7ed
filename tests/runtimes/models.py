"""The tiny models that the runtimes load. A new model type is one row of `MODELS`."""

from safetensors.torch import load_file, save_file

from support import families
from support.checkpoints import read_json
from support.current_models import save_current
from support.models import character_tokenizer, edit_config

# Wide enough that every format's groups and kernels divide each of two GPUs' shares.
WIDE = families.COMMON | {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 2}
EXPERTS = WIDE | {"moe_intermediate_size": 512, "num_experts": 4, "num_experts_per_tok": 2}
SHARED_EXPERT = {"shared_expert_intermediate_size": 256}
CONFIG_CODE = "import transformers\n\n\nclass Config(transformers.PretrainedConfig):\n    model_type = {!r}\n"
LLAMA4 = {"intermediate_size_mlp": 512, "head_dim": 64, "num_local_experts": 4}


def of_transformers(model_type, settings):
    return lambda folder: families.save_whole(folder, model_type, settings)


def of_family(name, class_name=None, **config):
    """A model of `support.families`. With `class_name` it is published with code, which the runtime reads it by."""

    def save(folder):
        families.build_case(name, folder)
        if class_name:
            model_type = read_json(folder / "config.json")["model_type"]
            (folder / "configuration.py").write_text(CONFIG_CODE.format(model_type))
            edit_config(folder, architectures=[class_name], auto_map={"AutoConfig": "configuration.Config"})
        edit_config(folder, **config)

    return save


def with_published_tower(name):
    """The published towers have no pooling head, and a level in their names that transformers no longer writes."""

    def save(folder):
        families.build_case(name, folder)
        tensors = load_file(folder / "model.safetensors", backend="pread")
        tensors = {key: value for key, value in tensors.items() if not key.startswith("vision_tower.head.")}
        renamed = {key.replace("vision_tower.", "vision_tower.vision_model."): value for key, value in tensors.items()}
        edit_vision(folder, vision_use_head=False)
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})

    return save


def qwen2_vl(folder):
    families.build_case("qwen2-vl", folder)
    edit_vision(folder, in_chans=3)


def edit_vision(folder, **changes):
    edit_config(folder, vision_config=read_json(folder / "config.json")["vision_config"] | changes)


# What these add to a config is in the published ones, or in their code, and the runtimes have no default for it.
FAMILIES = {
    **{name: of_family(name) for name in ("llama3", "qwen2", "qwen3", "phi3", "gemma", "gemma3", "glm4-native")},
    **{name: of_family(name) for name in ("gpt2", "starcoder", "starcoder2", "nemotron", "stablelm", "persimmon")},
    **{name: of_family(name) for name in ("gptj", "falcon-40b", "mixtral", "qwen3-moe", "qwen2.5-vl", "bloom")},
    **{name: with_published_tower(name) for name in ("llava", "gemma3-vision")},
    **{name: of_family(name, "ChatGLMModel") for name in ("chatglm3", "glm4")},
    "chatglm2": of_family("chatglm2", "ChatGLMModel", rope_ratio=1),  # both runtimes read any other as ChatGLM3's
    "mistral": of_family("mistral", sliding_window=None),  # SGLang's Mistral has no window
    "gemma2": of_family("gemma2", hidden_act="gelu_pytorch_tanh"),
    "qwen2-vl": qwen2_vl,
    "xverse": of_family("xverse", "XverseForCausalLM", hidden_act="silu", rms_norm_eps=1e-6),
    "baichuan-7b": of_family("baichuan-v1_7b", "BaiChuanForCausalLM", pad_token_id=0),
}
MODELS = FAMILIES | {
    "dense": of_transformers("llama", WIDE),
    "experts": of_transformers("qwen2_moe", EXPERTS | SHARED_EXPERT),
    "experts-mha": of_transformers("qwen2_moe", EXPERTS | SHARED_EXPERT | {"num_key_value_heads": 4}),
    "llama4-text": of_transformers("llama4_text", WIDE | LLAMA4),
}


def save_model(name, folder):
    """A name that `MODELS` lacks is one of `support.current_models`."""
    if name not in MODELS:
        return save_current(name, folder)
    MODELS[name](folder)
    character_tokenizer().save_pretrained(folder)
    return folder
