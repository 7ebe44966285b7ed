"""Turns the core's plans and reports into (label, text) rows for the command line and the wizard."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from rich.table import Table

import weightsmith
from weightsmith import frontend
from weightsmith.wording import duration, size

from .drawing import plain, roughly, short_path, table_rows

Rows = list[tuple[str, str]]
_FEW_QUESTIONS = 100


def as_table(rows: Rows) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(plain(label), plain(value))
    return table


def model_rows(model: weightsmith.Inspection) -> Rows:
    count = model.parameters
    download = f"{size(model.download_bytes)} to download" if model.download_bytes else "on this machine"
    return [
        ("Model", model.model + (f" at {model.revision[:8]}" if model.revision else "")),
        ("Family", model.title + (", traced from its class in transformers" if model.general else "")),
        ("Parameters", f"{count / 1e9:.2f} billion" if count >= 1e9 else f"{count / 1e6:.1f} million"),
        ("Layers", f"{model.layers}, hidden size {model.hidden_size}, intermediate size {model.intermediate_size}"),
        *([("Experts", f"{model.experts} in a layer")] if model.experts else []),
        ("Attention", f"{model.heads} heads of size {model.head_size}, {model.kv_heads} KV heads"),
        ("Vocabulary", f"{model.vocabulary:,} tokens" + (", head tied to the embedding" if model.tied else "")),
        ("Context", f"{model.positions:,} tokens"),
        ("Weights", f"{size(model.weight_bytes)} in {model.dtype}, {download if model.has_weights else 'not here'}"),
    ]


def size_change(plan: weightsmith.Plan) -> str:
    about = "about " if plan.is_estimate else ""
    return f"{size(plan.model.size)} -> {about}{size(plan.weight_bytes)}"


def plan_rows(plan: weightsmith.Plan) -> Rows:

    recipe, settings, native = plan.recipe, plan.recipe.calibration, plan.model.family.native
    details = (
        ("groups of", recipe.group_size),
        ("head in", recipe.lm_head),
        ("KV cache in", recipe.kv_cache),
        ("other weights in", recipe.dtype),
    )
    extras = [f"{label} {value}" for label, value in details if value]
    runtime = frontend.RUNTIMES[plan.runtime].title if plan.runtime else "none known"
    rows = [
        ("Model", recipe.model),
        ("Runtime", f"{runtime}, TP {recipe.tp} x PP {recipe.pp}"),
        ("Target", f"{recipe.target}, as {native.title}" if recipe.native and native else str(recipe.target)),
        ("Format", ", ".join([recipe.format, *extras])),
    ]
    if plan.data:
        method = f", method {recipe.method}" if recipe.method else ""
        rows.append(("Calibration", f"{settings.data}, {settings.samples} x {settings.length} tokens{method}"))
    if plan.layout:
        rows.append(("Weights", size_change(plan)))
        rows.append(("Quantized", f"{plan.quantized_share:.1%} of the weights"))
    if plan.loads_in:
        rows.append(("Loads in", plan.loads_in))
    if plan.model.download_size:
        rows.append(("Download", size(plan.model.download_size)))
    return rows


def labelled(label: str, values: list[str]) -> Rows:
    """Return a row for each value, with the label on the first only."""
    return [("" if index else label, value) for index, value in enumerate(values)]


def serving_rows(adviser: frontend.Adviser, owned: int | None) -> Rows:
    """Describe serving: the memory of each layout, and the advice. `owned` counts such GPUs in this machine."""

    recipe, chosen = adviser.recipe, adviser.offer()
    layout, format = adviser.recommended_layout(recipe.format, owned), adviser.recommended_format()
    most = max(frontend.GPUS_IN_A_MACHINE, chosen.gpus, layout.offer.gpus if layout else 0)
    table = [["", "GPUs", "Layout", "Weights", "KV cache", "Reserve", "Per GPU", ""]]
    for offer in adviser.layouts(recipe.format, owned):
        if not offer.problems and offer.gpus <= most:
            stage, mark = offer.footprint.fullest, ">" if offer is chosen else ""
            sizes = map(size, (stage.weights, stage.cache, stage.reserve, stage.total))
            table.append([mark, str(offer.gpus), offer.layout, *sizes, offer.footprint.verdict or ""])
    where = f"on {recipe.gpu}" if recipe.gpu else "on a GPU that --gpu can name"
    if recipe.gpu and owned:
        where += ", as in this machine"
    advice = [f"Format: {format.reason}"] if format else []
    advice += [f"Layout: {layout.reason}"] if layout else []
    return [
        *labelled("Serving", [f"{adviser.load}, {where} (estimates)", chosen.memory]),
        *labelled("Layouts", [row.plain.rstrip() for row in table_rows(table, right=(1, 3, 4, 5, 6))]),
        *labelled("Advice", advice),
    ]


def check_text(check: frontend.Check) -> str:
    place = f"in {short_path(check.folder)}" if check.folder else check.remark
    return f"needs {size(check.needed)}, and {size(check.available)} is free {place}".rstrip()


def machine_rows(readiness: frontend.Readiness) -> Rows:
    checks = [f"{check.name}: {check.verdict}, {check_text(check)}" for check in readiness.checks]
    return labelled("Converting", [f"{roughly(readiness.seconds)} on {readiness.device} (an estimate)", *checks])


def quality_rows(quality: weightsmith.Quality) -> Rows:
    text = "built-in text" if quality.text == "builtin" else quality.text
    rows = [
        ("KL", f"{quality.kl_text} per token (0 is identical), on {quality.tokens:,} tokens of {text}"),
        quality.headline,
        ("Top-1", f"{quality.top1:.1%} of next-token guesses agree with the source"),
    ]
    if quality.kl_without_cache is not None:
        rows.insert(1, ("", f"{quality.kl_without_cache:.4f} with the KV cache left in floats"))
    if quality.draft_top1 is not None:
        rows.append(("Draft", f"{quality.draft_top1:.1%} of its guesses agree with the float draft's"))
    return rows


def verdict_rows(quality: weightsmith.Quality, format: str) -> Rows:
    """Say what the loss means, how it compares with the format's usual one, and what to try if it is high."""
    return labelled("Quality", [sentence for sentence in weightsmith.Verdict.of(quality, format) if sentence])


