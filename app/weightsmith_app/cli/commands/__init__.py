"""The commands of `weightsmith`, each in its own file. Each returns its exit code, and its docstring is its help."""

import click

from weightsmith import Refused
from weightsmith.frontend import absolute, nearest
from weightsmith.wording import listed

from ..compat import compat
from ..session import has_terminal
from . import attach, cancel, chat, compare, convert, eval, inspect, jobs, plan, push, run, serve, verify, wizard

_SYNONYMS = {"quantize": "convert", "upload": "push", "publish": "push", "evaluate": "eval", "generate": "chat"}
_COMMANDS = (
    compat,
    attach.attach,
    cancel.cancel,
    chat.chat,
    compare.compare,
    convert.convert,
    eval.evaluate,
    inspect.inspect,
    jobs.list_jobs,
    plan.plan,
    push.push,
    run.run,
    serve.serve,
    verify.verify,
    wizard.wizard,
)


class _WizardByDefault(click.Group):
    """A group of commands that passes any other first word to the wizard, as a model or a recipe."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] in (*self.commands, "-h", "--help", "--version"):
            return super().parse_args(ctx, args)
        word = args[0] if args else "-"
        if "/" not in word and not word.startswith("-") and not absolute(word).exists():
            # A lone word may be a Hub id, such as gpt2. The wizard takes no second one.
            cannot_be_a_model = not has_terminal() or any(not other.startswith("-") for other in args[1:2])
            close = _SYNONYMS.get(word.lower()) or nearest(
                word.lower(), self.commands, 0.5 if cannot_be_a_model else 0.75
            )
            if close or (cannot_be_a_model and not word.lower().endswith((".yaml", ".yml"))):
                fix = (
                    f"Did you mean '{close}'?" if close else f"The commands are {listed(sorted(self.commands), 'and')}."
                )
                raise Refused(f"There is no command '{word}'.", fix)
        return super().parse_args(ctx, ["wizard", *args])


@click.group(
    cls=_WizardByDefault,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="weightsmith")
def cli() -> None:
    """Turn a language model into a checkpoint ready to serve on NVIDIA GPUs.

    Without a command, opens the wizard: weightsmith [MODEL | RECIPE]
    """
