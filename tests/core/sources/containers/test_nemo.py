import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import weightsmith
from support.checkpoints import convert, distance, our_logits, plan, read_json, transformers_logits
from support.containers import FIXTURES, converted, packed, save_nemo, sentencepiece_model
from support.families import LLAMA3_ROPE, TOKENS, load_whole, save_megatron_gpt, save_whole, whole_logits
from support.models import random_tokens, save_tokens, tiny_tokenizer
from weightsmith import Refused

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 64}
TWIN = SIZES | {"vocab_size": 104, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
MHA = TWIN | {"intermediate_size": 48, "num_key_value_heads": 4}
GROUPED = MHA | {"num_key_value_heads": 2}
GPT = SIZES | {"num_layers": 2, "ffn_hidden_size": 48}
ROPE = GPT | {"position_embedding_type": "rope", "bias": False, "share_embeddings_and_output_weights": False}
GPT_NEXT = ROPE | {"normalization": "layernorm1p", "activation": "fast-swiglu", "rotary_percentage": 0.5}
OLD_LLAMA = ROPE | {"normalization": "rmsnorm", "activation": "fast-swiglu", "layernorm_epsilon": 1e-6}
LLAMA = OLD_LLAMA | {"mcore_gpt": True, "num_query_groups": 2}
GEMMA = LLAMA | {"activation": "geglu", "kv_channels": 16, "share_embeddings_and_output_weights": True}
STABLELM = ("stablelm", MHA | {"partial_rotary_factor": 0.5})


def second(name, function="silu", **settings):
    usual = GPT | {"num_query_groups": 2, "normalization": "RMSNorm", "position_embedding_type": "rope"}
    usual |= {"gated_linear_unit": True, "add_bias_linear": False, "share_embeddings_and_output_weights": False}
    usual |= {"activation_func": {"_call_": False, "_target_": f"some.module.{function}"}, "layernorm_epsilon": 1e-6}
    return usual | {"_target_": f"nemo.collections.llm.gpt.model.{name}"} | settings


GEMMA2_CAPS = {"query_pre_attn_scalar": 7, "attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0}
GEMMA2 = {"kv_channels": 16, "layernorm_zero_centered_gamma": True, "share_embeddings_and_output_weights": True}
# The twin's type and settings; NeMo's settings; how it is saved.
CASES = {
    "gpt-next": (*STABLELM, GPT_NEXT, {"norm_shift": -1}),
    "gpt-next-tp": (*STABLELM, GPT_NEXT, {"norm_shift": -1, "tp": 4}),
    "gpt-next-tp-pp": (*STABLELM, GPT_NEXT, {"norm_shift": -1, "tp": 2, "pp": 2}),
    "gpt2": ("gpt2", TWIN | {"n_inner": 48}, GPT, {"tp": 2, "pp": 2}),
    "gpt2-legacy": ("gpt2", TWIN | {"n_inner": 48}, GPT | {"megatron_legacy": True}, {"tp": 2}),
    "gpt2-unscaled-exact-gelu": (
        "gpt2",
        TWIN | {"n_inner": 48, "scale_attn_weights": False, "activation_function": "gelu"},
        GPT | dict.fromkeys(("normalize_attention_scores", "apply_query_key_layer_scaling", "bias_gelu_fusion"), False),
        {},
    ),
    "starcoder": (
        "gpt_bigcode",
        TWIN | {"n_inner": 48},
        GPT | {"mcore_gpt": True, "num_query_groups": 1},
        {"backend": "zarr"},
    ),
    "starcoder2": (
        "starcoder2",
        GROUPED | {"sliding_window": 5},
        GPT | {"mcore_gpt": True, "num_query_groups": 2, "position_embedding_type": "rope", "window_size": [5, 0]},
        {"tp": 2, "pp": 2},
    ),
    "swiglu": ("llama", MHA, OLD_LLAMA | {"activation": "swiglu"}, {"tp": 2}),
    "reglu": ("llama", MHA | {"hidden_act": "relu"}, OLD_LLAMA | {"activation": "reglu"}, {}),
    "fast-reglu": ("llama", MHA | {"hidden_act": "relu"}, OLD_LLAMA | {"activation": "fast-reglu"}, {"tp": 2}),
    "fast-geglu-with-biases": (
        "llama",
        MHA | {"hidden_act": "gelu_pytorch_tanh", "attention_bias": True, "mlp_bias": True},
        OLD_LLAMA | {"activation": "fast-geglu", "bias": True},
        {"tp": 2},
    ),
    "llama-by-rank": ("llama", GROUPED, LLAMA, {"tp": 2, "pp": 2}),
    "llama-padded": ("llama", GROUPED, LLAMA | {"override_vocab_size": 104}, {"backend": "zarr", "rows": 128}),
    "nemotron": (
        "nemotron",
        GROUPED,
        GPT_NEXT | {"activation": "squared-relu", "mcore_gpt": True, "num_query_groups": 2},
        {"backend": "torch_dist"},
    ),
    "gemma-with-whole-gains": (
        "gemma",
        GROUPED | {"head_dim": 16},
        GEMMA | {"apply_embedding_scaling": True, "openai_gelu": True},
        {"backend": "zarr", "norm_shift": 1},
    ),
    "gemma2": (
        "gemma2",
        GROUPED | GEMMA2_CAPS | {"head_dim": 16, "sliding_window": 5},
        second("gemma2.Gemma2Config2B", "openai_gelu", **GEMMA2, **GEMMA2_CAPS, window_size=[5, 0]),
        {"backend": "torch_dist"},
    ),
    "llama3.1": (
        "llama",
        GROUPED | {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 16, "rope_theta": 500.0}},
        second("llama.Llama31Config8B", scale_factor=8.0, old_context_len=16, rotary_base=500),
        {"backend": "torch_dist"},
    ),
    "mistral": (
        "mistral",
        GROUPED | {"sliding_window": 5, "head_dim": 16},
        second("mistral.MistralConfig7B", window_size=[5, 0], kv_channels=16),
        {"backend": "zarr"},
    ),
    "qwen2": ("qwen2", GROUPED, LLAMA | {"qkv_bias": True}, {"tp": 2}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 8}, second("qwen3.Qwen3Config", qk_layernorm=True), {"backend": "zarr"}),
}


