"""On SmolLM2: `compare` beside the conversions that it stands for, and `--format auto` beside the straight line."""

import argparse
import json
from pathlib import Path

from processes import measure
from speed import REAL, WEIGHTSMITH

FORMATS = ("fp8", "nvfp4", "int4_awq", "int8_wo")
OPTIONS = (REAL["SmolLM2"], "--runtime", "vllm")
FEW, FAST = ("--calib-samples", "8"), ("--method", "gptq")
CALIBRATION = {"fp8": FEW, "int8_wo": ()}


def converted(work, name, *options):
    folder = work / f"choosing-{name}"
    options += CALIBRATION.get(name, FEW + FAST)
    cost = measure([WEIGHTSMITH, "convert", *OPTIONS, "--format", name, "-o", folder, *options], folder)
    report = json.loads((folder / "weightsmith-report.json").read_text())
    return cost | report["quality"] | {"weight_bytes": report["weight_bytes"]}


def main(work):
    work.mkdir(exist_ok=True)
    alone, printed = {name: converted(work, name) for name in FORMATS}, work / "choosing-compared.out"
    command = [WEIGHTSMITH, "compare", *OPTIONS, *FEW, *FAST, "--formats", ",".join(FORMATS), "--json"]
    cost = measure(["sh", "-c", '"$@" > "$0"', printed, *command], work / "choosing-compared")
    apart = sum(run["cpu_seconds"] for run in alone.values())
    print(
        f"compare: {cost['cpu_seconds']:.0f} CPU s, {cost['cpu_seconds'] / apart:.2f} of the {apart:.0f} of four jobs"
    )
    rows = json.loads(printed.read_text())["formats"]
    gaps = (abs(row[key] / alone[row["format"]][key] - 1) for row in rows for key in ("kl", "perplexity", "top1"))
    print(f"its figures differ from theirs by at most {max(gaps):.2%}")

    low, high = alone["int4_awq"], alone["int8_wo"]
    budget, line = (low["weight_bytes"] + high["weight_bytes"]) // 2, (low["kl"] + high["kl"]) / 2
    mixed = converted(work, "auto", "--max-size", budget)
    print(f"auto: {mixed['weight_bytes']} of {budget} bytes in {mixed['cpu_seconds']:.0f} CPU s")
    print(f"its KL is {mixed['kl']:.4f}: {mixed['kl'] / line:.2f} of halfway from {low['kl']:.4f} to {high['kl']:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), default=".bench")
    main(parser.parse_args().work)
