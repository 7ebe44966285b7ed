"""The passes that the Fisher method needs before the layer loop, and the findings that they leave for it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..algorithms.sensitivity import Sensitivity, SensitivityPass, fisher_probe, joined_findings
from ..compute.placement import Placement
from ..compute.process_group import SINGLE_PROCESS, ProcessGroup
from ..compute.snapshots import Snapshots
from ..compute.transfer import upload
from ..errors import first_line
from ..events import Listener, Notice, Progress
from ..planning.estimates.workload import TOKENS_IN_A_SWEEP
from ..recipe import Recipe
from ..sources.tensors import SourceWeights
from .backward import BackwardSweep
from .calibrator import Calibrator
from .failures import is_out_of_memory
from .stream import Layer, Step

_BACK = 3  # a step back takes about this many times as long as one forward


class Gradients:
    """This process's samples go through the model a part at a time, which bounds what waits on disk."""

    def __init__(
        self,
        recipe: Recipe,
        tokens: Tensor,
        placement: Placement,
        snapshots: Snapshots,
        processes: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._recipe, self._placement, self._snapshots, self._processes = recipe, placement, snapshots, processes
        self._warned: set[str] = set()
        self._parts = tokens[processes.share(len(tokens))].split(max(1, TOKENS_IN_A_SWEEP // tokens.shape[1]))

    def measure(self, steps: Sequence[Step], source: SourceWeights, listen: Listener) -> None:
        """Runs the passes, as far as an earlier run of the job has not."""
        each = (1 + _BACK) * len(steps)

        def announce(part: int, step: Step, is_back: bool) -> None:
            done = each - _BACK * (step.number + 1) if is_back else step.number
            detail = f"back through {step.block.name}" if is_back else step.block.name
            listen(Progress("gradients", part * each + done, len(self._parts) * each, detail))

        for part, tokens in enumerate(self._parts):
            sweep = BackwardSweep(
                self._recipe, steps, source, self._placement, self._snapshots, partial(announce, part)
            )
            sweep.run(f"fisher-{part}", tokens, partial(self._start_back, part), partial(self._step_back, part, listen))
        listen(Progress("gradients", len(self._parts) * each, len(self._parts) * each))

    def sensitivity(self, step: int) -> Sensitivity:
        found = joined_findings([self._snapshots.load(f"fisher-{part}-{step}") for part in range(len(self._parts))])
        findings = {name: upload(found[name], self._placement.device) for name in sorted(found)}
        for name in (name for name in findings if not name.endswith("/tokens")):
            self._processes.all_reduce(findings[name])
        return Sensitivity(findings)

    def _start_back(self, part: int, head: Layer, calibrator: Calibrator) -> Tensor:
        runner, block = calibrator.runner, head.step.block
        gives_logits = runner.architecture.output == "logits"
        loaded = runner.load(block, head.tensors) if gives_logits else runner.head_input(block, head.tensors)
        seed = hash((self._recipe.calibration.seed, self._processes.rank, part)) % 2**32
        assert calibrator.states
        return fisher_probe(loaded, calibrator.states.whole(), seed, gives_logits=gives_logits)

    def _step_back(
        self, part: int, listen: Listener, layer: Layer, calibrator: Calibrator, gradient: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        block = layer.step.block
        passing = SensitivityPass(calibrator.runner.load(block, layer.tensors), block, with_gram=part == 0)
        assert calibrator.states
        inputs = calibrator.states.whole()
        try:
            return passing.run(inputs, gradient)
        except RuntimeError as error:  # a class that was never meant for training may overwrite what autograd needs
            if is_out_of_memory(error):
                raise
            why = f"torch cannot differentiate some of this model's layers ({first_line(error).partition(':')[0]})"
            if why not in self._warned:
                self._warned.add(why)
                listen(Notice(f"{why}, so there all tokens and outputs count alike.", warning=True))
        # Most of a gradient reaches a layer's input by the residual stream.
        return gradient if gradient.shape == inputs.shape else torch.ones_like(inputs), {}