def save_twin(folder, model_type, settings, dtype=torch.float32):
    """Its numbers have few enough digits that adding 1 and taking it off again is exact."""
    model = load_whole(save_whole(folder, model_type, settings).folder)
    for parameter in model.parameters():
        parameter.data = (parameter.data * (4 if parameter.ndim > 1 else 1) * 1024).round() / 1024
    model.to(dtype).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return save_twin(tmp_path_factory.mktemp("twin"), "llama", GROUPED, torch.bfloat16)


@pytest.mark.parametrize("case", CASES)
def test_it_converts_to_the_bytes_of_its_twin_and_its_config_gives_the_same_logits(case, tmp_path):
    model_type, twin_settings, settings, how = CASES[case]
    twin = save_twin(tmp_path / "twin", model_type, twin_settings)
    archive = packed(save_nemo(twin, tmp_path / "model", settings, **how))
    assert converted(archive, "from-nemo") == converted(twin, "from-twin")
    assert distance(whole_logits(load_whole("from-nemo")), whole_logits(load_whole(twin))) < 1e-5


STRETCHED = {"partial_rotary_factor": 0.5, "rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
NEMO_STRETCHED = {"bias": True, "rotary_base": 500, "seq_len_interpolation_factor": 2}
LEARNED = {"position_embedding_type": "learned_absolute"}
# The twin's settings; NeMo's, beyond GPT-Next's; what TensorRT-LLM calls the activation.
GATED = {
    "biases": (STRETCHED, NEMO_STRETCHED, "swiglu"),
    "learned": ({}, LEARNED, "swiglu"),
    "nemos-defaults": (
        {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True},
        LEARNED | {"bias": True, "activation": "geglu", "share_embeddings_and_output_weights": True},
        "geglu",
    ),
    "grouped-exact-gelu": (
        {"hidden_act": "gelu", "num_key_value_heads": 2},
        LEARNED | {"activation": "geglu", "bias_activation_fusion": False, "mcore_gpt": True, "num_query_groups": 2},
        "geglu",
    ),
    "reglu": (STRETCHED | {"hidden_act": "relu"}, NEMO_STRETCHED | {"activation": "fast-reglu"}, None),
}


def save_gated(folder, case):
    twin_settings, changes, _ = GATED[case]
    settings = GPT_NEXT | changes
    is_learned = settings["position_embedding_type"] != "rope"
    twin = save_megatron_gpt(folder / "twin", MHA | twin_settings, bias=settings["bias"], learned=is_learned)
    return twin, save_nemo(twin.folder, folder / "model", settings, tp=2, pp=2, norm_shift=-1)


@pytest.mark.parametrize("case", GATED)
def test_a_gated_mlp_with_biases_or_learned_positions_gives_the_logits_of_a_patched_stablelm(case, tmp_path, out):
    twin, folder = save_gated(tmp_path, case)
    settings, name = {"format": "full_prec", "dtype": "float32", "target": "trtllm-ranks", "tp": 2}, GATED[case][2]
    if name is None:
        assert "cannot express the activation 'relu'" in str(plan(folder, **settings).problems)
        settings["target"] = "compressed-tensors"
    convert(folder, out, **settings)
    assert all(distance(logits, twin.expected) < 2e-6 for logits in our_logits(out, TOKENS))
    assert name is None or read_json(out / "config.json")["hidden_act"] == name


def test_such_a_model_is_calibrated_for_the_one_runtime_that_has_it(tmp_path, out):
    twin, folder = save_gated(tmp_path, "nemos-defaults")
    problem = plan(folder, runtime="vllm", format="full_prec").problems[0]
    assert (problem.cause, problem.fix) == (
        "vLLM has no Gated Megatron GPT architecture.",
        "Use --runtime trtllm-engine.",
    )
    tokens = save_tokens(tmp_path / "tokens.jsonl", random_tokens(4, 32, 104))
    convert(folder, out, format="fp8", tp=2, calibration=tokens)
    assert 1e-3 < distance(our_logits(out, TOKENS)[1], twin.expected) < 0.1
    wanted = {"architecture": "GPTForCausalLM", "bias": True, "position_embedding_type": "learned_absolute"}
    assert read_json(out / "config.json").items() >= wanted.items()

    written, stored = (
        load_file(out / "rank1.safetensors"),
        torch.load(folder / "tp_rank_01_pp_rank_000/model_weights.ckpt"),
    )
    names = {"layers.0.mlp.fc.bias": "encoder.layers.0.mlp.dense_h_to_4h.bias"}
    names |= {"layers.0.mlp.gate.bias": "encoder.layers.0.mlp.dense_h_to_4h_2.bias"}
    names |= {"position_embedding.weight": "embedding.position_embeddings.weight"}
    for ours, theirs in names.items():
        assert torch.equal(written[f"transformer.{ours}"], stored[f"model.language_model.{theirs}"].half())


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_what_megatron_saved_in_each_of_its_ways_gives_megatrons_logits(kind):
    recorded, ways = read_json(FIXTURES / "megatron.json"), ("ranks", "zarr", "torch_dist")
    by_rank, zarr, torch_dist = (converted(FIXTURES / f"{kind}-{way}.nemo", way) for way in ways)
    assert by_rank == zarr == torch_dist
    logits = transformers_logits("ranks", torch.tensor(recorded["input_ids"]))
    assert distance(logits[0, -1], torch.tensor(recorded[kind])) < 1e-4


def test_it_is_found_however_it_is_packed_or_named_and_nothing_is_written_there(twin, tmp_path):
    folder = save_nemo(twin, tmp_path / "a [b]/model", LLAMA, tp=2)
    expected, archive = converted(twin, "from-twin"), packed(folder, "w:gz", inside="with-its-folder")
    (tmp_path / "alone").mkdir()
    shutil.copy(archive, tmp_path / "alone/Model.NEMO")
    one_rank = save_nemo(twin, tmp_path / "one/model", LLAMA)
    names = (folder, archive, folder / "model_config.yaml", tmp_path / "alone", one_rank / "model_weights.ckpt")
    before = sorted(folder.parent.rglob("*"))
    for number, name in enumerate((*names, one_rank.parent)):
        assert converted(name, f"out-{number}") == expected
    assert sorted(folder.parent.rglob("*")) == before
    assert weightsmith.inspect(archive).container == "NeMo (2 x 1 ranks)"
    assert weightsmith.load_recipe("out-1").model in (str(archive), str(tmp_path / "alone"))  # the same content


def test_layers_saved_apart_with_the_gate_and_up_apart(twin, tmp_path):
    path, state = save_nemo(twin, tmp_path / "model", LLAMA) / "model_weights.ckpt", {}
    for name, tensor in torch.load(path).items():
        state |= (
            dict(zip((f"{name}_w", f"{name}_v"), tensor.chunk(2), strict=True))
            if "fc1.weight" in name
            else {name: tensor}
        )
    torch.save(state, path)
    assert converted(path.parent, "from-nemo") == converted(twin, "from-twin")


@pytest.mark.parametrize(
    "stated",
    [
        {"activation": "swiglu"},  # with one matrix, as TensorRT-LLM's converter reads it
        {"share_embeddings_and_output_weights": None},
        {"bias": None, "num_query_groups": 0, "num_moe_experts": 0},
    ],
    ids=["joined", "head", "unset"],
)
def test_where_the_settings_are_vague_the_tensors_decide(stated, tmp_path):
    twin = save_twin(tmp_path / "twin", "llama", MHA)
    folder = save_nemo(twin, tmp_path / "model", OLD_LLAMA, tp=2, pp=2)
    kept = {key: value for key, value in (OLD_LLAMA | stated).items() if value is not None}
    (folder / "model_config.yaml").write_text(yaml.safe_dump(kept))
    assert converted(folder, "from-nemo") == converted(twin, "from-twin")
    assert distance(whole_logits(load_whole("from-nemo")), whole_logits(load_whole(twin))) < 1e-5


def test_nemo_2_with_only_its_class_and_sizes_and_a_tokenizer_that_no_setting_names(tmp_path):
    twin = save_twin(tmp_path / "twin", "llama", MHA | {"rms_norm_eps": 1e-5})
    settings = GPT | {"_target_": "nemo.collections.llm.LlamaConfig"}
    folder = save_nemo(twin, tmp_path / "model", settings, backend="torch_dist")
    tiny_tokenizer().save_pretrained(folder / "context/nemo_tokenizer")
    assert converted(folder, "from-nemo") == converted(twin, "from-twin")
    assert distance(whole_logits(load_whole("from-nemo")), whole_logits(load_whole(twin))) < 1e-5
    assert plan(folder).model.has_tokenizer
    assert any("rotary_base = 10000" in warning for warning in plan(folder).warnings)


def test_nemo_2s_mixtral_is_written_as_nemo_exports_it_with_a_warning(tmp_path):
    with tarfile.open(FIXTURES / "experts-zarr.nemo") as archive:
        archive.extractall("model", filter="data")
    path, changes = Path("model/model_config.yaml"), {"_target_": "MixtralConfig8x7B", "moe_router_pre_softmax": True}
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))
    planned = plan(tmp_path / "model", format="full_prec")
    assert planned.ok
    assert any("moe_router_pre_softmax is not kept" in warning for warning in planned.warnings)


