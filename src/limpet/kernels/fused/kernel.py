"""What a fused kernel is: a compiled C function of one array of int64 arguments.

The arguments are sizes and addresses. Unless a kernel takes strides, a value's rows lie
`padded(width)` numbers apart; the padding may hold anything and never enters a sum.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numba
from numba import types

from limpet.kernels.fused.vector_types import DualArguments
from limpet.kernels.jit import cached
from limpet.kernels.ops import LANES

Arguments = Any  # a pointer to int64, which has no Python type


def padded(width: int) -> int:
    return -(-width // LANES) * LANES


class Kernel:
    """A decorator. The function is compiled, or read from the cache, when first needed."""

    def __init__(self, function: Callable[[Arguments], None], dual: bool = False) -> None:
        self._function = function
        self._signature = types.void(DualArguments() if dual else types.CPointer(types.int64))
        self.name = function.__name__

    @cached_property
    def _compiled(self) -> Any:
        return cached(partial(numba.cfunc, self._signature), self._function)

    @cached_property
    def dual(self) -> "Kernel":
        """The same kernel on values with tangents."""
        return Kernel(self._function, dual=True)

    @property
    def address(self) -> int:
        return int(self._compiled.address)
