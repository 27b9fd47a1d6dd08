"""`limpet clean`."""


def clean() -> None:
    raise NotImplementedError
