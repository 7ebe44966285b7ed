"""Each of today's model types in transformers. tests/core/families/test_current_models.py has a few of these."""

import pytest

from support.current_models import GENERATORS, save_current
from support.in_transformers import assert_transformers_agrees


@pytest.mark.parametrize("format", ["fp8_dynamic", "int4_awq"])
@pytest.mark.parametrize("name", GENERATORS)
def test_it_converts_whole_and_transformers_finds_the_reports_kl(name, format, tmp_path, out):
    assert_transformers_agrees(name, save_current(name, tmp_path / "model"), out, format)
