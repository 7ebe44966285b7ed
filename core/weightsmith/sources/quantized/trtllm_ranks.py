"""TensorRT-LLM rank files, described by laying their model out again as the target that writes them does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, get_args

from ...architecture import Architecture
from ...dtypes import DTYPE_CODES
from ...errors import Refused
from ...formats.catalogue import FORMATS, SmoothQuantForm
from ...models.declared import detect
from ...models.family import Config
from ...models.speculative.medusa import MEDUSA_PATH, with_medusa
from ...recipe import Recipe
from ...targets.layout import BlockLayout, Layout, Request
from ...targets.trtllm_ranks.dialects import rank_dialect
from ...targets.trtllm_ranks.target import RANKS
from ...wording import listed
from ..model import Model, describe
from ..repository import Repository, TensorHeader
from ..source import Source
from ..speculative import has_medusa_heads, medusa_heads
from .marks import Unreadable

FIRST_FILE = "rank0.safetensors"


@dataclass(frozen=True)
class RankFiles:
    repository: Repository
    config: Mapping[str, Any]  # the source's, since their own describes another program's model
    recipe: Recipe  # how they were written
    stores_head: bool
    oddity = None

    @cached_property
    def files(self) -> dict[str, int]:
        names = [f"rank{rank}.safetensors" for rank in range(self.recipe.tp * self.recipe.pp)]
        if absent := [name for name in names if name not in self.repository.files]:
            raise Refused(f"{self.repository.name} lacks {listed(absent, 'and', most=3)}.", "Copy all the rank files.")
        return {name: self.repository.files[name] for name in names}

    @cached_property
    def architecture(self) -> Architecture:
        if (family := detect(self.config, self.recipe.variant)) is None:
            raise Unreadable("rank files of a model that has no such layout here")
        base = describe(family, self.config)
        if not has_medusa_heads(first := self._stored[FIRST_FILE]):
            return base
        heads = medusa_heads(Source(self.repository, {}, first), None)
        return with_medusa(base, heads.count, heads.depth)

    @cached_property
    def blocks(self) -> tuple[BlockLayout, ...]:
        request = Request(self.architecture, self.config, self.recipe, self.stores_head)
        if problems := [problem.cause for problem in RANKS.problems(request)] or RANKS.misfits(request):
            raise Unreadable(f"a layout that does not suit its model ({problems[0].rstrip('.')})")
        layout = RANKS.lay_out(request)
        if excluded := self._in_floats(layout):
            layout = RANKS.lay_out(replace(request, excluded=excluded))
        for tensor in (tensor for block in layout.blocks for tensor in block.tensors()):
            found = self._stored[tensor.file].get(tensor.name)
            if found is None or not (found.shape == tensor.shape or prod(found.shape) == prod(tensor.shape) == 1):
                cause = f"{tensor.file} of {self.repository.name} lacks {tensor.name} {list(tensor.shape)}."
                raise Refused(cause, "The checkpoint is damaged, or is another model's.")
        stored = {name for headers in self._stored.values() for name in headers}
        if others := sorted(stored - {name for file in layout.files.values() for name in file.tensors}):
            raise Unreadable(f"tensors that its model has no place for: {listed(others, 'and', most=3)}")
        return layout.blocks

    @cached_property
    def headers(self) -> dict[str, TensorHeader]:
        """Of the float model that they stand for."""
        found: dict[str, TensorHeader] = {}
        for block, layout in zip(self.architecture.blocks(), self.blocks, strict=False):
            entries = {piece.key: entry for entry in reversed(layout.entries) for piece in entry.pieces}
            for module in block.modules:
                if module.key not in entries or (module.role == "head" and not self.stores_head):
                    continue
                entry = entries[module.key]
                # Taking a norm's offset away again, or the head's factor, needs more digits than were stored.
                is_wide = (entry.fields[0].times, entry.fields[0].plus) != (1, 0) or entry.fields[0].dtype == "F32"
                dtype = "F32" if is_wide else DTYPE_CODES[layout.dtype]
                found |= {n: TensorHeader(entry.file, dtype, shape) for n, shape in block.stored_shapes(module).items()}
        return found

    def layout(self, model: Model) -> Layout:
        return Layout(self.blocks, {}, is_whole_model=False)

    @cached_property
    def _stored(self) -> dict[str, dict[str, TensorHeader]]:
        return {file: self.repository.headers(file) for file in self.files}

    def _in_floats(self, layout: Layout) -> frozenset[str]:
        """The paths of the linears that were excluded."""
        paths = set()
        for block, entry in ((b, e) for b in layout.blocks for e in b.entries):
            if (codes := entry.fields[0]).holds == "weight" and entry.pieces[0].key in block.schemes:
                planned = block.stored(entry, codes)
                if (found := self._stored[entry.file].get(planned.name)) and found.dtype != planned.dtype:
                    paths |= {block.block.path(block.block.module(piece.key)) for piece in entry.pieces}
        return frozenset(paths)


def recipe_of(repository: Repository, rank_config: Mapping[str, Any], source: Model) -> Recipe:
    """For rank files that come without one: the recipe that would write the same tensors."""
    config = Config(rank_config)
    mapping, quantization = Config(config.section("mapping")), Config(config.section("quantization"))
    label, stored = quantization.text("quant_algo", ""), repository.headers(FIRST_FILE)
    if label in ("W8A16", "W4A16") and any(header.dtype == "I8" for header in stored.values()):
        raise Unreadable("weights packed for one kind of GPU, and nothing that says which")
    settings = {
        "model": repository.name,
        "variant": source.family.variant,
        "format": "full_prec",
        "dtype": config.text("dtype", "float16"),
        "tp": mapping.count("tp_size", 1),
        "pp": mapping.count("pp_size", 1),
        "ep": 1 if mapping.values.get("moe_ep_size") == -1 else mapping.count("moe_ep_size", 1),
        "group_size": quantization.count("group_size", 128),
        "kv_cache": quantization.text("kv_cache_quant_algo", "none"),
        "parallel_embedding": config.flag("use_parallel_embedding", False),
        "embedding_sharding_dim": rank_config.get("embedding_sharding_dim") or 0,
        "quantize_medusa": any(name.startswith(MEDUSA_PATH) and "scal" in name for name in stored),
        "share_embedding": config.flag("share_embedding_table", False),
    }
    if not label:
        return Recipe.of(settings)
    for name, form in product([name for name in FORMATS if name != "full_prec"], get_args(SmoothQuantForm)):
        recipe = Recipe.of(settings | {"format": name, "smoothquant_form": form})
        dialect = rank_dialect(name, Request(source.architecture, source.config, recipe, source.stores_head))
        if dialect and dialect.label == label:
            return recipe.changed(lm_head=name if "lm_head.weights_scaling_factor" in stored else None)
    raise Unreadable(f"weights in {label}")
