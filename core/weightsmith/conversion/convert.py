"""Carries a plan out, from the first check to the finished folder."""

import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from ..algorithms.gptq_solver import why_no_kernel
from ..algorithms.modelopt import import_modelopt
from ..compute.placement import Placement
from ..compute.process_group import ProcessGroup
from ..data.samples import Packer, Samples
from ..errors import Failed, Refused
from ..evaluation.gate import gate
from ..evaluation.verify import broken, is_broken, measure
from ..events import Event, Listener, Notice, Progress
from ..formats.methods import METHODS
from ..models.runners import runner_for
from ..pipeline.checksums import checked_inputs, input_checksums
from ..pipeline.device import computing_on, plan_placement, require_memory
from ..pipeline.sampling import calibration_samples, package_versions, verification_samples
from ..planning.calibration_text import SHORT_TEXT_ADVICE
from ..planning.capacity import uses_library
from ..planning.estimates.workload import estimate_workload
from ..planning.messages import Messages
from ..planning.plan import Calibrate, SearchMix, Work
from ..planning.repack import Repack
from ..planning.resolve import resolve
from ..recipe_file import save_recipe
from ..report import Report
from ..sources.hub.access import HubAccess
from .distributed import lead_group
from .identity import Identity
from .quantizing import QuantizingRun
from .repack import Repacker
from .reporting import make_report, warnings_of, write_records, write_side_files
from .resume import ResumeState, RunStats
from .search import choose_formats
from .staging import Staging
from .time_left import TimeLeft
from .worker import WorkerArgs

_SECONDS_FOR_A_SAMPLE, _SHARE_FOR_A_SAMPLE = 20, 0.1


