"""The 14 subsets of MAD-1.5: what makes each, and its settings."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from limpet.datasets import binaries, cutouts, distortions, few_body, parents, surfaces
from limpet.datasets.radii import LAST_ELEMENT
from limpet.errors import LimpetError
from limpet.io.elements import parse_elements

ALL_ELEMENTS = tuple(range(1, LAST_ELEMENT + 1))
MAD_1_ELEMENTS = tuple(number for number in range(1, 87) if number != 85)
NEW_ELEMENTS = tuple(sorted(set(ALL_ELEMENTS) - set(MAD_1_ELEMENTS)))

PACKING = 0.55  # the median of MAD's own random crystals, with these radii
# The lowest and highest value of each setting. Whole limits ask for a whole number.
LIMITS: dict[str, tuple[float, float]] = {
    "count": (1, 10_000_000),
    "seed": (0, 2**63 - 1),
    "distances": (2, 1000),
    "amplitude": (0.001, 1.0),
    "packing": (0.05, 2.0),
    "max_miller": (1, 6),
    "thickness": (0.1, 100.0),
    "vacuum": (1.0, 1000.0),
    "max_atoms": (2, 1000),
    "bond_scale": (0.5, 2.0),
}


@dataclass(frozen=True)
class Subset:
    """What `make` is depends on the kind.

    listed: (elements) gives a Catalogue. drawn: (elements, random) gives one structure.
    derived: (parent, random) gives an iterator. All take the settings by name, too.
    """

    kind: Literal["listed", "drawn", "derived"]
    make: Callable[..., Any]
    settings: Mapping[str, Any] = field(default_factory=dict)  # with their defaults
    elements: tuple[int, ...] | None = None  # to build from; None where parents bring their own
    check: Callable[[Atoms], None] = parents.check_crystal
    each: int | None = 1  # structures from one parent, without a count; None for all
    left_out: str = "repeats"  # why a parent may give nothing


def _itself(parent: Atoms, random: np.random.Generator) -> Iterator[Atoms]:
    yield parent


_SLABS = {"max_miller": 3, "thickness": 8.0, "vacuum": 25.0, "max_atoms": 200}
SUBSETS = {
    "mc3d": Subset("derived", _itself),
    "mc3d_rattled": Subset("derived", distortions.rattled, {"amplitude": 0.2}),
    "mc3d_random": Subset("derived", distortions.redrawn, {"packing": PACKING}, MAD_1_ELEMENTS),
    "mc3d_surface": Subset("derived", surfaces.slabs, _SLABS, left_out="slabs over --max-atoms"),
    "mc3d_cluster": Subset("derived", cutouts.clusters, {"max_atoms": 8}),
    "mc2d": Subset("derived", _itself, check=parents.check_layer),
    "shiftml_molcrys": Subset("derived", _itself),
    "shiftml_molfrags": Subset(
        "derived",
        cutouts.fragments,
        {"bond_scale": 1.25},
        each=None,
        left_out="repeats, lone atoms, networks and molecules with an odd number of electrons",
    ),
    "monomers": Subset("listed", few_body.monomers, {}, ALL_ELEMENTS),
    "dimers": Subset("listed", few_body.dimers, {"distances": 10}, ALL_ELEMENTS),
    "trimers": Subset("drawn", few_body.trimer, {}, ALL_ELEMENTS),
    "mc3d_ext": Subset("derived", _itself),
    "mc3d_random_ext": Subset(
        "derived", distortions.redrawn, {"packing": PACKING, "required": None}, ALL_ELEMENTS
    ),
    "binary_random": Subset("listed", binaries.binaries, {}, ALL_ELEMENTS),
}


def choose_settings(name: str, given: Mapping[str, Any], elements: Iterable[int]) -> dict[str, Any]:
    """The subset's defaults, replaced by the values in `given` that are not None."""
    settings = dict(SUBSETS[name].settings)
    for key, value in given.items():
        if value is None:
            continue
        if key not in settings:
            known = ", ".join(map(_flag, settings)) or "none"
            raise LimpetError(f"{name} has no setting {_flag(key)}; it has {known}")
        settings[key] = value if key == "required" else check_number(key, value)
    if "required" in settings:
        settings["required"] = _required(settings["required"], set(elements))
    return settings


def check_number(key: str, value: Any) -> Any:
    low, high = LIMITS[key]
    whole = isinstance(low, int)
    kind: Any = numbers.Integral if whole else numbers.Real
    if not isinstance(value, kind) or not low <= value <= high:
        noun = "a whole number" if whole else "a number"
        raise LimpetError(f"{_flag(key)} must be {noun} from {low:,} to {high:,}, not {value!r}")
    return value


def choose_elements(symbols: str | Iterable[str]) -> tuple[int, ...]:
    elements = tuple(sorted(parse_elements(symbols)))
    if not elements:
        raise LimpetError("the list of elements is empty")
    if outside := [chemical_symbols[z] for z in elements if not 1 <= z <= LAST_ELEMENT]:
        raise LimpetError(f"there are no radii for {', '.join(outside)}: they cover H to No")
    return elements


def _required(symbols: str | Iterable[str] | None, elements: set[int]) -> list[int]:
    if symbols is None:
        if new := sorted(elements.intersection(NEW_ELEMENTS)):
            return new
        raise LimpetError(
            "mc3d_random_ext puts At or one of Fr to No into every structure, but --elements has "
            "none of them; name others with --required"
        )
    required = choose_elements(symbols)
    if outside := [chemical_symbols[z] for z in required if z not in elements]:
        raise LimpetError(f"--required has {', '.join(outside)}, which --elements lacks")
    return list(required)


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
