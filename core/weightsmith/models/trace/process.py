"""Asks transformers about a model from a process of its own, so that planning stays free of torch."""

import os
import pickle
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

from ...architecture import Architecture
from ...errors import Problem, Refused


def trace(
    config: Mapping[str, Any], stored: Mapping[str, tuple[str, tuple[int, ...]]], usual_type: str
) -> Architecture:
    """The architecture of a model that no family declares. `stored` has the type and shape of each stored tensor."""
    few = {name: facts for name, facts in stored.items() if not re.search(r"\.experts\.[1-9]\d*\.", name)}
    architecture: Architecture = _ask("describe", config, few, usual_type)
    return architecture


def stored_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The tensors that transformers would save for this config."""
    shapes: dict[str, tuple[int, ...]] = _ask("stored_shapes", config)
    return shapes


def _ask(question: str, *arguments: object) -> Any:
    if "transformers" in sys.modules:  # the cost is already paid
        return _answer(question, *arguments)
    result = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((question, *arguments)),
        capture_output=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    if result.returncode:
        last_line = (result.stderr.decode(errors="replace").strip().splitlines() or ["no message"])[-1]
        raise Refused(f"transformers could not describe this model ({last_line}).", "Check its config.json.")
    answer = pickle.loads(result.stdout)
    if isinstance(answer, tuple) and isinstance(answer[0], Problem):
        raise Refused.because(answer)
    return answer


def _answer(question: str, *arguments: object) -> Any:
    from . import model

    return getattr(model, question)(*arguments)


if __name__ == "__main__":
    try:
        with redirect_stdout(sys.stderr):
            reply = _answer(*pickle.load(sys.stdin.buffer))
    except Refused as refusal:
        reply = refusal.problems
    pickle.dump(reply, sys.stdout.buffer)
