import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from doc_tables import DOCS, refreshed
from support.models import save_config
from support.published import llama_shaped
from support.simulated import GIB, install_gpus
from weightsmith import HubAccess, Recipe, Refused, hardware, plan
from weightsmith.formats.catalogue import FORMATS
from weightsmith.planning.advice import Adviser, tradeoffs
from weightsmith.planning.estimates.machine import check_machine, served_here
from weightsmith.planning.estimates.serving_memory import cache_bytes, estimate_footprint
from weightsmith.planning.runtimes.support import RUNTIMES
from weightsmith.sources.opening import open_model


def adviser(folder, **settings):
    recipe = Recipe(model=str(folder), **settings)
    return Adviser(recipe, open_model(recipe))


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "full_prec", "tp": 16, "pp": 3},  # more GPUs than KV heads, and stages that differ
        {"format": "fp8", "tp": 2, "pp": 2, "parallel_embedding": True},
        {"format": "int4_awq", "tp": 4, "exclude": ("layers.0",)},
        {"format": "nvfp4", "lm_head": "nvfp4"},
    ],
)
def test_the_weights_on_each_gpu_are_those_of_its_rank_file(settings, tmp_path):
    planned = plan(Recipe(model=str(llama_shaped(tmp_path, "8B")), target="trtllm-ranks", **settings))
    for index, stage in enumerate(estimate_footprint(planned.recipe, planned.model).stages):
        assert stage.weights == pytest.approx(planned.files[f"rank{index * planned.recipe.tp}.safetensors"], rel=0.002)


def test_the_cache_is_as_large_as_transformers_makes_it(model):
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float16)
    layers = network(torch.zeros(3, 20, dtype=torch.long)).past_key_values.layers
    offer = adviser(model, context_length=20, concurrency=3).offer()
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    assert cache_bytes(offer.recipe, offer.plan.model) == held
    assert cache_bytes(offer.recipe.changed(kv_cache="fp8", tp=2), offer.plan.model) == held // 4


@pytest.mark.parametrize(
    ("parameters", "settings", "owned", "expected"),
    [
        ("8B", {"gpu": "H100"}, None, ("fp8", 1, 1)),
        ("8B", {"gpu": "A100"}, None, ("int8_wo", 1, 1)),  # vLLM has FP8 there only with 16-bit activations
        ("8B", {"gpu": "T4"}, 1, ("int4_awq", 1, 1)),
        ("70B", {"gpu": "H100"}, None, ("fp8", 2, 1)),
        ("70B", {"gpu": "H100"}, 1, ("int4_awq", 1, 1)),
        ("70B", {"gpu": "H100", "concurrency": 8, "context_length": 4096}, 1, ("w4a8_awq", 1, 1)),
        ("70B", {"gpu": "RTX PRO 6000", "context_length": 16384}, 1, ("nvfp4", 1, 1)),
        ("405B", {"gpu": "H100"}, 8, ("fp8", 8, 1)),
        ("405B", {"gpu": "L40S"}, None, ("fp8", 8, 2)),
        ("405B", {}, None, ("fp8", 8, 1)),
    ],
)
def test_what_is_recommended(parameters, settings, owned, expected, tmp_path):
    asked = adviser(llama_shaped(tmp_path, parameters), runtime="vllm", **settings)
    best = asked.recommended_layout(None, owned).offer
    assert (best.recipe.format, best.recipe.tp, best.recipe.pp) == expected
    chosen = Adviser(asked.recipe.changed(tp=best.recipe.tp, pp=best.recipe.pp), asked.model)
    assert chosen.recommended_format().offer.recipe.format == expected[0]


def test_where_nothing_fits_it_says_so(tmp_path):
    asked = adviser(llama_shaped(tmp_path, "405B"), runtime="vllm", gpu="sm89 4GB")
    assert asked.recommended_layout() is None
    assert asked.recommended_format().reason.startswith("No format fits 1 x sm89 4GB")
    assert "too much" in asked.offer().memory


@pytest.mark.parametrize(("gpu", "loss"), [("H100", "medium"), ("B200", "large")])
def test_the_loss_of_mxfp4_follows_whether_the_gpu_rounds_its_activations(gpu, loss, tmp_path):
    offer = adviser(llama_shaped(tmp_path, "8B"), runtime="vllm", gpu=gpu).offer("mxfp4")
    assert offer.tradeoff.loss == loss


def test_every_format_has_its_tradeoff_and_every_cell_its_source():
    assert tradeoffs().keys() == {*FORMATS, "auto"}
    cells = [cell for runtime in RUNTIMES.values() for cell in (*runtime.formats.values(), *runtime.caches.values())]
    assert all(cell.citation not in ("", cell.source) for cell in cells)


@pytest.mark.parametrize(
    ("name", "capability", "gib"),
    [
        ("NVIDIA A100-SXM4-40GB", 80, 40),
        ("a100 80 GB", 80, 80),
        ("H100 80GB HBM3", 90, 79.6),
        ("H100 NVL", 90, 93.6),
        ("Tesla V100-PCIE-32GB", 70, 32),
        ("RTX 6000 Ada Generation", 89, 48),
        ("RTX 4000 Ada Generation", 89, None),
        ("Jetson Orin 8GB", 87, 8),
        ("sm107 288GB", 107, 288),
    ],
)
def test_a_name_tells_the_kernels_and_the_memory(name, capability, gib):
    card = hardware.card_named(name)
    assert (card.capability, card.gib) == (capability, gib)


