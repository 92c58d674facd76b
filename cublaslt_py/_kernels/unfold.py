"""The launch of the step that copies a convolution's windows to rows."""

import math
from pathlib import Path

from .._model.steps import Unfold
from .._model.strided import VECTOR_BYTES, ceil_div
from .._model.windows import Windows
from .launch import Launch

_SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256
_LARGE_ARRAY = 1 << 24  # elements


def unfolding(step: Unfold) -> Launch:
    windows, image, out = step.windows, step.source, step.out
    (groups, rows, columns), itemsize = out.shape, out.dtype.itemsize
    # A thread's divisions count for less the more it moves, but a small array needs many threads.
    run, is_large = _aligned_run(windows), out.size > _LARGE_ARRAY
    together = run > 1 and run * itemsize >= 4
    width = run if together else max((8 if is_large else 4) // itemsize, 1)
    each, at_once = 32 if is_large else 8, 4 if together or is_large else 8
    column_blocks = ceil_div(columns // width, _THREADS)
    across = ceil_div(columns // width, column_blocks)
    down = _THREADS // across
    block_rows = down * min(across, each)
    row_blocks = ceil_div(rows, block_rows)
    grid = (column_blocks * row_blocks * groups, 1, 1)
    launch = Launch(_SOURCE, grid=grid, block=(across, down, 1))
    channels, (image_step, *steps, channel_step) = image.columns // groups, image.strides
    by_group = (
        (groups, image.shape[0], channels),
        (channels * channel_step, image_step, channel_step),
    )
    launch.add_matrix("source", image.reshaped(*by_group))
    launch.add_pointer("out", out)
    launch.words |= {"rows": rows, "columns": columns, "k": windows.k, "channels": channels}
    launch.words |= {"block_rows": block_rows, "row_blocks": row_blocks}
    launch.words["column_blocks"] = column_blocks
    for i, axis in enumerate(windows.axes):
        sizes = axis._asdict() | {"extent": image.shape[i + 1], "step": steps[i]}
        launch.words |= {f"axes[{i}].{name}": size for name, size in sizes.items()}
    launch.parameters |= {"Out": out.dtype.kernel_name, "AXES": len(steps)}
    launch.parameters["PADDED"] = sum(padded << i for i, padded in enumerate(windows.padded))
    launch.parameters |= {"CHANNELS_FIRST": windows.channels_first}
    launch.parameters |= {"WIDTH": width, "TOGETHER": together, "AT_ONCE": at_once}
    return launch


def _aligned_run(windows: Windows) -> int:
    """How many neighbours along K one load can take, in every window."""
    view, image = windows.unpadded(), windows.image
    if image.dtype.bits < 8:
        return 1
    padded = [False, *windows.padded] if windows.channels_first else [*windows.padded, False]
    length, steps = 1, list(view.strides)
    for extent, has_padding in zip(view.shape[::-1], padded[::-1], strict=False):
        if extent > 1 and (has_padding or steps[-1] != length):
            break
        length *= extent
        steps.pop()
    steps += (
        axis.before * step for axis, step in zip(windows.axes, image.strides[1:-1], strict=True)
    )
    return math.gcd(
        length, max(min(image.alignment, VECTOR_BYTES) // image.dtype.itemsize, 1), *steps
    )
