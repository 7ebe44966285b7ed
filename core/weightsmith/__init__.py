"""Turn a language model into a checkpoint ready to serve on NVIDIA GPUs, one layer at a time."""

from importlib import import_module
from typing import TYPE_CHECKING

from .answers import Answers
from .errors import Failed, Problem, Refused, WeightsmithError
from .events import Batch, Event, LayerError, Notice, Progress

if TYPE_CHECKING:
    from .api import (
        Compared,
        ExistingOutput,
        Inspection,
        chat,
        compare,
        convert,
        evaluate,
        existing_output,
        inspect,
        plan,
        verify,
    )
    from .deployment.serve_plan import ServePlan, plan_serving
    from .deployment.server import Server, serve
    from .deployment.upload import Upload, plan_upload, push
    from .evaluation.conversation import Conversation
    from .planning.plan import Plan
    from .recipe import Calibration, Recipe
    from .recipe_file import load_recipe, save_recipe
    from .report import Quality, Report, Score, TaskScore
    from .sources.hub.access import HubAccess
    from .verdict import Verdict

__all__ = [
    "Answers",
    "Batch",
    "Calibration",
    "Compared",
    "Conversation",
    "Event",
    "ExistingOutput",
    "Failed",
    "HubAccess",
    "Inspection",
    "LayerError",
    "Notice",
    "Plan",
    "Problem",
    "Progress",
    "Quality",
    "Recipe",
    "Refused",
    "Report",
    "Score",
    "ServePlan",
    "Server",
    "TaskScore",
    "Upload",
    "Verdict",
    "WeightsmithError",
    "chat",
    "compare",
    "convert",
    "evaluate",
    "existing_output",
    "inspect",
    "load_recipe",
    "plan",
    "plan_serving",
    "plan_upload",
    "push",
    "save_recipe",
    "serve",
    "verify",
]

# Imported on first use, the lightest first, so that --help and the wizard's first frame do not wait for the planner.
_HOMES = (
    *("sources.hub.access", "recipe", "recipe_file", "report", "verdict", "api"),
    *("deployment.upload", "deployment.server", "evaluation.conversation"),
)

if not TYPE_CHECKING:

    def __getattr__(name):
        for home in _HOMES if name in __all__ else ():
            if found := getattr(import_module(f".{home}", __name__), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
