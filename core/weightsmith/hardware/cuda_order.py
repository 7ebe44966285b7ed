"""Asks the CUDA driver which GPUs it shows, and in what order.

This file also runs as a script, which does the asking: a process that has started CUDA can no longer fork workers
that use it, and would keep today's CUDA_VISIBLE_DEVICES for good.
"""

import ctypes
import subprocess
import sys
from functools import cache
from uuid import UUID

_SECONDS_TO_ANSWER = 20


@cache
def cuda_uuids(visible_devices: str | None, device_order: str | None) -> tuple[str, ...] | None:
    """The UUIDs of `cuda:0`, `cuda:1` and so on, or None if CUDA does not start.

    The arguments are the values of CUDA's two variables. They only key the cache, since the script inherits them.
    """
    command = [sys.executable, "-I", "-S", __file__]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_SECONDS_TO_ANSWER)
    except (OSError, subprocess.SubprocessError):
        return None
    return tuple(answer.stdout.split())


def _print_uuids() -> None:
    cuda, count, device, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int(), (ctypes.c_char * 16)()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for index in range(count.value):
        # The second version of this call gives a MIG slice's own UUID, and not its card's.
        if cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid_v2(uuid, device):
            sys.exit(1)
        print(UUID(bytes=uuid.raw))


if __name__ == "__main__":
    _print_uuids()
