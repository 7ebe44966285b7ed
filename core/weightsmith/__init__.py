"""Turn a language model into a checkpoint ready to serve on NVIDIA GPUs, one layer at a time."""

from .api import Inspection, convert, inspect, plan, verify
from .errors import Failed, Problem, Refused, WeightsmithError
from .events import Event, Notice, Progress
from .planning.plan import Plan
from .recipe import Calibration, Recipe
from .recipe_file import load_recipe, save_recipe
from .report import Quality, Report
from .sources.access import HubAccess

__all__ = [
    "Calibration",
    "Event",
    "Failed",
    "HubAccess",
    "Inspection",
    "Notice",
    "Plan",
    "Problem",
    "Progress",
    "Quality",
    "Recipe",
    "Refused",
    "Report",
    "WeightsmithError",
    "convert",
    "inspect",
    "load_recipe",
    "plan",
    "save_recipe",
    "verify",
]
