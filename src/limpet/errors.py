"""The errors that limpet raises on purpose. The command line prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


class LimpetError(Exception):
    """Something is wrong with the user's input; the message says what."""


class ModelError(LimpetError):
    """A model cannot be found, read or used as asked."""


class StructureError(LimpetError, ValueError):
    """A structure cannot be evaluated. `index` is its place in the input, if there are several."""

    def __init__(self, cause: str, index: int | None = None) -> None:
        super().__init__(cause if index is None else f"structure {index}: {cause}")
        self.cause = cause
        self.index = index


@contextmanager
def numbered(index: int) -> Iterator[None]:
    """Say which structure a fault belongs to."""
    try:
        yield
    except StructureError as error:
        raise StructureError(error.cause, index) from None


def one_line(error: BaseException) -> str:
    """Another program's exception, to quote in a message."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":")[:300]


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of the package's extras."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise LimpetError(
            f'this needs {error.name}: run pip install ".[{extra}]" in limpet\'s folder'
        ) from error
