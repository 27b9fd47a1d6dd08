"""The reduced formulas of many frames, to leave some out and to keep the rest together."""

from pathlib import Path

import numpy as np
from ase.data import chemical_symbols
from ase.formula import Formula
from numpy.typing import NDArray

from limpet.io.dataset import Dataset
from limpet.io.structures import read_structures

_FRAMES_AT_ONCE = 20_000


def formulas_in(path: Path) -> set[str]:
    return {atoms.get_chemical_formula(empirical=True) for atoms in read_structures(path)}


def reduced_formulas(dataset: Dataset) -> NDArray[np.object_]:
    """(frames,) strings, as `formulas_in` writes them."""
    names: dict[bytes, str] = {}
    formulas = np.empty(len(dataset), dtype=object)
    width = len(chemical_symbols)
    for first in range(0, len(dataset), _FRAMES_AT_ONCE):
        starts = dataset.starts[first : first + _FRAMES_AT_ONCE + 1]
        frames = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        slots = frames * width + dataset.numbers[starts[0] : starts[-1]]
        counts = np.bincount(slots, minlength=(len(starts) - 1) * width).reshape(-1, width)
        for frame, row in enumerate(counts // np.gcd.reduce(counts, axis=1)[:, None], first):
            (present,) = row.nonzero()
            key = present.tobytes() + row[present].tobytes()
            if key not in names:
                symbols = {chemical_symbols[z]: int(row[z]) for z in present}
                names[key] = Formula.from_dict(symbols).format("hill")
            formulas[frame] = names[key]
    return formulas