def test_a_trainers_checkpoint_brings_its_own_settings(twin, tmp_path):
    folder = save_nemo(twin, tmp_path / "model", LLAMA)
    state = {
        name.replace("model.", "model.module.", 1): t for name, t in torch.load(folder / "model_weights.ckpt").items()
    }
    shutil.rmtree(folder)
    folder.mkdir()
    torch.save({"state_dict": state, "hyper_parameters": {"cfg": LLAMA}}, folder / "gpt--step=9-last.ckpt")
    assert converted(folder, "from-nemo") == converted(twin, "from-twin")


def test_gpt_next_is_calibrated_with_its_own_tokenizer_and_written_as_rank_files(tmp_path, out):
    twin = save_twin(tmp_path / "twin", "stablelm", STABLELM[1] | {"vocab_size": 500})
    named = {"library": "sentencepiece", "model": "nemo:1f_gpt.model", "vocab_file": "nemo:2e_gpt.vocab"}
    more = {"model.language_model.rotary_pos_emb.inv_freq": torch.ones(2)}
    folder = save_nemo(twin, tmp_path / "model", GPT_NEXT, tp=2, norm_shift=-1, rows=512, tokenizer=named, more=more)
    (folder / "1f_gpt.model").write_bytes(sentencepiece_model())
    settings = {"format": "fp8", "target": "trtllm-ranks", "tp": 2, "calibration": {"samples": 4, "length": 32}}
    report = convert(packed(folder), out, verify=True, **settings)

    config = read_json(out / "config.json")
    wanted = {"architecture": "GPTForCausalLM", "hidden_act": "swiglu", "bias": False, "rotary_pct": 0.5}
    assert config.items() >= (wanted | {"position_embedding_type": "rope_gpt_neox", "vocab_size": 500}).items()
    written, source = load_file(out / "rank1.safetensors"), load_file(twin / "model.safetensors")
    assert torch.equal(written["transformer.ln_f.weight"], source["model.norm.weight"].half())
    for ours, theirs in (("fc", "gate_proj"), ("gate", "up_proj")):
        codes, scale = (
            written[f"transformer.layers.0.mlp.{ours}.{end}"] for end in ("weight", "weights_scaling_factor")
        )
        assert distance(codes.float() * scale, source[f"model.layers.0.mlp.{theirs}.weight"][24:]) < 0.05
    assert distance(our_logits(out, TOKENS)[1], whole_logits(load_whole(twin))) < 0.3
    assert (report.calibration_tokens, list(report.dropped)) == (128, [*more])
    assert report.quality.kl < 0.1
    assert (out / "tokenizer.model").read_bytes() == sentencepiece_model()
    assert report.files == {file: (out / file).stat().st_size for file in report.files}


