"""Puts a new measurement into the report and the card of an output."""

from collections.abc import Callable, Mapping
from pathlib import Path

from ..events import Listener, Notice
from ..files import write_atomically
from ..output_folder import digest_of, was_edited
from ..planning.output.card import CARD_FILE, with_quality, with_tasks
from ..report import Quality, Report, TaskScore


def record_quality(folder: Path, quality: Quality, listen: Listener) -> None:
    """Records a verification. The name of the user's own text is left out, like every local path."""
    public = quality if quality.text == "builtin" else quality.model_copy(update={"text": "a local text"})
    report = Report.load(folder).with_quality(public)
    _record(folder, report, lambda card: with_quality(card, public, report.format), listen)


def record_tasks(folder: Path, scores: Mapping[str, TaskScore], listen: Listener) -> None:
    """Records the scores on some tasks. Those on other tasks stay."""
    report = Report.load(folder)
    report.tasks |= scores
    _record(folder, report, lambda card: with_tasks(card, report.tasks), listen)


def _record(folder: Path, report: Report, update: Callable[[bytes], bytes], listen: Listener) -> None:
    """A read-only folder stays as it is."""
    card = folder / CARD_FILE
    try:
        if card.is_file():
            is_ours = not was_edited(folder, CARD_FILE, report)
            write_atomically(card, update(card.read_bytes()))
            if is_ours:
                report.files[CARD_FILE] = card.stat().st_size
                report.digests |= {CARD_FILE: digest_of(card)} if report.digests else {}
        report.save(folder)
    except OSError as error:
        listen(Notice(f"The report and the card in {folder} were not updated: {error.strerror}.", warning=True))
