"""How limpet compiles with Numba: without the GIL, and cached on disk where that is possible."""

from collections.abc import Callable
from typing import Any

import numba


def cached(compiler: Callable[..., Any], function: Callable[..., Any], **options: Any) -> Any:
    """Apply a Numba decorator with its disk cache, or without if there is nowhere to write."""
    options |= {"error_model": "numpy"}
    try:
        return compiler(cache=True, **options)(function)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        return compiler(**options)(function)


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls."""
    return cached(numba.njit, function, nogil=True, no_cfunc_wrapper=True)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return numba.njit(error_model="numpy", **options)(function)
