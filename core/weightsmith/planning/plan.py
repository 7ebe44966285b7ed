"""The values that planning gives. The wizard, `weightsmith plan` and the conversion all use the same ones."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ..data.origin import Data
from ..errors import Problem, Refused
from ..events import Notice
from ..files import absolute, json_bytes
from ..recipe import Recipe, RuntimeName
from ..sources.model import Model
from ..targets.layout import Layout, Request
from ..targets.trtllm_ranks.scale_archive import GivenScales
from .messages import Messages
from .mixing import Mix
from .output.card import CARD_FILE, model_card
from .output.folder import default_output
from .output.side_files import SideFile, side_files
from .repack import Repack
from .runtimes.route import loaders
from .runtimes.serving import serving_command
from .shares import quantized_parameters


@dataclass(frozen=True)
class RoundToNearest:
    """The task of a format that needs no calibration, so the model is never run."""


@dataclass(frozen=True)
class Calibrate:
    """The task of quantizing by what sample text shows."""

    data: Data


@dataclass(frozen=True)
class SearchMix(Calibrate):
    """The task of `--format auto`: to choose each linear's format, and then to calibrate."""

    mix: Mix


@dataclass(frozen=True)
class UseGivenScales:
    """The task of quantizing with the scales from a file."""

    scales: GivenScales


Task = RoundToNearest | Calibrate | UseGivenScales | Repack


@dataclass(frozen=True)
class _Choices:
    recipe: Recipe  # with every choice filled in
    model: Model
    runtime: RuntimeName | None

    @property
    def output(self) -> Path:
        return absolute(self.recipe.output) if self.recipe.output else default_output(self.recipe)

    @property
    def command(self) -> str | None:
        return serving_command(self.runtime, self.recipe, self.model, str(self.output))


@dataclass(frozen=True)
class OutputSpec(_Choices):
    """Every file of an output, and every tensor in them."""

    request: Request  # what the layout was made from
    layout: Layout

    def pinned(self, **values: Any) -> Self:
        """The same output, with more recorded in its recipe. The values must not change the layout."""
        return replace(self, recipe=self.recipe.model_copy(update=values))

    @property
    def weight_bytes(self) -> int:
        return self.layout.weight_bytes

    @property
    def quantized_parameters(self) -> int:
        return quantized_parameters(self.model.architecture, self.layout)

    @property
    def quantized_share(self) -> float:
        """The share of the model's weights that are stored as codes, from 0 to 1."""
        return min(self.quantized_parameters / self.model.architecture.parameters, 1)

    @property
    def loads_in(self) -> str:
        """The runtimes that load the files, in words, each with whether that was tested."""
        return loaders(self.recipe, self.model, self.runtime)

    def card(self) -> bytes:
        """The model card, with nothing measured yet."""
        return model_card(self.recipe, self.model, self.runtime, self.quantized_share, self.loads_in)

    @cached_property
    def side_files(self) -> dict[str, SideFile]:
        return side_files(self.model, self.recipe, self.layout)

    @cached_property
    def files(self) -> dict[str, int]:
        """The exact size of every file but the recipe and the report."""
        weights = {name: file.size for name, file in self.layout.files.items()}
        documents = {name: len(json_bytes(content)) for name, content in self.layout.documents.items()}
        documents[CARD_FILE] = len(self.card())
        return weights | documents | {name: file.size for name, file in self.side_files.items()}


@dataclass(frozen=True)
class Work(OutputSpec):
    """All that a conversion needs: the output, and how its numbers are found."""

    task: Task


@dataclass(frozen=True)
class Resolution(_Choices):
    """A recipe held against a model and a runtime. It is the same on any machine and at any time."""

    messages: Messages
    spec: OutputSpec | None  # None where the settings admit no layout

    @property
    def ok(self) -> bool:
        return not self.messages.problems

    @property
    def problems(self) -> list[Problem]:
        return list(self.messages.problems)

    @property
    def warnings(self) -> list[str]:
        return list(self.messages.warnings)

    @property
    def notes(self) -> list[str]:
        return list(self.messages.notes)

    @property
    def layout(self) -> Layout | None:
        return self.spec.layout if self.spec else None

    @property
    def weight_bytes(self) -> int:
        return self.spec.weight_bytes if self.spec else 0

    def require_spec(self) -> OutputSpec:
        """The output's spec. It raises `Refused` if there are problems, or if only a config is at hand."""
        if self.messages.problems or not self.spec:
            raise Refused.because(self.problems)
        require_weights(self.model)
        return self.spec


@dataclass(frozen=True)
class Plan(Resolution):
    """What a recipe would write on this machine, and every reason that it would not work."""

    task: Task

    def require_work(self) -> Work:
        """What the conversion is given. It raises `Refused` if there are problems, or if only a config is at hand."""
        spec = self.require_spec()
        return Work(self.recipe, self.model, self.runtime, spec.request, spec.layout, self.task)

    @property
    def notices(self) -> list[Notice]:
        return [*map(Notice, self.notes), *(Notice(text, warning=True) for text in self.warnings)]

    @property
    def data(self) -> Data | None:
        """The calibration text, or None where nothing is calibrated."""
        return self.task.data if isinstance(self.task, Calibrate) else None

    @property
    def is_estimate(self) -> bool:
        """Whether `auto` has yet to measure the layers. The files will keep within the budget, but differ."""
        return self.recipe.format == "auto" and not self.recipe.layer_formats and self.spec is not None

    @property
    def quantized_share(self) -> float:
        return self.spec.quantized_share if self.spec else 0

    @property
    def loads_in(self) -> str | None:
        return self.spec.loads_in if self.spec else None

    @property
    def files(self) -> dict[str, int]:
        return self.spec.files if self.spec else {}

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "problems": [str(problem) for problem in self.problems],
            "warnings": self.warnings,
            "notes": self.notes,
            "files": self.files,
            "quantized_share": self.quantized_share,
            "loads_in": self.loads_in,
            "estimate": self.is_estimate,
            "runtime": self.runtime,
            "target": self.recipe.target,
            "download_bytes": self.model.download_size,
            "command": self.command if self.ok else None,
            "recipe": self.recipe.model_dump(mode="json"),
        }


def require_weights(model: Model) -> None:
    """Refuses a model of which only the config is at hand. That is enough for a plan, but not for a job."""
    for repository in (source.repository for source in model.sources if not source.headers):
        fix = "If you are offline, go online for one run." if repository.commit else "Give the whole model's folder."
        raise Refused(f"{repository.name} has a config.json, but no weights are at hand.", fix)
