"""Loads a checkpoint with SGLang on a CPU.

SGLang parses the command and the configs, builds its model, chooses each layer's scheme, splits and loads the weights,
prepares FP8 and INT8 linears and the KV cache's scales, routes tokens, and runs the model's forward pass. Stand-ins
take the place of the matrix kernels with their repacking, the experts' kernels, and attention.
"""

import inspect
import re
from types import SimpleNamespace

import torch
from transformers.utils import is_torchvision_available

from . import kernels
from .kernels import Matrix
from .patching import allow_imports_of, replace_function

is_torchvision_available()  # transformers remembers the answer, and so never uses the placeholder
allow_imports_of("torchvision", "sgl_kernel")

from sglang.kernels.fused_op import BaseFusedOp
from sglang.kernels.ops.elementwise import elementwise
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.model_execution import ModelRole, model_role_scope, resolve_model_execution_configs
from sglang.srt.distributed import bootstrap
from sglang.srt.layers import logits_processor, radix_attention
from sglang.srt.layers.attention import fused_set_kv_buffer
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w8a8_int8,
    compressed_tensors_wNa16,
)
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_loader import loader as loaders
from sglang.srt.models import registry  # noqa: F401 - it imports every model, which no fork should have to
from sglang.srt.server_args import prepare_server_args

# Parameters that SGLang makes for every quantized model, and that a checkpoint need not hold.
NOT_FROM_FILES = re.compile(r"\.attn\.[kv]_scale$|_g_idx(_sort_indices)?$")
# The schemes whose own code runs up to the kernel's call. The others repack their weights on the GPU first.
RUN_TO_THE_KERNEL = ("CompressedTensorsW8A8Fp8", "CompressedTensorsW8A8Int8", "ModelOptFp8LinearMethod")


def fp8_linear(input, weight, weight_scale, input_scale=None, bias=None, **_):
    return Matrix.of(weight.data.T, weight_scale.data.flatten(), input_scale=input_scale)(input, bias)


def fp8_block_linear(input, weight, block_size, weight_scale, bias=None, **_):
    return Matrix.of(weight.data, weight_scale.data, block=block_size[0])(input, bias)


def int8_linear(x, weight, x_scale, weight_scale, out_dtype, bias=None):
    if weight.dtype != torch.int8 or weight_scale.numel() != weight.shape[1]:
        raise RuntimeError("int8_scaled_mm takes INT8 weights with one scale for each output channel.")
    return Matrix.of(weight.data.T, weight_scale.data.flatten(), activations="float")(x, bias)


def quantize_to_fp8(x, scale, **_):
    return kernels.to_fp8(x.float() / scale).to(kernels.FP8), scale


def attend(query, key, value, layer, batch, *_, sinks=None, **__):
    is_fp8 = runtime_context.get_model().kv_cache_dtype.startswith("fp8")
    return kernels.attention(
        query.reshape(len(query), -1, layer.qk_head_dim),
        key,
        value,
        scale=layer.scaling,
        cache_scales=(layer.k_scale_float or 1, layer.v_scale_float or 1) if is_fp8 else None,
        window=layer.sliding_window_size + 1,
        cap=layer.logit_cap,
        sinks=sinks,
    )


def run_experts(layer, x, routing, **_):
    scheme, settings = getattr(layer, "scheme", None) or layer.quant_method, layer.moe_runner_config
    return_reduced = layer.reduce_results and layer.moe_tp_size > 1
    total = kernels.routed_experts(
        layer,
        x,
        routing.topk_weights,
        routing.topk_ids,
        settings.activation + ("" if settings.is_gated else "_no_mul"),
        weighs_inputs=settings.apply_router_weight_on_input,
        up_first=getattr(layer.quant_method, "load_up_proj_weight_first", False),
        bits=getattr(scheme, "num_bits", None),
        block=128 if getattr(scheme, "block_quant", False) else None,
        transposed="WNA16" in type(scheme).__name__,
        activations="float" if "A16" in type(scheme).__name__ else None,
    ) * (settings.routed_scaling_factor or 1)
    return runtime_context.get_parallel().tp_group.all_reduce(total) if return_reduced else total


def add_shared_expert(x, gate, shared, total):
    total += torch.sigmoid(x @ gate)[:, None] * shared


def all_logits(processor, input_ids, hidden_states, head, batch, *_, **__):
    """SGLang's own logits, at every position and not only the last."""
    return processor._get_logits(hidden_states, head, logits_processor.LogitsMetadata(batch.forward_mode))


