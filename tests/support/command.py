"""The installed command, run as a user runs it."""

import subprocess
import sys
from pathlib import Path

WEIGHTSMITH = Path(sys.executable).with_name("weightsmith")


def weightsmith(*words, exit_code=0):
    result = subprocess.run([WEIGHTSMITH, *map(str, words)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == exit_code, result.stderr
    assert "Traceback" not in result.stderr
    return result