def test_a_card_that_the_table_lacks_is_described_by_its_driver(monkeypatch):
    install_gpus(monkeypatch, 3, "NVIDIA GeForce RTX 3060 12GB", 12288, (8, 6))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0,7,1")  # CUDA stops at the card that is not there
    name, count = served_here(None)
    assert (hardware.card_named(name).capability, hardware.card_named(name).gib, count) == (86, 12, 2)


def test_a_containers_limit_is_its_ram(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000000\n")
    (tmp_path / "memory.stat").write_text("anon 300000\nfile 600000\nshmem 1\n")
    monkeypatch.setattr(hardware.memory, "_CONTROL_GROUP", tmp_path)
    assert hardware.host_memory().free == 699999


def test_the_card_that_converts_is_the_freest_or_the_named_one(llama, monkeypatch):
    install_gpus(monkeypatch, 2)[0] = 81559 * 2**20

    def gpu_check(device):
        return check_machine(plan(Recipe(model=str(llama), device=device)), HubAccess()).checks[0]

    assert (gpu_check(None).verdict, gpu_check(None).available) == ("fits", 81559 * 2**20 - GIB // 2)
    assert [gpu_check(device).verdict for device in ("cuda:0", "cuda:5")] == ["too big", "too big"]
    assert gpu_check("cpu").name == "RAM"


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTSMITH_TABLES", str(path := tmp_path / "tables.toml"))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_tables_can_be_overridden_cell_by_cell(encoding, overrides, llama):
    text = """
        [gpus]
        R200 = { capability = 107, gib = 288 }
        h100.gib = 70
        [runtimes.vllm]
        formats.fp8.capabilities = { 107 = "N" }
        formats.int8_wo = false
    """
    overrides.write_text(text, encoding, newline="\r\n")
    asked = adviser(llama, runtime="vllm", gpu="NVIDIA R200")
    assert "no kernel for fp8" in str(asked.offer("fp8").problems[0])
    assert "does not load int8_wo" in str(asked.offer("int8_wo").problems[0])
    assert "not known whether" in " ".join(asked.offer("nvfp4").plan.warnings)
    assert (asked.offer("nvfp4").footprint.capacity, hardware.card_named("H100").gib) == (288 * GIB, 70)
    assert RUNTIMES["vllm"].formats["fp8"].on(90) == "yes"
    assert str(overrides) in " ".join(asked.cautions())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[gpu]", "Did you mean 'gpus'"),
        ("gpus = 3", "gpus: Input should be"),
        ("[gpus.X]\nmemory = 3", "gpus.X.memory"),
        ('runtimes.vllm.formats.fp8.gpus = "YY"', "runtimes.vllm.formats.fp8.gpus"),
        ("runtimes.vllm.formats.full_prec = false", "full_prec cannot be taken away"),
        ("runtimes.vllm = false", "runtimes.vllm"),
        ("[gpus", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_overrides_is_named(text, message, overrides, llama):
    overrides.write_text(text)
    with pytest.raises(Refused, match=message) as refusal:
        plan(Recipe(model=str(llama), gpu="H100"))
    assert str(overrides) in str(refusal.value)


def test_the_docs_are_current_and_their_example_works(overrides, monkeypatch, own_llama):
    page = (DOCS / "serving.md").read_text()
    overrides.write_text(re.search(r"```toml\n(.*?)```", page, re.S)[1].replace("xverse = true", "llama = false"))
    assert "vLLM has no Llama" in str(adviser(own_llama, runtime="vllm").offer().problems[0])
    assert adviser(own_llama, runtime="sglang").best_format().recipe.format == "int8_wo"
    monkeypatch.delenv("WEIGHTSMITH_TABLES")
    assert refreshed(page) == page, "run `make docs`"


def test_deepseek_v3_in_nvfp4_is_split_evenly_and_its_latent_cache_is_not_split(tmp_path):
    folder = save_config(
        tmp_path / "v3", {"model_type": "deepseek_v3", "dtype": "bfloat16"}
    )  # the defaults are its sizes
    stage = adviser(folder, format="nvfp4", tp=8, context_length=1, concurrency=1).offer().footprint.fullest
    assert stage.weights == pytest.approx(671e9 * 4.5 / 8 / 8, rel=0.03)
    assert stage.cache == 61 * (512 + 64) * 2


def test_sliding_layers_keep_only_their_window(tmp_path):
    """Gemma 3 27B attends to the whole context in every sixth layer."""
    sizes = {"hidden_size": 5376, "num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16}
    sizes |= {"head_dim": 128, "intermediate_size": 21504, "sliding_window": 1024, "model_type": "gemma3_text"}
    offer = adviser(save_config(tmp_path / "27b", sizes), context_length=131072, concurrency=4).offer()
    assert offer.footprint.fullest.cache == 4 * (10 * 131072 + 52 * 1024) * 16 * 2 * 128 * 2


@pytest.mark.parametrize("settings", [{}, {"gpu": "H100", "tp": 2}, {"gpu": "H100"}])
def test_the_budget_offered_for_a_mix_lies_between_4_and_8_bits_and_fits(settings, tmp_path):
    asked = adviser(llama_shaped(tmp_path, "70B"), runtime="vllm", **settings)
    offer = asked.mix().offer
    assert 1.1 * asked.offer("int4_awq").weight_bytes < offer.recipe.max_size < 0.9 * asked.offer("fp8").weight_bytes
    assert offer.shortfall == 0
