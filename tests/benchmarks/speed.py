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
from itertools import product
from pathlib import Path

from processes import measure
from synthetic import SHAPES

import weightsmith
from weightsmith import jobs
from weightsmith.planning.estimates.workload import estimate_workload

HERE = Path(__file__).parent
REAL = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
OURS, PEERS = "weightsmith", ("modelopt", "llm-compressor")
WEIGHTSMITH = Path(sys.executable).with_name(OURS)
HEADER = (
    "Work | Tool | Seconds | CPU s | Peak MiB | GPU MiB | Time ratio | Target | Estimated peak | Estimated time left"
)


def time_left(output):
    """The least and the most that the job said was left from a quarter of the way on, over what it then took."""
    job = next(job for job in reversed(jobs.list_jobs()) if job.facts["output"] == str(output))
    events = [event for event in job.follow() if isinstance(event, weightsmith.Progress)]
    start, end = events[0].at, events[-1].at
    # In the last tenth, a second or two would be a large ratio.
    timed = (event for event in events if event.left and 0.25 <= (event.at - start) / (end - start) <= 0.9)
    ratios = [event.left / (end - event.at) for event in timed]
    return ratios and f"{min(ratios):.2f} to {max(ratios):.2f}"


def aiming(row, *, least=None, most=None):
    """The row, with the ratio that it should have to the first row of its group."""
    return row and row | {"least": least, "most": most}


class Bench:
    def __init__(self, options):
        self.options, self.on_gpu = options, options.device != "cpu"

    def folder(self, *words):
        return self.options.work / re.sub(r"[^\w.]+", "-", " ".join(map(str, words)))

    def model(self, name):
        if name not in SHAPES:
            return REAL[name]
        if not ((folder := self.folder("model", name)) / "config.json").exists():
            subprocess.run([sys.executable, HERE / "synthetic.py", name, folder], check=True)
        return folder

    def tokens(self, count, length=512):
        """Random ones cost the same time as text."""
        path, draw = self.folder(f"tokens-{count}-{length}.jsonl"), random.Random(0)
        rows = ({"input_ids": draw.choices(range(32000), k=length)} for _ in range(count))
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

    def ours(self, work, name, samples=None, memory_cap=0, length=512, **settings):
        if OURS not in self.options.tools:
            return None
        settings = {"model": str(self.model(name)), "device": self.options.device, "verify": False} | settings
        if samples:
            settings["calibration"] = {"data": str(self.tokens(samples, length)), "samples": samples, "length": length}
        plan = weightsmith.plan(weightsmith.Recipe.of(settings))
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

    def quantizing(self, name, format_name, targets, samples=16):
        """`targets` has, for each peer, how many times as long as ours its run should take."""
        work, group = f"`{format_name}`, {name}", 64 if name == "SmolLM2" else 128
        settings = {"group_size": group, "method": "gptq"} if format_name == "int4_awq" else {"method": "modelopt"}
        yield self.ours(work, name, samples, format=format_name, **settings)
        for tool, target in targets.items():
            yield aiming(
                self.peer(tool, work, self.model(name), format_name, group, self.tokens(samples)), least=target
            )

    def copying(self):
        model, synced = self.model("2.2 GB"), 'cp -r --reflink=never "$0" "$1" && sync "$1"/*'
        yield self.run("copy", "2.2 GB, copied and synced", lambda out: ["sh", "-c", synced, model, out])
        yield aiming(self.ours("2.2 GB to `fp8_dynamic`", "2.2 GB", format="fp8_dynamic"), most=1.3)
        work, ranks = "2.2 GB to float16, TP 2", {"dtype": "float16", "target": "trtllm-ranks", "tp": 2}
        yield aiming(self.ours(work, "2.2 GB", format="full_prec", **ranks), most=1.3)
        yield self.peer("load-split-save", work, model)

    def verifying(self, name):
        yield self.ours(f"The defaults with `--no-verify`, {name}", name)
        yield aiming(self.ours(f"The defaults, {name}", name, verify=True), most=1.5)

    def h100(self):
        """The targets are 3 minutes and 8 GiB for `gptq`, and 10 minutes for `fisher`."""
        for method, more in (("gptq", {"max_memory": "8GiB"}), ("fisher", {})):
            work = f"`int4_awq` by {method}, 8B, 128 x 2,048 tokens"
            yield self.ours(work, "8B", 128, length=2048, format="int4_awq", method=method, **more)

    def depth(self):
        for name in ("4 layers", "40 layers"):
            yield self.ours(f"`int4_awq`, {name}, 8 samples", name, 8, format="int4_awq", method="gptq")

    def samples(self):
        for count in (32, 320):
            yield self.ours(f"`fp8`, 4 layers, {count} samples", "4 layers", count, format="fp8")

    def capped(self):
        yield self.ours("`fp8`, 8 GB under a cap of 3 GiB, 2 samples", "8 GB", 2, memory_cap=3 * 2**30, format="fp8")

    def groups(self):
        large = "8B" if self.on_gpu else "8B, 2 layers"
        groups = {f"int4_awq {large}": self.quantizing(large, "int4_awq", {"modelopt": 10, "llm-compressor": 8})}
        for name in ("Granite", "30B-A3B, 1 layer"):
            groups[f"experts {name}"] = self.quantizing(name, "int4_awq", {"llm-compressor": 5}, samples=8)
        for form, name in product(("fp8", "nvfp4"), ("SmolLM2", large)):
            groups[f"{form} {name}"] = self.quantizing(name, form, {"modelopt": 2})
        groups |= {f"verifying {name}": self.verifying(name) for name in REAL}
        groups |= {name: getattr(self, name)() for name in ("copying", "depth", "samples", "capped")}
        return groups | ({"h100": self.h100()} if self.on_gpu else {})


def table_row(row, first, clock):
    ratio, least, most = row[clock] / first[clock], row.get("least"), row.get("most")
    verdict = "met" if (least or 0) <= ratio <= (most or ratio) else "missed"
    cells = (
        *(row["work"], row["tool"], f"{row['seconds']:.1f}", f"{row['cpu_seconds']:.1f}", f"{row['peak_mib']:.0f}"),
        *(f"{row['gpu_mib']:.0f}" if row["gpu_mib"] else "", f"{ratio:.2f}"),
        f"at least {least}: {verdict}" if least else f"at most {most}: {verdict}" if most else "",
        f"{row['estimate']:.2f}" if "estimate" in row else "",
        row.get("time_left") or "",
    )
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the groups to run, such as 'fp8|copying'")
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
