"""What a declared family knows and tracing cannot: how TensorRT-LLM's class for the model wants its rank files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...architecture import Architecture, Key
from ...errors import Problem

_TRACED = Problem("Rank files need one of TensorRT-LLM's own classes, and this model has none.", "Use --runtime vllm.")


@dataclass(frozen=True)
class RankForm:
    """How TensorRT-LLM's class for a model names and configures it, and what that class cannot do."""

    # The config's keys other than the sizes. A `Problem` as a value marks a setting that rank files cannot express.
    config: Mapping[str, Any]
    names: Mapping[Key, str] = field(default_factory=dict)  # where they are not the usual ones
    intermediate_key: str = "intermediate_size"
    splits: bool = True
    pipelines: bool = True
    has_plain_layers: bool = True  # some formats swap in simpler attention and norms, which must compute the same
    fp8_by_row: bool = False  # known to build with FP8 scales for each row
    always_pads: bool = False  # its published intermediate sizes are odd
    qkv_by_head: bool = False
    splits_embedding: bool = False  # whatever the config says
    casts_before_offset: bool = False
    sinusoids: bool = False  # a table of positions that the source computes has to be stored
    adds_bias_on_every_rank: bool = False  # so the MLP's last bias is zero on all but the first
    head_factor: float = 1
    warnings: tuple[str, ...] = ()

    @property
    def problems(self) -> list[Problem]:
        return [value for value in self.config.values() if isinstance(value, Problem)]


@dataclass(frozen=True, kw_only=True)
class DeclaredArchitecture(Architecture):
    ranks: RankForm


def rank_form(architecture: Architecture) -> RankForm:
    """The architecture's rank form. That of a traced model only says why it can have no rank files."""
    return architecture.ranks if isinstance(architecture, DeclaredArchitecture) else RankForm({"class": _TRACED})