@dataclass
class Conversion:
    """One job. Each stage that pins more of the recipe returns a new `Work`."""

    messages: Messages  # the plan's, and then the job's own, for the report
    access: HubAccess
    listen: Listener
    started: float
    overwrite: bool = False
    only_resumes: bool = False  # it is refused where the unfinished work is not its own, even with `overwrite`
    recipe_file: str | Path | None = None  # where to save the recipe, each time that the job has pinned more of it
    _source_states: Tensor | None = None  # of the held-out tokens, after the last layer
    _time_left: TimeLeft | None = None
    _telling: threading.Lock = field(default_factory=threading.Lock)

    def run(self, work: Work) -> Report:
        with computing_on(work.recipe.device, work.recipe.max_memory, self._tell) as device:
            require_memory(work.recipe, work.model, device)
            work, samples, held_out = self._prepare(work, device)
            if not isinstance(work.task, Repack):
                self._time_left = TimeLeft(
                    estimate_workload(work.recipe, work.model, on_gpu=device.type == "cuda").duration
                )
            with (
                Staging(work.output, Identity.of(work, device), overwrite=self.overwrite) as staging,
                lead_group(work.recipe.device, device, self.access) as processes,
            ):
                if staging.was_finished(work.files):
                    processes.broadcast_object(None)
                    private = {"model": work.recipe.model, "output": str(work.output), "command": work.command}
                    report = Report.load(work.output).model_copy(update=private)
                else:
                    placement = plan_placement(work.recipe, work.model, device, staging.root)
                    work, stats = self._write_weights(work, staging, placement, processes, samples, held_out)
                    if input_checksums(work.recipe, work.model) != work.recipe.checksums:
                        staging.resume_file.path.unlink(missing_ok=True)  # the layers are of two models
                        raise Failed("The source's files changed while they were read.", "Run the same command again.")
                    self._save_recipe(work)
                    write_side_files(work, staging.folder)
                    report = self._finish(work, staging, device, stats, samples, held_out)
                processes.broadcast_object(report.model_dump())
        return report

    def _save_recipe(self, work: Work) -> None:
        if self.recipe_file:
            save_recipe(work.recipe, self.recipe_file)

    def _tell(self, event: Event) -> None:
        with self._telling:  # downloads report from a thread of their own
            if isinstance(event, Notice) and event.warning:
                self.messages += Messages.warning(event.text)
            if isinstance(event, Progress) and self._time_left:
                event = replace(event, left=self._time_left.seconds(event))
            self.listen(event)

    def _tell_and_note(self, event: Event) -> None:
        if isinstance(event, Notice) and not event.warning:
            self.messages += Messages.note(event.text)
        self._tell(event)

    def _prepare(self, work: Work, device: torch.device) -> tuple[Work, Samples | None, Samples | None]:
        """Draws the samples to calibrate and to verify on, and meets all that may be refused before the long work."""
        model, packer, samples = work.model, Packer(work.model, self.access), None
        work = work.pinned(made_with=package_versions())
        if isinstance(work.task, Calibrate):
            # The exact count of tokens takes the place of the plan's estimate.
            kept = tuple(text for text in self.messages.warnings if not text.endswith(SHORT_TEXT_ADVICE))
            self.messages = replace(self.messages, warnings=kept)
            data = replace(work.task.data, settings=work.recipe.calibration)
            samples, settings = calibration_samples(packer, data, self.access, self._tell_and_note)
            work = work.pinned(calibration=settings)
        verifies = work.recipe.verify and model.can_be_verified and not isinstance(work.task, Repack)
        held_out = verification_samples(packer, model, None, self.access, work.recipe, self._tell) if verifies else None
        work = work.pinned(checksums=checked_inputs(work.recipe, model, self._tell))
        for run in filter(None, (model, model.base)) if samples or held_out else ():
            runner_for(run.architecture, device)
        if uses_library(work.recipe):
            import_modelopt()
        method = METHODS.get(work.recipe.method or "")
        if device.type == "cuda" and method and method.uses_hessians and (why := why_no_kernel(device)):
            self._tell(Notice(f"GPTQ runs without its Triton kernel, which is slower ({why}).", warning=True))
        self._tell(Progress("prepare", 1, 1))
        for file in work.side_files.values():
            file.fetch()
        self._save_recipe(work)
        return work, samples, held_out

    def _write_weights(
        self,
        work: Work,
        staging: Staging,
        placement: Placement,
        processes: ProcessGroup,
        samples: Samples | None,
        held_out: Samples | None,
    ) -> tuple[Work, RunStats]:
        start = staging.resume(placement.activations, self._tell, may_discard=self.overwrite and not self.only_resumes)
        tokens = torch.tensor(samples.windows) if samples else None
        if tokens is not None and len(tokens) < processes.size:
            cause = f"{len(tokens)} samples cannot be shared among {processes.size} devices."
            raise Refused(cause, "Give more of them.")
        # A job that resumes under another budget keeps its batch size, so that its recipe still gives its bytes.
        batch_size = start.stats.batch_size or work.recipe.calibration.batch_size
        work = work.pinned(calibration=work.recipe.calibration.model_copy(update={"batch_size": batch_size}))
        start.stats = replace(start.stats, batch_size=batch_size)
        if isinstance(work.task, SearchMix) and tokens is not None:
            work = self._with_searched_mix(work, work.task, tokens, start, staging, placement)
        if start.step and not staging.holds(work.layout):
            self._tell(Notice("Starting afresh: the unfinished files hold other tensors than this job writes."))
            start = ResumeState(stats=start.stats)
        shared = replace(start, states={})
        processes.broadcast_object(None if tokens is None else WorkerArgs(work.recipe, tokens, shared, staging.scratch))
        if isinstance(work.task, Repack):
            Repacker(work.task, work.model).write(work.layout, start, staging, self._tell)
            return work, start.stats
        run = QuantizingRun(work, tokens, placement, processes, self._tell).with_source_side(held_out)
        stats = run.write(start, staging)
        self._source_states = run.source_side.final_states if run.source_side else None
        return work.pinned(smaller_batches=stats.smaller_batches), stats

    def _with_searched_mix(
        self, work: Work, task: SearchMix, tokens: Tensor, start: ResumeState, staging: Staging, placement: Placement
    ) -> Work:
        """Chooses each linear's format, unless the stopped job had done so, and lays the files out for that."""
        if not start.stats.layer_formats:
            staging.resume_file.save(start)  # which marks the snapshots as this job's
            chosen = choose_formats(work, task.mix, tokens, placement, staging.snapshots, self._tell)
            start.stats = replace(start.stats, layer_formats=chosen)
            staging.resume_file.save(start)
        recipe = work.recipe.changed(layer_formats=start.stats.layer_formats)
        exact = resolve(recipe, work.model)
        spec, self.messages = exact.require_spec(), replace(self.messages, notes=exact.messages.notes)
        return replace(work, recipe=recipe, request=spec.request, layout=spec.layout, task=Calibrate(task.data))

    def _finish(
        self,
        work: Work,
        staging: Staging,
        device: torch.device,
        stats: RunStats,
        samples: Samples | None,
        held_out: Samples | None,
    ) -> Report:
        """Verifies the written files, adds the report and the card, and publishes the folder."""
        quality, sample = None, None
        if isinstance(work.task, Repack) and work.recipe.verify:
            quality = Repacker(work.task, work.model).quality(work.layout, staging.folder, self._tell)
        elif held_out:
            seconds = max(_SECONDS_FOR_A_SAMPLE, _SHARE_FOR_A_SAMPLE * (time.monotonic() - self.started))
            quality, sample = measure(
                work,
                staging.folder,
                held_out,
                "builtin",
                device,
                self.access,
                self._tell,
                seconds,
                source_states=self._source_states,
                snapshots=staging.snapshots,
            )
        staging.drop_snapshots()
        for notice in warnings_of(stats, quality):
            self._tell(notice)
        tokens, seconds = samples.tokens if samples else 0, time.monotonic() - self.started
        report = make_report(work, self.messages, device, stats, tokens, seconds)
        report.quality, report.continuation = quality, sample
        write_records(work, self.messages, report, staging.folder)
        if quality and is_broken(quality):
            raise broken(quality, f"The files are in {staging.set_aside('broken')}. Try a format with more bits.")
        if problem := gate(work.recipe, quality):
            raise Failed(problem.cause, f"The files are in {staging.set_aside('rejected')}. {problem.fix}")
        staging.publish(work.files)
        return report
