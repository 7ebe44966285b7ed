"""Estimates the memory, scratch space and time that a conversion needs, from the plan alone."""

from dataclasses import dataclass

from ...architecture import Architecture, Layer
from ...formats.methods import GPTQ_WEIGHTS_AT_ONCE, GRAM_BLOCK, METHODS
from ...recipe import Recipe
from ...sources.model import Model
from .duration import Duration, estimate_duration

MIB = 2**20
STATES_IN_MEMORY = {"cpu": 64 * MIB, "cuda": 8192 * MIB}  # of one layer's hidden states; more wait on disk
SMALL_MODEL_BYTES = 320 * MIB  # a model no larger is held whole while it writes its sample
SETS_OF_STATES = 8  # that can exist at a time: two streams, before and after a layer, being saved, and at the experts
TOKENS_IN_A_SWEEP = 16384  # forward through the model and back, with every layer's input on disk
SEARCHED_SAMPLES = 8  # by `auto`
_TOKENS_PER_BATCH, _FLOAT32 = 2048, 4
# The interpreter with torch, and with transformers too; on a GPU, CUDA's libraries in RAM and its context on the card.
_TORCH, _TRANSFORMERS, _CUDA_IN_RAM, CUDA_CONTEXT = 290 * MIB, 480 * MIB, 1200 * MIB, 700 * MIB


@dataclass(frozen=True)
class Workload:
    ram_bytes: int
    gpu_bytes: int  # 0 on the CPU
    duration: Duration
    least_bytes: int = 0  # on the device, however small the batch
    scratch_bytes: int = 0  # on the output's disk, while the job runs
    expert_bytes: int = 0  # that it takes to keep one layer's experts on the GPU too

    @property
    def seconds(self) -> float:
        """The time without the download."""
        return self.duration.total


