"""Check that a runtime's own loader takes a converted folder whole, and computes what the folder's report says.

From a shell: make check-folder FOLDER=out [SOURCE=model]
"""

import argparse
import shlex
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open

import weightsmith
from weightsmith.compute.placement import ON_HOST
from weightsmith.data.samples import Packer
from weightsmith.evaluation.reader import CheckpointReader
from weightsmith.evaluation.verifier import Verifier
from weightsmith.events import ignore
from weightsmith.hardware import capability_of
from weightsmith.pipeline.sampling import verification_samples
from weightsmith.planning.resolve import resolve
from weightsmith.planning.runtimes.support import RUNTIMES
from weightsmith.report import Report
from weightsmith.sources.hub.access import DEFAULT_ACCESS
from weightsmith.sources.opening import open_model
from weightsmith.sources.tensors import SourceWeights

from .process import Loader, is_built

HOPPER, BLACKWELL = 90, 100
# How far the loaded model's KL may be from the report's, as a share of it. Rounded activations need more room: the
# last bit of a sum decides some roundings, and each that goes the other way changes the layers after it.
# Where TP splits a linear's input, each GPU scales its own share of a token, which the report does not simulate.
TOLERANCE = {"weights only": 0.002, "activations too": 0.05, "by token, on several GPUs": 0.15}
EXPERTS_FACTOR = 2  # such a rounding may also send a token to another expert
FLOAT32_NOISE = 2e-7
# vLLM's forward passes for the first two are fused kernels throughout.
# Its Gemma 3n differs from transformers' even in floats.
WITHOUT_LOGITS = ("deepseek_v4", "kimi_linear", "gemma3n_text")


@dataclass
class Outcome:
    answer: dict
    faults: list[str] = field(default_factory=list)
    reported_kl: float | None = None
    kl: float | None = None
    kl_from_simulation: float | None = None

    def __str__(self):
        figures = f"KL {self.kl:.6g}, and the report says {self.reported_kl:.6g}" if self.kl is not None else ""
        return "\n".join(filter(None, [*self.faults, self.answer.get("traceback"), figures]))


def replanned(folder, source=None):
    recipe = weightsmith.load_recipe(folder).changed(output=None, device="cpu", **(source or {}))
    return resolve(recipe, open_model(recipe, DEFAULT_ACCESS), is_written=True)


def capability_for(plan):
    """The GPU that the loader is told it has: the recipe's, or else one with kernels for its formats."""
    recipe, formats = plan.recipe, RUNTIMES[plan.runtime].formats
    used = {*recipe.layer_format_names, recipe.lm_head, *recipe.layer_formats.values()} & formats.keys()
    return capability_of(recipe.gpu) or (HOPPER if all(formats[f].on(HOPPER) == "yes" for f in used) else BLACKWELL)


def stored_names(folder):
    return {name for path in Path(folder).glob("*.safetensors") for name in safe_open(path, "pt").offset_keys()}


def mean_kl(expected, found):
    pairs = zip(expected.split(256), found.split(256), strict=True)
    logs = ((one.double().log_softmax(-1), other.double().log_softmax(-1)) for one, other in pairs)
    return float(sum((one.exp() * (one - other)).sum() for one, other in logs)) / len(expected)


@torch.no_grad()
def report_tokens(plan):
    return verification_samples(Packer(plan.model, DEFAULT_ACCESS), plan.model, None, DEFAULT_ACCESS).windows


def simulate(plan, folder):
    """The report's verification tokens, and weightsmith's logits on them for the source and for the folder."""
    model = plan.model
    tokens = torch.tensor(report_tokens(plan))
    verifier = Verifier.of_folder(model, SourceWeights(model), plan.layout, Path(folder), torch.device("cpu"))
    return tokens, *(torch.cat(parts) for parts in zip(*verifier.logits(tokens, ignore), strict=True))


def check(loader, folder, plan, *, simulated=None, capability=None):
    """Load `folder` with its report's command. `simulated` is `simulate`'s result, if the files have changed since."""
    architecture = plan.model.architecture
    if architecture.output != "logits" or plan.model.family.name in WITHOUT_LOGITS:
        return check_weights(loader, folder, plan)
    tokens, source, simulation = simulated or simulate(plan, folder)
    with tempfile.NamedTemporaryFile() as file:
        outcome = _loaded(loader, folder, plan, capability or capability_for(plan), tokens.tolist(), file.name)
        if "error" in outcome.answer or plan.recipe.pp > 1:
            return outcome
        loaded = torch.cat(torch.load(file.name))[:, : source.shape[1]]
    source, simulation, loaded = (
        t.unflatten(0, tokens.shape)[:, :-1].flatten(0, 1) for t in (source, simulation, loaded)
    )
    outcome.kl, outcome.kl_from_simulation = mean_kl(source, loaded), mean_kl(simulation, loaded)
    outcome.faults += _figure_faults(outcome, plan)
    return outcome


