"""Estimates what each layer keeps for the requests while they are served: keys and values, or a recurrent state."""

from collections.abc import Iterator
from math import prod

from ...architecture import LayerCache
from ...dtypes import ceil_div
from ...models.family import Config
from ...sources.model import Model
from ..runtimes.load import Load

# The settings whose product is the size of one request's state in a layer of linear attention, or of Mamba.
_STATE_SIZES = (
    ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    ("mamba_num_heads mamba_n_heads", "mamba_head_dim mamba_d_head", "ssm_state_size mamba_d_state"),
    ("linear_num_heads", "linear_head_dim", "linear_head_dim"),
)
_STATE_BYTES = 2
_EVERY_NTH_IS_FULL = {"gemma2": 2, "gemma3": 6}
_ALL_SLIDE = ("mistral", "mixtral", "phi3", "starcoder2")


def layer_cache_bytes(model: Model, load: Load, tp: int, value_bytes: int) -> list[int]:
    """For each layer, its bytes on one of the TP GPUs when every request has its full length."""
    architecture, settings = model.architecture, Config({**model.config, **Config(model.config).section("text_config")})
    state = max(prod(settings.count(keys, 0) for keys in sizes) for sizes in _STATE_SIZES) * _STATE_BYTES // tp
    sizes = []
    for cache, layer in zip(architecture.caches or _declared(model, settings), architecture.stack, strict=True):
        if cache:
            tokens = min(load.context_length, cache.window or load.context_length)
            sizes.append(tokens * ceil_div(cache.heads, tp) * cache.width * value_bytes)
        else:
            sizes.append(state if any("A_log" in module.path for module in layer.modules) else 0)
    return [size * load.concurrency for size in sizes]


def _declared(model: Model, settings: Config) -> Iterator[LayerCache]:
    architecture, name, kinds = model.architecture, model.family.name, settings.items("layer_types")
    period = (
        settings.count("sliding_window_pattern", _EVERY_NTH_IS_FULL.get(name, 0)) if name in _EVERY_NTH_IS_FULL else 0
    )
    window = (
        settings.count("sliding_window", 4096 if period else 0) if name in (*_ALL_SLIDE, *_EVERY_NTH_IS_FULL) else 0
    )
    for index in range(architecture.layers):
        slides = kinds[index] == "sliding_attention" if index < len(kinds) else not period or (index + 1) % period
        yield LayerCache("", architecture.kv_heads, 2 * architecture.head_size, window if slides and window else None)
