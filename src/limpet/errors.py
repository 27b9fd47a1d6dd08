"""The errors that limpet raises on purpose. The command line prints them without a traceback."""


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
