"""Draws an offer, which is a format with a layout: which layers go to which GPU, and what fills the fullest one."""

from rich.text import Text

from weightsmith.frontend import FORMATS, Offer
from weightsmith.wording import size

from ...drawing import ACCENT, FAINT, GOOD, joined, lines, plain, table_rows

_MOST_GPUS_DRAWN = 16
_PARTS = (
    ("weights", "Weights", "█", ACCENT),
    ("cache", "KV cache", "▓", "magenta"),
    ("reserve", "The server itself", "▒", "blue"),
)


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


def weight_bits(format: str) -> int:
    scheme = FORMATS[format].scheme
    return int(scheme.weights.element[-1]) if scheme else 16


def memory_needed(offer: Offer) -> str:
    """Say what fills the fullest GPU and whether that fits, as the rest of a sentence."""
    stage, capacity = offer.footprint.fullest, offer.footprint.capacity
    who = "the fullest GPU" if offer.recipe.pp > 1 else "each GPU" if offer.gpus > 1 else "the GPU"
    share = f" of its {size(capacity)}" if capacity else ""
    parts = f"{size(stage.weights)} for weights, {size(stage.cache)} for KV cache, {size(stage.reserve)} for the server"
    ending = ("", " That leaves little to spare.", f" That is {size(abs(stage.total - (capacity or 0)))} too much.")
    return f"{who} needs about {size(stage.total)}{share}: {parts}.{ending[offer.shortfall]}"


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
            share = f", each cut into {tp} slices" if tp > 1 else ", whole"
            label = f"GPU {gpus[0]}-{gpus[-1]}" if tp > 1 else f"GPU {gpus[0]}"
            rows.append((label, strip, f"layers {span}{share}", ""))
    top = [[plain(word, FAINT) for word in ("", "Layers", "", "Slice" if tp > 1 else "")]] if each_gpu else []
    return lines(table_rows([*top, *rows], gap=1 if each_gpu else 2))


def memory_breakdown(offer: Offer, width: int) -> Text:
    stage, capacity = offer.footprint.fullest, offer.footprint.capacity
    scale, strip, rows = width / max(capacity or 0, stage.total), Text(), []
    for name, title, mark, style in _PARTS:
        amount = getattr(stage, name)
        strip.append(mark * min(max(round(amount * scale), 1), width - len(strip)), style)
        rows.append((joined((mark, style), " ", title), size(amount)))
    strip.append("·" * (width - len(strip)), FAINT)
    if capacity:
        room = capacity - stage.total
        rows.append((joined(("· ", FAINT), "Free") if room >= 0 else plain("  Too much by", "red"), size(abs(room))))
    return lines([strip, *table_rows(rows, right=[1])])
