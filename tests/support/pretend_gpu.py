"""A second device that is really the CPU, but refuses to mix with it as CUDA does."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
CROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "__deepcopy__"}
INDEXING = {"__getitem__", "__setitem__"}


class PretendGpu(TorchFunctionMode):
    """The mark is on a tensor's storage, so that views and parameters share it."""

    operations = 0

    def __torch_function__(self, function, types, positional=(), named=None):
        named, name = dict(named or {}), getattr(function, "__name__", "")
        tensors = [value for value in tree_leaves((positional, named)) if isinstance(value, Tensor)]
        if name == "__get__":
            is_asked = function.__self__ is Tensor.device and is_marked(tensors[0])
            return GPU if is_asked else function(*positional)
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
        return marked(result) if on_gpu and name != "copy_" else result

    def _placed(self, function, name, positional, named, device):
        def real(value):
            return CPU if isinstance(value, torch.device) and value.type == "cuda" else value

        result = function(*map(real, positional), **{key: real(value) for key, value in named.items()})
        if not isinstance(result, Tensor):
            return result
        if name in ("to", "cpu") and is_marked(result) != (device.type == "cuda"):
            result = result.clone()
        return marked(result) if device.type == "cuda" else result


def is_marked(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def marked(result):
    for tensor in (value for value in tree_leaves(result) if isinstance(value, Tensor)):
        tensor.untyped_storage().on_gpu = True
    return result
