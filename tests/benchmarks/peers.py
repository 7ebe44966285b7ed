"""Quantize a whole model with another tool, on given tokens.

    peers.py TOOL MODEL CASE GROUP_SIZE TOKENS.jsonl OUTPUT [DEVICE]
    peers.py load-split-save MODEL OUTPUT

TOOL is modelopt, llm-compressor, llm-compressor-awq, auto-round or auto-round-batch-2.
With DEVICE, the model computes in the type that is fastest there; without, in float32 on the CPU, for the best quality.
It imports nothing of weightsmith, so that it also runs in a peer's own environment.
"""

import copy
import json
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


class Case(NamedTuple):
    """What each peer calls one way of storing weights, or None if it does not write it."""

    modelopt: str | None
    llm_compressor: str | None
    auto_round: dict | None = None


WEIGHT_ONLY = {"act_bits": 16, "act_data_type": "float"}
CASES = {
    "int4_awq": Case("INT4_AWQ_CFG", "W4A16", {"scheme": "W4A16", "sym": True}),
    "int4_awq+zero-point": Case(None, "W4A16_ASYM", {"scheme": "W4A16", "sym": False}),
    "nvfp4_wo": Case("W4A16_NVFP4_CFG", "NVFP4A16", {"scheme": "NVFP4"} | WEIGHT_ONLY),
    "nvfp4": Case("NVFP4_DEFAULT_CFG", "NVFP4", {"scheme": "NVFP4"}),
    "mxfp4+weight-only": Case(None, "MXFP4A16", {"scheme": "MXFP4"} | WEIGHT_ONLY),
    "mxfp4": Case(None, "MXFP4", {"scheme": "MXFP4"}),
    "fp8": Case("FP8_DEFAULT_CFG", "FP8"),
    "fp8_dynamic": Case("FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8_DYNAMIC"),
    "mxfp8": Case("MXFP8_DEFAULT_CFG", None),
    "int8_sq": Case("INT8_SMOOTHQUANT_CFG", "W8A8"),
    "int8_sq+static": Case("INT8_SMOOTHQUANT_CFG", None),
    "int8_wo": Case("INT8_WEIGHT_ONLY_CFG", "W8A16"),
    "int4_wo": Case("INT4_BLOCKWISE_WEIGHT_ONLY_CFG", None),
    "w4a8_awq": Case("W4A8_AWQ_BETA_CFG", None),
}
NEEDS_NO_TEXT = {"fp8_dynamic", "mxfp8", "int8_wo", "int4_wo"}


def modelopt_preset(format_name, group_size):
    import modelopt.torch.quantization as mtq

    preset = copy.deepcopy(getattr(mtq, CASES[format_name].modelopt))
    for entry in preset["quant_cfg"]:
        settings = entry.get("cfg") or []
        for stage in settings if isinstance(settings, list) else [settings]:
            if stage.get("num_bits") == 4:
                stage["block_sizes"][-1] = group_size
    return preset


def run_modelopt(model, format_name, group_size, samples, output):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    def forward_loop(model):
        for batch in samples.split(4):
            model.base_model(batch, use_cache=False)

    loop = None if format_name in NEEDS_NO_TEXT else forward_loop
    mtq.quantize(model, modelopt_preset(format_name, group_size), loop)
    export_hf_checkpoint(model, export_dir=output)
    if model.config.model_type == "gpt2":
        turn_back_conv1d(output / "model.safetensors")


def turn_back_conv1d(path):
    """ModelOpt exports GPT-2's matrices as [out, in]; the runtimes, and so our reader, expect the source's order."""
    tensors = load_file(path)
    for name, tensor in tensors.items():
        if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
            tensors[name] = tensor.T.contiguous()
    save_file(tensors, path.with_suffix(".turned"), {"format": "pt"})
    path.with_suffix(".turned").replace(path)


