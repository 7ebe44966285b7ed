from contextlib import ExitStack
from functools import cache

import pytest

from support.checkpoints import recipe_for
from weightsmith import convert, plan

from .check import check, replanned
from .models import save_model
from .process import Loader, is_built

CALIBRATION = {"samples": 4, "length": 32}


@pytest.fixture(scope="session")
def loader_of():
    """Each runtime's loader process, started on first use. Without its environment the test is skipped."""
    with ExitStack() as stack:

        @cache
        def start(runtime):
            if not is_built(runtime):
                pytest.skip(f"needs the environment that `make test-runtimes` builds for {runtime}")
            return stack.enter_context(Loader(runtime))

        yield start


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    return cache(lambda name: save_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def converted(source_of, out):
    """Convert a model of `MODELS`, and return its plan. What the plan may refuse is skipped, with its reason."""

    def run(runtime, model, *, may_be_refused=True, **settings):
        source = source_of(model)
        recipe = recipe_for(source, runtime=runtime, verify=True, calibration=CALIBRATION, **settings)
        if may_be_refused and (problems := plan(recipe).problems):
            pytest.skip(f"the plan refuses it: {problems[0].cause}")
        convert(recipe, out)
        return replanned(out, {"model": str(source)})

    return run


@pytest.fixture
def loads(loader_of, converted, out):
    """Convert, and assert that the runtime takes the folder whole and computes what its report says."""

    def run(runtime, model, **settings):
        loader = loader_of(runtime)
        outcome = check(loader, out, converted(runtime, model, **settings))
        print(outcome)
        assert not outcome.faults, str(outcome)
        return outcome

    return run
