"""A server that loads checkpoints with one runtime: a JSON request on each line of stdin, an answer on stdout.

It imports the runtime once. Each request gets a forked process for each rank, joined by gloo, so no state of one
checkpoint reaches the next.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib.metadata import version
from multiprocessing.connection import wait
from pathlib import Path

import torch

from . import kernels
from .ledger import Ledger

TOKENS_AT_ONCE = 512
SECONDS_FOR_A_RANK = 1800


@torch.no_grad()
def run_rank(runtime, request, arguments, rank, store):
    ledger = Ledger()
    model, facts = runtime.load(arguments, rank, f"file://{store}", request["capability"], ledger)
    if not request["tokens"]:
        torch.save(torch.cat([matrix.norm(dim=1) for matrix in runtime.quantized_matrices(model)]), request["results"])
    elif facts["pp"] == 1:
        kernels.widen(model)
        tokens = torch.tensor(request["tokens"])
        kernels.Batch.length = length = tokens.shape[1]
        batches = tokens.split(max(1, TOKENS_AT_ONCE // length))
        logits = [runtime.logits(model, rows.flatten(), torch.arange(length).repeat(len(rows))) for rows in batches]
        if rank == 0:
            torch.save(logits, request["results"])
    return facts | {"offered": ledger.offered, "consumed": sorted(ledger.consumed), "unfilled": ledger.unfilled}


def in_child(work, *arguments):
    """Start `work` in a fork. What comes through the pipe is its result or its error, and the modules it imported."""

    def main():
        known = set(sys.modules)
        try:
            result = work(*arguments)
        except BaseException as error:
            result = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        sending.send((result, [name for name in sys.modules if name not in known]))

    receiving, sending = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    sending.close()
    return receiving, process


def answer(runtime, request, imported):
    try:
        arguments, ranks = runtime.parse(request["command"])
    except SystemExit:
        return {"error": "The runtime's argument parser rejected the command."}
    results = []
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        children = dict(in_child(run_rank, runtime, request, arguments, rank, store) for rank in range(ranks))
        pending = list(children)
        while pending and not any("error" in result for result in results):
            ready = wait(pending, SECONDS_FOR_A_RANK)
            try:
                result, modules = ready[0].recv()
                pending.remove(ready[0])
            except (IndexError, EOFError):
                result, modules = {"error": "A rank died, or did not finish in time."}, []
            results.append(result)
            imported += modules
        for process in children.values():
            process.kill()
            process.join()
    if "error" in results[-1]:
        return results[-1]
    offered, consumed, unfilled = (
        {name for result in results for name in result.pop(key)} for key in ("offered", "consumed", "unfilled")
    )
    return results[0] | {
        "tensors": sorted(offered),
        "unconsumed": sorted(offered - consumed),
        "unfilled": sorted(name for name in unfilled if not runtime.NOT_FROM_FILES.search(name)),
    }


def main(name):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the runtimes log to stdout
    torch.set_num_threads(1)
    runtime = importlib.import_module(f"{__package__}.in_{name}")
    print(json.dumps({"version": version(name), "dropped_classes": runtime.dropped_classes()}), file=answers)
    for line in sys.stdin:
        gc.freeze()
        imported = []
        print(json.dumps(answer(runtime, json.loads(line), imported)), file=answers)
        for module in imported:  # so that the next fork already has it
            if module.partition(".")[0] in (name, "transformers", "torch", "compressed_tensors"):
                with suppress(Exception):
                    importlib.import_module(module)
    os._exit(0)


main(sys.argv[1])
