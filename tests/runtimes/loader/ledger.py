"""A record of where each tensor of a checkpoint went while a runtime loaded it."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class Ledger(TorchDispatchMode):
    """It follows values through every torch operation, so it needs no knowledge of how a loader renames tensors.

    A tensor is consumed if its values reach a parameter or a buffer. A parameter is filled if values from the files
    reach it and each of its elements is written.
    """

    def __init__(self):
        super().__init__()
        self.offered, self.consumed, self.unfilled = [], set(), []
        self._origins = {}  # by a storage's address: the checkpoint's tensors that its values came from
        self._written = {}  # by a parameter's address: a flag for each element
        self._alive = []  # a freed storage's address would be used again
        self._last_scalar = set()

    def offer(self, weights):
        """Pass a loader's stream of named tensors through."""
        for name, stored in weights:
            tensor = stored.clone()  # those of one file may share a storage
            self.offered.append(name)
            self._note(tensor, {name})
            yield name, tensor

    @contextmanager
    def watching(self, model, label=""):
        """`label` comes before the names of this model's unfilled parameters."""
        self._alive += [parameter.data for parameter in model.parameters()]
        for tensor in self._alive:
            elements = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._written[_address(tensor)] = torch.zeros(elements, dtype=torch.bool)
        with self:
            yield
        for tensor in (*model.parameters(), *model.buffers()):
            self.consumed |= self._origins.get(_address(tensor), set())
        for name, parameter in model.named_parameters():
            flags = self._flags(parameter)
            if parameter.numel() and not (_address(parameter) in self._origins and (flags is None or flags.all())):
                self.unfilled.append(label + name)
        for record in (self._alive, self._origins, self._written):
            record.clear()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.is_view:
            return result
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        origins = set().union(*(self._origins.get(_address(tensor), ()) for tensor in inputs))
        if operation is torch.ops.aten._local_scalar_dense.default:  # as in `parameter.fill_(tensor.item())`
            self._last_scalar = origins
        elif operation is torch.ops.aten.fill_.Scalar:
            origins, self._last_scalar = origins | self._last_scalar, set()
        for output in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            self._note(output, origins)
            if (flags := self._flags(output)) is not None:
                flags.fill_(True)
        return result

    def _note(self, tensor, origins):
        if origins:
            self._origins.setdefault(_address(tensor), set()).update(origins)
            self._alive.append(tensor)

    def _flags(self, view):
        flags = self._written.get(_address(view))
        return None if flags is None else flags.as_strided(view.shape, view.stride(), view.storage_offset())
