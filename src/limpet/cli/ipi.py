"""`limpet ipi`."""


def ipi() -> None:
    raise NotImplementedError