def test_gpt2s_two_files_and_a_saved_folder_travel_as_tokenizers(tmp_path):
    twin, original = save_twin(tmp_path / "twin", "llama", GROUPED | {"vocab_size": 384}), tiny_tokenizer()
    named = {"library": "megatron", "vocab_file": "/artifacts/vocab.json", "merge_file": "nemo:2e_merges.txt"}
    first = save_nemo(twin, tmp_path / "first", LLAMA, tokenizer=named, rows=512)
    for path, start in zip(original.backend_tokenizer.model.save(str(first)), ("1f_", "2e_"), strict=True):
        Path(path).rename(first / (start + Path(path).name))
    named = {"_target_": "nemo.AutoTokenizer", "pretrained_model_name": "nemo_tokenizer"}
    other = save_nemo(twin, tmp_path / "second", second("llama.LlamaConfig"), backend="zarr", tokenizer=named, rows=512)
    original.save_pretrained(other / "context/nemo_tokenizer")
    expected, text = converted(twin, "from-twin"), "The  tide, naïvely:\n12 ft."
    for folder in (first, other):
        assert converted(folder, f"from-{folder.name}") == expected
        assert AutoTokenizer.from_pretrained(f"from-{folder.name}")(text).input_ids == original(text).input_ids
    assert read_json("from-second/config.json")["eos_token_id"] == original.eos_token_id
    (first / "model_config.yaml").write_text(yaml.safe_dump(LLAMA))
    assert "merges.txt" in plan(first).model.tokenizer_files


