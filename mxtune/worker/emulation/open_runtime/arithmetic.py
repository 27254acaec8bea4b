"""Adding up pieces, in every element type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mxtune.worker.emulation.open_runtime.pool import Bytes
from mxtune.worker.emulation.setting import NUMPY_TYPES

_BLOCK = 1 << 16  # elements that are widened at a time, so that the work stays in the cache


def add_into(total: Bytes, piece: Bytes, dtype: str) -> None:
    left, right = total.view(NUMPY_TYPES[dtype]), piece.view(NUMPY_TYPES[dtype])
    if dtype != "bf16":
        np.add(left, right, out=left)
        return
    for start in range(0, left.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        left[block] = _narrowed(_widened(left[block]) + _widened(right[block]))


def _widened(halves: NDArray[Any]) -> NDArray[Any]:
    """A bf16 is the upper half of an f32."""
    return (halves.astype(np.uint32) << 16).view(np.float32)


def _narrowed(floats: NDArray[Any]) -> NDArray[Any]:
    """Rounded to the nearest, and a tie to the even one."""
    bits = floats.view(np.uint32)
    rounded = bits + 0x7FFF + (bits >> 16 & 1)
    return (rounded >> 16).astype(np.uint16)
