"""The parts that few users need stay in their own files, so that the rest can be read without knowing of them."""

import re
from pathlib import Path

import pytest

CORE = Path(__file__).parents[1] / "core" / "weightsmith"
# What is fenced off, and the paths that may name it. A recipe has its keys, and version 1's fingerprint lists them.
FENCES = {
    r"medusa|eagle": r"speculative|trtllm_ranks|^recipe\.py|identity\.py|^models/runners\.py",
    r"\bnemo\b|orbax|keras": r"^sources/containers/|^models/declared/|^sources/hub/search\.py",
    r"RankForm|rank_form|rank_name": r"trtllm_ranks|^models/(declared|speculative)/|serving_memory\.py",
    r"\bcompat\b": r"^$",
}


@pytest.mark.parametrize("words", FENCES)
def test_only_its_own_files_name_it(words):
    naming = (path for path in CORE.rglob("*.py") if re.search(words, path.read_text(), re.IGNORECASE))
    assert not [name for path in naming if not re.search(FENCES[words], name := str(path.relative_to(CORE)))]
