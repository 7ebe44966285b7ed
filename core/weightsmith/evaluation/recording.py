"""Puts a new measurement into the report and the card of an output."""

from pathlib import Path

from ..events import Listener, Notice
from ..files import write_atomically
from ..output_folder import digest_of, was_edited
from ..planning.output.card import CARD_FILE, with_quality
from ..report import Quality, Report


def record_quality(folder: Path, quality: Quality, listen: Listener) -> None:
    """The name of the user's own text is left out, like every local path. A read-only folder stays as it is."""
    public = quality if quality.text == "builtin" else quality.model_copy(update={"text": "a local text"})
    report, card = Report.load(folder).with_quality(public), folder / CARD_FILE
    try:
        if card.is_file():
            is_ours = not was_edited(folder, CARD_FILE, report)
            write_atomically(card, with_quality(card.read_bytes(), public))
            if is_ours:
                report.files[CARD_FILE], report.digests[CARD_FILE] = card.stat().st_size, digest_of(card)
        report.save(folder)
    except OSError as error:
        listen(Notice(f"The report and the card in {folder} were not updated: {error.strerror}.", warning=True))
