"""`limpet build`."""


def build() -> None:
    raise NotImplementedError
