"""`limpet export`."""


def export() -> None:
    raise NotImplementedError
