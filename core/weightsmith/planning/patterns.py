"""Finds the linears that the patterns of `--exclude` pick."""

from fnmatch import fnmatchcase

from ..architecture import Architecture
from ..errors import Problem, nearest
from ..wording import listed


def matches(pattern: str, path: str) -> bool:
    """Whether a pattern of `--exclude` picks a module. It may name any run of whole parts: `down_proj`, `layers.0`."""
    return fnmatchcase(f".{path}.", f"*.{pattern.strip('.')}.*")


def excluded_linears(
    patterns: tuple[str, ...], architecture: Architecture
) -> tuple[frozenset[str], list[Problem], list[str]]:
    """The paths that the patterns pick, the problems with those that pick none, and warnings."""
    layers = [architecture.layer_block(index) for index in range(architecture.layers if patterns else 0)]
    paths = [block.path(module) for block in layers for module in block.linears]
    picked: set[str] = set()
    problems, warnings = [], []
    for pattern in patterns:
        picked |= {path for path in paths if matches(pattern, path)}
        if any(
            matches(pattern, block.path(module))
            for block in layers
            for module in block.modules
            if len(module.shape) > 1
        ):
            continue
        if fnmatchcase(architecture.head_block.module("head").path, pattern):
            warnings.append(f"--exclude '{pattern}' has no effect: the head is quantized only by --lm-head.")
        else:
            example = nearest(pattern, paths, cutoff=0) or paths[0]
            problems.append(Problem(f"--exclude '{pattern}' matches no linear.", f"They have names like {example}."))
    fused = [
        {block.path(block.module(key)) for key in keys}
        for block in layers
        for input_group in block.input_groups
        for keys in input_group.fused
    ]
    fused += [{block.path(module) for module in block.linears if module.is_routed} for block in layers]
    if companions := sorted({path for group in fused if group & picked for path in group} - picked):
        warnings.append(f"Also left unquantized, since runtimes fuse them: {listed(companions, 'and', most=4)}.")
    if picked and len(picked) + len(companions) == len(paths):
        problems.append(Problem("--exclude leaves nothing to quantize.", "Narrow it, or use --format full_prec."))
    return frozenset((*picked, *companions)), problems, warnings
