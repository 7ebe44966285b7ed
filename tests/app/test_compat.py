"""The replaced scripts' command lines: the recipes that they become, and the files against upstream's own."""

import json
import re
import shlex
import sys

import pytest
import torch
from safetensors.torch import load_file

import weightsmith
from doc_tables import DOCS
from support.checkpoints import REFERENCE, described, read_json, weight_bytes
from support.companions import SCALES, save_draft, save_scales
from support.containers import FIXTURES, gemma_torch_state
from support.models import random_tokens, save_procedural, save_tokens
from weightsmith import hardware
from weightsmith_app import options
from weightsmith_app.cli import main
from weightsmith_app.cli.commands import cli
from weightsmith_app.cli.compat import OWN_FLAGS, SCRIPTS, translate, translation
from weightsmith_app.command_line import equivalent_command

BY_NAME = {script.name: script for script in SCRIPTS}


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "gpus", list)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(line, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["weightsmith", "compat", *shlex.split(line), "--offline"])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == exit_code, printed.err
        return printed

    return run


def translated(line):
    name, *words = shlex.split(line)
    result = translate(BY_NAME[name], [*words, "--offline"])
    return result.recipe, " ".join([*(notice.text for notice in result.notices), *result.given.idle()])


RANKS = "--target trtllm-ranks"
CONVERTED, EXPORTED = f"m -o tllm_checkpoint {RANKS}", f"m -o exported_model {RANKS} --parallel-embedding"
CASES = {
    "convert_checkpoint --model_dir m": f"{CONVERTED} --format full_prec --dtype float16",
    "convert_checkpoint --model_dir=m --tp 2 --pp_size 3 --dtype bfloat16 --logits_dtype float16 --chatglm_version glm "
    "--use_parallel_embedding --embedding_sharding_dim 1": f"{CONVERTED} --format full_prec --tp 2 --pp 3 "
    "--dtype bfloat16 --logits-dtype float16 --variant glm --parallel-embedding --embedding-sharding-dim 1",
    "convert_checkpoint --model_dir m --use_weight_only --weight_only_precision --dtype auto": f"{CONVERTED} "
    "--format int8_wo",
    "convert_checkpoint --model_dir m -sq 0 --per_token --int8_kv_cache --calib_dataset lambada --dtype auto": (
        f"{CONVERTED} --format int8_sq --alpha 0 --smoothquant-form per_tensor_per_token --kv-cache int8 "
        "--calib cimec/lambada --calib-split train --calib-column text --calib-samples 512"
    ),
    "convert_checkpoint --ckpt-type jax --model-dir m --output-model-dir o --world-size 2 --tokenizer_dir t.model "
    "--use-weight-only-with-precision int8 --use-int8-weight-only-embedding": f"m -o o {RANKS} --format int8_wo --tp 2 "
    "--tokenizer t.model --int8-embedding",
    "convert_checkpoint --ckpt-type hf --model-dir m --weight_only_precision int4": f"{CONVERTED} --format int4_wo",
    "convert_checkpoint --ckpt-type hf --model-dir m --enable_fp8 --fp8_kv_cache --quant_ckpt_path s.npz": (
        f"{CONVERTED} --kv-cache fp8 --scales s.npz"
    ),
    "convert_checkpoint --nemo_ckpt_path m --tp_size 4 --moe_tp_size 2 --use_fp8_rowwise --dtype auto": (
        f"{CONVERTED} --tp 4 --ep 2 --format fp8_dynamic"
    ),
    "quantize --model_dir m --qformat int4_wo --device cpu": f"{EXPORTED} --format int4_wo --dtype float16 "
    "--weight-order portable --device cpu",
    "quantize --model_dir m --qformat int4_awq --awq_block_size 64 --calib_dataset pileval --dtype bf16": (
        f"{EXPORTED} --format int4_awq --group-size 64 --dtype bfloat16 --calib pileval --calib-samples 32 --seed 1234"
    ),
    "quantize --nemo_ckpt_path m --qformat fp8 --kv_cache_dtype fp8 --calib_size 8 --calib_max_seq_length 16 "
    "--batch_size 2 --seed 0": f"{EXPORTED} --kv-cache fp8 --dtype float16 --min-input-scale 0.01 --calib-samples 8 "
    "--calib-length 16 --calib-batch-size 2",
    "quantize --model_dir m --medusa_model_dir h --num_medusa_heads 3 --max_draft_len 7 --quant_medusa_head": (
        f"{EXPORTED} --format full_prec --dtype float16 --medusa h --medusa-heads 3 --draft-length 7 --quantize-medusa"
    ),
    "edge_llm --base_model_dir b --draft_model_dir m --output_dir o --quantization nvfp4 --lm_head_quantization fp8 "
    "--dataset_dir ccdv/cnn_dailymail --method modelopt": "m -o o --base-model b --runtime edge-llm --format nvfp4 "
    "--lm-head fp8 --dtype float16 --method modelopt --calib cnn_dailymail --calib-samples 512",
}


