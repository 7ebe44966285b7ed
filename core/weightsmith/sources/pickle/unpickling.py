"""A pickle as plain data. Where it would import or call something, a record of that request stands instead.

Python's own unpickler, even with every class replaced, lets a few bytes exhaust the memory or the stack.
"""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, cast

from ...wording import size

LARGEST_PICKLE = 100 * 2**20  # the description alone: a tensor's bytes lie outside it
_MOST_AXES = 16
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """An object that the pickle would make by calling `name`, and what it would then put into it."""

    name: object
    arguments: Any = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


class _Limited:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._left = stream, LARGEST_PICKLE

    def read(self, count: int) -> bytes:
        self._spend(count)
        return self._stream.read(count)

    def readline(self) -> bytes:
        line = self._stream.readline(self._left + 1)
        self._spend(len(line))
        return line

    def _spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise ValueError(f"its pickle is longer than the limit of {size(LARGEST_PICKLE)}")


def unpickle(stream: IO[bytes]) -> Any:
    """Reads a pickle as plain data.

    A class or function is given as its dotted name, a set as a list, and a persistent id as a call of `None`.
    """
    machine = _Machine()
    for opcode, argument, _ in pickletools.genops(cast(IO[bytes], _Limited(stream))):
        machine.step(opcode.name, argument)
    return machine.stack.pop()


def entries(value: object) -> dict[Any, Any]:
    """The entries of a dict, or of any pickled object that is filled like one."""
    return value.items if isinstance(value, Call) else value if isinstance(value, dict) else {}


def whole_numbers(values: object) -> tuple[int, ...]:
    if isinstance(values, Call) and values.name == "torch.Size":
        (values,) = values.arguments
    if not isinstance(values, tuple | list) or len(values) > _MOST_AXES:
        raise ValueError("a shape is not a short list")
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a size is not a whole number")
    return tuple(values)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a name is not text")
    return value


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "MARK":
                self._marks.append(len(self.stack))
            case "SETITEM" | "SETITEMS":
                pairs = _as_dict(self._take(2 if opcode == "SETITEM" else None))
                entries(self.stack[-1]).update(pairs)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                more = self._take(1 if opcode == "APPEND" else None)
                if isinstance(self.stack[-1], list):
                    self.stack[-1] += more
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP" | "POP_MARK":
                self._take(1 if opcode == "POP" else None)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                self.stack.append(self._value(opcode, argument))

    def _value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "TUPLE" | "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(_TUPLES.get(opcode)))
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                return [] if opcode.startswith("EMPTY") else self._take(None)
            case "EMPTY_DICT" | "DICT":
                return _as_dict(self._take(None) if opcode == "DICT" else [])
            case "GLOBAL":
                return argument.replace(" ", ".")
            case "STACK_GLOBAL":
                return ".".join(text(part)[:200] for part in self._take(2))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return Call(*self._take(3 if opcode == "NEWOBJ_EX" else 2)[:2])
            case "BINPERSID":
                return Call(None, self.stack.pop())
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if any(kind in opcode for kind in _LITERALS):
            return argument
        raise ValueError(f"its pickle has the instruction {opcode}, which no checkpoint needs")

    def _take(self, count: int | None) -> list[Any]:
        """Pops `count` values from the stack, or with no count all of them since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its pickle is out of order")
        taken, self.stack[start:] = self.stack[start:], []
        return taken


def _as_dict(flat: list[Any]) -> dict[Any, Any]:
    """Builds a dict from alternating keys and values.

    A tuple is wrapped as a key, since hashing it would follow its nesting to any depth.
    """
    keys = (Call("tuple", key) if isinstance(key, tuple | list) else key for key in flat[::2])
    return dict(zip(keys, flat[1::2], strict=True))
