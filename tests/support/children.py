"""Finds the processes that a test has started."""

from contextlib import suppress

import psutil


def running_children(module):
    """The children whose command line names a module. One that ends while it is being read is left out."""
    found = []
    for process in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found += [process] if module in " ".join(process.cmdline()) else []
    return found
