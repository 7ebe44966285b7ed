"""The innermost step of the GPTQ solver as one Triton kernel. In torch, each column would launch six or more.

Triton compiles annotations as the arguments' types, so its functions have none but its own.
"""

import triton
import triton.language as tl

from ..formats.quantize import FLOAT_GRIDS
from ..formats.spec import LARGEST
from .gptq_columns import Columns

COLUMNS, ROWS = 32, 64


@triton.jit
def _whole(values):
    """Ties go to even: at this size a float32 has no bits left for a fraction."""
    return (values + 12582912.0) - 12582912.0


@triton.jit
def _clamped(values, least, most):
    """A NaN has to stay one, so that the job can notice it."""
    return tl.where(values < least, least, tl.where(values > most, most, values))


@triton.jit
def _on_float_grid(values, largest, smallest_normal, spacing):
    values = _clamped(values, -largest, largest)
    power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    step = tl.maximum(power, smallest_normal) * spacing
    return _whole(tl.div_rn(values, step)) * step


@triton.jit
def round_columns(
    values, targets, ldl_factor, steps, groups, global_scale, zero_points, start, count, width, height, group_count,
    LARGEST: tl.constexpr, SMALLEST_NORMAL: tl.constexpr, SPACING: tl.constexpr, THROUGH_FP8: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each program rounds ROWS rows of one expert's weight, and holds in registers their corrected weights."""
    expert = tl.program_id(1).to(tl.int64)
    values += expert * width * height
    targets += expert * width * height
    ldl_factor += expert * width * width
    steps += expert * group_count * height
    zero_points += expert * group_count * height
    groups += expert * width
    rows, places = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    is_row, columns = rows < height, (start + places).to(tl.int64)
    is_held = (places < count)[:, None] & is_row[None, :]
    pending = tl.load(targets + columns[:, None] * height + rows[None, :], mask=is_held, other=0.0)
    for done in range(COLUMNS):
        place = COLUMNS - 1 - done
        if place < count:
            column = (start + place).to(tl.int64)
            in_group = tl.load(groups + column) * height + rows
            step = tl.load(steps + in_group, mask=is_row, other=1.0)
            exact = tl.div_rn(tl.sum(tl.where(places[:, None] == place, pending, 0.0), axis=0), step)
            if HAS_ZERO_POINTS:
                zero = tl.load(zero_points + in_group, mask=is_row, other=0.0)
                exact += zero
            if SPACING == 0:
                code = _whole(_clamped(exact, -LARGEST - 1.0, LARGEST))
            else:
                code = _on_float_grid(exact, LARGEST, SMALLEST_NORMAL, SPACING)
            real = code * step
            if HAS_ZERO_POINTS:
                real = (code - zero) * step
            if THROUGH_FP8:
                scale = tl.load(global_scale + expert + rows * 0)
                real = _on_float_grid(tl.div_rn(real, scale), 448.0, 0.015625, 0.125) * scale
            error = tl.load(values + column * height + rows, mask=is_row, other=0.0) - real
            tl.debug_barrier()  # several threads may have to read a place that one of them is about to write
            tl.store(values + column * height + rows, error, mask=is_row)
            tl.store(targets + column * height + rows, code, mask=is_row)
            pending += (
                tl.load(ldl_factor + columns * width + column, mask=places < place, other=0.0)[:, None] * error[None, :]
            )


def round_fused(columns: Columns, start: int, stop: int) -> None:
    element, (width, height) = columns.scheme.weights.element, columns.values.shape[-2:]
    smallest_normal, fraction_bits = FLOAT_GRIDS.get(element, (0.0, None))
    # The kernel reads neither of these two where the scheme has none.
    global_scale = columns.steps if columns.global_scale is None else columns.global_scale.contiguous()
    zero_points = columns.steps if columns.zero_points is None else columns.zero_points
    round_columns[(triton.cdiv(height, ROWS), columns.values.numel() // (width * height))](
        *(
            columns.values,
            columns.targets,
            columns.ldl_factor,
            columns.steps,
            columns.groups,
            global_scale,
            zero_points,
        ),
        *(start, stop - start, width, height, columns.steps.shape[-2]),
        HAS_ZERO_POINTS=columns.zero_points is not None,
        LARGEST=float(LARGEST[element]),
        SMALLEST_NORMAL=smallest_normal,
        SPACING=0.0 if fraction_bits is None else 2.0**-fraction_bits,
        THROUGH_FP8=columns.scheme.through_fp8,
        COLUMNS=COLUMNS,
        ROWS=ROWS,
    )