def default_batch_size(length: int) -> int:
    return max(1, _TOKENS_PER_BATCH // length)


def verified_tokens(recipe: Recipe | None) -> int:
    """How many tokens verification scores. A recipe of version 1 keeps the number that its report has."""
    return (recipe and recipe.verify_tokens) or (4096 if recipe and recipe.version == 1 else 2048)


def estimate_workload(recipe: Recipe, model: Model, *, on_gpu: bool) -> Workload:
    """Estimates a conversion. `recipe` must have its choices filled in, as a plan's recipe has."""
    kind, settings, architecture = "cuda" if on_gpu else "cpu", recipe.calibration, model.architecture
    tokens, length = (settings.samples or 0) * (settings.length or 0), settings.length or 512
    batch = min(tokens, (settings.batch_size or default_batch_size(length)) * length)
    verifies = recipe.verify and model.has_tokenizer
    stored = 4 if model.dtype == "float32" else 2
    work = _Work(recipe, model.architecture, stored, kind, batch)
    states = _FLOAT32 * tokens * (model.base or model).architecture.hidden * (5 if model.base else 1)
    phases = [phase for layer in set(model.architecture.stack) for phase in work.layer(layer, verifies=verifies)]
    if model.base and (tokens or verifies):
        base = _Work(recipe, model.base.architecture, stored, kind, batch or _TOKENS_PER_BATCH)
        phases += (base.passing(layer, stored) for layer in set(model.base.architecture.stack))
    phases += work.head(verifies=verifies)
    scratch = 4 * states
    if recipe.format == "auto" and not recipe.layer_formats:
        phases += work.searching()
        scratch += _FLOAT32 * min(tokens, SEARCHED_SAMPLES * length) * architecture.hidden * (architecture.layers + 2)
    if tokens and _uses_gradients(recipe):
        swept = _FLOAT32 * min(tokens, TOKENS_IN_A_SWEEP) * architecture.hidden
        phases += [phase for layer in set(architecture.stack) for phase in work.with_gradients(layer, swept, states)]
        scratch += 4 * states + swept * (architecture.layers + 3) + sum(map(_gram_bytes, architecture.stack))
    libraries = _TRANSFORMERS if tokens or verifies else _TORCH
    waiting = (6 if _uses_gradients(recipe) else 3) * states * (states <= STATES_IN_MEMORY[kind])
    least = min(
        max(work.weights(layer)[0] for layer in set(model.architecture.stack)) * stored, max(d for d, _ in phases)
    )
    duration = estimate_duration(recipe, model, kind, verified_tokens(recipe) if verifies else 0)
    if not on_gpu:
        return Workload(libraries + waiting + max(map(sum, phases)), 0, duration, least, scratch)
    ahead = 3 * stored * max(work.weights(layer)[0] for layer in set(model.architecture.stack))  # read, next, pinned
    ram = libraries + _CUDA_IN_RAM + waiting + ahead + max(host for _, host in phases)
    experts = (stored + _FLOAT32 + 3) * max(work.weights(layer)[1] for layer in set(model.architecture.stack))
    return Workload(ram, CUDA_CONTEXT + max(device for device, _ in phases), duration, least, scratch, experts)


Phase = tuple[int, int]  # bytes on the device, and in host memory


@dataclass(frozen=True)
class _Work:
    recipe: Recipe
    architecture: Architecture
    stored: int  # bytes for each weight in the source
    kind: str
    batch: int  # tokens

    def weights(self, layer: Layer) -> Phase:
        offloaded = sum(module.parameters for module in layer.modules if module.can_offload)
        return sum(module.parameters for module in layer.modules) - offloaded, offloaded

    def passing(self, layer: Layer, weight_bytes: int, tokens: int = 0) -> Phase:
        """The peak memory of a forward pass through a layer, when the MLP's gate, up and their product all exist."""
        linears = [module for module in layer.modules if module.kind == "linear"]
        widest, piece = max(m.shape[1] for m in linears), min(2**24, max(m.parameters for m in linears))
        activations = _FLOAT32 * ((tokens or self.batch) * (3 * widest + 4 * self.architecture.hidden) + piece)
        own, offloaded = self.weights(layer)
        return weight_bytes * own + activations, weight_bytes * offloaded

    def layer(self, layer: Layer, *, verifies: bool) -> list[Phase]:
        (own, offloaded), recipe = self.weights(layer), self.recipe
        is_copied = recipe.format == "full_prec" and not self.batch
        if not (self.batch or self.architecture.has_alternating_experts):  # one expert is held at a time
            offloaded //= max(1, self.architecture.experts)
        phases = [(0, 40 * MIB) if is_copied else ((self.stored + 3) * own, (self.stored + 2) * offloaded)]
        if self.batch:
            widths = [
                (first.shape[1], first.is_routed and len(f.linears) == 1)
                for f in layer.input_groups
                for first in [layer.by_key[f.linears[0]]]
            ]
            has_hessians = _uses_hessians(recipe)
            hessians = (
                sum(_FLOAT32 * width * (width + 1024) for width, is_expert in widths if not is_expert) * has_hessians
            )
            device, host = self.passing(layer, self.stored)
            if has_hessians and offloaded:  # the experts' input is kept, and a batch of them is solved at a time
                host += _FLOAT32 * self.tokens * self.architecture.hidden
                hessians += _FLOAT32 * 4 * min(2 * offloaded, GPTQ_WEIGHTS_AT_ONCE[self.kind])
            phases.append((device + hessians, host))
            if has_hessians:
                largest = max(module.parameters for module in layer.modules)
                solving = _FLOAT32 * (max(widths)[0] ** 2 + 3 * min(2 * largest, GPTQ_WEIGHTS_AT_ONCE[self.kind]))
                phases.append((self.stored * own + 2 * min(own, largest) + hessians + solving, max(host, phases[0][1])))
        if verifies:
            device, host = self.passing(layer, _FLOAT32, _TOKENS_PER_BATCH)
            phases.append((device, host + 3 * _FLOAT32 * verified_tokens(recipe) * self.architecture.hidden))
        return phases

    def with_gradients(self, layer: Layer, swept: int, states: int) -> list[Phase]:
        """The peaks of the Fisher method: on the way back, and while a layer exists in floats and quantized.

        `swept` and `states` are the bytes of the hidden states in one backward pass, and of all samples.
        """
        (own, offloaded), head = self.weights(layer), self.architecture.head_block.module("head")
        dense = [module for module in layer.modules if module.kind == "linear" and not module.is_routed]
        widest = max((module.shape[1] for module in dense), default=0)
        largest = max((module.parameters for module in dense), default=0)
        back = (
            self.passing(layer, self.stored, 3 * (self.recipe.calibration.length or 0))[0]
            + _gram_bytes(layer)
            + 2 * swept
        )
        solving = _FLOAT32 * (2 * widest**2 + 5 * largest) + (self.stored + 2 + _FLOAT32) * own + _gram_bytes(layer)
        at_head = _FLOAT32 * (6 * 128 * head.shape[0] + min(2**24, head.parameters)) + 2 * swept
        on_host = (self.stored + 2 + _FLOAT32) * offloaded + (2 * states if offloaded else 0)
        return [
            (back, self.stored * offloaded + 3 * swept),
            (solving, on_host),
            (at_head, self.stored * head.parameters + swept),
        ]

    @property
    def tokens(self) -> int:
        return (self.recipe.calibration.samples or 0) * (self.recipe.calibration.length or 0)

    def searching(self) -> list[Phase]:
        """The peak memory of the search of `auto`.

        Its backward pass holds a whole layer as stored, in float32, and as the codes of two formats.
        """
        largest = max(sum(self.weights(layer)) for layer in set(self.architecture.stack))
        head = self.architecture.head_block.module("head")
        at_head = _FLOAT32 * (head.parameters + 4 * 256 * head.shape[0])
        return [((self.stored + _FLOAT32 + 2 * 2 + 1) * largest, 0), (at_head, self.stored * head.parameters)]

    def head(self, *, verifies: bool) -> list[Phase]:
        head = self.architecture.head_block.module("head")
        is_quantized = bool(self.recipe.lm_head or self.recipe.quantizes_extra_heads)
        phases = [(0, (self.stored + 5) * head.parameters)] if is_quantized else []
        if verifies:
            logits = _FLOAT32 * (3 * 256 * head.shape[0] + min(2**24, head.parameters))
            phases.append((logits, (self.stored + (8 if is_quantized else 2)) * head.parameters))
            if (whole := 2 * self.architecture.parameters) <= SMALL_MODEL_BYTES:
                phases.append((whole, _FLOAT32 * min(2**24, head.parameters) + 2 * head.parameters))
        return phases


def _gram_bytes(layer: Layer) -> int:
    heights = (module.shape[0] for module in layer.modules if module.kind == "linear" and not module.is_routed)
    return _FLOAT32 * sum(height * min(height, GRAM_BLOCK) for height in heights)


def _uses_gradients(recipe: Recipe) -> bool:
    return recipe.method is not None and METHODS[recipe.method].uses_gradients


def _uses_hessians(recipe: Recipe) -> bool:
    return recipe.method is not None and METHODS[recipe.method].uses_hessians
