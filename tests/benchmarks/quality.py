"""Size, time and quality of every format, beside ModelOpt's presets and auto-round on the same tokens.

Every conversion and score is kept in the work folder, so the same command goes on where it stopped.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path

import texts
from peers import NEEDS_NO_TEXT, PRESETS
from processes import measure
from scoring import Scorer

import weightsmith

MODELS = {"SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 64), "GPT-2": ("openai-community/gpt2", 128)}
AS_SERVED = "ModelOpt, as served"  # the same files, after the runtime has fused their linears
TOOLS = ("ModelOpt", AS_SERVED, "weightsmith", "auto-round")
CALIBRATIONS = ("none", "builtin", "wikitext")
HEADER = (
    "Format | Calibration | Tool | MiB | CPU s | Peak MiB | KL, prose | KL, code | Share of ModelOpt's | "
    "Perplexity | Top-1 %"
)


@dataclass(frozen=True)
class Run:
    model: str
    format: str
    calibration: str
    tool: str
    options: argparse.Namespace

    @property
    def applies(self):
        if self.tool == "auto-round":
            return bool(self.options.auto_round) and (self.format, self.calibration) == ("int4_awq", "wikitext")
        if self.tool == AS_SERVED and (self.format, self.model) != ("fp8", "SmolLM2"):
            return False
        return (self.calibration == "none") == (self.format in NEEDS_NO_TEXT)

    @property
    def maker(self):
        return self.tool.partition(",")[0]

    @property
    def folder(self):
        return self.options.work / f"{self.model}-{self.format}-{self.calibration}-{self.maker}"

    def tokens_file(self):
        name = "builtin" if self.calibration == "none" else self.calibration
        path = self.options.work / f"{self.model}-{name}.jsonl"
        if not path.exists():
            windows = texts.calibration_tokens(MODELS[self.model][0], name, self.options.wikitext)
            path.write_text("".join(json.dumps({"input_ids": window}) + "\n" for window in windows))
        return path

    def command(self):
        (model_id, group_size), tokens = MODELS[self.model], self.tokens_file()
        if self.tool != "weightsmith":
            python = self.options.auto_round if self.tool == "auto-round" else sys.executable
            script = Path(__file__).with_name("peers.py")
            return [python, script, self.maker.lower(), model_id, self.format, group_size, tokens, self.folder]
        windows = [json.loads(line)["input_ids"] for line in tokens.read_text().splitlines()]
        return [
            *(Path(sys.executable).with_name("weightsmith"), "convert", model_id, "-o", self.folder, "--no-verify"),
            *("--target", "modelopt", "--format", self.format, "--group-size", group_size, "--calib", tokens),
            *("--calib-samples", len(windows), "--calib-length", len(windows[0])),
            *("--dtype", "float32"),  # as the peers' files have it
        ]

    @property
    def mebibytes(self):
        """With the unquantized tensors in 16 bits, as users get them."""
        model_id, group_size = MODELS[self.model]
        recipe = weightsmith.Recipe(model=model_id, target="modelopt", format=self.format, group_size=group_size)
        return weightsmith.plan(recipe).weight_bytes / 2**20

    def scores(self):
        fuses = self.tool == AS_SERVED
        record = self.folder / ("served-scores.json" if fuses else "scores.json")
        if not record.exists():
            judge = scorer(self.model, self.options.wikitext)
            model = judge.load(self.folder, self.format, MODELS[self.model][1], fuses=fuses)
            record.write_text(json.dumps(judge.score(model)))
        return json.loads(record.read_text())


@lru_cache(maxsize=1)
def scorer(model, wikitext):
    model_id = MODELS[model][0]
    return Scorer(model_id, texts.scored_tokens(model_id, wikitext))


def table_row(run, cost, scores, modelopt):
    shares = [f"{scores[text]['kl'] / modelopt[text]['kl']:.2f}" for text in scores] if modelopt else []
    cells = (
        *(f"`{run.format}`", run.calibration, run.tool, f"{run.mebibytes:.0f}" if run.tool == "weightsmith" else ""),
        *(f"{cost['cpu_seconds']:.0f}", f"{cost['peak_mib']:.0f}"),
        *(f"{score['kl']:.4f}" for score in scores.values()),
        *(", ".join(shares), f"{scores['prose']['perplexity']:.2f}", f"{100 * scores['prose']['top1']:.1f}"),
    )
    return f"| {' | '.join(cells)} |"


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (("models", MODELS), ("formats", PRESETS), ("calibrations", CALIBRATIONS), ("tools", TOOLS)):
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--wikitext", help="a folder with *valid*.txt and *test*.txt, instead of the Hub's dataset")
    parser.add_argument("--auto-round", metavar="PYTHON", help="a Python that has auto-round; without it, no such rows")
    parser.add_argument("--work", type=Path, default=Path(".bench"))
    parser.add_argument("--convert-only", action="store_true", help="leave the scoring to a later run")
    return parser.parse_args()


def main():
    options = arguments()
    options.work.mkdir(exist_ok=True)
    for model in options.models:
        print(f"\n### {model}\n\n| {HEADER} |\n|{'---|' * (HEADER.count('|') + 1)}", flush=True)
        for format_name, calibration in product(options.formats, options.calibrations):
            runs = [Run(model, format_name, calibration, tool, options) for tool in TOOLS if tool in options.tools]
            modelopt = None
            for run in (run for run in runs if run.applies):
                cost = measure(run.command(), run.folder)
                if not options.convert_only:
                    print(table_row(run, cost, run.scores(), modelopt), flush=True)
                    modelopt = run.scores() if run.tool == "ModelOpt" else modelopt


if __name__ == "__main__":
    main()
