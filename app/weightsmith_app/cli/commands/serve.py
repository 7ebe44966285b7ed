"""The command `weightsmith serve`."""

import signal
import sys

import click

import weightsmith

from ... import options
from ..output import print_json, print_text, progress_display


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--print", "only_prints", is_flag=True, help="Print the command, and start nothing.")
@click.option("--port", metavar="N", type=int, help="Default: the first free one from 8000 on.")
@click.option("--program", metavar="PATH", help="The runtime's program or its environment, if it is not found.")
@click.option("--trust-remote-code", is_flag=True, help="Let the runtime run the Python code in the folder.")
@options.reporting
def serve(
    folder: str, only_prints: bool, port: int | None, program: str | None, trust_remote_code: bool, as_json: bool
) -> int:
    """Start a checkpoint's runtime on localhost. Ctrl+C stops it."""
    plan = weightsmith.plan_serving(folder, port=port, program=program, trust_remote_code=trust_remote_code)
    if only_prints and as_json:
        print_json(plan.as_json())
    elif only_prints:
        print_text(plan.command)
    if plan.install and not plan.program:
        sys.stdout.flush()
        ways = f"To install {plan.runtime}:\n  {plan.install}\nOr to serve it with Docker:\n  {plan.docker}"
        print_text(ways, file=sys.stderr)
    if only_prints:
        return 0
    for number in (signal.SIGTERM, signal.SIGHUP):  # the server ends with this command, however that is stopped
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with progress_display() as show:
        server = weightsmith.serve(plan, on_event=show)
    with server:
        if as_json:
            print_json(plan.as_json() | {"url": server.url, "curl": server.curl, "log": str(server.log_path)})
        else:
            print_text(f"{plan.runtime} answers at {server.url}. Ctrl+C stops it. Try it with:\n  {server.curl}")
        sys.stdout.flush()
        server.wait()
    return 0
