"""Which runtime loads which format, in which target, on which GPU.

From each runtime's documents and source as of December 2026 (TensorRT-LLM 1.2 and later commits, vLLM 0.35,
SGLang 1.0, Edge-LLM 0.11, transformers 5.23). Of these only transformers and Edge-LLM's exporter were run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..recipe import CacheFormatName, DtypeName, FormatName, RuntimeName, TargetName

GENERATIONS = {
    "Turing": (75,),
    "Ampere": (80, 86, 87),
    "Ada": (89,),
    "Hopper": (90,),
    "Blackwell 10": (100, 103),
    "Thor": (110,),
    "Blackwell 12": (120, 121),
}
Verdict = Literal["yes", "no", "weights only", "unknown"]
_VERDICTS: dict[str, Verdict] = {"Y": "yes", "N": "no", "W": "weights only", "?": "unknown"}


class Support(NamedTuple):
    targets: tuple[TargetName, ...]  # the preferred first
    gpus: str = "YYYYYYY"  # a letter of _VERDICTS for each of GENERATIONS; capability is not a ladder
    groups: tuple[int, ...] = ()  # the group sizes that its kernels take; none means any
    dtype: DtypeName | None = None  # the only one that it takes
    tile: int = 1  # what its usual kernel wants the widths to be multiples of

    def on(self, capability: int) -> Verdict:
        letters = dict(zip(GENERATIONS.values(), self.gpus, strict=True))
        return _VERDICTS[next((letter for known, letter in letters.items() if capability in known), "?")]


@dataclass(frozen=True)
class Runtime:
    name: RuntimeName
    title: str
    explanation: str
    formats: Mapping[FormatName, Support]
    caches: Mapping[CacheFormatName, Support]
    splits: bool = True  # serves one model on several GPUs
    cache_alone: tuple[TargetName, ...] = ("modelopt", "compressed-tensors", "trtllm-ranks")
    # For a model with experts: the formats that it loads in fewer targets, or in none.
    experts: Mapping[FormatName, tuple[TargetName, ...]] = field(default_factory=dict)
    no_cache_with: tuple[FormatName, ...] = ()
    needs_own_files: tuple[FormatName, ...] = ()  # with tensors that the target otherwise leaves out
    modelopt_mixes_need: FormatName | None = None  # it misreads a mix of formats in ModelOpt's layout without this one

    @property
    def is_transformers(self) -> bool:
        """It builds the model's own class, so what it loads depends on that class and not on kernels."""
        return self.name == "transformers"


_MO: tuple[TargetName, ...] = ("modelopt",)
_CT: tuple[TargetName, ...] = ("compressed-tensors",)
_RANKS: tuple[TargetName, ...] = ("trtllm-ranks",)
_MARLIN_GROUPS, _TRT_GROUPS = (128, 64, 32), (128, 64)
_MARLIN_TILE = 128

