"""The test's side of a loader process, which lives in a runtime's own environment."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1]
ENVIRONMENTS = TESTS.parent / ".runtimes"
RUNTIME_NAMES = ("vllm", "sglang")


def python_of(runtime):
    return ENVIRONMENTS / runtime / "bin" / "python"


def is_built(runtime):
    return (ENVIRONMENTS / runtime / ".ready").exists()


class Loader:
    """One process for any number of checkpoints, since importing a runtime takes far longer than loading one."""

    def __init__(self, runtime):
        self.runtime, self._folder = runtime, tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        own_folders = dict.fromkeys(("HF_MODULES_CACHE", "VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR"), self._folder.name)
        on_this_cpu = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python_of(runtime), "-m", "runtimes.loader", runtime],
                cwd=TESTS,
                env=os.environ | own_folders | on_this_cpu | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        hello = self._receive()
        self.version, self.dropped_classes = hello["version"], hello["dropped_classes"]

    def load(self, command, capability, tokens, results):
        """Load what the words of a serve command name, as on a GPU of that capability.

        The file `results` gets the logits for `tokens`, or without those the length of each quantized row of weights.
        """
        request = {"command": command, "capability": capability, "tokens": tokens, "results": str(results)}
        start = self._log.stat().st_size
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._receive() | {"log": self._log.read_bytes()[start:].decode(errors="replace")}

    def _receive(self):
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"The {self.runtime} loader process ended:\n{self._log.read_text()[-4000:]}")
        return json.loads(line)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
        self._folder.cleanup()
