"""`limpet mendeleev`."""


def mendeleev() -> None:
    raise NotImplementedError