_RUNTIMES = (
    Runtime(
        "trtllm",
        "TensorRT-LLM",
        "NVIDIA's server, with its PyTorch backend (trtllm-serve). It splits the model as it loads it.",
        {
            "full_prec": Support(_MO + _CT, "?YYYY?Y"),
            "fp8": Support(_MO, "NNYYY?Y"),
            "fp8_dynamic": Support(_MO + _CT, "NNNYN?N"),
            "mxfp8": Support(_MO, "NNNN???"),
            "nvfp4": Support(_MO + _CT, "NNNNY?Y"),
            "int8_wo": Support(_MO, "N??????"),
            "int4_wo": Support(_MO, "NYYYY?N", _TRT_GROUPS),
            "int4_awq": Support(_MO, "NYYYY?N", _TRT_GROUPS),
            "w4a8_awq": Support(_MO, "NNYYY?N", _TRT_GROUPS),
        },
        {"fp8": Support(_MO, "NYYYY?Y")},
        experts=dict.fromkeys(("fp8_dynamic", "mxfp8", "int4_wo", "int4_awq"), ()),
        needs_own_files=("int4_wo",),
    ),
    Runtime(
        "vllm",
        "vLLM",
        "A widely used server with the most architectures. It splits the model as it loads it.",
        {
            "full_prec": Support(_MO + _CT),
            "fp8": Support(_MO + _CT, "?WYYY?Y"),
            "fp8_dynamic": Support(_MO + _CT, "?WYYY?Y"),
            "mxfp8": Support(_MO + _CT, "????Y??", dtype="bfloat16"),
            "nvfp4": Support(_MO + _CT, "?WWWY?Y"),
            "int8_wo": Support(_CT, "YYYYY?Y"),
            "int4_wo": Support(_CT, "YYYYY?Y", _MARLIN_GROUPS, tile=_MARLIN_TILE),
            "int8_sq": Support(_CT, "YYYYN?N"),
            "int4_awq": Support(_CT, "YYYYY?Y", _MARLIN_GROUPS, tile=_MARLIN_TILE),
            "w4a8_awq": Support(_CT, "NNNYN??", (128,)),
        },
        {"fp8": Support(_MO + _CT)},
        cache_alone=_CT,
        experts={"fp8_dynamic": _CT},
    ),
    Runtime(
        "trtllm-engine",
        "TensorRT-LLM engine",
        "An engine compiled by trtllm-build (up to release 1.2), from one file for each GPU.",
        {
            "full_prec": Support(_RANKS, "?YYYY?Y"),
            "fp8": Support(_RANKS, "NNYYY?Y"),
            "fp8_dynamic": Support(_RANKS, "NN?YN?N"),
            "nvfp4": Support(_RANKS, "NNNNY?Y"),
            "int8_wo": Support(_RANKS, "?YYY???"),
            "int4_wo": Support(_RANKS, "?YYY???"),
            "int8_sq": Support(_RANKS, "?YYY???"),
            "int4_awq": Support(_RANKS, "NYYY??N", _TRT_GROUPS),
            "w4a8_awq": Support(_RANKS, "NNYY??N", (128,)),
        },
        {"fp8": Support(_RANKS, "N?YYY?Y"), "int8": Support(_RANKS, "?YYY???")},
        experts=dict.fromkeys(("fp8_dynamic", "nvfp4", "int8_sq", "int4_awq", "w4a8_awq"), ()),
    ),
    Runtime(
        "sglang",
        "SGLang",
        "A server that shares cached prefixes between requests. It splits the model as it loads it.",
        {
            "full_prec": Support(_MO + _CT),
            "fp8": Support(_MO + _CT, "NNNYY?Y"),
            "fp8_dynamic": Support(_CT, "???????"),
            "mxfp8": Support(_MO, "???????"),
            "nvfp4": Support(_MO + _CT, "NWWWY?Y"),
            "int8_wo": Support(_CT, "???????"),
            "int4_wo": Support(_CT, "???????", _MARLIN_GROUPS, tile=_MARLIN_TILE),
            "int8_sq": Support(_CT, "???????"),
            "int4_awq": Support(_CT, "???????", _MARLIN_GROUPS, tile=_MARLIN_TILE),
        },
        {"fp8": Support(_MO + _CT)},
        cache_alone=_CT,
        experts={"int8_sq": ()},
        modelopt_mixes_need="nvfp4",
    ),
    Runtime(
        "edge-llm",
        "TensorRT Edge-LLM",
        "NVIDIA's runtime for Jetson, DRIVE and DGX Spark, on one GPU.",
        {
            "full_prec": Support(_MO),
            "fp8": Support(_MO, "NN???YY"),
            "mxfp8": Support(_MO, "NN???YY"),
            "nvfp4": Support(_MO, "NN???YY"),
            "int4_wo": Support(_MO, "?Y???YY"),
            "int8_sq": Support(_MO, "?Y???YY"),
            "int4_awq": Support(_MO, "?Y???YY"),
        },
        {"fp8": Support(_MO, "NN???YY")},
        splits=False,
        experts=dict.fromkeys(("fp8", "mxfp8", "int8_sq"), ()),
        no_cache_with=("int4_wo", "int4_awq"),
    ),
    Runtime(
        "transformers",
        "transformers",
        "Hugging Face's library, on one device: for trying a checkpoint out, more than for serving it.",
        {
            "full_prec": Support(_CT + _MO),
            **dict.fromkeys(("fp8", "fp8_dynamic", "int8_wo", "int8_sq"), Support(_CT)),
            **dict.fromkeys(("int4_wo", "int4_awq", "w4a8_awq"), Support(_CT)),
            **dict.fromkeys(("mxfp8", "nvfp4"), Support(_CT, dtype="bfloat16")),  # it unpacks these to nothing else
        },
        {"fp8": Support(_CT)},
        splits=False,
        experts=dict.fromkeys(("mxfp8", "nvfp4", "int8_sq"), ()),  # NVFP4 even loads, as noise
        cache_alone=_CT,
    ),
)
RUNTIMES: dict[RuntimeName, Runtime] = {runtime.name: runtime for runtime in _RUNTIMES}
DEFAULT_RUNTIMES: tuple[RuntimeName, ...] = ("trtllm", "vllm", "trtllm-engine")
# The capabilities whose weight-only byte order is the same in every TensorRT-LLM release that was run.
AMPERE_ORDER = range(75, 90)
