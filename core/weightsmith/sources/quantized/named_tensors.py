"""A quantized checkpoint in a Hugging Face layout, whoever wrote it, described from its headers and its config."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from ...architecture import Block, Module
from ...dtypes import DTYPE_BYTES, ceil_div
from ...formats.spec import BITS, PER_TENSOR, Content, QuantScheme, QuantSpec
from ...models.declared import detect
from ...targets import compressed_tensors, modelopt
from ...targets.layout import BlockLayout, Field, Layout
from ..contents import commonest_type
from ..model import Model, describe
from ..repository import Repository, TensorHeader
from .marks import MX_GROUP, Marks, Unreadable
from .stacks import StoredStack, find_stacks, is_mxfp4_stack

_OURS = (
    *(field for _, fields in modelopt.STORAGE.values() for field in fields),
    modelopt.PRE_QUANT_SCALE,
    *compressed_tensors.PACKED_FIELDS,
    *compressed_tensors.FP4_FIELDS,
    compressed_tensors.ZERO_POINT,
)
_CODES = [field for field in _OURS if field.holds == "weight"]
_BESIDE_CODES = {field.suffix: field for field in _OURS if field.holds != "weight"} | {
    "weight_scale_inv": Field("weight_scale_inv", "scale"),  # it multiplies, whatever its name says
    "scale": Field("scale", "scale"),  # as DeepSeek-V4 spells it
    "activation_scale": Field("activation_scale", "input_scale"),
}
# An FP8 checkpoint keeps experts in MXFP4 as signed bytes, with nothing in its quantization_config to say so.
_FP4_IN_FP8 = Field("weight", "weight", "I8", "fp4_pairs")
_MXFP4 = QuantSpec("fp4", (1, MX_GROUP), scale_type="e8m0")
ZERO_POINT, GROUP_INDEX = compressed_tensors.ZERO_POINT.suffix, "weight_g_idx"
_CACHE_SCALES: dict[str, Content] = {"k_scale": "key_scale", "v_scale": "value_scale", "kv_scale": "cache_scale"}
_OF_ACTIVATIONS = re.compile(
    r"\.((in|out)put_(global_)?scale(_ub)?|activation_scale|(input|output|[qkv])_zero_point|([qkv]|kv|prob)_scale)$"
    r"|_proj_activation_scale$"
)
_PACKED_NAMES = (".weight_packed", ".qweight")
_CODE_TYPES = ("I8", "U8", "I32", "U32")


def holds_codes(name: str, header: TensorHeader) -> bool:
    is_integer_matrix = name.endswith(".weight") and header.dtype in _CODE_TYPES and len(header.shape) > 1
    is_packed = name.endswith(_PACKED_NAMES) or is_mxfp4_stack(name, header)
    return is_integer_matrix or is_packed or header.dtype.startswith("F8_")


@dataclass(frozen=True)
class StoredLinear:
    shape: tuple[int, int]  # [out, in]
    scheme: QuantScheme
    fields: tuple[Field, ...]  # the codes first
    block: tuple[int, int]  # the rows and columns that a stored scale covers; the scheme's groups may be finer
    is_conv1d: bool
    oddity: str | None


@dataclass(frozen=True)
class NamedTensors:
    repository: Repository
    config: Mapping[str, Any]
    stored: Mapping[str, TensorHeader]
    marks: Marks

    @property
    def files(self) -> dict[str, int]:
        return {file: self.repository.files[file] for file in sorted({header.file for header in self.stored.values()})}

    @cached_property
    def linears(self) -> dict[str, StoredLinear]:
        """By path. Raises `Unreadable`."""
        self.marks.require_readable()
        return {path: self._linear(path, field) for path, field in self._codes.items()}

    @cached_property
    def stacks(self) -> dict[str, StoredStack]:
        """The quantized stacks of experts, by the names of their floats. Raises `Unreadable`."""
        return dict(find_stacks(self.stored, self.marks))

    def made_from(self, name: str) -> list[str]:
        """The stored tensors that one of the float model's tensors is computed from."""
        if stack := self.stacks.get(name):
            return [stack.codes, stack.scales]
        if (linear := self.linears.get(path := name.removesuffix(".weight"))) is None:
            return [name]
        names = (f"{path}.{suffix}" for suffix in (*(field.suffix for field in linear.fields), GROUP_INDEX))
        return [name for name in names if name in self.stored]

    @cached_property
    def _in_stacks(self) -> set[str]:
        return {name for stack in self.stacks.values() for name in (stack.codes, stack.scales)}

    @cached_property
    def headers(self) -> dict[str, TensorHeader]:
        """Of the float model that it stands for."""
        suffixes = (*_BESIDE_CODES, GROUP_INDEX)
        used = {f"{path}.{end}" for path, codes in self._codes.items() for end in (codes.suffix, *suffixes)}
        used |= self._in_stacks
        plain = {name: h for name, h in self.stored.items() if name not in used and name not in self.dropped}
        dtype = commonest_type(plain) or "F32"
        stacks = {name: TensorHeader(self.stored[s.codes].file, dtype, s.shape) for name, s in self.stacks.items()}
        linears = {
            f"{path}.weight": TensorHeader(
                self.stored[f"{path}.{linear.fields[0].suffix}"].file,
                dtype,
                linear.shape[::-1] if linear.is_conv1d else linear.shape,
            )
            for path, linear in self.linears.items()
        }
        return plain | stacks | linears

    @cached_property
    def dropped(self) -> dict[str, str]:
        why = "it belongs to the earlier rounding of activations"
        return {name: why for name in self.stored if _OF_ACTIVATIONS.search(name)}

    @cached_property
    def cache_scales(self) -> dict[int, dict[Content, str]]:
        """The names of the KV cache's scales, by layer."""
        found: dict[int, dict[Content, str]] = {}
        for name in self.dropped:
            content, layer = _CACHE_SCALES.get(name.rpartition(".")[2]), re.search(r"\.(\d+)\.", name)
            if content and layer:
                found.setdefault(int(layer[1]), {})[content] = name
        return found

    @property
    def oddity(self) -> str | None:
        """What keeps its activations from being rounded here as a runtime rounds them."""
        if not all(stack.is_mxfp4 for stack in self.stacks.values()):
            return "stacked experts with FP8 activations"
        return next((part.oddity for part in (self.marks.cache, *self.linears.values()) if part and part.oddity), None)

    def path_of(self, model: Model, block: Block, module: Module) -> str:
        return (model.source_name(f"{block.path(module)}.weight") or "").removesuffix(".weight")

    def layout(self, model: Model) -> Layout:
        """How each block of `model`, the float model that it stands for, is rounded. The entries are left out."""
        cache = self.marks.cache.scheme.weights if self.marks.cache else None
        cache = cache or (QuantSpec("fp8", PER_TENSOR) if self.cache_scales else None)

        def laid_out(block: Block) -> BlockLayout:
            paths = {module.key: self.path_of(model, block, module) for module in block.linears}
            schemes = {key: self.linears[path].scheme for key, path in paths.items() if path in self.linears}
            stacked = (m for m in block.linears if model.source_name(block.weight_refs(m)[0].tensor) in self.stacks)
            schemes |= {module.key: QuantScheme(_MXFP4) for module in stacked}
            return BlockLayout(block, model.dtype, schemes, (), cache if block.kind == "layer" else None)

        return Layout(
            tuple(laid_out(block) for block in model.architecture.blocks() if block.kind != "passthrough"), {}
        )

    @cached_property
    def _codes(self) -> dict[str, Field]:
        return dict(self._find_codes())

    def _find_codes(self) -> Iterator[tuple[str, Field]]:
        for name, header in self.stored.items():
            path, _, suffix = name.rpartition(".")
            if not holds_codes(name, header) or suffix in _BESIDE_CODES or name in self._in_stacks:
                continue
            if self.marks.is_fp8 and (suffix, header.dtype, len(header.shape)) == ("weight", "I8", 2):
                yield path, _FP4_IN_FP8
                continue
            fields = [f for f in _CODES if (f.suffix, f.dtype) == (suffix, header.dtype) and len(header.shape) == 2]
            if not fields or (header.dtype != "F8_E4M3" and not self.marks.method):
                raise Unreadable(f"{name} as {header.dtype} {list(header.shape)}, in a form that is not known here")
            is_fp4 = self.marks.declared(path, has_input_scale=False).scheme.weights.element == "fp4"
            yield path, next((field for field in fields if (field.form == "fp4_pairs") == is_fp4), fields[0])

    @cached_property
    def _declared_modules(self) -> list[Module]:
        """Those of the layers, where a family declares them. Headers alone do not tell how a matrix is turned."""
        family = detect(self.config)
        if family is None or family.subfolder:
            return []
        return describe(family, self.config).layer_modules

    @cached_property
    def _conv1d_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the linears that the float model stores as [in, out], by the ends of their paths."""
        return {f".{module.path}": module.shape for module in self._declared_modules if module.transposed}

    @cached_property
    def _widths(self) -> set[int]:
        return {module.shape[1] for module in self._declared_modules if module.kind == "linear"}

    @cached_property
    def _is_turned(self) -> bool:
        """We write a quantized Conv1D as [in, out], and ModelOpt as [out, in]. The oblong ones tell which it is."""
        return any(
            self._shape(path, codes, bits=8) != shape
            for path, codes in self._codes.items()
            for end, shape in self._conv1d_shapes.items()
            if path.endswith(end) and codes.suffix == "weight"
        )

    def _shape(self, path: str, codes: Field, bits: int) -> tuple[int, int]:
        rows, columns = self.stored[f"{path}.{codes.suffix}"].shape[:: -1 if codes.transposed else 1]
        per_number = {"fp4_pairs": 2, "words": 32 // bits}.get(codes.form, 1)
        width = columns * per_number
        width = max((known for known in self._widths if 0 <= width - known < per_number), default=width)  # a part word
        return rows * (2 if codes.form == "row_pairs" else 1), width

    def _linear(self, path: str, codes: Field) -> StoredLinear:
        fields = self._beside_codes(path)
        declared = self.marks.declared(path, has_input_scale="input_scale" in fields)
        scheme, is_conv1d = declared.scheme, path.endswith(tuple(self._conv1d_shapes))
        if codes is _FP4_IN_FP8:
            scheme = replace(scheme, weights=_MXFP4)
        needed = {"scale": self.marks.method, "global_scale": scheme.has_global_scale}
        if lacks := next((what for what, is_needed in needed.items() if is_needed and what not in fields), None):
            raise Unreadable(f"no {lacks.replace('_', ' ')} for {path}")
        codes = replace(codes, transposed=is_conv1d and codes.suffix == "weight" and self._is_turned)
        _, columns = shape = self._shape(path, codes, BITS[scheme.weights.element])
        count = prod(self.stored[f"{path}.{fields['scale'].suffix}"].shape) if "scale" in fields else 1
        block = _scale_block(path, shape, count, scheme.weights)
        self._require_sizes(path, shape, count, BITS[scheme.weights.element])

        is_ragged = columns % block[1] or f"{path}.{GROUP_INDEX}" in self.stored
        group = 1 if is_ragged else block[1] if block[1] < columns else None
        weights = replace(scheme.weights, block=PER_TENSOR if count == 1 else (1, group))
        weights = replace(weights, symmetric="zero_point" not in fields)
        scheme = replace(scheme, weights=weights, stores_pre_quant_scale="pre_quant_scale" in fields)
        oddity = declared.oddity
        if scheme.static_inputs and "input_scale" not in fields:
            oddity = f"no input scale for {path}"
        if scheme.inputs and columns % (scheme.inputs.group or 1):
            oddity = f"groups of {scheme.inputs.group} activations that do not divide the {columns} of {path}"
        return StoredLinear(shape, scheme, (codes, *fields.values()), block, is_conv1d, oddity)

    def _beside_codes(self, path: str) -> dict[str, Field]:
        """By what they hold, in the types that the files have. The reader spreads a scale over its rows."""
        fields: dict[str, Field] = {}
        for suffix, field in _BESIDE_CODES.items():
            if (header := self.stored.get(f"{path}.{suffix}")) and field.holds != "dimensions":
                fields[field.holds] = replace(field, dtype=header.dtype, form="whole")
        return fields

    def _require_sizes(self, path: str, shape: tuple[int, int], scales: int, bits: int) -> None:
        rows, columns = shape
        by_content = {"global_scale": 1, "input_scale": 1, "pre_quant_scale": columns, "scale": scales}
        sizes = {end: by_content[field.holds] for end, field in _BESIDE_CODES.items() if field.holds in by_content}
        for suffix, size in (sizes | {ZERO_POINT: scales, GROUP_INDEX: columns}).items():
            if header := self.stored.get(f"{path}.{suffix}"):
                is_packed = suffix == ZERO_POINT and header.dtype == "I32"
                fits = (
                    header.shape == (ceil_div(rows * bits, 32), scales // rows)
                    if is_packed
                    else prod(header.shape) == size
                )
                if not fits or header.dtype not in DTYPE_BYTES:
                    raise Unreadable(f"{path}.{suffix} as {header.dtype} {list(header.shape)}, which does not fit")


def _scale_block(path: str, shape: tuple[int, int], scales: int, declared: QuantSpec) -> tuple[int, int]:
    """The rows and columns that each stored scale covers: as the config says, or else as their number shows."""
    rows, columns = shape
    for block in ((declared.block_rows, declared.group or 0), shape, (1, columns * rows // max(scales, 1)), (128, 128)):
        if min(block) > 0 and prod(replace(declared, block=block).scale_shape(rows, columns)) == scales:
            return block
    raise Unreadable(f"{scales} scales for {path}, which do not fit its {rows} x {columns} weights")
