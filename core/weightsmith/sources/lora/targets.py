"""Matches each tensor of an adapter with the base model's parameter that it changes, from headers alone."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...errors import Problem, Refused
from ...wording import listed
from ..repository import TensorHeader
from ..source import Source
from .changes import BiasShift, Change, LowRank, Replacement, TokenRows
from .parameters import BaseParameters, Parameter, is_head
from .settings import MERGE_IN_PEFT, SETTINGS_FILE, LoraSettings

_PREFIX = "base_model.model."
_LORA_TENSOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(\.default)?(\.weight|(?P<bias>\.bias))?"
)
_TOKEN_ROWS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta(\.default)?")
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.|$)")
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")
_FLOATS = ("F64", "F32", "F16", "BF16")
_RIGHT_BASE = "Give the model that it was trained on as --base-model."


@dataclass(frozen=True)
class Match:
    name: str  # of the parameter, as the adapter calls it
    parameter: Parameter
    change: Change


class Matching:
    """What an adapter changes. Raises `Refused` unless every one of its tensors is accounted for."""

    def __init__(self, headers: Mapping[str, TensorHeader], settings: LoraSettings, base: Source) -> None:
        self._headers, self._settings, self._base = headers, settings, base
        self.parameters = BaseParameters(base)
        self.dropped: dict[str, str] = {}
        self.vocabulary: int | None = None  # where the adapter's tables have another number of rows
        self._faults: dict[tuple[str, str], list[str]] = defaultdict(list)
        whole, factors, rows = self._sorted()
        # In this order: the others apply to what the adapter holds in full.
        self.matches = [*self._replacements(whole), *self._updates(factors), *self._token_rows(rows)]
        if self._faults:
            raise Refused.because(
                Problem(f"{what} {listed(names, 'and', most=3)}.", fix) for (what, fix), names in self._faults.items()
            )

    def _sorted(self) -> tuple[dict[str, str], dict[str, dict[str, str]], dict[str, str]]:
        """The adapter's whole tensors by parameter, its factors by wrapped module, and its token rows by module."""
        whole: dict[str, str] = {}
        factors: dict[str, dict[str, str]] = defaultdict(dict)
        rows: dict[str, str] = {}
        for tensor in sorted(self._headers, key=lambda name: ".modules_to_save." in name):
            name = tensor.removeprefix(_PREFIX)
            if found := _LORA_TENSOR.fullmatch(name):
                factors[found["module"]][found["part"] + (found["bias"] or "")] = tensor
            elif found := _TOKEN_ROWS.fullmatch(name):
                rows[found[1]] = tensor
            elif ".original_module." in name:
                self.dropped[tensor] = "it is the untrained copy of a module that the adapter replaces"
            else:
                if (name := _PEFT_WRAPPERS.sub("", name)) in whole:
                    self.dropped[whole[name]] = "the adapter holds this tensor twice"
                whole[name] = tensor
        return whole, factors, rows

    def _replacements(self, whole: Mapping[str, str]) -> Iterator[Match]:
        for name, tensor in whole.items():
            if (parameter := self._find(name, tensor)) is None:
                continue
            shape = self._headers[tensor].shape
            if self._is_by_token(parameter) and shape and shape[:1] != parameter.shape[:1]:
                self.vocabulary = self.vocabulary or shape[0]
            if self._fits({tensor: self._shape(parameter)}, floats=False):
                yield Match(name, parameter, Replacement(tensor, is_split=len(parameter.places) > 1))

    def _updates(self, factors: Mapping[str, dict[str, str]]) -> Iterator[Match]:
        by_module: dict[str, list[dict[str, str]]] = defaultdict(list)
        for wrapped in sorted(factors, key=len, reverse=True):  # PEFT nests one wrapper for each parameter
            by_module[_PEFT_WRAPPERS.sub("", wrapped)].append(factors[wrapped])
        for path, wrappers in by_module.items():
            if not all(
                parts.keys() >= {"A", "B"} or parts.keys() >= {"embedding_A", "embedding_B"} for parts in wrappers
            ):
                self._fault(f"{self._settings.owner} has only one of the two factors of", "Save it again.", path)
            elif len(wrappers) == 1 and (weight := self.parameters.find(f"{path}.weight")) and len(weight.shape) < 3:
                yield from self._of_matrix(path, wrappers[0])
            else:
                yield from self._of_parameters(path, wrappers)

    def _of_matrix(self, path: str, parts: dict[str, str]) -> Iterator[Match]:
        name, settings, is_table = f"{path}.weight", self._settings, "embedding_A" in parts
        a, b = (parts.pop(f"embedding_{part}" if is_table else part) for part in "AB")
        magnitude, bias = parts.pop("magnitude_vector", None), parts.pop("B.bias", None)
        self._unplaced(*parts.values())
        if (parameter := self._find(name, a)) is None:
            return
        if len(parameter.shape) != 2:
            self._unplaced(a)
            return
        if settings.flag("use_dora") != bool(magnitude):
            self._fault(f"use_dora in {SETTINGS_FILE} disagrees with the tensors of", "Save the adapter again.", path)
        is_parameter = settings.targets_parameter(name)
        key, transposed = name if is_parameter else path, is_table or self._is_conv1d(path)
        (outputs, inputs), rank = self._shape(parameter)[:: -1 if transposed else 1], settings.rank(key)
        vectors: dict[str, tuple[int, ...]] = {vector: (outputs,) for vector in (magnitude, bias) if vector}
        if not self._fits({a: (rank, inputs), b: (outputs, rank), **vectors}):
            return
        scale = settings.scale(key)
        yield Match(name, parameter, LowRank(a, b, scale, transposed, 1, magnitude, is_table or is_parameter))
        if bias and (shifted := self.parameters.find(f"{path}.bias")) and shifted.places:
            yield Match(f"{path}.bias", shifted, BiasShift(bias, scale))
        elif bias:
            fix = "PEFT cannot merge that either. Convert the base model, and serve the adapter beside it."
            self._fault(f"{settings.owner} has a lora_bias, and its base model has no bias to add it to, in", fix, path)

    def _of_parameters(self, path: str, wrappers: list[dict[str, str]]) -> Iterator[Match]:
        """PEFT's `target_parameters`. The tensors do not name their parameters; the module's order tells."""
        settings, own = self._settings, self.parameters.of_module(path)
        names = [name for last in own if settings.targets_parameter(name := f"{path}.{last}")]
        parameters = [own[name.rpartition(".")[2]] for name in names]
        is_plain = all(parts.keys() == {"A", "B"} for parts in wrappers)
        if not is_plain or len(names) != len(wrappers) or any(len(p.shape) not in (2, 3) for p in parameters):
            self._unplaced(*(tensor for parts in wrappers for tensor in parts.values()))
            return
        targets = list(zip(names, parameters, wrappers, strict=True))

        def shapes(transposed: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
            for name, parameter, parts in targets:
                experts, *matrix = (1, *parameter.shape)[-3:]
                outputs, inputs = matrix[:: -1 if transposed and len(parameter.shape) == 3 else 1]
                yield parts["A"], (experts * settings.rank(name), inputs)
                yield parts["B"], (outputs, experts * settings.rank(name))

        # Earlier releases of PEFT took every stack for [in, out].
        is_older = all(self._headers[tensor].shape == shape for tensor, shape in shapes(True))
        is_usual = all(self._headers[tensor].shape == shape for tensor, shape in shapes(False))
        transposed = parameters[0].is_transposed if is_older == is_usual else is_older
        if not self._fits(dict(shapes(transposed))):
            return
        for name, parameter, parts in targets:
            if self._is_followed(name, parameter):
                experts, turned = (parameter.shape[0], transposed) if len(parameter.shape) == 3 else (1, False)
                update = LowRank(parts["A"], parts["B"], settings.scale(name), turned, experts, rounds_first=True)
                yield Match(name, parameter, update)

    def _token_rows(self, tensors: Mapping[str, str]) -> Iterator[Match]:
        for path, tensor in tensors.items():
            if parameter := self._find(name := f"{path}.weight", tensor):
                rows, (height, *width) = self._settings.trained_tokens(path), self._shape(parameter)
                if not all(0 <= row < height for row in rows):
                    self._fault(f"{self._settings.owner} trains tokens beyond the rows of", _RIGHT_BASE, name)
                elif self._fits({tensor: (len(rows), *width)}):
                    yield Match(name, parameter, TokenRows(tensor, tuple(rows)))

    def _is_conv1d(self, path: str) -> bool:
        """PEFT goes by the module's class, and corrects fan_in_fan_out as it goes."""
        is_stated = self._settings.flag("fan_in_fan_out") or self._base.config.get("model_type") == "gpt2"
        return is_stated and path.rpartition(".")[2] in _CONV1D

    def _is_by_token(self, parameter: Parameter) -> bool:
        stored = parameter.places[0].stored
        return stored in (self.parameters.embedding, self.parameters.head) or is_head(
            stored.replace(".bias", ".weight")
        )

    def _shape(self, parameter: Parameter) -> tuple[int, ...]:
        is_resized = self.vocabulary and self._is_by_token(parameter)
        return (self.vocabulary or 0, *parameter.shape[1:]) if is_resized else parameter.shape

    def _find(self, name: str, tensor: str) -> Parameter | None:
        if (parameter := self.parameters.find(name)) is None:
            self._unplaced(tensor)
        return parameter if parameter and self._is_followed(name, parameter) else None

    def _is_followed(self, name: str, parameter: Parameter) -> bool:
        if not parameter.places:
            what = "No stored tensor is a plain part of what the adapter changes in"
            self._fault(what, MERGE_IN_PEFT, name)
        return bool(parameter.places)

    def _fits(self, shapes: Mapping[str, tuple[int, ...]], *, floats: bool = True) -> bool:
        what = f"These tensors do not fit {self._base.repository.name} and the ranks in {SETTINGS_FILE}:"
        wrong = [
            f"{tensor.removeprefix(_PREFIX)} (is {header.dtype} {list(header.shape)}, not floats {list(shape)})"
            for tensor, shape in shapes.items()
            if (header := self._headers[tensor]).shape != shape or (floats and header.dtype not in _FLOATS)
        ]
        self._fault(what, _RIGHT_BASE, *wrong)
        return not wrong

    def _unplaced(self, *tensors: str) -> None:
        what = f"{self._base.repository.name} has no place for the adapter's"
        self._fault(
            what, f"{_RIGHT_BASE} If it is that one, merge them in PEFT.", *(t.removeprefix(_PREFIX) for t in tensors)
        )

    def _fault(self, what: str, fix: str, *names: str) -> None:
        if names:
            self._faults[what, fix] += names
