"""Draws an offer, which is a format with a layout: which layers go to which GPU, and what fills the fullest one."""

from collections.abc import Iterable

from rich.text import Text

from weightsmith.frontend import Offer
from weightsmith.wording import size

from ...drawing import ACCENT, FAINT, GOOD, VERDICT_STYLES, Words, bar, joined, lines, plain, table_rows, verdict

_MOST_GPUS_DRAWN = 16
_PARTS = (("weights", "█", ACCENT), ("cache", "▓", "magenta"), ("reserve", "▒", "blue"))


def recommended(reason: str) -> Text:
    return joined(("Recommended: ", f"bold {GOOD}"), reason)


def brief(offer: Offer) -> str:
    """Say why an offer is unavailable, in few enough words for its row."""
    return (
        offer.problems[0]
        .cause.rpartition("this model: ")[2]
        .replace(offer.plan.model.repository.name, "the source")
        .rstrip(".")
    )


def memory_cells(offer: Offer, others: Iterable[Offer], width: int) -> list[Words]:
    """Return a bar, a size and a verdict for the fullest GPU. With no GPU named, the bars compare the weights."""
    stage, capacity, word = offer.footprint.fullest, offer.footprint.capacity, offer.footprint.verdict
    if capacity and word:
        return [bar(stage.total / capacity, width, VERDICT_STYLES[word]), size(stage.total), verdict(word)]
    heaviest = max(other.footprint.fullest.weights for other in others if not other.problems)
    return [bar(stage.weights / heaviest, width, ACCENT), size(stage.total), ""]


def layer_map(offer: Offer, width: int, *, each_gpu: bool = False) -> Text:
    tp, count = offer.recipe.tp, offer.plan.model.architecture.layers
    each_gpu, rows = each_gpu and offer.gpus <= _MOST_GPUS_DRAWN, []
    for index, stage in enumerate(offer.footprint.stages):
        start = stage.layers.start * width // count
        stop = max(stage.layers.stop * width // count, start + 1)
        strip = joined(("·" * start, FAINT), ("■" * (stop - start), ACCENT), ("·" * (width - stop), FAINT))
        span = f"{stage.layers.start + 1}-{stage.layers.stop}"
        gpus = range(index * tp, (index + 1) * tp)
        if each_gpu:
            rows += [(f"GPU {gpu}", strip, span, f"{gpu % tp + 1}/{tp}" if tp > 1 else "") for gpu in gpus]
        else:
            share = f", each GPU has 1/{tp} of each" if tp > 1 else ", whole"
            label = f"GPU {gpus[0]}-{gpus[-1]}" if tp > 1 else f"GPU {gpus[0]}"
            rows.append((label, strip, f"layers {span}{share}", ""))
    top = [[plain(word, FAINT) for word in ("", "Layers", "", "Slice" if tp > 1 else "")]] if each_gpu else []
    return lines(table_rows([*top, *rows], gap=1 if each_gpu else 2))


def memory_breakdown(offer: Offer, width: int) -> Text:
    stage, capacity = offer.footprint.fullest, offer.footprint.capacity
    scale, strip, rows = width / max(capacity or 0, stage.total), Text(), []
    for name, mark, style in _PARTS:
        amount = getattr(stage, name)
        strip.append(mark * min(max(round(amount * scale), 1), width - len(strip)), style)
        rows.append((joined((mark, style), " ", "KV cache" if name == "cache" else name.capitalize()), size(amount)))
    strip.append("·" * (width - len(strip)), FAINT)
    if capacity:
        room = capacity - stage.total
        rows.append((joined(("· ", FAINT), "Free") if room >= 0 else plain("  Too much by", "red"), size(abs(room))))
    return lines([strip, *table_rows(rows, right=[1])])
