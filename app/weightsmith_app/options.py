"""The options that the commands share, which the wizard lists too. The recipe's schema checks their values."""

from collections.abc import Callable
from typing import Any

import click

from weightsmith import HubAccess, Recipe, Refused
from weightsmith.frontend import choices_of

Command = Callable[..., Any]
_CALIBRATION = "calibration_"


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _choice(flag: str, meaning: str) -> Callable[[Command], Command]:
    names = choices_of(flag.removeprefix("--").replace("-", "_"))
    return click.option(flag, metavar="NAME", help=f"{meaning}: {', '.join(names)}.")


def _calibration(flag: str, key: str, metavar: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(flag, _CALIBRATION + key, metavar=metavar, help=meaning)


def _switch(flag: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(flag, is_flag=True, help=meaning)


reporting = _together(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout."),
    click.option("--traceback", is_flag=True, expose_value=False, help="Show the traceback of an error."),
)
token = click.option(
    "--token", metavar="TOKEN", help="A Hub token. HF_TOKEN or 'hf auth login' keep it out of your history."
)
hub = _together(
    token,
    click.option("--cache-dir", metavar="DIR", help="Where downloads are kept."),
    _switch("--offline", "Use only what is already downloaded."),
    _switch("--trust-remote-code", "Run the tokenizer's own Python code. A model's code is never run."),
)
revision = click.option("--revision", metavar="REV", help="A branch, tag or commit of a Hub model.")
variant = _choice("--variant", "Which GLM or Baichuan it is, if not the one detected")
device = click.option("--device", metavar="NAME", help="cpu, cuda:0, or cuda:0,cuda:1. Default: the freest GPU.")
scoring_text = click.option("--text", metavar="FILE", help="Score on the start of this text, not the built-in one.")
source = _together(
    click.option(
        "--source", metavar="MODEL", help="The model that it was made from. Needed for another tool's checkpoint."
    ),
    revision,
    variant,
    click.option("--tokenizer", metavar="MODEL", help="The source's tokenizer, if it has none of its own."),
)
limit_on_loss = _together(
    click.option("--verify-tokens", metavar="N", help="How many tokens to compare the result with the source on."),
    click.option("--max-kl", metavar="X", help="Fail with exit code 1 if the KL from the source is higher."),
)
destination = _together(
    click.option("-o", "--output", metavar="DIR", help="The output folder. Default: a new one under this folder."),
    _switch("--overwrite", "Replace an earlier output once the new one is complete, or discard unfinished work."),
)
moved_inputs = _together(
    *(
        click.option(f"--{name}", metavar="PATH", help=f"Where the recipe's {what} is on this machine.")
        for name, what in {
            "model": "model",
            "calib": "calibration data",
            "tokenizer": "tokenizer",
            "base-model": "base model",
            "medusa": "Medusa checkpoint",
            "scales": "file of scales",
        }.items()
    )
)
detach = _switch("--detach", "Start the job in the background, and print its id.")
recipe = _together(
    _choice("--format", "How weights are stored (default fp8)"),
    click.option("--max-size", metavar="SIZE", help="The most that the weight files may take, such as 20GiB."),
    _choice("--runtime", "What will serve it"),
    _choice("--target", "The file layout, if not the runtime's own"),
    click.option("--gpu", metavar="NAME", help="The GPU that will serve it, such as H100 or sm89."),
    click.option("--tp", metavar="N", help="Tensor parallel: split each layer over N GPUs."),
    click.option("--pp", metavar="N", help="Pipeline parallel: deal the layers out to N stages."),
    click.option("--ep", metavar="N", help="Expert parallel: deal the experts out to N of the TP GPUs."),
    _switch("--native", "Write a remote-code model under the architecture of transformers that computes the same."),
    click.option("--context-length", metavar="N", help="Tokens in a request, for the estimate of serving memory."),
    click.option("--concurrency", metavar="N", help="Requests served at once, for that estimate."),
    _choice("--dtype", "The type of what is not quantized"),
    click.option("--group-size", metavar="N", help="Weights for each INT4 scale. Default: the largest that fits."),
    _switch("--zero-point", "Give integer weights zero points, which lose less than symmetric scales alone."),
    click.option(
        "--layer-format", metavar="PATTERN=FORMAT", multiple=True, help="Give these linears another format. Repeatable."
    ),
    _choice("--method", "How to calibrate, where gptq is GPTQ with AWQ-style scaling"),
    click.option("--alpha", metavar="X", help="SmoothQuant's strength, from 0 to 1. Default: searched."),
    _choice("--smoothquant-form", "What int8_sq's scales cover"),
    _choice("--kv-cache", "Quantize the KV cache too"),
    _choice("--lm-head", "Quantize the output head too"),
    click.option("--exclude", metavar="PATTERN", multiple=True, help="Leave these linears unquantized. Repeatable."),
    click.option("--scales", metavar="FILE", help="Precomputed FP8 input and KV scales, in place of calibration."),
    click.option("--min-input-scale", metavar="X", help="A floor under static input scales. Squared ReLU gets 0.01."),
    click.option(
        "--base-model", metavar="MODEL", help="The model that a LoRA adapter or an EAGLE-3 draft was trained for."
    ),
    click.option("--base-revision", metavar="REV", help="A branch, tag or commit of that model."),
    click.option("--medusa", metavar="MODEL", help="Merge these Medusa heads into the rank files."),
    click.option("--medusa-revision", metavar="REV", help="A branch, tag or commit of those heads."),
    click.option("--medusa-heads", metavar="N", help="Take only the first N heads, or none. Default: all."),
    _switch("--quantize-medusa", "Quantize the Medusa heads too."),
    click.option("--draft-length", metavar="N", help="The most tokens that Medusa proposes in a step. Default: 63."),
    _switch("--parallel-embedding", "Rank files: split the embedding tables too."),
    click.option("--embedding-sharding-dim", metavar="0|1", help="Rank files: split them by rows (0) or columns (1)."),
    _switch("--share-embedding", "Rank files: store a tied head only as the embedding."),
    _switch("--int8-embedding", "Rank files: with int8_wo, quantize the embedding too."),
    click.option("--logits-dtype", metavar="NAME", help="Rank files: float32 (default) or float16."),
    _choice("--weight-order", "Rank files: the byte order of int8_wo and int4_wo"),
    _calibration("--calib", "data", "DATA", "builtin (default), a file, a folder or a Hub dataset."),
    _calibration("--calib-config", "config", "NAME", "The dataset's configuration."),
    _calibration("--calib-split", "split", "NAME", "The dataset's split. Default: train."),
    _calibration("--calib-column", "column", "NAME", "The column that holds the text."),
    _calibration("--calib-revision", "revision", "REV", "A branch, tag or commit of a Hub dataset."),
    _calibration("--calib-samples", "samples", "N", "How many samples. Default: 32."),
    _calibration("--calib-length", "length", "N", "Tokens in each sample. Default: 512."),
    _calibration("--calib-batch-size", "batch_size", "N", "Samples that run at once."),
    _calibration("--seed", "seed", "N", "Picks the samples. Default: 0."),
    revision,
    variant,
    click.option("--tokenizer", metavar="MODEL", help="Another tokenizer: a folder, Hub id or SentencePiece file."),
    _switch("--dequantize", "Start from a checkpoint that is already quantized, by turning it back into floats."),
    device,
    click.option("--max-memory", metavar="SIZE", help="The most of the device's memory to use, such as 20GiB."),
    _switch("--discard-shards", "Keep only the downloaded files that are in use, for a model larger than the disk."),
    _switch("--no-verify", "Skip comparing the result with the source."),
    limit_on_loss,
    click.option("--save-recipe", metavar="FILE", help="Also save these choices as a recipe."),
)


def take_access(options: dict[str, Any]) -> HubAccess:
    """Remove the Hub options from the parsed options, and return them."""
    return HubAccess(*map(options.pop, ("token", "cache_dir", "offline", "trust_remote_code")))


def take_source(options: dict[str, Any]) -> Recipe | None:
    """Remove the options that name a checkpoint's source from the parsed options, and return them as a recipe."""
    model, details = options.pop("source"), {key: options.pop(key) for key in ("revision", "variant", "tokenizer")}
    if any(details.values()) and not model:
        raise Refused("--revision, --variant and --tokenizer describe the source.", "Add --source.")
    return Recipe.of({"model": model} | details) if model else None


def recipe_from(options: dict[str, Any]) -> Recipe:
    """Build a recipe from the parsed options."""
    given = {key: value for key, value in options.items() if value is not None}
    calibration = {
        key.removeprefix(_CALIBRATION): given.pop(key) for key in list(given) if key.startswith(_CALIBRATION)
    }
    verify = not given.pop("no_verify")
    return Recipe.of(given | {"calibration": calibration, "verify": verify})
