"""A plan, carried out from first check to finished folder."""

import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..calibration.feedback import why_no_kernel
from ..calibration.modelopt_method import import_modelopt
from ..calibration.samples import Packer, Samples
from ..calibration.team import Team
from ..calibration.tokenizer import load_tokenizer
from ..errors import Failed, Refused
from ..events import Event, Listener, Notice, Progress
from ..planning.capacity import uses_library
from ..planning.plan import Plan, plan_files, require_workable
from ..recipe_file import save_recipe
from ..report import Continuation, Quality, Report
from ..running.runner import Runner
from ..sources.access import HubAccess
from ..sources.downloads import Downloads
from ..sources.tensors import SourceWeights
from .arithmetic import fastest_products
from .bookmark import Bookmark, Findings
from .calibrator import Calibrator
from .checksums import checked_inputs, input_checksums
from .continuation import continuation
from .device import choose_device, require_memory, room_for_states, working_on
from .draft_inputs import base_blocks
from .failures import explained_failures
from .follower import Orders
from .identity import Identity
from .inputs import files_of_steps
from .layer_loop import LayerLoop
from .reporting import make_report, warnings_of, write_records, write_side_files
from .rewriting import Rewriter
from .sampling import draw_samples, verification_samples
from .searching import choose_formats
from .staging import Staging
from .teamwork import led_team, own_device
from .verification import Comparison, broken, is_broken

_SECONDS_FOR_A_SAMPLE, _SHARE_FOR_A_SAMPLE = 20, 0.1


@dataclass
class Job:
    plan: Plan
    access: HubAccess
    listen: Listener
    started: float
    overwrite: bool = False
    only_resumes: bool = False  # it is refused where the unfinished work is not its own, even with `overwrite`
    recipe_file: str | Path | None = None  # where to save the recipe, each time that the job has pinned more of it
    _telling: threading.Lock = field(default_factory=threading.Lock)

    def carry_out(self) -> Report:
        plan = self.plan
        device = choose_device(own_device(plan.recipe.device), self._tell)
        with torch.no_grad(), explained_failures(), working_on(device, plan.recipe.max_memory):
            require_memory(plan, device)
            samples, held_out = draw_samples(plan, self.access, self._tell)
            checksums = checked_inputs(plan.recipe, plan.model, self._tell)
            plan.recipe = plan.recipe.model_copy(update={"checksums": checksums})
            self._check_what_runs(device, runs=bool(samples or held_out))
            for file in plan.side_files.values():
                file.fetch()
            self._save_recipe()
            with (
                Staging(plan.output, Identity.of(plan, device), overwrite=self.overwrite) as staging,
                led_team(plan.recipe.device, device, self.access) as team,
            ):
                if staging.was_finished(plan.files):
                    team.leaders(None)
                    private = {"model": plan.recipe.model, "output": str(plan.output), "command": plan.command}
                    report = Report.load(plan.output).model_copy(update=private)
                else:
                    findings = self._convert(staging, device, team, samples)
                    if input_checksums(plan.recipe, plan.model) != checksums:
                        staging.bookmark.path.unlink(missing_ok=True)  # the layers are of two models
                        raise Failed("The source's files changed while they were read.", "Run the same command again.")
                    self._save_recipe()
                    write_side_files(self.plan, staging.folder)
                    report = self._finish(staging, device, findings, samples, held_out)
                team.leaders(report.model_dump())
        return report

    def _save_recipe(self) -> None:
        if self.recipe_file:
            save_recipe(self.plan.recipe, self.recipe_file)

    def _tell(self, event: Event) -> None:
        with self._telling:  # downloads report from a thread of their own
            if isinstance(event, Notice) and event.warning:
                self.plan.warnings.append(event.text)
            self.listen(event)

    def _check_what_runs(self, device: torch.device, *, runs: bool) -> None:
        """Whatever a library may refuse, before the long work."""
        model, recipe = self.plan.model, self.plan.recipe
        for run in filter(None, (model, model.base)) if runs else ():
            Runner(run.architecture, device)
        if uses_library(recipe):
            import_modelopt()
        if device.type == "cuda" and recipe.method == "gram" and (why := why_no_kernel(device)):
            self._tell(Notice(f"Error feedback runs without its Triton kernel, which is slower ({why}).", warning=True))
        self._tell(Progress("prepare", 1, 1))

    def _convert(self, staging: Staging, device: torch.device, team: Team, samples: Samples | None) -> Findings:
        room = room_for_states(device, staging.root)
        start = staging.resume(room, self._tell, may_discard=self.overwrite and not self.only_resumes)
        tokens = torch.tensor(samples.windows) if samples else None
        if tokens is not None and len(tokens) < team.size:
            raise Refused(f"{len(tokens)} samples cannot be shared among {team.size} devices.", "Give more of them.")
        start = self._with_first_batch_size(start)
        with fastest_products(device):
            if self.plan.is_estimate:
                assert tokens is not None
                if not start.findings.layer_formats:
                    chosen = choose_formats(self.plan, tokens, device, room, self._tell)
                    staging.bookmark.save(start := Bookmark(findings=replace(start.findings, layer_formats=chosen)))
                self._settle(layer_formats=start.findings.layer_formats)
            plan, calibrator = self.plan, None
            if start.step and plan.layout and not staging.holds(plan.layout):
                self._tell(Notice("Starting afresh: the unfinished files hold other tensors than this job writes."))
                start = replace(start, step=0, states=None)
            if tokens is not None:
                calibrator = Calibrator(plan, tokens, device, room, self._tell, team)
                calibrator.states, start = start.states, replace(start, states=None)
            team.leaders(None if tokens is None else Orders(plan.recipe, tokens, start, staging.root))
            loop = LayerLoop(plan, device, calibrator, self._tell, team)
            if start.step:
                self._tell(Notice(f"Resuming after {loop.blocks[start.step - 1].name}."))
            findings = loop.run(start, staging)
        self.plan = replace(plan, recipe=plan.recipe.changed(smaller_batches=findings.smaller_batches))
        return findings

    def _with_first_batch_size(self, start: Bookmark) -> Bookmark:
        """A job that resumes under another budget keeps its batch size, so that its recipe still gives its bytes."""
        settings = self.plan.recipe.calibration
        first = start.findings.batch_size or settings.batch_size
        if first != settings.batch_size:
            self.plan.recipe = self.plan.recipe.changed(calibration=settings.model_copy(update={"batch_size": first}))
        return replace(start, findings=replace(start.findings, batch_size=first))

    def _settle(self, **choices: object) -> None:
        """Plan again, now that the job has found what headers could not tell."""
        recipe = self.plan.recipe.changed(**choices)
        exact = require_workable(plan_files(recipe, self.plan.model))
        self.plan = replace(self.plan, recipe=recipe, layout=exact.layout, request=exact.request, notes=exact.notes)

    def _finish(
        self,
        staging: Staging,
        device: torch.device,
        findings: Findings,
        samples: Samples | None,
        held_out: Samples | None,
    ) -> Report:
        plan, quality, sample = self.plan, None, None
        if plan.rewrite and plan.layout and plan.recipe.verify:
            quality = Rewriter(plan.rewrite, plan.model).quality(plan.layout, staging.folder, self._tell)
        elif held_out:
            seconds = max(_SECONDS_FOR_A_SAMPLE, _SHARE_FOR_A_SAMPLE * (time.monotonic() - self.started))
            quality, sample = measure(
                plan, staging.folder, held_out, "builtin", device, self.access, self._tell, seconds
            )
        for notice in warnings_of(findings, quality):
            self._tell(notice)
        report = make_report(plan, device, findings, samples.tokens if samples else 0, time.monotonic() - self.started)
        report.quality, report.continuation = quality, sample
        write_records(plan, report, staging.folder)
        if quality and is_broken(quality):
            raise broken(quality, f"The files are in {staging.set_aside()}. Try a format with more bits.")
        staging.publish(plan.files)
        return report


