"""`limpet relax`."""


def relax() -> None:
    raise NotImplementedError