def prepare(layer, method):
    """This takes the place of the step after loading, for a layer whose scheme would need a GPU for it."""
    scheme = getattr(layer, "scheme", None) or method
    name = type(scheme).__name__
    if isinstance(layer, FusedMoE):
        return
    if name in RUN_TO_THE_KERNEL or "Unquantized" in name or isinstance(layer, radix_attention.RadixAttention):
        method.process_weights_after_loading(layer)
        return
    bits = None
    if name == "CompressedTensorsWNA16":
        marlin, config, bits = compressed_tensors_wNa16, scheme.kernel_config, 32 // scheme.pack_factor
        inputs, outputs = config.partition_weight_shape
        outputs += -outputs % marlin.MARLIN_TILE_N
        marlin._check_marlin_supports_padded_shape(outputs, inputs, config.full_weight_shape[0], config.group_size)
    matrix = Matrix.of_parameters(layer, bits=bits, activations="float" if "A16" in name else None)
    layer.quant_method = SimpleNamespace(apply=lambda layer, x, bias=None: matrix(x, bias))


def install_stand_ins():
    allow_imports_of("vllm")  # without a GPU, its rotary embedding fetches a kernel from there, which is not called
    BaseFusedOp._resolve_forward_method = lambda op: op.forward_native
    replace_function(fp8_utils, "apply_fp8_linear", fp8_linear)
    replace_function(fp8_utils, "scaled_fp8_quant", quantize_to_fp8)
    replace_function(fp8_utils, "dispatch_w8a8_block_fp8_linear", lambda: fp8_block_linear)
    compressed_tensors_w8a8_int8.per_token_quant_int8 = lambda x: (kernels.int8_inputs(x), None)
    compressed_tensors_w8a8_int8.int8_scaled_mm = int8_linear
    radix_attention.get_attn_backend = lambda: SimpleNamespace(forward=attend)
    replace_function(elementwise, "fused_gate_sigmoid_mul_add", add_shared_expert)
    replace_function(fused_set_kv_buffer, "enable_fused_set_kv_buffer", lambda batch: False)
    FusedMoE.forward = run_experts
    logits_processor.LogitsProcessor.forward = all_logits
    logits_processor.fused_softcap = lambda logits, cap: logits.div_(cap).tanh_().mul_(cap)


install_stand_ins()


def dropped_classes():
    return {}


def parse(command):
    """The server's arguments as `sglang serve` reads them from the command, and the number of ranks."""
    if command[:2] != ["sglang", "serve"]:
        raise SystemExit
    arguments = prepare_server_args([*command[2:], "--device", "cpu", "--log-level", "warning"])
    return arguments, arguments.tp_size * arguments.pp_size


def load(arguments, rank, store, capability, ledger):
    pretended = divmod(capability, 10)
    torch.cuda.get_device_capability = loaders.get_device_capability = lambda *_: pretended
    runtime_context.override_platform(is_blackwell=capability >= 100).install()
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank, gpu_id=0))
    initialize_moe_config()
    config = ModelConfig.from_server_args(arguments)
    bootstrap._init_parallel_groups(backend="gloo", dist_init_method=store, server_args=arguments, gpu_id=0)
    bootstrap.init_layer_runtime(model_config=config)
    runtime_context.install_model_execution_configs(resolve_model_execution_configs({ModelRole.TARGET: config}))
    loader = loaders.get_model_loader(LoadConfig(), config)
    fill = loader.load_weights_only

    def fill_and_prepare(model, weights, device):
        with ledger.watching(model):
            fill(model, ledger.offer(weights), device)
        for layer, method in loaders._modules_with_quant_method(model):
            if type(method).__name__ == "ModelOptNvFp4A16LinearMethod":  # it makes an input scale only to delete it
                ledger.unfilled = [
                    name for name in ledger.unfilled if model.get_parameter(name) is not layer.input_scale
                ]
            prepare(layer, method)

    loader.load_weights_and_postprocess = fill_and_prepare
    with model_role_scope(ModelRole.TARGET):
        model = loader.load_model(model_config=config, device_config=DeviceConfig("cpu"))
    if arguments.pp_size > 1 and "pp_proxy_tensors" not in inspect.signature(model.forward).parameters:
        raise ValueError("Pipeline Parallel is not compatible with this model.")  # as SGLang's model runner asserts
    return model, {
        "model": type(model).__name__,
        "tp": arguments.tp_size,
        "pp": arguments.pp_size,
        "context_length": config.context_len,
        "concurrency": arguments.max_running_requests,
        "fp8_cache": runtime_context.get_model().kv_cache_dtype.startswith("fp8"),
    }


def logits(model, tokens, positions):
    lengths = torch.full((len(tokens) // kernels.Batch.length,), kernels.Batch.length)
    batch = ForwardBatch(ForwardMode.EXTEND, len(lengths), tokens, None, lengths, None, len(tokens))
    batch.positions, batch.mrope_positions = positions, positions.repeat(3, 1)
    with model_role_scope(ModelRole.TARGET):
        return model(tokens, positions, batch)
