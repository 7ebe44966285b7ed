"""What each step of the Fisher method is worth: SmolLM2-135M is converted without it, and scored on the tuning text.

The tuning text is the half of WikiText's validation split that calibration leaves alone, and four modules of Python
that the quality benchmark does not score.
"""

import argparse
import json
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import texts
from scoring import Scorer

import weightsmith
from weightsmith.algorithms import clipping
from weightsmith.compute.snapshots import Snapshots
from weightsmith.pipeline.gradients import Gradients

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TUNING_MODULES = ("difflib", "inspect", "pydoc", "zipfile")


def with_both_signs(*given, usual=clipping._candidates):
    """Also the scales that would put a group's highest weight on the code -8, as auto-round's do."""
    spec, groups, *rest = given
    return [*usual(*given), *({"scale": -found["scale"]} for found in usual(spec, -groups, *rest))]


# For each variant, the names in `weightsmith.algorithms` that it replaces.
VARIANTS = {
    "all steps": {},
    "no row chunks": {"sensitivity.Sensitivity.output_blocks": lambda *_: []},
    "no token weights": {"sensitivity.Sensitivity.token_weights": lambda *_: None},
    "no correction": {"fisher.CORRECTION": 0},
    "no repair of the residual stream": {"fisher.STREAM_SHARE": 0},
    "searched smoothing": {"sensitivity.Sensitivity.energy": lambda *_: None},
    "no scale search": {"clipping._candidates": lambda *_: ()},
    "with negative scales": {"clipping._candidates": with_both_signs},
}


def tuning_scorer(wikitext):
    tokens = texts.encoded(MODEL, texts.wikitext("valid", wikitext))
    prose = texts.spread(tokens[len(tokens) // 2 + 1024 :], 8, 512)
    return Scorer(MODEL, {"prose": prose, "code": texts.code_tokens(MODEL, TUNING_MODULES)})


def convert(replacements, settings, options):
    """The backward pass is the same for every variant, so only the first conversion runs it."""
    tokens, output = options.work / "ablation.jsonl", options.work / "ablation"
    windows = texts.calibration_tokens(MODEL, 0, options.wikitext)
    tokens.write_text("".join(json.dumps({"input_ids": window}) + "\n" for window in windows))
    calibration = {"data": str(tokens), "samples": 16, "length": 256}
    kept = Snapshots(options.work / "ablation-gradients")
    with ExitStack() as stack:
        sharing = lambda recipe, tokens, placement, *_: Gradients(recipe, tokens, placement, kept)  # noqa: E731
        stack.enter_context(mock.patch("weightsmith.conversion.quantizing.Gradients", sharing))
        for name, value in replacements.items():
            stack.enter_context(mock.patch(f"weightsmith.algorithms.{name}", value))
        recipe = {"model": MODEL, "calibration": calibration, "verify": False, "target": "compressed-tensors"}
        weightsmith.convert(weightsmith.Recipe.of(recipe | settings), output, overwrite=True)
    return output


def main(variants=VARIANTS):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=list(variants))
    parser.add_argument("--format", default="int4_awq")
    parser.add_argument("--wikitext", help="a folder with *valid*.txt, instead of the Hub's dataset")
    parser.add_argument("--work", type=Path, default=Path(".bench"))
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    scorer = tuning_scorer(options.wikitext)
    print("| Variant | KL, prose | KL, code | CPU s |\n|---|---|---|---|", flush=True)
    for name in options.variants:
        started = time.process_time()
        output = convert(variants[name], {"format": options.format}, options)
        seconds, scores = time.process_time() - started, scorer.score(scorer.load(output, options.format, 64))
        print(f"| {name} | {scores['prose']['kl']:.4f} | {scores['code']['kl']:.4f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
