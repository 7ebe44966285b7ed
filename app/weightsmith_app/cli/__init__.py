"""The entry point of the `weightsmith` command. It turns errors into messages and exit codes."""

import atexit
import gc
import sys

from weightsmith import Refused, WeightsmithError
from weightsmith.frontend import first_line

from .session import is_plainly_for_the_wizard, open_wizard


def _skip_the_last_collection() -> None:
    """Skip the garbage collection at exit, which takes a quarter of a second once torch is loaded.

    Triton needs that collection, or it prints pages of "leaks".
    """
    if "triton" not in sys.modules:
        gc.freeze()


def _run_command() -> int:
    import click

    from .commands import cli

    try:
        return cli.main(prog_name="weightsmith", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        raise KeyboardInterrupt from None


def main() -> None:
    """Run the command. It exits 0 when done, 2 if refused before the work, 1 if the work failed, 130 if interrupted."""
    atexit.register(_skip_the_last_collection)
    try:
        if is_plainly_for_the_wizard(sys.argv[1:]):
            sys.exit(open_wizard(next(iter(sys.argv[1:]), None)))
        sys.exit(_run_command())
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if "--traceback" in sys.argv:
            raise
        from .output import print_error

        unexpected = f"Unexpected {type(error).__name__}: {first_line(error)}. Add --traceback for the details."
        print_error(str(error) if isinstance(error, WeightsmithError) else unexpected)
        sys.exit(2 if isinstance(error, Refused) else 1)
