"""Finds the calibration text and checks its start, without a tokenizer."""

from collections import Counter
from collections.abc import Iterator

from ..data.data_files import TABLE_ENDINGS, file_documents
from ..data.documents import BYTES_PER_TOKEN, Document, Tokens, estimated_tokens
from ..data.folders import Listing
from ..data.origin import (
    DEFAULT_LENGTH,
    DEFAULT_SAMPLES,
    FEWEST_TOKENS,
    NO_TOKENIZER,
    Data,
    columns_note,
    find_data,
    too_little,
)
from ..data.reservoir import up_to
from ..errors import Refused
from ..recipe import Calibration
from ..sources.model import Model
from ..wording import listed, size
from .messages import Messages

SHORT_TEXT_ADVICE = "Calibration uses what there is. Give more text with --calib, or ask for fewer samples."
_COMMON_ENDINGS = {
    *TABLE_ENDINGS,
    *(".txt", ".md", ".mdx", ".rst", ".tex", ".html", ".xml", ".yaml", ".yml", ".toml", ".ipynb", ".sql", ".sh"),
    *(".py", ".js", ".jsx", ".ts", ".tsx", ".c", ".h", ".cpp", ".cu", ".cs", ".go", ".rs", ".java", ".rb", ".php"),
}


def find_calibration(settings: Calibration, model: Model) -> tuple[Data | None, Messages]:
    """The calibration data with its sizes filled in, or None if it cannot be found, and what there is to say of it."""
    positions, data, said = model.positions, None, Messages()
    if settings.length and settings.length > positions:
        cause = f"Samples of {settings.length} tokens are longer than the model's {positions} positions."
        said += Messages.problem(cause, f"Use --calib-length {positions} or less.")
    samples, length = settings.samples or DEFAULT_SAMPLES, settings.length or min(DEFAULT_LENGTH, positions)
    try:
        data = find_data(settings.model_copy(update={"samples": samples, "length": length}))
        name, column = data.settings.data, data.settings.column
        said += Messages.of(warnings=(f"--calib-{key} has no effect on {name}." for key in data.unused_settings))
        if not data.is_dataset:
            said += _check_text(model, data, samples, length)
        elif not column:
            said += Messages.note(f"The job finds the column of text in {name} before it reads any weight.")
        else:
            said += Messages.note(columns_note(name, [column.strip().lower()]))
    except Refused as error:
        said += Messages.of(error.problems)
    return data, said


def _check_text(model: Model, data: Data, samples: int, length: int) -> Messages:
    """Reads as much text as the samples take, and the first rows of each table."""
    said = Messages()
    name, asked = data.settings.data, samples * length
    start = list(up_to(data.plain_documents(), asked))
    tokens, needs_tokenizer = sum(map(estimated_tokens, start)), not all(isinstance(d, Tokens) for d in start)
    most_tokens = tokens * BYTES_PER_TOKEN if needs_tokenizer else tokens  # no token is shorter than a byte
    if tokens < FEWEST_TOKENS and most_tokens < asked:
        raise too_little(name, max(round(tokens), bool(start)))
    if needs_tokenizer and not model.has_tokenizer and model.headers:
        raise Refused(*NO_TOKENIZER)
    if data.listing and data.kind == "folder":
        said += Messages.note(_folder_note(name, data.listing))
        start += _first_rows(data.listing, data.settings.column)
    if columns := list(dict.fromkeys(column for document in start for column in document.columns)):
        said += Messages.note(columns_note(name, columns))
    if tokens < asked:
        held = f"about {float(f'{tokens:.2g}'):,.0f}" if needs_tokenizer else f"{tokens:,}"
        said += Messages.warning(
            f"The text of {name} has {held} tokens, fewer than the {samples} x {length} asked for. {SHORT_TEXT_ADVICE}"
        )
    return said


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
