"""Runs a job in a forked process, and makes something go wrong at its Nth chance."""

import errno
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

import torch

from support.remote import Remote, connection_lost
from weightsmith import Failed
from weightsmith.models.linear import Linear

FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}
CHANCES = {
    "kill": {*FILE_EVENTS, "pwrite", "fsync", "forward"},
    "reboot": {"os.rename", "pwrite", "fsync"},
    "full disk": {"pwrite", "fsync", "os.mkdir", "os.rename"},
    "memory": {"forward", "preadv"},
    "download": {"fetch"},
}
DONE, FAILED, UNEXPLAINED = 0, 1, 2


class Saboteur:
    def __init__(self, kind, at, folder):
        self.kind, self.at, self.folder, self.count = kind, at, str(folder), 0
        self.unsynced, self.lock, self.pwrite = [], threading.RLock(), os.pwrite

    def install(self):
        sys.addaudithook(lambda event, about: event in FILE_EVENTS and self.folder in str(about) and self.chance(event))
        for name in ("pwrite", "preadv", "fsync"):
            setattr(os, name, self.watched(name, getattr(os, name)))
        Linear.forward = self.watched("forward", Linear.forward)
        fetch = Remote.fetch
        Remote.fetch = lambda remote, file, *more: (
            remote.local_path(file) or self.chance("fetch") or fetch(remote, file, *more)
        )

    def watched(self, name, function):
        def call(first, *more):
            with self.lock:
                self.chance(name)
                if name == "pwrite":
                    self.unsynced.append((os.dup(first), more[1], len(more[0])))
                if name == "fsync":
                    self.unsynced = [w for w in self.unsynced if not os.path.sameopenfile(w[0], first)]
                return function(first, *more)

        return call

    def chance(self, event):
        with self.lock:
            self.count += event in CHANCES[self.kind]
            if event not in CHANCES[self.kind] or self.count != self.at:
                return
            for descriptor, offset, length in self.unsynced if self.kind == "reboot" else ():
                self.pwrite(descriptor, bytes(length), offset)  # what was only in the page cache is gone
            if self.kind in ("kill", "reboot"):
                os.kill(os.getpid(), signal.SIGKILL)
            raise {
                "full disk": OSError(errno.ENOSPC, "No space left on device"),
                "memory": torch.OutOfMemoryError("CUDA out of memory"),
                "download": connection_lost(),
            }[self.kind]


def sabotaged(job, kind, at, folder):
    """Returns the exit code, and the chances that there were if the process lived to tell."""
    tally = Path(folder).with_suffix(".tally")
    tally.write_text("0")
    if not (pid := os.fork()):
        code, saboteur = UNEXPLAINED, Saboteur(kind, at, f"{folder}/")
        try:
            torch.set_num_threads(1)  # the parent's other threads do not exist here
            saboteur.install()
            job()
            code = DONE
        except Failed:
            code = FAILED
        except BaseException:
            traceback.print_exc()
        finally:
            tally.write_text(str(saboteur.count))
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), int(tally.read_text())
