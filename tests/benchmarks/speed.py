"""Time and memory of whole processes, beside ModelOpt, llm-compressor and load-split-save.

Every finished run is kept in the work folder, so the same command goes on where it stopped.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

from processes import measure
from synthetic import SHAPES

import weightsmith
from weightsmith import jobs
from weightsmith.planning.estimates.workload import estimate_workload
from weightsmith_app.tracker import Tracker

HERE = Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS, PEERS = "weightsmith", ("modelopt", "llm-compressor")
WEIGHTSMITH = Path(sys.executable).with_name(OURS)
HEADER = "Work | Tool | Seconds | CPU s | Peak MiB | GPU MiB | Time ratio | Estimated peak | Estimated time left"


def time_left(output):
    """What the progress display said with a tenth of the layers done, over what it then took."""
    job, tracker = next(job for job in reversed(jobs.list_jobs()) if job.facts["output"] == str(output)), Tracker()
    said = None
    for state in filter(None, map(tracker.add, job.follow())):
        if state.last.detail.startswith("layer") and state.fraction >= 0.1 and state.seconds_left and not said:
            said = state.seconds_left, state.last.at
    return said and said[0] / (tracker.stages["convert"].last.at - said[1])


class Bench:
    def __init__(self, options):
        self.options, self.on_gpu = options, options.device != "cpu"

    def folder(self, *words):
        return self.options.work / re.sub(r"[^\w.]+", "-", " ".join(map(str, words)))

    def model(self, name):
        if name not in SHAPES:
            return SMOLLM2
        if not ((folder := self.folder("model", name)) / "config.json").exists():
            subprocess.run([sys.executable, HERE / "synthetic.py", name, folder], check=True)
        return folder

    def tokens(self, count):
        """Random ones cost the same time as text."""
        path, draw = self.folder(f"tokens-{count}.jsonl"), random.Random(0)
        rows = ({"input_ids": draw.choices(range(32000), k=512)} for _ in range(count))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def run(self, tool, work, command, **limits):
        """`command` is given the output folder, which is removed afterwards."""
        if tool not in self.options.tools:
            return None
        output = self.folder(self.options.device, work, tool)
        cost = measure(command(output), output, on_gpu=self.on_gpu, **limits)
        shutil.rmtree(output, ignore_errors=True)
        return {"work": work, "tool": tool, **cost}

    def ours(self, work, name, samples=None, memory_cap=0, **settings):
        if OURS not in self.options.tools:
            return None
        settings |= {"model": str(self.model(name)), "device": self.options.device, "verify": False}
        settings |= {"calibration": {"data": str(self.tokens(samples)), "samples": samples}} if samples else {}
        plan = weightsmith.plan(weightsmith.Recipe.of({"target": "modelopt"} | settings))
        recipe = weightsmith.save_recipe(plan.recipe, self.folder("recipe.yaml"))
        row = self.run(OURS, work, lambda output: [WEIGHTSMITH, "run", recipe, "-o", output], memory_cap=memory_cap)
        estimate = estimate_workload(plan.recipe, plan.model, on_gpu=self.on_gpu)
        estimated, measured = (estimate.gpu_bytes, "gpu_mib") if self.on_gpu else (estimate.ram_bytes, "peak_mib")
        return row | {
            "estimate": estimated / 2**20 / row[measured],
            "time_left": time_left(self.folder(self.options.device, work, OURS)),
        }

    def peer(self, tool, work, *arguments):
        python = self.options.llm_compressor if tool == "llm-compressor" else sys.executable
        device = [self.options.device] * (tool in PEERS)
        return python and self.run(tool, work, lambda out: [python, HERE / "peers.py", tool, *arguments, out, *device])

    def quantizing(self, name, format_name):
        work, group = f"`{format_name}`, {name}", 128 if name in SHAPES else 64
        settings = {"group_size": group} if format_name == "int4_awq" else {"method": "modelopt"}
        yield self.ours(work, name, 32, format=format_name, **settings)
        for tool in PEERS:
            yield self.peer(tool, work, self.model(name), format_name, group, self.tokens(32))

    def splitting(self):
        work, model = "2.2 GB to float16, TP 2", self.model("2.2 GB")
        yield self.ours(work, "2.2 GB", format="full_prec", dtype="float16", target="trtllm-ranks", tp=2)
        yield self.peer("load-split-save", work, model)
        yield self.run("copy", work, lambda out: ["cp", "-r", "--reflink=never", model, out])
        synced = 'cp -r --reflink=never "$0" "$1" && sync "$1"/*'
        yield self.run("copy", f"{work}, synced", lambda out: ["sh", "-c", synced, model, out])

    def depth(self):
        for name in ("4 layers", "40 layers"):
            yield self.ours(f"`int4_awq`, {name}, 8 samples", name, 8, format="int4_awq")

    def samples(self):
        for count in (32, 320):
            yield self.ours(f"`fp8`, 4 layers, {count} samples", "4 layers", count, format="fp8")

    def capped(self):
        yield self.ours("`fp8`, 8 GB under a cap of 3 GiB, 2 samples", "8 GB", 2, memory_cap=3 * 2**30, format="fp8")

    def groups(self):
        models = ("8B", "70B, 4 layers", "405B, 2 layers") if self.on_gpu else ("SmolLM2", "8B, 2 layers")
        formats = ("int4_awq", "fp8", "nvfp4")
        quantizing = {f"{form} {name}": self.quantizing(name, form) for form in formats for name in models}
        return quantizing | {name: getattr(self, name)() for name in ("splitting", "depth", "samples", "capped")}


def table_row(row, first, clock):
    cells = (
        *(row["work"], row["tool"], f"{row['seconds']:.1f}", f"{row['cpu_seconds']:.1f}", f"{row['peak_mib']:.0f}"),
        *(f"{row['gpu_mib']:.0f}" if row["gpu_mib"] else "", f"{row[clock] / first[clock]:.2f}"),
        f"{row['estimate']:.2f}" if "estimate" in row else "",
        f"{row['time_left']:.2f}" if row.get("time_left") else "",
    )
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the groups to run, such as 'fp8|splitting'")
    parser.add_argument("--tools", nargs="+", default=[OURS, *PEERS, "load-split-save", "copy"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="a Python that has it; without one, no such rows")
    parser.add_argument("--clock", choices=["seconds", "cpu_seconds"], default="seconds", help="for the ratios")
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), default=".bench")
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    os.environ["XDG_STATE_HOME"] = str(options.work)
    print(f"| {HEADER} |\n|{'---|' * (HEADER.count('|') + 1)}", flush=True)
    for name, runs in Bench(options).groups().items():
        rows = list(filter(None, runs)) if re.search(options.only, name) else []
        for row in rows:
            print(table_row(row, rows[0], options.clock), flush=True)


if __name__ == "__main__":
    main()
