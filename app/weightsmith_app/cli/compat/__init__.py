"""`weightsmith compat` takes the command lines of the scripts that weightsmith replaces, and runs them as recipes."""

import sys
from collections.abc import Sequence

import click

from weightsmith import Notice
from weightsmith.wording import printable

from ...command_line import equivalent_command
from ...options import take_access
from ..launch import start
from ..output import print_notice
from .convert_checkpoint import CONVERT_CHECKPOINT
from .edge_llm import EDGE_LLM
from .flags import SWITCH, Flag, Given
from .quantize import QUANTIZE
from .translation import Script, Translation

SCRIPTS = (CONVERT_CHECKPOINT, QUANTIZE, EDGE_LLM)
_AS_IN_CONVERT = "As in `weightsmith convert`"
_RUNNING = ("overwrite", "detach", "json", "traceback")
_ACCESS = {"token": None, "cache_dir": None, "offline": False, "trust_remote_code": False}
# weightsmith's own flags, which every script takes too.
OWN_FLAGS = (
    *(Flag(f"--{key}", _AS_IN_CONVERT, SWITCH) for key in (*_RUNNING, "no_verify", "offline", "trust_remote_code")),
    *(Flag(f"--{key}", _AS_IN_CONVERT) for key in ("token", "cache_dir", "gpu", "weight_order")),
    Flag("--method", _AS_IN_CONVERT, idle="these formats leave no choice of method"),
)


def translate(script: Script, words: Sequence[str]) -> Translation:
    given = Given(script.name, (*script.flags, *OWN_FLAGS), words)
    translation = Translation(given, take_access({key: given.take(key, unset) for key, unset in _ACCESS.items()}))
    translation.copy(gpu="gpu", weight_order="weight_order")
    translation.settings["verify"] = not given.take("no_verify")
    script.translate(translation)
    return translation


def _run(script: Script, words: Sequence[str]) -> int:
    translation = translate(script, words)
    recipe, given = translation.recipe, translation.given
    overwrite, detach, as_json, _ = (given.take(key, False) for key in _RUNNING)
    for notice in (*translation.notices, *(Notice(text, warning=True) for text in given.idle())):
        print_notice(notice)
    command = equivalent_command(recipe, translation.access, overwrite=overwrite)
    print(f"The same with weightsmith's own options:\n  {printable(command)}", file=sys.stderr)
    return start(recipe, translation.access, overwrite=overwrite, detach=detach, as_json=as_json)


def _command(script: Script) -> click.Command:
    return click.Command(
        script.name,
        callback=lambda words: _run(script, words),
        params=[click.Argument(["words"], nargs=-1, type=click.UNPROCESSED)],
        help=script.summary,
        add_help_option=False,
        context_settings={"ignore_unknown_options": True},
    )


compat = click.Group(
    "compat", [_command(script) for script in SCRIPTS], help="Convert with the flags of a script that this replaces."
)