def task_lines(tasks: Mapping[str, weightsmith.TaskScore]) -> list[str]:
    """Return a table of every metric of these tasks, and a legend."""
    table = [["Task", "Metric", "Questions", "Source", "Result", "Recovery"]]
    for name, task in tasks.items():
        for metric, one in task.metrics.items():
            table.append(
                [name, metric, str(task.questions), f"{one.source:.4f}", f"{one.result:.4f}", one.recovery_text]
            )
    legend = "Recovery is the result's score in percent of the source's, ± its standard error."
    advice = "A gap from 100% within twice that error may be chance."
    if min(task.questions for task in tasks.values()) < _FEW_QUESTIONS:
        advice += f" Under {_FEW_QUESTIONS} questions, the error itself is rough."
    return [*(row.plain.rstrip() for row in table_rows(table, right=(2, 3, 4))), "", legend, advice]


def mix_of(layer_formats: Mapping[str, str]) -> str:
    return ", ".join(f"{count} linears in {name}" for name, count in Counter(layer_formats.values()).most_common())


def peak_memory(report: weightsmith.Report) -> str:
    on_gpu = f", {size(report.peak_gpu_bytes)} GPU" if report.peak_gpu_bytes else ""
    return f"{size(report.peak_ram_bytes)} RAM{on_gpu}"


def report_rows(report: weightsmith.Report) -> Rows:
    quality = report.quality
    return [
        ("Output", report.output),
        ("Format", f"{report.format} in the {report.target} layout, TP {report.tp} x PP {report.pp}"),
        *([("Mix", mix_of(report.layer_formats))] if report.layer_formats else []),
        ("Weights", f"{size(report.source_bytes)} -> {size(report.weight_bytes)}"),
        ("Quantized", f"{report.quantized_share:.1%} of the weights"),
        *(verdict_rows(quality, report.format) if quality else [("Quality", "not verified")]),
        *(quality_rows(quality) if quality else ()),
        *labelled(
            "Tasks", [f"{name}: {task.recovery_text} of the source's score" for name, task in report.tasks.items()]
        ),
        ("Time", f"{duration(report.seconds)} on {report.device}"),
        ("Peak memory", peak_memory(report)),
        *([("Loads in", report.loads_in)] if report.loads_in else []),
        *(("Warning", text) for text in report.warnings),
    ]


def next_step(report: weightsmith.Report) -> str:
    return "Build the engine with:" if report.runtime == "trtllm-engine" else "Serve it with:"
