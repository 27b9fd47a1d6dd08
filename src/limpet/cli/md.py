"""`limpet md`."""


def md() -> None:
    raise NotImplementedError
