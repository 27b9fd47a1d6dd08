"""Lists of elements as users give them and read them."""

from collections.abc import Iterable

from ase.data import atomic_numbers, chemical_symbols

from limpet.errors import LimpetError


def parse_elements(elements: str | Iterable[str]) -> frozenset[int]:
    """The atomic numbers of "H,C,O", "H C O" or a collection of symbols."""
    symbols = elements.replace(",", " ").split() if isinstance(elements, str) else list(elements)
    if wrong := [symbol for symbol in symbols if symbol not in atomic_numbers]:
        raise LimpetError(f"{wrong[0]!r} is not the symbol of an element")
    return frozenset(atomic_numbers[symbol] for symbol in symbols)


def name_elements(numbers: Iterable[int]) -> list[str]:
    """The distinct symbols, by atomic number. A number that no element has is shown as Z=200."""
    known = range(len(chemical_symbols))
    return [chemical_symbols[z] if z in known else f"Z={z}" for z in sorted(set(numbers))]


def list_elements(numbers: Iterable[int]) -> str:
    """For a message: "H, C, O"."""
    return ", ".join(name_elements(numbers))
