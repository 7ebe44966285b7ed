"""Says whether a block's stored codes and scales fit another layout, and what changes if they move there."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..architecture import Architecture, InputGroup, Module
from ..formats.spec import QuantScheme
from ..targets.layout import BlockLayout


def old_groups(old: QuantScheme, new: QuantScheme, old_width: int, new_width: int) -> list[int | None] | None:
    """For each new group of a row, the old one that it lies in, or None if it is padding. None if one straddles two."""
    before, after = old.weights.group or old_width, new.weights.group or new_width
    width, starts = min(old_width, new_width), range(0, new_width, after)
    if any(start // before != (min(start + after, width) - 1) // before for start in starts if start < width):
        return None
    return [start // before if start < width else None for start in starts]


def must_fold(old: BlockLayout, new: BlockLayout, input_group: InputGroup) -> bool:
    """Whether the old files hold a pre-quant scale for this input that the new ones have no place for."""
    pairs = (
        (old.schemes[key], new.schemes[key]) for key in input_group.linears if key in old.schemes and key in new.schemes
    )
    return any(
        before.smoothed and before.stores_pre_quant_scale and not after.stores_pre_quant_scale
        for before, after in pairs
    )


@dataclass(frozen=True)
class Move:
    """One block, from the old layout to the new."""

    old: BlockLayout
    new: BlockLayout
    architecture: Architecture

    def obstacles(self) -> Iterator[tuple[str, str]]:
        """Why the numbers do not fit, and any way out that keeps them."""
        for module in self.new.block.modules:
            old, new = self.old.schemes.get(module.key), self.new.schemes.get(module.key)
            if old and new:
                yield from self._misfits(module, old, new)
            elif old or new:
                was, would = ("quantized", "in floats") if old else ("in floats", "quantized")
                yield f"{module.path} is {was}, and would be {would}", ""
        for input_group in self.new.block.input_groups:
            if must_fold(self.old, self.new, input_group) and (why := self._why_not_folded(input_group)):
                path = self.new.block.module(input_group.linears[0]).path
                yield f"it has no place for the pre-quant scale of {path}, {why}", ""

    def changes(self) -> Iterator[str]:
        if self.old.dtype != self.new.dtype:
            yield f"what is not quantized is cast from {self.old.dtype} to {self.new.dtype}"
        if any(must_fold(self.old, self.new, input_group) for input_group in self.new.block.input_groups):
            yield "the pre-quant scales move into the modules before them, whose numbers are rounded again"
        for key, new in self.new.schemes.items():
            old = self.old.schemes[key]
            if new.weights.scale_type not in (old.weights.scale_type, "float32"):
                yield f"their scales are rounded to {new.weights.scale_type}"
            if (old.inputs, old.through_fp8) != (new.inputs, new.through_fp8):
                yield "activations are rounded in another way in this layout"

    def _misfits(self, module: Module, old: QuantScheme, new: QuantScheme) -> Iterator[tuple[str, str]]:
        if old.at_load or new.at_load:
            if not old.at_load:
                yield (
                    "the portable form holds floats, which the loader would round again",
                    "Name a --weight-order. Or: ",
                )
            elif not new.at_load:
                yield f"{module.path} is in floats, and would be quantized", ""
            return
        old_width, new_width = self.old.block.module(module.key).shape[1], module.shape[1]
        if old_groups(old, new, old_width, new_width) is None:
            before, after = old.weights.group or old_width, new.weights.group or new_width
            yield f"{module.path} has a scale for every {before} weights of a row, and would get one for {after}", ""
        input_group = self.new.block.input_group(module.key)
        needs_shared = new.shares_scale and not old.shares_scale and input_group and input_group.has_fused_linears
        if new.weights.per_tensor and (needs_shared or not old.weights.per_tensor):
            yield f"{module.path} has finer scales than the one that it would get", ""
        if new.static_inputs and not old.static_inputs:
            yield f"it needs an input scale for {module.path}, and none was stored", ""

    def _why_not_folded(self, input_group: InputGroup) -> str | None:
        if input_group.prev_op is None or input_group.beside:
            return "and no one module before it can take that up"
        prev_op, scheme = self.new.block.module(input_group.prev_op), self.new.schemes.get(input_group.prev_op)
        if scheme and (scheme.weights.per_tensor or scheme.has_global_scale):
            return f"and {prev_op.path} has no scales by row that could take that up"
        if prev_op.rows[-1].kind != "kv_heads":
            return None
        if self.architecture.kv_heads != self.architecture.heads:
            return f"and {prev_op.path} cannot take that up, since heads with different factors share its values"
        return "and moving that into the values would spoil the KV cache's scale" if self.new.cache else None
