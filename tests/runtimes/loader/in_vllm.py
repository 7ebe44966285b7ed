"""Loads a checkpoint with vLLM on a CPU.

vLLM parses the command and the configs, builds its model, chooses each layer's scheme, splits and loads the weights,
merges the scales of fused linears, routes tokens, and runs the model's forward pass. Stand-ins take the place of the
matrix kernels with their repacking, the experts' kernels, and attention.
"""

import importlib
import os
import re
from argparse import ArgumentParser
from itertools import product
from unittest.mock import MagicMock, patch

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
os.environ["VLLM_KIMI_K3_GEMM_AR"] = "0"  # a GPU kernel that Kimi's class would import

import torch
from transformers.utils import is_torchvision_available
from vllm.config import model as model_settings
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.transformers_utils import processor as image_processing
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends import cpu_attn

from . import kernels, vllm_mixers
from .kernels import Matrix
from .patching import allow_imports_of, replace_function

# Parameters that vLLM makes for every quantized model, and that a checkpoint need not hold.
# An MTP layer gets the model's own embedding and head, where it has none.
NOT_FROM_FILES = re.compile(r"[._]attn\.(([qkv]|prob)_scale|[qkv]_zero_point)$|^mtp:.*(embed_tokens|head)\.weight$")
# Only its settings are used, so whether this CPU has the instructions for its FP8 cache does not matter.
_ANY_ATTENTION = f"{cpu_attn.__name__}.CPUAttentionBackend"
# For each kind of expert weights, a backend that takes them as they were loaded.
EXPERT_BACKENDS = {
    ("unquantized", "select_unquantized_moe_backend"): ("UnquantizedMoeBackend", "TRITON"),
    ("fp8", "select_fp8_moe_backend"): ("Fp8MoeBackend", "TRITON"),
    ("mxfp8", "select_mxfp8_moe_backend"): ("Fp8MoeBackend", "MARLIN"),
    ("nvfp4", "select_nvfp4_moe_backend"): ("NvFp4MoeBackend", "VLLM_CUTLASS"),
    ("mxfp4", "select_mxfp4_moe_backend"): ("Mxfp4MoeBackend", "EMULATION"),
    ("int8", "select_int8_moe_backend"): ("Int8MoeBackend", "TRITON"),
    ("int_wna16", "select_wna16_moe_backend"): ("WNA16MoEBackend", "MARLIN"),
    ("w4a8", "select_w4a8_moe_backend"): ("W4A8MoeBackend", "CUTLASS"),
}


class StandIn:
    """A linear kernel that takes any layer, and leaves its weights as the scheme prepared them."""

    @classmethod
    def is_supported(cls, *_):
        return True, None

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        pass


class PackedKernel(StandIn, linear.MarlinLinearKernel):
    @classmethod
    def can_implement(cls, config):
        """vLLM's own CUDA kernels say which shapes and types they take."""
        real = (linear.CutlassW4A8LinearKernel, linear.MacheteLinearKernel, linear.MarlinLinearKernel)
        with patch.multiple(type(current_platform), is_cuda=lambda _: True, is_cpu=lambda _: False):
            verdicts = [kernel.can_implement(config) for kernel in real]
        return any(takes for takes, _ in verdicts), "; ".join(str(why) for _, why in verdicts)

    def apply_weights(self, layer, x, bias=None):
        codes, scale, zeros = self._get_weight_params(layer)
        inputs = "fp8" if self.config.act_type == kernels.FP8 else "float"
        zeros, bits = zeros.data if self.config.zero_points else None, self.config.weight_type.size_bits
        return Matrix.of(codes.data, scale.data, zeros=zeros, bits=bits, activations=inputs)(x, bias)


class Fp8Kernel(StandIn, linear.ChannelWiseTorchFp8LinearKernel):
    def apply_weights(self, layer, x, bias=None):
        codes, scale, input_scale, _ = self._get_layer_params(layer)
        return Matrix.of(codes.data.T, scale.data.flatten(), input_scale=input_scale)(x, bias)


class Int8Kernel(StandIn, linear.CutlassInt8LinearKernel):
    process_weights_after_loading = linear.CutlassInt8LinearKernel.process_weights_after_loading

    def apply_weights(self, layer, x, bias=None):
        codes, scale, input_scale, *_ = self._get_layer_params(layer)
        return Matrix.of(codes.data.T, scale.data.flatten(), input_scale=input_scale)(x, bias)


class Mxfp8Kernel(StandIn, linear.EmulationMxfp8LinearKernel):
    def apply_weights(self, layer, x, bias=None):
        return Matrix.of(layer.weight.data, layer.weight_scale.data)(x, bias)


class Fp8BlockKernel(StandIn, linear.TritonFp8BlockLinearKernel):
    def apply_weights(self, layer, x, bias=None):
        stored = self._get_layer_params(layer)
        return Matrix.of(stored.weight.data, stored.block_scale.data, block=128)(x, bias)


