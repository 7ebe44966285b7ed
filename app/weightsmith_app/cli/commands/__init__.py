"""The commands of `weightsmith`, each in its own file. Each returns its exit code, and its docstring is its help."""

import click

from weightsmith import Refused
from weightsmith.frontend import absolute, nearest

from ..compat import compat
from . import attach, cancel, chat, compare, convert, inspect, jobs, plan, run, verify, wizard

_COMMANDS = (
    compat,
    attach.attach,
    cancel.cancel,
    chat.chat,
    compare.compare,
    convert.convert,
    inspect.inspect,
    jobs.list_jobs,
    plan.plan,
    run.run,
    verify.verify,
    wizard.wizard,
)


class _WizardByDefault(click.Group):
    """A group of commands that passes any other first word to the wizard, as a model or a recipe."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] in (*self.commands, "-h", "--help", "--version"):
            return super().parse_args(ctx, args)
        is_name = args and "/" not in args[0] and not absolute(args[0]).exists()
        if is_name and (close := nearest(args[0], self.commands, cutoff=0.75)):
            raise Refused(f"There is no command '{args[0]}'.", f"Did you mean '{close}'?")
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
