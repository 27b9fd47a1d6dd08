"""What a fused kernel is: a compiled C function of one array of int64 arguments.

The arguments are sizes and addresses. Unless a kernel takes strides, a value's rows lie
`padded(width)` numbers apart; the padding may hold anything and never enters a sum.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numba
from numba import types

from limpet.kernels.jit import cached
from limpet.kernels.ops import LANES

Arguments = Any  # a pointer to int64, which has no Python type
_SIGNATURE = types.void(types.CPointer(types.int64))


def padded(width: int) -> int:
    return -(-width // LANES) * LANES


class Kernel:
    """A decorator. The function is compiled, or read from the cache, when first needed."""

    def __init__(self, function: Callable[[Arguments], None]) -> None:
        self._function = function
        self.name = function.__name__

    @cached_property
    def _compiled(self) -> Any:
        return cached(partial(numba.cfunc, _SIGNATURE), self._function)

    @property
    def address(self) -> int:
        return int(self._compiled.address)
