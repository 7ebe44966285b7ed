"""Stopping a conversion halfway, and seeing where the next one starts."""

import pytest

from support.checkpoints import convert
from weightsmith import Progress


def interrupted(model, out, at=4, **settings):
    def listen(event):
        if isinstance(event, Progress) and (event.stage, event.done) == ("convert", at):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(model, out, on_event=listen, **settings)


def first_step(model, out, **settings):
    events = []
    convert(model, out, on_event=events.append, **settings)
    return next(event.done for event in events if getattr(event, "stage", "") == "convert")
