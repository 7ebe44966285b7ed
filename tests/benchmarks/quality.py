"""The KL of each format from the written files, beside ModelOpt, llm-compressor and auto-round on the same tokens.

Every conversion and score is kept in the work folder, so the same command goes on where it stopped.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import fmean

import texts
from peers import CASES, NEEDS_NO_TEXT
from picture import draw
from processes import measure
from scoring import Scorer

MODELS = {
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", 64),
    "SmolLM2-360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", 64),
    "GPT-2": ("openai-community/gpt2", 128),
    "Granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", 128),
}
OURS, OUR_GPTQ = "weightsmith", "weightsmith-gptq"
PEERS = ("modelopt", "llm-compressor", "llm-compressor-awq", "auto-round", "auto-round-batch-2")
TARGETS = {"int4_awq": 0.7, "nvfp4": 0.8, "nvfp4_wo": 0.8, "mxfp4": 0.8}  # shares of the best peer's KL; otherwise 1
HEADER = "Format | Tool | Seeds | CPU s | Peak MiB | KL, prose | KL, code | Share of the best peer's | Target"


@dataclass(frozen=True)
class Run:
    model: str
    case: str
    tool: str
    seed: int
    options: argparse.Namespace

    @property
    def format(self):
        return self.case.partition("+")[0]

    @property
    def applies(self):
        case, is_int4 = CASES[self.case], self.format == "int4_awq"
        if self.seed and self.format in NEEDS_NO_TEXT:
            return False
        return {
            # It leaves Granite's stacked experts in floats, and its INT8 belongs in the row with static scales.
            "modelopt": case.modelopt and self.model != "Granite" and self.case != "int8_sq",
            "llm-compressor": case.llm_compressor and self.model != "GPT-2",  # whose Conv1D it leaves in floats
            "llm-compressor-awq": is_int4 and self.model.startswith("SmolLM2"),
            "auto-round": (self.model, self.case) == ("SmolLM2-135M", "int4_awq"),  # its defaults take an hour there
            "auto-round-batch-2": case.auto_round,
            OUR_GPTQ: self.format in TARGETS,
        }.get(self.tool, True)

    @property
    def folder(self):
        return self.options.work / f"{self.model}-{self.case}-{self.tool}-{self.seed}"

    @property
    def is_done(self):
        return self.folder.with_name(f"{self.folder.name}.json").exists()

    def tokens_file(self):
        path = self.options.work / f"{self.model}-{self.seed}.jsonl"
        if not path.exists():
            windows = texts.calibration_tokens(MODELS[self.model][0], self.seed, self.options.wikitext)
            path.write_text("".join(json.dumps({"input_ids": window}) + "\n" for window in windows))
        return path

    def command(self):
        (model_id, group_size), tokens = MODELS[self.model], self.tokens_file()
        if self.tool in PEERS:
            own = self.options.environments / self.tool.removesuffix("-awq").removesuffix("-batch-2") / "bin/python"
            python, script = sys.executable if self.tool == "modelopt" else own, Path(__file__).with_name("peers.py")
            return [python, script, self.tool, model_id, self.case, group_size, tokens, self.folder]
        # transformers unpacks no Conv1D, and ModelOpt's layout is the one with static INT8 scales.
        target = "modelopt" if self.model == "GPT-2" or self.case.endswith("static") else "compressed-tensors"
        return [
            *(Path(sys.executable).with_name(OURS), "convert", model_id, "-o", self.folder, "--no-verify"),
            *("--format", self.format, "--group-size", group_size, "--target", target),
            *("--calib", tokens, "--calib-samples", 16, "--calib-length", 256),
            *(["--zero-point"] if self.case.endswith("zero-point") else []),
            *(["--gpu", "H100"] if self.case.endswith("weight-only") else []),
            *(["--method", "gptq"] if self.tool == OUR_GPTQ else []),
        ]

    def scores(self):
        record = self.folder / f"scores-{self.case}.json"
        if not record.exists():
            judge, group_size = scorer(self.model, self.options.wikitext), MODELS[self.model][1]
            rounds = not self.case.endswith("weight-only")
            model = judge.load(
                self.folder, self.format, group_size, fuses=self.case == "fp8", rounds_activations=rounds
            )
            record.write_text(json.dumps(judge.score(model)))
        return json.loads(record.read_text())


@lru_cache(maxsize=1)
def scorer(model, wikitext):
    model_id = MODELS[model][0]
    return Scorer(model_id, texts.scored_tokens(model_id, wikitext))


def result(runs):
    """One tool's figures, as the mean over its seeds."""
    costs, scores = [measure(run.command(), run.folder) for run in runs], [run.scores() for run in runs]
    figures = {key: fmean(cost[key] for cost in costs) for key in ("cpu_seconds", "peak_mib")}
    return figures | {"seeds": len(runs), "kl": [fmean(score[text]["kl"] for score in scores) for text in scores[0]]}


def table_rows(case, results):
    peers = [found["kl"] for tool, found in results.items() if tool in PEERS]
    best, target = [min(values) for values in zip(*peers, strict=True)], TARGETS.get(case.partition("+")[0], 1)
    for tool, found in results.items():
        shares = [ours / theirs for ours, theirs in zip(found["kl"], best, strict=False)] if tool not in PEERS else []
        verdict = (
            f"{target}: {'met' if round(max(shares), 2) <= target else 'missed'}" if shares and tool == OURS else ""
        )
        cells = (
            *(f"`{case}`", tool, str(found["seeds"]), f"{found['cpu_seconds']:.0f}", f"{found['peak_mib']:.0f}"),
            *(f"{kl:.4f}" for kl in found["kl"]),
            *(", ".join(f"{share:.2f}" for share in shares), verdict),
        )
        yield f"| {' | '.join(cells)} |"


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (("models", MODELS), ("formats", CASES), ("tools", (*PEERS, OUR_GPTQ, OURS))):
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--seeds", type=int, default=1, help="how many sets of calibration windows")
    parser.add_argument("--wikitext", help="a folder with *valid*.txt and *test*.txt, instead of the Hub's dataset")
    parser.add_argument("--environments", type=Path, default=Path(".bench"), help="the folder of the peers' Pythons")
    parser.add_argument("--work", type=Path, default=Path(".bench"))
    parser.add_argument("--convert-only", action="store_true", help="leave the scoring to a later run")
    parser.add_argument("--finished", action="store_true", help="convert nothing, and show the runs that are there")
    parser.add_argument("--picture", type=Path, help="also draw the first model's 4-bit rows into this SVG file")
    return parser.parse_args()


def main():
    options, drawn = arguments(), {}
    options.work.mkdir(exist_ok=True)
    for model in options.models:
        print(f"\n### {model}\n\n| {HEADER} |\n|{'---|' * (HEADER.count('|') + 1)}", flush=True)
        for case in options.formats if model == "SmolLM2-135M" else {"int4_awq"} & set(options.formats):
            results = {}
            for tool in options.tools:
                runs = [Run(model, case, tool, seed, options) for seed in range(options.seeds)]
                runs = [run for run in runs if run.applies and (run.is_done or not options.finished)]
                for run in runs:
                    measure(run.command(), run.folder)
                if runs and not options.convert_only:
                    results[tool] = result(runs)
            print(*table_rows(case, results), sep="\n", end="\n" if results else "", flush=True)
            if model == options.models[0] and case.partition("+")[0] in TARGETS and results:
                drawn[case] = results
    if options.picture:
        options.picture.write_text(draw(options.models[0], drawn))


if __name__ == "__main__":
    main()
