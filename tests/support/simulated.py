"""What the wizard meets outside itself: a driver with GPUs, a Hub that can be searched, and a job's record."""

import json
import socket
import time
from types import SimpleNamespace
from urllib.parse import parse_qs, urlparse

import pynvml

from support.hub import MockHub
from weightsmith import Progress, Quality, Recipe, Report, jobs, save_recipe
from weightsmith.events import Batch, LayerError, to_line
from weightsmith.files import try_lock
from weightsmith.report import Continuation

GIB = 2**30


def install_gpus(monkeypatch, count=8, name="NVIDIA H100 80GB HBM3", mebibytes=81559, capability=(9, 0)):
    """In place of NVML's own functions. Returns the bytes in use on each card, for the caller to change."""
    used = [GIB // 2] * count
    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: count,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda index: name,
        "nvmlDeviceGetUUID": lambda index: f"GPU-card{index}",
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(used=used[index], total=mebibytes * 2**20),
        "nvmlDeviceGetCudaComputeCapability": lambda index: capability,
        "nvmlDeviceGetMigMode": lambda index: [pynvml.NVML_DEVICE_MIG_DISABLE] * 2,
    }
    for function, stand_in in functions.items():
        monkeypatch.setattr(pynvml, function, stand_in)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return used


class SearchableHub(MockHub):
    """Also answers GET /api/models?search=..., with only the properties that `expand` asks for, as the Hub does."""

    def __init__(self):
        super().__init__()
        self.listed = []  # each as the Hub's full record
        self.searches = []

        class Handler(self.RequestHandlerClass):
            def do_GET(handler):
                address = urlparse(handler.path)
                if address.path != "/api/models":
                    return super().do_GET()
                if (fault := handler._fault()).is_silent:
                    return self.closing.wait(60)
                return handler._reply(fault.status) if fault.status else handler._reply(200, self._found(address.query))

        self.RequestHandlerClass = Handler

    def _found(self, query):
        asked = parse_qs(query)
        self.searches += asked["search"]
        found = [record for record in self.listed if asked["search"][0].lower() in record["id"].lower()]
        found.sort(key=lambda record: -record[asked["sort"][0]])
        return [{key: record[key] for key in ("id", *asked["expand"]) if key in record} for record in found]

    def offer(self, name, downloads, parameters, *, gated=False, task="text-generation"):
        safetensors = {"parameters": {"BF16": parameters}, "total": parameters}
        facts = {"gated": gated and "manual", "pipeline_tag": task, "safetensors": safetensors}
        self.listed.append({"id": name, "downloads": downloads} | facts)


class RecordedJob:
    """A job's folder, written by the test. It is running until `dies`."""

    def __init__(self, name="0badc0de", started=None, formats=(), **settings):
        self.job = jobs.Job(jobs.jobs_folder() / name)
        self.job.folder.mkdir(parents=True)
        self.started = started or time.time()
        recipe = Recipe(**settings)
        save_recipe(recipe, self.job.recipe_path)
        facts = recipe.model_dump(include={"model", "format", "output"})
        facts |= {"started": self.started, "host": socket.gethostname(), "pid": None, "formats": formats}
        facts["output"] = facts["output"] or ""
        (self.job.folder / "job.json").write_text(json.dumps(facts))
        self.job.events_path.touch()
        self._lock = try_lock(self.job.folder / "lock")

    def tells(self, *events):
        with self.job.events_path.open("a") as stream:
            stream.writelines(map(to_line, events))
        return self

    def converts(self, done, layers):
        """Ten seconds to a layer."""
        self.tells(Progress("prepare", 0, 1, "", self.started), Progress("prepare", 1, 1, "", self.started + 9))
        for layer in range(done + 1):
            name = f"layer {layer + 1} of {layers}"
            self.tells(Progress("convert", layer, layers, name, self.started + 10 * (layer + 1)))
            self.tells(*[LayerError(name, 0.02 + layer * 7 % 11 / 1000)] * (layer < done))
        return self.tells(Batch(3, 8, 18400.0))

    def dies(self):
        self._lock.close()
        return self


def example_report(output, **changes):
    quality = Quality(kl=0.012, perplexity=6.31, source_perplexity=6.24, top1=0.952, tokens=4096, text="builtin")
    values = {
        **dict.fromkeys(("revision", "method")),
        "model": "acme/Llama-70B",
        "family": "llama",
        "output": str(output),
        "format": "fp8",
        "dtype": "bfloat16",
        "target": "modelopt",
        "runtime": "vllm",
        "tp": 2,
        "pp": 1,
        "device": "cuda:0",
        "seconds": 845,
        "source_bytes": 131 * GIB,
        "weight_bytes": 68 * GIB,
        "peak_ram_bytes": 9 * GIB,
        "peak_gpu_bytes": 14 * GIB,
        "parameters": 70 * 10**9,
        "quantized_parameters": 68 * 10**9,
        "calibration_tokens": 16384,
        "files": {},
        "dropped": {},
        "warnings": [],
        "notes": [],
        "quality": quality,
        "layer_errors": {f"layer {n} of 80": 0.02 + n * 7 % 83 / 4000 for n in range(1, 81)},
        "continuation": Continuation(prompt="The sea is", source=" calm tonight.", converted=" calm today."),
        "command": "vllm serve /models/out --tensor-parallel-size 2",
    }
    return Report(**values | changes)
