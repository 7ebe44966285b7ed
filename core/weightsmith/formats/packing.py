"""Packs codes into bytes and back, in each of the orders that runtimes read. Codes are [out, in]."""

import torch
from torch import Tensor

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _join_nibbles(nibbles: Tensor) -> Tensor:
    """Two values to a byte along the last axis, the first in the low half."""
    nibbles = nibbles.to(torch.uint8) & 15
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _split_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)


def _signed(nibbles: Tensor) -> Tensor:
    return (nibbles ^ 8).float() - 8


def pack_fp4(codes: Tensor) -> Tensor:
    sizes = codes.abs()
    index = (2 * sizes).minimum(sizes + 2).minimum(sizes / 2 + 4)  # the three slopes of the grid; a search is slower
    return _join_nibbles(index.to(torch.uint8) | codes.signbit().view(torch.uint8) << 3)


def unpack_fp4(packed: Tensor) -> Tensor:
    magnitudes = torch.tensor(_FP4_MAGNITUDES, device=packed.device)
    return torch.cat((magnitudes, -magnitudes))[_split_nibbles(packed).int()]


def pack_row_pairs(codes: Tensor) -> Tensor:
    """ModelOpt's INT4: two output rows to a byte."""
    return _join_nibbles(codes.to(torch.int8).T).T


def unpack_row_pairs(packed: Tensor) -> Tensor:
    return _signed(_split_nibbles(packed.view(torch.uint8).T)).T


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """compressed-tensors: codes made unsigned, then packed along the input into 32-bit words, lowest first."""
    unsigned = torch.nn.functional.pad(codes + 2 ** (bits - 1), (0, -codes.shape[1] % (32 // bits))).to(torch.uint8)
    packed = _join_nibbles(unsigned) if bits == 4 else unsigned
    return packed.flatten().view(torch.int32).view(len(codes), -1)


def unpack_words(packed: Tensor, bits: int, width: int) -> Tensor:
    unsigned = packed.flatten().contiguous().view(torch.uint8).view(len(packed), -1)
    values: Tensor = (_split_nibbles(unsigned) if bits == 4 else unsigned)[:, :width].float() - 2 ** (bits - 1)
    return values


def _kernel_order(values: Tensor, bits: int, order: str, *, undo: bool = False) -> Tensor:
    """Puts codes [out, in] into one of TensorRT-LLM's weight-only byte orders. Each step reshapes and swaps axes."""
    height, width = values.shape
    lanes = 16 // bits
    shuffle_inputs = ((-1, lanes, 4, 2), (1, 2))
    interleave_rows = ((height // lanes, lanes, width // 64, 64), (1, 2))
    evens_first = ((-1, lanes, 2), (1, 2))
    moves = {
        "plain": [],
        "hopper": [shuffle_inputs, evens_first],
        "ampere": [shuffle_inputs, interleave_rows, evens_first],
    }
    for shape, (first, second) in reversed(moves[order]) if undo else moves[order]:
        sizes = list(shape)
        if undo:
            sizes[first], sizes[second] = sizes[second], sizes[first]
        values = values.reshape(sizes).transpose(first, second)
    return values.reshape(height, width)


def pack_for_kernel(codes: Tensor, bits: int, order: str) -> Tensor:
    offset = 0 if order == "plain" else 2 ** (bits - 1)
    values = _kernel_order((codes.to(torch.int16) + offset).to(torch.uint8), bits, order)
    # The shape is only a label: the loader expects [in, out].
    return (_join_nibbles(values) if bits == 4 else values).reshape(codes.shape[1], -1).view(torch.int8)


def unpack_from_kernel(packed: Tensor, bits: int, order: str) -> Tensor:
    width, raw = len(packed), packed.view(torch.uint8)
    values = _kernel_order((_split_nibbles(raw) if bits == 4 else raw).reshape(-1, width), bits, order, undo=True)
    half: int = 2 ** (bits - 1)
    return (values ^ half if order == "plain" else values).float() - half