def run_auto_round(model, model_id, case, group_size, samples, output, **settings):
    from auto_round import AutoRound

    count, length = samples.shape
    tuner = AutoRound(
        model,
        AutoTokenizer.from_pretrained(model_id),
        **CASES[case].auto_round | ({"group_size": group_size} if case.startswith("int4") else {}),
        **settings,
        nsamples=count,
        seqlen=length,
        dataset=list(samples.split(1)),
        device_map="cpu",
        amp=False,
    )
    if case in ("nvfp4", "mxfp4"):  # whose files say how the activations are rounded
        tuner.quantize_and_save(str(output), format="llm_compressor")
        return
    tuned, _ = tuner.quantize()
    # The rounded weights as floats: the same numbers that its packed formats hold.
    weights = {name: value.detach().float().contiguous() for name, value in tuned.named_parameters()}
    output.mkdir(parents=True, exist_ok=True)
    save_file(weights, output / "model.safetensors", {"format": "pt"})
    tuned.config.save_pretrained(output)


def run_llm_compressor(model, case, group_size, samples, output, *, uses_awq):
    """With the modifiers that its examples use: GPTQ or AWQ at 4 bits, and SmoothQuant with GPTQ for W8A8."""
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
    from torch.utils.data import DataLoader

    scheme = preset_name_to_scheme(CASES[case].llm_compressor, ["Linear"])
    if case.startswith("int4"):
        scheme.weights.group_size = group_size
    if case == "int8_wo":  # a scale for each row, as the other tools have
        scheme.weights = QuantizationArgs(num_bits=8, type="int", strategy="channel")
    settings = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head", "re:.*router.*"]}
    if uses_awq:
        recipe = [AWQModifier(), QuantizationModifier(**settings)]
    elif case == "int8_sq":
        recipe = [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(**settings)]
    else:
        recipe = [GPTQModifier(**settings) if scheme.weights.num_bits == 4 else QuantizationModifier(**settings)]
    if not torch.cuda.is_available():  # its AWQ pins memory, which fails without a GPU
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor).start()
    batches = DataLoader([{"input_ids": row} for row in samples.cpu()], batch_size=4)
    oneshot(model=model, processor=object(), dataset=batches, recipe=recipe)
    model.save_pretrained(output, save_compressed=True)


def load_split_save(model_id, output, tp=2):
    """As the converters that weightsmith replaces do it: the whole model in memory, then each rank's dictionary."""
    weights = AutoModelForCausalLM.from_pretrained(model_id, dtype="auto").state_dict()
    output.mkdir(parents=True)
    for rank in range(tp):
        own = {}
        for name, tensor in weights.items():
            if tensor.ndim == 2 and "embed_tokens" not in name:
                tensor = tensor.chunk(tp, dim=int("o_proj" in name or "down_proj" in name))[rank]
            own[name] = tensor.to(torch.float16).contiguous()
        for name in [name for name in own if "q_proj" in name]:
            parts = [own.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
            own[name.replace("q_proj", "qkv")] = torch.cat(parts)
        save_file(own, output / f"rank{rank}.safetensors")


def fastest_dtype(device):
    """The model's own 16 bits, except on a CPU without such instructions."""
    has_16_bits = device != "cpu" or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "auto" if has_16_bits else torch.float32


def main(peer, model_id, format_name, group_size, tokens, output, device=None):
    samples = torch.tensor([json.loads(line)["input_ids"] for line in Path(tokens).read_text().splitlines()])
    dtype, device = (fastest_dtype(device), device) if device else (torch.float32, "cpu")
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=dtype).eval()
    if peer == "modelopt":
        with torch.no_grad():
            run_modelopt(model.to(device), format_name, int(group_size), samples.to(device), Path(output))
    elif peer.startswith("llm-compressor"):
        run_llm_compressor(model, format_name, int(group_size), samples, Path(output), uses_awq=peer.endswith("awq"))
    else:
        settings = {"batch_size": 2} if peer.endswith("batch-2") else {}  # its default is 200 steps in batches of 8
        run_auto_round(model, model_id, format_name, int(group_size), samples, Path(output), **settings)


if __name__ == "__main__":
    if sys.argv[1] == "load-split-save":
        load_split_save(sys.argv[2], Path(sys.argv[3]))
    else:
        main(*sys.argv[1:])
