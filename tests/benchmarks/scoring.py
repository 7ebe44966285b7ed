"""Score any tool's files. transformers runs the whole model, and loads it too unless it is FP8 or ModelOpt's."""

import copy
from functools import partial

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from weightsmith.formats.catalogue import FORMATS
from weightsmith.formats.packing import unpack_fp4, unpack_row_pairs
from weightsmith.formats.quantize import dequantize, fake_quantize, nearest


class Scorer:
    def __init__(self, model_id, texts):
        self.source = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32).eval().requires_grad_(False)
        self.texts = texts
        self.expected = {name: list(log_odds(self.source, tokens)) for name, tokens in texts.items()}

    def score(self, model):
        """For each text: the mean KL from the source, perplexity, and top-1 agreement."""
        scores = {}
        for name, tokens in self.texts.items():
            sums = torch.zeros(3, dtype=torch.float64)
            for window, expected, found in zip(tokens, self.expected[name], log_odds(model, tokens), strict=True):
                sums[0] += (expected.exp() * (expected - found)).sum()
                sums[1] -= found.gather(1, window[1:, None]).sum()
                sums[2] += (expected.argmax(-1) == found.argmax(-1)).sum()
            kl, loss, top1 = sums / tokens[:, 1:].numel()
            scores[name] = {"kl": float(kl), "perplexity": float(loss.exp()), "top1": float(top1)}
        return scores

    def load(self, folder, format_name, group_size, *, fuses=False, rounds_activations=True):
        folder = next(folder.rglob("config.json")).parent
        if fuses or (folder / "hf_quant_config.json").exists():  # FP8 has the same tensors in both layouts
            return self._from_modelopt(folder, format_name, group_size, fuses)
        config = AutoConfig.from_pretrained(folder)
        if not hasattr(config, "quantization_config"):
            return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        if config.model_type == "granitemoe":  # transformers would fill its quantized experts at random
            return self._with_experts_stacked(folder)
        for group in () if rounds_activations else config.quantization_config["config_groups"].values():
            group["input_activations"] = None
        model = AutoModelForCausalLM.from_pretrained(folder, config=config)
        model.hf_quantizer.compressor.decompress_model(model)  # loading with `dequantize` would not round activations
        return torch.nn.Module.float(model).requires_grad_(False)

    def _with_experts_stacked(self, folder):
        """Weight-only files that transformers cannot load: compressed-tensors unpacks them, and they are restacked."""
        config = AutoConfig.from_pretrained(folder)
        (group,) = config.quantization_config["config_groups"].values()
        scheme, stored = QuantizationScheme(**group), {}
        for file in folder.glob("*.safetensors"):
            stored |= load_file(file)
        for path in [name.removesuffix(".weight_packed") for name in stored if name.endswith(".weight_packed")]:
            fields = {name.rpartition(".")[2]: stored.pop(name) for name in list(stored) if is_field(name, path)}
            stored[f"{path}.weight"] = PackedQuantizationCompressor.decompress(fields, scheme)["weight"]
        for path in {name.partition(".experts.")[0] + ".experts" for name in stored if ".experts.0." in name}:
            experts = [f"{path}.{number}" for number in range(config.num_local_experts)]
            gate, up, down = (
                torch.stack([stored.pop(f"{expert}.{role}_proj.weight") for expert in experts])
                for role in ("gate", "up", "down")
            )
            stored |= {f"{path}.gate_up_proj": torch.cat((gate, up), 1), f"{path}.down_proj": down}
        model, found = type(self.source).from_pretrained(
            None, config=self.source.config, state_dict=stored, dtype=torch.float32, output_loading_info=True
        )
        assert not (found["missing_keys"] or found["unexpected_keys"]), found
        return model.requires_grad_(False)

    def _from_modelopt(self, folder, format_name, group_size, fuses):
        model, stored = copy.deepcopy(self.source), load_file(folder / "model.safetensors")
        if fuses:
            round_again_under_shared_scales(stored)
        for path, module in model.named_modules():
            if f"{path}.weight_scale" in stored:
                fields = {name.rpartition(".")[2]: stored.pop(name) for name in list(stored) if is_field(name, path)}
                install(module, FORMATS[format_name].with_group(group_size), fields)
        # Whatever is left has to be a plain parameter, so that no scale goes unread.
        assert not model.load_state_dict(stored, strict=False).unexpected_keys
        return model


def log_odds(model, tokens):
    return (model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1) for window in tokens)


def round_again_under_shared_scales(stored):
    """What TensorRT-LLM, vLLM and SGLang do to FP8 linears that they fuse and whose scales differ."""
    for names in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
        for first in [name for name in stored if name.endswith(f"{names[0]}.weight")]:
            weights = [first.replace(names[0], name) for name in names]
            largest = max(stored[f"{weight}_scale"] for weight in weights)
            for weight in weights:
                real = stored[weight].float() * stored[f"{weight}_scale"]
                stored[weight], stored[f"{weight}_scale"] = nearest("fp8", real / largest), largest


def is_field(name, path):
    return name.rpartition(".")[0] == path and not name.endswith(".bias")


def install(linear, scheme, fields):
    oriented = torch.t if isinstance(linear, Conv1D) else torch.clone
    unpack = {"int4": unpack_row_pairs, "fp4": unpack_fp4}.get(scheme.weights.element, torch.Tensor.float)
    codes, scale = unpack(oriented(fields["weight"]).contiguous()), fields["weight_scale"].float()
    if scheme.weights.scale_type == "e8m0":
        scale = torch.exp2(scale - 127)
    tensors = {"weight": codes, "scale": scale.reshape(1 if scheme.weights.per_tensor else len(codes), -1)}
    linear.weight.data = oriented(dequantize(scheme, tensors | {"global_scale": fields.get("weight_scale_2")}))
    linear.register_forward_pre_hook(partial(served_input, scheme, fields))


def served_input(scheme, fields, linear, arguments):
    inputs = arguments[0] * fields.get("pre_quant_scale", 1)
    return fake_quantize(scheme.inputs, inputs, fields.get("input_scale")) if scheme.inputs else inputs
