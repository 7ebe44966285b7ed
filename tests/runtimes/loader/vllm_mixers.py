"""Stand-ins for the kernels of vLLM's latent attention, linear attention, Mamba and short convolutions.

vLLM's own code still does all around them: the projections with their splitting, the gates and the norms.
"""

from types import SimpleNamespace

import torch
from torch.nn import functional
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from . import kernels, recurrences


class LatentBackend(CPUAttentionBackend):
    """Only its settings are read."""

    @classmethod
    def is_mla(cls):
        return True

    @staticmethod
    def get_impl_cls():
        facts = {"is_sparse": True, "supports_dense_mha_prefill": False, "dcp_world_size": 1}
        facts |= {"record_logical_topk_ready": lambda: None, "process_weights_after_loading": lambda dtype: None}
        return lambda **_: SimpleNamespace(**facts)


def attend_to_latents(layer, query, latent, rotary_key, **_):
    if layer.kv_cache_dtype.startswith("fp8"):
        latent, rotary_key = (kernels.fp8_inputs(part, layer._k_scale) for part in (latent, rotary_key))
    key = torch.einsum("tl,hdl->thd", latent, layer.W_UK_T.float())
    value = torch.einsum("tl,hld->thd", latent, layer.W_UV.float())
    key = torch.cat([key, rotary_key.expand(-1, key.shape[1], -1)], -1)
    return kernels.attention(query, key, value, scale=layer.scale)


def run_delta_net(layer, mixed_qkv, b, a, core_attn_out):
    mixed = functional.silu(recurrences.causal_convolution(mixed_qkv, layer.conv1d))
    query, key, value = mixed.split(
        [size // layer.tp_size for size in (layer.key_dim, layer.key_dim, layer.value_dim)], -1
    )
    query, key = (part.unflatten(-1, (-1, layer.head_k_dim)) for part in (query, key))
    log_decay = -layer.A_log.exp() * functional.softplus(a + layer.dt_bias)
    core_attn_out.copy_(recurrences.gated_delta_rule(query, key, value.view_as(core_attn_out), log_decay, b.sigmoid()))


def run_mamba(layer, projected_states, output):
    sizes = [layer.tped_conv_size, layer.tped_dt_size]
    mixed, step = projected_states[:, -sum(sizes) :].split(sizes, -1)
    x, *others = layer.split_hidden_states_B_C_fn(functional.silu(recurrences.causal_convolution(mixed, layer.conv1d)))
    x, others = x.unflatten(-1, (-1, layer.head_dim)), (p.unflatten(-1, (-1, layer.ssm_state_size)) for p in others)
    scanned = recurrences.selective_scan(x, functional.softplus(step + layer.dt_bias), layer.A, *others)
    output.copy_((scanned + layer.D[:, None] * x).flatten(1))


def run_short_convolution(layer, hidden_states, output):
    gate_in, gate_out, x = layer.in_proj(hidden_states)[0].chunk(3, -1)
    output.copy_(layer.out_proj(gate_out * recurrences.causal_convolution(gate_in * x, layer.conv))[0])


def install():
    mla_attention.MLAAttention.forward = attend_to_latents
    deepseek_v2.Indexer.forward = lambda *_: None  # it would pick every token of prompts as short as these
    QwenGatedDeltaNetAttention.forward = QwenGatedDeltaNetAttention.forward_cuda
    QwenGatedDeltaNetAttention._forward_core = run_delta_net
    MambaMixer2.conv_ssm_forward = run_mamba
    ShortConv.forward = run_short_convolution
