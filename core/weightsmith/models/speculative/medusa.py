"""Medusa heads. Each passes the base model's final state through residual blocks, and then through a head."""

from dataclasses import replace

from ...architecture import Architecture, Block, InputGroup, Layer, Span
from ..declared.parts import linear

MEDUSA_PATH = "medusa_heads"


def block_path(depth: int) -> str:
    return f"medusa_layers.{depth}.linear"


def with_medusa(base: Architecture, heads: int, depth: int) -> Architecture:
    hidden = Span("whole", base.hidden)
    divided = Span("fixed_intermediate", base.hidden)  # every linear is split by its rows
    modules = (
        *(linear("other", block_path(index), hidden, divided, bias=True) for index in range(depth)),
        linear("other", "lm_head", hidden, Span("vocabulary", base.vocabulary)),
    )
    head = Layer(modules, tuple(InputGroup(((module.key,),), None) for module in modules))
    # The final norm now feeds more than the base model's head, so it cannot absorb that head's smoothing.
    tail = Layer(base.tail.modules, tuple(replace(input_group, prev_op=None) for input_group in base.tail.input_groups))
    blocks = (Block("extra_head", f"Medusa head {n + 1}", head, prefix=f"{MEDUSA_PATH}.{n}.") for n in range(heads))
    return replace(base, tail=tail, extra_heads=tuple(blocks))
