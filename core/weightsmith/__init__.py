"""Turn a language model into a checkpoint ready to serve on NVIDIA GPUs, one layer at a time."""

from importlib import import_module
from typing import TYPE_CHECKING

from .answers import Answers
from .errors import Failed, Problem, Refused, WeightsmithError
from .events import Batch, Event, LayerError, Notice, Progress

if TYPE_CHECKING:
    from .api import Compared, Inspection, chat, compare, convert, inspect, plan, verify
    from .evaluation.conversation import Conversation
    from .planning.plan import Plan
    from .recipe import Calibration, Recipe
    from .recipe_file import load_recipe, save_recipe
    from .report import Quality, Report
    from .sources.hub.access import HubAccess

__all__ = [
    "Answers",
    "Batch",
    "Calibration",
    "Compared",
    "Conversation",
    "Event",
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
    "WeightsmithError",
    "chat",
    "compare",
    "convert",
    "inspect",
    "load_recipe",
    "plan",
    "save_recipe",
    "verify",
]

# Imported on first use, the lightest first, so that --help and the wizard's first frame do not wait for the planner.
_HOMES = ("sources.hub.access", "recipe", "recipe_file", "report", "api", "evaluation.conversation")

if not TYPE_CHECKING:

    def __getattr__(name):
        for home in _HOMES if name in __all__ else ():
            if found := getattr(import_module(f".{home}", __name__), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
