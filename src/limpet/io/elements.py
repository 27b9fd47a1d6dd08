"""Lists of elements as users give them."""

from collections.abc import Iterable

from ase.data import atomic_numbers

from limpet.errors import LimpetError


def parse_elements(elements: str | Iterable[str]) -> frozenset[int]:
    """The atomic numbers of "H,C,O", "H C O" or a collection of symbols."""
    symbols = elements.replace(",", " ").split() if isinstance(elements, str) else list(elements)
    if wrong := [symbol for symbol in symbols if symbol not in atomic_numbers]:
        raise LimpetError(f"{wrong[0]!r} is not the symbol of an element")
    return frozenset(atomic_numbers[symbol] for symbol in symbols)
