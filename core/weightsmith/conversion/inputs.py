"""The source's files that each step of a job needs."""

from ..architecture import Block
from ..sources.model import Model
from ..sources.source import StoredFile


def files_of_steps(model: Model, blocks: list[Block], of_base: int) -> list[list[StoredFile]]:
    """The first `of_base` blocks are those of a draft's base model."""

    def files(owner: Model, block: Block) -> list[StoredFile]:
        names = (name for module in block.modules for name in block.stored_shapes(module))
        return list(
            dict.fromkeys(file for source, name in map(owner.stored_as, names) for file in source.files_of(name))
        )

    needs = [files(model.base if model.base and step < of_base else model, block) for step, block in enumerate(blocks)]
    if of_base:  # a draft's own embedding is looked up with the base's
        needs[0] += needs[of_base]
    return needs
