"""Which runtime loads which format, in which target, on which GPU. The facts are in runtimes.toml."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, cast

from pydantic import Field, PositiveInt, model_validator, with_config

from ...dtypes import DtypeName
from ...formats.catalogue import CacheFormatName, FormatName
from ...hardware.tables import STRICT, table
from ...models.family import Family
from ...recipe import KnownFormat, Recipe, RuntimeName, TargetName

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
_FILE = Path(__file__).with_name("runtimes.toml")
_CLASSES = Path(__file__).with_name("classes.toml")
Flag = Literal[
    "tp",
    "pp",
    "context_length",
    "concurrency",
    "kv_cache",
    "draft",
    "extra_heads",
    "remote_code",
    "ep",
    "mtp",
    "embedding",
]


def generation_of(capability: int | None) -> str | None:
    return next((name for name, known in GENERATIONS.items() if capability in known), None)


class Support(NamedTuple):
    targets: Annotated[tuple[TargetName, ...], Field(min_length=1)]  # the preferred first
    gpus: Annotated[str, Field(pattern=r"^[YNW?]{7}$")] = "YYYYYYY"  # a letter for each of GENERATIONS
    groups: tuple[PositiveInt, ...] = ()  # the group sizes that its kernels take; none means any
    dtype: DtypeName | None = None  # the only one that it takes
    tile: PositiveInt = 1  # what its usual kernel wants the widths to be multiples of
    source: str = ""  # a key of the file's sources, or any text
    capabilities: Mapping[int, Literal["Y", "N", "W", "?"]] = {}  # exceptions to `gpus`

    def on(self, capability: int) -> Verdict:
        usual = dict(zip(GENERATIONS, self.gpus, strict=True)).get(generation_of(capability) or "", "?")
        return _VERDICTS[self.capabilities.get(capability, usual)]

    @property
    def citation(self) -> str:
        return table(_FILE, "sources", str).get(self.source, self.source)


@with_config(STRICT)
@dataclass(frozen=True)
class Runtime:
    name: RuntimeName
    title: str
    explanation: str
    release: str  # that the facts are about
    checked: str  # the month in which they were read
    formats: Mapping[KnownFormat, Support]
    caches: Mapping[CacheFormatName, Support]
    # Either of these shows that it is installed.
    command: str = ""
    package: str = ""
    serve: tuple[str, ...] = ()  # the words that start its command
    flags: Mapping[Flag, tuple[str, ...]] = field(default_factory=dict)  # the words for each setting that it takes
    tested_families: tuple[str, ...] = ()  # those that `make test-runtimes` loads with this release
    oldest_for_codes: int = 0  # the lowest capability on which it runs any quantized format
    splits: bool = True  # serves one model on several GPUs
    cache_alone: tuple[TargetName, ...] = ("modelopt", "compressed-tensors", "trtllm-ranks")
    # For a model with experts: the formats that it loads in fewer targets, or in none.
    experts: Mapping[KnownFormat, tuple[TargetName, ...]] = field(default_factory=dict)
    zero_points: tuple[KnownFormat, ...] = ()  # the formats that it also loads with --zero-point
    no_cache_with: tuple[KnownFormat, ...] = ()
    needs_own_files: tuple[KnownFormat, ...] = ()  # with tensors that the target otherwise leaves out
    modelopt_mixes_need: KnownFormat | None = None  # it misreads a mix of formats in ModelOpt's layout without this one
    families: Mapping[str, bool] = field(default_factory=dict)  # where a family's own declaration is out of date

    @model_validator(mode="after")
    def _has_floats(self) -> "Runtime":
        if "full_prec" not in self.formats:
            raise ValueError("full_prec cannot be taken away")
        return self

    def has(self, family: Family) -> bool:
        return self.families.get(family.name, self.name in family.runtimes)

    def weights_only(self, capability: int | None) -> frozenset[FormatName]:
        """The formats that it serves with 16-bit activations. For an unknown GPU, those that it does so on all."""

        def is_one(support: Support) -> bool:
            verdict = "unknown" if capability is None else support.on(capability)
            return verdict == "weights only" or (verdict != "yes" and "Y" not in support.gpus)

        return frozenset(name for name, support in self.formats.items() if is_one(support))

    def lists(self, class_name: str | None, inner_type: str | None) -> bool:
        """Whether it is known to have a model class of that name, around a language model of that type."""
        classes = table(_CLASSES, "classes", tuple[str, ...])
        known, lacking = classes.get(self.name, ()), classes.get(f"{self.name}_lacks", ())
        return self.is_transformers or (class_name in known and inner_type not in lacking)

    @property
    def is_transformers(self) -> bool:
        """Whether this is transformers, where what loads depends on the model's own class and not on kernels."""
        return self.name == "transformers"

    @property
    def is_installed(self) -> bool:
        """Whether the runtime is installed. It is not imported, which would take seconds."""
        return bool((self.command and shutil.which(self.command)) or (self.package and find_spec(self.package)))


class _Runtimes(Mapping[RuntimeName, Runtime]):
    """The table of runtimes. It is read on first use, so that a bad override is a refusal and not a failed import."""

    def __getitem__(self, name: RuntimeName) -> Runtime:
        return table(_FILE, "runtimes", Runtime)[name]

    def __iter__(self) -> Iterator[RuntimeName]:
        return cast(Iterator[RuntimeName], iter(table(_FILE, "runtimes", Runtime)))

    def __len__(self) -> int:
        return len(table(_FILE, "runtimes", Runtime))


RUNTIMES: Mapping[RuntimeName, Runtime] = _Runtimes()
# The capabilities whose weight-only byte order is the same in every TensorRT-LLM release that was run.
AMPERE_ORDER = range(75, 90)


def candidate_runtimes(recipe: Recipe) -> list[RuntimeName]:
    """The runtimes that a recipe may be for, in the order in which they are tried."""
    if recipe.runtime:
        return [recipe.runtime]
    usual = recipe.defaults.runtimes
    return list(dict.fromkeys([*usual, *RUNTIMES] if recipe.target else usual))
