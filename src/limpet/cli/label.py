"""`limpet label`."""


def label() -> None:
    raise NotImplementedError