class Mxfp4Kernel(StandIn):
    """vLLM rounds the inputs on Blackwell, and not before."""

    def __init__(self, **_):
        self.inputs = None if current_platform.has_device_capability(100) else "float"

    def apply_weights(self, layer, x, bias=None):
        return Matrix.of(layer.weight.data, layer.weight_scale.data, activations=self.inputs)(x, bias)


class Nvfp4WeightsKernel(StandIn, linear.MarlinNvFp4LinearKernel):
    def apply_weights(self, layer, x, bias=None):
        return Matrix.of(layer.weight.data, layer.weight_scale.data, global_scale=layer.weight_global_scale)(x, bias)


class Nvfp4Kernel(StandIn, linear.EmulationNvFp4LinearKernel):
    def apply_weights(self, layer, x, bias=None):
        scales = {"global_scale": layer.weight_global_scale.data, "input_scale": 1 / layer.input_global_scale_inv.data}
        return Matrix.of(layer.weight.data, layer.weight_scale.data, **scales)(x, bias)


LINEAR_KERNELS = {
    "_POSSIBLE_KERNELS": PackedKernel,
    "_POSSIBLE_FP8_KERNELS": Fp8Kernel,
    "_POSSIBLE_FP8_BLOCK_KERNELS": Fp8BlockKernel,
    "_POSSIBLE_INT8_KERNELS": Int8Kernel,
    "_POSSIBLE_MXFP8_KERNELS": Mxfp8Kernel,
    "_POSSIBLE_NVFP4_KERNELS": Nvfp4Kernel,
}


def attend(layer, query, key, value, *_, **__):
    impl, layers = layer.impl, get_forward_context().no_compile_layers
    layer.held = layers[name].held if (name := layer.kv_sharing_target_layer_name) else (key, value)
    return kernels.attention(
        *(part.reshape(len(part), -1, layer.head_size) for part in (query, *layer.held)),
        scale=impl.scale,
        cache_scales=(layer._k_scale, layer._v_scale) if layer.kv_cache_dtype.startswith("fp8") else None,
        window=layer.sliding_window,
        cap=impl.logits_soft_cap,
        slopes=impl.alibi_slopes,
        sinks=getattr(impl, "sinks", None),
    )


def expert_format(layer):
    """What the types of the experts' parameters do not tell."""
    method = layer.quant_method
    name, has_blocks = type(method).__name__, getattr(method, "block_quant", False)
    keeps_inputs = getattr(method, "use_a16", False) or name == "GptOssMxfp4MoEMethod"
    inputs = "fp8" if "W4A8" in name else "float" if keeps_inputs else None
    return {"bits": getattr(method, "num_bits", None), "activations": inputs, "block": 128 if has_blocks else None}


def run_experts(layer, x, topk_weights, topk_ids, **_):
    known = expert_format(layer) | {"weighs_inputs": layer.apply_router_weight_on_input}
    if layer.expert_map is not None:  # each GPU has some of the experts
        topk_ids = layer.expert_map[topk_ids.long()]
    return kernels.routed_experts(layer, x, topk_weights, topk_ids, layer.activation.value, **known)


def quantize_to_fp8(output, x, scale, *_):
    output.copy_(kernels.to_fp8(x.float() / scale))


def attention_backend(platform, selected, attn_selector_config, **_):
    return f"{vllm_mixers.__name__}.LatentBackend" if attn_selector_config.use_mla else _ANY_ATTENTION


def install_stand_ins():
    is_torchvision_available()  # transformers remembers the answer, and so never uses the placeholder
    allow_imports_of("torchvision")
    type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
    type(current_platform).get_attn_backend_cls = classmethod(attention_backend)
    torch.accelerator.empty_cache = lambda: None
    registry._run_in_subprocess = lambda inspect: inspect()
    for table, kernel in LINEAR_KERNELS.items():
        getattr(linear, table)[PlatformEnum.CPU] = [kernel]
    linear.MarlinNvFp4LinearKernel = Nvfp4WeightsKernel
    linear.prefers_humming = lambda capability: False
    replace_function(linear, "init_mxfp4_linear_kernel", Mxfp4Kernel)
    model_settings.processor_has_attr = lambda *_, **__: False  # no processor loads without torchvision
    replace_function(image_processing, "cached_get_image_processor", lambda *_, **__: MagicMock())
    torch.cuda.Event = torch.cuda.Stream = type("Unused", (), {})
    vllm_mixers.install()
    for (kind, function), (enumeration, member) in EXPERT_BACKENDS.items():
        oracle = importlib.import_module(f"vllm.model_executor.layers.fused_moe.oracle.{kind}")
        choice = getattr(oracle, enumeration)[member], TritonExperts
        replace_function(oracle, function, lambda *_, choice=choice, **__: choice)
    RoutedExperts.forward_modular = run_experts
    RoutedExperts._ensure_moe_quant_config_init = lambda layer: None
    Attention.forward = attend
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"
    CustomOp.dispatch_forward = lambda op, *_, **__: op.forward_native
    fused_act_quant._FUSED_ACT_QUANT.clear()
    torch.ops._C.static_scaled_fp8_quant = quantize_to_fp8
    torch.ops._C.convert_weight_packed = lambda weight: weight
    for activation in ("gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick"):
        setattr(torch.ops._C, activation, NotImplemented)  # constructors fetch these, and `forward_native` needs none

    def use_torch(layer, *_, **__):
        layer.cpu_linear = torch.nn.functional.linear

    replace_function(layer_utils, "dispatch_cpu_unquantized_gemm", use_torch)


