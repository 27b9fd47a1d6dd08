"""`limpet select`."""


def select() -> None:
    raise NotImplementedError
