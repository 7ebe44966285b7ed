"""The core's results as labelled lines of plain text, for the command line and the wizard alike."""

from rich.table import Table
from rich.text import Text

from weightsmith import Inspection, Plan, Quality, Report
from weightsmith.planning.runtimes import RUNTIMES
from weightsmith.wording import duration, size

Rows = list[tuple[str, str]]


def as_table(rows: Rows) -> Table:
    """`Text` keeps paths and Hub names from being read as markup."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(Text(label), Text(value))
    return table


def model_rows(model: Inspection) -> Rows:
    count = model.parameters
    download = f"{size(model.download_bytes)} to download" if model.download_bytes else "on this machine"
    return [
        ("Model", model.model + (f" at {model.revision[:8]}" if model.revision else "")),
        ("Family", model.title + (", by the general path" if model.general else "")),
        ("Parameters", f"{count / 1e9:.2f} billion" if count >= 1e9 else f"{count / 1e6:.1f} million"),
        ("Layers", f"{model.layers}, hidden size {model.hidden_size}, intermediate size {model.intermediate_size}"),
        *([("Experts", f"{model.experts} in a layer")] if model.experts else []),
        ("Attention", f"{model.heads} heads of size {model.head_size}, {model.kv_heads} KV heads"),
        ("Vocabulary", f"{model.vocabulary:,} tokens" + (", head tied to the embedding" if model.tied else "")),
        ("Context", f"{model.positions:,} tokens"),
        ("Weights", f"{size(model.weight_bytes)} in {model.dtype}, {download if model.has_weights else 'not here'}"),
    ]


def plan_rows(plan: Plan) -> Rows:
    recipe, settings, native = plan.recipe, plan.recipe.calibration, plan.model.family.native
    details = (
        ("groups of", recipe.group_size),
        ("head in", recipe.lm_head),
        ("KV cache in", recipe.kv_cache),
        ("other weights in", recipe.dtype),
    )
    extras = [f"{label} {value}" for label, value in details if value]
    rows = [
        ("Model", recipe.model),
        (
            "Runtime",
            f"{RUNTIMES[plan.runtime].title if plan.runtime else 'none known'}, TP {recipe.tp} x PP {recipe.pp}",
        ),
        ("Target", f"{recipe.target}, as {native.title}" if recipe.native and native else str(recipe.target)),
        ("Format", ", ".join([recipe.format, *extras])),
    ]
    if plan.data:
        method = f", method {recipe.method}" if recipe.method else ""
        rows.append(("Calibration", f"{settings.data}, {settings.samples} x {settings.length} tokens{method}"))
    if plan.layout:
        rows.append(("Weights", f"{size(plan.model.size)} -> {size(plan.weight_bytes)}"))
    if plan.model.download_size:
        rows.append(("Download", size(plan.model.download_size)))
    return rows


def _quality_rows(quality: Quality | None) -> Rows:
    if quality is None:
        return [("Quality", "not verified")]
    return [
        ("KL", f"{quality.kl:.4f} per token (0 is identical), on {quality.tokens:,} tokens of {quality.text}"),
        ("Perplexity", f"{quality.source_perplexity:.2f} -> {quality.perplexity:.2f}"),
        ("Top-1", f"{quality.top1:.1%} of next-token guesses agree with the source"),
    ]


def report_rows(report: Report) -> Rows:
    on_gpu = f", {size(report.peak_gpu_bytes)} on the GPU" if report.peak_gpu_bytes else ""
    return [
        ("Output", report.output),
        ("Format", f"{report.format} as {report.target}, TP {report.tp} x PP {report.pp}"),
        ("Weights", f"{size(report.source_bytes)} -> {size(report.weight_bytes)}"),
        *_quality_rows(report.quality),
        ("Time", f"{duration(report.seconds)} on {report.device}"),
        ("Peak memory", f"{size(report.peak_ram_bytes)} of RAM{on_gpu}"),
    ]


def next_step(report: Report) -> str:
    return "Build the engine with:" if report.runtime == "trtllm-engine" else "Serve it with:"
