"""How much of a model a layout quantizes. A conversion that would leave most of the layers in floats is refused."""

from collections.abc import Iterator
from math import prod

from ..architecture import Architecture
from ..errors import Problem
from ..recipe import Recipe
from ..targets.layout import Layout
from .patterns import matches


def quantized_parameters(architecture: Architecture, layout: Layout) -> int:
    """The number of the source's weights that the layout stores as codes. Padding does not count."""
    return sum(
        prod(module.shape)
        for block, stored in zip(architecture.blocks(), layout.blocks, strict=False)
        for module in block.modules
        if module.key in stored.schemes
    )


def share_problems(architecture: Architecture, recipe: Recipe) -> Iterator[Problem]:
    """Refuses a conversion that would leave most of the layers' weights in floats.

    Embeddings and vision towers stay in floats with every tool, so they are not counted.
    """
    if recipe.format == "full_prec":
        return
    blocks = list(map(architecture.layer_block, range(architecture.layers)))
    total = sum(module.parameters for block in blocks for module in block.modules)
    stuck = [
        module
        for block in blocks
        for module in block.modules
        if module.kind != "linear" and not any(matches(pattern, block.path(module)) for pattern in recipe.exclude)
    ]
    if 2 * (count := sum(module.parameters for module in stuck)) > total:
        part = max(stuck, key=lambda module: module.parameters).path.removesuffix(".weight").rpartition(".")[0]
        cause = (
            f"weightsmith cannot quantize this model's {part}, so {count / architecture.parameters:.0%} of its "
            "weights would stay in floats."
        )
        yield Problem(cause, f"To quantize only the rest, add --exclude {part}.")


def share_notes(architecture: Architecture, recipe: Recipe, layout: Layout) -> Iterator[str]:
    share = quantized_parameters(architecture, layout) / architecture.parameters
    if share < 0.5 and recipe.format != "full_prec" and not recipe.exclude:
        yield (
            f"Only {share:.0%} of the weights are quantized: most of this model is embeddings or other parts outside "
            "its layers."
        )
