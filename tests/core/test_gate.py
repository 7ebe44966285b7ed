from math import nan

import pytest

from weightsmith import Quality, Recipe
from weightsmith.evaluation.gate import gate
from weightsmith.verdict import Verdict


def measured(kl, **more):
    return Quality(kl=kl, top1=0.9, perplexity=21, source_perplexity=20, **more)


@pytest.mark.parametrize(
    ("limit", "quality", "passes"),
    [
        (None, measured(1.5), True),
        (None, None, True),
        (0.1, measured(0.1), True),
        (0.1, measured(0.1001), False),
        (0, measured(1e-6), False),
        (0.1, measured(nan), False),
        (0.1, None, False),
    ],
)
def test_the_gate_passes_only_a_measured_loss_within_the_limit(limit, quality, passes):
    assert (gate(Recipe(model="m", max_kl=limit), quality) is None) == passes


def test_a_failed_gate_gives_the_figures_and_what_to_try():
    recipe = Recipe(model="m", format="int4_wo", max_kl=0.2)
    problem = gate(recipe, measured(0.3, kl_error=0.01))
    assert "0.3000 ± 0.0100, and --max-kl allows 0.2. That is about what int4_wo usually loses" in problem.cause
    assert problem.fix == "To lose less, try --format int4_awq, which is calibrated and has the same size."
    assert "--verify-tokens" in gate(recipe, measured(0.21, kl_error=0.01)).fix
    assert "without --kv-cache" in gate(recipe, measured(0.3, kl_without_cache=0.1)).fix


def test_the_verdict_compares_with_the_formats_usual_loss():
    low, usual, high = (Verdict.of(measured(kl), "int8_wo") for kl in (0.0001, 0.002, 0.02))
    assert "about 1 time in 10" in usual.meaning
    assert ("less than" in low.comparison, "about what" in usual.comparison, "more than" in high.comparison) == (
        1,
        1,
        1,
    )
    assert (low.advice, usual.advice) == (None, None)
    assert "--exclude" in high.advice
    assert Verdict.of(measured(0.02), "auto").comparison is None