install_stand_ins()
PARSER, SERVE = FlexibleArgumentParser(prog="vllm"), ServeSubcommand()
SERVE.subparser_init(ArgumentParser.add_subparsers(PARSER, dest="subparser", required=True))


def dropped_classes():
    """The model classes that earlier releases had, each with the last release that had it."""
    return registry._PREVIOUSLY_SUPPORTED_MODELS


def parse(command):
    """The engine's arguments as `vllm serve` reads them from the command, and the number of ranks."""
    if command[0] != PARSER.prog:
        raise SystemExit
    parsed = PARSER.parse_args(command[1:])
    SERVE.validate(parsed)
    parsed.model = parsed.model_tag
    arguments = AsyncEngineArgs.from_cli_args(parsed)
    arguments.enforce_eager, arguments.distributed_executor_backend, arguments.use_tqdm_on_load = True, "mp", False
    return arguments, arguments.tensor_parallel_size * arguments.pipeline_parallel_size


def is_idle_input_scale(model, name):
    """vLLM makes scales for NVFP4's inputs even where it will not round them. It retires those of linears."""
    if name.startswith("mtp:") or not re.search(r"input_(global_)?scale$", name):
        return False
    path, _, own = name.rpartition(".")
    layer = model.get_submodule(path)
    return getattr(getattr(layer, own), "retired", False) or getattr(layer.quant_method, "use_a16", False)


def load(arguments, rank, store, capability, ledger):
    config = arguments.create_engine_config()
    tp, pp = arguments.tensor_parallel_size, arguments.pipeline_parallel_size
    pretended = DeviceCapability(*divmod(capability, 10))
    type(current_platform).get_device_capability = classmethod(lambda cls, *_, **__: pretended)
    if config.quant_config and capability < (least := config.quant_config.get_min_capability()):
        raise ValueError(f"Minimum capability: {least}")  # vLLM checks this while it reads the config, on a GPU only
    loader = get_model_loader(config.load_config)
    read, fill = loader.get_all_weights, loader.load_weights

    def fill_watched(model, model_config):
        with ledger.watching(model, "" if model_config is config.model_config else "mtp:"):
            fill(model, model_config)
        for layer in (module for module in model.modules() if isinstance(module, RoutedExperts)):
            layer.quant_method.process_weights_after_loading = lambda layer: None

    loader.get_all_weights, loader.load_weights = lambda *args: ledger.offer(read(*args)), fill_watched
    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(tp * pp, rank, store, rank, backend="gloo")
        parallel_state.initialize_model_parallel(tp, pp)
        model = loader.load_model(config, config.model_config)
        if (speculation := config.speculative_config) and speculation.method == "mtp":
            loader.load_model(speculation.apply_draft_overrides(config), speculation.draft_model_config)
    ledger.unfilled = [name for name in ledger.unfilled if not is_idle_input_scale(model, name)]
    model.engine_config = config
    caches = {layer.kv_cache_dtype for layer in model.modules() if hasattr(layer, "_k_scale")}
    return model, {
        "model": type(model).__name__,
        "tp": tp,
        "pp": pp,
        "context_length": config.model_config.max_model_len,
        "concurrency": arguments.max_num_seqs,
        "speculates": speculation is not None,
        "fp8_cache": any(dtype.startswith("fp8") for dtype in caches),
    }


def quantized_matrices(model):
    """The real weights [out, in] of each quantized linear and expert, as its kernel would multiply by them."""
    for layer in model.modules():
        if isinstance(layer, LinearBase) and not isinstance(layer.quant_method, UnquantizedLinearMethod):
            yield layer.quant_method.apply(layer, torch.eye(layer.input_size)).T
        elif isinstance(layer, RoutedExperts):
            for prefix, expert in product(("w13_", "w2_"), range(layer.global_num_experts)):
                yield Matrix.of_parameters(layer, prefix, expert, **expert_format(layer)).weight


def logits(model, tokens, positions):
    config = model.engine_config
    for processor in (module for module in model.modules() if isinstance(module, LogitsProcessor)):
        processor.head_dtype = torch.float32  # as the whole model is by now
    positions = positions.repeat(3, 1) if config.model_config.uses_mrope else positions
    priorities = config.kernel_config.ir_op_priority.set_priority()
    with set_current_vllm_config(config), set_forward_context(None, config), priorities:
        return model.compute_logits(model(input_ids=tokens, positions=positions, intermediate_tensors=None))