def recipe_of(words):
    given = cli.commands["convert"].make_context("convert", words).params
    options.take_access(given)
    for key in ("as_json", "overwrite", "detach", "save_recipe"):
        del given[key]
    return options.recipe_from(given)


@pytest.mark.parametrize(("line", "ours"), CASES.items(), ids=range(len(CASES)))
def test_flags_become_the_recipe_of_the_printed_command(line, ours, monkeypatch):
    monkeypatch.setattr(translation.Translation, "problems_that_go_with", lambda *_, **__: [])  # m does not exist
    recipe, _ = translated(line)
    assert recipe == recipe_of(ours.split()) == recipe_of(shlex.split(equivalent_command(recipe))[2:])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("convert_checkpoint --workers 4", "--workers has no effect: the model is read a layer at a time"),
        ("convert_checkpoint --weight_only_precision int4", "it goes with --use_weight_only"),
        ("convert_checkpoint --use_weight_only -sq 0.5", "--smoothquant has no effect: another flag"),
        ("convert_checkpoint --per_token", "--per_token has no effect"),
        ("convert_checkpoint --nemo_rename_key a:b c:d", "--nemo_rename_key has no effect"),
        ("quantize --calib_size 4", "--calib_size has no effect: nothing is calibrated"),
        ("quantize --max_draft_len 4", "there is no --medusa_model_dir"),
        ("quantize --qformat int4_awq --calib_size 64", "All 64 samples"),
        ("quantize --qformat fp8", "The built-in text takes the place of upstream's default"),
        ("quantize", "the CPU does the work"),
    ],
)
def test_nothing_is_dropped_or_replaced_without_a_word(flags, message):
    assert message in translated(f"{flags} --model_dir m")[1]


def test_the_default_dataset_is_upstreams_where_the_hub_has_it(monkeypatch):
    monkeypatch.setattr("weightsmith.data.dataset_rows.pinned", lambda data, access: data)
    recipe, said = translated("quantize --model_dir m --qformat fp8")
    assert (recipe.calibration.data, recipe.calibration.samples) == ("cnn_dailymail", 512)
    assert "built-in" not in said


def test_weights_are_packed_for_this_machines_gpu_as_upstream_packs_them(llama, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "visible_gpus", lambda: [hardware.Memory("GPU 0 RTX A5000", 0, 2**34, capability=86)])
    recipe, _ = translated(f"convert_checkpoint --model_dir {llama} --use_weight_only")
    assert weightsmith.plan(recipe).recipe.weight_order == "ampere"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert_checkpoint", "No flag names a model"),
        ("quantize --model_dir m --nemo_ckpt_path n", "Several flags name a model"),
        ("quantize --model_dir m --qformt fp8", "Did you mean --qformat"),
        ("quantize --model_dir m --qformat fp9", "invalid choice"),
        ("quantize --model_dir m --tp_size 0", "tp cannot be 0"),
        ("quantize --model_dir m --cp_size 2", "context parallelism"),
        ("convert_checkpoint --model_dir m --use_weight_only --weight_only_precision int4_gptq", "GPTQ"),
        ("convert_checkpoint --model_dir m --int8_kv_cache --fp8_kv_cache", "different caches"),
        ("convert_checkpoint --model_dir m --tp_size 4 --moe_tp_size 4 --moe_ep_size 2", "is not --tp_size"),
        ("convert_checkpoint --model_dir m --save_config_only", "weightsmith plan"),
        ("edge_llm --model_dir m", "--output_dir"),
        ("edge_llm --draft_model_dir m --output_dir o", "--base_model_dir"),
    ],
)
def test_what_cannot_work_exits_2(line, message, run):
    assert message in run(line, exit_code=2).err


