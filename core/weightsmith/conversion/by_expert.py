"""Cuts a layer's layout into one for each expert, so that a format without calibration holds one expert at a time."""

from dataclasses import replace

from ..architecture import InputGroup, Layer, Module
from ..targets.layout import BlockLayout, Entry


def split_by_expert(layout: BlockLayout) -> tuple[BlockLayout, list[BlockLayout]]:
    """The layout without its quantized experts, and one for each of those. Experts that are written stacked stay."""
    block = layout.block
    routed = [module for module in block.modules if module.is_routed]
    if not routed or any(entry.experts for entry in layout.entries) or routed[0].key not in layout.schemes:
        return layout, []
    modules: dict[object, list[Module]] = {}
    entries: dict[object, list[Entry]] = {}
    groups: dict[object, list[InputGroup]] = {}

    def owner(key: str) -> object:
        module = block.contents.by_key.get(key)
        return module.expert if module and module.is_routed else None

    for module in block.modules:
        modules.setdefault(owner(module.key), []).append(module)
    for entry in layout.entries:
        entries.setdefault(owner(entry.pieces[0].key), []).append(entry)
    for keys in (keys for group in block.input_groups for keys in group.fused):
        groups.setdefault(owner(keys[0]), []).append(InputGroup((keys,), None))

    def part(expert: object) -> BlockLayout:
        contents = Layer(tuple(modules[expert]), tuple(groups.get(expert, ())))
        schemes = {key: layout.schemes[key] for key in contents.by_key if key in layout.schemes}
        return replace(layout, block=replace(block, contents=contents), schemes=schemes, entries=tuple(entries[expert]))

    return part(None), [part(expert) for expert in modules if expert is not None]