def test_a_tokenizer_that_is_elsewhere_or_damaged_is_named_and_does_not_stop_the_job(twin, tmp_path):
    (tmp_path / "outside.model").write_bytes(sentencepiece_model())
    named = {"type": "owner/name", "model": "../outside.model"}
    folder = save_nemo(twin, tmp_path / "model", LLAMA, tokenizer=named)
    planned = plan(folder, format="full_prec")
    assert (planned.ok, planned.model.has_tokenizer) == (True, False)
    assert any("owner/name" in note and "--tokenizer" in note for note in planned.notes)
    (folder / "outside.model").write_bytes(b"version https://git-lfs")
    assert any("outside.model is not a whole" in warning for warning in plan(folder, format="full_prec").warnings)


@pytest.mark.parametrize(
    "changes",
    [
        {"position_embedding_type": "alibi"},
        {"rotary_percentage": 0.5},
        {"rotary_interleaved": True},
        {"transformer_block_type": "normformer"},
        {"normalize_attention_scores": False},
        {"activation": "mish-glu"},
        {"normalization": "batchnorm"},
        {"window_size": [4, 4]},
        {"target": "nemo.collections.nlp.MegatronT5Model"},
        {"name": "megatron_falcon_gpt"},
        {"_target_": "nemo.collections.llm.Llama4Config"},
        {"normalization": "rmsnorm", "position_embedding_type": "learned_absolute"},
        {"moe_router_score_function": "sigmoid", "num_moe_experts": 4},
        {"moe_router_pre_softmax": True, "num_moe_experts": 4},
        {"tensor_model_parallel_size": 2},
        {"hidden_size": "wide"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_setting_that_cannot_be_kept_is_refused_by_name(changes, twin, tmp_path):
    folder = save_nemo(twin, tmp_path / "model", LLAMA)
    (folder / "model_config.yaml").write_text(yaml.safe_dump(LLAMA | changes))
    with pytest.raises(Refused, match=f"model_config.yaml has {next(iter(changes))} = "):
        plan(folder)


def test_settings_are_read_as_people_save_them(twin, tmp_path):
    folder = save_nemo(twin, tmp_path / "model", LLAMA)
    expected = plan(folder).model.config
    text = (
        yaml.safe_dump(LLAMA).replace("1.0e-06", "1e-6").replace("embeddings: 64", "embeddings: ${.encoder_seq_length}")
    )
    text += "encoder_seq_length: 64\nbetas: !!python/tuple [0.9, 0.95]\n"
    (folder / "model_config.yaml").write_text(text, encoding="utf-16", newline="\r\n")
    assert plan(folder).model.config == expected


def test_a_stray_tensor_is_a_problem_and_what_is_no_weight_is_left_out(twin, tmp_path):
    vision = "model.embedding.word_embeddings.adapter_layer.mm_projector_adapter.mm_projector.weight"
    more = {vision: torch.ones(1), "model.decoder.layers.0.mlp.linear_fc1._extra_state": torch.ones(1)}
    planned = plan(save_nemo(twin, tmp_path / "neva", LLAMA, more=more), format="full_prec")
    assert (planned.ok, list(planned.model.dropped)) == (True, [vision])
    lora = "model.decoder.layers.0.self_attention.adapter_layer.lora_kqv_adapter.linear_in.weight"
    assert f"no place for {lora}" in str(
        plan(save_nemo(twin, tmp_path / "lora", LLAMA, more={lora: torch.ones(1)})).problems
    )


@pytest.mark.parametrize(
    ("how", "lost", "named"),
    [
        ({"tp": 2, "pp": 2}, "tp_rank_01_pp_rank_000", "3 of the folders of 2 x 2 ranks"),
        ({"tp": 2}, "mp_rank_01/model_weights.ckpt", "mp_rank_01 has no model_weights.ckpt"),
        ({"pp": 2}, "tp_rank_00_pp_rank_001", "has 2 layers, and the weights have 1"),
        ({"backend": "zarr"}, "model_weights/model.output_layer.weight/0.1", "output_layer.weight is not a whole Zarr"),
        ({"backend": "torch_dist"}, "model_weights/__0_0.distcp", "lacks __0_0.distcp"),
    ],
)
def test_a_missing_part_is_named_by_the_plan(how, lost, named, twin, tmp_path):
    folder = save_nemo(twin, tmp_path / "model", LLAMA, **how)
    (folder / lost).rename(tmp_path / "lost")
    with pytest.raises(Refused, match=named):
        plan(folder)


def test_linears_without_biases_get_zeros_where_the_family_has_them(tmp_path):
    twin = save_twin(tmp_path / "twin", "gpt2", TWIN | {"n_inner": 48})
    folder, weights = save_nemo(twin, tmp_path / "model", GPT | {"bias": False}), load_file(twin / "model.safetensors")
    state = torch.load(folder / "model_weights.ckpt")
    torch.save({n: t for n, t in state.items() if "weight" in n or "norm" in n}, folder / "model_weights.ckpt")
    zeroed = {n: torch.zeros_like(t) if "bias" in n and "ln_" not in n else t.clone() for n, t in weights.items()}
    save_file(zeroed, twin / "model.safetensors")
    assert converted(folder, "from-nemo") == converted(twin, "from-twin")


@pytest.mark.parametrize("is_packed", [True, False])
def test_on_the_hub_a_plan_downloads_no_weights(is_packed, served, twin, tmp_path):
    folder = save_nemo(twin, tmp_path / "served/model", LLAMA, backend="torch_dist")
    local = packed(folder) if is_packed else folder
    assert plan("owner/tiny", format="full_prec").weight_bytes == plan(local, format="full_prec").weight_bytes > 0
    assert served.downloads == []
    assert converted("owner/tiny", "from-nemo") == converted(twin, "from-twin")


def test_a_compressed_archive_on_the_hub_is_not_downloaded_unasked(served, twin, tmp_path):
    packed(save_nemo(twin, tmp_path / "served/model", LLAMA), "w:gz")
    with pytest.raises(Refused, match=r"hf download owner/tiny model\.nemo"):
        plan("owner/tiny")
