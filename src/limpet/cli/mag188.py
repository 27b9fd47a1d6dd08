"""`limpet mag188`."""


def mag188() -> None:
    raise NotImplementedError