def test_the_embedding_is_shared_only_where_it_can_be(llama, deep_llama):
    flags = "convert_checkpoint --use_embedding_sharing --model_dir"
    assert translated(f"{flags} {deep_llama}")[0].share_embedding
    for rest, why in ((llama, "a tensor of its own"), (f"{deep_llama} --pp_size 2", "different pipeline stages")):
        recipe, said = translated(f"{flags} {rest}")
        assert not recipe.share_embedding
        assert why in said


def test_edge_llm_takes_a_family_that_edge_llm_lacks_and_says_so(llama, gpt2):
    flags = "edge_llm --quantization fp8 --output_dir o --model_dir"
    assert translated(f"{flags} {llama}")[0].runtime == "edge-llm"
    recipe, said = translated(f"{flags} {gpt2}")
    assert weightsmith.plan(recipe).ok
    assert "not for Edge-LLM" in said


def test_it_runs_as_convert_does(llama, run, tmp_path):
    line = f"edge_llm --model_dir {llama} --output_dir o --quantization fp8 --json"
    printed = run(line)
    assert json.loads(printed.out)["quality"] == read_json(tmp_path / "o" / "weightsmith-report.json")["quality"]
    assert f"weightsmith convert {llama} -o o --runtime edge-llm" in printed.err
    assert "add --overwrite" in run(line, exit_code=2).err
    assert "--no-verify --overwrite" in run(f"{line} --overwrite --no-verify").err


UPSTREAM_FLAGS = {
    "tp": "--tp_size {}",
    "pp": "--pp_size {}",
    "dtype": "--dtype {}",
    "variant": "--chatglm_version {}",
    "parallel_embedding": "--use_parallel_embedding",
    "embedding_sharding_dim": "--embedding_sharding_dim {}",
    "share_embedding": "--use_embedding_sharing",
}


@pytest.mark.parametrize("family", ["gpt2", "chatglm3", "gemma"])
def test_rank_files_are_those_that_upstreams_script_wrote(family, run, tmp_path):
    content = read_json(REFERENCE / "ranks" / f"{family}.json")
    model, layout = save_procedural(tmp_path / "m", content["source"]), content["layouts"][-1]
    flags = " ".join(UPSTREAM_FLAGS[key].format(value) for key, value in layout["options"].items() if value)
    run(f"convert_checkpoint --model_dir {model} {flags}")
    files = (tmp_path / "tllm_checkpoint" / f"rank{rank}.safetensors" for rank in range(len(layout["ranks"])))
    assert list(map(described, files)) == layout["ranks"]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("W4A16", "convert_checkpoint --use_weight_only --weight_only_precision int4 --gpu A100"),
        ("W8A16-at-load", "convert_checkpoint --use_weight_only"),
        ("W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN", "convert_checkpoint --smoothquant 0.5 --per_token --per_channel"),
        ("FP8", "quantize --qformat fp8"),
    ],
)
def test_quantized_rank_files_are_upstreams(name, line, run, tmp_path):
    content = read_json(REFERENCE / "ranks-quantized" / f"{name}.json")
    case = next(c for c in content["cases"] if c["model"] == "llama" and c["sm"] != 90 and c["tp"] == 2)
    source = content["sources"]["llama"]
    model, tokens = save_procedural(tmp_path / "m", source), tmp_path / "tokens.jsonl"
    save_tokens(tokens, random_tokens(4, 64, source["config"]["vocab_size"]))
    run(f"{line} --model_dir {model} --output_dir o --tp_size 2 --calib_dataset {tokens} --calib_size 4")
    for rank, expected in enumerate(case["ranks"]):
        written = described(tmp_path / "o" / f"rank{rank}.safetensors")
        assert written == {key: [*facts[:2], facts[2] or written[key][2]] for key, facts in expected.items()}


