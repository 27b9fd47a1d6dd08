"""Reading CIF, refusing the files from which ASE would build the wrong crystal."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO

from ase import Atoms
from ase.io.cif import parse_cif

from limpet.errors import LimpetError
from limpet.io.magnetic_cif import build_magnetic_cell

_MAGNETIC = re.compile(
    r"^\s*_(space_group_symop[._]magn|space_group[._]magn|magnetic_space_group|atom_site_moment)",
    re.IGNORECASE | re.MULTILINE,
)
_LIST = re.compile(r"(?<=\s)\[[-+\d\s./,]*\](?=\s)")


def read_cif(file: IO[str]) -> Iterator[Atoms]:
    text = file.read()
    if magnetic := _MAGNETIC.search(text):
        # These are CIF 2.0, whose header and lists, such as [0 0 1/2], only make ASE warn.
        text = _LIST.sub("?", text.replace("#\\#CIF_2.0", "#"))
    for block in parse_cif(io.StringIO(text)):
        if block.has_structure():
            atoms = build_magnetic_cell(block) if magnetic else block.get_atoms()
            check_occupancy(atoms)  # first, as it is the better explanation of a wrong formula
            _check_formula(atoms, str(block.get("_chemical_formula_sum", "")))
            yield atoms


def check_occupancy(atoms: Atoms) -> None:
    """Raise for shared or partly filled sites, which ASE fills with their commonest element."""
    sites = atoms.info.get("occupancy")
    for site in sites.values() if isinstance(sites, dict) else ():
        # A CIF writes "?" or "." for the default, which is a full site.
        shares = [1 if share in ("?", ".") else float(share) for share in site.values()]
        if sum(share > 0 for share in shares) > 1 or abs(sum(shares) - 1) > 1e-3:
            found = ", ".join(f"{element} {share}" for element, share in site.items())
            raise LimpetError(f"a site has partial occupancy ({found}); build an ordered structure")
    # In PDB files, many programs write 0 for "not given".
    for index, share in enumerate(atoms.arrays.get("occupancy", ())):
        if isinstance(share, float) and 0 < share < 0.999:
            raise LimpetError(
                f"atom {index} has partial occupancy ({share}); build an ordered structure"
            )


def _check_formula(atoms: Atoms, formula: str) -> None:
    """The formula shows up rows that are cut off, symmetry that is lost, and unlocated hydrogen."""
    if not re.fullmatch(r"(\s*[A-Z][a-z]?(\d+\.?\d*)?)+\s*", formula):
        return
    stated: dict[str, float] = {}
    for element, count in re.findall(r"([A-Z][a-z]?)([\d.]*)", formula):
        element = "H" if element == "D" else element
        stated[element] = stated.get(element, 0) + float(count or 1)
    found = Counter(atoms.get_chemical_symbols())
    scale = len(atoms) / (sum(stated.values()) or 1)
    for element in {*stated, *found}:
        if abs(stated.get(element, 0) * scale - found[element]) > 0.02 * found[element]:
            raise LimpetError(
                f"the sites give {atoms.get_chemical_formula()}, but _chemical_formula_sum is "
                f"{formula!r}; add the missing atoms, or remove that line if the sites are right"
            )
