"""Plans one recipe in each of the formats that `compare` measures."""

from collections import Counter
from collections.abc import Iterable

from ..errors import Problem, Refused
from ..events import Notice
from ..recipe import Recipe
from ..sources.model import Model
from .capacity import uses_library
from .plan import Plan, require_weights
from .repack import keeps_numbers
from .resolve import make_plan


def plans_to_compare(recipe: Recipe, formats: Iterable[str], model: Model) -> list[Plan]:
    by_format = {changed.format: changed for changed in (recipe.changed(format=n, output=None) for n in formats)}
    obstacles = (
        (not by_format, "There are no formats to compare.", "Name some, such as fp8,int4_awq."),
        ("auto" in by_format, "auto is a search of its own, and no format.", "Leave it out."),
        (not model.architecture.stands_alone, "Drafts cannot be compared.", "Convert each format: a draft is small."),
        (model.architecture.runnable.obstacle, "This model cannot be run one layer at a time.", "Convert one format."),
        (not model.has_tokenizer, "The model has no tokenizer, so no text can be scored.", "Give --tokenizer."),
        (any(keeps_numbers(r, model) for r in by_format.values()), "It is already quantized.", "Give the original."),
        ("," in (recipe.device or ""), "A comparison runs on one device.", "Name one."),
        (any(map(uses_library, by_format.values())), "ModelOpt's own search shares no statistics.", "Drop --method."),
    )
    if problems := [Problem(cause, fix) for holds, cause, fix in obstacles if holds]:
        raise Refused.because(problems)
    plans = [make_plan(changed, model) for changed in by_format.values()]
    if problems := [Problem(f"{plan.recipe.format}: {p.cause}", p.fix) for plan in plans for p in plan.problems]:
        raise Refused.because(model.problems or problems)
    require_weights(model)
    return plans


def notices_of_all(plans: list[Plan]) -> list[Notice]:
    """The plans' notes and warnings, each once, and with its format's name unless it holds for all."""
    counts = Counter(notice for plan in plans for notice in set(plan.notices))
    named = (
        notice if counts[notice] == len(plans) else Notice(f"{plan.recipe.format}: {notice.text}", notice.warning)
        for plan in plans
        for notice in plan.notices
    )
    return list(dict.fromkeys(named))
