"""The pieces that declarations are made of."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ... import limits
from ...architecture import Expert, InputGroup, Key, Layer, Module, Role, Runnable, Span
from ...errors import Refused
from ..config_checks import MEND, refuse_bad_settings, require_at_most
from ..family import Config
from .rank_form import DeclaredArchitecture, RankForm

_ATTENTION_INPUTS = ("query", "key", "value", "key_value", "qkv")
_MLP_INPUTS = ("gate_proj", "up_proj", "gate_up_proj")


def linear(role: Role, path: str, columns: Span, *rows: Span, **facts: Any) -> Module:
    return Module(role, path, "small" if role in ("router", "shared_gate") else "linear", rows, columns, **facts)


def norm(role: Role, path: str, size: int, **facts: Any) -> Module:
    return Module(role, path, "norm", (Span("whole", size),), **facts)


def table(role: Role, path: str, entries: int, width: int) -> Module:
    return Module(role, path, "table", (Span("whole", entries),), Span("whole", width))


def layer(*modules: Module, unfoldable: Collection[Key] = ()) -> Layer:
    """Builds a layer, and derives its input groups from the modules' roles.

    An MLP without a norm of its own reads the attention's norm. `unfoldable` names the modules that cannot absorb a
    pre-quant scale as a group's `prev_op`, because their output is also a residual, or is clamped.
    """
    branches: dict[Expert, list[Module]] = {}
    for module in modules:
        branches.setdefault(module.expert, []).append(module)

    def keys(*roles: str, expert: Expert = None) -> tuple[Key, ...]:
        return tuple(module.key for role in roles for module in branches[expert] if module.role == role)

    readers = {keys("attention_norm")[0]: [keys(*_ATTENTION_INPUTS)]}
    readers[keys("attention_inner_norm", "value", "key_value", "qkv")[0]] = [keys("attention_out")]
    usual_norm = keys("mlp_norm", "attention_norm")[0]
    readers.setdefault(usual_norm, []).extend((key,) for key in keys("router", "shared_gate"))
    mlps = [expert for expert in branches if keys("down_proj", expert=expert)]
    for expert in mlps:
        own_norm = keys("mlp_norm", expert=expert)
        readers.setdefault(own_norm[0] if own_norm else usual_norm, []).append(keys(*_MLP_INPUTS, expert=expert))
    for expert in mlps:
        prev_op = keys("mlp_inner_norm", "up_proj", "gate_up_proj", "gate_proj", expert=expert)[0]
        readers[prev_op] = [keys("down_proj", expert=expert)]
    blocked = {module.key for module in modules if module.role == "gate_proj"} | set(unfoldable)
    return Layer(
        modules, tuple(InputGroup(tuple(sets), None if key in blocked else key) for key, sets in readers.items())
    )


@dataclass(frozen=True)
class Sizes:
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate_size: int
    vocabulary: int
    positions: int
    tied: bool

    def __post_init__(self) -> None:
        require_at_most(limits.LAYERS, self.layers, "layers")
        require_at_most(limits.HEADS, self.heads, "heads")
        require_at_most(limits.VOCABULARY, self.vocabulary, "tokens")
        require_at_most(limits.WIDTH, max(self.width, self.intermediate_size, self.queries.size), "channels")
        if self.heads % self.kv_heads:
            cause = f"config.json has {self.heads} heads, which {self.kv_heads} KV heads do not divide."
            raise Refused(cause, MEND)
        if not self.head_size:
            cause = f"config.json has {self.heads} heads, more than its hidden size {self.width}."
            raise Refused(cause, MEND)
        if not self.intermediate_size:
            raise Refused("config.json leaves the MLP without a width.", MEND)

    def even(self) -> "Sizes":
        """Refuses a hidden size that the heads do not divide, for a family whose class requires that they do."""
        if self.width % self.heads:
            raise Refused(
                f"config.json has {self.heads} heads, which do not divide its hidden size {self.width}.", MEND
            )
        return self

    @classmethod
    def of(cls, config: Config) -> "Sizes":
        """Reads the sizes under the names that most configs use, with Llama's defaults."""
        width, heads = config.count("hidden_size", 4096), config.count("num_attention_heads", 32)
        return cls(
            width,
            config.count("num_hidden_layers", 32),
            heads,
            config.count("num_key_value_heads", heads),
            config.count("head_dim", width // heads),
            config.count("intermediate_size", 11008),
            config.count("vocab_size", 32000),
            config.count("max_position_embeddings", 2048),
            config.flag("tie_word_embeddings", False),
        )

    @property
    def hidden(self) -> Span:
        return Span("whole", self.width)

    @property
    def intermediate(self) -> Span:
        return Span("intermediate", self.intermediate_size)

    @property
    def queries(self) -> Span:
        return Span("heads", self.heads * self.head_size)

    @property
    def keys(self) -> Span:
        return Span("kv_heads", self.kv_heads * self.head_size)

    def embedding(self, path: str) -> Module:
        return table("embedding", path, self.vocabulary, self.width)

    def head(self, path: str = "lm_head", **facts: Any) -> Module:
        return linear("head", path, self.hidden, Span("vocabulary", self.vocabulary), **facts)

    def attention(
        self, parent: str, names: str, *, bias: bool, out_bias: bool | None = None, **facts: Any
    ) -> Iterator[Module]:
        """Declares the attention's linears.

        `names` lists the one or more matrices of Q, K and V, and then the output projection. `groups` is for a single
        matrix in which the heads of Q, K and V are interleaved.
        """
        *inputs, output = (f"{parent}.{name}" for name in names.split())
        q, kv = self.queries, self.keys
        splits: dict[int, dict[Role, tuple[Span, ...]]] = {
            1: {"qkv": (q, kv, kv)},
            2: {"query": (q,), "key_value": (kv, kv)},
            3: {"query": (q,), "key": (kv,), "value": (kv,)},
        }
        for path, (role, rows) in zip(inputs, splits[len(inputs)].items(), strict=True):
            yield linear(role, path, self.hidden, *rows, bias=bias, **facts)
        facts.pop("groups", None)
        yield linear("attention_out", output, q, self.hidden, bias=bias if out_bias is None else out_bias, **facts)

    def mlp(
        self, parent: str, names: str, *, intermediate: Span | None = None, joined: bool = False, **facts: Any
    ) -> Iterator[Module]:
        """Declares the MLP's linears.

        `names` lists `gate_proj`, then `up_proj` if the MLP is gated and the two are not `joined`, then `down_proj`.
        """
        *inputs, output = (f"{parent}.{name}" for name in names.split())
        intermediate = intermediate or self.intermediate
        roles: tuple[Role, ...] = ("gate_up_proj",) if joined else ("gate_proj", "up_proj")
        for path, role in zip(inputs, roles, strict=False):
            yield linear(role, path, self.hidden, *(intermediate,) * (1 + joined), **facts)
        facts.pop("groups", None)
        yield linear("down_proj", output, intermediate, self.hidden, **facts)

    def experts(self, parent: str, names: str, count: int) -> Iterator[Module]:
        require_at_most(limits.EXPERTS, count, "experts in a layer")
        require_at_most(limits.EXPERTS_IN_ALL, count * self.layers, "experts in all")
        yield linear("router", f"{parent}.gate", self.hidden, Span("whole", count), runs_as=("mlp.gate",))
        for expert in range(count):
            yield from self.mlp(f"{parent}.experts.{expert}", names, expert=expert)

    def architecture(
        self,
        config: Config,
        embeddings: tuple[Module, ...],
        layers_path: str,
        stack: Layer | tuple[Layer, ...],
        final_norm: Module,
        ranks: RankForm,
        head: Module | None = None,
        **facts: Any,
    ) -> DeclaredArchitecture:
        refuse_bad_settings(config.values)
        return DeclaredArchitecture(
            hidden=self.width,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            intermediate_size=self.intermediate_size,
            vocabulary=self.vocabulary,
            positions=self.positions,
            tied=self.tied,
            embeddings=embeddings,
            stack=(stack,) * self.layers if isinstance(stack, Layer) else stack,
            layers_path=layers_path,
            tail=Layer((final_norm, head or self.head()), (InputGroup((("head",),), "final_norm"),)),
            runnable=Runnable(config.values, layers_path),
            activation=config.text("hidden_act hidden_activation activation_function", ""),
            ranks=ranks,
            **facts,
        )


def stored_as(
    native: DeclaredArchitecture, layers_path: str, paths: Mapping[Role, str], **changes: Any
) -> DeclaredArchitecture:
    """Declares a model that runs as `native`, but whose files have other names. A "qkv" path joins Q, K and V."""

    def moved(module: Module) -> Module:
        return replace(module, path=paths.get(module.role, module.path), runs_as=module.places)

    def renamed(old: Layer) -> Layer:
        modules = list(map(moved, old.modules))
        if "qkv" in paths and "query" in old.by_key:
            parts = [old.by_key[key] for key in ("query", "key", "value")]
            rows, places = tuple(part.rows[0] for part in parts), tuple(part.path for part in parts)
            modules[old.modules.index(parts[0])] = replace(
                parts[0], role="qkv", path=paths["qkv"], rows=rows, runs_as=places
            )
            modules = [module for module in modules if module.role not in ("key", "value")]
        return layer(*modules) if len(modules) < len(old.modules) else Layer(tuple(modules), old.input_groups)

    layers = {old: renamed(old) for old in dict.fromkeys(native.stack)}
    return replace(
        native,
        embeddings=tuple(map(moved, native.embeddings)),
        stack=tuple(layers[old] for old in native.stack),
        layers_path=layers_path,
        tail=renamed(native.tail),
        **changes,
    )


def run_by_own_decoder(architecture: DeclaredArchitecture, **settings: Any) -> DeclaredArchitecture:
    """Makes a model that transformers has no class for run on `own_decoder`, with these `own_decoder.Settings`."""

    def placed(modules: tuple[Module, ...]) -> tuple[Module, ...]:
        return tuple(replace(module, runs_as=(module.key.replace(".", "_"),)) for module in modules)

    layers = {old: Layer(placed(old.modules), old.input_groups) for old in dict.fromkeys(architecture.stack)}
    return replace(
        architecture,
        embeddings=placed(architecture.embeddings),
        stack=tuple(layers[old] for old in architecture.stack),
        tail=Layer(placed(architecture.tail.modules), architecture.tail.input_groups),
        runnable=Runnable(settings, "layers", is_own=True, experts_path="experts"),
    )
