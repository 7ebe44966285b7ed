"""Run a whole process on one CPU thread and record what it cost."""

import json
import os
import shutil
import subprocess


def measure(command, output):
    """The cost of the command that writes the folder `output`. A finished run is kept, so a benchmark can resume."""
    record, log = (output.with_name(output.name + suffix) for suffix in (".json", ".log"))
    if not record.exists():
        shutil.rmtree(output, ignore_errors=True)
        environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        with log.open("w") as stream:
            process = subprocess.Popen([str(word) for word in command], stdout=stream, stderr=stream, env=environment)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{output.name} failed; see {log}")
        record.write_text(
            json.dumps({"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_mib": usage.ru_maxrss / 1024})
        )
    return json.loads(record.read_text())
