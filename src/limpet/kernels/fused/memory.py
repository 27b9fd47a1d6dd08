"""Arrays that start on a cache line, so that no vector straddles two."""

import numpy as np
from numpy.typing import NDArray

from limpet.kernels.ops import LANES


def aligned_empty(size: int) -> NDArray[np.float32]:
    memory = np.empty(size + LANES, dtype=np.float32)
    start = -memory.ctypes.data // 4 % LANES
    return memory[start : start + size]


class Workspace:
    """Memory that is reused from call to call, as fresh pages are slow to touch."""

    def __init__(self) -> None:
        self._memory = aligned_empty(0)
        self._address = 0

    def reserve(self, size: int) -> int:
        """The address of at least `size` float32 numbers. What they held may be lost."""
        if len(self._memory) < size:
            self._memory = aligned_empty(size + size // 8)
            self._address = self._memory.ctypes.data
        return self._address

    def rows(self, count: int, stride: int) -> NDArray[np.float32]:
        """A view of what has been reserved."""
        return self._memory[: count * stride].reshape(count, stride)
