"""A LoRA adapter is merged into its base model as PEFT's own merge_and_unload does it."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightsmith
from support.checkpoints import QUICK, convert, distance, plan, read_json, recipe_for, transformers_logits, weight_bytes
from support.models import VOCABULARY, edit_config, random_tokens, save_tiny, tiny_tokenizer
from support.stored_forms import save_gpt_oss_in_mxfp4, stored_tensors
from weightsmith import Refused, load_recipe
from weightsmith.sources.hub.access import DEFAULT_ACCESS
from weightsmith.sources.locating import open_repository
from weightsmith.sources.lora import open_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
BASES = {
    "llama": ("llama", SMALL),
    "biased": ("llama", SMALL | {"attention_bias": True}),
    "tied": ("llama", SMALL | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 1}),
    "mixtral": ("mixtral", SMALL | EXPERTS),
    "qwen3_moe": ("qwen3_moe", SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "granitemoe": ("granitemoe", SMALL | EXPERTS),
    "hybrid": ("granitemoehybrid", SMALL | EXPERTS | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4}),
    "gpt_oss": ("gpt_oss", SMALL | EXPERTS | {"intermediate_size": 64}),
    "gemma3": ("gemma3", {"text_config": SMALL, "vision_config": VISION | {"image_size": 32, "patch_size": 2}}),
}
STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TABLES = ["q_proj", "embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")

    def saved(name):
        if not (root / name).exists():
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(BASES[name][0], **BASES[name][1])
            transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(root / name)
        return root / name

    return saved


def load(base, vocabulary=None, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **options)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def train(base, folder, *, vocabulary=None, safe_serialization=True, **settings):
    """Saves an adapter in which every trainable number has moved."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(load(base, vocabulary), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    return folder


def merged_by_peft(base, adapter, folder, vocabulary=None):
    peft.PeftModel.from_pretrained(load(base, vocabulary), adapter).merge_and_unload().save_pretrained(folder)
    return folder


def merged_source(adapter, **settings):
    return open_adapter(
        *open_repository(str(adapter), None, DEFAULT_ACCESS), recipe_for(adapter, **settings), DEFAULT_ACCESS
    )


