"""A published model with default settings, as a newcomer converts it."""

import pytest

import weightsmith
from support.models import SMOLLM2

from .check import check, replanned

pytestmark = pytest.mark.hub


def test_vllm_loads_it_with_the_kl_of_the_report(loader_of, out):
    loader = loader_of("vllm")
    weightsmith.convert(weightsmith.Recipe(model=SMOLLM2), out)
    outcome = check(loader, out, replanned(out))
    print(outcome)
    assert not outcome.faults, str(outcome)
