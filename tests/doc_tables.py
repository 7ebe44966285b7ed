"""Write the docs' tables that follow from the code. Each stands between two comments that name it."""

import re
from pathlib import Path

from weightsmith.formats.catalogue import FORMATS
from weightsmith.hardware import known_cards
from weightsmith.models.declared import FAMILIES
from weightsmith.planning.runtimes.support import RUNTIMES, generation_of

DOCS = Path(__file__).parents[1] / "docs"
NO_REFERENCE = "**none**"
SHORT = {"modelopt": "MO", "compressed-tensors": "CT", "trtllm-ranks": "ranks", "gpt-oss": "OSS"}


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def families():
    def row(family):
        ranks = "TensorRT-LLM" if family.has_rank_reference else NO_REFERENCE
        return (
            family.title,
            ", ".join(name for name in RUNTIMES if name in family.runtimes),
            family.native.title if family.native else "",
            family.reference or NO_REFERENCE,
            ranks if "trtllm-engine" in family.runtimes else "no rank files",
        )

    header = ("Family", "Runtimes", "`--native` writes", "Logits checked against", "Rank files checked against")
    return table(header, map(row, FAMILIES))


def runtimes():
    def cell(runtime, name):
        if name not in runtime.formats:
            return ""
        limited = "*" if name in runtime.experts else ""
        return ", ".join(SHORT[target] for target in runtime.formats[name].targets) + limited

    rows = ((f"`{name}`", *(cell(runtime, name) for runtime in RUNTIMES.values())) for name in FORMATS)
    return table(("Format", *(f"`{name}`" for name in RUNTIMES)), rows)


def gpus():
    by_generation = {}
    for card in known_cards().values():
        cell = f"{card.name} ({card.gib:g}){'*' * (card.source != 'unverified')}"
        by_generation.setdefault(card.capability, []).append(cell)
    rows = ((f"sm{n}", generation_of(n) or "", ", ".join(cards)) for n, cards in sorted(by_generation.items()))
    return table(("Capability", "Generation", "Cards (GiB)"), rows)


def kernels():
    servers = [runtime for runtime in RUNTIMES.values() if not runtime.is_transformers]
    rows = [
        (f"`{name}`", *(f"`{r.formats[name].gpus}`" if name in r.formats else "" for r in servers)) for name in FORMATS
    ]
    dates = [("Release", *(r.release for r in servers)), ("Read in", *(r.checked for r in servers))]
    return table(("Format", *(f"`{r.name}`" for r in servers)), rows + dates)


def refreshed(text):
    tables = {"families": families, "runtimes": runtimes, "gpus": gpus, "kernels": kernels}
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", lambda m: m[1] + tables[m[2]]() + m[3], text, flags=re.S
    )


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page.read_text()))
