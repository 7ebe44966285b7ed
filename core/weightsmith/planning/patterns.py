"""Finds the linears that the patterns of `--exclude` and `--layer-format` pick.

A pattern is a name or a glob for any run of whole parts of a path (`down_proj`, `layers.*.mlp`), `re:` and a regular
expression, or a range of layers (`0-3`), which may also be one part of a name (`layers.0-3.mlp`).
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import translate
from functools import lru_cache

from ..architecture import Architecture, Block
from ..errors import Problem, nearest
from ..formats.catalogue import FormatName
from ..recipe import Recipe
from ..wording import listed

_RANGE = re.compile(r"(?<![^.])(\d{1,4})-(\d{1,4})(?![^.])")


@dataclass(frozen=True)
class Picked:
    """What a recipe's patterns mean for one model."""

    excluded: frozenset[str] = frozenset()  # the paths of the linears that stay in floats
    formats: dict[str, FormatName] = field(default_factory=dict)  # of those that get a format of their own, by path
    problems: tuple[Problem, ...] = ()
    warnings: tuple[str, ...] = ()


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> re.Pattern[str]:
    """An expression for a path, which has a dot at each end unless the pattern is an expression itself."""
    if pattern.startswith("re:"):
        return re.compile(pattern.removeprefix("re:"))
    if not (span := _RANGE.search(pattern)):
        return re.compile(translate(f"*.{pattern.strip('.')}.*"))
    numbers = "|".join(map(str, range(int(span[1]), int(span[2]) + 1))) or "(?!)"
    if span[0] == pattern:  # the first number in a path is its layer's
        return re.compile(rf"^(\.(?!\d+\.)[^.]+)*\.({numbers})\.")
    glob = f"*.{(pattern[: span.start()] + chr(0) + pattern[span.end() :]).strip('.')}.*"
    return re.compile(translate(glob).replace(chr(0), f"(?:{numbers})"))


def matches(pattern: str, path: str) -> bool:
    """Whether a pattern picks a module. One that is no valid expression picks none."""
    try:
        expression = _compiled(pattern)
    except re.error:
        return False
    return bool(expression.search(path) if pattern.startswith("re:") else expression.match(f".{path}."))


def picked_linears(recipe: Recipe, architecture: Architecture) -> Picked:
    """Applies the rules of `layer_format` in their order, and then `exclude`."""
    exclude, rules, usual = recipe.exclude, recipe.format_rules, recipe.format
    if not (exclude or rules):
        return Picked()
    layers = [architecture.layer_block(index) for index in range(architecture.layers)]
    paths = [block.path(module) for block in layers for module in block.linears]
    others = [block.path(m) for block in layers for m in block.modules if len(m.shape) > 1 and m.kind != "linear"]
    chosen: dict[str, tuple[FormatName, str]] = {}  # with the option that chose it
    problems, warnings = [], []
    options = [(f"--layer-format '{pattern}={name}'", pattern, name) for pattern, name in rules]
    for option, pattern, name in (*options, *((f"--exclude '{pattern}'", pattern, "full_prec") for pattern in exclude)):
        found = dict.fromkeys((path for path in paths if matches(pattern, path)), (name, option))
        chosen |= found
        is_head = matches(pattern, architecture.head_block.module("head").path)
        if not found and name == "full_prec" and is_head:
            warnings.append(f"{option} has no effect: the head is quantized only by --lm-head.")
        elif not (found or (name == "full_prec" and any(matches(pattern, path) for path in others))):
            problems.append(_no_match(option, pattern, paths, is_head=is_head))
    companions: list[str] = []
    for fused in _fused(layers):
        named = [path for path in fused if path in chosen and chosen[path][0] != usual]
        if not named or len({chosen.get(path, (usual,))[0] for path in fused}) == 1:
            continue
        rest = [path for path in fused if chosen.get(path, (usual,))[0] != chosen[named[0]][0]]
        if rules or not recipe.defaults.widens_exclusions:
            cause = f"{chosen[named[0]][1]} would part {named[0]} from {listed(rest, 'and', most=2)}"
            problems.append(
                Problem(f"{cause}, which the runtimes fuse.", f"Pick them together, as {_together(fused)} does.")
            )
            break
        companions += rest
    if companions:
        warnings.append(
            f"Also left unquantized, since runtimes fuse them: {listed(sorted(set(companions)), 'and', most=4)}."
        )
    excluded = frozenset((*(path for path, (name, _) in chosen.items() if name == "full_prec"), *companions))
    if excluded and len(excluded) == len(paths):
        problems.append(Problem("--exclude leaves nothing to quantize.", "Narrow it, or use --format full_prec."))
    formats = {path: name for path, (name, _) in chosen.items() if name not in ("full_prec", usual)}
    return Picked(excluded, formats, tuple(problems), tuple(warnings))


def _fused(layers: list[Block]) -> Iterator[list[str]]:
    """The sets of linears that a runtime gives one format: those that it fuses, and all of a layer's experts."""
    for block in layers:
        yield [block.path(module) for module in block.linears if module.is_routed]
        for keys in (keys for group in block.input_groups for keys in group.fused):
            yield [block.path(module) for module in map(block.module, keys) if module.kind == "linear"]


def _together(fused: list[str]) -> str:
    if ".experts." in fused[0] and len(fused) > 3:
        return "'experts'"
    return f"'re:({'|'.join(path.rpartition('.')[2] for path in fused)})$'"


def _no_match(option: str, pattern: str, paths: list[str], *, is_head: bool) -> Problem:
    try:
        _compiled(pattern)
    except re.error as error:
        return Problem(f"{option} is no valid regular expression: {error}.", "Correct it, or use a name or a glob.")
    example = nearest(pattern, paths, cutoff=0) or paths[0]
    return Problem(
        f"{option} matches no linear.", "Use --lm-head for the head." if is_head else f"They have names like {example}."
    )
