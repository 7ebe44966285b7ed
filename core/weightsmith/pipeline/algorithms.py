"""Sets up the algorithm for each block of a planned conversion."""

from collections.abc import Callable
from functools import partial

from ..algorithms.given_scales import WithGivenScales
from ..algorithms.interface import Algorithm, LayerJob, algorithm_for
from ..compute.placement import Placement
from ..compute.process_group import SINGLE_PROCESS, ProcessGroup
from ..planning.plan import OutputSpec, UseGivenScales, Work


def algorithms_of(spec: OutputSpec, placement: Placement, processes: ProcessGroup = SINGLE_PROCESS) -> list[Algorithm]:
    """One algorithm for each block of the layout."""
    build: Callable[[LayerJob], Algorithm] = algorithm_for
    if isinstance(spec, Work) and isinstance(spec.task, UseGivenScales):
        build = partial(WithGivenScales, spec.task.scales)
    return [build(LayerJob(layout, spec.request, placement, processes)) for layout in spec.layout.blocks]