def assert_same(found, expected):
    """Bit for bit, but for the rare number that a float32 sum in another order rounds the other way."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        torch.testing.assert_close(found[name], value, rtol=2**-7, atol=1e-7, msg=lambda text, n=name: f"{n}: {text}")
        assert (found[name] != value).float().mean() < 0.002, name


def edit_settings(adapter, **changes):
    (adapter / "adapter_config.json").write_text(json.dumps(read_json(adapter / "adapter_config.json") | changes))


CASES = {
    "plain": ("llama", {}),
    "pickle": ("llama", {"safe_serialization": False}),
    "patterns": (
        "llama",
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\.up_proj": 8}, "alpha_pattern": {"^model.layers.0.*v_proj": 30}},
    ),
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("llama", {"use_dora": True, "target_modules": TABLES}),
    "conv1d": ("gpt2", {}),
    "conv1d dora": ("gpt2", {"use_dora": True}),
    "tables": ("llama", {"target_modules": TABLES}),
    "lora_bias": ("biased", {"target_modules": ["q_proj", "o_proj"], "lora_bias": True}),
    "bias": ("biased", {"target_modules": ["q_proj"], "bias": "all"}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "resized": ("llama", {"vocabulary": 104}),
    "resized tables": ("llama", {"vocabulary": 104, "target_modules": TABLES}),
    "resized saved": ("llama", {"vocabulary": 104, "modules_to_save": ["lm_head", "embed_tokens"]}),
    "token rows": ("tied", {"vocabulary": 104, "trainable_token_indices": [3, 100]}),
    "tied resized": ("tied", {"vocabulary": 104}),
    "tied tables": ("tied", {"target_modules": TABLES}),
    "tied head saved": ("tied", {"modules_to_save": ["lm_head"]}),
    "tied embedding saved": ("tied", {"modules_to_save": ["embed_tokens"], "vocabulary": 104}),
    "kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "experts stored apart": ("mixtral", STACKS | {"rank_pattern": {"experts.down_proj": 2}}),
    "router": ("mixtral", {"target_modules": [], "target_parameters": ["gate.weight", "experts.down_proj"]}),
    "saved experts": ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    "square experts": ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
    "experts named as linears": ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "renamed stacks": ("granitemoe", STACKS),
    "an infinity in the config": ("hybrid", STACKS),
    "transposed stacks": ("gpt_oss", STACKS),
    "renamed modules": ("gemma3", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_tensor_is_as_peft_merges_it(case, bases, tmp_path):
    base, settings = bases(CASES[case][0]), CASES[case][1]
    adapter = train(base, tmp_path / "adapter", **settings)
    theirs = merged_by_peft(base, adapter, tmp_path / "merged", settings.get("vocabulary"))
    source, expected = merged_source(adapter), load_file(theirs / "model.safetensors")
    assert {name: header.shape for name, header in source.headers.items()} == {n: v.shape for n, v in expected.items()}
    assert_same(stored_tensors(source), expected)
    assert_same(stored_tensors(source, in_parts=True), expected)
    for key in ("vocab_size", "tie_word_embeddings"):
        assert source.config.get(key) == read_json(theirs / "config.json").get(key)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),  # PEFT's merge doubles this
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("gemma3", {"modules_to_save": ["lm_head"]}),
        ("mixtral", STACKS),
    ],
    ids=str,
)
def test_the_output_is_the_model_that_was_trained(name, settings, bases, tmp_path, out):
    base, tokens = bases(name), random_tokens(2, 16, 96)
    adapter = train(base, tmp_path / "adapter", **settings)
    convert(adapter, out, format="full_prec")
    trained = peft.PeftModel.from_pretrained(load(base), adapter).float()(tokens).logits.detach()
    assert distance(transformers_logits(out, tokens), trained) < 0.02
    assert distance(transformers_logits(base, tokens), trained) > 0.05


def test_an_update_that_only_one_of_a_tied_pair_had_is_warned_of(bases, tmp_path):
    adapter = train(bases("tied"), tmp_path / "adapter", target_modules=["lm_head"])
    assert "both get the update" in str(plan(adapter, format="full_prec").warnings)


def test_a_base_in_mxfp4_is_merged_with_dequantize(bases, tmp_path):
    packed = save_gpt_oss_in_mxfp4(bases("gpt_oss"), tmp_path / "packed")
    adapter = train(bases("gpt_oss"), tmp_path / "adapter", **STACKS)
    with pytest.raises(Refused, match=r"is quantized.*Add --dequantize"):
        merged_source(adapter, base_model=str(packed))
    floats = load(packed, quantization_config=transformers.Mxfp4Config(dequantize=True), dtype="bfloat16")
    expected = peft.PeftModel.from_pretrained(floats, adapter).merge_and_unload().state_dict()
    assert_same(
        stored_tensors(merged_source(adapter, base_model=str(packed), dequantize=True), in_parts=True), expected
    )


def test_a_conversion_equals_that_of_the_merged_model_and_gives_no_path_away(llama, tmp_path, out):
    size = VOCABULARY + 64
    adapter = train(llama, tmp_path / "adapter", vocabulary=size, modules_to_save=["lm_head"])
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    theirs = merged_by_peft(llama, adapter, tmp_path / "merged", size)
    for folder in (adapter, theirs):
        tokenizer.save_pretrained(folder)
    settings = {"format": "fp8", "calibration": QUICK, "runtime": "vllm", "verify": True}
    report, expected = convert(adapter, out, **settings), convert(theirs, tmp_path / "expected", **settings)
    assert report.quality.source_perplexity == pytest.approx(expected.quality.source_perplexity, rel=1e-3)
    assert report.quality.kl == pytest.approx(expected.quality.kl, rel=0.1)
    assert read_json(out / "config.json")["vocab_size"] == size
    assert "<tool>" in (out / "tokenizer.json").read_text()
    assert (out / "generation_config.json").exists() and not list(out.glob("adapter*"))
    assert report.command == expected.command.replace(str(tmp_path / "expected"), str(out))
    assert "no effect" not in str(report.warnings)
    for file in (file for file in out.iterdir() if file.suffix != ".safetensors"):
        assert str(llama) not in file.read_text() and str(adapter) not in file.read_text(), file
    assert "base_model: local:" in (out / "weightsmith.yaml").read_text()
    assert weightsmith.verify(out).quality.kl == pytest.approx(report.quality.kl, rel=1e-3)


@pytest.mark.parametrize("changed", ["model", "base model"])
def test_a_saved_recipe_notices_a_change_in_either_input(changed, own_llama, tmp_path, out):
    adapter, events = train(own_llama, tmp_path / "adapter"), []
    convert(adapter, out, format="full_prec")
    if changed == "model":
        edit_settings(adapter, lora_alpha=12)
    else:
        save_tiny(own_llama, initializer_range=0.04)
    weightsmith.convert(load_recipe(out), tmp_path / "again", on_event=events.append)
    assert f"The {changed} /" in str(events) and weight_bytes(out) != weight_bytes(tmp_path / "again")


def test_an_adapter_beside_the_weights_is_merged_into_those(llama, own_llama, tmp_path, out):
    adapter = train(llama, tmp_path / "adapter")
    expected = load_file(merged_by_peft(llama, adapter, tmp_path / "merged") / "model.safetensors")
    edit_settings(shutil.copytree(adapter, own_llama, dirs_exist_ok=True), base_model_name_or_path="/gone")
    assert "beside the weights" in str(convert(own_llama, out, format="full_prec").warnings)
    assert_same({n: v for file in out.glob("*.safetensors") for n, v in load_file(file).items()}, expected)


def test_from_the_hub_the_plan_fetches_no_weights_and_the_job_fetches_them_in_order(hub, tmp_path, monkeypatch, out):
    base = save_tiny(tmp_path / "base", shard="1MB", num_hidden_layers=3)
    adapter = train(base, tmp_path / "adapter")
    edit_settings(adapter, base_model_name_or_path="owner/base")
    hub.repositories |= {"owner/base": base, "owner/tuned": adapter}
    with hub.for_this_process(monkeypatch, tmp_path / "cache"):
        planned = plan("owner/tuned", format="full_prec")
        assert not [file for file in hub.downloads if file.endswith(".safetensors")]
        assert planned.recipe.base_model == "owner/base" and len(planned.recipe.base_revision) == 40
        files = [*base.glob("*.safetensors"), adapter / "adapter_model.safetensors"]
        assert planned.model.download_size == sum(file.stat().st_size for file in files)
        report = convert("owner/tuned", out, format="full_prec", discard_shards=True)
    shards = read_json(base / "model.safetensors.index.json")["weight_map"]
    order = [hub.downloads.index(shards[f"model.layers.{n}.mlp.up_proj.weight"]) for n in range(3)]
    assert order == sorted(order) and "no effect" not in str(report.warnings)
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert "<code>owner/base</code>" in (out / "README.md").read_text()


def test_the_plan_imports_no_torch_even_where_transformers_is_asked(bases, tmp_path):
    adapter = train(bases("mixtral"), tmp_path / "adapter", **STACKS)
    script = "import sys, weightsmith as w; p = w.plan(w.Recipe(model=sys.argv[1], format='full_prec'))"
    subprocess.run([sys.executable, "-c", f"{script}; assert p.ok and 'torch' not in sys.modules", adapter], check=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "IA3 adapter.*merge_and_unload"),
        ({"peft_type": "PREFIX_TUNING"}, "changes no weights"),
        ({"init_lora_weights": "pissa_niter_4"}, "initialization .pissa_niter_4. had changed"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "repeats layers"),
        ({"r": 8}, r"do not fit.*not floats \[8, "),
        ({"r": "four"}, "'four' as the r"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
        ({"use_dora": True}, "use_dora.*disagrees"),
        ({"base_model_name_or_path": None}, "does not name its base.*--base-model"),
        ({"base_model_name_or_path": "/data/run/base"}, "author's machine.*--base-model"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_merged_are_refused(changes, message, bases, tmp_path):
    edit_settings(train(bases("llama"), tmp_path / "adapter"), **changes)
    with pytest.raises(Refused, match=message):
        plan(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("score.weight", (2, 64), "no place for the adapter's score.weight"),
        ("model.layers.0.self_attn.q_proj.lora_E", (4, 1), "no place for.*lora_E"),
        ("model.layers.0.self_attn.q_proj.lora_B.bias", (64,), "no bias to add it to"),
        ("model.layers.7.self_attn.q_proj.lora_A.weight", (4, 64), "only one of the two factors"),
        ("model.norm.weight", (32,), "do not fit.*model.norm.weight"),
    ],
)
def test_no_tensor_of_an_adapter_is_passed_over(name, shape, message, bases, tmp_path):
    file = train(bases("llama"), tmp_path / "adapter") / "adapter_model.safetensors"
    save_file(load_file(file) | {f"base_model.model.{name}": torch.ones(shape)}, file)
    with pytest.raises(Refused, match=message):
        plan(file.parent)


def test_a_base_that_cannot_be_dequantized_is_refused_and_another_can_be_named(llama, own_llama, tmp_path):
    adapter = train(own_llama, tmp_path / "adapter")
    edit_config(own_llama, quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(Refused, match=r"is quantized.*unquantized release as --base-model"):
        plan(adapter, dequantize=True)
    assert plan(adapter, base_model=str(llama), format="full_prec").recipe.base_model == str(llama)