def measure(
    plan: Plan,
    folder: Path,
    samples: Samples,
    text: str,
    device: torch.device,
    access: HubAccess,
    listen: Listener,
    sample_seconds: float = 0,
) -> tuple[Quality, Continuation | None]:
    assert plan.layout
    model, recipe, base = plan.model, plan.recipe, base_blocks(plan.model)
    needs = files_of_steps(model, [*base, *(layout.block for layout in plan.layout.blocks)], len(base))
    with Downloads(dict(enumerate(needs)), listen, discard=recipe.discard_shards) as downloads:
        comparison = Comparison.of_folder(model, SourceWeights(model, downloads), plan.layout, folder, device)
        comparison.most_at_once = min([recipe.calibration.batch_size or 2**31, *recipe.smaller_batches.values()])
        with explained_failures(or_else="Or add --no-verify, which keeps the finished layers."):
            quality = comparison.quality(samples, text, listen)
        if not sample_seconds or recipe.discard_shards:
            return quality, None
        tokenizer = load_tokenizer(model, trust_remote_code=access.trust_remote_code)
        return quality, continuation(comparison, tokenizer, sample_seconds)


def verify_folder(plan: Plan, folder: Path, text: Path | None, access: HubAccess, listen: Listener) -> Quality:
    device = choose_device(own_device(plan.recipe.device), listen)
    with torch.no_grad(), explained_failures(), working_on(device, plan.recipe.max_memory):
        checked_inputs(plan.recipe, plan.model, listen)
        samples = verification_samples(Packer(plan.model, access), plan.model, text, access)
        listen(Progress("prepare", 1, 1))
        quality, _ = measure(plan, folder, samples, str(text or "builtin"), device, access, listen)
    return quality
