"""What the command line and the wizard need from the core, beyond `weightsmith`, `jobs`, `hardware` and `wording`.

- Finding a model: `search_hub`, `cached_models`, `local_models`, `open_model`.
- Advice on formats and layouts: `Adviser`, its `Offer`s, and the tables `FORMATS` and `RUNTIMES`.
- Planning for a model that is already open: `make_plan`, `resolve`, and estimates such as `check_machine`.
- Previewing calibration text: `find_data`, `dataset_documents`.

This is not the public API, and it may change in any release. Each name is imported on first use, so code that must
start quickly writes `frontend.Adviser` where it needs it, and not `from weightsmith.frontend import Adviser`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .answers import DEFAULT_ANSWER_TOKENS
    from .data.dataset_rows import dataset_documents, pinned
    from .data.documents import Chat, Document, Tokens
    from .data.origin import BUILTIN, DEFAULT_SAMPLES, Data, find_data
    from .errors import first_line, nearest
    from .events import Ended, Listener, Stage
    from .files import absolute
    from .formats.catalogue import FORMATS
    from .formats.methods import METHODS
    from .output_folder import staging_folder
    from .planning.advice import (
        GPUS_IN_A_MACHINE,
        MANY_REQUESTS,
        Adviser,
        Mixing,
        Offer,
        Recommendation,
        kept_format,
        title_of,
    )
    from .planning.choices import formats_in, needs_calibration
    from .planning.compared_formats import plans_to_compare
    from .planning.estimates.machine import Check, Readiness, check_machine, converting_gpu, served_here
    from .planning.estimates.serving_memory import cache_bytes
    from .planning.estimates.workload import estimate_workload
    from .planning.measured import Measured
    from .planning.output.folder import default_output
    from .planning.plan import Resolution, require_weights
    from .planning.repack import inherited
    from .planning.resolve import make_plan, resolve
    from .planning.runtimes.load import Load
    from .planning.runtimes.support import RUNTIMES, Runtime, generation_of
    from .planning.shares import share_problems
    from .recipe import choices_of
    from .recipe_file import RECIPE_FILE, recipe_to_yaml
    from .report import REPORT_FILE
    from .sources.hub.search import (
        WELL_KNOWN,
        Listing,
        cached_models,
        is_checkpoint_file,
        is_path,
        local_models,
        path_completions,
        search_hub,
    )
    from .sources.model import Model
    from .sources.opening import open_model

__all__ = [
    "BUILTIN",
    "DEFAULT_ANSWER_TOKENS",
    "DEFAULT_SAMPLES",
    "FORMATS",
    "GPUS_IN_A_MACHINE",
    "MANY_REQUESTS",
    "METHODS",
    "RECIPE_FILE",
    "REPORT_FILE",
    "RUNTIMES",
    "WELL_KNOWN",
    "Adviser",
    "Chat",
    "Check",
    "Data",
    "Document",
    "Ended",
    "Listener",
    "Listing",
    "Load",
    "Measured",
    "Mixing",
    "Model",
    "Offer",
    "Readiness",
    "Recommendation",
    "Resolution",
    "Runtime",
    "Stage",
    "Tokens",
    "absolute",
    "cache_bytes",
    "cached_models",
    "check_machine",
    "choices_of",
    "converting_gpu",
    "dataset_documents",
    "default_output",
    "estimate_workload",
    "find_data",
    "first_line",
    "formats_in",
    "generation_of",
    "inherited",
    "is_checkpoint_file",
    "is_path",
    "kept_format",
    "local_models",
    "make_plan",
    "nearest",
    "needs_calibration",
    "open_model",
    "path_completions",
    "pinned",
    "plans_to_compare",
    "preload",
    "recipe_to_yaml",
    "require_weights",
    "resolve",
    "search_hub",
    "served_here",
    "share_problems",
    "staging_folder",
    "title_of",
]

# The modules in which a name is looked for. Those that the first frame and --help need come first.
_HOMES = (
    *("answers", "errors", "events", "files", "sources.hub.search", "recipe", "report", "recipe_file"),
    *("data.documents", "data.origin", "formats.catalogue", "output_folder", "planning.advice"),
    *(
        "planning.choices",
        "planning.compared_formats",
        "planning.estimates.machine",
        "planning.estimates.serving_memory",
    ),
    *("planning.estimates.workload", "planning.measured", "planning.output.folder", "planning.plan"),
    *("planning.repack", "planning.resolve", "planning.runtimes.load", "planning.runtimes.support"),
    *("sources.model", "sources.opening", "data.dataset_rows"),
)


def preload() -> None:
    """Import the planner and everything else behind these names, so that no later use has to wait for it."""
    for home in ("api", *_HOMES):
        import_module(f".{home}", __package__)


if not TYPE_CHECKING:

    def __getattr__(name):
        for home in _HOMES if name in __all__ else ():
            if name in (found := vars(import_module(f".{home}", __package__))):
                return found[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