def test_medusa_heads_are_merged_as_upstreams_script_merged_them(run, tmp_path):
    content = read_json(REFERENCE / "medusa.json")
    base, heads = (save_procedural(tmp_path / name, content["sources"][name]) for name in ("llama", "medusa"))
    case = content["cases"][-1]
    flags = f"--medusa_model_dir {heads} --num_medusa_layers 1 --max_medusa_token_len 63 --tp_size {case['tp']}"
    run(f"convert_checkpoint --model_dir {base} --output_dir o {flags}")
    assert [described(tmp_path / "o" / f"rank{rank}.safetensors") for rank in range(case["tp"])] == case["ranks"]


def test_a_draft_is_written_for_edge_llm(deep_llama, run, tmp_path):
    flags = f"--base_model_dir {deep_llama} --draft_model_dir {save_draft(tmp_path / 'draft')} --output_dir o"
    report = json.loads(run(f"edge_llm {flags} --quantization fp8 --lm_head_quantization fp8 --json").out)
    assert (report["runtime"], described(tmp_path / "o/model.safetensors")["lm_head.weight"][0]) == (
        "edge-llm",
        "F8_E4M3",
    )
    assert report["quality"]["draft_top1"] > 0.5


def test_a_nemo_archive_gets_upstreams_floor_under_its_input_scales(run, tmp_path):
    save_tokens(tmp_path / "tokens.jsonl", random_tokens(16, 8, 16))
    archive = FIXTURES / "dense-ranks.nemo"
    run(f"quantize --nemo_ckpt_path {archive} --qformat fp8 --calib_dataset tokens.jsonl --calib_max_seq_length 8")
    written = load_file(tmp_path / "exported_model" / "rank0.safetensors")
    scales = [float(value) for name, value in written.items() if name.endswith("activation_scaling_factor")]
    assert min(scales) == pytest.approx(0.01)


def test_gemmas_precomputed_scales_stand_in_for_calibration(llama, run, tmp_path):
    flags = f"--enable_fp8 --quant_ckpt_path {save_scales(tmp_path / 's.npz', SCALES)} --no-verify"
    run(f"convert_checkpoint --ckpt-type hf --model-dir {llama} --output-model-dir o {flags}")
    written = load_file(tmp_path / "o" / "rank0.safetensors")["transformer.layers.1.mlp.proj.activation_scaling_factor"]
    assert written == SCALES["_np:layers:1:mlp:proj:activation_scaling_factor"].item()


def test_gemmas_own_checkpoint_gives_the_files_of_its_twin(run, tmp_path):
    twin = save_procedural(tmp_path / "twin", read_json(REFERENCE / "ranks" / "gemma.json")["source"])
    (tmp_path / "own").mkdir()
    torch.save({"model_state_dict": gemma_torch_state(twin)}, tmp_path / "own" / "gemma.ckpt")
    (tmp_path / "own" / "config.json").write_bytes((twin / "config.json").read_bytes())
    for kind, folder in (("torch", "own"), ("hf", "twin")):
        run(f"convert_checkpoint --ckpt-type {kind} --model-dir {folder} --output-model-dir {kind} --world-size 2")
    assert weight_bytes(tmp_path / "torch") == weight_bytes(tmp_path / "hf") != {}


@pytest.mark.parametrize("script", SCRIPTS, ids=BY_NAME)
def test_the_page_maps_every_flag_and_no_other(script):
    page = (DOCS / "migrating.md").read_text()
    section = page.partition(f"\n## `{script.name}`")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`-.*?) \| (.*) \|$", section, re.M)
    mapped = {name: meaning for names, meaning in rows for name in re.findall(r"`(.*?)`", names)}
    assert mapped == {name: flag.meaning for flag in script.flags for name in flag.names.split()}
    ours = {name for option in cli.commands["convert"].params for name in option.opts}
    assert set(re.findall(r"`(--[\w-]+)", " ".join(mapped.values()))) <= ours
    assert all(f"`{flag.spellings[-1]}`" in page and flag.spellings[-1] in ours for flag in OWN_FLAGS)
