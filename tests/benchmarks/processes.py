"""Run a whole process on one CPU thread and record what it cost."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path


def measure(command, output):
    """The cost of the command that writes the folder `output`. A finished run is kept, so a benchmark can resume."""
    record, log = (output.with_name(output.name + suffix) for suffix in (".json", ".log"))
    if not record.exists():
        shutil.rmtree(output, ignore_errors=True)
        environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        # A child's peak memory starts at its parent's, so a small process has to be the parent.
        launcher = [str(word) for word in (sys.executable, __file__, record, *command)]
        with log.open("w") as stream:
            if subprocess.call(launcher, stdout=stream, stderr=stream, env=environment):
                raise SystemExit(f"{output.name} failed; see {log}")
    return json.loads(record.read_text())


if __name__ == "__main__":
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
    if status:
        sys.exit(1)
    cost = {"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_mib": usage.ru_maxrss / 1024}
    Path(sys.argv[1]).write_text(json.dumps(cost))
