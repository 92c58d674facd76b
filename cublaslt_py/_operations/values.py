"""What the operations' NumPy evaluations share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._model.dtypes import INT8, INT32, DType
from .._model.scales import Scale
from .._model.strided import Strided

Values = NDArray[Any]
Reader = Callable[[Strided], Values]  # the elements that a layout describes


def rounded(values: Values, dtype: DType) -> Values:
    if dtype.largest:
        values = np.clip(values, -128 if dtype is INT8 else -dtype.largest, dtype.largest)
    if dtype in (INT8, INT32):
        values = np.rint(np.nan_to_num(values)).astype(np.int64)
    return values.astype(dtype.numpy)


def spread(values: Values, scale: Scale, operand: Strided) -> Values:
    rows, columns = np.arange(operand.rows), np.arange(operand.columns)
    return values.astype(float)[..., rows[:, None] // scale.block[0], columns // scale.block[1]]
