import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import weightsmith
from support.checkpoints import QUICK, convert, distance, our_logits, plan, transformers_logits, weight_bytes
from support.models import edit_config, random_tokens
from weightsmith import Failed
from weightsmith.conversion import writer
from weightsmith.evaluation import continuation
from weightsmith.formats.catalogue import FORMATS
from weightsmith.models import runner
from weightsmith.sources.tensors import SourceWeights
from weightsmith.targets import TARGETS

LARGEST_ERROR = {"full_prec": 1e-5, "int8_wo": 0.03, "int8_sq": 0.15, "fp8": 0.2, "fp8_dynamic": 0.2, "mxfp8": 0.2}


LACKING = {"modelopt": ("fp8_block", "mxfp4"), "trtllm-ranks": ("mxfp8", "fp8_block", "mxfp4", "nvfp4_wo")}


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "gpt-oss"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_in_every_target_stays_near_transformers_logits(format, target, model, out):
    settings = {"format": format, "target": target, "pp": 2, "calibration": QUICK}
    settings["tp"] = 1 if format == "fp8_block" else 2  # the tiny model's keys are one block high
    if format in LACKING.get(target, ()):
        assert not plan(model, **settings).ok
        return
    report = convert(model, out, **settings)
    tokens = random_tokens()
    expected, (source, written) = transformers_logits(model, tokens), our_logits(out, tokens)
    assert distance(source, expected) < 1e-5
    assert distance(written, expected) < LARGEST_ERROR.get(format, 0.55)
    sizes = {path.name: path.stat().st_size for path in out.iterdir() if not path.name.startswith("weightsmith")}
    assert report.files == sizes


def test_the_reported_quality_is_what_transformers_gives(llama, tmp_path, out):
    convert(llama, out, format="int4_wo", runtime="transformers")
    tokenizer = AutoTokenizer.from_pretrained(llama)
    text = " ".join(f"Ship {n} left the harbour at dawn." for n in range(200))
    text = tokenizer.decode(tokenizer(text).input_ids[: 8 * 64 + 20])  # of a longer text, a sample would be drawn
    (tmp_path / "text.txt").write_text(text)
    quality = weightsmith.verify(out, tmp_path / "text.txt").quality

    tokens = torch.tensor(tokenizer(text).input_ids[: 8 * 64]).view(8, 64)
    source, written = (transformers_logits(path, tokens)[:, :-1].flatten(0, 1).log_softmax(-1) for path in (llama, out))
    kl = torch.nn.functional.kl_div(written, source, log_target=True, reduction="batchmean")
    perplexity = torch.nn.functional.nll_loss(written, tokens[:, 1:].flatten()).exp()
    assert (quality.kl, quality.perplexity) == pytest.approx((float(kl), float(perplexity)), rel=5e-3)
    assert quality.top1 == pytest.approx(float((source.argmax(-1) == written.argmax(-1)).float().mean()), abs=0.01)


def test_rope_scaling_reaches_the_layers(own_llama, out):
    edit_config(own_llama, rope_parameters={"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0})
    convert(own_llama, out, format="full_prec")
    assert distance(our_logits(out, random_tokens())[1], transformers_logits(own_llama, random_tokens())) < 1e-5


@pytest.mark.parametrize("format", ["fp8", "int4_awq"])
def test_a_saved_recipe_gives_the_same_bytes(format, llama, tmp_path, out):
    convert(llama, out, format=format, calibration=QUICK | {"seed": 3})
    weightsmith.convert(weightsmith.load_recipe(out), tmp_path / "again")
    assert weight_bytes(out) == weight_bytes(tmp_path / "again")


def test_a_broken_result_fails_the_job_and_is_kept_aside(llama, tmp_path, out, monkeypatch):
    write = writer.CheckpointWriter.write

    def write_wrongly(writer, block, tensors):
        if "final_norm" in tensors:
            tensors["final_norm"]["weight"] *= -20
        write(writer, block, tensors)

    monkeypatch.setattr(writer.CheckpointWriter, "write", write_wrongly)
    with pytest.raises(Failed, match=r"broken.*out\.broken"):
        convert(llama, out, format="full_prec", verify=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out.broken"]


def test_verify_reads_the_files_and_not_the_report(llama, out):
    report = convert(llama, out, format="fp8", calibration=QUICK, verify=True)
    assert weightsmith.verify(out).quality == report.quality
    tensors = load_file(out / "model.safetensors", backend="pread")
    tensors["model.layers.0.mlp.down_proj.input_scale"] /= 1000
    save_file(tensors, out / "model.safetensors")
    assert weightsmith.verify(out).quality.kl > 5 * report.quality.kl
    del tensors["model.norm.weight"]
    save_file(tensors, out / "model.safetensors")
    with pytest.raises(weightsmith.WeightsmithError, match=r"model\.norm\.weight"):
        weightsmith.verify(out)


@pytest.mark.parametrize("format", ["fp8", "int4_awq"])
def test_earlier_layers_are_freed_before_the_next_is_read(format, deep_llama, out, monkeypatch):
    alive, counts = weakref.WeakSet(), []
    read, load = SourceWeights.read, runner.Runner.load

    def counting_read(*arguments):
        counts.append(len(alive))
        return read(*arguments)

    def tracked_load(*arguments, **settings):
        loaded = load(*arguments, **settings)
        alive.update(loaded.linears.values())
        return loaded

    monkeypatch.setattr(SourceWeights, "read", counting_read)
    monkeypatch.setattr(runner.Runner, "load", tracked_load)
    monkeypatch.setattr(continuation, "SMALL_MODEL_BYTES", 0)
    gc.disable()  # whatever waits for the collector would pile up on a GPU
    try:
        convert(deep_llama, out, format=format, calibration=QUICK, verify=True)
    finally:
        gc.enable()
    assert len(counts) > 8
    assert max(counts) <= 1


def test_a_format_without_calibration_never_runs_the_model(llama, out, monkeypatch):
    monkeypatch.delattr(runner.Runner, "__init__")
    assert convert(llama, out, format="mxfp8").calibration_tokens == 0
