"""The part of a plan that finds the calibration text and checks its start, without a tokenizer."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..calibration.data import (
    DEFAULT_LENGTH,
    DEFAULT_SAMPLES,
    FEWEST_TOKENS,
    NO_TOKENIZER,
    Data,
    columns_note,
    find_data,
    too_little,
)
from ..calibration.data_files import TABLE_ENDINGS, file_documents
from ..calibration.documents import BYTES_PER_TOKEN, Document, Tokens, estimated_tokens
from ..calibration.folders import Listing
from ..calibration.reservoir import up_to
from ..errors import Problem, Refused
from ..wording import listed, size

if TYPE_CHECKING:
    from .plan import Plan

SHORT_TEXT_ADVICE = "Calibration uses what there is. Give more text with --calib, or ask for fewer samples."
_COMMON_ENDINGS = {
    *TABLE_ENDINGS,
    *(".txt", ".md", ".mdx", ".rst", ".tex", ".html", ".xml", ".yaml", ".yml", ".toml", ".ipynb", ".sql", ".sh"),
    *(".py", ".js", ".jsx", ".ts", ".tsx", ".c", ".h", ".cpp", ".cu", ".cs", ".go", ".rs", ".java", ".rb", ".php"),
}


def settle_calibration(plan: "Plan") -> Iterator[Problem]:
    """Fills in the plan's data and its sizes, adds what is worth saying about it, and yields its problems."""
    settings, positions = plan.recipe.calibration, plan.model.positions
    if settings.length and settings.length > positions:
        cause = f"Samples of {settings.length} tokens are longer than the model's {positions} positions."
        yield Problem(cause, f"Use --calib-length {positions} or less.")
    samples, length = settings.samples or DEFAULT_SAMPLES, settings.length or min(DEFAULT_LENGTH, positions)
    try:
        plan.data = data = find_data(settings.model_copy(update={"samples": samples, "length": length}))
        plan.recipe = plan.recipe.model_copy(update={"calibration": data.settings})
        plan.warnings += [f"--calib-{name} has no effect on {data.settings.data}." for name in data.unused_settings]
        if not data.is_dataset:
            _check_text(plan, data, samples, length)
        elif not data.settings.column:
            plan.notes.append(f"The job finds the column of text in {data.settings.data} before it reads any weight.")
        else:
            plan.notes.append(columns_note(data.settings.data, [data.settings.column.strip().lower()]))
    except Refused as error:
        yield from error.problems


def _check_text(plan: "Plan", data: Data, samples: int, length: int) -> None:
    """Reads as much text as the samples take, and the first rows of each table."""
    name, asked = data.settings.data, samples * length
    start = list(up_to(data.plain_documents(), asked))
    tokens, needs_tokenizer = sum(map(estimated_tokens, start)), not all(isinstance(d, Tokens) for d in start)
    most_tokens = tokens * BYTES_PER_TOKEN if needs_tokenizer else tokens  # no token is shorter than a byte
    if tokens < FEWEST_TOKENS and most_tokens < asked:
        raise too_little(name, max(round(tokens), bool(start)))
    if needs_tokenizer and not plan.model.has_tokenizer and plan.model.headers:
        raise Refused(*NO_TOKENIZER)
    if data.listing and data.kind == "folder":
        plan.notes.append(_folder_note(name, data.listing))
        start += _first_rows(data.listing, data.settings.column)
    if columns := list(dict.fromkeys(column for document in start for column in document.columns)):
        plan.notes.append(columns_note(name, columns))
    if tokens < asked:
        held = f"about {float(f'{tokens:.2g}'):,.0f}" if needs_tokenizer else f"{tokens:,}"
        plan.warnings.append(
            f"The text of {name} has {held} tokens, fewer than the {samples} x {length} asked for. {SHORT_TEXT_ADVICE}"
        )


def _first_rows(listing: Listing, column: str | None) -> Iterator[Document]:
    tables = (file for file in listing.files if file.ending in TABLE_ENDINGS and not file.is_plain_text)
    return filter(None, (next(file_documents(file, column), None) for file in tables))


def _folder_note(name: str, listing: Listing) -> str:
    """Says which kinds of file are read. Notes are published, so it names no file, and no unusual ending."""
    sizes = Counter[str]()
    for file in listing.files:
        sizes[file.ending if file.ending in _COMMON_ENDINGS else "other files"] += file.size
    kinds = [f"{size(total)} of {ending}" for ending, total in sizes.most_common()]
    skipped = f" It skips {listing.not_text} file(s) that are binary or not UTF-8." * bool(listing.not_text)
    return f"Calibration draws from {len(listing.files)} file(s) in {name}: {listed(kinds, 'and', most=5)}.{skipped}"