def check_weights(loader, folder, plan):
    """For a model that does not run on a CPU, or gives no logits: each loaded row must be as long as a written one."""
    layout, reader = plan.layout, CheckpointReader(Path(folder), plan.layout)
    blocks = ((block, reader.read(block, ON_HOST)) for block in layout.blocks if block.schemes)
    written = torch.cat([tensors[key]["weight"].norm(dim=1) for block, tensors in blocks for key in block.schemes])
    with tempfile.NamedTemporaryFile() as file:
        outcome = _loaded(loader, folder, plan, capability_for(plan), None, file.name)
        if "error" not in outcome.answer:
            loaded = torch.load(file.name).sort().values
            if loaded.shape != written.shape or not torch.allclose(loaded, written.sort().values, rtol=1e-4):
                outcome.faults.append("The loaded weights are not the written ones.")
    return outcome


def _loaded(loader, folder, plan, capability, tokens, results):
    report = Report.load(Path(folder))
    command = [str(folder) if word == "." else word for word in shlex.split(report.command)]
    answer = loader.load(command, capability, tokens, results)
    faults = [f"It did not load: {answer['error']}"] if "error" in answer else _loading_faults(answer, folder, plan)
    return Outcome(answer, list(faults), report.quality and report.quality.kl)


def _loading_faults(answer, folder, plan):
    recipe = plan.recipe
    # A runtime builds no more of a vision tower than it uses. What it does build has to be filled all the same.
    others = (t.name for block in plan.layout.blocks if block.block.kind == "passthrough" for t in block.tensors())
    is_speculating = answer.get("speculates", False)
    passthrough = {n for n in others if not (is_speculating and n.startswith(plan.model.architecture.mtp_paths))}
    if plan.model.architecture.has_latent_cache:  # its scales are 1, which is also what a runtime takes without them
        passthrough |= {name for name in stored_names(folder) if name.endswith((".k_scale", ".v_scale"))}
    if unconsumed := sorted({*answer["unconsumed"], *stored_names(folder) - set(answer["tensors"])} - passthrough):
        yield f"{len(unconsumed)} tensors reached no parameter: {unconsumed[:6]}"
    if answer["unfilled"]:
        yield f"{len(answer['unfilled'])} parameters kept their initial values: {answer['unfilled'][:6]}"
    asked = {"tp": recipe.tp, "pp": recipe.pp, "fp8_cache": recipe.kv_cache == "fp8"}
    yield from (f"{key} is {answer[key]}, not {value}." for key, value in asked.items() if answer[key] != value)


def _figure_faults(outcome, plan):
    blocks = plan.layout.blocks
    inputs = [scheme.inputs for block in blocks for scheme in block.schemes.values() if scheme.inputs]
    kind = "activations too" if inputs or any(block.cache for block in blocks) else "weights only"
    if plan.recipe.tp > 1 and any(not (numbers.per_tensor or numbers.group) for numbers in inputs):
        kind = "by token, on several GPUs"
    if outcome.reported_kl is None:
        yield "The report has no KL. Run `weightsmith verify` on the folder first."
        return
    factor = EXPERTS_FACTOR if plan.model.architecture.experts else 1
    room = factor * TOLERANCE[kind] * outcome.reported_kl + FLOAT32_NOISE
    if not abs(outcome.kl - outcome.reported_kl) <= room:
        yield "The loaded model's KL is not the report's."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--source", help="the model that it was made from, if that is a local folder")
    options = parser.parse_args()
    plan = replanned(options.folder, options.source and {"model": options.source})
    if not (plan.runtime and is_built(plan.runtime)):
        sys.exit(f"There is no loader for {plan.runtime}. Convert with --runtime vllm or --runtime sglang.")
    with Loader(plan.runtime) as loader:
        outcome = check(loader, options.folder.resolve(), plan)
    print(f"{RUNTIMES[plan.runtime].title} {loader.version}: {'FAILED' if outcome.faults else 'passed'}\n{outcome}")
    sys.exit(bool(outcome.faults))


if __name__ == "__main__":
    main()
