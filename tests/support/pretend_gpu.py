"""A second device that is really the CPU, but refuses to mix with it as CUDA does."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from weightsmith.algorithms.gptq_columns import round_one_by_one

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
CROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "__deepcopy__"}
INDEXING = {"__getitem__", "__setitem__"}
WAITING = {"item", "tolist", "cpu", "nonzero", "unique", "__bool__", "__float__", "__int__", "__index__"}


class PretendGpu(TorchFunctionMode):
    """The mark is on a tensor's storage, so that views and parameters share it."""

    operations = waits = 0  # the host waits for a real GPU whenever it needs a value from there
    bytes_moved = 0  # between the host and the GPU

    def __torch_function__(self, function, types, positional=(), named=None):
        named, name = dict(named or {}), getattr(function, "__name__", "")
        tensors = [value for value in tree_leaves((positional, named)) if isinstance(value, Tensor)]
        if name == "__get__":
            is_asked = function.__self__ is Tensor.device and is_marked(tensors[0])
            return GPU if is_asked else function(*positional)
        named.pop("pin_memory", None)
        if name == "pin_memory":
            assert not is_marked(tensors[0])
            return tensors[0]
        self.waits += name in WAITING and is_marked(tensors[0])
        if name == "numpy" and is_marked(tensors[0]):
            raise TypeError("a tensor on the GPU has no numpy()")
        asked = [
            value for value in (*positional[name == "to" :], named.get("device")) if isinstance(value, torch.device)
        ]
        if asked or name == "cpu":
            return self._placed(function, name, positional, named, asked[0] if asked else CPU)
        if name in ("to", "type_as") and len(tensors) == 2:
            return self._placed(function, "to", positional, named, GPU if is_marked(tensors[1]) else CPU)

        checked = tensors
        if name in INDEXING and is_marked(tensors[0]):  # indices may be on the CPU
            checked = [tensors[0], *(value for value in positional[2:] if isinstance(value, Tensor))]
        on_gpu = any(map(is_marked, checked))
        if on_gpu and name not in CROSS_DEVICES and any(t.ndim and not is_marked(t) and not t.is_meta for t in checked):
            raise RuntimeError(f"{name} was given tensors on two devices")
        result = function(*positional, **named)
        self.operations += on_gpu
        self.bytes_moved += (
            tensors[1].nbytes if name == "copy_" and is_marked(tensors[0]) != is_marked(tensors[1]) else 0
        )
        return marked(result) if on_gpu and name != "copy_" else result

    def _placed(self, function, name, positional, named, device):
        def real(value):
            return CPU if isinstance(value, torch.device) and value.type == "cuda" else value

        result = function(*map(real, positional), **{key: real(value) for key, value in named.items()})
        if not isinstance(result, Tensor):
            return result
        if name in ("to", "cpu") and is_marked(result) != (device.type == "cuda"):
            result = result.clone()
            self.bytes_moved += result.nbytes
        return marked(result) if device.type == "cuda" else result


@contextmanager
def pretend_gpu(capability=(7, 5), free=2**36, is_integrated=False):
    """Jobs choose it as their device. Like a CPU, a card of this age multiplies in float32."""
    event = SimpleNamespace(synchronize=lambda: None)
    stream = SimpleNamespace(wait_stream=lambda other: None, record_event=lambda: event)
    answers = {
        **dict.fromkeys(("Stream", "current_stream"), stream),
        **dict.fromkeys(("stream", "device"), nullcontext()),
        **dict.fromkeys(("reset_peak_memory_stats", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("get_per_process_memory_fraction", "set_per_process_memory_fraction"), 1.0),
        "get_device_name": "pretend",
        "get_device_capability": capability,
        "get_device_properties": SimpleNamespace(total_memory=2**36, is_integrated=is_integrated),
        "mem_get_info": (free, 2**36),
    }
    with (
        mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in answers.items()}),
        mock.patch("weightsmith.pipeline.device.choose_device", return_value=GPU),
        mock.patch("weightsmith.algorithms.gptq_solver._kernel", return_value=(round_one_by_one, None)),
        mock.patch.object(Tensor, "record_stream", lambda *_: None),
        PretendGpu() as device,
    ):
        yield device


def is_marked(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def marked(result):
    for tensor in (value for value in tree_leaves(result) if isinstance(value, Tensor)):
        tensor.untyped_storage().on_gpu = True
    return result
